"""Muon (Jordan et al., 2024): momentum whose update is orthogonalised.

PyTorch's own takes no convolutions, and works in bfloat16, which most CPUs only emulate.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor


class Muon(torch.optim.Optimizer):
    def __init__(self, groups: list[dict[str, Any]], weight_decay: float, dtype: torch.dtype) -> None:
        super().__init__(groups, {"weight_decay": weight_decay, "momentum": 0.9})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)  # equal shapes are orthogonalised as one batch
            for parameter in group["params"]:
                if parameter.grad is not None:
                    by_shape[parameter.shape].append(parameter)
            for shape, parameters in by_shape.items():
                gradients = torch.stack([parameter.grad for parameter in parameters]).flatten(2)
                state = self.state[parameters[0]]
                if not state:
                    state["momentum"] = torch.zeros_like(gradients)
                state["momentum"].lerp_(gradients, 1 - group["momentum"])
                update = orthogonalise(gradients.lerp_(state["momentum"], group["momentum"]), self.dtype)
                # Scaled to the size of AdamW's updates, so that one learning rate serves both.
                update = (update * (0.2 * max(update.shape[1:]) ** 0.5)).view(-1, *shape)
                update = (update + group["weight_decay"] * torch.stack(parameters)) * group["lr"]
                torch._foreach_sub_(parameters, list(update))


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Push each matrix's singular values towards 1, by the quintic Newton-Schulz iteration."""
    tall = matrices.shape[1] > matrices.shape[2]
    wide = matrices.mT if tall else matrices
    wide = (wide / (wide.norm(dim=(1, 2), keepdim=True) + 1e-12)).to(dtype)
    for _ in range(5):
        gram = wide @ wide.mT
        wide = torch.baddbmm(wide, torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), wide, beta=3.4445)
    return (wide.mT if tall else wide).float().contiguous()

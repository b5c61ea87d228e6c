"""Muon (Jordan et al., 2024): momentum whose update is orthogonalised.

PyTorch's own takes no convolutions, and works in bfloat16, which most CPUs only emulate.
"""

from collections import defaultdict
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from detection_assets.inference.devices import true_float32

_NEWTON_SCHULZ_STEPS = 5


class Muon(torch.optim.Optimizer):
    """For convolutions' weights only: every parameter must have four dimensions, and every group an `lr`."""

    def __init__(self, groups: list[dict[str, Any]], weight_decay: float) -> None:
        super().__init__(groups, {"weight_decay": weight_decay, "momentum": 0.9})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)  # equal shapes are orthogonalised as one batch
            for parameter in group["params"]:
                if parameter.grad is not None:
                    by_shape[parameter.shape].append(parameter)
            for parameters in by_shape.values():
                # Channels last, as they lie in memory.
                gradients = torch.stack([parameter.grad.permute(0, 2, 3, 1) for parameter in parameters]).flatten(2)
                state = self.state[parameters[0]]
                if not state:
                    state["momentum"] = torch.zeros_like(gradients)
                state["momentum"].lerp_(gradients, 1 - group["momentum"])
                # Scaled to the size of AdamW's updates, so that one learning rate serves both.
                size = group["lr"] * (0.2 * max(gradients.shape[1:]) ** 0.5)
                update = orthogonalise(gradients.lerp_(state["momentum"], group["momentum"]), size)
                filters = [parameter.permute(0, 2, 3, 1) for parameter in parameters]
                torch._foreach_mul_(filters, 1 - group["weight_decay"] * group["lr"])
                torch._foreach_sub_(filters, list(update.view(-1, *filters[0].shape)))


@true_float32()
def orthogonalise(matrices: Tensor, size: Tensor | float = 1.0) -> Tensor:
    """Push the singular values of (n, rows, columns) matrices towards `size`, by quintic Newton-Schulz steps.

    The steps are taken on the small Gram matrix and applied once, which halves the work but needs float32.
    """
    tall = matrices.shape[1] > matrices.shape[2]
    gram = matrices.mT @ matrices if tall else matrices @ matrices.mT
    energy = gram.diagonal(dim1=1, dim2=2).sum(dim=1)[:, None, None] + 1e-24
    gram = gram / energy
    factors = []
    for step in range(_NEWTON_SCHULZ_STEPS):
        factor = torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315)
        factor.diagonal(dim1=1, dim2=2).add_(3.4445)
        factors.append(factor)
        if step < _NEWTON_SCHULZ_STEPS - 1:  # nothing reads the last Gram matrix
            gram = factor @ gram @ factor
    whitening = reduce(torch.bmm, factors) * (size * energy.rsqrt())
    return matrices @ whitening if tall else whitening @ matrices

"""Muon (Jordan et al., 2024): momentum whose update is orthogonalised.

PyTorch's own takes no convolutions, and works in bfloat16, which most CPUs only emulate.
"""

from collections import defaultdict
from collections.abc import Sequence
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
        filters = []  # channels last, as they lie in memory
        directions = []
        sizes = []
        for group in self.param_groups:
            by_shape = defaultdict(list)  # equal shapes are worked on as one batch
            for parameter in group["params"]:
                if parameter.grad is not None:
                    by_shape[parameter.shape].append(parameter)
            for parameters in by_shape.values():
                gradients = torch.stack([parameter.grad.permute(0, 2, 3, 1) for parameter in parameters]).flatten(2)
                state = self.state[parameters[0]]
                if not state:
                    state["momentum"] = torch.zeros_like(gradients)
                state["momentum"].lerp_(gradients, 1 - group["momentum"])
                directions.append(gradients.lerp_(state["momentum"], group["momentum"]))
                # Scaled to the size of AdamW's updates, so that one learning rate serves both.
                sizes.append(group["lr"] * (0.2 * max(gradients.shape[1:]) ** 0.5))
                filters.append([parameter.permute(0, 2, 3, 1) for parameter in parameters])
                torch._foreach_mul_(parameters, 1 - group["weight_decay"] * group["lr"])
        for weights, updates in zip(filters, orthogonalise(directions, sizes), strict=True):
            torch._foreach_sub_(weights, list(updates.view(-1, *weights[0].shape)))


@true_float32()
def orthogonalise(batches: Sequence[Tensor], sizes: Sequence[Tensor | float]) -> list[Tensor]:
    """Push the singular values of each batch of (n, rows, columns) matrices towards its size.

    The work is done on the small Gram matrices and applied once, which halves it but needs float32.
    """
    grams = [torch.bmm(batch.mT, batch) if _is_tall(batch) else torch.bmm(batch, batch.mT) for batch in batches]
    by_side = defaultdict(list)  # a network has few, and a product of small matrices costs mostly its call
    for number, gram in enumerate(grams):
        by_side[gram.shape[1]].append(number)
    results = {}
    for numbers in by_side.values():
        own = [grams[number] for number in numbers]
        for number, root in zip(numbers, _inverse_roots(torch.cat(own)).split(list(map(len, own))), strict=True):
            batch = batches[number]
            whitening = root * sizes[number]
            results[number] = torch.bmm(batch, whitening) if _is_tall(batch) else torch.bmm(whitening, batch)
    return [results[number] for number in range(len(batches))]


def _is_tall(matrices: Tensor) -> bool:
    return matrices.shape[1] > matrices.shape[2]


def _inverse_roots(grams: Tensor) -> Tensor:
    """Roughly, by quintic Newton-Schulz steps."""
    energy = grams.diagonal(dim1=1, dim2=2).sum(dim=1)[:, None, None] + 1e-24
    grams = grams / energy
    factors = []
    for step in range(_NEWTON_SCHULZ_STEPS):
        factor = torch.baddbmm(grams, grams, grams, beta=-4.7750, alpha=2.0315)
        factor.diagonal(dim1=1, dim2=2).add_(3.4445)
        factors.append(factor)
        if step < _NEWTON_SCHULZ_STEPS - 1:  # nothing reads the last Gram matrix
            grams = torch.bmm(torch.bmm(factor, grams), factor)
    return reduce(torch.bmm, factors).mul_(energy.rsqrt())

"""The classes that nobody has looked for in a part of an image. They give no loss there, save on a labelled object."""

from typing import NamedTuple

import torch
from torch import Tensor

NEVER = -1e4  # a logit whose probability and gradient are 0


class Unknown(NamedTuple):
    """Each image of a batch shows one or more photos, each in a region."""

    regions: Tensor  # (images, regions, xyxy)
    classes: Tensor  # (images, regions, classes) bool

    def at(self, points: Tensor) -> Tensor:
        """(images, n, classes) bool, for (images or 1, n, xy) points."""
        regions = self.regions[:, None]
        inside = ((points[:, :, None] >= regions[..., :2]) & (points[:, :, None] < regions[..., 2:])).all(dim=-1)
        return inside.float() @ self.classes.float() > 0


def without_unknown(logits: Tensor, unknown: Tensor, background: int | None = None) -> Tensor:
    """(…, classes) logits on which an `unknown` class costs nothing.

    A softmax has one more logit, at the index `background`, which takes over the unknown classes' probability.
    """
    logits = logits.float()
    if background is None:
        return logits.masked_fill(unknown, NEVER)
    none = torch.zeros_like(unknown[..., :1])
    unknown = torch.cat([unknown[..., :background], none, unknown[..., background:]], dim=-1)
    is_background = torch.arange(logits.shape[-1], device=logits.device) == background
    pooled = logits.masked_fill(~(unknown | is_background), NEVER).logsumexp(dim=-1, keepdim=True)
    return torch.where(is_background, pooled, logits.masked_fill(unknown, NEVER))

"""Which parts of an image a network sees: the whole, or overlapping tiles as well."""

import math
from dataclasses import astuple, dataclass
from typing import NamedTuple

import numpy as np

from detection_assets.geometry.boxes import fit_size

Window = tuple[int, int, int, int]  # xyxy, in the original image

_EDGE = 0.01  # of a tile: a box that ends this near its edge may go on beyond it


@dataclass(frozen=True)
class Resize:
    """How an image is brought to a network's size. By default it keeps its shape, and is then padded."""

    multiple: int | None = None  # each side is resized down to a multiple of this, and nothing is padded
    shorter_share: float = 1.0  # the shorter side's limit, as a share of the longer side's
    stretch: bool = False  # to a square

    def size(self, width: int, height: int, longest: int) -> tuple[int, int]:
        """The new (width, height), where the longer side may be `longest`."""
        if not self.multiple:
            return fit_size(width, height, longest)
        scale = min(longest / max(width, height), longest * self.shorter_share / min(width, height))
        sides = (longest, longest) if self.stretch else (width * scale, height * scale)
        width, height = (max(int(side + 1e-6) // self.multiple, 1) * self.multiple for side in sides)
        return width, height

    def __str__(self) -> str:
        if self.stretch:
            return "each side to image_size"
        if not self.multiple:
            return "the longer side to image_size"
        limits = f"the longer side within image_size, and the shorter within {self.shorter_share:.4g} of that"
        return f"{limits}, each down to a multiple of {self.multiple}"


KEEP_SHAPE = Resize()


class Framing(NamedTuple):
    image_size: int  # the longer side of the network's input
    tile: int | None = None  # a tile's side, in the original image's pixels
    overlap: float = 0.25  # the least share of a tile's side that its neighbour also covers
    resize: Resize = KEEP_SHAPE

    @property
    def name(self) -> str:
        tiling = (self.tile, self.overlap) if self.tile else ()
        resizing = astuple(self.resize) if self.resize.multiple else ()
        return "-".join(map(str, (self.image_size, *tiling, *resizing)))

    def views(self, width: int, height: int) -> list[tuple[Window, tuple[int, int]]]:
        """Each window, and the (width, height) that it is resized to. Tiles come with the whole, for large objects."""
        whole = (0, 0, width, height), self.resize.size(width, height, self.image_size)
        if not self.tile:
            return [whole]
        tile_width = min(self.tile, width)
        tile_height = min(self.tile, height)
        longest = max(1, round(max(tile_width, tile_height) * self.image_size / self.tile))
        size = self.resize.size(tile_width, tile_height, self.image_size if self.resize.stretch else longest)
        tiles = [
            ((x, y, x + tile_width, y + tile_height), size) for y in self._starts(height) for x in self._starts(width)
        ]
        return [whole, *tiles] if len(tiles) > 1 else tiles

    def cut_by_tile_edge(
        self, boxes: np.ndarray, windows: np.ndarray, sizes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Of boxes in `windows` of images of `sizes`: which an edge cuts, and which another view sees better.

        `boxes` and `windows` are (n, 4) xyxy and `sizes` is (n, 2) width and height, in the original image's pixels.
        What is shorter than the overlap is whole in some tile, so neither a piece nor the shrunken image is needed.
        """
        assert self.tile
        inner_edge = windows != np.hstack([np.zeros_like(sizes), sizes])
        at_edge = inner_edge & (np.abs(boxes - windows) <= _EDGE * self.tile)
        cut = at_edge[:, :2] | at_edge[:, 2:]  # (n, xy), as is `short`
        short = boxes[:, 2:] - boxes[:, :2] < (self.overlap - 3 * _EDGE) * self.tile
        shrunken = (windows[:, 2:] - windows[:, :2]).max(axis=1) > self.tile
        seen_better = (cut & short).any(axis=1) | (shrunken & short.all(axis=1))
        return cut.any(axis=1), seen_better

    def _starts(self, length: int) -> list[int]:
        """Where the tiles start along a side, evenly spaced from end to end."""
        assert self.tile
        slack = max(0, length - self.tile)
        steps = math.ceil(slack / math.floor(self.tile * (1 - self.overlap)))
        return np.linspace(0, slack, steps + 1).round().astype(int).tolist()

"""What a network finds in a batch, whichever engine runs it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

Array = TypeVar("Array")  # a tensor, or a NumPy array
Other = TypeVar("Other")


@dataclass(frozen=True)
class Detections(Generic[Array]):
    """A row a detection, after NMS. The fields' names are those of the ONNX outputs."""

    image: Array  # (n,) its place in the batch
    box: Array  # (n, 4) xyxy, in input pixels
    score: Array  # (n,)
    label: Array  # (n,) its place in the card's `classes`
    mask: Array | None = None  # (n, side, side) probabilities, to be stretched over `mask_window`
    mask_window: Array | None = None  # (n, 4) xyxy
    attributes: Array | None = None  # (n, attributes) probabilities

    def outputs(self) -> dict[str, Array]:
        """The fields that this network gives."""
        return {name: values for name, values in vars(self).items() if values is not None}

    def map(self, change: Callable[[Array], Other]) -> "Detections[Other]":
        return Detections(**{name: change(values) for name, values in self.outputs().items()})

    def __getitem__(self, rows: Any) -> "Detections[Array]":
        return self.map(lambda values: values[rows])  # type: ignore[index]

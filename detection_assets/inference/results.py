"""What became of some images: their detections, and which could not be read."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from detection_assets.datasets.paths import as_id
from detection_assets.errors import UserError
from detection_assets.geometry import rle
from detection_assets.geometry.boxes import XYXY
from detection_assets.inference.detections import Columns, as_table, joined, no_detections
from detection_assets.inference.sources import Source
from detection_assets.settings.card import Card


class Outcome(NamedTuple):
    source: Source
    size: tuple[int, int] | None = None  # its width and height, if it was read
    error: UserError | None = None


@dataclass(frozen=True)
class Results:
    outcomes: list[Outcome]
    detections: Columns  # those of the `predictions` view

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        detections = joined([part.detections for part in parts] or [no_detections()])
        return cls([outcome for part in parts for outcome in part.outcomes], detections)

    def without_pixels(self) -> Self:
        """To keep, while a long video goes by."""
        outcomes = [outcome._replace(source=replace(outcome.source, content="")) for outcome in self.outcomes]
        return replace(self, outcomes=outcomes)

    def table(self, card: Card) -> pd.DataFrame:
        """The detections, each with its class's id and with what is known of its image."""
        places = {outcome.source.image_id: place for place, outcome in enumerate(self.outcomes)}
        rows = np.array([places[image_id] for image_id in self.detections["image_id"]], int)
        sources = [outcome.source for outcome in self.outcomes]
        sizes = np.array([outcome.size or (0, 0) for outcome in self.outcomes], int).reshape(-1, 2)[rows]
        class_ids = card.result_ids()
        columns = {
            "class_id": np.array([class_ids[name] for name in self.detections["class_name"]], int),
            "path": np.array([source.path for source in sources], object)[rows],
            "image_width": sizes[:, 0],
            "image_height": sizes[:, 1],
        }
        if any(source.frame is not None for source in sources):
            columns["frame"] = pd.array([source.frame for source in sources], dtype="Int64").take(rows)
            columns["seconds"] = np.array([source.seconds for source in sources], float)[rows]
        table = as_table(self.detections | columns)
        table.attrs["not_processed"] = {each.source.image_id: str(each.error) for each in self.outcomes if each.error}
        return table

    def by_image(self, card: Card) -> list[dict[str, Any]]:
        """A record of JSON values for each image. Its `status` is `found`, `nothing found` or `not processed`."""
        class_ids = card.result_ids()
        names = ["class_name", "score", *XYXY, *(["attributes"] if card.attributes else [])]
        names += ["rle"] if card.masks else []
        found = defaultdict(list)
        for image_id, *values in zip(*(self.detections[name].tolist() for name in ["image_id", *names]), strict=True):
            found[image_id].append({"class_id": class_ids[values[0]], **dict(zip(names, values, strict=True))})
        return [_record(outcome, found[outcome.source.image_id]) for outcome in self.outcomes]


def _record(outcome: Outcome, detections: list[dict[str, Any]]) -> dict[str, Any]:
    source = outcome.source
    width, height = outcome.size or (None, None)
    return {
        "image_id": source.image_id,
        "path": source.path,
        **({} if source.frame is None else {"frame": source.frame, "seconds": source.seconds}),
        "width": width,
        "height": height,
        "status": "not processed" if outcome.error else "found" if detections else "nothing found",
        "error": str(outcome.error) if outcome.error else None,
        "detections": detections,
    }


def coco_results(
    detections: pd.DataFrame,
    sizes: Mapping[str, tuple[int, int]],
    class_ids: Mapping[str, int],
    attribute_ids: Mapping[str, int],
    paths: Mapping[str, str] | None = None,
) -> list[dict[str, Any]]:
    """Detections as COCO results, under the labels' original ids. `sizes` are each image's (width, height).

    Given each image's path, a result also has the names that its ids stand for, so that it needs no labels.
    """
    results = []
    for row in detections.itertuples():
        result = {
            "image_id": as_id(row.image_id),
            "category_id": class_ids[row.class_name],
            "bbox": [row.x1, row.y1, row.x2 - row.x1, row.y2 - row.y1],
            "score": row.score,
        }
        if isinstance(row.rle, str):
            result["segmentation"] = rle.as_coco(row.rle, *sizes[row.image_id][::-1])
        if attribute_ids:
            result["attribute_ids"] = [attribute_ids[name] for name in row.attributes]
        if paths:
            result |= {"file_name": paths[row.image_id], "category_name": row.class_name}
            result |= {"attribute_names": list(row.attributes)} if attribute_ids else {}
        results.append(result)
    return results

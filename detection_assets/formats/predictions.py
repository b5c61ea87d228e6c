"""What `predict` writes, taken as labels: its CSV, its JSON rows and its COCO results."""

from pathlib import Path

import pandas as pd

from detection_assets.datasets.annotations import Annotations
from detection_assets.datasets.listing import Listing
from detection_assets.datasets.paths import with_suffix
from detection_assets.formats import result_files
from detection_assets.formats.base import LabelSet
from detection_assets.formats.signatures import identify
from detection_assets.geometry.boxes import XYXY


def find(listing: Listing, chosen: str | None) -> list[LabelSet]:
    candidates = [chosen] if chosen else listing.files
    files = [file for file in with_suffix(candidates, ".json") if identify(file) == "predictions"]
    files += filter(result_files.is_detections_csv, with_suffix(candidates, ".csv", ".tsv"))
    return [LabelSet("predictions", [file], [file], last_resort=True) for file in files]


def read(files: list[str], into: Annotations) -> None:
    for file in files:
        into.report(file, None, "model_labels", "noted", "these labels are a model's detections, whatever their scores")
        results = result_files.read_results(Path(file))
        rows = results.rows if "photo" in results.rows else results.rows.rename(columns={"image_id": "photo"})
        rows = rows.reindex(columns=["photo", "class_name", *XYXY, "mask_kind", "mask", "attributes"])
        rows = rows.astype(object).where(pd.notna(rows), None)
        has_attributes = any(rows.attributes)
        for line, row in enumerate(rows.itertuples(index=False), 1):
            if not (row.photo and row.class_name):
                into.drop(None, file, line, "bad_row", "the detection names no photo or no class")
                continue
            into.add(
                into.image(row.photo, file, line),
                row.class_name,
                file,
                line,
                (row.x1, row.y1, row.x2, row.y2),
                mask_kind=row.mask_kind if row.mask else None,
                mask=row.mask,
                attributes=(row.attributes or []) if has_attributes else None,
            )

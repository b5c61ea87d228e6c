"""Commands on the model in service."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from rich.console import Console
from rich.progress import Progress

from detection_assets.commands.output import print_json, print_table, records, write_csv
from detection_assets.datasets.images import inspect_image
from detection_assets.datasets.photos import list_images
from detection_assets.formats.base import numeric_ids
from detection_assets.formats.results import coco_results
from detection_assets.geometry.boxes import XYXY
from detection_assets.inference.predictor import Predictor
from detection_assets.pipeline.dataset import DatasetPipeline
from detection_assets.pipeline.serving import served
from detection_assets.settings.card import Calibration, Card
from detection_assets.state.registry import Registry
from detection_assets.store.atomic import publishing, write_text


@dataclass(frozen=True)
class Outputs:
    as_json: bool
    csv: Path | None
    coco: Path | None
    draw: Path | None


def predict(
    dataset: str, places: list[Path], model: str | None, min_score: float | None, device: str, outputs: Outputs
) -> None:
    name, folder, calibration = served(DatasetPipeline.open(dataset), model)
    images = list_images(places)
    predictor = Predictor(folder, device=device)
    thresholds = calibration.score_thresholds if min_score is None else min_score
    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task("Predicting", total=len(images))
        detections = predictor.predict_listed(
            images, min_score=thresholds, advance=lambda done: bar.advance(task, done)
        )
    rows = detections.assign(dataset=dataset, model=name, split=None)[
        ["dataset", "model", "split", *detections.columns]
    ]
    rows = rows.merge(images, on="image_id")
    if outputs.as_json:
        print_json(records(rows))
    if outputs.csv:
        write_csv(rows.assign(attributes=rows.attributes.map(";".join).astype(str)), outputs.csv)
    if outputs.coco or outputs.draw:
        _write_by_image(detections, images, predictor.card, calibration, outputs)
    if outputs.csv or outputs.coco or outputs.draw:
        print(f"Wrote {len(detections):,} detections in {len(images):,} images", file=sys.stderr)
    elif not outputs.as_json:
        shown = detections[["image_id", "class_name", "score", *XYXY]].round(dict.fromkeys(XYXY, 1))
        if predictor.card.attributes:
            shown = shown.assign(attributes=detections.attributes.map(", ".join))
        print_table(list(shown.columns), shown.itertuples(index=False))


def _write_by_image(
    detections: pd.DataFrame, images: pd.DataFrame, card: Card, calibration: Calibration, outputs: Outputs
) -> None:
    from detection_assets.reports.drawing import drawn

    headers = {row.image_id: inspect_image(row.path) for row in images.itertuples()}
    sizes = {image_id: (header.width, header.height) for image_id, header in headers.items()}
    if outputs.coco:
        class_ids = calibration.class_ids or numeric_ids(dict.fromkeys(card.classes), 1)
        attribute_ids = (
            (calibration.attribute_ids or numeric_ids(dict.fromkeys(card.attributes), 0)) if card.attributes else {}
        )
        paths = dict(zip(images.image_id, images.path, strict=True))
        write_text(outputs.coco, json.dumps(coco_results(detections, sizes, class_ids, attribute_ids, paths)))
    if outputs.draw:
        by_image = dict(list(detections.groupby("image_id")))
        for image_id, path in images.itertuples(index=False):
            picture = drawn(
                path,
                sizes[image_id],
                by_image.get(image_id, detections[:0]),
                card.classes,
                min(max(*sizes[image_id], 512), 2048),
            )
            # Its own ending, so that drawing into the photos' folder overwrites none of them.
            with publishing(outputs.draw / f"{image_id.replace('/', '_')}.detections.jpg") as draft:
                picture.save(draft, quality=90)


def rollback(name: str) -> None:
    dataset = DatasetPipeline.open(name)
    dataset.find_former_self()
    registry = Registry(dataset.state)
    if champion := registry.rollback():
        print(f"The champion of {name} is {champion.model} {champion.version} again, at {registry.link}")
    else:
        print(f"The damaged champion is out of service, and {name} has none until its next run")

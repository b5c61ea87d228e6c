"""Commands on the model in service."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from rich.console import Console
from rich.progress import Progress

from detection_assets.commands.output import print_json, print_table, records, write_csv
from detection_assets.commands.project import stages_of
from detection_assets.datasets.images import inspect_image
from detection_assets.datasets.photos import list_images
from detection_assets.formats.base import numeric_ids
from detection_assets.formats.results import coco_results
from detection_assets.geometry.boxes import XYXY
from detection_assets.inference.predictor import Predictor
from detection_assets.pipeline.champion import served
from detection_assets.release.registry import Registry
from detection_assets.settings.card import Card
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
    name, folder, thresholds = served(stages_of(dataset), model)
    images, predictor = list_images(places), Predictor(folder, device=device)
    predictor.card.score_thresholds = thresholds
    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task("Predicting", total=len(images))
        found = predictor.predict_listed(images, min_score=min_score, advance=lambda done: bar.advance(task, done))
    rows = found.assign(dataset=dataset, model=name, split=None)[["dataset", "model", "split", *found.columns]]
    rows = rows.merge(images, on="image_id")
    if outputs.as_json:
        print_json(records(rows))
    if outputs.csv:
        write_csv(rows.assign(attributes=rows.attributes.map(";".join).astype(str)), outputs.csv)
    if outputs.coco or outputs.draw:
        _write_by_image(found, images, predictor.card, outputs)
    if outputs.csv or outputs.coco or outputs.draw:
        print(f"Wrote {len(found):,} detections in {len(images):,} images", file=sys.stderr)
    elif not outputs.as_json:
        shown = found[["image_id", "class_name", "score", *XYXY]].round(dict.fromkeys(XYXY, 1))
        if predictor.card.attributes:
            shown = shown.assign(attributes=found.attributes.map(", ".join))
        print_table(list(shown.columns), shown.itertuples(index=False))


def _write_by_image(found: pd.DataFrame, images: pd.DataFrame, card: Card, outputs: Outputs) -> None:
    from detection_assets.reports.drawing import drawn

    sizes = {
        row.image_id: (size["width"], size["height"])
        for row in images.itertuples()
        if (size := inspect_image(row.path))
    }
    if outputs.coco:
        class_ids = card.class_ids or numeric_ids(dict.fromkeys(card.classes), 1)
        attribute_ids = (
            (card.attribute_ids or numeric_ids(dict.fromkeys(card.attributes), 0)) if card.attributes else {}
        )
        write_text(outputs.coco, json.dumps(coco_results(found, sizes, class_ids, attribute_ids)))
    if outputs.draw:
        by_image = dict(list(found.groupby("image_id")))
        for image_id, path in images.itertuples(index=False):
            picture = drawn(
                path,
                sizes[image_id],
                by_image.get(image_id, found[:0]),
                card.classes,
                min(max(*sizes[image_id], 512), 2048),
            )
            # Its own ending, so that drawing into the photos' folder overwrites none of them.
            with publishing(outputs.draw / f"{image_id.replace('/', '_')}.detections.jpg") as draft:
                picture.save(draft, quality=90)


def rollback(dataset: str) -> None:
    data = stages_of(dataset)
    registry = Registry(data.store, dataset)
    champion = registry.rollback()
    print(f"The champion of {dataset} is {champion.model} {champion.version} again, at {registry.link}")

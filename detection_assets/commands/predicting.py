"""`detection-assets predict`."""

import json
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from detection_assets.bars import bar
from detection_assets.commands.output import plain, print_json, print_table, records, write_csv
from detection_assets.commands.targets import Target, find_target
from detection_assets.datasets.photos import list_files
from detection_assets.errors import require_extra
from detection_assets.geometry.boxes import XYXY
from detection_assets.inference import video
from detection_assets.inference.detections import as_table
from detection_assets.inference.predictor import Predictor
from detection_assets.inference.results import Results, coco_results
from detection_assets.inference.sources import is_video, of_file
from detection_assets.reports import drawing
from detection_assets.settings.card import Card
from detection_assets.store.atomic import publishing, write_text
from detection_assets.wording import counted

SOME_NOT_PROCESSED = 3  # the exit code


@dataclass(frozen=True)
class Outputs:
    as_json: bool
    by_image: bool
    csv: Path | None
    coco: Path | None
    draw: Path | None


@dataclass(frozen=True)
class Options:
    model: str | None
    min_score: float | None
    device: str
    every: int


def predict(name: str, places: list[Path], options: Options, outputs: Outputs) -> None:
    target = find_target(name, options.model)
    files = list_files(places)
    for path in filter(is_video, files.values()):
        require_extra("video", "av", needed_by=path)
    predictor = Predictor(target.folder, device=options.device, calibration=target.calibration)
    results = _process(predictor, files, options, outputs.draw)
    errors = [outcome.error for outcome in results.outcomes if outcome.error]
    _write(results, predictor.card, target, outputs)
    for error in errors:
        print(plain(f"Not processed: {error}"), file=sys.stderr)
    if errors:
        sys.exit(SOME_NOT_PROCESSED if len(errors) < len(results.outcomes) else 1)


def _process(predictor: Predictor, files: dict[str, str], options: Options, drawings: Path | None) -> Results:
    sources = (source for image_id, path in files.items() for source in of_file(image_id, path, options.every))
    total = sum(video.frame_count(path, options.every) if is_video(path) else 1 for path in files.values())
    parts = []
    done = 0
    with bar("Predicting", total) as update, _Drawings(drawings, predictor.card.classes) as drawn:
        for part in predictor.process_all(sources, options.min_score):
            drawn.add(part)
            parts.append(part.without_pixels())
            done += len(part.outcomes)
            update(done)
    return Results.joined(parts)


class _Drawings(ExitStack):
    """A picture for each photo, and a video for each video."""

    def __init__(self, folder: Path | None, classes: list[str]) -> None:
        super().__init__()
        self._folder = folder
        self._classes = classes

    def add(self, results: Results) -> None:
        if not self._folder:
            return
        detections = as_table(results.detections)
        for source, size, _ in results.outcomes:
            if not size:
                continue
            objects = detections[detections.image_id == source.image_id]
            if source.frame is None:
                picture = drawing.drawn(str(source.path), size, objects, self._classes, min(max(*size, 512), 2048))
                with publishing(self._path(source.image_id, "jpg")) as draft:
                    picture.save(draft, quality=90)
                continue
            if source.frame == 0:
                self.close()  # the video before
                path = self._path(source.image_id.removesuffix("@0"), "mp4")
                self._video = self.enter_context(video.VideoWriter(path, size))
            self._video.write(drawing.overlaid(source.load(), size, objects, self._classes), source.seconds or 0)

    def _path(self, image_id: str, suffix: str) -> Path:
        """Its own ending, so that drawing into the photos' folder overwrites none of them."""
        assert self._folder
        return self._folder / f"{image_id.replace('/', '_')}.detections.{suffix}"


def _write(results: Results, card: Card, target: Target, outputs: Outputs) -> None:
    table = results.table(card)
    images = results.by_image(card)
    rows = table.assign(dataset=target.dataset, model=target.model, split=None)[["dataset", "model", "split", *table]]
    if outputs.by_image:
        print_json(images)
    elif outputs.as_json:
        print_json(records(rows))
    if outputs.csv:
        write_csv(rows.assign(attributes=rows.attributes.map(";".join).astype(str)), outputs.csv)
    if outputs.coco:
        sizes = {outcome.source.image_id: outcome.size for outcome in results.outcomes if outcome.size}
        paths = {outcome.source.image_id: str(outcome.source.path) for outcome in results.outcomes}
        attribute_ids = {name: card.attribute_ids.get(name, place) for place, name in enumerate(card.attributes)}
        write_text(outputs.coco, json.dumps(coco_results(table, sizes, card.result_ids(), attribute_ids, paths)))
    lists = [path.with_suffix(".images.csv") for path in (outputs.csv, outputs.coco) if path]
    for path in dict.fromkeys(lists):
        write_csv(
            pd.DataFrame([image | {"detections": len(image["detections"])} for image in images]).convert_dtypes(), path
        )
    if not (lists or outputs.draw or outputs.as_json or outputs.by_image):
        columns = ["image_id", "class_name", "score", *XYXY, *(["attributes"] if card.attributes else [])]
        print_table(columns, _table_rows(images))
    counts = Counter(image["status"] for image in images)
    print(
        f"{counted(len(table), 'detection')} in {counted(counts['found'], 'image')}; "
        f"nothing found in {counts['nothing found']:,}; "
        f"{counts['not processed']:,} not processed" + (f". Each image is listed in {lists[0]}" if lists else ""),
        file=sys.stderr,
    )


def _table_rows(images: list[dict[str, Any]]) -> Iterator[list[Any]]:
    for image in images:
        if not image["detections"]:
            yield [image["image_id"], f"({image['status']})"]
        for found in image["detections"]:
            attributes = [", ".join(found["attributes"])] if "attributes" in found else []
            box = [round(found[side], 1) for side in XYXY]
            yield [image["image_id"], found["class_name"], found["score"], *box, *attributes]

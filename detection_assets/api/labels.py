"""Reading labels, and scoring anyone's predictions against them."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import pandas as pd

from detection_assets.datasets.dataset import Dataset
from detection_assets.errors import UserError
from detection_assets.evaluation.scoring import Scoring
from detection_assets.formats.loading import load_dataset, unpacked
from detection_assets.pipeline.scoring import Reading, measure, needs_masks
from detection_assets.settings.base import parse
from detection_assets.settings.datasets import ReadingSettings
from detection_assets.store.buckets import as_place


@dataclass(frozen=True, repr=False)
class Labels(Dataset):
    """A dataset as `read` returns it. `split("val")` gives a part of it.

    Attributes:
        images: A row an image: `image_id`, `path`, `width`, `height`, and the `split` that the labels give, if any.
        instances: A row an object: `image_id`, `class_name`, `x1`, `y1`, `x2`, `y2`, `area`, `rle`, `attributes`, …
        problems: What was repaired, dropped or noted: `file`, `line`, `kind`, `action` and `message`.
        classes: The classes' names.
    """

    problems: pd.DataFrame = field(default_factory=pd.DataFrame)
    _unpacked: ExitStack | None = None  # an archive's photos last as long as this does

    def split(self, *names: str) -> Self:
        """The images of these splits, with their objects."""
        given = sorted(set(self.images.split.dropna()))
        if missing := set(names) - set(given):
            raise UserError(f"The labels give no {min(missing)} split; they give {', '.join(given) or 'none'}.")
        return super().split(*names)

    def __repr__(self) -> str:
        counts = f"{len(self.images):,} images, {len(self.instances):,} objects, {len(self.classes):,} classes"
        return f"<Labels: {counts}, {len(self.problems):,} problems>"


def read(path: str | os.PathLike[str], **settings: Any) -> Labels:
    """Read a dataset, and check its labels against its photos. Nothing is stored.

    Args:
        path: A folder, a label file or an archive, in any format that is read. It may be a bucket's URL.
        **settings: A dataset's settings for reading, such as `images`, `format` or `rename_classes`.

    Raises:
        UserError: The labels cannot be recognised or read, or are implausible.
    """
    with ExitStack() as held:
        dataset, problems = load_dataset(held.enter_context(unpacked(_reading(path, settings))))
        return Labels(**vars(dataset), problems=problems, _unpacked=held.pop_all())


def score(
    labels: str | os.PathLike[str] | Dataset,
    predictions: str | os.PathLike[str] | pd.DataFrame,
    *,
    split: str | None = None,
    iou: float | Sequence[float] = (),
    metric: str | Sequence[str] = (),
    skip_unknown: bool = False,
    names: str | os.PathLike[str] | None = None,
    first_class: int | None = None,
    score_column: str | None = None,
    **settings: Any,
) -> pd.DataFrame:
    """Evaluate predictions, as `detection-assets score` does.

    Args:
        labels: What `read` takes, or what it returns.
        predictions: A table like `Model.predict`'s, for which `min_score=0` gives the pipeline's AP. Or COCO
            results, a folder of YOLO text, a Kaggle CSV, or a file that `predict` wrote.
        split: `train`, `val` or `test`, where the labels give splits.
        iou: The thresholds. By default, 0.50 to 0.95.
        metric: The metrics' names. By default, all that apply.
        skip_unknown: Leave out predictions of images and classes that the labels do not have.
        names: A file of the classes that the predictions number: a name a line, or a `data.yaml`.
        first_class: The number that the predictions give the first class.
        score_column: `first` or `last`: where YOLO rows give their score.
        **settings: For reading the labels, as in `read`.

    Returns:
        The columns `metric`, `class_name`, `iou` and `value`. A null class or IoU is the mean over them.

    Raises:
        UserError: A file cannot be read, or the predictions do not fit the labels.
    """
    reading = Reading(Path(names) if names else None, first_class, score_column, skip_unknown, split)
    only = [metric] if isinstance(metric, str) else list(metric)
    ious = [iou] if isinstance(iou, int | float) else list(iou)
    if isinstance(labels, Dataset):
        dataset = labels
    else:
        with unpacked(_reading(labels, settings)) as opened:
            dataset = reading.labels(as_place(labels), opened, masks=needs_masks(only))
    given = predictions if isinstance(predictions, pd.DataFrame) else Path(predictions).expanduser()
    return measure(Scoring(reading.eval_set(dataset, given)), ious, only)


def _reading(path: str | os.PathLike[str], settings: dict[str, Any]) -> ReadingSettings:
    return parse(ReadingSettings, settings | {"path": path}, "The call")

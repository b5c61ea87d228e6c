"""A dataset's settings, grouped by the stage that reads them."""

import re
from os import PathLike
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, PlainSerializer, PlainValidator, ValidationInfo, model_validator

from detection_assets.settings.base import Name, Settings
from detection_assets.store.buckets import Url, as_place

DEMO = "demo"  # no format of its own: it asks for the synthetic dataset

MissingLabels = Literal["set_aside", "background"]
Competition = Literal["imaterialist2019", "imaterialist2020", "none"]
PublicSource = Literal["voc2007", "voc2012", "voc2007+2012"]
MaskValues = Literal["instances", "classes", "binary"]
BoxFormat = Literal["xyxy", "xywh", "cxcywh"]
Oddity = Literal["tiny_objects", "whole_images", "stacked_objects", "class_per_object", "empty_file"]


def dataset_place(path: Path) -> Path:
    """Links are followed, but not from a file into a blob store, where it has neither its name nor its photos."""
    target = path.resolve()
    return path.parent.resolve() / path.name if target.is_file() and target.name != path.name else target


def _anchor(given: object, info: ValidationInfo) -> Path | Url:
    if not isinstance(given, str | PathLike | Url):
        raise ValueError("it must be a path or a URL")
    place = as_place(given)
    return place if isinstance(place, Url) else dataset_place(Path(info.context or ".") / place)


_Place = Annotated[Path | Url, PlainValidator(_anchor), PlainSerializer(str, when_used="json")]


def _listed(value: object) -> object:
    return [value] if isinstance(value, str | int) else value


class ListingSettings(Settings):
    """Where the files are, and which of them are labels."""

    path: _Place | None = None
    source: PublicSource | None = None
    format: str | None = None
    images: _Place | None = None

    @property
    def origins(self) -> int:
        return [bool(self.path), bool(self.source), self.format == DEMO].count(True)


class LabelSettings(Settings):
    """What a reader cannot always tell from the files."""

    missing_labels: MissingLabels | None = None
    mask_values: MaskValues | None = None
    mask_background: Annotated[list[str] | None, BeforeValidator(_listed)] = None
    class_attribute: str | None = None


class DecodingSettings(Settings):
    """How labels as written become masks, boxes and classes."""

    rle_order: Literal["column", "row"] | None = None
    size_mismatch: Literal["set_aside", "rescale", "ignore"] = "set_aside"
    rename_classes: dict[str, str] = {}
    classes: Annotated[Annotated[list[str], Field(min_length=1)] | None, BeforeValidator(_listed)] = None
    box_format: BoxFormat | None = None
    crowds: Literal["objects", "ignore"] | None = None
    plausible: Annotated[list[Oddity], BeforeValidator(_listed)] = []


class ReadingSettings(DecodingSettings, LabelSettings, ListingSettings):
    """All that it takes to read a dataset."""

    unlabelled: _Place | None = None
    competition: Competition | None = None


class SourceSettings(DecodingSettings, LabelSettings, ListingSettings):
    """One of a dataset's `sources`."""

    name: Name | None = None
    split: Literal["train", "val", "test"] | None = None
    masks_from_boxes: bool = False

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if self.origins != 1:
            raise ValueError("give exactly one of `path`, `source` and `format: demo`")
        return self


class SplitSettings(Settings):
    """How images are dealt. Each combination has a split memory of its own."""

    group_by: re.Pattern[str] | None = None
    split_seed: int = 0
    duplicates: Literal["re_encoded", "identical"] = "re_encoded"
    resplit: bool = False

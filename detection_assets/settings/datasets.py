"""A dataset's settings, grouped by the stage that reads them."""

import re
from typing import Literal

from detection_assets.settings.base import Location, Settings

MissingLabels = Literal["set_aside", "background"]
Competition = Literal["imaterialist2019", "imaterialist2020", "none"]
PublicSource = Literal["voc2007", "voc2012", "voc2007+2012"]


class ListingSettings(Settings):
    """Where the files are, and which of them are labels."""

    path: Location | None = None
    source: PublicSource | None = None
    format: str | None = None
    images: Location | None = None
    unlabelled: Location | None = None


class DecodingSettings(Settings):
    """How labels as written become masks, boxes and classes."""

    rle_order: Literal["column", "row"] | None = None
    size_mismatch: Literal["set_aside", "rescale", "ignore"] = "set_aside"
    rename_classes: dict[str, str] = {}


class ReadingSettings(DecodingSettings, ListingSettings):
    """All that it takes to read a dataset."""

    missing_labels: MissingLabels | None = None
    competition: Competition | None = None


class SplitSettings(Settings):
    """How images are dealt. Each combination has a split memory of its own."""

    group_by: re.Pattern[str] | None = None
    split_seed: int = 0
    duplicates: Literal["re_encoded", "identical"] = "re_encoded"

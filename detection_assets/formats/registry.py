"""The table of formats, ours and other packages', and recognising which of them a path holds."""

from collections.abc import Callable
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path

from detection_assets.datasets.dataset import Dataset
from detection_assets.datasets.listing import Listing
from detection_assets.errors import UserError, load_plugin
from detection_assets.formats import coco, png_masks, rle_csv, voc, yolo
from detection_assets.formats.base import LabelSet, Reader
from detection_assets.store.atomic import publishing
from detection_assets.store.files import reading

ENTRY_POINTS = "detection_assets.formats"
DEMO = "demo"  # no format of its own: it asks for the synthetic dataset

_BUILT_IN: dict[str, Reader] = {"rle_csv": rle_csv, "voc": voc, "yolo": yolo, "coco": coco, "png_masks": png_masks}

Writer = Callable[[Dataset, Path], list[str]]


@cache
def readers() -> dict[str, Reader]:
    plugins = [entry for entry in entry_points(group=ENTRY_POINTS) if entry.name not in (*_BUILT_IN, DEMO)]
    return _BUILT_IN | {entry.name: load_plugin(entry) for entry in plugins}


def format_names() -> list[str]:
    return list(readers())


def recognise(path: Path, listing: Listing, only: str | None = None) -> LabelSet:
    """The one label set at `path`, among those of the format `only` if that is given."""
    if only and only not in readers():
        raise UserError(f"There is no format {only!r}; the formats are {', '.join(readers())}.")
    chosen = str(path) if path.is_file() else None
    with reading(path):
        label_sets = [
            label_set for name in ([only] if only else readers()) for label_set in readers()[name].find(listing, chosen)
        ]
    if len(label_sets) == 1:
        return label_sets[0]
    if label_sets:
        choices = "".join(f"\n  {choice.format}: {', '.join(choice.entries[:3])}" for choice in label_sets[:20])
        raise UserError(
            f"{path} holds {len(label_sets)} label sets. Choose one with `path` or `format` "
            f"(and `images`, if the photos lie apart):{choices}"
        )
    plugins = "".join(f"{name}, " for name in readers() if name not in _BUILT_IN)
    raise UserError(
        f"No {only + ' ' if only else ''}labels were recognised in {path}. These are read: {plugins}"
        "a CSV with a header such as `ImageId,EncodedPixels`, Pascal VOC XML, YOLO text, COCO JSON, "
        "and PNG masks in a `masks` folder."
    )


def writer(format_name: str) -> Writer:
    writers = {name: reader.write for name, reader in readers().items() if hasattr(reader, "write")}
    if format_name not in writers:
        raise UserError(f"The format {format_name!r} cannot be written; the choices are {', '.join(writers)}.")
    return writers[format_name]


def write_dataset(dataset: Dataset, folder: Path, format_name: str) -> list[str]:
    """Write photos and labels into a new folder. Returns notes on what the format could not hold."""
    write = writer(format_name)
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"{folder} already exists and is not an empty folder.")
    with publishing(folder) as draft:
        draft.mkdir()
        return write(dataset, draft)

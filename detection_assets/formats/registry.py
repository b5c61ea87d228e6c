"""The table of formats, ours and other packages', and recognising which of them a path holds."""

from collections.abc import Callable
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path

from detection_assets.datasets.archives import is_archive
from detection_assets.datasets.dataset import Dataset
from detection_assets.datasets.listing import Listing
from detection_assets.datasets.mask_files import MASK_FOLDER
from detection_assets.datasets.paths import folder_name, with_suffix
from detection_assets.errors import UserError, load_plugin
from detection_assets.formats import (
    box_csv,
    coco,
    cvat,
    label_studio,
    labelme,
    png_masks,
    predictions,
    rle_csv,
    via,
    voc,
    yolo,
)
from detection_assets.formats.base import LabelSet, Reader
from detection_assets.formats.signatures import unread_format
from detection_assets.settings.datasets import DEMO
from detection_assets.store.atomic import publishing
from detection_assets.store.files import reading

ENTRY_POINTS = "detection_assets.formats"

_BUILT_IN: dict[str, Reader] = {
    "rle_csv": rle_csv,
    "voc": voc,
    "yolo": yolo,
    "coco": coco,
    "png_masks": png_masks,
    "labelme": labelme,
    "cvat": cvat,
    "label_studio": label_studio,
    "via": via,
    "box_csv": box_csv,
    "predictions": predictions,
}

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
        label_sets = label_sets if only else _likeliest(label_sets)
        if not label_sets:
            raise UserError(_why_none(path, listing, chosen, only))
    if len(label_sets) > 1:
        choices = "".join(f"\n  {choice.format}: {', '.join(choice.entries[:3])}" for choice in label_sets[:20])
        raise UserError(
            f"{path} holds {len(label_sets)} label sets. Choose one with `path` or `format` "
            f"(and `images`, if the photos lie apart):{choices}"
        )
    return label_sets[0]


def _likeliest(label_sets: list[LabelSet]) -> list[LabelSet]:
    """Less those that only resemble one of our formats, and the last resorts where another format has a set."""
    real = [each for each in label_sets if each.format not in _BUILT_IN or not unread_format(each.files)]
    firm_formats = {each.format for each in real if not each.last_resort}
    return [each for each in real if not (each.last_resort and firm_formats - {each.format})]


def _why_none(path: Path, listing: Listing, chosen: str | None, only: str | None) -> str:
    formats = f"The formats that are read: {', '.join(readers())}."
    if not only and (unread := unread_format([chosen] if chosen else listing.files)):
        return f"{unread[0]} looks like {unread[1]}. That format is not read. {formats}"
    if not chosen and (archive := next((file for file in listing.files if is_archive(Path(file))), None)):
        return f"No labels were recognised in {path}. If they are in {archive}, give that as the path, or unpack it."
    masks = [file for file in with_suffix(listing.files, ".png") if MASK_FOLDER.search(folder_name(file))]
    if masks and not chosen and only in (None, "png_masks"):
        return (
            f"No mask's name matches a photo's in {path}. A mask such as {masks[0]} needs its photo's stem, "
            "with or without `_mask`. If the photos lie elsewhere, set `images`."
        )
    return f"No {only + ' ' if only else ''}labels were recognised in {path}. {formats}"


def writer(format_name: str) -> Writer:
    writers = {name: reader.write for name, reader in readers().items() if hasattr(reader, "write")}
    if format_name not in writers:
        raise UserError(f"The format {format_name!r} cannot be written; the choices are {', '.join(writers)}.")
    return writers[format_name]


def check_writable(folder: Path, format_name: str) -> None:
    """Commands ask this before their work."""
    writer(format_name)
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"{folder} already exists and is not an empty folder.")


def write_dataset(dataset: Dataset, folder: Path, format_name: str) -> list[str]:
    """Write photos and labels into a new folder. Returns notes on what the format could not hold."""
    check_writable(folder, format_name)
    with publishing(folder) as draft:
        draft.mkdir()
        notes = writer(format_name)(dataset, draft)
    if partial := dataset.unknown(dataset.classes).any(axis=1).sum():
        notes.append(f"No format can say that a class is unknown: {partial:,} images now seem to have none of those.")
    return notes

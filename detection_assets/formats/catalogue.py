"""The table of formats, and recognising which of them a path holds."""

from collections.abc import Callable
from pathlib import Path

from detection_assets.datasets.dataset import Dataset
from detection_assets.datasets.listing import Listing
from detection_assets.errors import UserError
from detection_assets.formats import coco, png_masks, rle_csv, voc, yolo
from detection_assets.formats.base import LabelSet, Reader
from detection_assets.store.atomic import publishing

READERS: dict[str, Reader] = {"rle_csv": rle_csv, "voc": voc, "yolo": yolo, "coco": coco, "png_masks": png_masks}
WRITERS: dict[str, Callable[[Dataset, Path], list[str]]] = {
    "rle_csv": rle_csv.write,
    "voc": voc.write,
    "yolo": yolo.write,
    "coco": coco.write,
}


def recognise(path: Path, listing: Listing, only: str | None = None) -> LabelSet:
    """The one label set at `path`, among those of the format `only` if that is given."""
    chosen = str(path) if path.is_file() else None
    try:
        found = [
            each for name, reader in READERS.items() if only in (None, name) for each in reader.find(listing, chosen)
        ]
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from None
    if len(found) == 1:
        return found[0]
    if found:
        choices = "".join(f"\n  {each.format}: {', '.join(each.entries[:3])}" for each in found[:20])
        raise UserError(
            f"{path} holds {len(found)} label sets. Choose one with `path` or `format` "
            f"(and `images`, if the photos lie apart):{choices}"
        )
    raise UserError(
        f"No {only + ' ' if only else ''}labels were recognised in {path}. These are read: "
        "a CSV with a header such as `ImageId,EncodedPixels`, Pascal VOC XML, YOLO text, COCO JSON, "
        "and PNG masks in a `masks` folder."
    )


def write_dataset(dataset: Dataset, folder: Path, format_name: str) -> list[str]:
    """Write photos and labels into a new folder. Returns notes on what the format could not hold."""
    if format_name not in WRITERS:
        raise UserError(f"The format {format_name!r} cannot be written; the choices are {', '.join(WRITERS)}.")
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"{folder} already exists and is not an empty folder.")
    with publishing(folder) as draft:
        draft.mkdir()
        return WRITERS[format_name](dataset, draft)

"""Knowing a label file's format by what it holds or where it lies, whether or not that format is read."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from detection_assets.datasets.paths import folder_of
from detection_assets.datasets.text import read_head

_END_BYTES = 32_000
_PROBED_FILES = 5  # of each suffix in a folder


class _Signature(NamedTuple):
    name: str
    suffixes: tuple[str, ...]
    words: tuple[bytes, ...] = ()  # all of which occur, in lower case
    row: bytes | None = None  # a pattern for some line


_JSON = (".json",)
_XML = (".xml",)
_TEXT = (".txt",)
_NUMBER = rb"-?[\d.]+"

# The first that fits counts. These go by the names of their readers.
_READ = (
    _Signature("coco", _JSON, (b'"file_name"',), rb'(?s)\A\s*\{(?!.*"segments_info")'),
    _Signature("labelme", _JSON, (b'"shapes"', b'"imagepath"')),
    _Signature("labelme", _JSON, (b'"shapes"', b'"shape_type"')),
    _Signature("via", _JSON, (b'"shape_attributes"',)),
    _Signature("via", _JSON, (b'"regions"', b'"file_attributes"')),
    _Signature("label_studio", _JSON, (b'"result"', b'"data"', b'"from_name"')),
    _Signature("label_studio", _JSON, (b'"annotations"', b'"data"', b'"was_cancelled"')),
    _Signature("label_studio", _JSON, (b'"annotations"', b'"data"', b'"drafts"')),
    _Signature("label_studio", _JSON, (b'"annotation_id"', b'"original_width"')),
    _Signature("predictions", _JSON, (b'"score"', b'"class_name"', b'"x1"')),
    _Signature("predictions", _JSON, (b'"score"', b'"category_name"', b'"file_name"', b'"bbox"'), rb"\A\s*\["),
)
_NOT_READ = (
    _Signature("panoptic COCO", _JSON, (b'"segments_info"',)),
    _Signature("COCO results, which name neither photos nor classes", _JSON, (b'"category_id"',), rb"\A\s*\["),
    _Signature("Datumaro JSON", _JSON, (b'"items"', b'"label_id"')),
    _Signature("Supervisely JSON", _JSON, (b'"classtitle"',)),
    _Signature("VoTT JSON", _JSON, (b'"asset"', b'"regions"')),
    _Signature("VIA 3", _JSON, (b'"vid_list"',)),
    _Signature("Create ML JSON", _JSON, (b'"annotations"', b'"coordinates"', b'"label"')),
    _Signature("Cityscapes polygons", _JSON, (b'"imgheight"', b'"objects"')),
    _Signature("BDD100K (Scalabel) JSON", _JSON, (b'"labels"', b'"box2d"')),
    _Signature("V7 Darwin JSON", _JSON, (b'"schema_ref"', b'"annotations"')),
    _Signature("GeoJSON", (".json", ".geojson"), (b'"featurecollection"',)),
    _Signature("Labelbox's export", (".json", ".ndjson"), (b'"data_row"',)),
    _Signature("a SageMaker manifest", (".manifest", ".jsonl"), (b'"source-ref"',)),
    _Signature("Hugging Face's metadata.jsonl", (".jsonl",), (b'"file_name"', b'"objects"')),
    _Signature("CrowdHuman's ODGT", (".odgt",)),
    _Signature("CVAT XML for video", _XML, (b"<annotations", b"<track ")),
    _Signature("the LabelMe web tool's XML", _XML, (b"<annotation", b"<pt>", b"<imagesize")),
    _Signature("KITTI tracklets", _XML, (b"<tracklets",)),
    _Signature("a 7z or RAR archive", (".7z", ".rar")),
    _Signature("TFRecord", (".tfrecord", ".record")),
    _Signature("NIfTI", (".nii", ".nii.gz")),
    _Signature("the UW-Madison GI Tract CSV", (".csv",), (b"id,class,segmentation", b"_slice_")),
    _Signature("Label Studio's CSV", (".csv",), (b"annotation_id", b"original_width")),
    _Signature("RetinaNet's CSV", (".csv",), row=rb"\A[^,\n]+\.\w{3,4}(,%b){4},[^,\n]+$" % _NUMBER),
    _Signature("KITTI text", _TEXT, row=rb"^[a-z_]+( %b){14}" % _NUMBER),
    _Signature("DOTA text", _TEXT, row=rb"^(%b ){8}[a-z][\w-]*( \d)?\s*$" % _NUMBER),
    _Signature("MOT text", _TEXT, row=rb"\A\d+,-?\d+(,%b){7,8}\s*$" % _NUMBER),
    _Signature("ICDAR text", _TEXT, row=rb'^(\d+[, ] ?){4}((\d+[, ]){4,5})?"[^\n]*"\s*$'),
    _Signature("VisDrone text", _TEXT, row=rb"\A(\d+,){4}[01],\d+,[012],[012],?\s*$"),
    _Signature("WIDER FACE text", _TEXT, row=rb"\A\S+\.jpg\s+\d+\s+(\d+ ){9}\d+"),
)
# Known by how their files' paths end. Their masks' values have meanings of their own, such as class × 256 + instance.
_LAYOUTS = {
    "Cityscapes": r"_gt(fine|coarse)_\w+\.png",
    "KITTI segmentation": r"/instance/\d{6}_1[01]\.png",
    "MOTS": r"/instances/labels\.txt",
    "Mapillary Vistas": r"/v(1\.2|2\.0)/(instances|labels|panoptic)/[^/]+\.png",
    "ADE20K": r"_atr\.txt|/instance_\d+_ade_[^/]+\.png",
    "CamVid": r"/(train|val|test)annot/[^/]+\.png",
    "SYNTHIA": r"/gt/(labels|color)/stereo_\w+/\w+/\d+\.png",
}
_READERS = {signature.name for signature in _READ}


def identify(path: str) -> str | None:
    """A reader's name, or that of a format that is not read. Formats that recognise their own files give None."""
    status = os.stat(path)
    return _identify(path, status.st_size, status.st_ctime_ns)


def unread_format(files: Iterable[str]) -> tuple[str, str] | None:
    """A file in a known format that is not read, and that format's name."""
    seen: Counter[tuple[str, str]] = Counter()
    for file in files:
        kind = (folder_of(file), file.rpartition(".")[2])
        seen[kind] += 1
        if seen[kind] <= _PROBED_FILES and (name := _layout_of(file) or identify(file)) and name not in _READERS:
            return file, name
    return None


def _layout_of(file: str) -> str | None:
    path = file.lower().replace(os.sep, "/")
    return next((name for name, ending in _LAYOUTS.items() if re.search(f"({ending})$", path)), None)


@lru_cache(maxsize=1 << 18)  # several readers ask of each file
def _identify(path: str, size: int, changed: int) -> str | None:
    signatures = [each for each in (*_READ, *_NOT_READ) if path.lower().endswith(each.suffixes)]
    if not signatures:
        return None
    text = read_head(path, _END_BYTES)
    if size > _END_BYTES:  # JSON's keys come in any order
        with open(path, "rb") as file:
            file.seek(-_END_BYTES, os.SEEK_END)
            text += file.read().replace(b"\0", b"")
    text = text.lower()
    for name, _, words, row in signatures:
        if all(word in text for word in words) and (not row or re.search(row, text, re.MULTILINE)):
            return name
    return None

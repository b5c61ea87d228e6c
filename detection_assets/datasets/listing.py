"""The files under a dataset's folders, and what their paths say about them."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from detection_assets.datasets.images import IMAGE_SUFFIXES
from detection_assets.errors import UserError
from detection_assets.store.root import MARKER

_SPLIT_WORD = re.compile(r"(?<![a-z])(trainval|train(?:ing)?|val(?:id|idation)?|test(?:ing)?)(?![a-z])")
_MASK_FOLDER = re.compile(r"masks?(?![a-z])|^instances?$")
_MASK_ENDING = re.compile(r"[_.-](masks?|instances?|labels?|gt|seg)$")


def scan(folder: Path, skip: Iterable[Path | None] = ()) -> list[str]:
    """Every file under `folder`, sorted, less hidden files, stores and the folders in `skip`."""
    if not folder.is_dir():
        raise UserError(f"The folder {folder} does not exist.")
    visited = {str(path.resolve()) for path in skip if path}

    def walk(directory: str) -> Iterator[str]:
        real = os.path.realpath(directory)
        if real in visited:  # links are followed, but never twice to one place
            return
        visited.add(real)
        entries = list(os.scandir(directory))
        if any(entry.name == MARKER for entry in entries):
            return
        for entry in sorted(entries, key=lambda entry: (entry.is_symlink(), entry.name)):
            if entry.name.startswith(".") or entry.name in ("__MACOSX", "@eaDir"):
                continue
            if entry.is_dir():
                yield from walk(entry.path)
            elif entry.is_file():
                entry.path.encode()  # raises where the name is not UTF-8
                yield entry.path

    try:
        return sorted(walk(str(folder)))
    except OSError as error:
        raise UserError(f"Cannot list {error.filename}: {error.strerror}.") from None
    except UnicodeEncodeError as error:
        raise UserError(f"The name {error.object!a} is not UTF-8; rename the file.") from None


def with_suffix(files: Iterable[str], *suffixes: str) -> list[str]:
    return [file for file in files if file.lower().endswith(suffixes)]


def stem(path: str) -> str:
    name = path.rpartition(os.sep)[2]
    return name.rpartition(".")[0] or name


def folded(text: str) -> str:
    """Text as it compares across file systems, which differ in case and in how they store accents."""
    return text.lower() if text.isascii() else unicodedata.normalize("NFC", text).lower()


@cache
def split_named(text: str) -> str | None:
    """The split that the deepest part of a relative path names, as in `valid/images` or `train2017`."""
    for part in reversed(re.split(r"[\\/]", text.lower())):
        if word := _SPLIT_WORD.search(part):
            return next(split for split in ("train", "val", "test") if word[0].startswith(split))
    return None


@dataclass(frozen=True)
class Listing:
    """The files under a dataset's folder, and the images that its labels may name."""

    root: str
    files: list[str]
    image_root: str
    image_files: list[str]

    def relative(self, path: str) -> str:
        root = self.root if path.startswith(self.root + os.sep) or path == self.root else self.image_root
        return path[len(root) + 1 :]

    def split_of_folder(self, path: str) -> str | None:
        return split_named(self.relative(path).rpartition(os.sep)[0])

    def across_splits(self, paths: Iterable[str]) -> list[list[str]]:
        """The paths in groups whose members differ only in the split that they name."""
        groups = defaultdict(list)
        for path in paths:
            groups[_SPLIT_WORD.sub("*", self.relative(path).lower())].append(path)
        return list(groups.values())

    def folders_across_splits(self, files: Iterable[str]) -> list[list[str]]:
        """The files in groups whose folders differ only in the split that they name."""
        folders = defaultdict(list)
        for file in files:
            folders[file.rpartition(os.sep)[0]].append(file)
        return [[file for folder in group for file in folders[folder]] for group in self.across_splits(folders)]

    @cached_property
    def masks(self) -> dict[str, str]:
        """Each mask image, with the stem of the photo that it belongs to.

        A folder's name is not enough, since `face_masks` may hold photos: some of its files must pair with one.
        """
        folders: dict[str, list[str]] = defaultdict(list)
        for file in with_suffix(sorted({*self.files, *self.image_files}), ".png", ".tif", ".tiff", ".bmp"):
            folders[file.rpartition(os.sep)[0]].append(file)
        # Files lie in a mask folder, or one level down in a folder for each photo.
        mask_folders: dict[str, str] = {}  # by candidate file
        for folder, files in folders.items():
            if _names_masks(folder):
                mask_folders |= dict.fromkeys(files, folder)
            elif _names_masks(parent := os.path.dirname(folder)):
                mask_folders |= dict.fromkeys(files, parent)
        if not mask_folders:
            return {}
        photo_stems = {folded(stem(file)) for file in self.image_files if file not in mask_folders}
        owners = {}
        paired_folders = set()
        for file, mask_folder in mask_folders.items():
            mask_stem = folded(stem(file))
            parts = Path(folded(file)).parts
            names = (parts[-2], parts[-3], mask_stem, _MASK_ENDING.sub("", mask_stem))
            owners[file] = next((name for name in names if name in photo_stems), mask_stem)
            if owners[file] in photo_stems:
                paired_folders.add(mask_folder)
        return {file: owner for file, owner in owners.items() if mask_folders[file] in paired_folders}

    @cached_property
    def photos(self) -> list[str]:
        return [file for file in self.image_files if file not in self.masks]


def _names_masks(folder: str) -> bool:
    return bool(_MASK_FOLDER.search(os.path.basename(folder).lower()))


def list_dataset(path: Path, images: Path | None = None, skip: Iterable[Path | None] = ()) -> Listing:
    """List the dataset at `path`, a folder or a label file, whose photos may lie apart in `images`."""
    if not path.exists():
        raise UserError(f"The path {path} does not exist.")
    skip = list(skip)
    root = path if path.is_dir() else path.parent
    files = scan(root, skip)
    image_root = root
    image_files = with_suffix(files, *IMAGE_SUFFIXES)
    if not image_files and root.name.lower() in ("annotations", "labels"):  # one folder of a usual layout
        image_root = root.parent
        around = scan(root.parent, skip)
        image_files = with_suffix(around, *IMAGE_SUFFIXES)
        # Its names and split lists lie beside it.
        for file in with_suffix(around, ".txt", ".yaml", ".yml", ".names"):
            parts = Path(file).relative_to(root.parent).parts
            if len(parts) == 1 or parts[0].lower() == "imagesets":
                files.append(file)
    if images:
        image_root = images
        image_files = with_suffix(scan(images, skip), *IMAGE_SUFFIXES)
    return Listing(str(root), files, str(image_root), image_files)

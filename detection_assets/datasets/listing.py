"""The files under a dataset's folders."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath

from detection_assets.datasets.images import IMAGE_SUFFIXES, UNREAD_SUFFIXES
from detection_assets.datasets.mask_files import pair_masks, previews
from detection_assets.datasets.paths import PHOTO_FOLDER, SPLIT_WORD, folder_of, split_named, with_suffix
from detection_assets.errors import UserError
from detection_assets.store.root import MARKER

_LABEL_FOLDER = re.compile(r"annotations|labels|masks|segmentation(class|object)", re.IGNORECASE)


def is_litter(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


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
            if is_litter(entry.name):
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


def unread_media(files: Iterable[str]) -> dict[str, str]:
    """For each kind of photo or video that is not read: its first file, and a sentence that counts them."""
    by_suffix = defaultdict(list)
    for file in with_suffix(files, *UNREAD_SUFFIXES):
        by_suffix[file.rpartition(".")[2].upper()].append(file)
    return {same[0]: f"{kind} is not read, so {len(same):,} such files are skipped" for kind, same in by_suffix.items()}


@dataclass(frozen=True)
class Listing:
    """The files under a dataset's folder, and the images that its labels may name."""

    root: str
    files: list[str]
    image_root: str
    image_files: list[str]  # photos and masks, and what only looks like them

    def relative(self, path: str) -> str:
        root = self.root if path.startswith(self.root + os.sep) or path == self.root else self.image_root
        return path[len(root) + 1 :]

    def split_of_folder(self, path: str) -> str | None:
        return split_named(folder_of(self.relative(path)))

    def across_splits(self, paths: Iterable[str], ignoring: str = "") -> list[list[str]]:
        """The paths in groups whose members differ only in the split that they name, and in a pattern's matches."""
        groups = defaultdict(list)
        for path in paths:
            groups[SPLIT_WORD.sub("*", re.sub(ignoring, "", self.relative(path).lower()))].append(path)
        return list(groups.values())

    def folders_across_splits(self, files: Iterable[str]) -> list[list[str]]:
        """The files in groups whose folders differ only in the split that they name."""
        folders = defaultdict(list)
        for file in files:
            folders[folder_of(file)].append(file)
        return [[file for folder in group for file in folders[folder]] for group in self.across_splits(folders)]

    def nested_sets(self, files: Iterable[str], *holders: str) -> list[list[str]]:
        """As `folders_across_splits`, where all that lies under a folder named in `holders` counts as lying in it."""
        folders = defaultdict(list)
        for file in files:
            parts = folder_of(file).split(os.sep)
            levels = range(self.root.count(os.sep), len(parts))
            last = max((level for level in levels if parts[level].lower() in holders), default=len(parts))
            folders[os.sep.join(parts[: last + 1])].append(file)
        return [[file for folder in group for file in folders[folder]] for group in self.across_splits(folders)]

    @cached_property
    def masks(self) -> dict[str, str]:
        """Each mask image, with the stem of the photo that it belongs to."""
        images = with_suffix(sorted({*self.files, *self.image_files}), *IMAGE_SUFFIXES)
        return pair_masks(images, with_suffix(self.image_files, *IMAGE_SUFFIXES), self._telling_part)

    @cached_property
    def photos(self) -> list[str]:
        images = [file for file in with_suffix(self.image_files, *IMAGE_SUFFIXES) if file not in self.masks]
        drawn = previews(images, self.relative)
        return [file for file in images if file not in drawn]

    def _telling_part(self, path: str) -> str:
        """The dataset's own name says nothing, unless the photos lie apart and it holds only labels."""
        if self.root != self.image_root and (path + os.sep).startswith(self.root + os.sep):
            return path[len(folder_of(self.root)) + 1 :]
        return self.relative(path)


def list_dataset(path: Path, images: Path | None = None, skip: Iterable[Path | None] = ()) -> Listing:
    """List the dataset at `path`, a folder or a label file, whose photos may lie apart in `images`."""
    if not path.exists():
        raise UserError(f"The path {path} does not exist.")
    skip = list(skip)
    root = path if path.is_dir() else path.parent
    files = scan(root, skip)
    image_root = root
    image_files = _media(files)
    own_photos = root.parent.with_name("images") / root.name if root.parent.name == "labels" else None
    if own_photos and own_photos.is_dir() and not image_files:  # one split of YOLO's layout
        image_root = root.parents[1]
        image_files = _media(scan(own_photos, skip))
        files += with_suffix(sorted(map(str, image_root.iterdir())), ".yaml", ".yml", ".names", "classes.txt")
    elif _is_part_of_a_layout(root, image_files):
        image_root = root.parent
        around = scan(root.parent, skip)
        image_files = _media(around)
        # Its names and split lists lie beside it.
        for file in with_suffix(around, ".txt", ".yaml", ".yml", ".names"):
            parts = Path(file).relative_to(root.parent).parts
            if len(parts) == 1 or parts[0].lower() == "imagesets":
                files.append(file)
    if images:
        image_root = images
        image_files = _media(scan(images, skip))
    return Listing(str(root), files, str(image_root), image_files)


def surroundings(folder: PurePosixPath) -> PurePosixPath:
    """The outermost folder that `list_dataset` may look into, though none above a relative path's first."""
    levels = 2 if folder.parent.name == "labels" else 1 if _LABEL_FOLDER.fullmatch(folder.name) else 0
    return PurePosixPath(*folder.parts[: max(1, len(folder.parts) - levels)])


def _media(files: Iterable[str]) -> list[str]:
    return with_suffix(files, *IMAGE_SUFFIXES, *UNREAD_SUFFIXES)


def _is_part_of_a_layout(folder: Path, image_files: list[str]) -> bool:
    """Whether it is the labels' folder in a usual layout. Images in it are masks if the photos lie beside it."""
    if not _LABEL_FOLDER.fullmatch(folder.name):
        return False
    if not image_files:
        return True
    siblings = [sibling for sibling in folder.parent.iterdir() if PHOTO_FOLDER.fullmatch(sibling.name)]
    photos = [photo for sibling in siblings if sibling.is_dir() for photo in _media(scan(sibling))]
    return bool(Listing(str(folder), image_files, str(folder.parent), photos).masks)

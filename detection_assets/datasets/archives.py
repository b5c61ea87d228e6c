"""Unpacking a dataset that came as an archive."""

import lzma
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path, PurePath, PurePosixPath

from detection_assets.datasets.limits import MAX_UNPACKING_RATIO
from detection_assets.datasets.listing import is_litter
from detection_assets.errors import UserError

_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
# RuntimeError is zipfile's word for a password, or an unknown compression.
_FAULTS = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, RuntimeError, ValueError)


def has_archive_suffix(path: PurePath) -> bool:
    return path.name.lower().endswith(_SUFFIXES)


def is_archive(path: Path) -> bool:
    return has_archive_suffix(path) and path.is_file()


def unpack(archive: Path, folder: Path) -> None:
    """Into a new folder, and nowhere else."""
    folder.mkdir()
    try:
        if archive.suffix.lower() == ".zip":
            with zipfile.ZipFile(archive, metadata_encoding="utf-8") as zipped:
                members = [member for member in zipped.infolist() if member.filename != "/"]  # Dropbox lists its root
                for member in members:
                    member.filename = member.filename.replace("\\", "/")  # as PowerShell writes them
                _check(((member.filename, member.file_size) for member in members), archive, folder)
                zipped.extractall(folder, members)
        else:
            with tarfile.open(archive) as tar:
                _check(((member.name, member.size) for member in tar), archive, folder)
                tar.extractall(folder, filter="data")
    except UnicodeDecodeError as error:
        raise UserError(f"{archive} has a name that is not UTF-8, {error.object!r}. Unpack it yourself.") from None
    except _FAULTS as error:
        raise UserError(f"{archive} cannot be unpacked: {error}.") from None


def contents(folder: Path) -> Path:
    """The dataset's own folder within what was unpacked: most archives wrap it in one more."""
    entries = [entry for entry in folder.iterdir() if not is_litter(entry.name)]
    return entries[0] if len(entries) == 1 and entries[0].is_dir() else folder


def _check(members: Iterable[tuple[str, int]], archive: Path, folder: Path) -> None:
    """Of each member's name and size, before anything is written."""
    limit = max(1 << 30, MAX_UNPACKING_RATIO * archive.stat().st_size)
    free = shutil.disk_usage(folder).free
    total = 0
    for name, size in members:
        if name.startswith("/") or ".." in PurePosixPath(name).parts:
            raise ValueError(f"{name!r} would lie outside its folder")
        total += size
        if total > limit:
            raise ValueError(f"it would grow past the limit of {MAX_UNPACKING_RATIO} times its size")
        if total > free:
            raise ValueError(f"it needs more than the {free >> 20:,} MiB that are free at {folder.parent}")

"""A folder's manifest, by which damage to it is noticed."""

import os
from collections.abc import Iterable
from pathlib import Path

from pydantic import BaseModel, ValidationError

from detection_assets.errors import DamagedError
from detection_assets.store.atomic import write_text
from detection_assets.store.files import content_hashes, file_hash
from detection_assets.store.fingerprints import fingerprint

MANIFEST = "manifest.json"

_HASH_MEMO = ".hashes"
_ALWAYS_HASHED_BYTES = 32 << 20  # a larger folder's files are read again only when their sizes or times differ


class Manifest(BaseModel):
    files: dict[str, str]  # the content hash of each relative path
    parents: list[str] = []  # the artifacts that it was made from, as `name/key`
    checksum: str = ""  # of the two fields above

    def expected_checksum(self) -> str:
        return fingerprint(self.files, self.parents)


def list_files(folder: Path) -> Manifest:
    """The manifest of a folder as it now stands."""
    paths = sorted(path for path in folder.rglob("[!.]*") if path.is_file() and path != folder / MANIFEST)
    paths = [path for path in paths if path.parent.name != _HASH_MEMO]
    return Manifest(files={path.relative_to(folder).as_posix(): file_hash(str(path)) for path in paths})


def seal(folder: Path, parents: Iterable[str] = ()) -> Manifest:
    manifest = list_files(folder)
    manifest.parents = sorted(set(parents))
    manifest.checksum = manifest.expected_checksum()
    write_text(folder / MANIFEST, manifest.model_dump_json(indent=1))
    return manifest


def read_manifest(folder: Path) -> Manifest:
    try:
        manifest = Manifest.model_validate_json((folder / MANIFEST).read_bytes())
    except FileNotFoundError:
        raise DamagedError(f"{folder / MANIFEST} is missing") from None
    except ValidationError:
        raise DamagedError(f"{folder / MANIFEST} is damaged") from None
    if manifest.checksum != manifest.expected_checksum():
        raise DamagedError(f"{folder / MANIFEST} is damaged")
    return manifest


def verify_present(folder: Path, suffixes: tuple[str, ...]) -> None:
    """Check those files of a folder that has left the store. Its owner may edit or leave out the others."""
    sealed = read_manifest(folder).files if (folder / MANIFEST).exists() else {}
    for name, sealed_hash in sealed.items():
        if name.endswith(suffixes) and (folder / name).is_file() and file_hash(str(folder / name)) != sealed_hash:
            raise DamagedError(
                f"{folder / name} cannot be loaded: it is damaged, or is not the file that {MANIFEST} lists."
            )


def verify(folder: Path, *, thorough: bool = False) -> Manifest:
    """The manifest of a folder whose files are all as they were sealed. Raises `DamagedError` otherwise.

    `thorough` reads every file, however large, and writes nothing.
    """
    manifest = read_manifest(folder)
    paths = [os.path.join(folder, name) for name in manifest.files]
    try:
        size = sum(map(os.path.getsize, paths))
    except (FileNotFoundError, NotADirectoryError) as error:
        raise DamagedError(f"{error.filename} is missing") from None
    if size <= _ALWAYS_HASHED_BYTES or thorough or not os.access(folder, os.W_OK):
        hashes = list(map(file_hash, paths))
    else:
        hashes = content_hashes(folder / _HASH_MEMO, paths)
    for path, sealed_hash, present_hash in zip(paths, manifest.files.values(), hashes, strict=True):
        if present_hash != sealed_hash:
            raise DamagedError(f"{path} is damaged")
    return manifest

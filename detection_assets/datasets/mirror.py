"""Local copies of what lies in object storage, which are then read as any folder is."""

import os
import re
import zlib
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from filelock import FileLock

from detection_assets.bars import bar
from detection_assets.datasets.archives import has_archive_suffix
from detection_assets.datasets.images import UNREAD_SUFFIXES
from detection_assets.datasets.listing import is_litter, surroundings
from detection_assets.errors import UserError
from detection_assets.store.atomic import discard, publishing
from detection_assets.store.buckets import Client, Url

_CONNECTIONS = 16
_BATCH = 2000  # of downloads that are queued at once
_COPY = re.compile(r".*/cache/[^/]+/buckets/(s3|gs)/(.+)")


@dataclass(frozen=True)
class Mirror:
    """`s3://bucket/key` is kept as `root/s3/bucket/key`. A local place stands for itself.

    A copy's modification time is a checksum of its ETag. So there is no index to lose, an interrupted download goes
    on where it stopped, and a copy that has been edited is fetched again.
    """

    root: Path
    before_changing: Callable[[], None] = lambda: None

    def local(self, place: Path | Url) -> Path:
        return self.root / place.scheme / place.path if isinstance(place, Url) else place

    def photos(self, place: Path | Url) -> Path:
        """Bring a folder of photos, or an archive, up to date."""
        if isinstance(place, Url):
            client = Client(place.scheme)
            self._update(client, place, _listed(client, place))
        return self.local(place)

    def dataset(self, path: Path | Url | None, images: Path | Url | None) -> tuple[Path | None, Path | None]:
        """Bring those two settings' places up to date, with all that a reader may look at."""
        if isinstance(path, Url):
            client = Client(path.scheme)
            etags = _listed(client, path)
            around = _surroundings(path, is_file=str(path.path) in etags)
            self._update(client, around, etags if around == path else _listed(client, around))
            if images and self.local(images).is_relative_to(self.local(around)):
                images = self.local(images)
        return self.local(path) if path else None, self.photos(images) if images else None

    def keep_only(self, places: Iterable[Path | Url]) -> None:
        urls = [place for place in places if isinstance(place, Url)]
        if self.root.exists():
            with self._lock():
                kept = [self.local(_surroundings(url, is_file=self.local(url).is_file())) for url in urls]
                _discard_beside(self.root, kept)

    def _update(self, client: Client, url: Url, etags: dict[str, str]) -> None:
        keys = _keys_by_file(etags, str(self.root / url.scheme), url)
        with self._lock():
            held = _stamps(self.local(url))
            gone = held.keys() - keys.keys()
            due = [file for file, key in keys.items() if held.get(file) != _stamp(etags[key])]
            if gone or due:
                self.before_changing()
            for file in gone:
                os.unlink(file)

            def fetch(file: str) -> None:
                _fetch(client, keys[file], etags[keys[file]], Path(file))

            with ThreadPoolExecutor(_CONNECTIONS) as pool, bar("Downloading files", len(due)) as update:
                for start in range(0, len(due), _BATCH):
                    for done, _ in enumerate(pool.map(fetch, due[start : start + _BATCH]), start + 1):
                        update(done)

    def _lock(self) -> FileLock:
        return FileLock(self.root.with_name(f".{self.root.name}.lock"))


def original(path: str) -> Path | Url:
    """The object that a file in a store's mirror is a copy of. Any other file is itself."""
    copy = _COPY.fullmatch(path)
    return Url(copy[1], PurePosixPath(copy[2])) if copy else Path(path)


def _listed(client: Client, url: Url) -> dict[str, str]:
    if not (etags := client.etags(url)):
        raise UserError(f"There is nothing at {url}.")
    return etags


def _surroundings(url: Url, *, is_file: bool) -> Url:
    if is_file and has_archive_suffix(url.path):
        return url
    return replace(url, path=surroundings(url.path.parent if is_file else url.path))


def _keys_by_file(keys: Collection[str], root: str, url: Url) -> dict[str, str]:
    """Hidden names are left out, as on a disk. That takes in `..`, so no key leads outside `root`."""
    files: dict[str, str] = {}
    depth = len(url.path.parts)
    for key in keys:
        parts = list(filter(None, key.split("/")))
        if not any(map(is_litter, parts[depth:])):
            file = os.path.join(root, *parts)
            if files.setdefault(file, key) != key:
                raise UserError(f"{url.scheme}://{key} and {url.scheme}://{files[file]} would be one file. Rename one.")
    # Some tools mark a folder with an empty object of its name.
    folders = {str(parent) for folder in set(map(os.path.dirname, files)) for parent in Path(folder, "_").parents}
    return {file: key for file, key in files.items() if file not in folders}


def _stamp(etag: str) -> int:
    """A time in the past, in whole seconds, which survive any archive."""
    return zlib.crc32(etag.encode()) >> 2


def _stamps(place: Path) -> dict[str, float]:
    below = (os.path.join(folder, name) for folder, _, names in os.walk(place) for name in names)
    return {file: os.stat(file).st_mtime for file in ([str(place)] if place.is_file() else below)}


def _fetch(client: Client, key: str, etag: str, file: Path) -> None:
    if file.is_dir():  # it has become an object
        discard(file)
    with publishing(file) as draft:
        if key.lower().endswith(UNREAD_SUFFIXES):  # a video is only reported, by its name
            draft.touch()
        else:
            client.download(key, draft)
        os.utime(draft, (_stamp(etag), _stamp(etag)))


def _discard_beside(folder: Path, kept: list[Path]) -> None:
    for entry in folder.iterdir():
        if not any(place.is_relative_to(entry) for place in kept):
            discard(entry)
        elif entry not in kept:
            _discard_beside(entry, kept)

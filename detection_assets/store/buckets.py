"""Object storage, through fsspec. Its clients find the credentials, and retry what is transient."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any, Self

from detection_assets.errors import TransientError, UserError, require_extra

_CLIENTS = {"s3": "s3fs", "gs": "gcsfs"}  # by scheme, which is also the extra's name
_SECRETS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+]+)://(.*)", re.DOTALL)


@dataclass(frozen=True)
class Url:
    """An object, or a prefix that stands for a folder."""

    scheme: str
    path: PurePosixPath  # from the bucket's name on

    def __str__(self) -> str:
        return f"{self.scheme}://{self.path}"

    def __truediv__(self, name: str) -> Self:
        return replace(self, path=self.path / name)


def as_place(given: str | os.PathLike[str] | Url) -> Path | Url:
    """A URL, or else a local path. No error repeats a URL that may hold a secret."""
    if isinstance(given, Url):
        return given
    if not (url := _URL.fullmatch(os.fspath(given))):
        return Path(given).expanduser()
    scheme = url[1].lower()
    path = PurePosixPath(url[2])
    if scheme not in _CLIENTS:
        raise UserError(f"{scheme}:// is not supported. Give a local path, or an s3:// or gs:// URL.")
    if re.match(r"[^/]*[:@]", url[2]) or "?" in url[2]:
        raise UserError(
            f"Write {scheme}://bucket/folder, and leave the credentials and the endpoint to the environment."
        )
    if path.is_absolute() or not path.parts or ".." in path.parts:
        raise UserError(f"{given} must be a bucket's name and a path within it, as in {scheme}://bucket/folder.")
    return Url(scheme, path)


class Client:
    """Any failure raises `TransientError`, so that none is taken for missing data."""

    def __init__(self, scheme: str) -> None:
        require_extra(scheme, _CLIENTS[scheme], needed_by=f"{scheme}://")
        import fsspec

        self._scheme = scheme
        with self._explaining("", "opened"):
            self._storage: Any = fsspec.filesystem(scheme, skip_instance_cache=True, use_listings_cache=False)

    def etags(self, url: Url) -> dict[str, str]:
        """Of the object at `url`, or of all that lie under it. A key starts with the bucket's name."""
        with self._explaining(url.path, "listed"):
            found = self._storage.find(str(url.path), detail=True)
        return {
            key: entry.get("ETag") or entry["etag"]
            for key, entry in found.items()
            if entry["type"] == "file" and not key.endswith("/")  # as a console marks an empty folder
        }

    def download(self, key: str, file: Path) -> None:
        with self._explaining(key, "downloaded"):
            self._storage.get_file(key, str(file))

    def upload(self, file: Path, key: str) -> None:
        with self._explaining(key, "written"):
            self._storage.put_file(str(file), key)

    def delete(self, key: str) -> None:
        with self._explaining(key, "deleted"):
            self._storage.rm_file(key)

    @contextmanager
    def _explaining(self, key: object, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the clients raise many kinds
            cause = f"{type(error).__name__}: {error}".removesuffix(".")
            for secret in filter(None, (os.environ.get(name, "").strip() for name in _SECRETS)):
                cause = cause.replace(secret, "***")
            raise TransientError(f"{self._scheme}://{key} cannot be {action} ({cause}).") from None

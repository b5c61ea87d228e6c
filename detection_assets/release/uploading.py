"""Putting an export into object storage, which cannot replace a folder in one step."""

import tempfile
from pathlib import Path

from detection_assets.errors import DamagedError
from detection_assets.settings.card import CARD_FILE
from detection_assets.store.buckets import Client, Url
from detection_assets.store.files import file_hash
from detection_assets.store.seals import MANIFEST, read_manifest


def holds_only_an_export(url: Url, sign: str) -> bool:
    """Whether all that is there, if anything, is as a manifest there lists it. An export's lists the file `sign`."""
    client = Client(url.scheme)
    names = _names(client, url)
    if MANIFEST not in names:
        return not names
    with tempfile.TemporaryDirectory() as scratch:

        def downloaded(name: str) -> Path:
            copy = Path(tempfile.mkdtemp(dir=scratch), Path(name).name)
            client.download(f"{url.path}/{name}", copy)
            return copy

        try:
            sealed = read_manifest(downloaded(MANIFEST).parent).files
        except DamagedError:
            return False
        names.remove(MANIFEST)
        if sign not in sealed or not names <= sealed.keys():
            return False
        return all(file_hash(str(downloaded(name))) == sealed[name] for name in names)


def upload(folder: Path, url: Url) -> None:
    """The card goes first and comes last, so that half an export cannot be loaded.

    The manifest always lists what is there, so that half an export can be replaced.
    """
    client = Client(url.scheme)
    for name in sorted(_names(client, url) - {MANIFEST}, key=lambda name: name != CARD_FILE):
        client.delete(f"{url.path}/{name}")
    for name in [MANIFEST, *sorted(read_manifest(folder).files, key=lambda name: name == CARD_FILE)]:
        client.upload(folder / name, f"{url.path}/{name}")


def _names(client: Client, url: Url) -> set[str]:
    return {key.removeprefix(f"{url.path}/") for key in client.etags(url)}

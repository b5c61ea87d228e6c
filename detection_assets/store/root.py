"""The `output` folder: its format, and where each thing lies in it."""

import json
from contextlib import suppress
from pathlib import Path

from detection_assets.errors import Outdated, UserError
from detection_assets.store.atomic import write_text
from detection_assets.store.seals import seal

FORMAT_VERSION = 2
MARKER = "detection-store.json"


class Store:
    def __init__(self, root: Path, *, read_only: bool = False) -> None:
        """Where a step would change a `read_only` store's artifacts or state, it raises `Outdated`."""
        self.root = root
        self.read_only = read_only
        if (found := self.format()) > FORMAT_VERSION:
            raise UserError(
                f"{root} is a store of format {found}, and this release reads up to format {FORMAT_VERSION}. "
                "Upgrade detection-assets, or choose another `output`."
            )

    def claim(self) -> None:
        """Mark the folder as a store, before writing to it. That also keeps it from being scanned as a dataset."""
        if (found := self.format()) != FORMAT_VERSION:
            self.require_writable()
            try:
                if found == 1:
                    self._seal_artifacts()
                write_text(self.root / MARKER, json.dumps({"format": FORMAT_VERSION}))
            except OSError as error:
                raise UserError(f"Cannot write to the `output` folder {self.root}: {error.strerror}.") from None

    def require_writable(self) -> None:
        if self.read_only:
            raise Outdated

    def format(self) -> int:
        """0 without a readable marker, as in a restored backup."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            return int(json.loads((self.root / MARKER).read_bytes())["format"])
        return 0

    def _seal_artifacts(self) -> None:
        """Those of format 1 stay readable, until runs replace them."""
        for pattern in ("[!_]*/*/[!.]*/facts.json", "[!_]*/*/*/[!.]*/facts.json"):
            for facts in (self.root / "artifacts").glob(pattern):
                seal(facts.parent)

"""The pages under `<output>/reports`, which link to each other and say what is in service now."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from detection_assets.errors import UserError
from detection_assets.reports import leaderboard
from detection_assets.reports.context import CHAMPION_PAGE, Context, version_page
from detection_assets.state.folder import State
from detection_assets.state.history import History
from detection_assets.state.registry import Registry
from detection_assets.state.standings import standings
from detection_assets.store.atomic import discard, write_text
from detection_assets.store.cache import Cache

SUMMARY_PAGE = "leaderboard.md"
_RECENT_VERSIONS = 10  # an older one's standing changes only by a decision, which makes it recent again


@dataclass(frozen=True)
class Reports:
    state: State
    models: list[str]

    @property
    def folder(self) -> Path:
        return self.state.store.root / "reports" / self.state.dataset

    def publish(self, page: Path, *names: str) -> Path:
        """Copy a stage's page under each of the names. Returns the first copy."""
        self.refresh(dict.fromkeys(names, page))
        return self.folder / names[0]

    def refresh(self, new: dict[str, Path] | None = None) -> None:
        """Bring the links and the standings up to date, in the pages that they may have changed in."""
        with self.state.locked("releases"):
            sources = self._published() | (new or {})
            if champion := Registry(self.state).champion():
                own = version_page(champion.model, champion.version)
                if (
                    own not in sources
                    and (kept := History(self.state).report(champion.model, champion.version)).exists()
                ):
                    sources[own] = kept
                sources |= {CHAMPION_PAGE: sources[own]} if own in sources else {}
            if CHAMPION_PAGE not in sources:
                discard(self.folder / CHAMPION_PAGE)
            context = self.context(list(sources))
            recent = [version_page(each.model, each.version) for each in context.standings.values()][-_RECENT_VERSIONS:]
            for name, source in sources.items():
                is_versioned = name.count(".") > 1
                if not is_versioned or name in recent or source.parent != self.folder:
                    self._write(name, context.filled_in(source.read_text("utf-8", "replace"), name))
            with suppress(UserError):  # there is no leaderboard, or it is damaged
                ranking = Cache(self.state.store, self.state.dataset).current("leaderboard", leaderboard.Ranking).facts
                self._write(SUMMARY_PAGE, leaderboard.summary(self.state.dataset, ranking, context))

    def context(self, pages: list[str] | None = None) -> Context:
        registry = Registry(self.state)
        return Context(set(pages or ()), self.models, standings(registry.releases(), registry.champion()))

    def of_version(self, model: str, version: str) -> Path | None:
        """Its published report, or else the one that a champion keeps."""
        places = (self.folder / version_page(model, version), History(self.state).report(model, version))
        return next((place for place in places if place.exists()), None)

    def _published(self) -> dict[str, Path]:
        return {path.name: path for path in sorted(self.folder.glob("[!.]*.html")) if path.name != CHAMPION_PAGE}

    def _write(self, name: str, text: str) -> None:
        path = self.folder / name
        if not (path.exists() and path.read_bytes() == text.encode()):
            write_text(path, text)

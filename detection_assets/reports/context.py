"""What a page says of the world outside it: the other pages, and what is in service.

That changes while the page does not. So a stage leaves places for it, which are filled in each published copy.
"""

import html
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from detection_assets.reports.pages import render

CHAMPION_PAGE = "champion.html"
_HEAD = re.compile(r"<!--context (\S*)-->.*?<!--/context-->", re.DOTALL)
_LINK = re.compile(r'<a data-page="([^"]+)"[^>]*>')
_STATE = re.compile(r'<span data-version="(\w+)">[^<]*</span>')


class Standing(NamedTuple):
    """Whether a version is in service, and why."""

    model: str
    version: str
    state: str
    why: str

    @property
    def serves(self) -> bool:
        return self.state == IN_SERVICE

    @property
    def sentence(self) -> str:
        return f"{self.state.capitalize()}. {self.why}"


IN_SERVICE = "in service"
UNJUDGED = Standing("", "", "not judged yet", "The `champion` step decides whether it goes into service.")


def version_page(model: str, version: str) -> str:
    return f"{model}.{version}.html"


@dataclass(frozen=True)
class Context:
    pages: Collection[str]  # the names of the published files
    models: list[str]
    standings: Mapping[str, Standing]  # by version

    @property
    def champion(self) -> Standing | None:
        return next((standing for standing in self.standings.values() if standing.serves), None)

    def standing(self, version: str) -> Standing:
        return self.standings.get(version, UNJUDGED)

    def filled_in(self, page: str, name: str) -> str:
        """A page that has been filled in before can be filled in again."""

        def head(match: re.Match[str]) -> str:
            return render("context.html", context=self, subject=match[1], name=name).strip()

        def link(match: re.Match[str]) -> str:
            return f'<a data-page="{match[1]}"' + (f' href="{match[1]}">' if match[1] in self.pages else ">")

        def state(match: re.Match[str]) -> str:
            return f'<span data-version="{match[1]}">{html.escape(self.standing(match[1]).state)}</span>'

        return _STATE.sub(state, _LINK.sub(link, _HEAD.sub(head, page, count=1)))

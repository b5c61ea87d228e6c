"""Whether each version is in service, and why."""

from datetime import datetime
from typing import Literal, NamedTuple

from detection_assets.reports.context import IN_SERVICE, Standing
from detection_assets.state.registry import Release


def standings(releases: list[Release], champion: Release | None) -> dict[str, Standing]:
    """By version, for each that has been judged. The one that was judged last comes last."""
    found: dict[str, Standing] = {}
    for release in releases:
        when = f"{release.created_at:%Y-%m-%d %H:%M} UTC"
        if release.decision == "promoted":
            state, why = "replaced", f"It was promoted on {when}, and a later version has taken its place."
        elif release.decision == "rejected":
            state, why = "rejected", f"{_sentence(release.reason)} (Decided on {when}.)"
        elif release.decision == "rolled_back":
            state, why = "rolled back", f"{_sentence(release.reason)} (Decided on {when}.)"
        else:
            continue
        found.pop(release.version, None)
        found[release.version] = Standing(release.model, release.version, state, why)
    if champion:
        last = appointment(releases)
        why = f"{last.decision.title()} on {last.created_at:%Y-%m-%d %H:%M} UTC. {_sentence(last.reason)}"
        found[champion.version] = Standing(champion.model, champion.version, IN_SERVICE, why)
    return found


def _sentence(reason: str) -> str:
    return f"{reason[:1].upper()}{reason[1:]}."


class Appointment(NamedTuple):
    decision: Literal["promoted", "restored"]
    reason: str
    created_at: datetime


def appointment(releases: list[Release]) -> Appointment:
    """Why the champion serves now: its promotion, or the rollback that restored it."""
    last = next(release for release in reversed(releases) if release.decision in ("promoted", "rolled_back"))
    if last.decision == "promoted":
        return Appointment("promoted", last.reason, last.created_at)
    return Appointment("restored", f"its successor, {last.model} {last.version}, was {last.reason}", last.created_at)

"""The pieces of a plan."""

from typing import Any, NamedTuple

from detection_assets.models.auto.settings import AutoSettings
from detection_assets.models.auto.survey import TrainStatistics
from detection_assets.settings.choice import Decision

SMALL_BATCH = 4  # few images want many steps


class Part(NamedTuple):
    """Some of the settings, and why."""

    values: dict[str, Any]
    decision: Decision


def part(subject: str, choice: str, reason: str, **values: Any) -> Part:
    return Part(values, Decision(subject=subject, choice=choice, reason=reason))


def input_size(asked: AutoSettings, statistics: TrainStatistics, size: int) -> Part:
    if asked.fixed_image_size:
        return part("Input size", f"{asked.fixed_image_size} px", "It was given.")
    reason = f"A small object is then {statistics.small_object * size:.0f} px across."
    return part("Input size", f"{size} px", reason, image_size=size)


def budget(asked: AutoSettings, statistics: TrainStatistics, epochs: int, most_epochs: int) -> Part:
    """`epochs` suits the hardware, and `most_epochs` is where a given time ends early."""
    if asked.epochs:
        limit = f", within {asked.minutes:g} min" if asked.minutes else ""
        return part("Budget", f"{asked.epochs} epochs{limit}", "It was given.")
    if asked.minutes:
        choice = f"{asked.minutes:g} min, or {most_epochs} epochs if they end sooner"
        return part("Budget", choice, "The time was given, and more epochs tend to overfit.", epochs=most_epochs)
    reason = f"That suits {statistics.images:,} training images on a {asked.plan_for.upper()}."
    return part("Budget", f"{epochs} epochs", reason, epochs=epochs)

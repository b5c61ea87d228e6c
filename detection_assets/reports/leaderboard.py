"""A dataset's models side by side."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from detection_assets.evaluation.bootstrap import Difference
from detection_assets.evaluation.scoring import look_up
from detection_assets.reports.charts import INK, Series, plot
from detection_assets.reports.context import Context, version_page
from detection_assets.reports.pages import duration, figure, markdown_table, markdown_text, render, signed
from detection_assets.reports.verdict import evidence
from detection_assets.store.stage import Facts

_DASHES = ("", "6 3", "2 3", "10 3 2 3")
_CHARTED_VERSIONS = 1000
_LISTED_VERSIONS = 100


@dataclass(frozen=True)
class Entry:
    name: str
    version: str
    kind: str
    metrics: pd.DataFrame  # with a `split` column
    latency_ms: float
    megabytes: float
    seconds: float  # of training
    against_leader: Difference | None = None


class Ranking(Facts):
    versions: dict[str, str]  # by model, the best on val first
    rows: list[dict[str, str]]  # in the same order
    lead: str  # whether it is real

    @property
    def leader(self) -> str:
        return next(iter(self.versions))

    @classmethod
    def of(cls, entries: Sequence[Entry]) -> "Ranking":
        rows = list(map(_row, entries))
        filled = {column for row in rows for column, value in row.items() if value != "–"}
        return cls(
            versions={entry.name: entry.version for entry in entries},
            rows=[{column: value for column, value in row.items() if column in filled} for row in rows],
            lead=_lead(*entries[:2]) if len(entries) > 1 else "",
        )


def _lead(first: Entry, second: Entry) -> str:
    gap = second.against_leader
    if not gap:
        return f"{first.name} has the best val AP, but no val image is new to both it and {second.name}."
    if gap.verdict == "worse":
        return f"{first.name} really is ahead on val. Against it, {second.name} has {evidence(gap)}."
    return f"{first.name} and {second.name} are tied on val, with {evidence(gap)}."


def _row(entry: Entry) -> dict[str, str]:
    def ap(split: str, shape: str) -> str:
        metrics = entry.metrics[entry.metrics.split == split]
        value = look_up(metrics, f"coco_{shape}_ap")
        low = look_up(metrics, f"coco_{shape}_ap_low")
        high = look_up(metrics, f"coco_{shape}_ap_high")
        if low is None:
            return figure(value)
        return f"{figure(value)} ({figure(low, 2)}–{figure(high, 2)})"

    gap = entry.against_leader
    return {
        "Kind": entry.kind,
        "Val box AP": ap("val", "box"),
        "Against the leader": f"{signed(gap.difference)}, {gap.verdict}" if gap else "–",
        "Test box AP": ap("test", "box"),
        "Test box AP50": figure(look_up(entry.metrics[entry.metrics.split == "test"], "coco_box_ap", iou=0.5)),
        "Val mask AP": ap("val", "mask"),
        "Test mask AP": ap("test", "mask"),
        "Latency": f"{entry.latency_ms:.0f} ms",
        "Size": f"{entry.megabytes:.1f} MB",
        "Training": duration(entry.seconds),
    }


def leaderboard(dataset: str, ranking: Ranking, history: pd.DataFrame) -> str:
    """`history` has `metric_history`'s columns."""
    history = history[(history.metric == "coco_box_ap") & history.class_name.isna() & history.iou.isna()]
    versions = history.pivot_table("value", ["created_at", "model", "version"], "split").reset_index()
    series = [
        Series(
            model,
            own.index + 1,
            own.val,
            INK,
            _DASHES[number % len(_DASHES)],
            tips=[f"{model} {row.version}, {row.created_at:%Y-%m-%d}: {row.val:.3f}" for row in own.itertuples()],
        )
        for number, (model, own) in enumerate(versions[-_CHARTED_VERSIONS:].groupby("model"))
    ]
    return render(
        "leaderboard.html",
        dataset=dataset,
        ranking=ranking,
        chart=plot(series, "Version, oldest first", "Val box AP", dots=True),
        versions=versions[::-1][:_LISTED_VERSIONS].to_dict("records"),
        version_page=version_page,
    )


def summary(dataset: str, ranking: Ranking, context: Context) -> str:
    """As markdown."""
    champion = context.champion
    service = (
        f"{champion.model} {champion.version} is in service. {champion.why}" if champion else "No model is in service."
    )
    rows = [
        {"Model": name, "Service": context.standing(version).state} | row
        for (name, version), row in zip(ranking.versions.items(), ranking.rows, strict=True)
    ]
    closing = f"{markdown_text(ranking.lead)} Ranked on val. In brackets: 95% intervals.".strip()
    return f"### {markdown_text(dataset)}\n\n{markdown_text(service)}\n\n{markdown_table(rows)}\n\n{closing}\n"

"""A dataset's models side by side."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from detection_assets.evaluation.bootstrap import Comparison
from detection_assets.evaluation.scoring import look_up
from detection_assets.reports import charts
from detection_assets.reports.pages import duration, figure, markdown_table, markdown_text, render


@dataclass(frozen=True)
class Entry:
    name: str
    kind: str
    metrics: pd.DataFrame
    latency_ms: float
    megabytes: float
    seconds: float
    against_leader: Comparison | None = None


def _row(entry: Entry) -> dict[str, str]:
    def ap(split: str, shape: str) -> str:
        own, name = entry.metrics[entry.metrics.split == split], f"coco_{shape}_ap"
        value, low, high = (look_up(own, name + end) for end in ("", "_low", "_high"))
        return figure(value) + ("" if low is None else f" ({figure(low, 2)}–{figure(high, 2)})")

    gap = entry.against_leader
    return {
        "Model": entry.name,
        "Kind": entry.kind,
        "Val box AP": ap("val", "box"),
        "Against the leader": f"{gap.difference:+.3f} ({gap.low:+.2f} to {gap.high:+.2f})" if gap else "–",
        "Test box AP": ap("test", "box"),
        "Test box AP50": figure(look_up(entry.metrics[entry.metrics.split == "test"], "coco_box_ap", iou=0.5)),
        "Val mask AP": ap("val", "mask"),
        "Test mask AP": ap("test", "mask"),
        "Latency": f"{entry.latency_ms:.0f} ms",
        "Size": f"{entry.megabytes:.1f} MB",
        "Training": duration(entry.seconds),
    }


def leaderboard(dataset: str, entries: Sequence[Entry], history: pd.DataFrame) -> tuple[str, str]:
    """The HTML page and the markdown summary. `entries` are in rank order; `history` has `metric_history`'s columns."""
    rows = list(map(_row, entries))
    rows = [
        {column: value for column, value in row.items() if any(other[column] != "–" for other in rows)} for row in rows
    ]
    history = history[(history.metric == "coco_box_ap") & history.class_name.isna() & history.iou.isna()]
    versions = history.pivot_table("value", ["created_at", "model", "version"], "split").reset_index()[-1000:]
    series = {
        model: (own.created_at.dt.strftime("%Y-%m-%d %H:%M:%S"), own.val) for model, own in versions.groupby("model")
    }
    chart = charts.lines(series, "Trained (UTC)", "Val box AP", markers=True)
    page = render(
        "leaderboard.html", dataset=dataset, rows=rows, chart=chart, versions=versions[::-1][:100].to_dict("records")
    )
    return (
        page,
        f"### {markdown_text(dataset)}\n\n{markdown_table(rows)}\n\nRanked on val. In brackets: 95% intervals.\n",
    )

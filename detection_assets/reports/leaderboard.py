"""A dataset's models side by side."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from detection_assets.evaluation.bootstrap import Difference
from detection_assets.evaluation.scoring import look_up
from detection_assets.reports import charts
from detection_assets.reports.pages import duration, figure, markdown_table, markdown_text, render


@dataclass(frozen=True)
class Entry:
    name: str
    kind: str
    metrics: pd.DataFrame  # with a `split` column
    latency_ms: float
    megabytes: float
    seconds: float  # of training
    against_leader: Difference | None = None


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
    filled_columns = {column for row in rows for column, value in row.items() if value != "–"}
    rows = [{column: value for column, value in row.items() if column in filled_columns} for row in rows]

    history = history[(history.metric == "coco_box_ap") & history.class_name.isna() & history.iou.isna()]
    versions = history.pivot_table("value", ["created_at", "model", "version"], "split").reset_index()[-1000:]
    series = {
        model: (model_versions.created_at.dt.strftime("%Y-%m-%d %H:%M:%S"), model_versions.val)
        for model, model_versions in versions.groupby("model")
    }
    chart = charts.lines(series, "Trained (UTC)", "Val box AP", markers=True)
    newest_versions = versions[::-1][:100].to_dict("records")

    page = render("leaderboard.html", dataset=dataset, rows=rows, chart=chart, versions=newest_versions)
    summary = f"### {markdown_text(dataset)}\n\n{markdown_table(rows)}\n\nRanked on val. In brackets: 95% intervals.\n"
    return page, summary

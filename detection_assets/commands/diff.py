"""`detection-assets diff`."""

from collections.abc import Sequence
from typing import Any

from detection_assets.commands.output import print_json, print_table
from detection_assets.errors import UserError
from detection_assets.evaluation.bootstrap import Difference
from detection_assets.evaluation.diff import AccuracyDiff, DataDiff
from detection_assets.pipeline import diff as diffs
from detection_assets.pipeline.dataset import DatasetPipeline

_ROWS = 30  # of a table


def diff(name: str, versions: list[str], as_json: bool) -> None:
    if len(versions) > 2:
        raise UserError("`diff` takes at most two versions: the old and the new.")
    results = diffs.diff(DatasetPipeline.open(name), versions)
    if as_json:
        print_json([{"old": old._asdict(), "new": new._asdict(), **found.model_dump()} for old, new, found in results])
        return
    for number, (old, new, found) in enumerate(results):
        print("\n" * bool(number) + f"{name}: from {old} to {new}")
        if found.data:
            _print_data(found.data)
        else:
            print("Their data cannot be compared: one of them is from before snapshots were kept.")
        if found.accuracy:
            _print_accuracy(found.accuracy)
        elif old.val_ap is not None and new.val_ap is not None:
            print("They cannot be scored side by side: one's weights have gone, or it has trained on today's val.")
            print(f"Each on the val split of its day, box AP went from {old.val_ap:.3f} to {new.val_ap:.3f}.")


def _print_data(data: DataDiff) -> None:
    print(data.summary)
    _print(
        ["images", "were", "source", "split"], [(row.images, row.change, row.source, row.split) for row in data.images]
    )
    _print(
        ["labels", "were", "class", "source", "split", "for example in"],
        [(row.labels, row.change, row.classes, row.source, row.split, row.example) for row in data.labels],
    )


def _print_accuracy(accuracy: AccuracyDiff) -> None:
    def row(name: str, gap: Difference) -> tuple[str, ...]:
        interval = f"{gap.low:+.3f} to {gap.high:+.3f}" if gap.is_tested else ""
        return name, f"{gap.second:.3f}", f"{gap.first:.3f}", f"{gap.difference:+.3f}", interval, gap.verdict

    sources = [row(f"the source {name}", gap) for name, gap in accuracy.sources.items()]
    classes = [row(name, gap) for name, gap in accuracy.classes.items()]
    _print(
        [f"box AP on {accuracy.images:,} val images", "old", "new", "change", "95% interval", ""],
        [row("all classes", accuracy.overall), *sources, *classes],
    )
    print(f"\nImages with more mistakes: {accuracy.worse_images:,}. With fewer: {accuracy.better_images:,}.")
    _print(
        ["got worse", "missed", "false alarms"],
        [
            (image.path, *("{} to {}".format(*pair) for pair in (image.missed, image.false_alarms)))
            for image in accuracy.worst[:10]
        ],
    )


def _print(columns: list[str], rows: Sequence[Sequence[Any]]) -> None:
    if rows:
        print()
        print_table(columns, rows[:_ROWS])
    if len(rows) > _ROWS:
        print(f"and {len(rows) - _ROWS:,} more, which `--json` gives")

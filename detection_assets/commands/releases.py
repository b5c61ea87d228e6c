"""Commands that choose the version in service, or hand one out."""

import logging
from pathlib import Path

from detection_assets.pipeline import champion, exporting, webhook
from detection_assets.pipeline.dataset import DatasetPipeline
from detection_assets.pipeline.serving import served
from detection_assets.release.parity import INT8
from detection_assets.state.registry import Registry
from detection_assets.store.buckets import Url

logger = logging.getLogger(__name__)


def promote(name: str, version: str) -> None:
    dataset = DatasetPipeline.open(name)
    chosen = served(dataset, version)
    if release := champion.promote(dataset, chosen):
        webhook.announce(dataset, logger, release)
    state = "now" if release else "already"
    print(f"The champion of {name} is {state} {chosen.model} {chosen.version}, at {Registry(dataset.state).link}")
    _show(dataset)


def rollback(name: str) -> None:
    dataset = DatasetPipeline.open(name)
    dataset.find_former_self()
    registry = Registry(dataset.state)
    if previous := registry.rollback():
        print(f"The champion of {name} is {previous.model} {previous.version} again, at {registry.link}")
        print(f"To undo this: detection-assets promote {name} {registry.releases()[-1].version}")
    else:
        print(f"The damaged champion is out of service, and {name} has none until its next run")
    dataset.reports.refresh()
    _show(dataset)


def _show(dataset: DatasetPipeline) -> None:
    from detection_assets.orchestration.running import show_champion  # Dagster takes a second, so service goes first

    show_champion(dataset)


def export(name: str, folder: Path | Url, model: str | None, *, int8: bool, nms: bool) -> None:
    dataset = DatasetPipeline.open(name)
    chosen = served(dataset, model)
    has_onnx, facts = exporting.export(dataset, chosen, folder, int8=int8, nms=nms)
    if facts and int8:
        kept = (
            f" The first {facts.float_share:.0%} of its convolutions had to stay in float." if facts.float_share else ""
        )
        print(
            f"On {facts.val_images} val images, int8 repeats {facts.agreement:.1%} of the detections and loses "
            f"{facts.ap_difference:.4f} AP; the limits are {INT8.agreement:.0%} and {INT8.ap_difference}.{kept}"
        )
    if not has_onnx:
        print("It has no ONNX form, so serving it needs PyTorch.")
    print(f"Wrote {chosen.model} {chosen.version} to {folder}")

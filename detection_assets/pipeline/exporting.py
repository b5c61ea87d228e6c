"""Any version as a folder that can leave its project."""

from pathlib import Path
from typing import NamedTuple

from detection_assets.errors import UserError
from detection_assets.inference.predictor import ONNX_FILE
from detection_assets.pipeline.dataset import DatasetPipeline
from detection_assets.pipeline.model import build_export
from detection_assets.pipeline.serving import Served
from detection_assets.release.bundle import Bundle
from detection_assets.release.portable import check_destination, write_portable
from detection_assets.settings.card import network_folders
from detection_assets.stages.conversion import ConversionFacts, Convert
from detection_assets.state.history import History
from detection_assets.store.buckets import Url


class Exported(NamedTuple):
    has_onnx: bool
    conversion: ConversionFacts | None  # how that form compares with the plain one


def export(
    dataset: DatasetPipeline, served: Served, folder: Path | Url, *, int8: bool = False, nms: bool = True
) -> Exported:
    if isinstance(folder, Path) and folder.resolve().is_relative_to(dataset.store.root):
        raise UserError(f"{folder} lies inside the store, {dataset.store.root}. Choose a folder outside it.")
    check_destination(folder)
    bundle = served.bundle
    if not _has_onnx(bundle.folder):  # it was never exported, or its release is from before its kind had that form
        artifact = build_export(dataset, "_requested/export", served.model, bundle.model, served.calibration)
        if not artifact.facts.verified:
            raise UserError(f"The ONNX form of {served.model} {served.version} does not give PyTorch's detections.")
        if artifact.facts.obstacle and (int8 or not nms):
            raise UserError(f"`--int8` and `--no-nms` change an ONNX file, and {artifact.facts.obstacle}.")
        bundle = Bundle.open(artifact.folder, artifact.manifest)
    facts = None
    if int8 or not nms:
        data = dataset.audited()
        train = data.subset("train", "anonymous") if int8 else None
        converted = dataset.cache.build(
            "_requested/conversion", Convert(bundle, data.subset("val", "anonymous"), train, nms)
        )
        bundle = Bundle.open(converted.folder, converted.manifest)
        facts = converted.facts
    write_portable(bundle, served.calibration, History(dataset.state).metrics_of(served.model, served.version), folder)
    return Exported(_has_onnx(bundle.folder), facts)


def _has_onnx(folder: Path) -> bool:
    return all((network / ONNX_FILE).exists() for network in network_folders(folder))

"""The assets of one model."""

from typing import Any

import dagster as dg

from detection_assets.evaluation.scoring import look_up
from detection_assets.orchestration import pipes
from detection_assets.orchestration.building import picture, result, stage_asset, table
from detection_assets.orchestration.executors import ON_GPU_QUEUE
from detection_assets.pipeline import publishing, unlabelled
from detection_assets.pipeline.model import JUDGED_SPLITS, ModelStages
from detection_assets.settings.models import EnsembleSettings, ModelSettings, NetworkSettings

Context = dg.AssetExecutionContext

_DAGSTER_TYPES: dict[str, Any] = {"string": str, "integer": int, "number": float, "boolean": bool, "array": [str]}


def run_config_schema(settings: ModelSettings) -> dict[str, dg.Field]:
    """A model's settings as Launchpad fields that default to the project file. Pydantic checks the values."""
    fields, values = {}, settings.model_dump(mode="json")
    for name, schema in settings.model_json_schema()["properties"].items():
        if name not in ("kind", "search"):
            kind = _DAGSTER_TYPES[schema.get("anyOf", [schema])[0]["type"]]
            fields[name] = dg.Field(
                dg.Noneable(kind) if "anyOf" in schema else kind, values[name], description=schema.get("description")
            )
    return fields | {"force": dg.Field(bool, False, description="Train again, even if nothing has changed.")}


def _training_assets(stages: ModelStages, settings: NetworkSettings) -> list[dg.AssetsDefinition]:
    data, name = stages.data, stages.name

    @stage_asset(data, f"{name}/targets", ["audit"], {"numpy", "pytorch"})
    def targets(context: Context) -> dg.MaterializeResult:
        """The training images, resized once and memory-mapped, with their objects and cell-grid targets."""
        artifact = stages.targets()
        return result(
            artifact,
            "images",
            "tiles",
            "image_size",
            "collisions",
            "recall_ceiling",
            "images_decoded",
            rows=artifact.facts["objects"],
        )

    @stage_asset(
        data,
        f"{name}/model",
        [f"{name}/targets"],
        {"pytorch"},
        config_schema=run_config_schema(settings),
        op_tags=ON_GPU_QUEUE,
    )
    def model(context: Context) -> dg.MaterializeResult:
        """The trained weights, with all that is needed to use them."""
        config = dict(context.op_execution_context.op_config)
        force = config.pop("force")
        artifact = stages.model(
            settings.overridden(config), force=force, say=context.log.info, channel=pipes.channel(context)
        )
        if artifact.reused:
            context.log.info("The data and settings are unchanged, so nothing is trained")
        return result(
            artifact, "val_ap", "epochs", "best_epoch", "seconds", "parameters", "hardware", "overrides", "parent"
        )

    return [targets, model]


def _ensemble_assets(stages: ModelStages, settings: EnsembleSettings) -> list[dg.AssetsDefinition]:
    @stage_asset(stages.data, f"{stages.name}/model", [f"{name}/predictions" for name in settings.members], {"numpy"})
    def model(context: Context) -> dg.MaterializeResult:
        """The members, with the weights by which their detections are fused, chosen on val."""
        return result(stages.model(), "members", "weights", "parameters")

    return [model]


def model_assets(stages: ModelStages) -> list[dg.AssetsDefinition]:
    data, name = stages.data, stages.name

    def check(stage: str, check_name: str, description: str, *, blocking: bool) -> list[dg.AssetCheckSpec]:
        return [
            dg.AssetCheckSpec(check_name, asset=[data.name, name, stage], description=description, blocking=blocking)
        ]

    @stage_asset(data, f"{name}/predictions", [f"{name}/model"], {"pytorch", "parquet"}, op_tags=ON_GPU_QUEUE)
    def predictions(context: Context) -> dg.MaterializeResult:
        """Detections on val and test after NMS, in the original images' pixels."""
        artifact = stages.predictions()
        return result(artifact, "images", "latency_ms", rows=artifact.facts["detections"])

    @stage_asset(data, f"{name}/metrics", [f"{name}/predictions"], {"parquet"})
    def metrics(context: Context) -> dg.MaterializeResult:
        """AP by protocol, class and IoU threshold, with intervals, and score thresholds chosen on val."""
        artifact = stages.metrics()
        rows = artifact.table("metrics")
        figures: dict[str, Any] = {
            f"{split}_{shape}_{label}": value
            for split in JUDGED_SPLITS
            for shape in ("box", "mask")
            for label, iou in (("ap", None), ("ap50", 0.5))
            if (value := look_up(rows[rows.split == split], f"coco_{shape}_ap", iou=iou)) is not None
        }
        context.log.info(", ".join(f"{label} {value:.3f}" for label, value in figures.items()))
        return result(artifact, "detection_cap", rows=len(rows), **figures)

    gate = check("report", "quality_gate", "The floors and the baseline in the project file hold.", blocking=True)

    @stage_asset(data, f"{name}/report", [f"{name}/metrics"], {"html", "plotly"}, check_specs=gate)
    def report(context: Context) -> dg.MaterializeResult:
        """One self-contained HTML file: the verdict, what costs the most AP, and the images behind it."""
        verdicts = stages.gate()
        artifact, path = publishing.report(stages, verdicts)
        context.log.info(f"Report: {path}")
        for verdict in verdicts:
            (context.log.info if verdict.passed else context.log.error)(f"Quality gate: {verdict.message}")
        shown = {"verdicts": table([verdict._asdict() for verdict in verdicts]) or "No gate is set."}
        checked = dg.AssetCheckResult(passed=all(verdict.passed for verdict in verdicts), metadata=shown)
        return result(artifact, checks=[checked], report=path, preview=picture(artifact.folder / publishing.PREVIEW))

    # It does not block, because the champion must still run: to record the rejection, and to judge the others.
    parity = check("export", "matches_pytorch", "ONNX gives PyTorch's detections on val images.", blocking=False)

    @stage_asset(data, f"{name}/export", [f"{name}/metrics"], {"onnx"}, check_specs=parity)
    def export(context: Context) -> dg.MaterializeResult:
        """The bundle that is served: weights, thresholds, preprocessing, and ONNX verified against PyTorch."""
        artifact = stages.export()
        return result(
            artifact,
            "served_by",
            "obstacle",
            "agreement",
            "ap_difference",
            checks=[dg.AssetCheckResult(passed=artifact.facts["verified"])],
        )

    @stage_asset(data, f"{name}/submission", [f"{name}/metrics"], {"csv"})
    def submission(context: Context) -> dg.MaterializeResult:
        """A Kaggle submission for the unlabelled images, in the dataset's own dialect."""
        artifact, path = unlabelled.submission(stages)
        return result(artifact, "rows", "note", path=path if artifact.facts["rows"] else None)

    settings = stages.settings
    first = (
        _ensemble_assets(stages, settings)
        if isinstance(settings, EnsembleSettings)
        else _training_assets(stages, settings)
    )
    return [*first, predictions, metrics, report, export, *([submission] if data.settings.unlabelled else [])]

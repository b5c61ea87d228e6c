"""The assets of one model."""

from typing import Any

import dagster as dg

from detection_assets.evaluation.scoring import look_up
from detection_assets.evaluation.thresholds import switched_off
from detection_assets.models.ensemble import EnsembleSettings
from detection_assets.orchestration import pipes
from detection_assets.orchestration.building import AFTER_THE_OTHERS, page_links, picture, result, stage_asset
from detection_assets.orchestration.executors import ON_GPU_QUEUE
from detection_assets.pipeline import outputs
from detection_assets.pipeline.model import ModelPipeline
from detection_assets.project import project_path
from detection_assets.release.model import TrainedModel, now
from detection_assets.reports.pages import markdown_text
from detection_assets.settings.card import EnsembleCard
from detection_assets.settings.models import ModelSettings
from detection_assets.stages.evaluation import JUDGED_SPLITS, Evaluation
from detection_assets.stages.training import PREVIEW_FILE
from detection_assets.wording import listed

Context = dg.AssetExecutionContext

_UNSET = "auto"  # the Launchpad hides a field whose default is null
_ALWAYS_SHOWN = ("epochs", "minutes", "image_size")


def run_config_schema(settings: ModelSettings) -> dict[str, dg.Field]:
    """A model's settings as Launchpad fields that default to the project file. Pydantic checks their values."""
    values = settings.model_dump(mode="json", exclude={"kind"})
    values |= {name: _UNSET for name in _ALWAYS_SHOWN if values[name] is None}
    descriptions = {name: field.description for name, field in type(settings).model_fields.items()}
    fields = {name: dg.Field(dg.Any, value, description=descriptions[name]) for name, value in values.items()}
    return fields | {"force": dg.Field(bool, False, description="Train again, even if nothing has changed.")}


def _overrides(config: dict[str, Any]) -> dict[str, Any]:
    return config | {name: None for name in _ALWAYS_SHOWN if config[name] == _UNSET}


def model_assets(pipeline: ModelPipeline) -> list[dg.AssetsDefinition]:
    dataset = pipeline.dataset
    name = pipeline.name

    def check(asset: str, check_name: str, description: str, *, blocking: bool) -> list[dg.AssetCheckSpec]:
        key = [dataset.name, name, asset]
        return [dg.AssetCheckSpec(check_name, asset=key, description=description, blocking=blocking)]

    @stage_asset(dataset, f"{name}/predictions", [f"{name}/model"], {"pytorch", "parquet"}, op_tags=ON_GPU_QUEUE)
    def predictions(context: Context) -> dg.MaterializeResult:
        """Detections on val and test after NMS, in the original images' pixels."""
        artifact = pipeline.predictions().artifact
        return result(artifact, "images", "latency_ms", rows=artifact.facts.detections)

    @stage_asset(dataset, f"{name}/metrics", [f"{name}/predictions"], {"parquet"})
    def metrics(context: Context) -> dg.MaterializeResult:
        """AP by protocol, class and IoU threshold, with intervals, and score thresholds chosen on val."""
        evaluation = pipeline.metrics()
        headline = _headline(evaluation)
        context.log.info(", ".join(f"{label} {value:.3f}" for label, value in headline.items()))
        if off := switched_off(evaluation.artifact.facts.score_thresholds):
            context.log.warning(f"{pipeline.key} never reports {listed(off)}: see `precision_target` and its report")
        return result(evaluation.artifact, "detection_cap", rows=len(evaluation.table()), **headline)

    gate = check("report", "quality_gate", "The floors and the baseline in the project file hold.", blocking=True)

    @stage_asset(dataset, f"{name}/report", [f"{name}/metrics"], {"html"}, check_specs=gate, op_tags=AFTER_THE_OTHERS)
    def report(context: Context) -> dg.MaterializeResult:
        """One self-contained HTML file: the verdict, what costs the most AP, and the images behind it."""
        artifact, path, verdicts = pipeline.report()
        context.log.info(f"Report: {path}")
        for verdict in verdicts:
            log = context.log.info if verdict.passed else context.log.error
            log(f"Quality gate: {verdict.message}")
        passed = all(verdict.passed for verdict in verdicts)
        messages = [f"{verdict.message}." for verdict in verdicts] or ["No floors are set."]
        messages += [] if passed else ["The report says what to try. Or change the `gate` in the project file."]
        evaluation = pipeline.metrics()
        standing = dataset.reports.context().standing(evaluation.model.version)
        paragraphs = [f"**{markdown_text(each.lead)}** {markdown_text(each.text)}" for each in artifact.facts.verdict]
        return result(
            artifact,
            checks=[dg.AssetCheckResult(passed=passed, description=markdown_text(" ".join(messages)))],
            **page_links(dataset, path),
            service=standing.sentence,
            verdict=dg.MetadataValue.md("\n\n".join(paragraphs)),
            **_headline(evaluation),
            preview=picture(artifact.folder / PREVIEW_FILE),
        )

    # It does not block, because the champion must still run: to record the rejection, and to judge the others.
    parity = check("export", "matches_pytorch", "ONNX gives PyTorch's detections on val images.", blocking=False)

    @stage_asset(dataset, f"{name}/export", [f"{name}/metrics"], {"onnx"}, check_specs=parity)
    def export(context: Context) -> dg.MaterializeResult:
        """The bundle that is served: weights, thresholds, preprocessing, and ONNX verified against PyTorch."""
        artifact = pipeline.export()
        next_step = "It will not be promoted. Train it again with `force`, or choose another backbone."
        checked = dg.AssetCheckResult(
            passed=artifact.facts.verified, description=None if artifact.facts.verified else next_step
        )
        return result(artifact, "served_by", "obstacle", "agreement", "ap_difference", checks=[checked])

    @stage_asset(dataset, f"{name}/submission", [f"{name}/metrics"], {"csv"})
    def submission(context: Context) -> dg.MaterializeResult:
        """A Kaggle submission for the unlabelled images, in the dataset's own dialect."""
        artifact, path = outputs.submission(pipeline)
        return result(artifact, "rows", "note", path=path if artifact.facts.rows else None)

    if isinstance(pipeline.settings, EnsembleSettings):
        first = _ensemble_assets(pipeline, pipeline.settings)
    else:
        first = _training_assets(pipeline, pipeline.settings)
    return [*first, predictions, metrics, report, export, *([submission] if dataset.settings.unlabelled else [])]


def _headline(evaluation: Evaluation) -> dict[str, Any]:
    rows = evaluation.table()
    return {
        f"{split}_{shape}_{label}": value
        for split in JUDGED_SPLITS
        for shape in ("box", "mask")
        for label, iou in (("ap", None), ("ap50", 0.5))
        if (value := look_up(rows[rows.split == split], f"coco_{shape}_ap", iou=iou)) is not None
    }


def _training_assets(pipeline: ModelPipeline, settings: ModelSettings) -> list[dg.AssetsDefinition]:
    name = pipeline.name

    @stage_asset(pipeline.dataset, f"{name}/targets", ["audit"], {"numpy", "pytorch"})
    def targets(context: Context) -> dg.MaterializeResult:
        """The training images, resized once and memory-mapped, with their objects and cell-grid targets."""
        artifact = pipeline.targets().artifact
        preview = artifact.folder / PREVIEW_FILE
        facts = ("images", "tiles", "image_size", "collisions", "recall_ceiling", "images_decoded")
        return result(
            artifact, *facts, rows=artifact.facts.objects, preview=picture(preview) if preview.exists() else None
        )

    @stage_asset(
        pipeline.dataset,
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
        started = now()
        trained = pipeline.model(
            settings.overridden(_overrides(config), project_path().parent), force=force, channel=pipes.channel(context)
        )
        assert trained.provenance.training
        shown = {"val_ap", "epochs", "best_epoch", "seconds", "hardware"}
        summary = trained.provenance.training.model_dump(include=shown)
        summary["trained"] = trained.provenance.created_at >= started
        return _model_result(
            trained, **summary, overrides=pipeline.overrides(trained), parent=trained.provenance.parent
        )

    return [targets, model]


def _ensemble_assets(pipeline: ModelPipeline, settings: EnsembleSettings) -> list[dg.AssetsDefinition]:
    members = [f"{name}/predictions" for name in settings.members]

    @stage_asset(pipeline.dataset, f"{pipeline.name}/model", members, {"numpy"})
    def model(context: Context) -> dg.MaterializeResult:
        """The members, with the weights by which their detections are fused, chosen on val."""
        ensemble = pipeline.model()
        assert isinstance(ensemble.card, EnsembleCard)
        return _model_result(ensemble, members=ensemble.provenance.members, weights=ensemble.card.weights)

    return [model]


def _model_result(model: TrainedModel, **metadata: Any) -> dg.MaterializeResult:
    assert model.artifact
    parameters = model.provenance.parameters
    return result(model.artifact, data_version=model.version, version=model.version, parameters=parameters, **metadata)

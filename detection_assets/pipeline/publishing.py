"""The report stages. Each page is kept as an artifact, and copied to `<output>/reports`."""

import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd

from detection_assets.datasets.dataset import Dataset
from detection_assets.errors import UserError
from detection_assets.evaluation.bootstrap import Comparison, compare
from detection_assets.evaluation.eval_set import EvalSet
from detection_assets.evaluation.gate import Verdict
from detection_assets.evaluation.matching import match
from detection_assets.evaluation.scoring import RESAMPLES, Scoring, look_up
from detection_assets.pipeline.data import DatasetStages
from detection_assets.pipeline.model import JUDGED_SPLITS, ModelStages
from detection_assets.pipeline.training import trained_on
from detection_assets.release.registry import Registry
from detection_assets.reports import drawing
from detection_assets.reports.leaderboard import Entry, leaderboard
from detection_assets.reports.model_report import ReportInputs, model_report
from detection_assets.reports.pages import duration
from detection_assets.reports.profile_report import profile_report
from detection_assets.settings.card import EnsembleCard, read_card
from detection_assets.store.artifacts import Artifact, Facts
from detection_assets.store.atomic import copy_file
from detection_assets.store.tables import read_table

PAGE, PREVIEW, SUMMARY = "page.html", "preview.jpg", "summary.md"


def _publish(
    data: DatasetStages, stage: str, name: str, inputs: Any, make: Callable[[Path], Facts]
) -> tuple[Artifact, Path]:
    artifact, target = (data.build(stage, inputs, make), data.store.root / "reports" / data.name / f"{name}.html")
    copy_file(artifact.folder / PAGE, target)
    return artifact, target


def profile(data: DatasetStages) -> tuple[Artifact, Path]:
    splits = data.current("splits")

    def make(folder: Path) -> Facts:
        dataset, source = data.dataset(), data.current("files").facts
        origin = (
            "of synthetic, generated images"
            if data.settings.format == "demo"
            else f"in {data.settings.source or data.settings.path}"
        )
        page = profile_report(
            data.name, dataset, splits.table("problems"), source | {"origin": origin, "version": splits.version}
        )
        (folder / PAGE).write_text(page, encoding="utf-8")
        (folder / PREVIEW).write_bytes(drawing.preview(dataset.images, dataset.instances, dataset.classes))
        return {}

    return _publish(data, "profile", "profile", splits.version, make)


def report(stages: ModelStages, verdicts: list[Verdict]) -> tuple[Artifact, Path]:
    data, metrics = stages.data, stages.current("metrics")

    def make(folder: Path) -> Facts:
        dataset, model, predictions = (
            data.dataset(),
            stages.parent(metrics, "model"),
            stages.parent(metrics, "predictions"),
        )
        eval_sets = stages.eval_sets(predictions, dataset)
        scorings = {
            split: Scoring(eval_sets[split], metrics.facts["score_thresholds"])
            for split in JUDGED_SPLITS
            if split in eval_sets and not eval_sets[split].ignored.all()
        }
        rival, comparison, notes = _against_champion(stages, model, eval_sets["val"], dataset)
        if lost := model.facts.get("collisions"):
            notes.append(
                f"{lost:,} training objects found no cell of their own, "
                f"so the grid can represent {model.facts['recall_ceiling']:.1%} of them."
            )
        if data.settings.format == "demo":
            notes.append("The demo's images are synthetic, and much easier than photos.")
        inputs = ReportInputs(
            f"{data.name} / {stages.name}",
            scorings,
            metrics.table("metrics"),
            model.table("epochs") if "epochs" in model.facts else None,
            _provenance(model),
            verdicts,
            rival,
            comparison,
            notes,
            model.facts.get("search"),
        )
        (folder / PAGE).write_text(model_report(inputs), encoding="utf-8")
        last = list(scorings.values())[-1]
        (folder / PREVIEW).write_bytes(
            drawing.preview(last.eval_set.images, last.eval_set.detections[last.reported()], last.eval_set.classes)
        )
        return {"champion": rival, "comparison": comparison and asdict(comparison)}

    return _publish(data, f"{stages.name}/report", stages.name, [metrics.version, verdicts], make)


def _against_champion(
    stages: ModelStages, model: Artifact, val: EvalSet, dataset: Dataset
) -> tuple[str, Comparison | None, list[str]]:
    """The champion's name and the comparison with it on val; or a note on why there is none."""
    registry = Registry(stages.data.store, stages.data.name)
    # Its own promotion may come earlier in the same run, and then the one that it replaced is the rival.
    rivals = [each for each in registry.lineage() if (each.model, each.version) != (stages.name, model.version)]
    if not rivals:
        return "", None, ["There is no earlier champion to compare it with."]
    bundle = registry.bundle(rivals[-1])
    shared = dataset.of_images(val.images[val.images.image_id.isin(dataset.unseen(trained_on(bundle)).images.image_id)])
    if shared.instances.empty:
        return "", None, ["The champion has trained on today's val images, so the two cannot be compared."]
    theirs = stages.predictor(bundle).predict_listed(shared.images, min_score=0)
    return (
        f"the champion ({rivals[-1].model} {rivals[-1].version}) on val",
        _compare(shared, val.detections, theirs),
        [],
    )


def _compare(dataset: Dataset, first: pd.DataFrame, second: pd.DataFrame) -> Comparison:
    return compare(match(EvalSet(dataset, first)), match(EvalSet(dataset, second)), RESAMPLES)


def _provenance(model: Artifact) -> dict[str, Any]:
    facts, card = model.facts, read_card(model.folder)

    def listed(settings: dict[str, Any]) -> str:
        return ", ".join(f"{key}: {json.dumps(value)}" for key, value in settings.items()).replace('"', "")

    versions = {"Model version": model.version, "Data version": facts["data_version"]}
    if isinstance(card, EnsembleCard):
        members = (f"{name} {facts['members'][name]} ({weight:.0%})" for name, weight in card.weights.items())
        return versions | {
            "Members": ", ".join(members),
            "Parameters": f"{facts['parameters']:,}",
            "Weights and thresholds": "chosen on val",
        }
    used = card.settings.model_dump(mode="json", exclude_none=True) | {
        "image_size": card.image_size,
        "batch_size": facts["batch_size"],
    }
    return versions | {
        "Settings": listed(used),
        "Run overrides": listed(facts["overrides"]) or "none",
        "Started from": f"the champion {facts['parent']}"
        if facts["parent"]
        else "pretrained weights"
        if card.settings.pretrained
        else "random weights",
        "Training": f"{facts['epochs']} epochs in {duration(facts['seconds'])}, keeping epoch {facts['best_epoch']}",
        "Parameters": f"{facts['parameters']:,}",
        "Thresholds": "chosen on val",
        "Hardware": facts["hardware"],
        "Trained at": f"{facts['created_at'][:16].replace('T', ' ')} UTC",
    }


def board(data: DatasetStages) -> tuple[Artifact, Path]:
    """The leaderboard of the models that have metrics. Its markdown summary stands beside the page."""
    measured = {
        name: found for name in data.settings.models if (found := data.store.find(f"{data.name}/{name}/metrics"))
    }
    history = sorted((data.store.root / "history" / data.name).glob("*/[!.]*.parquet"))

    def make(folder: Path) -> Facts:
        if not measured:
            raise UserError(f"No model of {data.name} has metrics yet. Materialise '*{data.name}/leaderboard'.")
        tables = {name: artifact.table("metrics") for name, artifact in measured.items()}
        ranked = sorted(
            measured, key=lambda name: -(look_up(tables[name][tables[name].split == "val"], "coco_box_ap") or 0)
        )
        dataset, entries, leader = data.dataset(), [], None
        for name in ranked:
            stages = ModelStages(data, name)
            model, predictions = (stages.parent(measured[name], "model"), stages.parent(measured[name], "predictions"))
            val, gap = stages.eval_sets(predictions, dataset).get("val"), None
            if leader and val:
                shared = dataset.of_images(val.images[val.images.image_id.isin(leader.images.image_id)])
                gap = _compare(shared, val.detections, leader.detections) if len(shared.instances) else None
            leader = leader or val
            kind, megabytes = (
                read_card(model.folder).settings.kind,
                sum(path.stat().st_size for path in model.folder.rglob("weights.safetensors")) / 1e6,
            )
            entries.append(
                Entry(name, kind, tables[name], predictions.facts["latency_ms"], megabytes, model.facts["seconds"], gap)
            )
        page, summary = leaderboard(
            data.name, entries, pd.concat(read_table(path).assign(model=path.parent.name) for path in history)
        )
        (folder / PAGE).write_text(page, encoding="utf-8")
        (folder / SUMMARY).write_text(summary, encoding="utf-8")
        return {"leader": ranked[0]}

    inputs = [{name: artifact.version for name, artifact in measured.items()}, [path.name for path in history]]
    artifact, target = _publish(data, "leaderboard", "leaderboard", inputs, make)
    copy_file(artifact.folder / SUMMARY, target.with_suffix(".md"))
    return artifact, target

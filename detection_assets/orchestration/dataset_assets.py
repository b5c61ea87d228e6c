"""The assets of a dataset as a whole."""

from typing import Any

import dagster as dg

from detection_assets.datasets.audit import CHECKS
from detection_assets.orchestration import webhook
from detection_assets.orchestration.building import picture, result, stage_asset, table
from detection_assets.pipeline import publishing, unlabelled
from detection_assets.pipeline.champion import promote_best
from detection_assets.pipeline.data import DatasetStages, findings_of
from detection_assets.pipeline.pruning import prune
from detection_assets.release.registry import Registry
from detection_assets.reports.pages import markdown_text
from detection_assets.reports.profile_report import problem_summary
from detection_assets.store.tables import SPLITS

Context = dg.AssetExecutionContext


def data_assets(data: DatasetStages) -> list[dg.AssetsDefinition]:
    @stage_asset(data, "files", [], {"parquet"})
    def files(context: Context) -> dg.MaterializeResult:
        """Every input file, with its content hash."""
        artifact = data.files()
        return result(
            artifact, "format", "photos", "label_files", rows=artifact.facts["photos"] + artifact.facts["label_files"]
        )

    @stage_asset(data, "annotations", ["files"], {"parquet"})
    def annotations(context: Context) -> dg.MaterializeResult:
        """The labels as written, in one schema, and the problems found in reading them."""
        artifact = data.annotations()
        return result(artifact, "format", "images", "problems", rows=artifact.facts["objects"])

    @stage_asset(data, "masks", ["annotations"], {"numpy", "parquet"})
    def masks(context: Context) -> dg.MaterializeResult:
        """Masks decoded on their runs, with boxes and areas, and checked against the images."""
        artifact = data.masks()
        summary = problem_summary(artifact.table("problems")).to_dict("records")
        for row in summary:
            context.log.warning(
                f"{row['count']} × {row['kind']} ({row['action']}), such as {row['file']}: {row['message']}"
            )
        return result(
            artifact,
            "images",
            "with_masks",
            "problems",
            "images_opened",
            rows=artifact.facts["objects"],
            problem_kinds=table(summary),
        )

    @stage_asset(data, "splits", ["masks"], {"parquet"})
    def splits(context: Context) -> dg.MaterializeResult:
        """Train, val and test: as the data gives them, else stratified, grouped and stable as it grows."""
        artifact = data.splits()
        return result(artifact, *SPLITS, "set_aside", "images_decoded", rows=artifact.facts["census"]["images"])

    @stage_asset(
        data,
        "audit",
        ["splits"],
        {"pandas"},
        config_schema={
            "accept_shrink": dg.Field(bool, False, description="Accept that the data has shrunk on purpose.")
        },
        check_specs=[
            dg.AssetCheckSpec(name, asset=[data.name, "audit"], description=description, blocking=blocks)
            for name, (description, blocks) in CHECKS.items()
        ],
    )
    def audit(context: Context) -> dg.MaterializeResult:
        """The checks that stand between the data and training."""
        artifact, checks = data.audit(**context.op_execution_context.op_config), []
        for finding in findings_of(artifact):
            if not finding.passed:
                (context.log.error if finding.blocks else context.log.warning)(f"{finding.name}: {finding.summary}")
            checks.append(
                dg.AssetCheckResult(
                    check_name=finding.name,
                    passed=finding.passed,
                    severity=dg.AssetCheckSeverity.ERROR if CHECKS[finding.name][1] else dg.AssetCheckSeverity.WARN,
                    description=markdown_text(finding.summary),
                    metadata={"offenders": table(finding.offenders)} if finding.offenders else {},
                )
            )
        return result(artifact, checks=checks, failed_checks=sum(not check.passed for check in checks))

    @stage_asset(data, "profile", ["splits"], {"html", "plotly"})
    def profile(context: Context) -> dg.MaterializeResult:
        """A report of what is in the dataset, and what is wrong with it."""
        artifact, path = publishing.profile(data)
        context.log.info(f"Profile: {path}")
        return result(artifact, report=path, preview=picture(artifact.folder / publishing.PREVIEW))

    return [files, annotations, masks, splits, audit, profile]


def release_assets(data: DatasetStages, webhook_url: str | None) -> list[dg.AssetsDefinition]:
    @stage_asset(data, "leaderboard", [f"{model}/metrics" for model in data.settings.models], {"html", "plotly"})
    def leaderboard(context: Context) -> dg.MaterializeResult:
        """Every model side by side, and the history over versions."""
        artifact, path = publishing.board(data)
        return result(
            artifact,
            "leader",
            report=path,
            summary=dg.MetadataValue.md((artifact.folder / publishing.SUMMARY).read_text("utf-8")),
        )

    @stage_asset(data, "champion", [f"{model}/export" for model in data.settings.models], {"onnx"})
    def champion(context: Context) -> dg.MaterializeResult:
        """The model in service. A challenger replaces it only when it is significantly better on val."""
        decisions, registry = promote_best(data), Registry(data.store, data.name)
        for decision in decisions:
            text = f"{data.name}/{decision.model} {decision.version} was {decision.decision}: {decision.reason}"
            context.log.info(text)
            if decision.decision == "promoted":
                webhook.post(
                    webhook_url,
                    context.log,
                    "promoted",
                    text,
                    dataset=data.name,
                    model=decision.model,
                    version=decision.version,
                )
        held = registry.champion()
        metadata: dict[str, Any] = (
            {
                "champion": f"{held.model} {held.version}",
                "reason": held.reason,
                "path": dg.MetadataValue.path(registry.link),
            }
            if held
            else {}
        )
        if decisions:
            metadata["decisions"] = table(
                [{"model": each.model, "decision": each.decision, "reason": each.reason} for each in decisions]
            )
        return dg.MaterializeResult(
            data_version=dg.DataVersion(held.version if held else "none"), metadata=metadata | {"pruned": prune(data)}
        )

    @stage_asset(data, "suggestions", ["champion"], {"onnx", "parquet"})
    def suggestions(context: Context) -> dg.MaterializeResult:
        """The champion's detections in the unlabelled folder, and the images most worth labelling next."""
        if not Registry(data.store, data.name).champion():
            return dg.MaterializeResult(metadata={"note": "There is no champion yet."})
        artifact = unlabelled.suggestions(data)
        for path in artifact.facts["unreadable"][:20]:
            context.log.warning(f"{path} cannot be read, and is left out")
        best = artifact.table("suggestions", ["image_id", "uncertainty"])[:10].round(2).to_dict("records")
        return result(artifact, "champion", "detections", rows=artifact.facts["images"], label_next=table(best))

    return [leaderboard, champion, *([suggestions] if data.settings.unlabelled else [])]

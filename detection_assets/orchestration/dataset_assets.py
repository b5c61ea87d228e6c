"""The assets of a dataset as a whole."""

import dagster as dg

from detection_assets.datasets.audit import CHECKS, Finding
from detection_assets.orchestration.building import AFTER_THE_OTHERS, page_links, picture, result, stage_asset, table
from detection_assets.orchestration.champion_asset import champion_asset
from detection_assets.orchestration.executors import ON_GPU_QUEUE
from detection_assets.pipeline import labelling, outputs
from detection_assets.pipeline.dataset import DatasetPipeline
from detection_assets.pipeline.publishing import SUMMARY_PAGE
from detection_assets.reports.pages import markdown_table, markdown_text
from detection_assets.reports.profile_report import problem_summary
from detection_assets.stages.training import PREVIEW_FILE
from detection_assets.store.tables import SPLITS

Context = dg.AssetExecutionContext


def data_assets(dataset: DatasetPipeline) -> list[dg.AssetsDefinition]:
    @stage_asset(dataset, "files", [], {"parquet"})
    def files(context: Context) -> dg.MaterializeResult:
        """Every input file, with its content hash."""
        artifact = dataset.files()
        rows = artifact.facts.photos + artifact.facts.label_files
        return result(artifact, "format", "photos", "label_files", rows=rows)

    @stage_asset(dataset, "annotations", ["files"], {"parquet"})
    def annotations(context: Context) -> dg.MaterializeResult:
        """The labels as written, in one schema, and the problems found in reading them."""
        artifact = dataset.annotations()
        label_format = dataset.listed_files().facts.format
        return result(artifact, "images", "problems", format=label_format, rows=artifact.facts.objects)

    @stage_asset(dataset, "masks", ["annotations"], {"numpy", "parquet"})
    def masks(context: Context) -> dg.MaterializeResult:
        """Masks decoded on their runs, with boxes and areas, and checked against the images."""
        artifact = dataset.masks()
        summary = problem_summary(artifact.table("problems")).to_dict("records")
        for row in summary:
            context.log.warning(
                f"{row['count']} × {row['kind']} ({row['action']}), such as {row['file']}: {row['message']}"
            )
        facts = ("images", "with_masks", "problems", "images_opened")
        return result(artifact, *facts, rows=artifact.facts.objects, problem_kinds=table(summary))

    @stage_asset(dataset, "splits", ["masks"], {"parquet"})
    def splits(context: Context) -> dg.MaterializeResult:
        """Train, val and test: as the data gives them, else stratified, grouped and stable as it grows."""
        data = dataset.splits()
        decoded = dataset.copies(dataset.photos()).facts.images_decoded
        return result(data.splits, *SPLITS, "set_aside", images_decoded=decoded, rows=data.splits.facts.census.images)

    @stage_asset(
        dataset,
        "audit",
        ["splits"],
        {"pandas"},
        config_schema={
            "accept_shrink": dg.Field(bool, False, description="Accept that the data has shrunk on purpose.")
        },
        check_specs=[
            dg.AssetCheckSpec(name, asset=[dataset.name, "audit"], description=check.description, blocking=check.blocks)
            for name, check in CHECKS.items()
        ],
    )
    def audit(context: Context) -> dg.MaterializeResult:
        """The checks that stand between the data and training."""
        artifact = dataset.audit(**context.op_execution_context.op_config)
        failed = [finding for finding in artifact.facts.findings if not finding.passed]
        for finding in failed:
            log = context.log.error if finding.blocks else context.log.warning
            log(f"{finding.name}: {finding.summary}. {finding.next_step}")
        checks = list(map(_check_result, artifact.facts.findings))
        warnings = ", ".join(finding.name for finding in failed if not finding.blocks) or None
        blocked = bool(artifact.facts.blocking)
        return result(artifact, checks=checks, failed_checks=len(failed), blocked=blocked, warnings=warnings)

    @stage_asset(dataset, "profile", ["splits"], {"html"}, op_tags=AFTER_THE_OTHERS)
    def profile(context: Context) -> dg.MaterializeResult:
        """A report of what is in the dataset, and what is wrong with it."""
        artifact, path = dataset.profile()
        context.log.info(f"Profile: {path}")
        return result(artifact, **page_links(dataset, path), preview=picture(artifact.folder / PREVIEW_FILE))

    return [files, annotations, masks, splits, audit, profile]


def release_assets(dataset: DatasetPipeline) -> list[dg.AssetsDefinition]:
    models = dataset.settings.models

    @stage_asset(dataset, "leaderboard", [f"{model}/metrics" for model in models], {"html"}, op_tags=AFTER_THE_OTHERS)
    def leaderboard(context: Context) -> dg.MaterializeResult:
        """Every model side by side, and the history over versions."""
        artifact, path = outputs.leaderboard(dataset)
        summary = dg.MetadataValue.md(path.with_name(SUMMARY_PAGE).read_text("utf-8"))
        return result(artifact, "leader", **page_links(dataset, path), summary=summary)

    @stage_asset(dataset, "suggestions", ["champion"], {"onnx", "parquet"})
    def suggestions(context: Context) -> dg.MaterializeResult:
        """The champion's detections in the unlabelled folder, and the images most worth labelling next."""
        if not (artifact := labelling.suggestions(dataset)):
            return dg.MaterializeResult(metadata={"note": "There is no champion yet."})
        for path in artifact.facts.unreadable[:20]:
            context.log.warning(f"{path} cannot be read, and is left out")
        best = artifact.table("suggestions", ["image_id", "uncertainty"])[:10].round(2).to_dict("records")
        return result(artifact, "detections", "images_predicted", rows=artifact.facts.images, label_next=table(best))

    @stage_asset(dataset, "suspects", ["champion"], {"pytorch", "html"}, op_tags=ON_GPU_QUEUE)
    def suspects(context: Context) -> dg.MaterializeResult:
        """Labels that may be wrong or missing, in every split."""
        artifact, path = labelling.suspects(dataset)
        first = artifact.table("suspects", ["id", "image_id", "kind", "labelled_as", "class_name"])[:10].fillna("")
        rows = artifact.facts.suspects
        return result(
            artifact, "dismissed", rows=rows, **page_links(dataset, path), likeliest=table(first.to_dict("records"))
        )

    return [leaderboard, champion_asset(dataset), suspects, *([suggestions] if dataset.settings.unlabelled else [])]


def _check_result(finding: Finding) -> dg.AssetCheckResult:
    description = finding.summary if finding.passed else f"{finding.summary}. {finding.next_step}"
    offenders = markdown_table(finding.offenders)
    if finding.unlisted:
        listed = len(finding.offenders)
        offenders = f"The first {listed} of {listed + finding.unlisted:,}. The profile has more.\n\n{offenders}"
    return dg.AssetCheckResult(
        check_name=finding.name,
        passed=finding.passed,
        severity=dg.AssetCheckSeverity.ERROR if CHECKS[finding.name].blocks else dg.AssetCheckSeverity.WARN,
        description=markdown_text(description),
        metadata={"offenders": dg.MetadataValue.md(offenders)} if offenders else {},
    )

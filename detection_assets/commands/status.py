"""`status`, and the summary that closes a run."""

from collections.abc import Iterator

from detection_assets.commands.output import plain, print_json
from detection_assets.pipeline import status as statuses
from detection_assets.pipeline.dataset import DatasetPipeline
from detection_assets.pipeline.status import DatasetStatus, VersionStatus
from detection_assets.project import load_project
from detection_assets.state.registry import Registry

_FORMER_SHOWN = 5


def status(name: str | None, as_json: bool) -> None:
    project = load_project()
    found = [statuses.status(DatasetPipeline.open(each, project)) for each in ([name] if name else project.datasets)]
    if as_json:
        print_json([each.model_dump(mode="json") for each in found])
        return
    for each in found:
        print(each.dataset, *(f"  {label:11}{plain(text)}" for label, text in _rows(each)), sep="\n")


def summary(dataset: DatasetPipeline, models: list[str]) -> list[str]:
    champion = statuses.champion_status(dataset)
    measured = [each for each in statuses.measured_models(dataset) if each.model in models]
    service = (
        f"{_name(champion)} is in service, at {Registry(dataset.state).link}" if champion else "none is in service"
    )
    lines = [f"{dataset.name}: {service}"]
    lines += [f"  {_name(each)}: {_ap(each)}; {_decision(each, champion)}" for each in measured]
    reported = [each for each in measured if each.report]
    if reported:
        shown = max(
            reported, key=lambda each: (bool(champion and each.version == champion.version), each.ap.get("val_box", 0))
        )
        lines.append(f"  Report: {dataset.reports.folder / f'{shown.model}.html'}")
    return list(map(plain, lines))


def _rows(status: DatasetStatus) -> Iterator[tuple[str, str]]:
    if champion := status.champion:
        yield "in service", f"{_name(champion)}, with {_ap(champion)}, at {status.path}"
        yield "why", f"{_decision(champion, champion)} ({champion.decided_at:%Y-%m-%d %H:%M} UTC)"
        if champion.report:
            yield "report", str(champion.report)
    else:
        yield "in service", "nothing"
    others = [each for each in status.models if not champion or each.version != champion.version]
    for each in others:
        yield "latest", f"{_name(each)}, with {_ap(each)}; {_decision(each, champion)}"
    for each in [each for each in status.former_champions if each.version not in {other.version for other in others}][
        :_FORMER_SHOWN
    ]:
        yield "former", f"{_name(each)}, with {_ap(each)}"
    for text in [f"{stale.asset}: {stale.reason}" for stale in status.stale] or ["nothing"]:
        yield "stale", text
    yield "running", status.running or "nothing"


def _name(version: VersionStatus) -> str:
    return f"{version.model} {version.version}"


def _ap(version: VersionStatus) -> str:
    return ", ".join(f"{name.replace('_', ' ')} AP {ap:.3f}" for name, ap in version.ap.items()) or "no metrics"


def _decision(version: VersionStatus, champion: VersionStatus | None) -> str:
    if version.decision == "promoted" and champion and champion.version != version.version:
        return "a former champion"
    return f"{version.decision.replace('_', ' ')}: {version.reason}" if version.decision else "not judged yet"

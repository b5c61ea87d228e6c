"""Choosing the two versions that `diff` compares, and comparing them."""

from contextlib import suppress
from typing import NamedTuple

from detection_assets.errors import UserError
from detection_assets.evaluation.diff import Diff
from detection_assets.evaluation.scoring import look_up
from detection_assets.pipeline.dataset import DatasetPipeline
from detection_assets.pipeline.model import build_diff
from detection_assets.pipeline.serving import served, version_called
from detection_assets.pipeline.status import measured_models
from detection_assets.stages.diff import Side
from detection_assets.stages.evaluation import Predict, Predictions
from detection_assets.state.history import History
from detection_assets.state.registry import Registry
from detection_assets.state.snapshots import Snapshots

NOW = "now"  # today's files, in place of a version


class Version(NamedTuple):
    model: str
    version: str
    val_ap: float | None = None  # as it was first measured

    def __str__(self) -> str:
        return f"{self.model} {self.version}" if self.model else "today's files"


class Compared(NamedTuple):
    old: Version
    new: Version
    diff: Diff


def diff(dataset: DatasetPipeline, names: list[str]) -> list[Compared]:
    """Between two versions, or from one to the latest.

    With no name: how the latest came to differ from the champion before it, and any changes to the files since.
    """
    dataset.find_former_self()
    if not dataset.state.is_running():  # a run's steps must all see the files that it listed
        dataset.files()
    if names:
        old = _named(dataset, names[0])
        return [_compared(dataset, old, _named(dataset, names[1]) if names[1:] else _latest(dataset))]
    latest = _latest(dataset)
    earlier = _before(dataset, latest)
    results = [_compared(dataset, earlier, latest)] if earlier else []
    since = _compared(dataset, latest, _named(dataset, NOW))
    return [*results, since] if not results or (since.diff.data and since.diff.data.images) else results


def _named(dataset: DatasetPipeline, name: str) -> Version:
    return Version("", NOW) if name == NOW else _measured(dataset, *version_called(dataset, name))


def _measured(dataset: DatasetPipeline, model: str, version: str) -> Version:
    metrics = History(dataset.state).metrics_of(model, version)
    return Version(model, version, None if metrics is None else look_up(metrics.query("split == 'val'"), "coco_box_ap"))


def _latest(dataset: DatasetPipeline) -> Version:
    """Of the models' present versions that are on the latest data: that of the champion's model, if there is one."""
    present = {(each.model, each.version) for each in measured_models(dataset)}
    if not (versions := [key for key in History(dataset.state).versions_by_age() if key in present]):
        raise UserError(f"{dataset.name} has no version yet. Run `detection-assets run {dataset.name}`.")
    snapshots = Snapshots(dataset.state)
    data = snapshots.name_of(versions[-1][1])
    champion = Registry(dataset.state).champion()
    current = [(model, version) for model, version in versions if snapshots.name_of(version) == data]
    kin = [(model, version) for model, version in current if champion and model == champion.model]
    return _measured(dataset, *(kin or current)[-1])


def _before(dataset: DatasetPipeline, latest: Version) -> Version | None:
    """The champion. If that is the latest: a former one, or else any version, by preference one of other data."""
    snapshots = Snapshots(dataset.state)
    champions = [(release.model, release.version) for release in Registry(dataset.state).lineage()]
    versions = [*History(dataset.state).versions_by_age(), *champions]
    others = [key for key in versions if key[1] != latest.version]
    if champions and champions[-1][1] != latest.version:
        return _measured(dataset, *champions[-1])
    on_other_data = [key for key in others if snapshots.name_of(key[1]) != snapshots.name_of(latest.version)]
    return _measured(dataset, *(on_other_data or others)[-1]) if others else None


def _compared(dataset: DatasetPipeline, old: Version, new: Version) -> Compared:
    data = dataset.splits()

    def side(version: Version, role: str) -> Side:
        if version.version == NOW:
            return Side(data, None)
        predictions = None
        with suppress(UserError):  # its weights have been pruned
            if NOW not in (old.version, new.version):
                model = served(dataset, version.version).bundle.model
                stage = Predict(model, [data.subset("val", "images")])
                predictions = Predictions(dataset.cache.build(f"_requested/{role}_predictions", stage), model)
        return Side(Snapshots(dataset.state).files(version.version), predictions)

    return Compared(old, new, build_diff(dataset, "_requested/diff", side(old, "old"), side(new, "new")).facts)

"""Training without a project file or Dagster, on the same store and stages."""

import logging
import os
from typing import Any

from rich.console import Console

from detection_assets import bars
from detection_assets.api.model import Model
from detection_assets.errors import UserError
from detection_assets.models.kinds import DEFAULT_KIND
from detection_assets.pipeline import webhook
from detection_assets.pipeline.champion import promote_best
from detection_assets.pipeline.dataset import DatasetPipeline
from detection_assets.pipeline.model import ModelPipeline
from detection_assets.pipeline.pruning import prune
from detection_assets.project import DatasetSettings, Project, dataset_name, load_project, project_path
from detection_assets.settings.base import parse
from detection_assets.settings.card import read_card
from detection_assets.store.buckets import as_place

logger = logging.getLogger(__name__)


def train(
    path: str | os.PathLike[str],
    *,
    output: str | os.PathLike[str] = "out",
    name: str | None = None,
    force: bool = False,
    accept_shrink: bool = False,
    **settings: Any,
) -> Model:
    """Audit a dataset, train a model on it, measure it, export it, and promote it if it beats the champion.

    Nothing that is up to date is done again, and a training that was interrupted goes on from its checkpoint.

    Args:
        path: A dataset's folder, label file or archive, in any format that is read. It may be a bucket's URL.
        output: The store. The champion is `<output>/champions/<name>`. If the current project keeps this dataset there,
            its settings for the dataset hold, and so does its gate.
        name: The dataset's name in the store. By default, its folder's.
        force: Train a new version, although nothing has changed.
        accept_shrink: Accept that the data has shrunk since the last training.
        **settings: Any of a model's settings, such as `minutes`, `epochs`, `image_size` or `kind="auto"`; and any of
            a dataset's, such as `images` or `rename_classes`.

    Returns:
        The model that these settings give, whether or not it became the champion.

    Raises:
        UserError: A setting is wrong, or the data cannot be read or fails its audit.
    """
    if "models" in settings:
        raise UserError("`train` makes one model, so give its settings as keywords. A project file takes several.")
    values = {key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in settings.items()}
    of_dataset = {key: values.pop(key) for key in DatasetSettings.model_fields if key in values}
    name = name or dataset_name(as_place(path))
    model_name = str(values.get("kind", DEFAULT_KIND))
    entry = of_dataset | {"path": path, "models": {model_name: values}}
    asked = parse(Project, {"output": output, "datasets": {name: entry}}, "The call")
    dataset = DatasetPipeline.open(name, _within_the_project(asked, name))
    pipeline = ModelPipeline(dataset, model_name)
    with dataset.state.locked("run"), bars.showing(Console(stderr=True)):
        dataset.files()
        audit = dataset.audit(accept_shrink=accept_shrink)
        _, profile = dataset.profile()
        if failed := audit.facts.blocking:
            raise UserError(f"{name} failed its audit: {'; '.join(each.summary for each in failed)}. See {profile}")
        _train_aside(pipeline, force)
        export = pipeline.export()
        for decision in promote_best(dataset):
            webhook.announce(dataset, logger, decision)
        _, page, _ = pipeline.report()
        folder = export.folder if export.facts.verified else pipeline.current_model().folder  # which has no ONNX
        model = Model(folder, calibration=read_card(export.folder).calibration)
        model.metrics = pipeline.metrics().table()
        model.report = page
        prune(dataset)
    return model


def _within_the_project(asked: Project, name: str) -> Project:
    """A champion that the project file guards must not be replaced without its gate, or by a model of other data."""
    project = load_project() if project_path().exists() else None
    if not (project and project.output == asked.output and name in project.datasets):
        return asked
    ours = asked.datasets[name]
    theirs = project.datasets[name]
    if differing := [key for key in ours.model_fields_set - {"models"} if getattr(ours, key) != getattr(theirs, key)]:
        raise UserError(
            f"{project_path()} keeps {name} in this store, with another `{min(differing)}`. "
            "Choose another `name` or `output`."
        )
    return project.with_dataset(name, theirs.model_copy(update={"models": theirs.models | ours.models}))


def _train_aside(pipeline: ModelPipeline, force: bool) -> None:
    """Training seeds PyTorch's generator, which is also the caller's."""
    import torch

    with torch.random.fork_rng(devices=[]):
        pipeline.model(force=force)
        pipeline.export()

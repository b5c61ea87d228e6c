"""`run` and `ui`: Dagster, with output that is meant for people."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console

from detection_assets import bars
from detection_assets.commands.output import plain
from detection_assets.commands.status import summary
from detection_assets.errors import UserError
from detection_assets.models.ensemble import EnsembleSettings
from detection_assets.orchestration.running import Event, execute, use_project_home
from detection_assets.pipeline.dataset import DatasetPipeline
from detection_assets.pipeline.model import ModelPipeline
from detection_assets.pipeline.webhook import UI_VARIABLE
from detection_assets.project import DatasetSettings, load_project
from detection_assets.store.tables import SPLITS
from detection_assets.wording import counted

_HEARTBEAT_SECONDS = 300  # off a terminal, between the lines that show that a training is alive


def run(names: list[str], model: str | None, assignments: dict[str, Any]) -> None:
    project = load_project()
    datasets = [DatasetPipeline.open(name, project) for name in dict.fromkeys(names or project.datasets)]
    if model and not names:
        datasets = [dataset for dataset in datasets if model in dataset.settings.models] or datasets
    if not datasets:
        raise UserError("The project has no dataset. Add one with `detection-assets add PATH`.")
    models = {dataset.name: _with_members(dataset, model) for dataset in datasets}
    configs = _configs(datasets, models, assignments)
    use_project_home()
    closing = []
    errors = []
    for dataset in datasets:
        with _own_console() as console, bars.showing(console):
            display = _Display(console, dataset)
            succeeded = execute(dataset, models[dataset.name], configs[dataset.name], display.show)
        if "champion" in display.made:
            closing += summary(dataset, models[dataset.name])
        elif "profile" in display.made:
            closing.append(f"{dataset.name}: the profile shows its data: {display.made['profile']['report']}")
        errors += display.errors
        if not (succeeded or display.errors):
            sys.exit("The run was stopped. Run it again to go on from its checkpoint.")
    for line in closing:
        print(line)
    if errors:
        sys.exit("\n".join(f"Error: {error}" for error in dict.fromkeys(errors)))


def ui(port: int) -> None:
    project = load_project()  # a fault in it is one message here, and a stack trace there
    use_project_home()
    os.environ[UI_VARIABLE] = f"http://127.0.0.1:{port}"
    if not project.reports_url:
        place = [str(project.output / "reports"), str(project.reports_port)]
        subprocess.Popen([sys.executable, "-m", "detection_assets.serving.reports", *place], start_new_session=True)
    serving = ["--host", "127.0.0.1", "--port", str(port)]
    python = [sys.executable, "-W", "ignore"]  # it would advise `dg dev`, which is another package
    os.execv(sys.executable, [*python, "-m", "dagster", "dev", "-m", "detection_assets.definitions", *serving])


def _with_members(dataset: DatasetPipeline, model: str | None) -> list[str]:
    if not model:
        return list(dataset.settings.models)
    settings = ModelPipeline(dataset, model).settings
    return [*(settings.members if isinstance(settings, EnsembleSettings) else ()), model]


def _configs(
    datasets: list[DatasetPipeline], models: dict[str, list[str]], assignments: dict[str, Any]
) -> dict[str, dict[str, dict[str, Any]]]:
    """Each dataset's run config, by asset. A setting goes to the models that have it, or to the one that it names."""
    configs: dict[str, dict[str, dict[str, Any]]] = {dataset.name: {} for dataset in datasets}
    unused = dict.fromkeys(assignments)
    for dataset in datasets:
        if "accept_shrink" in assignments:
            configs[dataset.name]["audit"] = {"accept_shrink": _flag("accept_shrink", assignments["accept_shrink"])}
            unused.pop("accept_shrink", None)
        for name in dataset.settings.networks.keys() & models[dataset.name]:
            settings = dataset.settings.networks[name]
            fields = [*type(settings).model_fields, "force"]
            keys = {
                key: field for prefix in ("", f"{name}.") for field in fields if (key := prefix + field) in assignments
            }
            values = {field: assignments[key] for key, field in keys.items()}
            force = {"force": _flag("force", values.pop("force"))} if "force" in values else {}
            checked = settings.overridden(values).model_dump(mode="json", include=set(values))
            configs[dataset.name][f"{name}/model"] = checked | force
            unused = {key: None for key in unused if key not in keys}
    for key in unused:
        if key in DatasetSettings.model_fields:
            raise UserError(f"`{key}` is a dataset's setting, so set it in the project file. `--set` takes a model's.")
        for dataset in datasets:
            for settings in dataset.settings.networks.values() if "." not in key else ():
                settings.overridden({key: assignments[key]})  # which names the keys that there are
        raise UserError(f"No model of this run has the setting `{key}`.")
    return configs


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise UserError(f"`{name}` is true or false, and not {value!r}.")
    return value


@contextmanager
def _own_console() -> Iterator[Console]:
    """Standard output, for us alone. What Dagster and the libraries print meanwhile is in the run's logs."""
    streams = [sys.stdout, sys.stderr]
    for stream in streams:
        stream.flush()
    saved = [os.dup(stream.fileno()) for stream in streams]
    with (
        open(os.devnull, "w") as nowhere,
        open(saved[0], "w", encoding=sys.stdout.encoding, errors="backslashreplace", closefd=False) as output,
    ):
        for stream in streams:
            os.dup2(nowhere.fileno(), stream.fileno())
        try:
            yield Console(file=output, markup=False, highlight=False, emoji=False, soft_wrap=True)
        finally:
            for stream, descriptor in zip(streams, saved, strict=True):
                stream.flush()
                os.dup2(descriptor, stream.fileno())
    for descriptor in saved:
        os.close(descriptor)


class _Display:
    """A line for each stage that has something to tell. Its time includes that of the quiet stages before it."""

    def __init__(self, console: Console, dataset: DatasetPipeline) -> None:
        self.made: dict[str, Any] = {}  # each asset's metadata
        self.errors: list[str] = []
        self._console = console
        self._name = dataset.name
        self._width = len(dataset.name) + max(map(len, dataset.settings.models), default=0) + len("//metrics")
        self._seconds = 0.0
        self._last_line = time.monotonic()

    def show(self, event: Event) -> None:
        is_training = event.asset.endswith(("/model", "/targets"))
        is_due = self._console.is_terminal or time.monotonic() - self._last_line > _HEARTBEAT_SECONDS
        if event.kind == "materialised":
            self.made[event.asset] = event.metadata
            self._seconds += event.seconds
            if text := self._described(event.asset, event.metadata):
                self._print(f"{self._name + '/' + event.asset:{self._width}} {self._seconds:5.0f} s  {text}")
                self._seconds = 0
        elif event.kind in ("failed", "crashed"):
            self.errors.append(f"{Path(self._name, event.asset)}: {event.text.rstrip()}")
        elif event.kind == "warning" and event.asset not in ("masks", "audit"):  # their lines count theirs
            self._print(f"Warning: {event.text}")
        elif event.kind == "info" and (not event.asset or (is_training and is_due) or event.text.startswith("Back to")):
            self._print(f"  {event.text}")

    def _print(self, line: str) -> None:
        self._console.print(plain(line))
        self._last_line = time.monotonic()

    def _described(self, asset: str, facts: Any) -> str | None:
        match asset.rpartition("/")[2]:
            case "masks":
                problems = f"; the profile lists {counted(facts['problems'], 'problem')}" if facts["problems"] else ""
                return f"{counted(facts['images'], 'image')}, {counted(facts['dagster/row_count'], 'object')}{problems}"
            case "splits":
                return ", ".join(
                    f"{name.replace('_', ' ')} {facts[name]:,}"
                    for name in (*SPLITS, "set_aside")
                    if facts[name] or name in SPLITS
                )
            case "audit":
                warnings = f", with warnings: {facts['warnings']}" if "warnings" in facts else ""
                return ("fails" if facts["blocked"] else "passes") + warnings
            case "model":
                trained = (
                    f"{counted(facts['epochs'], 'epoch')} on {facts['hardware']}"
                    if "epochs" in facts
                    else "an ensemble"
                )
                return f"version {facts['version']}, {trained if facts.get('trained', True) else 'not trained again'}"
            case "metrics":
                return ", ".join(
                    f"{key[:-3].replace('_', ' ')} AP {facts[key]:.3f}" for key in facts if key.endswith("_ap")
                )
            case "export":
                return f"served by {facts['served_by']}" + (
                    f", since {facts['obstacle']}" if "obstacle" in facts else ""
                )
            case "suspects" if facts["dagster/row_count"]:
                return f"{counted(facts['dagster/row_count'], 'likely label mistake')}: {facts['report']}"
            case "submission" | "suggestions":
                return (
                    facts.get("note") or f"{facts['dagster/row_count']:,} rows in {facts.get('path', facts['folder'])}"
                )
        return None

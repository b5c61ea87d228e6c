"""Trying settings with Optuna, on val or by cross-validation. The test split is never given to it."""

import json
import logging
import math
import statistics
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import optuna
from optuna.samplers import RandomSampler, TPESampler
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import FrozenTrial, TrialState

from detection_assets.datasets.dataset import Dataset
from detection_assets.datasets.object_sizes import framing_for, measure_objects
from detection_assets.errors import TransientError, UserError
from detection_assets.models.design import design_card
from detection_assets.settings.models import ModelSettings
from detection_assets.settings.search import Range, Search, SearchResult, SearchTrial
from detection_assets.store.atomic import discard, read_checked, write_checked
from detection_assets.store.fingerprints import fingerprint
from detection_assets.training.loop import batch_size_for, epochs_for
from detection_assets.training.progress import Progress
from detection_assets.training.recipe import TrainJob, fit
from detection_assets.training.targets import write_train_set

logger = logging.getLogger(__name__)

_RANDOM_TRIALS = 5  # before the sampler starts to model the results
_TRIALS_BEFORE_PRUNING = 3
_REPEATS = 100  # in a row, after which the space counts as used up
_MARKS = 5  # trials are compared at each fifth of their budgets, from the second


@dataclass(frozen=True)
class SearchJob:
    settings: ModelSettings
    train: Dataset
    val: Dataset | None  # None under cross-validation
    shards: Path
    folder: Path  # what a killed search goes on from
    gpu: bool


class Fold(NamedTuple):
    train: Dataset
    val: Dataset


def search(job: SearchJob) -> SearchResult:
    plan = job.settings.search
    assert plan
    folds = [Fold(job.train, job.val)] if job.val else cross_validation(job.train, plan.folds or 0)
    study = _study(job, plan)
    repeats = 0
    while not _spent(plan, done := _done(study)) and repeats < _REPEATS:
        seed = (job.settings.seed + len(study.get_trials(deepcopy=False))) % 2**32
        study.sampler = RandomSampler(seed) if repeats else TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed)
        trial = study.ask()
        started = time.monotonic()
        changes = {name: _suggest(trial, job.settings, name, choices) for name, choices in plan.space.items()}
        repeats = repeats + 1 if any(earlier.user_attrs["changes"] == changes for earlier in done) else 0
        if repeats:  # the same settings would give the same result
            study.tell(trial, state=TrialState.FAIL)
            continue
        logger.info(f"Trial {len(done) + 1}: {json.dumps(changes)}")
        outcome, ap = _run(job, trial, changes, folds)
        for name, value in {"changes": changes, "outcome": outcome, "seconds": time.monotonic() - started}.items():
            trial.set_user_attr(name, value)
        if outcome == "complete":
            study.tell(trial, ap)
        else:
            study.tell(trial, state=TrialState.PRUNED if outcome == "pruned" else TrialState.FAIL)
        logger.info(f"Trial {len(done) + 1}: {outcome}" + ("" if ap is None else f", AP {ap:.3f}"))
    if not any(trial.state == TrialState.COMPLETE for trial in done):
        raise UserError(f"No trial of the search finished. The first {done[0].user_attrs['outcome']}")
    trials = [SearchTrial(trial=number, ap=trial.value, **trial.user_attrs) for number, trial in enumerate(done, 1)]
    return SearchResult(winner=study.best_trial.user_attrs["changes"], trials=trials, folds=plan.folds)


def cross_validation(train: Dataset, count: int) -> list[Fold]:
    """Folds of the training split alone, so that val can still judge the winner. A group stays in one fold."""
    images = train.images.assign(filled=train.images.image_id.isin(train.instances.image_id.unique()))
    groups = images.groupby("group").agg(filled=("filled", "any"), order=("content_hash", "min"))
    if groups.filled.sum() < count:
        raise UserError(f"`search.folds` is {count}, but only {groups.filled.sum()} groups of images have objects.")
    dealt = groups.sort_values(["filled", "order"]).assign(fold=np.arange(len(groups)) % count)
    fold = train.images.group.map(dealt.fold)
    return [
        Fold(train.of_images(train.images[fold != number]), train.of_images(train.images[fold == number]))
        for number in range(count)
    ]


def _study(job: SearchJob, plan: Search) -> optuna.Study:
    """The first trial is the model's own settings, where the space holds them. An interrupted one is run again."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    job.folder.mkdir(parents=True, exist_ok=True)
    discard(job.folder / "trials.log.lock")  # left by a kill; the store's own lock keeps other writers out
    _cut_at_damage(job.folder / "trials.log")
    study = optuna.create_study(
        storage=JournalStorage(JournalFileBackend(str(job.folder / "trials.log"))),
        pruner=optuna.pruners.MedianPruner(_TRIALS_BEFORE_PRUNING, n_warmup_steps=0 if plan.folds else 2),
        study_name="search",
        direction="maximize",
        load_if_exists=True,
    )
    if not study.trials:
        settings = job.settings.sized(gpu=job.gpu)
        images = len(job.train.images)
        first = {}
        values: dict[str, Any] = settings.model_dump(mode="json") | {
            "image_size": framing_for(settings, measure_objects(job.train), job.train.images).image_size,
            "batch_size": batch_size_for(settings, images),
            "epochs": epochs_for(settings, images),
        }
        for name, choices in plan.space.items():
            if not isinstance(choices, Range) and values[name] in choices:
                first[name] = choices.index(values[name])
            elif isinstance(choices, Range) and values[name] is not None and choices.min <= values[name] <= choices.max:
                first[name] = values[name]
        study.enqueue_trial(first)
    for interrupted in study.get_trials(states=[TrialState.RUNNING]):
        study.enqueue_trial(interrupted.system_attrs.get("fixed_params", {}) | interrupted.params)
        study.tell(interrupted.number, state=TrialState.FAIL)
    return study


def _cut_at_damage(journal: Path) -> None:
    """Keep the journal's lines up to the first that is not whole. Each rests only on those before it."""
    whole_lines = []
    with suppress(ValueError, FileNotFoundError):
        for line in journal.read_bytes().split(b"\n")[:-1]:
            json.loads(line)
            whole_lines.append(line + b"\n")
    journal.write_bytes(b"".join(whole_lines))


def _done(study: optuna.Study) -> list[FrozenTrial]:
    trials = study.get_trials(deepcopy=False)
    return [trial for trial in trials if trial.state.is_finished() and "seconds" in trial.user_attrs]


def _spent(plan: Search, done: list[FrozenTrial]) -> bool:
    minutes = sum(trial.user_attrs["seconds"] for trial in done) / 60
    return len(done) >= (plan.trials or math.inf) or minutes >= (plan.minutes or math.inf)


def _suggest(trial: optuna.Trial, settings: ModelSettings, name: str, choices: Range | list[Any]) -> Any:
    if not isinstance(choices, Range):
        return choices[trial.suggest_categorical(name, range(len(choices)))]  # by place, since a choice can be a list
    schema = settings.model_json_schema()["properties"][name]
    schema = schema.get("anyOf", [schema])[0]
    if schema["type"] == "number":
        return float(f"{trial.suggest_float(name, choices.min, choices.max, log=choices.log):.3g}")
    step = schema.get("multipleOf", 1)
    return trial.suggest_int(name, int(choices.min), int(choices.max), step=step, log=choices.log and step == 1)


def _run(
    job: SearchJob,
    trial: optuna.Trial,
    changes: dict[str, Any],
    folds: list[Fold],
) -> tuple[str, float | None]:
    """A trial's outcome and mean AP. Each training has one device."""
    reported: dict[int, float] = {}

    def report(mark: int, ap: float) -> None:
        if mark not in reported:
            reported[mark] = ap
            trial.report(ap, mark)
            if trial.should_prune():
                raise optuna.TrialPruned

    def watch(share: float, ap: float) -> None:
        if len(folds) == 1 and share < 1:
            report(int(share * _MARKS), ap)

    aps: list[float] = []
    try:
        settings = job.settings.overridden(changes | {"search": None}).sized(gpu=job.gpu)
        for number, fold in enumerate(folds):
            if aps:
                report(number, statistics.mean(aps))
            stem = job.folder / fingerprint(changes, number)
            aps.append(_fold_ap(job, settings, fold, stem, Progress(watch=watch)))
    except optuna.TrialPruned:
        return "pruned", list(reported.values())[-1]
    except TransientError:
        raise
    except UserError as error:  # such as a learning rate at which the loss diverges
        return f"failed: {error}", None
    return "complete", statistics.mean(aps)


def _fold_ap(job: SearchJob, settings: ModelSettings, fold: Fold, stem: Path, progress: Progress) -> float:
    result = stem.with_suffix(".ap")
    checkpoint = stem.with_suffix(".checkpoint")
    if finished := read_checked(result):
        return float(finished)
    with tempfile.TemporaryDirectory(dir=job.folder) as scratch:
        folder = Path(scratch)
        card, _ = design_card(settings, fold.train)
        write_train_set(card, fold.train, job.shards, folder)
        training = TrainJob(card, settings, folder, fold.train.images, fold.val, job.shards, checkpoint=checkpoint)
        ap = fit(training, folder, progress).val_ap
    write_checked(result, repr(ap).encode())
    discard(checkpoint)
    return ap

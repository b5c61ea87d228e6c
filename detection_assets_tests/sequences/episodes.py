"""Random sequences of what users do. After each, the used store must answer as an empty cache with its state does."""

import json
import random
import shutil
from collections import defaultdict
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

from detection_assets.errors import TransientError, UserError
from detection_assets.pipeline import labelling, outputs
from detection_assets.pipeline.champion import promote_best
from detection_assets.pipeline.dataset import DatasetPipeline
from detection_assets.pipeline.model import ModelPipeline
from detection_assets.pipeline.pruning import prune
from detection_assets.pipeline.views import connect
from detection_assets.settings.datasets import SplitSettings
from detection_assets.state.registry import Registry
from detection_assets.store.stage import Facts, keyed_fields
from detection_assets_tests.sequences import stand_ins
from detection_assets_tests.sequences.actions import ACTIONS, back_up
from detection_assets_tests.sequences.schema import setting_actions
from detection_assets_tests.sequences.world import FORMATS, World
from detection_assets_tests.support import Killed, write

EDITS = ACTIONS | setting_actions()
# How the run after an edit goes. All but the first are actions of their own, which come with a random edit.
RUNS = ["whole", "killed", "meddled with", "forced", "overridden", "without training", "twice"]
STEPS_AN_EPISODE = 10
# Sequences that chance seldom finds. The seed chooses the format, so the second is on RLE CSV.
PLANNED = [
    ["add_or_remove_an_ensemble", ("edit_a_val_label", "without training"), "lose_many_photos", "add_photos"],
    ["read_runs_by_row", "set rle_order", "set competition", "set competition", "set a.kind", "set a.image_size"],
    ["search_on_val", "edit_a_val_label", "search_with_folds", "move_to_another_machine", "edit_a_val_label"],
    ["set a.checkpoint", "replace_the_start_weights", "set a.grid_size", "set a.weights", "replace_the_start_weights"],
    ["set a.tile_overlap", "set a.tile_overlap", "set a.weights", "replace_the_start_weights"],
    [
        "offer_a_labelled_picture_as_unlabelled",
        "set duplicates",
        "label_an_unlabelled_photo",
        "zip_and_unzip_the_project",
    ],
    ["limit_the_latency", "rename_and_re_encode_photos", "set a.image_size", "add_photos"],
    ["label_an_unlabelled_photo", "add_photos", "set a.warm_start", "add_a_flipped_copy", "set duplicates"],
    ["rename_the_dataset_and_its_folders", "edit_a_train_label", "rename_the_dataset"],
    ["ask_for_no_false_alarm"],
    ["leave_the_choice_to_auto", "add_photos", ("reorder_the_labels", "forced"), "write_down_what_auto_chose"],
    ["leave_the_choice_to_auto", "set a.plan_for", "move_to_another_machine", "add_a_class", "set a.plan_for"],
    ["start_from_the_champion", "promote_the_latest", "start_from_the_champion", "roll_back", "add_photos"],
    ["add_a_source", "add_a_source_of_corrections", "dismiss_a_suspect", "set masks_from_boxes", "set classes"],
]

_TABLES = ["images", "instances", "problems", "epochs", "predictions", "metrics", "metric_history", "releases"]
_WORK_COUNTS = {"images_opened", "images_decoded", "images_predicted"}  # which a cache is there to lower
_DATASET_ASSETS = ["files", "annotations", "masks", "_copies", "splits", "audit", "profile"]
_MODEL_ASSETS = ["targets", "model", "predictions", "metrics", "report", "export", "submission"]


def covering_episodes(seed):
    """Episodes that between them take every action once."""
    chance = random.Random(seed)
    steps = [(edit, "whole") for edit in EDITS] + [(chance.choice(list(ACTIONS)), manner) for manner in RUNS[1:]]
    chance.shuffle(steps)
    return [steps[start : start + STEPS_AN_EPISODE] for start in range(0, len(steps), STEPS_AN_EPISODE)]


def episode(seed):
    """After the planned ones, each draws on a few actions again and again, so that changes meet and are undone."""
    if seed < len(PLANNED):
        return [(step, "whole") if isinstance(step, str) else step for step in PLANNED[seed]]
    chance = random.Random(seed)
    edits = chance.sample(list(ACTIONS), 5) + chance.sample([edit for edit in EDITS if edit not in ACTIONS], 4)
    return [(chance.choice(edits), chance.choice(RUNS) if chance.random() < 0.4 else "whole") for _ in range(12)]


def play(steps, seed, home, check_from=0, before_step=lambda number: None):
    """Take the steps in a new project under `home`. Those before `check_from` are not checked."""
    machine = stand_ins.Machine()
    with stand_ins.standing_in(machine):
        world = World(home, random.Random(seed), machine, label_format=FORMATS[seed % len(FORMATS)])
        past = Past()
        for number, (edit, manner) in enumerate([(None, "whole"), *steps]):
            before_step(number)
            try:
                if edit:
                    EDITS[edit](world)
                    world.save()
                _step(world, past, manner, checked=number >= check_from)
            except Exception as error:
                error.add_note(f"Seed {seed}, at the last of: {steps[:number]}\nThe dataset's entry: {world.entry}")
                raise
            world.backups.append(back_up(world.store, home / f"after{number}"))


@dataclass
class Past:
    """What the test has seen, against which promises over time are checked."""

    splits: dict = field(default_factory=lambda: defaultdict(dict))  # by split settings, then by picture
    weights: dict = field(default_factory=dict)  # by version
    history: dict = field(default_factory=dict)


def _step(world, past, manner, checked):
    if manner == "killed":
        with _killed_after(world.chance.randrange(60)):
            run_job(world.pipeline())
    if manner == "meddled with":
        _run_while_a_file_is_changed(world)
    options = {"force": manner == "forced", "overrides": {"seed": 3} if manner == "overridden" else {}}
    if manner == "without training" and _has_every_model(world):
        options["train"] = False
    fresh = _on_empty_cache(world, keep_models="train" in options) if checked else None

    world.machine.trainings.clear()
    used = world.pipeline()
    failure = run_job(used, **options)
    trainings = len(world.machine.trainings)
    if fresh:
        fresh_failure = run_job(fresh, **options)
        assert failure == fresh_failure, (failure, fresh_failure)
        rightful = (
            "failed its audit",
            "`start_from`",
            "`score_thresholds`",
            "`classes`",
        )  # a later edit may not suit those
        assert failure is None or any(cause in failure for cause in rightful) or "train" in options, failure
        expected = answers(fresh, whole=failure is None)
        given = answers(used, whole=failure is None)
        differing = [name for name in expected | given if given.get(name) != expected.get(name)]
        assert not differing, differing
        shutil.rmtree(fresh.store.root)
    if failure:
        assert "not_shrunk" not in [finding.name for finding in used.audit(accept_shrink=True).facts.blocking]
    elif fresh:
        _check_for_leaks(world, used)
        _check_the_champion(world, used)
        if "train" not in options:
            _check_the_models(world, used, options["overrides"])
        if options["force"]:
            assert trainings == len(used.settings.networks)
            assert world.went_back or not {path.stem for path in past.history} & _versions(used), (
                "a forced training is a new version"
            )
    if not failure and manner == "twice":
        with mock.patch("detection_assets.store.cache.Cache._run", side_effect=AssertionError("needless work")):
            run_job(used)
    _check_over_time(world, used, past)


def run_job(dataset, force=False, overrides=None, train=True):
    """The dataset's job, in Dagster's order. Returns the message that it fails with, if any."""
    try:
        dataset.files(), dataset.annotations(), dataset.masks(), dataset.splits(), dataset.profile(), dataset.audit()
        for name in dataset.settings.models:
            model = ModelPipeline(dataset, name)
            if name in dataset.settings.networks:
                model.targets()
                if train:
                    model.model(model.settings.overridden(overrides or {}), force=force)
            else:
                model.model()
            model.predictions(), model.metrics(), model.report(), model.export()
            if dataset.settings.unlabelled:
                outputs.submission(model)
        outputs.leaderboard(dataset), promote_best(dataset), prune(dataset)
        if dataset.settings.unlabelled:
            labelling.suggestions(dataset)
        labelling.suspects(dataset)
    except UserError as error:
        return str(error).replace(str(dataset.store.root), "")


def run(world, **options):
    """Save the project and run its job, which must succeed."""
    world.save()
    dataset = world.pipeline()
    failure = run_job(dataset, **options)
    assert failure is None, failure
    return dataset


def _has_every_model(world):
    """Intact, and for today's classes, so that a run can go on from them."""
    dataset = world.pipeline()
    with suppress(UserError):
        classes = {dataset.settings.rename_classes.get(name, name) for name in world.present_ids()}
        folders = [dataset.cache.current(f"{name}/model", Facts).folder for name in dataset.settings.networks]
        return all(set(json.loads((folder / "card.json").read_bytes())["classes"]) <= classes for folder in folders)
    return False


def _on_empty_cache(world, keep_models):
    """The same project on a copy of the state alone. A run that trains nothing is also given the networks."""
    used = world.pipeline()
    store = back_up(world.store, world.root / "fresh")
    for name in used.settings.networks if keep_models else ():
        home = used.cache.home(f"{name}/model")
        shutil.copytree(home, store / home.relative_to(world.store))
    return DatasetPipeline.open(world.name, used.project.model_copy(update={"output": store}))


@contextmanager
def _killed_after(renames):
    """Every write ends in a rename. After the chosen one, nothing more happens on disk: not even tidying up."""
    left = [renames]

    def dying(function, counts):
        def call(*arguments, **options):
            left[0] -= counts
            if left[0] < 0:
                raise Killed
            return function(*arguments, **options)

        return call

    with suppress(Killed), ExitStack() as patches:
        for owner, name, counts in [
            (Path, "replace", 1),
            (Path, "rename", 1),
            (Path, "unlink", 0),
            (shutil, "rmtree", 0),
        ]:
            patches.enter_context(mock.patch.object(owner, name, dying(getattr(owner, name), counts)))
        yield


def _run_while_a_file_is_changed(world):
    """It changes or goes just after the listing, and is put back before the next run."""
    dataset = world.pipeline()
    listed = dataset.files().table("files")
    newest = sorted(map(Path, listed.path), key=lambda path: path.stat().st_mtime_ns)[-2:]
    path = world.chance.choice(newest)
    content = path.read_bytes()
    other = world.stray.encoded() if path.parent.name == "images" else content.replace(b"18", b"12")
    path.unlink() if world.chance.random() < 0.5 else write(path, other)
    with suppress(TransientError), mock.patch.object(DatasetPipeline, "files", DatasetPipeline.listed_files):
        run_job(dataset)
    write(path, content)


def answers(dataset, whole=True):
    """All that a user can get from a store, by name. After a failed run, only what it came to."""
    root = dataset.store.root
    found = {}
    with connect(dataset.project) as connection:
        for table in [*_TABLES, "suggestions", "suspects", "source_metrics", "model_masks"] if whole else _TABLES[:3]:
            found[table] = connection.execute(f"FROM {table}").fetchall()
    names = list(_DATASET_ASSETS)
    files = []
    if whole:
        unlabelled = bool(dataset.settings.unlabelled)
        for model in dataset.settings.models:
            names += [
                f"{model}/{asset}" for asset in _MODEL_ASSETS[model not in dataset.settings.networks : 6 + unlabelled]
            ]
            files += [root / "reports" / dataset.name / f"{model}.html"]
            files += root.glob(f"submissions/{dataset.name}/{model}.csv") if unlabelled else []
        names += ["leaderboard", "suspects"]
        names += [f"{model}/latency" for model in dataset.settings.models if dataset.settings.max_latency_ms]
        files += (root / "champions" / dataset.name).resolve().rglob("*")
        files += root.glob(f"history/{dataset.name}/*/*.html")
    found |= {str(path.relative_to(root)): path.read_bytes() for path in files if path.is_file()}
    for name in names:
        home = dataset.cache.home(name)
        folder = home / (home / "CURRENT").read_text()
        for path in folder.rglob("[!.]*"):
            if path.name == "facts.json":
                facts = json.loads(path.read_bytes())
                found[f"{name}/facts"] = {key: facts[key] for key in facts.keys() - _WORK_COUNTS}
            elif path.is_file() and path.name != "manifest.json":
                found[f"{name}/{path.relative_to(folder)}"] = path.read_bytes()
    return found


def _versions(dataset):
    return {ModelPipeline(dataset, name).current_model().version for name in dataset.settings.networks}


def _pictures(world, dataset, hashes):
    """Under `duplicates: identical`, a user has asked for bytes to be compared."""
    return set(hashes) if dataset.settings.duplicates == "identical" else {world.picture_of[each] for each in hashes}


def _check_for_leaks(world, dataset):
    """By the test's own knowledge of the pictures, and the trainer's own record of what it saw."""
    split = dataset.dataset().split
    in_train = _pictures(world, dataset, split("train").images.content_hash)
    assert not in_train & _pictures(world, dataset, split("val", "test").images.content_hash)
    judged = [ModelPipeline(dataset, name).predictions() for name in dataset.settings.models]
    registry = Registry(dataset.state)
    if champion := registry.champion():
        judged.append(ModelPipeline(dataset, "a").predict("a/champion", registry.open(champion).model))
    for predictions in judged:
        seen = [
            each
            for network in predictions.model.networks()
            for each in stand_ins.read_weights(network.folder)["photos"]
        ]
        scored = predictions.artifact.table("images").content_hash
        assert not _pictures(world, dataset, seen) & _pictures(world, dataset, scored)


def _check_the_models(world, dataset, overrides):
    """Each was trained on today's data with today's settings. The state decides that, so an empty cache cannot tell."""
    train = dataset.dataset().split("train")
    val = dataset.dataset().split("val")
    for name, settings in dataset.settings.networks.items():
        model = ModelPipeline(dataset, name).current_model()
        weights = stand_ins.read_weights(model.folder)
        assert weights["train"] == sorted(train.images.content_hash)
        assert weights["val"] == stand_ins.labels_digest(val)
        asked = settings.overridden(overrides)
        asked = asked.overridden({"seed": 7, "search": None}) if asked.search else asked
        ignored = {"tta", "warm_start"} | ({"tile_overlap"} if not asked.tile else set())
        ignored |= set() if asked.predicts_instances else {"masks", "attributes"}
        seen = weights["settings"]
        if asked.kind == "auto":  # it passes on what is given, and records all that it was asked
            given = keyed_fields(asked).keys() - {"plan_for", "augment"}
            seen = model.provenance.asked | {key: seen.get(key) for key in given}
        differences = [
            {key for key, value in stand_ins.settings_seen(asked.sized(gpu=gpu)).items() if seen.get(key) != value}
            for gpu in (False, True)
        ]
        assert min(differences, key=len) <= ignored
        assert bool(model.card.tta) == (model.provenance.choice.tta if settings.tta is None else settings.tta)
        assert settings.warm_start or not model.provenance.parent
        assert settings.tile or weights["objects"] == len(train.instances)


def _check_the_champion(world, dataset):
    link = dataset.store.root / "champions" / dataset.name
    if Registry(dataset.state).champion():
        card = json.loads((link / "card.json").read_bytes())
        assert link.is_symlink()
        today = world.present_ids()
        if world.label_format != "voc" and not (dataset.settings.rename_classes or dataset.settings.sources):
            assert all(today.get(name, key) == key for name, key in card["class_ids"].items())
        assert len(set(card["class_ids"].values())) == len(card["classes"])


def _check_over_time(world, dataset, past):
    if world.went_back:
        past.splits.clear()
        past.history.clear()
        world.went_back = False
    if dataset.settings.splits or any(source.settings.split for source in dataset.sources):
        past.splits.clear()
    elif dataset.settings.duplicates != "identical" and not dataset.settings.group_by:
        earlier = past.splits[repr(dataset.settings.part(SplitSettings))]
        for image in dataset.dataset().split("train", "val", "test").images.itertuples():
            assert earlier.setdefault(world.picture_of[image.content_hash], image.split) == image.split
    home = dataset.store.root / "history" / dataset.name
    history = {path.relative_to(home): path.read_bytes() for path in home.glob("*/[!.]*")}
    assert past.history.items() <= history.items()
    past.history = history
    for path in dataset.store.root.glob(f"releases/{dataset.name}/[!.]*/weights.safetensors"):
        version = json.loads(path.with_name("provenance.json").read_bytes())["version"]
        assert past.weights.setdefault(version, path.read_bytes()) == path.read_bytes()

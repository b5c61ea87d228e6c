"""Play random sequences of user actions for a long time. Then drop each input from its key, and see that they fail.

While the sequences are played, each is watched for the steps at which a key without some input would have met an
earlier one. The sequence is then played again with that input really dropped, and must fail by its own checks.
"""

import argparse
import dataclasses
import itertools
import logging
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

from detection_assets.pipeline.training import Request, Training
from detection_assets.settings.datasets import DecodingSettings
from detection_assets.settings.models import ModelSettings, RunSettings
from detection_assets.stages import training
from detection_assets.stages.ingest import FetchSource
from detection_assets.store import stage
from detection_assets.store.cache import Cache
from detection_assets_tests.sequences.episodes import EDITS, PLANNED, episode, play
from detection_assets_tests.sequences.schema import KINDS

TRIES = 8  # sequences that are played again for one input, at most
SETTINGS = [edit for edit in EDITS if edit.startswith("set ")]


def steps_of(seed):
    """The negative seeds change one setting again and again, so that none is left to chance."""
    return episode(seed) if seed >= 0 else [(SETTINGS[seed], "whole")] * 3


def inputs():
    """Every (record, field) that a key is made of. The sources are left out, since the sequences download nothing."""
    records = [record for record in stage.Stage.__subclasses__() if record is not FetchSource]
    found = [(record, field.name) for record in [*records, Request] for field in dataclasses.fields(record)]
    found += [(DecodingSettings, name) for name in DecodingSettings.model_fields]
    settings = {name for kind in KINDS.values() for name in kind.model_fields}
    return found + [(ModelSettings, name) for name in sorted(settings - {"kind", *RunSettings.model_fields})]


@contextmanager
def dropping(record_type, name):
    keyed_fields = stage.keyed_fields
    recipe_identity = training.Recipe.identity

    def without(record):
        fields = keyed_fields(record)
        return {key: fields[key] for key in fields if not (isinstance(record, record_type) and key == name)}

    def without_files(recipe):
        return recipe_identity(dataclasses.replace(recipe, files={k: v for k, v in recipe.files.items() if k != name}))

    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(stage, "keyed_fields", without))
        patches.enter_context(mock.patch.object(training, "keyed_fields", without))
        if record_type is ModelSettings:
            patches.enter_context(mock.patch.object(training.Recipe, "identity", without_files))
        yield


def watched_episode(seed, chances):
    """Play one, and note in `chances` where each input was all that told two keys apart."""
    seen = {}
    step = [0]
    mutants = inputs()

    def watch(place, record):
        for mutant in mutants:
            holds_settings = mutant[0] in (ModelSettings, DecodingSettings) and (
                isinstance(record, Request) or type(record).__name__ == "DecodeMasks"
            )
            if isinstance(record, mutant[0]) or holds_settings:
                with dropping(*mutant):
                    weaker_key = record.key
                if seen.setdefault((mutant, place, weaker_key), record.key) != record.key:
                    chances[mutant].setdefault(seed, step[0])

    build = Cache.build
    existing = Training._existing

    def watched_build(cache, name, record, *rest, **options):
        if cache.store.root.name == "store":
            watch(name, record)
        return build(cache, name, record, *rest, **options)

    def watched_existing(self, request, record):
        watch(self.name, request)
        return existing(self, request, record)

    with (
        tempfile.TemporaryDirectory() as home,
        mock.patch.object(Cache, "build", watched_build),
        mock.patch.object(Training, "_existing", watched_existing),
    ):
        play(steps_of(seed), seed, Path(home), before_step=lambda number: step.__setitem__(0, number))


def first_failure(mutant, chances):
    """The planned sequences are tried first, and then the shortest."""
    seeds = sorted(chances, key=lambda seed: (seed not in range(len(PLANNED)), chances[seed]))
    for seed in seeds[:TRIES]:
        with tempfile.TemporaryDirectory() as home, dropping(*mutant):
            try:
                play(steps_of(seed), seed, Path(home), check_from=chances[seed])
            except Exception as error:
                return f"fails with seed {seed}: {type(error).__name__} {str(error)[:100]}"
    return None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--first-seed", type=int, default=-len(SETTINGS))
    parser.add_argument("--inputs", nargs="*", help="drop only these, such as Score.val; with none, only play")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    started = time.monotonic()
    chances = defaultdict(dict)
    steps = 0
    failures = 0
    for count, seed in enumerate(itertools.count(options.first_seed), 1):
        try:
            watched_episode(seed, chances)
        except Exception as error:
            failures += 1
            for by_seed in chances.values():
                by_seed.pop(seed, None)  # its failure would say nothing of a dropped input
            logging.critical(f"Seed {seed} failed", exc_info=error)
        steps += len(steps_of(seed))
        if seed >= len(PLANNED) - 1 and time.monotonic() - started > 60 * options.minutes:
            print(f"{count} sequences of {steps} steps in all; {failures} failed", flush=True)
            break
    survivors = 0
    by_name = {f"{record.__name__}.{field}": (record, field) for record, field in inputs()}
    for name in by_name if options.inputs is None else options.inputs:
        mutant = by_name[name]
        outcome = first_failure(mutant, chances[mutant])
        survivors += outcome is None
        outcome = outcome or f"NOT NOTICED, in {len(chances[mutant])} sequences where it mattered"
        print(f"Without {name}: {outcome}", flush=True)
    sys.exit(1 if failures or survivors else 0)

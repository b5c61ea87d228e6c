"""`benchmarks/consistency.py` plays these for longer, and shows that they notice any input that a key loses."""

from unittest import mock

import pytest

from detection_assets.stages.evaluation import Score
from detection_assets.store import stage
from detection_assets_tests.sequences.episodes import PLANNED, covering_episodes, episode, play
from detection_assets_tests.support import thorough

EPISODES = [*map(episode, range(len(PLANNED))), *covering_episodes(seed=0)]
IN_CI = (2, 8)


@pytest.mark.parametrize("number", [number if number in IN_CI else thorough(number) for number in range(len(EPISODES))])
def test_a_used_store_answers_as_an_empty_cache_does(tmp_path, number):
    play(EPISODES[number], number, tmp_path)


def test_it_fails_when_a_key_loses_an_input(tmp_path):
    keyed_fields = stage.keyed_fields

    def forgetful(record):
        fields = keyed_fields(record)
        return {name: fields[name] for name in fields if not (isinstance(record, Score) and name == "test")}

    with mock.patch.object(stage, "keyed_fields", forgetful), pytest.raises(AssertionError, match="metrics"):
        play([("edit_a_test_label", "whole")], 0, tmp_path)

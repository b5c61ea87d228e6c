from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ks_2samp

from detection_assets.datasets.object_sizes import measure_objects, suggested_image_size
from detection_assets.datasets.profile import profile
from detection_assets_tests.support import labelled


def profiled(dataset, splits):
    dataset = replace(dataset, images=dataset.images.assign(split=splits, source="d"))
    return profile(dataset, measure_objects(dataset))


def test_counts_co_occurrence_and_shift():
    dataset = labelled([("a", "cat", 0, 0, 10, 10), ("a", "dog", 0, 0, 10, 10), ("b", "cat", 50, 90, 100, 100)])
    figures = profiled(dataset, ["train", "val"])
    assert figures.classes.to_dict("index") == {"cat": {"train": 1, "val": 1}, "dog": {"train": 1, "val": 0}}
    assert figures.together.to_numpy().tolist() == [[2, 1], [1, 1]]
    assert figures.positions[1, 1] == 2
    assert figures.shift == {"val": {"classes": 0.5, "object size": 1, "box aspect": 1, "objects an image": 1}}


@given(*[st.lists(st.integers(1, 9), min_size=1, max_size=12)] * 2)
def test_shift_is_scipys_kolmogorov_smirnov_distance(train, val):
    rows = [(str(number), "cat", 0, 0, side, side) for number, side in enumerate(train + val)]
    figures = profiled(labelled(rows), ["train"] * len(train) + ["val"] * len(val))
    assert figures.shift["val"]["object size"] == pytest.approx(ks_2samp(train, val).statistic)


def test_smaller_objects_ask_for_a_larger_input():
    datasets = [labelled([("a", "cat", 0, 0, side, side)], size=1000) for side in (500, 50, 5)]
    sizes = [suggested_image_size(measure_objects(dataset), dataset.images) for dataset in datasets]
    assert sizes == [256, 416, 640]

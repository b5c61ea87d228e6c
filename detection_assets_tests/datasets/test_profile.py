from dataclasses import replace

from detection_assets.datasets.profile import profile, suggested_image_size
from detection_assets_tests.support import labelled


def test_counts_co_occurrence_and_shift():
    dataset = labelled([("a", "cat", 0, 0, 10, 10), ("a", "dog", 0, 0, 10, 10), ("b", "cat", 50, 90, 100, 100)])
    figures = profile(replace(dataset, images=dataset.images.assign(split=["train", "val"], source="d")))
    assert figures.classes.to_dict("index") == {"cat": {"train": 1, "val": 1}, "dog": {"train": 1, "val": 0}}
    assert figures.together.to_numpy().tolist() == [[2, 1], [1, 1]]
    assert figures.positions[1, 1] == 2
    assert figures.shift == {"val": {"classes": 0.5, "object size": 1, "box aspect": 1, "objects an image": 1}}


def test_smaller_objects_ask_for_a_larger_input():
    sizes = [suggested_image_size(labelled([("a", "cat", 0, 0, side, side)], size=1000)) for side in (500, 50, 5)]
    assert sizes == [256, 416, 640]

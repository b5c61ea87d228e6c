from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from detection_assets.datasets.changes import Snapshot, changes
from detection_assets.evaluation.diff import DataDiff
from detection_assets_tests.support import labelled


def snapshot(rows, size=100, split="train", **columns):
    dataset = labelled(rows, size=size, **columns)
    images = dataset.images.assign(content_hash=dataset.images.image_id, source="s", split=split)
    return Snapshot.of(replace(dataset, images=images))


def test_each_kind_of_change_is_named():
    old = [("a", "cat", 10 * left, 0, 10 * left + 9, 9) for left in range(4)] + [("gone", "cat", 0, 0, 9, 9)]
    new = [old[0], ("a", "dog", 10, 0, 19, 9), ("a", "cat", 21, 0, 29, 9), ("a", "fox", 0, 50, 9, 59)]
    found = changes(snapshot(old), snapshot([*new, ("new", "cat", 0, 0, 9, 9)], split=["val", "train"]), {})
    assert sorted(found.images[["image_id", "change"]].to_numpy().tolist()) == [
        ["a", "moved"],
        ["a", "relabelled"],
        ["gone", "removed"],
        ["new", "added"],
    ]
    diff = DataDiff.of(found)
    assert diff.summary.endswith("Labels: 2 added, 1 redrawn, 2 removed, 1 renamed.")
    assert [row.classes for row in diff.labels if row.change == "renamed"] == ["cat to dog"]


def test_a_new_mask_in_the_same_box_is_a_change():
    rows = [("a", "cat", 0, 0, 9, 9)]
    assert changes(snapshot(rows, rle="1"), snapshot(rows, rle="2"), {}).labels.change.tolist() == ["redrawn"]


@given(st.lists(st.tuples(st.sampled_from("xy"), st.integers(0, 60), st.integers(8, 30)), min_size=1, unique=True))
def test_renaming_resizing_and_reordering_change_nothing(objects):
    old = [("a", name, left, 0, left + side, side) for name, left, side in objects]
    new = [("b", name, *(3 * value + 0.2 for value in box)) for _, name, *box in reversed(old)]
    found = changes(snapshot(old), snapshot(new, size=300), {"b": "a"})
    assert DataDiff.of(found).summary == "The images and labels are the same."

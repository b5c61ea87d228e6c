import pytest

from detection_assets.errors import UserError
from detection_assets.pipeline.model import ModelPipeline
from detection_assets.pipeline.pruning import prune
from detection_assets_tests.support import picture, run_data, voc_image, voc_object, write, write_project


@pytest.fixture
def data(tmp_path):
    for number in range(40):
        voc_image(tmp_path / "data", f"i{number:02}", voc_object("cat" if number < 37 else "dog"))
    return write_project(tmp_path, path="data")


def failures(data, *, blocking=True):
    findings = run_data(data)["audit"].facts.findings
    return {finding.name: finding for finding in findings if not finding.passed and finding.blocks == blocking}


def remove(data, numbers):
    for number in numbers:
        for file in data.settings.path.glob(f"*/i{number:02}.*"):
            file.unlink()


def test_dropped_labels_block_past_the_set_share(data):
    for number in range(2):
        write(data.settings.path / f"Annotations/i{number:02}.xml", "<annotation>")
    assert not failures(data)
    write(data.settings.path / "Annotations/i02.xml", "<annotation>")
    finding = failures(data)["labels_dropped"]
    assert "3 of 40 images" in finding.summary
    assert "i00.xml: it is not valid XML" in finding.summary
    assert len(finding.offenders) == 3


@pytest.mark.parametrize(
    ("gone", "message"), [(range(5), "images fell from 40 to 35"), (range(37, 40), "class dog fell")]
)
def test_shrunk_data_blocks_training_and_pruning_until_accepted(data, gone, message):
    assert not failures(data)
    remove(data, gone)
    for _ in range(2):
        assert message in failures(data)["not_shrunk"].summary
    for blocked in (ModelPipeline(data, "grid").targets, lambda: prune(data)):
        with pytest.raises(UserError, match="failed its audit"):
            blocked()
    data.audit(accept_shrink=True)
    assert not failures(data)


def test_renaming_a_class_away_is_not_shrinkage(data, tmp_path):
    run_data(data)
    assert not failures(write_project(tmp_path, path="data", rename_classes={"dog": "cat"}))


def test_training_audits_data_that_changed_since_its_audit(data):
    run_data(data)
    remove(data, range(5))
    data.files()
    with pytest.raises(UserError, match="failed its audit: images fell from 40 to 35"):
        ModelPipeline(data, "grid").targets()


@pytest.mark.parametrize("xml", ["<annotation>", "<annotation/>"])
def test_a_dataset_without_objects_fails_and_still_gets_a_profile(tmp_path, xml):
    write(voc_image(tmp_path / "data", "a"), xml)
    data = write_project(tmp_path, path="data")
    assert {"usable_data", "splits_filled"} <= set(failures(data))
    assert "dataset profile" in data.profile()[1].read_text()


def test_warnings(data, tmp_path):
    for number in range(10):
        voc_image(data.settings.path, f"far{number}", size=(2000, 1000))
    voc_image(data.settings.path, "typo", voc_object("catt"))
    voc_image(data.settings.path, "twin1", seed=1)
    voc_image(data.settings.path, "twin2", seed=1)
    found = failures(write_project(tmp_path, path="data", models={"m": {"image_size": 320}}), blocking=False)
    assert set(found) == {"no_duplicates", "class_names", "classes_in_splits", "object_sizes"}
    assert found["object_sizes"].offenders == [
        {"model": "m", "image_size": 320, "too_small": "19%", "advice": "raise `image_size`"}
    ]


def test_tiles_are_suggested_for_small_objects_in_large_photos(tmp_path):
    for number in range(12):
        voc_image(tmp_path / "data", f"{number}", voc_object(box=(1, 1, 9, 9)), size=(1000, 100))
    whole, tiled = (write_project(tmp_path, path="data", models={"m": {key: 320}}) for key in ("image_size", "tile"))
    assert failures(whole, blocking=False)["object_sizes"].summary.endswith("set `tile: 320`")
    assert "object_sizes" not in failures(tiled, blocking=False)


def test_a_split_list_that_is_cut_short_is_shrinkage(data):
    names = [f"i{number:02}" for number in range(40)]
    write(data.settings.path / "ImageSets/Main/test.txt", "\n".join(names[30:]))
    listed = write(data.settings.path / "ImageSets/Main/train.txt", "\n".join(names[:30]))
    assert not failures(data)
    write(listed, "\n".join(names[:10]))
    assert "images fell from 40 to 20" in failures(data)["not_shrunk"].summary


def test_photos_without_labels_are_counted_and_warned_of(data):
    for number in range(130):
        picture(data.settings.path / f"JPEGImages/new{number}.png")
    finding = failures(data, blocking=False)["all_labelled"]
    assert (finding.summary, len(finding.offenders), finding.unlisted) == (
        "no labels were found for 130 photos",
        100,
        30,
    )
    assert "missing_labels" in finding.next_step
    assert data.splits().splits.facts.set_aside == 130

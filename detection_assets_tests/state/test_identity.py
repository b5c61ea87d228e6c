"""Pictures, classes and datasets keep their identity, whatever they are called."""

import copy
import json
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from detection_assets.datasets.duplicates import closest_matches, same_in_detail, signature, similar_pairs
from detection_assets.errors import UserError
from detection_assets.pipeline import labelling
from detection_assets.pipeline.dataset import DatasetPipeline
from detection_assets.pipeline.model import ModelPipeline
from detection_assets.pipeline.serving import served
from detection_assets.project import load_project
from detection_assets.release.judge import Judgement
from detection_assets.state.class_ids import ClassIds
from detection_assets.state.folder import State
from detection_assets.state.registry import Registry
from detection_assets.store.root import Store
from detection_assets_tests.sequences import actions
from detection_assets_tests.sequences.episodes import answers, run
from detection_assets_tests.support import picture, run_data, voc_image, voc_object, write, write_project


def splits_by_picture(world, dataset=None):
    images = (dataset or world.pipeline()).dataset().images
    return dict(zip(images.content_hash.map(world.picture_of), images.split, strict=True))


def disguise_every_photo(world, quality=80):
    for number, photo in enumerate(world.photos):
        photo.name = f"export{quality}_{number}"
        photo.suffix = "jpg"
        photo.quality = quality
        photo.scale = 1.5
        photo.flipped = not photo.flipped
    world.photos.reverse()  # which renumbers their ids


def test_renamed_re_encoded_resized_and_flipped_photos_keep_their_splits(world):
    before = splits_by_picture(world)
    for quality in (90, 80):
        disguise_every_photo(world, quality)
        assert splits_by_picture(world, run(world)) == before


def test_a_model_is_not_judged_on_its_own_pictures_in_disguise(world):
    champion = served(world.pipeline()).folder
    in_train = {picture for picture, split in splits_by_picture(world).items() if split == "train"}
    disguise_every_photo(world)
    world.entry["split_seed"] = 1
    dataset = run(world)
    judged = {picture for picture, split in splits_by_picture(world).items() if split != "train"}
    first = next(release for release in Registry(dataset.state).releases() if release.bundle == champion.name)
    predictions = ModelPipeline(dataset, "a").predict(
        "a/old", Registry(dataset.state).open(first).model, ("val", "test")
    )
    assert judged & in_train
    assert set(predictions.artifact.table("images").content_hash.map(world.picture_of)) == judged - in_train
    assert world.machine.trainings[-1].parent is None


@pytest.mark.parametrize("folder", ["bccd/JPEGImages", "aquarium/valid/images", "nuclei/images"])
def test_real_photos_are_known_again_at_half_size_and_turned(real_data, tmp_path, folder):
    paths = sorted((real_data / folder).iterdir())[:100]
    copies = [tmp_path / f"{number}.jpg" for number in range(100)]
    for number, (path, target) in enumerate(zip(paths, copies, strict=True)):
        image = Image.open(path).convert("RGB").transpose(Image.Transpose(number % 7))
        image.resize((image.width // 2, image.height // 2), Image.Resampling.LANCZOS).save(target, quality=85)
    originals, disguised = (list(map(signature, files)) for files in (paths, copies))
    assert [match[:2] for match in closest_matches(disguised, originals)] == [(number, number) for number in range(100)]
    assert closest_matches(disguised[:50], originals[50:]) == []
    same, _ = similar_pairs(originals + disguised)
    assert [match[:2] for match in same] == [(number, number + 100) for number in range(100)]
    assert all(same_in_detail(paths + copies, same))


def test_a_fixed_cameras_frames_are_each_known_again(tmp_path):
    def frames(suffix):
        for number in range(12):
            frame = Image.open(tmp_path / "JPEGImages/ground.png")
            frame.paste(0, (100 * number, 300, 100 * number + 10, 310))
            frame.save(tmp_path / f"frame.{suffix}")
            yield signature(tmp_path / f"frame.{suffix}")

    voc_image(tmp_path, "ground", size=(1280, 720), seed=0)
    assert closest_matches(list(frames("jpg")), list(frames("bmp"))) == [(number, number, 0) for number in range(12)]


def test_nearly_blank_pictures_are_each_known_again(tmp_path):
    random = np.random.default_rng(0)
    originals = []
    disguised = []
    for _ in range(100):
        sea = np.array([20, 45, 65]) + random.integers(0, 12, 3) + random.normal(0, 4, (256, 256, 1))
        x, y = random.integers(10, 240, 2)
        sea[y : y + 2, x : x + 5] = 170
        image = Image.fromarray(sea.clip(0, 255).astype(np.uint8))
        image.save(tmp_path / "original.bmp")
        image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "disguised.jpg", quality=85)
        originals.append(signature(tmp_path / "original.bmp"))
        disguised.append(signature(tmp_path / "disguised.jpg"))
    assert [match[:2] for match in closest_matches(disguised, originals)] == [(number, number) for number in range(100)]


def test_a_flipped_copy_in_train_is_set_aside(tmp_path):
    for name in "abcd":
        voc_image(tmp_path / "data", name, size=(64, 48))
    photos = tmp_path / "data/JPEGImages"
    Image.open(photos / "c.png").transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(photos / "d.png")
    for split, names in {"train": "a\nd", "val": "b", "test": "c"}.items():
        write(tmp_path / f"data/ImageSets/Main/{split}.txt", names)
    images = run_data(write_project(tmp_path, path="data"))["splits"].table("images")
    assert images.split.fillna("set aside").tolist() == ["train", "val", "test", "set aside"]


@pytest.mark.parametrize(("trained_meanwhile", "afterwards"), [(False, "test"), (True, "train")])
def test_removing_a_pin_undoes_it_unless_a_model_has_trained_on_the_image(world, trained_meanwhile, afterwards):
    def split_now():
        world.save()
        world.pipeline().files()
        return splits_by_picture(world)[photo.picture]

    photo = world.photo_in("test")
    write(world.root / "splits.csv", f"image_id,split\n{world.photos.index(photo) + 1},train\n")
    world.entry["splits"] = "splits.csv"
    assert split_now() == "train"
    if trained_meanwhile:
        run(world)
    del world.entry["splits"]
    assert split_now() == afterwards
    actions.add_photos(world)
    assert split_now() == afterwards


def test_new_classes_are_appended(tmp_path):
    ids = []
    for name in ("raccoon", "kangaroo", "fox"):
        voc_image(tmp_path / "data", name, voc_object(name))
        run_data(data := write_project(tmp_path, path="data"))
        ids.append(list(data.class_ids(data.dataset().classes, []).classes.items()))
    assert ids[-1] == [("raccoon", 1), ("kangaroo", 2), ("fox", 3)]
    assert ids == [ids[-1][:count] for count in (1, 2, 3)]


def test_a_new_class_comes_last_in_the_model_and_its_card(world):
    world.label_format = "voc"
    actions.add_a_class(world)
    export = ModelPipeline(run(world), "a").export()
    card = json.loads((export.folder / "card.json").read_text())
    assert (card["classes"], card["class_ids"]) == (["red", "green", "blue"], {"red": 1, "green": 2, "blue": 3})


@given(st.lists(st.dictionaries(st.sampled_from("abcde"), st.none() | st.integers(0, 5)), max_size=6))
def test_class_ids_stay_distinct_and_in_order(tmp_path_factory, versions):
    state = State(Store(tmp_path_factory.mktemp("store")), "d")
    earlier = {}
    for written in versions:
        ids = ClassIds.updated(state, written, {}).classes
        assert len({ids[name] for name in written}) == len(written)
        assert list(ids)[: len(earlier)] == list(earlier)
        if None in written.values() or len(set(written.values())) < len(written):
            shared = len(set(earlier.values())) < len(earlier)  # by a class and its new name
            assert shared or earlier.items() <= ids.items()
        else:
            assert written.items() <= ids.items()
        earlier = ids


@pytest.mark.parametrize("in_disguise", [False, True])
def test_a_renamed_dataset_keeps_its_splits_history_and_champion(world, in_disguise):
    actions.add_photos(world)  # so that its splits are not the ones that would be dealt afresh
    before = run(world)
    splits = splits_by_picture(world)
    releases = Registry(before.state).releases()
    history = {path.name for path in world.store.glob("history/d/a/*")}
    world.name = "parts"
    if in_disguise:
        disguise_every_photo(world)
    after = run(world)
    assert splits_by_picture(world) == splits
    assert Registry(after.state).releases()[: len(releases)] == releases
    assert history <= {path.name for path in world.store.glob("history/parts/a/*")}
    assert (world.store / "champions/parts").resolve() == served(after).folder
    assert len(world.machine.trainings) == (3 if in_disguise else 2)


def test_a_renamed_dataset_serves_before_its_first_run(world):
    release = served(world.pipeline()).folder.name
    world.name = "parts"
    world.save()
    assert served(world.pipeline()).folder == world.store / "releases/parts" / release


def test_a_dataset_that_was_only_commented_out_loses_nothing(world):
    before = answers(world.pipeline())
    entry = copy.deepcopy(world.entry)
    world.name = "experiment"
    world.entry["models"]["a"]["seed"] = 1
    with mock.patch("detection_assets.pipeline.champion.judge", return_value=Judgement(True, 1, "better")):
        assert len(Registry(run(world).state).lineage()) == 2
    world.name = "d"
    world.entry = entry
    after = answers(run(world))
    assert [name for name in before if before[name] != after[name]] == ["metric_history"]  # which has both datasets'


@pytest.mark.parametrize("renamed_from", [None, "d"])
def test_a_second_dataset_of_the_same_photos_takes_over_only_when_told_to(world, renamed_from):
    datasets = {"d": world.entry, "second": world.entry | {"renamed_from": renamed_from}}
    project = load_project(write(world.root / "detection.yaml", json.dumps({"output": "store", "datasets": datasets})))
    run_data(second := DatasetPipeline.open("second", project))
    champion = Registry(DatasetPipeline.open("d", project).state).champion()
    assert Registry(second.state).champion() == (champion if renamed_from else None)


@pytest.mark.parametrize("renamed_from", ["d", "mistyped"])
def test_an_outdated_or_mistyped_former_name_loses_no_split(world, renamed_from):
    world.name = "second"
    actions.add_photos(world)
    before = splits_by_picture(world, run(world))
    releases = Registry(world.pipeline().state).releases()
    world.name = "third"
    world.entry["renamed_from"] = renamed_from
    assert splits_by_picture(world, run(world)) == before
    assert Registry(world.pipeline().state).releases() == releases


def test_a_mistyped_former_name_is_refused_where_nothing_is_recognised(world):
    world.name = "second"
    world.entry |= {"renamed_from": "mistyped", "rename_classes": {"red": "crimson"}}
    world.save()
    with pytest.raises(UserError, match=r"is 'mistyped', which the store does not have.* are d"):
        run_data(world.pipeline())


def test_a_groups_later_images_get_its_split_and_count_as_seen(world):
    world.entry["group_by"] = r"(clip\d+)_"

    def splits_by_clip():
        images = run(world).dataset().images
        return dict(zip(images.path.str.extract(r"(clip\d+)_")[0], images.split, strict=True))

    before = splits_by_clip()
    trained_on = ModelPipeline(world.pipeline(), "a").current_model().trained_on()
    world.photos = [
        replace(world.new_photo(["red", "green"]), name=f"{photo.name}_next") for photo in world.photos[::-1]
    ]
    world.misdeclared = world.photos[-1]
    assert splits_by_clip() == before
    assert world.pipeline().dataset().unseen(trained_on).split("train").images.empty


def test_one_deleted_frame_does_not_become_every_later_one(tmp_path):
    def splits_after(numbers):
        for number in numbers:
            voc_image(tmp_path / "data", f"f{number}", size=(320, 240), seed=0)
            frame = Image.open(path := tmp_path / f"data/JPEGImages/f{number}.png")
            x, y = 20 + 28 * (number % 10), 10 + 22 * (number // 10)
            frame.paste(255 if frame.convert("L").getpixel((x, y)) < 128 else 0, (x, y, x + 7, y + 7))
            frame.save(path, compress_level=1)
        return run_data(write_project(tmp_path, path="data"))["splits"]

    splits_after(range(21))
    for path in tmp_path.glob("data/*/f20.*"):
        path.unlink()
    splits = splits_after(range(21, 101))
    assert (splits.facts.train, splits.facts.val, splits.facts.test) == (70, 15, 15)
    assert splits.table("aliases").empty


def test_frames_that_differ_only_in_colour_are_not_one_picture(tmp_path):
    for name, colour in {"grey": (76, 76, 76), "red": (255, 0, 0)}.items():  # equally bright
        frame = Image.open(picture(tmp_path / "ground.png", (640, 480)))
        frame.paste(colour, (100, 100, 116, 116))
        frame.save(tmp_path / f"{name}.png")
    files = [tmp_path / "grey.png", tmp_path / "red.png"]
    same, _ = similar_pairs(list(map(signature, files)))
    assert same_in_detail(files, same) == [False]


def test_a_labelled_picture_is_not_suggested_for_labelling(world):
    actions.offer_a_labelled_picture_as_unlabelled(world)
    suggested = labelling.suggestions(run(world))
    assert suggested.table("predictions").image_id.nunique() == 2
    assert suggested.table("suggestions").image_id.tolist() == [world.unlabelled[0].name]


@pytest.mark.parametrize(
    ("written", "renames", "expected"),
    [
        ({"crimson": 1, "green": 2}, {}, {"red": 1, "green": 2, "crimson": 1}),
        ({"green": 1}, {}, {"red": 3, "green": 1}),
        ({"Red": None, "green": None}, {}, {"red": 1, "green": 2, "Red": 1}),
        ({"crimson": None, "green": None}, {"red": "crimson"}, {"red": 1, "green": 2, "crimson": 1}),
        ({"blue": None, "green": None}, {}, {"red": 1, "green": 2, "blue": 3}),
    ],
)
def test_a_renamed_class_keeps_its_id_and_no_other_class_gets_it(tmp_path, written, renames, expected):
    state = State(Store(tmp_path / "store"), "d")
    ClassIds.updated(state, {"red": 1, "green": 2}, {})
    assert [ClassIds.updated(state, written, {}, renames).classes for _ in range(2)] == [expected] * 2


@pytest.mark.parametrize("what_differs", ["pictures", "classes"])
def test_another_dataset_takes_nothing(world, what_differs):
    world.name = "other"
    if what_differs == "pictures":
        world.photos = [world.new_photo(["red", "green"]) for _ in range(20)]
    else:
        world.entry["rename_classes"] = {"red": "green"}
    world.save()
    run_data(dataset := world.pipeline())
    assert Registry(dataset.state).champion() is None
    assert (world.store / "champions/d/card.json").exists()

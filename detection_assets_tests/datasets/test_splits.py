import json
import shutil

import pytest
from PIL import Image

from detection_assets.datasets.duplicates import same_in_detail, signature, similar_pairs
from detection_assets.errors import UserError
from detection_assets_tests.support import command, picture, run_data, voc_image, voc_object, write, write_project


def grow(folder, numbers, name="i{:03}", objects=None):
    for number in numbers:
        voc_image(folder / "data", name.format(number), objects, size=(64, 48))


def give(folder, **lists):
    for split, names in lists.items():
        write(folder / f"data/ImageSets/Main/{split}.txt", "\n".join(names))


def splits_of(folder, **settings):
    images = run_data(write_project(folder, path="data", **settings))["splits"].table("images")
    return images.set_index("image_id").split.fillna("set aside")


def test_new_images_move_no_earlier_one(tmp_path):
    grow(tmp_path, range(100))
    before = splits_of(tmp_path)
    assert before.value_counts().to_dict() == {"train": 70, "val": 15, "test": 15}
    grow(tmp_path, range(100, 200))
    after = splits_of(tmp_path)
    assert after[before.index].equals(before)
    assert after.value_counts().to_dict() == {"train": 140, "val": 30, "test": 30}


def test_a_rare_class_reaches_every_split(tmp_path):
    grow(tmp_path, range(90))
    grow(tmp_path, range(7), "rare{}", voc_object() + voc_object("lynx"))
    assert splits_of(tmp_path).filter(like="rare").value_counts().to_dict() == {"train": 5, "val": 1, "test": 1}


def test_three_images_fill_three_splits(tmp_path):
    grow(tmp_path, range(3))
    assert sorted(splits_of(tmp_path)) == ["test", "train", "val"]


def test_val_is_cut_from_train_and_never_from_test(tmp_path):
    grow(tmp_path, range(31))
    give(tmp_path, trainval=[f"i{n:03}" for n in range(20)], test=[f"i{n:03}.png" for n in range(20, 30)])
    splits = splits_of(tmp_path)
    assert splits[:20].value_counts().to_dict() == {"train": 17, "val": 3}
    assert splits[20:].tolist() == ["test"] * 10 + ["set aside"]


@pytest.mark.parametrize("re_encoded", [False, True])
@pytest.mark.parametrize(("home", "other"), [("test", "train"), ("test", "val"), ("val", "train")])
def test_a_picture_in_two_splits_stays_in_the_later(tmp_path, re_encoded, home, other):
    grow(tmp_path, range(5))
    original, copy = tmp_path / "data/JPEGImages/i003.png", tmp_path / "data/JPEGImages/i004.png"
    if re_encoded:
        copy.unlink()
        Image.open(original).save(copy.with_suffix(".jpg"), quality=70)
    else:
        shutil.copy(original, copy)
    lists = {"train": ["i000"], "val": ["i001"], "test": ["i002"]}
    give(tmp_path, **lists | {home: [*lists[home], "i004"], other: [*lists[other], "i003"]})
    assert splits_of(tmp_path).tolist() == ["train", "val", "test", "set aside", home]


def test_a_clip_never_spans_splits(tmp_path):
    for clip in "ABCDEFG":
        grow(tmp_path, range(10), f"clip{clip}_{{:03}}")
    splits_of(tmp_path)  # users find out that they need groups after a first run
    splits = splits_of(tmp_path, group_by=r"(clip\w)_")
    assert splits.groupby(splits.index.str[:5]).nunique().max() == 1
    assert splits.value_counts().to_dict() == {"train": 50, "val": 10, "test": 10}
    with pytest.raises(UserError, match="matches no image"):
        splits_of(tmp_path, group_by="video")


def test_an_image_that_joins_train_to_test_sets_the_train_side_aside(tmp_path):
    for clip in "ABCDEFG":
        grow(tmp_path, range(2), f"{clip}_{{}}")
    before = splits_of(tmp_path, group_by="^.")
    train, test = (before.index[before == split][0] for split in ("train", "test"))
    voc_image(tmp_path / "data", f"{train[0]}_9", size=(64, 48))
    shutil.copy(tmp_path / f"data/JPEGImages/{test}.png", tmp_path / f"data/JPEGImages/{train[0]}_9.png")
    after = splits_of(tmp_path, group_by="^.")
    assert after[[f"{train[0]}_0", f"{train[0]}_1"]].tolist() == ["set aside"] * 2
    assert after[test] == "test"


def test_an_exported_file_gives_an_empty_store_the_same_splits(tmp_path):
    grow(tmp_path, range(20))
    splits_of(tmp_path)
    grow(tmp_path, range(20), "=new{}")
    grown = splits_of(tmp_path)
    assert command("splits", "d", "splits.csv").returncode == 0
    assert "\n=" not in (tmp_path / "splits.csv").read_text()
    shutil.rmtree(tmp_path / "store")
    assert not splits_of(tmp_path).equals(grown)
    shutil.rmtree(tmp_path / "store")
    assert splits_of(tmp_path, splits="splits.csv").equals(grown)


@pytest.mark.parametrize("folder", ["bccd/JPEGImages", "aquarium/valid/images", "nuclei/images"])
def test_real_photos_match_their_re_encodings_and_nothing_else(real_data, tmp_path, folder):
    paths = sorted((real_data / folder).iterdir())[:100]
    for number, path in enumerate(paths):
        Image.open(path).convert("RGB").save(tmp_path / f"{number}.jpg", quality=75)
    both = list(map(str, [*paths, *(tmp_path / f"{number}.jpg" for number in range(100))]))
    same, _ = similar_pairs(list(map(signature, both)))
    assert all(same_in_detail(both, same))
    assert sorted(same) == [(number, number + 100, 0) for number in range(100)]


def test_a_lone_test_list_is_held_out(tmp_path):
    grow(tmp_path, range(10))
    give(tmp_path, test=["i000", "i001"])
    splits = splits_of(tmp_path)
    assert splits[splits == "test"].index.tolist() == ["i000", "i001"]
    assert set(splits[2:]) == {"train", "val"}


def test_one_file_named_by_two_splits_stays_in_the_later(tmp_path):
    for name in "abc":
        picture(tmp_path / f"data/{name}.jpg")
    write(tmp_path / "data/train.csv", "id,rle_mask\na,1 1\nb,1 1")
    write(tmp_path / "data/val.csv", "id,rle_mask\nb,1 1\nc,1 1")
    assert splits_of(tmp_path).to_dict() == {"a": "train", "b": "set aside", "val/b": "val", "c": "val"}


def test_a_fixed_cameras_frames_are_not_one_picture(tmp_path):
    for number in range(7):
        voc_image(tmp_path / "data", f"f{number}", size=(1280, 720), seed=0)
        frame = Image.open(path := tmp_path / f"data/JPEGImages/f{number}.png")
        frame.paste(0, (100 * number, 300, 100 * number + 10, 310))
        frame.save(path, compress_level=1)
    assert splits_of(tmp_path).value_counts().to_dict() == {"train": 5, "val": 1, "test": 1}


def test_a_split_file_follows_content_when_ids_are_renumbered(tmp_path):
    def by_photo(first_id):
        rows = [
            {"id": first_id + number, "file_name": picture(tmp_path / f"data/{number}.jpg").name}
            for number in range(10)
        ]
        objects = [{"image_id": row["id"], "category_id": 1, "bbox": [1, 1, 5, 5]} for row in rows]
        write(tmp_path / "data/l.json", json.dumps({"images": rows, "annotations": objects, "categories": [{"id": 1}]}))
        return splits_of(tmp_path, **{"splits": "s.csv"} if first_id else {}).tolist()

    before = by_photo(0)
    command("splits", "d", "s.csv")
    assert by_photo(1) == before


def test_a_copy_of_a_trained_picture_counts_as_seen(tmp_path):
    grow(tmp_path, range(4))
    Image.open(tmp_path / "data/JPEGImages/i000.png").save(tmp_path / "data/JPEGImages/i003.png", compress_level=0)
    give(tmp_path, train=["i000"], val=["i001"], test=["i002", "i003"])
    run_data(data := write_project(tmp_path, path="data"))
    dataset = data.dataset()
    assert dataset.unseen(dataset.images.content_hash[:1]).images.image_id.tolist() == ["i001", "i002"]


def test_roboflows_copies_of_one_source_never_span_splits(tmp_path):
    for copy in range(3):  # they are cropped or recoloured, so only their names tell
        grow(tmp_path, range(20), "p{}_jpg.rf." + str(copy) * 32)
    splits = splits_of(tmp_path)
    assert splits.groupby(splits.index.str.partition(".rf.").get_level_values(0)).nunique().tolist() == [1] * 20
    assert splits.value_counts().to_dict() == {"train": 42, "val": 9, "test": 9}


def test_a_copy_in_train_of_a_source_in_test_is_set_aside(tmp_path):
    names = [f"{source}_jpg.rf.{str(copy) * 32}" for source, copy in (("a", 0), ("a", 1), ("b", 0), ("c", 0))]
    for name in names:
        voc_image(tmp_path / "data", name)
    give(tmp_path, test=names[:1], train=names[1:3], val=names[3:])
    assert splits_of(tmp_path).tolist() == ["test", "set aside", "train", "val"]


def test_one_setting_deals_afresh_the_photos_that_train_and_val_share(tmp_path):
    for split in ("train", "val"):
        for number in range(20):
            voc_image(tmp_path / "data" / split, f"i{number}", size=(64, 48))
    [finding] = run_data(write_project(tmp_path, path="data"))["audit"].facts.blocking
    assert "20 photos in two splits; `resplit: true`" in finding.summary
    counts = splits_of(tmp_path, resplit=True).value_counts().to_dict()
    assert counts == {"train": 14, "val": 3, "test": 3, "set aside": 20}


@pytest.mark.parametrize(
    "text",
    [
        "image_id,split\ni000.png,test\nJPEGImages\\i001.PNG,Validation\n",
        "sep=;\r\nFile name;Split\r\ni000.png;test\r\ni001.png;val\r\n",
        "\ufeffOur splits,\n,\nimage_id,split\ni000,test\ni001,val\n",
    ],
)
def test_a_split_file_as_people_write_it(tmp_path, text):
    grow(tmp_path, range(4))
    give(tmp_path, train=["i000", "i001", "i002"], val=["i003"])
    write(tmp_path / "splits.csv", text)
    assert splits_of(tmp_path, splits="splits.csv").tolist() == ["test", "val", "train", "val"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image_id,split\ni000,test\ni0001,val\n", "line 3: 'i0001' is neither the id nor the file name of an image"),
        ("image_id,split,content_hash\nother,test,abc\n", "No row of the `splits:` file matches an image"),
    ],
)
def test_a_split_file_row_that_matches_nothing_is_an_error(tmp_path, text, message):
    grow(tmp_path, range(4))
    write(tmp_path / "splits.csv", text)
    with pytest.raises(UserError, match=message):
        splits_of(tmp_path, splits="splits.csv")

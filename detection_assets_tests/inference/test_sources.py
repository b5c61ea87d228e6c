"""The same pixels give the same detections, however they arrive."""

import io
import itertools
import subprocess
import sys

import av
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import detection_assets as da
from detection_assets.errors import UserError
from detection_assets.inference import video
from detection_assets.inference.predictor import Predictor
from detection_assets.inference.sources import sources
from detection_assets_tests.support import picture, write, write_video

FOUND = ["class_name", "score", "x1", "y1", "x2", "y2", "rle"]


@pytest.fixture(scope="module")
def model(trained):
    return da.load(trained.store.root / "champions/d")


@pytest.fixture(scope="module")
def photos(shapes):
    return [np.array(Image.open(shapes / f"train/synthetic_000{number}.jpg").resize((320, 240))) for number in range(6)]


@pytest.mark.parametrize("size", [(320, 240), (1601, 1203)])
def test_files_arrays_images_bytes_and_frames_agree(model, photos, tmp_path, size):
    Image.fromarray(photos[3]).resize(size).save(tmp_path / "a.jpg")
    pixels = np.array(Image.open("a.jpg"))
    Image.fromarray(pixels).save(tmp_path / "a.png")
    write_video(tmp_path / "a.mkv", [pixels])
    content = (tmp_path / "a.jpg").read_bytes()
    expected = model.predict("a.jpg", min_score=0.02)[FOUND]
    assert len(expected)
    with_alpha = np.dstack([pixels, pixels[..., 0]])
    for form in ("a.png", "a.mkv", pixels, pixels[None], with_alpha, Image.open("a.jpg"), content, io.BytesIO(content)):
        pd.testing.assert_frame_equal(model.predict(form, min_score=0.02)[FOUND], expected, check_exact=True)


def test_an_open_image_is_turned_upright_and_left_as_it_was(model, photos):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(photos[3])).save("turned.png", exif=exif)
    opened = Image.open("turned.png")
    assert model.predict(opened, min_score=0.02)[FOUND].equals(model.predict(photos[3], min_score=0.02)[FOUND])
    assert opened.size == (240, 320)


def test_a_folder_on_several_lanes_equals_its_images_alone(model, shapes, monkeypatch):
    monkeypatch.setattr(model, "lanes", 3)
    alone = pd.concat(model.stream(shapes / "train", min_score=0.1), ignore_index=True)
    assert alone.image_id.nunique() > 24
    pd.testing.assert_frame_equal(model.predict(shapes / "train", min_score=0.1), alone, atol=1e-3)


@pytest.mark.parametrize("engine", ["onnx", "torch"])
def test_thresholds_come_before_masks_and_change_nothing(model, photos, engine):
    predictor = Predictor(model.folder, engine=engine)
    everything = predictor.predict(photos[3], min_score=0)
    cut = everything.score.iloc[2:4].mean()
    assert predictor.predict(photos[3], min_score=cut)[FOUND[:-1]].equals(everything[FOUND[:-1]][:3])
    [(_, run)] = predictor._networks
    batch = np.array(Image.fromarray(photos[3]).resize((128, 96)))[None]
    scores = np.sort(run(batch).score)
    floors = np.full(len(predictor.card.classes), scores[-3:-1].mean(), np.float32)
    assert len(run(batch, floors).mask) == 2 < len(scores)


def test_an_unreadable_image_loses_no_other(model, photos, tmp_path, caplog):
    broken = write(tmp_path / "broken.jpg", b"\xff\xd8\xff")
    found = model.predict([photos[3], broken, photos[3].astype(float), photos[3].T, b"", photos[3]], min_score=0.02)
    assert found.image_id.unique().tolist() == ["0", "5"]
    causes = found.attrs["not_processed"]
    assert list(causes) == ["broken", "2", "3", "4"]
    assert "float64" in causes["2"]
    assert "(3, 320, 240)" in causes["3"]
    assert "broken.jpg cannot be read" in caplog.text
    with pytest.raises(UserError, match=r"broken\.jpg cannot be read"):
        model.predict(broken)
    assert "No such file" in model.predict([photos[3], "gone.jpg"]).attrs["not_processed"]["gone"]
    with pytest.raises(UserError, match="from 0 to 1"):
        model.predict(photos[3], min_score=50)
    with pytest.raises(UserError, match="Image 0 is a int"):
        model.predict(3)
    assert list(model.predict([]).columns) == list(found.columns)


def test_a_stream_reads_a_frame_only_when_it_is_asked_for(model, photos):
    read = []
    stream = model.stream((read.append(number) or photo for number, photo in enumerate(photos)), every=2, min_score=1)
    assert read == []
    assert [next(stream).attrs["image_id"], next(stream).attrs["image_id"]] == ["0", "2"]
    assert read == [0, 1, 2]


def test_a_stream_of_paths_gives_a_table_for_each_as_it_comes(model, shapes):
    stream = model.stream(itertools.repeat(shapes / "train/synthetic_0003.jpg"))
    assert [next(stream).attrs["image_id"] for _ in range(3)] == ["synthetic_0003"] * 3


@pytest.mark.parametrize("suffix", ["mkv", "avi"])
def test_a_video_that_is_cut_short_gives_its_frames_and_says_so(tmp_path, photos, suffix):
    path = tmp_path / f"clip.{suffix}"
    write_video(path, photos * 3)
    assert [source.frame for source in sources(path)] == list(range(18))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    *frames, last = sources(path)
    assert 5 < len(frames) < 12
    assert "cannot be read" in str(last.content)


def test_a_videos_frames_carry_their_numbers_and_times(model, photos, tmp_path):
    write_video(tmp_path / "clip.mkv", photos)
    tables = list(model.stream("clip.mkv", every=5, min_score=0.02))
    assert [(table.attrs["frame"], table.attrs["seconds"]) for table in tables] == [(0, 0), (5, 0.5)]
    assert tables[1][["image_id", "frame", "seconds"]].iloc[0].tolist() == ["clip@5", 5, 0.5]


def test_a_video_from_an_upright_phone_is_turned(tmp_path):
    pixels = np.zeros((32, 64, 3), np.uint8)
    pixels[:8, :8] = 255
    write_video(tmp_path / "clip.mov", [pixels], codec="png", pixel_format="rgb24", rotation=-90)  # clockwise
    [frame] = video.frames("clip.mov")
    assert frame.image.size == (32, 64)
    assert frame.image.getbbox() == (24, 0, 32, 8)


def test_what_is_only_named_like_a_video_is_not_followed(tmp_path, photos):
    write_video(tmp_path / "private.mkv", photos)
    write(tmp_path / "list.mp4", "ffconcat version 1.0\nfile private.mkv\n")
    with av.open("list.mp4") as followed:
        assert followed.streams.video
    [source] = sources("list.mp4")
    assert "list.mp4 cannot be read: it is damaged, or is not a video" in str(source.content)


def test_every_input_has_an_id_of_its_own(tmp_path):
    files = [picture(tmp_path / name) for name in ("0.png", "a/1.png", "b/1.png", "x.png", "a/x.png")]

    @given(st.lists(st.sampled_from([*files, b""])))
    def check(inputs):
        ids = [source.image_id for source in sources(inputs)]
        assert len(set(ids)) == len(ids) >= len(set(inputs))

    check()


def test_serving_imports_neither_torch_nor_dagster(model, shapes):
    script = (
        "import sys, detection_assets as da\n"
        "assert not {'pandas', 'numpy'} & set(sys.modules)\n"
        "sys.modules['pyarrow'] = None\n"  # which a serving environment lacks
        "assert len(da.load(sys.argv[1]).predict(sys.argv[2], min_score=0))\n"
        "assert not {'torch', 'dagster', 'scipy', 'duckdb'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, model.folder, shapes / "train/synthetic_0003.jpg"], check=True)

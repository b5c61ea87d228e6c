import json
import shutil

import av
import numpy as np
import onnx
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import detection_assets as da
from detection_assets.errors import UserError
from detection_assets.pipeline.exporting import export
from detection_assets.pipeline.model import ModelPipeline
from detection_assets.pipeline.serving import served
from detection_assets.release.parity import INT8
from detection_assets_tests.support import command, copy_of, run_data, write, write_project, write_video

FOUND = ["class_name", "score", "x1", "y1", "x2", "y2"]


@pytest.fixture(scope="module")
def bundle(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported") / "bundle"
    assert command("export", "d", folder, project=trained).returncode == 0
    return folder


def operators(folder):
    return {node.op_type for node in onnx.load(folder / "model.onnx").graph.node}


def test_an_export_is_a_plain_folder_that_predicts_without_a_project(trained, bundle, shapes):
    assert all(path.stat().st_mode & 0o044 == 0o044 and not path.is_symlink() for path in [bundle, *bundle.iterdir()])
    assert not any(str(shapes).encode() in path.read_bytes() for path in bundle.iterdir())
    arguments = [shapes / "train/synthetic_0003.jpg", "--json", "--min-score", 0.02]
    alone = pd.DataFrame(json.loads(command("predict", bundle, *arguments).stdout))
    assert alone[FOUND].equals(
        pd.DataFrame(json.loads(command("predict", "d", *arguments, project=trained).stdout))[FOUND]
    )


def test_damaged_weights_are_noticed_in_a_folder_that_has_lost_its_other_files(bundle, tmp_path):
    for name in ("card.json", "manifest.json", "model.onnx"):
        shutil.copy(bundle / name, tmp_path)
    assert da.load(tmp_path).card.masks
    content = bytearray((tmp_path / "model.onnx").read_bytes())
    content[len(content) // 2] ^= 1
    write(tmp_path / "model.onnx", bytes(content))
    with pytest.raises(UserError, match=r"model\.onnx cannot be loaded: it is damaged"):
        da.load(tmp_path)


def test_only_an_untouched_export_is_replaced(trained, bundle, tmp_path):
    folder = shutil.copytree(bundle, tmp_path / "bundle")
    export(trained, served(trained), folder)
    notes = write(folder / "notes.txt", "mine")
    for taken in (folder, notes):
        with pytest.raises(UserError, match="holds more than an earlier export"):
            export(trained, served(trained), taken)
    with pytest.raises(UserError, match="inside the store"):
        export(trained, served(trained), trained.store.root / "champions/d")
    assert notes.read_text() == "mine"


def test_without_nms_the_same_objects_are_found(trained, bundle, shapes, tmp_path):
    data = copy_of(trained, tmp_path)
    export(data, served(data), tmp_path / "raw", nms=False)
    assert ["NonMaxSuppression" in operators(folder) for folder in (bundle, tmp_path / "raw")] == [True, False]
    first, second = (da.load(folder).predict(shapes / "train", min_score=0.2) for folder in (bundle, "raw"))
    assert len(first) > 20
    pd.testing.assert_frame_equal(first[FOUND], second[FOUND], atol=1e-3)


def test_int8_is_written_only_within_its_tolerance(trained, bundle, shapes, tmp_path, monkeypatch):
    """The limits are set so that the outcome does not depend on how the brief training went."""
    data = copy_of(trained, tmp_path)
    monkeypatch.setattr("detection_assets.stages.conversion._FLOAT_SHARES", (0,))
    monkeypatch.setattr("detection_assets.stages.conversion.INT8", INT8._replace(score_difference=1e-9))
    with pytest.raises(UserError, match=r"fails the parity check.*repeats 0\.0%"):
        export(data, served(data), tmp_path / "small", int8=True)
    assert not (tmp_path / "small").exists()
    monkeypatch.setattr("detection_assets.stages.conversion.INT8", INT8._replace(ap_difference=0.2, agreement=0.3))
    export(data, served(data), tmp_path / "small", int8=True)
    assert "QuantizeLinear" in operators(tmp_path / "small") - operators(bundle)
    assert (tmp_path / "small/model.onnx").stat().st_size < 0.4 * (bundle / "model.onnx").stat().st_size
    assert da.load("small").card.int8


def test_outputs_tell_nothing_found_from_not_processed(bundle, shapes, tmp_path):
    write(tmp_path / "in/a.jpg", (shapes / "train/synthetic_0003.jpg").read_bytes())
    write(tmp_path / "in/b.jpg", b"not a photo")
    Image.new("RGB", (64, 64), "grey").save(tmp_path / "in/c.png")
    scores = da.load(bundle).predict("in", min_score=0).groupby("image_id").score.max()
    options = ["--min-score", (scores["a"] + scores.get("c", 0)) / 2]
    run = command("predict", bundle, "in", *options, "--by-image", "--csv", "found.csv")
    assert run.returncode == 3
    assert f"Not processed: {tmp_path}/in/b.jpg cannot be read" in run.stderr
    statuses = ["found", "not processed", "nothing found"]
    assert [image["status"] for image in json.loads(run.stdout)] == statuses
    assert pd.read_csv("found.images.csv").status.tolist() == statuses
    assert set(pd.read_csv("found.csv").image_id) == {"a"}
    table = command("predict", bundle, "in", *options).stdout
    assert [line.split(None, 1)[1].strip() for line in table.splitlines()[-2:]] == [
        "(not processed)",
        "(nothing found)",
    ]


def test_detections_are_drawn_onto_a_video_at_its_own_pace(bundle, shapes, tmp_path):
    frame = np.array(Image.open(shapes / "train/synthetic_0003.jpg").resize((321, 241)))
    for name in ("one", "two"):
        write_video(tmp_path / f"{name}.mkv", [frame] * 7)
    run = command(
        "predict", bundle, "one.mkv", "two.mkv", "--every", 3, "--draw", "drawn", "--json", "--min-score", 0.05
    )
    assert {row["frame"] for row in json.loads(run.stdout)} == {0, 3, 6}
    for name in ("one", "two"):
        with av.open(f"drawn/{name}.detections.mp4") as video:
            frames = list(video.decode(video=0))
        assert [each.time for each in frames] == pytest.approx([0, 0.3, 0.6])
        drawn = frames[0].to_ndarray(format="rgb24", width=321, height=241)
        assert (np.abs(drawn.astype(int) - frame).max(axis=2) > 80).sum() > 100


def test_a_model_starts_from_a_bundles_network_and_weights(bundle, shapes, tmp_path):
    more = shutil.copytree(shapes, tmp_path / "more")
    models = {"m": {"start_from": str(bundle), "epochs": 1, "learning_rate": 1e-9}, "wide": {"channels": 96}}
    models["wide"] |= {"start_from": str(bundle)}
    data = write_project(tmp_path, path=str(more), split_seed=1, models=models | {"lost": {"start_from": "gone"}})
    run_data(data)
    pipeline = ModelPipeline(data, "m")
    model = pipeline.model()
    assert model.card.image_size == 128
    theirs, ours = (load_file(folder / "weights.safetensors") for folder in (bundle, model.folder))
    assert torch.allclose(ours["head.distances.weight"], theirs["head.distances.weight"], atol=1e-5)
    seen = set(pd.read_parquet(bundle / "trained_on.parquet").content_hash)
    assert seen & set(data.dataset().split("val").images.content_hash)
    assert not seen & set(pipeline.predictions().artifact.table("images").content_hash)
    with pytest.raises(UserError, match="`channels` is 96, but the bundle in `start_from` has 64"):
        ModelPipeline(data, "wide").targets()
    with pytest.raises(UserError, match="gone, which is not a bundle"):
        ModelPipeline(data, "lost").targets()

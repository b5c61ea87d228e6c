import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

from detection_assets.errors import UserError
from detection_assets.geometry.boxes import XYXY
from detection_assets.inference.detections import detect, load_pictures
from detection_assets.inference.devices import choose_hardware
from detection_assets.inference.predictor import Predictor
from detection_assets.inference.torch_engine import as_input, torch_engine
from detection_assets.models.huggingface.settings import HuggingFaceSettings
from detection_assets.pipeline.model import ModelPipeline
from detection_assets.release.export import trace_graph
from detection_assets_tests.models.builders import batch, hugging_face, total_loss
from detection_assets_tests.models.families import save_checkpoint, save_segmenter
from detection_assets_tests.support import run_all, run_data, thorough, write_project

DETR = "facebook/detr-resnet-50"


@pytest.fixture
def dfine(tmp_path):
    return save_checkpoint("d_fine", tmp_path)


def project(folder, shapes, checkpoint, **settings):
    model = {"kind": "huggingface", "checkpoint": checkpoint, "image_size": 64, "epochs": 1, "masks": False} | settings
    return write_project(folder, path=str(shapes), models={"m": model})


def found_by(detector, path):
    [pictures] = load_pictures(["a"], [path], detector.card.framing)
    return detect(detector.card, torch_engine(detector, choose_hardware("cpu", "float32")), pictures)


def test_detr_finds_what_transformers_own_pipeline_finds(real_data):
    path = min((real_data / "voc_mapping_csv").rglob("*.jpg"))
    expected = transformers.pipeline("object-detection", DETR)(Image.open(path), threshold=0.9)
    expected.sort(key=lambda each: -each["score"])
    # Reversed, so that each class must be found by its name.
    names = transformers.AutoConfig.from_pretrained(DETR).id2label
    classes = [name for name in dict.fromkeys(names.values()) if name != "N/A"][::-1]
    found = found_by(hugging_face(DETR, classes), path).query("score > 0.9")
    assert found.class_name.tolist() == [each["label"] for each in expected] != []
    assert np.allclose(found[XYXY], [list(each["box"].values()) for each in expected], atol=2)


def test_known_classes_keep_their_rows(dfine):
    theirs = transformers.AutoModelForObjectDetection.from_pretrained(dfine).model.enc_score_head.weight
    ours = hugging_face(dfine, ["star", "ring", "cat"])
    expected = torch.stack([theirs[1], theirs.mean(dim=0), theirs[0]])
    assert torch.allclose(ours.network.model.enc_score_head.weight, expected, atol=1e-6)


def test_a_class_of_any_name_starts_as_what_detr_sees_in_its_objects(real_data):
    path = min((real_data / "voc_mapping_csv").rglob("*.jpg"))
    known = found_by(hugging_face(DETR, ["person"], image_size=320), path).iloc[0]
    ours = hugging_face(DETR, ["unseen", "x"], image_size=320)
    assert not (found_by(ours, path).score > 0.5).any()
    [[picture]] = load_pictures(["a"], [path], ours.card.framing)
    box = known[XYXY].to_numpy(float) * 320 / max(picture.size)
    example = batch([[box.tolist()]], classes=[[1]])._replace(sizes=torch.tensor([picture.pixels.shape[1::-1]]))
    with torch.no_grad():
        images = as_input(torch.from_numpy(picture.pixels[None]))
        ours.prepare(HuggingFaceSettings(checkpoint=DETR), [(images, example.targets())])
    best = found_by(ours, path).iloc[0]
    assert (best.class_name, best.score) == ("x", pytest.approx(known.score, abs=0.02))
    assert known.score > 0.9


@pytest.mark.parametrize(
    ("settings", "gpu", "fine_tune", "augment"),
    [
        ({}, False, "decoder", ["flip"]),
        ({}, True, "all", ["zoom", "flip", "colour"]),
        ({"pretrained": False}, False, "all", ["zoom", "flip", "colour"]),
        ({"fine_tune": "decoder", "augment": ["colour"]}, True, "decoder", []),
    ],
)
def test_a_cpu_trains_the_decoder_alone(settings, gpu, fine_tune, augment):
    sized = HuggingFaceSettings(checkpoint=DETR, **settings).sized(gpu=gpu)
    assert (sized.fine_tune, sized.augment) == (fine_tune, augment)


@pytest.mark.parametrize("name", ["dfine", DETR])
def test_the_loss_and_detections_under_mixed_precision(dfine, name):
    ours = hugging_face(dfine if name == "dfine" else name, ["cat", "dog"])
    targets = batch([[[4, 4, 30, 40], [20, 10, 60, 60]]] * 2).targets()
    images = torch.rand(2, 3, 64, 64, generator=torch.manual_seed(0)) * 255
    losses = []
    for enabled in (False, True):
        torch.manual_seed(0)
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=enabled):
            losses.append(total_loss(ours.train(), images, targets))
            assert ours.eval()(images).box.dtype == torch.float32
    assert losses[1].item() == pytest.approx(losses[0].item(), rel=0.25)


@pytest.mark.parametrize(
    ("family", "fine_tune", "masks"),
    [
        ("detr", "decoder", False),
        thorough("detr", "decoder", True),
        thorough("d_fine", "all", False),
        thorough("rf_detr_seg", "all", True),
    ],
)
def test_it_goes_through_the_pipeline_and_is_served_without_its_checkpoints(tmp_path, shapes, family, fine_tune, masks):
    folders = [save_checkpoint(family, tmp_path), save_segmenter(tmp_path)]
    # The rate is so low that what it finds does not depend on how the training goes.
    settings = {"learning_rate": 1e-9, "fine_tune": fine_tune, "masks": masks, "segmenter": "sam"}
    data = project(tmp_path, shapes, family, **settings | {"image_size": 128, "segmenter_size": 256})
    decisions = [each.decision for each in run_all(data)]
    export = ModelPipeline(data, "m").export().facts
    assert (export.served_by, export.obstacle, export.verified, decisions) == ("ONNX", None, True, ["promoted"])
    assert "kind: huggingface" in ModelPipeline(data, "m").report()[1].read_text()
    for folder in folders:
        shutil.rmtree(folder)
    for engine in ("onnx", "torch"):
        served = Predictor(tmp_path / "store/champions/d", engine=engine)
        found = served.predict(data.dataset().images.path[0], min_score=0)
        assert set(found.rle.notna()) == {masks}
        assert served.card.attributes


@pytest.mark.thorough
def test_a_graph_that_is_fixed_to_one_shape_is_not_served(tmp_path):
    card = hugging_face(save_checkpoint("deformable_detr", tmp_path), ["a"]).card
    assert trace_graph(card, tmp_path / "graph.onnx") == "its ONNX graph takes only the shape that it was traced on"


@pytest.mark.thorough
@pytest.mark.parametrize("fine_tune", ["decoder", "all"])
def test_detr_fine_tunes(tmp_path, shapes, fine_tune):
    data = project(tmp_path, shapes, DETR, epochs=2, fine_tune=fine_tune)
    run_data(data)
    model = ModelPipeline(data, "m").model()
    first, second = model.artifact.table("epochs").loss
    assert second < first
    ours = load_file(model.folder / "weights.safetensors")
    published = transformers.AutoModelForObjectDetection.from_pretrained(DETR).state_dict()
    matrices = [name for name, tensor in published.items() if name.startswith("model.") and tensor.ndim > 1]
    changed = {name.split(".")[1] for name in matrices if not torch.equal(ours[f"network.{name}"], published[name])}
    trunk = {"backbone", "input_projection", "encoder"} if fine_tune == "all" else set()
    assert changed == {"decoder", "query_position_embeddings", *trunk}


def test_a_pickled_checkpoint_is_refused(tmp_path, shapes, dfine):
    (dfine / "model.safetensors").unlink()
    torch.save({}, dfine / "pytorch_model.bin")
    data = project(tmp_path, shapes, "d_fine")
    run_data(data)
    with pytest.raises(UserError, match=r"could not be loaded.*safetensors"):
        ModelPipeline(data, "m").model()


def test_a_checkpoint_that_is_no_detector_is_named(tmp_path):
    transformers.ResNetConfig().save_pretrained(tmp_path)
    with pytest.raises(UserError, match="resnet model is not an object detector"):
        hugging_face(tmp_path, ["a"])

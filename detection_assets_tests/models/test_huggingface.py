import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from detection_assets.errors import UserError
from detection_assets.geometry.boxes import XYXY
from detection_assets.inference.detections import Picture, detect
from detection_assets.inference.devices import choose_hardware
from detection_assets.inference.predictor import Predictor
from detection_assets.inference.torch_engine import torch_engine
from detection_assets.models.design import ObjectShapes, with_network
from detection_assets.models.huggingface.detector import HuggingFace
from detection_assets.models.huggingface.settings import HuggingFaceSettings
from detection_assets.pipeline.model import ModelPipeline
from detection_assets.settings.card import ModelCard
from detection_assets_tests.models.builders import batch, total_loss
from detection_assets_tests.support import current, run_all, run_data, write_project

DETR = "facebook/detr-resnet-50"


def detector(checkpoint, classes):
    settings = HuggingFaceSettings(checkpoint=str(checkpoint))
    card = with_network(ModelCard(kind=settings.kind, image_size=64, classes=classes), settings, ObjectShapes())
    return HuggingFace(card, settings).eval()


@pytest.fixture
def dfine(tmp_path):
    """The checkpoint of a tiny D-FINE, with random weights."""
    backbone = transformers.HGNetV2Config(
        stem_channels=[3, 8, 8],
        stage_in_channels=[8, 16, 16, 16],
        stage_mid_channels=[8] * 4,
        stage_out_channels=[16] * 4,
        hidden_sizes=[16] * 4,
        stage_num_blocks=[1] * 4,
        stage_numb_of_layers=[1] * 4,
        out_indices=[2, 3, 4],
    )
    widths = dict.fromkeys(["encoder_hidden_dim", "d_model", "encoder_ffn_dim", "decoder_ffn_dim"], 32)
    config = transformers.DFineConfig(
        backbone_config=backbone,
        encoder_in_channels=[16] * 3,
        decoder_in_channels=[32] * 3,
        decoder_layers=2,
        num_queries=20,
        num_denoising=10,
        id2label={0: "cat", 1: "Star", 2: "dog"},
        **widths,
    )
    transformers.DFineForObjectDetection(config).save_pretrained(tmp_path / "dfine")
    transformers.RTDetrImageProcessor().save_pretrained(tmp_path / "dfine")
    return tmp_path / "dfine"


def project(folder, shapes, checkpoint, **settings):
    model = {"kind": "huggingface", "checkpoint": checkpoint, "image_size": 64, "epochs": 1} | settings
    return write_project(folder, path=str(shapes), models={"m": model})


def test_detr_finds_what_transformers_own_pipeline_finds(real_data):
    path = min((real_data / "voc_mapping_csv").rglob("*.jpg"))
    image = Image.open(path).convert("RGB").resize((320, 256))
    processor = transformers.AutoImageProcessor.from_pretrained(DETR, do_resize=False)
    theirs = transformers.AutoModelForObjectDetection.from_pretrained(DETR)
    with torch.no_grad():
        [expected] = processor.post_process_object_detection(
            theirs(**processor(image, return_tensors="pt")), 0.6, [(256, 320)]
        )
    # Reversed, so that each class must be found by its name.
    ours = detector(DETR, [theirs.config.id2label[label] for label in reversed(range(91))])
    picture = Picture("a", np.array(image), (320, 256), (0, 0, 320, 256))
    found = detect(ours.card, torch_engine(ours, choose_hardware("cpu", "float32")), [picture]).query("score > 0.6")
    order = expected["scores"].argsort(descending=True)
    assert (
        found.class_name.tolist() == [theirs.config.id2label[int(label)] for label in expected["labels"][order]] != []
    )
    assert np.allclose(found[XYXY], expected["boxes"][order].numpy().clip(0, [320, 256] * 2), atol=0.1)


def test_known_classes_keep_their_rows_and_a_batch_without_objects_has_a_loss(dfine):
    theirs = transformers.AutoModelForObjectDetection.from_pretrained(dfine).model.enc_score_head.weight
    ours = detector(dfine, ["star", "ring", "cat"])
    expected = torch.stack([theirs[1], theirs.mean(dim=0), theirs[0]])
    assert torch.allclose(ours.network.model.enc_score_head.weight, expected)
    empty = batch([[[0, 0, 0, 0]]] * 2, valid=False)
    assert total_loss(ours.train(), empty.images.permute(0, 3, 1, 2).float(), empty.targets()).isfinite()


@pytest.mark.parametrize("name", ["dfine", DETR])
def test_the_loss_and_detections_under_mixed_precision(dfine, name):
    ours, made, losses = detector(name, ["cat", "dog"]), batch([[[4, 4, 30, 40], [20, 10, 60, 60]]] * 2), []
    images = torch.rand(2, 3, 64, 64, generator=torch.manual_seed(0)) * 255
    for enabled in (False, True):
        torch.manual_seed(0)
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=enabled):
            losses.append(total_loss(ours.train(), images, made.targets()))
            assert ours.eval()(images).box.dtype == torch.float32
    assert losses[1].item() == pytest.approx(losses[0].item(), rel=0.25)


def test_dfine_goes_through_the_pipeline_and_is_served_without_its_checkpoint(tmp_path, shapes, dfine):
    data = project(tmp_path, shapes, "dfine", epochs=3, learning_rate=1e-3)
    assert [each.decision for each in run_all(data)] == ["promoted"]
    losses = current(data, "m/model").table("epochs").loss
    assert losses.iloc[-1] < losses.iloc[0]
    assert "kind: huggingface" in ModelPipeline(data, "m").report()[1].read_text()
    shutil.rmtree(dfine)
    assert len(Predictor(tmp_path / "store/champions/d").predict(data.dataset().images.path[0], min_score=0))


def test_detr_fine_tunes(tmp_path, shapes):
    data = project(tmp_path, shapes, DETR, epochs=2)
    run_data(data)
    first, second = ModelPipeline(data, "m").model().artifact.table("epochs").loss
    assert second < first


def test_a_pickled_checkpoint_is_refused(tmp_path, shapes, dfine):
    (dfine / "model.safetensors").unlink()
    torch.save({}, dfine / "pytorch_model.bin")
    data = project(tmp_path, shapes, "dfine")
    run_data(data)
    with pytest.raises(UserError, match=r"could not be loaded.*safetensors"):
        ModelPipeline(data, "m").model()


def test_a_checkpoint_that_is_no_detector_is_named(tmp_path):
    transformers.ResNetConfig().save_pretrained(tmp_path)
    with pytest.raises(UserError, match="resnet model is not an object detector"):
        detector(tmp_path, ["a"])

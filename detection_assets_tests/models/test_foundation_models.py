"""The frozen encoder and the segmenter that `grid` can stand between."""

from unittest import mock

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image, ImageDraw
from safetensors.torch import load_file

from detection_assets.errors import UserError
from detection_assets.geometry import rle
from detection_assets.geometry.boxes import XYXY
from detection_assets.inference.box_masks import masks_for_boxes
from detection_assets.inference.detections import Picture, detect
from detection_assets.inference.devices import choose_hardware
from detection_assets.inference.torch_engine import torch_engine
from detection_assets.models import feature_cache, segmenter
from detection_assets.models.detections import Detections
from detection_assets.models.grid.detector import Grid
from detection_assets.models.grid.encoder import Encoder
from detection_assets.models.grid.settings import GridSettings
from detection_assets.pipeline.pruning import prune
from detection_assets_tests.models.builders import card, exported
from detection_assets_tests.models.families import save_segmenter
from detection_assets_tests.support import stages_for

SAM = "facebook/sam2.1-hiera-tiny"


@pytest.mark.parametrize("name", ["test_vit", "vit_small_patch14_reg4_dinov2", "vit_small_patch14_dinov2"])
def test_the_encoders_tokens_are_timms_own(name):
    encoder = Encoder(name, 8, pretrained=False)
    rows, columns = encoder.body.patch_embed.grid_size
    images = torch.rand(1, 3, 16 * rows, 16 * columns, generator=torch.manual_seed(0)) * 255
    pixels = torch.nn.functional.interpolate(images, encoder.body.patch_embed.img_size, mode="bilinear")
    expected = encoder.body.forward_intermediates(
        (pixels - encoder.mean) / encoder.std, indices=encoder.read_blocks, norm=True, intermediates_only=True
    )
    encoder.projection = torch.nn.Identity()
    assert torch.allclose(encoder(images), torch.cat(expected, dim=1), atol=1e-3)


@pytest.mark.parametrize(("name", "cause"), [("resnet19", "not a timm model"), ("test_resnet", "not a plain vision")])
def test_an_unfit_encoder_is_named(name, cause):
    with pytest.raises(UserError, match=f"`encoder` '{name}' is {cause}"):
        Encoder(name, 8, pretrained=False)


@pytest.mark.parametrize(
    ("settings", "backbone", "encoder"),
    [
        ({}, "mobilenetv4_conv_small", "vit_small_patch14_dinov2.lvd142m"),
        ({"size": "small"}, "mobilenetv4_conv_small", None),
        ({"size": "large", "encoder": "test_vit"}, "mobilenetv4_conv_small", "test_vit"),
        ({"backbone": "resnet18"}, "resnet18", None),
        ({"size": "medium", "weights": "atto.safetensors"}, "convnext_atto", None),
        ({"pretrained": False}, "convnext_atto", None),
    ],
)
def test_a_gpus_preset_brings_an_encoder_unless_the_start_is_given(settings, backbone, encoder):
    sized = GridSettings(**settings).sized(gpu=True)
    assert (sized.backbone.partition(".")[0], sized.encoder) == (backbone, encoder)
    assert sized.sized(gpu=False) == sized


@pytest.mark.parametrize("frozen", [False, True])
def test_a_frozen_backbone_keeps_its_published_weights(tmp_path, shapes, frozen):
    model = stages_for(tmp_path, shapes, backbone="auto", pretrained=True, size="small", freeze_backbone=frozen).model()
    published = timm.create_model(model.card.network["backbone"], pretrained=True).state_dict()
    name = "blocks.3.1.pw_exp.conv.weight"
    ours = load_file(model.folder / "weights.safetensors")[f"backbone.body.{name}"]
    assert torch.equal(ours, published[name]) == frozen


@pytest.fixture
def encoded(monkeypatch):
    """How many images each call of an encoder was given."""
    calls = []
    tokens = Encoder._tokens
    monkeypatch.setattr(Encoder, "_tokens", lambda self, images: calls.append(len(images)) or tokens(self, images))
    return calls


def test_each_image_is_encoded_once_and_a_full_cache_changes_no_weight(tmp_path, shapes, monkeypatch, encoded):
    settings = {"encoder": "test_vit", "epochs": 2, "device": "cpu"}
    stages = stages_for(tmp_path / "a", shapes, **settings)
    cached = stages.model()
    images = len(stages.dataset.dataset().split("train", "val").images)
    assert sum(encoded) == images
    monkeypatch.setattr(feature_cache, "MAX_BYTES", 0)
    assert stages_for(tmp_path / "b", shapes, **settings).model().version == cached.version
    assert sum(encoded) == 2 * images
    monkeypatch.setattr(feature_cache, "MAX_DISK_BYTES", 0)
    assert stages_for(tmp_path / "c", shapes, **settings).model().version == cached.version
    assert sum(encoded) > 4 * images


@pytest.mark.thorough
def test_features_serve_the_next_training_of_the_same_encoder_until_they_are_pruned(tmp_path, shapes, encoded):
    def newly_encoded(**settings):
        encoded.clear()
        stages = stages_for(tmp_path, shapes, encoder="test_vit", device="cpu", **{"precision": "float32"} | settings)
        stages.model()
        prune(stages.dataset)
        return sum(encoded)

    images = newly_encoded()
    files = list(tmp_path.glob("store/cache/d/features/*/*/*"))
    assert len(files) == images > 40
    files[0].write_bytes(files[0].read_bytes()[:-1])
    assert newly_encoded(epochs=2) == 1
    assert newly_encoded(seed=1) == images  # an encoder without published weights is then another
    assert newly_encoded(precision="bfloat16") == images
    newly_encoded(image_size=32)
    assert len(list(tmp_path.glob("store/cache/d/features/*/*/*"))) == images


def disc_on_blue():
    image = Image.new("RGB", (320, 224), (90, 140, 200))
    ImageDraw.Draw(image).ellipse((180, 40, 279, 139), (220, 30, 30))
    return image


def test_sam_turns_a_loose_box_into_its_discs_mask_and_extent():
    image = disc_on_blue()
    sam = segmenter.Segmenter(segmenter.describe(SAM, 512), SAM)
    boxes = torch.tensor([[174.0, 36, 286, 147], [0, 0, 50, 50]])
    prompts = Detections(torch.tensor([0, 0]), boxes, torch.tensor([0.9, 0.02]), torch.tensor([0, 0]))

    def engine(images, min_scores):
        return sam(torch.from_numpy(images).permute(0, 3, 1, 2).float(), prompts).map(torch.Tensor.numpy)

    refining = card(size=320).model_copy(update={"boxes_from_masks": True})
    [found] = detect(refining, engine, [Picture("a", np.array(image), image.size, (0, 0, 320, 224))]).to_dict("records")
    mask = rle.sample(found["rle"], 224, np.arange(320), np.arange(224))
    disc = np.array(image)[..., 0] == 220
    assert (mask & disc).sum() / (mask | disc).sum() > 0.95
    assert [found[side] for side in XYXY] == pytest.approx([180, 40, 280, 140], abs=2)
    prompts.score.zero_()
    assert detect(refining, engine, [Picture("a", np.array(image), image.size, (0, 0, 320, 224))]).empty


def test_a_box_around_nothing_falls_behind_one_around_a_disc():
    image = disc_on_blue()
    sam = segmenter.Segmenter(segmenter.describe(SAM, 512), SAM)
    boxes = torch.tensor([[20.0, 100, 90, 180], [178, 38, 282, 142]])
    prompts = Detections(torch.tensor([0, 0]), boxes, torch.tensor([0.9, 0.85]), torch.tensor([0, 0]))
    made = sam(torch.from_numpy(np.array(image)[None]).permute(0, 3, 1, 2).float(), prompts).map(torch.Tensor.numpy)
    found = detect(card(size=320), lambda *_: made, [Picture("a", np.array(image), image.size, (0, 0, 320, 224))])
    assert found.x1.tolist() == [178, 20]
    assert 0.75 < found.score[0] < 0.85


def test_a_segmenter_that_is_not_sam_is_named(tmp_path):
    transformers.ResNetConfig().save_pretrained(tmp_path)
    with pytest.raises(UserError, match=r"`segmenter` .* could not be loaded .*`model_type` is resnet"):
        segmenter.describe(str(tmp_path), 512)


def test_a_warm_start_from_a_model_without_masks_loads_the_segmenter(tmp_path, shapes):
    folder = save_segmenter(tmp_path)
    boxes = stages_for(tmp_path / "a", shapes, masks=False).model()
    stages = stages_for(tmp_path / "b", shapes, segmenter=str(folder), segmenter_size=256)
    with mock.patch("detection_assets.pipeline.training.Training._parent", return_value=boxes):
        model = stages.model()
    name = "mask_decoder.iou_token.weight"
    weights = load_file(model.folder / "weights.safetensors")
    assert model.provenance.parent == boxes.version
    assert torch.equal(weights[f"segmenter.sam.{name}"], load_file(folder / "model.safetensors")[name])


@pytest.mark.parametrize(("shift", "refined"), [(0, False), (10, True)])
def test_masks_replace_the_boxes_only_where_they_are_better_on_val(tmp_path, shapes, shift, refined):
    stages = stages_for(tmp_path, shapes, segmenter=str(save_segmenter(tmp_path)), segmenter_size=256)
    labels = stages.dataset.splits().subset("val", "anonymous").load().instances
    found = labels.assign(score=0.9, x1=labels.x1 - shift, attributes=[[]] * len(labels))
    found["attribute_scores"] = [np.zeros(len(stages.dataset.dataset().attribute_ids))] * len(found)
    with mock.patch("detection_assets.training.recipe.detect", return_value=found):
        assert stages.model().card.boxes_from_masks == refined


@pytest.mark.thorough
def test_grid_with_both_is_exported_for_any_shape_and_for_no_detection(tmp_path):
    settings = {"encoder": "test_vit", "segmenter": str(save_segmenter(tmp_path)), "segmenter_size": 256}
    torch.manual_seed(0)
    detector = Grid(card(instances=True, channels=16, **settings).model_copy(update={"max_detections": 4})).eval()
    images = np.random.default_rng(0).integers(0, 256, (2, 96, 32, 3), np.uint8)
    for bias, count in ((0, 8), (-20, 0)):
        torch.nn.init.constant_(detector.head.logits.bias, bias)
        served = exported(detector, tmp_path)(images).outputs()
        expected = torch_engine(detector, choose_hardware("cpu", "float32"))(images).outputs()
        assert served["mask"].shape == (count, 128, 128)
        torch.testing.assert_close(served, expected, atol=1e-3, rtol=0, check_dtype=False)


@pytest.mark.thorough
def test_a_labelled_box_becomes_its_discs_mask(tmp_path):
    disc_on_blue().save(tmp_path / "disc.png")
    [[mask]] = masks_for_boxes(SAM, [(tmp_path / "disc.png", np.array([[178.0, 38, 282, 142]]))])
    found = rle.sample(mask, 224, np.arange(320), np.arange(224))
    disc = np.array(disc_on_blue())[..., 0] == 220
    assert (found & disc).sum() / (found | disc).sum() > 0.95

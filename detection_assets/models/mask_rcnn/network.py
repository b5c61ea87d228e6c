"""torchvision's Mask R-CNN, sized to the dataset: from its COCO weights, or on a timm backbone."""

from collections import OrderedDict
from typing import Any

import numpy as np
from torch import Tensor, nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.ops import FeaturePyramidNetwork, FrozenBatchNorm2d, MultiScaleRoIAlign
from torchvision.transforms.v2 import Normalize

from detection_assets.models.backbone_settings import BackboneSpec
from detection_assets.models.backbones import Backbone, download_error, read_weights_file, weights_error
from detection_assets.models.mask_rcnn.settings import MaskRcnnSettings
from detection_assets.models.nms import MIN_SCORE

STRIDES = (4, 8, 16, 32)


class MaskRcnnSpec(BackboneSpec):
    channels: int
    object_sides: list[float]  # that the anchors span, in input pixels
    object_aspects: list[float]


def anchor_sizes(spec: MaskRcnnSpec, levels: int) -> tuple[tuple[float, ...], ...]:
    """A size a level, spanning the training objects, and never under the level's stride."""
    sizes = np.geomspace(min(spec.object_sides), max(spec.object_sides), levels)
    return tuple((max(float(size), 1.5 * STRIDES[0] * 2**level),) for level, size in enumerate(sizes))


def build(
    spec: MaskRcnnSpec, image_size: int, num_classes: int, max_detections: int, start: MaskRcnnSettings | None
) -> tuple[nn.Module, nn.Module, Any]:
    """The backbone (which takes pixels from 0 to 255), its pyramid, and the model whose heads follow them."""
    classes = num_classes + 1  # 0 is background
    caps = {
        "box_score_thresh": MIN_SCORE,
        "box_detections_per_img": max_detections,
        "rpn_pre_nms_top_n_train": 2 * max_detections,
        "rpn_pre_nms_top_n_test": 2 * max_detections,
        "rpn_post_nms_top_n_train": 2 * max_detections,
        "rpn_post_nms_top_n_test": max_detections,
        "box_batch_size_per_image": 96,
        "box_positive_fraction": 0.5,
    }
    if spec.backbone == "coco":
        return _from_coco(spec, classes, caps, start)
    backbone = Backbone(spec, image_size, STRIDES, start)
    channels = spec.channels
    pyramid = _Pyramid(backbone.channels, channels)
    names = [str(level) for level in range(len(STRIDES))]
    model = detection.MaskRCNN(
        pyramid,
        rpn_anchor_generator=_anchors(spec, len(STRIDES)),
        box_roi_pool=MultiScaleRoIAlign(names, 7, 1),
        box_head=TwoMLPHead(channels * 7 * 7, 4 * channels),
        box_predictor=FastRCNNPredictor(4 * channels, classes),
        mask_roi_pool=MultiScaleRoIAlign(names, 14, 1),
        mask_head=MaskRCNNHeads(channels, [channels] * 3, 1),
        mask_predictor=MaskRCNNPredictor(channels, channels, classes),
        **caps,
    )
    return backbone, pyramid, model


def _anchors(spec: MaskRcnnSpec, levels: int) -> AnchorGenerator:
    return AnchorGenerator(anchor_sizes(spec, levels), (tuple(spec.object_aspects),) * levels)


class _Pyramid(FeaturePyramidNetwork):
    def __init__(self, inputs: list[int], channels: int) -> None:
        super().__init__(inputs, channels, norm_layer=nn.BatchNorm2d)
        self.out_channels = channels

    def forward(self, features: list[Tensor]) -> dict[str, Tensor]:
        return super().forward(OrderedDict((str(level), feature) for level, feature in enumerate(features)))


def _from_coco(
    spec: MaskRcnnSpec, classes: int, caps: dict[str, Any], start: MaskRcnnSettings | None
) -> tuple[nn.Module, nn.Module, Any]:
    # Frozen norms and early layers, as torchvision sets them when it loads these weights itself.
    frozen = (
        {"norm_layer": FrozenBatchNorm2d, "trainable_layers": 3}
        if spec.pretrained
        else {"norm_layer": nn.BatchNorm2d, "trainable_layers": 5}
    )
    body = detection.backbone_utils.resnet_fpn_backbone(backbone_name="resnet50", weights=None, **frozen)
    model = detection.MaskRCNN(body, 91, rpn_anchor_generator=_anchors(spec, 5), **caps)
    if start and start.weights:
        try:
            model.load_state_dict(read_weights_file(start.weights))
        except RuntimeError as error:
            raise weights_error(start.weights, "coco", str(error)) from None
    elif start and start.pretrained:
        try:
            published = detection.MaskRCNN_ResNet50_FPN_Weights.COCO_V1
            model.load_state_dict(published.get_state_dict(check_hash=True, weights_only=True))
        except Exception as error:  # urllib and torch each raise their own
            raise download_error("coco", error) from None
    for norm in body.modules():
        if isinstance(norm, FrozenBatchNorm2d):
            norm.eps = 0.0  # these weights were trained so
    model.roi_heads.box_predictor = FastRCNNPredictor(1024, classes)
    model.roi_heads.mask_predictor.mask_fcn_logits = nn.Conv2d(256, classes, 1)
    normalise = Normalize(
        [255 * mean for mean in model.transform.image_mean], [255 * std for std in model.transform.image_std]
    )
    return nn.Sequential(normalise, body.body), body.fpn, model

"""A transformers detector behind our protocol, with its own loss.

No image reaches it padded, so each is seen as its processor would show it alone, and needs no pixel mask.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn
from torchvision.ops import box_convert, box_iou

from detection_assets.models import segmenter
from detection_assets.models.base import ClassRows, Design, Detector, Losses, Targets, carry_rows
from detection_assets.models.design import ObjectShapes
from detection_assets.models.detections import Detections
from detection_assets.models.feature_cache import FeatureCache
from detection_assets.models.huggingface import checkpoint, trunk
from detection_assets.models.huggingface.partial_labels import sparing_unknown
from detection_assets.models.huggingface.settings import HuggingFaceSettings
from detection_assets.models.layers import AttributeHead, extent_of, with_masks
from detection_assets.models.nms import MIN_SCORE, rows_where
from detection_assets.settings.card import ModelCard

BACKBONE_RATE = 0.1  # as the DETR family is trained
CLASS_RATE = 20  # the class layers have the most to learn


class HuggingFace(Detector[HuggingFaceSettings]):
    exports_to_onnx = True

    mean: Tensor
    std: Tensor

    def __init__(self, card: ModelCard, start: HuggingFaceSettings | None = None) -> None:
        super().__init__(card)
        self.spec = spec = checkpoint.CheckpointSpec(**card.network)
        self.network = checkpoint.untrained(spec, card.classes)
        self.register_buffer("mean", 255 * torch.tensor(spec.mean).view(1, 3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(spec.std).view(1, 3, 1, 1))
        self.segmenter = None
        if spec.segmenter:
            self.segmenter = segmenter.Segmenter(spec.segmenter, start.segmenter if start else None)
        width = getattr(self.network.config, "d_model", None) or self.network.config.hidden_size
        self.attributes = AttributeHead(width, len(card.attributes)) if card.attributes else None
        self._cache: FeatureCache | None = None
        if spec.frozen_trunk:
            trunk.freeze(self.network)
        if start and start.pretrained:
            self._adopt(checkpoint.published(start.checkpoint, spec), sightings=None)

    @staticmethod
    def design(settings: HuggingFaceSettings, shapes: ObjectShapes) -> Design:
        asked_size = settings.fixed_image_size if settings.image_size or settings.tile else None
        spec, size, resize = checkpoint.describe(
            settings.checkpoint, pretrained=settings.pretrained, image_size=asked_size
        )
        spec.frozen_trunk = settings.fine_tune == "decoder"
        spec.own_masks &= settings.masks
        design = Design(spec.model_dump(), square_input=resize.stretch, resize=resize, image_size=size)
        if spec.own_masks or not settings.masks:
            return design
        return segmenter.with_segmenter(design, settings.segmenter, settings.segmenter_size)

    def prepare(self, start: HuggingFaceSettings | None, examples: Iterable[tuple[Tensor, Targets]]) -> None:
        self._cache = FeatureCache() if self.spec.frozen_trunk else None
        if not (start and start.pretrained):
            return
        published = checkpoint.published(start.checkpoint, self.spec).to(self.mean.device).eval()
        sightings = self.mean.new_zeros(len(self.card.classes), published.config.num_labels)
        for example in examples:
            [(image, targets)] = self._unpadded(*example)
            output = self._run(published, image)
            scores = _scores(output.logits, published.config.num_labels)[0]
            queries, iou = _best_queries(scores.amax(dim=1), _boxes(output, image)[0], targets.boxes[targets.valid])
            sightings.index_add_(0, targets.classes[targets.valid], scores[queries] * (iou[:, None] > 0.5))
        self._adopt(published, sightings)

    def _adopt(self, published: Any, sightings: Tensor | None) -> None:
        """Each class starts as a mix of the checkpoint's: those that it sees in the class's objects.

        `sightings` is (classes, the checkpoint's classes), in objects. A shared name counts as one more.
        """
        known = [published.config.id2label[label].casefold() for label in range(published.config.num_labels)]
        classes = [name.casefold() for name in self.card.classes]
        mix = self.mean.new_tensor([[name == other for other in known] for name in classes])
        mix = mix if sightings is None else mix + sightings
        mix = torch.where(mix.sum(dim=1, keepdim=True) > 0, mix, 1)
        mix /= mix.sum(dim=1, keepdim=True)
        weights = published.state_dict()
        ours = self.network.state_dict()
        for name in self._by_class:
            carry_rows(weights[name], known, ours[name], classes, ClassRows())  # for the row of no class
            with torch.autocast(mix.device.type, enabled=False):
                ours[name][: len(classes)] = mix @ weights[name][: len(known)]
        self.network.load_state_dict(weights | {name: ours[name] for name in self._by_class})

    @cached_property
    def _by_class(self) -> set[str]:
        """The tensors that run over the classes are those that grow with one class more."""
        with torch.device("meta"):
            larger = checkpoint.untrained(self.spec, [*self.card.classes, ""]).state_dict()
        return {name for name, tensor in self.network.state_dict().items() if tensor.shape != larger[name].shape}

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for layer in self.modules() if self.spec.pretrained else ():
            if isinstance(layer, nn.BatchNorm2d):
                layer.eval()  # small batches would only blur pretrained statistics
        for stage in trunk.stages(self.network) if self.spec.frozen_trunk else ():
            stage.eval()
        return self

    def forward(
        self, images: Tensor, min_scores: Tensor | None = None, *, boxes_only: bool = False
    ) -> Detections[Tensor]:
        pieces = images.split(1) if self._cache else [images]
        outputs = [self._run(self.network, piece) for piece in pieces]
        classes = len(self.card.classes)
        scores = torch.cat([_scores(output.logits, classes) for output in outputs]).flatten(1)
        scores, places = scores.topk(min(self.card.max_detections, scores.shape[1]), dim=1)
        floors = MIN_SCORE if min_scores is None else min_scores.clamp(min=MIN_SCORE)[places % classes]
        image, kept = rows_where(scores > floors).unbind(1)

        def of_kept(per_query: Iterable[Tensor]) -> Tensor:
            return torch.cat(list(per_query))[image, places[image, kept] // classes]

        boxes = of_kept(_boxes(output, images) for output in outputs)
        detections = Detections(image, boxes, scores[image, kept], places[image, kept] % classes)
        if boxes_only:
            return detections
        if self.attributes:
            logits = self.attributes(of_kept(map(_query_features, outputs)))
            detections = replace(detections, attributes=logits.sigmoid())
        if self.spec.own_masks:
            return with_masks(detections, of_kept(output.pred_masks for output in outputs), extent_of(images))
        return self.segmenter(images, detections) if self.segmenter else detections

    def losses(self, images: Tensor, targets: Targets) -> Losses:
        """The checkpoint's own terms, each summed over the decoder's layers."""
        losses: Losses = {}
        for part, part_targets in self._unpadded(images, targets):
            for name, loss in self._losses(part, part_targets).items():
                losses[name] = losses.get(name, 0) + loss * len(part) / len(images)
        return losses

    @property
    def may_refine_boxes(self) -> bool:
        return self.card.masks

    def rate_shares(self) -> dict[Tensor, float]:
        parameters = dict(self.network.named_parameters()) if self.spec.pretrained else {}
        shares = {parameter: BACKBONE_RATE for name, parameter in parameters.items() if "backbone" in name}
        fast = [parameter for name, parameter in parameters.items() if name in self._by_class]
        fast += self.attributes.parameters() if self.attributes else ()
        return shares | dict.fromkeys(fast, CLASS_RATE)

    def class_rows(self) -> dict[str, ClassRows]:
        return {f"network.{name}": ClassRows() for name in self._by_class}

    def _unpadded(self, images: Tensor, targets: Targets) -> Iterator[tuple[Tensor, Targets]]:
        """The batch in parts of one size, with or without masks. The trunk's cache takes images singly."""
        parts = defaultdict(list)
        lacks_masks = _lacks_masks(targets).tolist()
        for row, (width, height) in enumerate(targets.sizes.long().tolist()):
            parts[width, height, self.spec.own_masks and lacks_masks[row], row if self._cache else 0].append(row)
        for (width, height, *_), rows in parts.items():
            yield images[rows, :, :height, :width], targets.of_images(rows)

    def _run(self, network: Any, images: Tensor, **options: Any) -> Any:
        with trunk.cached(network, images, self._cache) if self._cache else nullcontext():
            return network(pixel_values=(images - self.mean) / self.std, **options)

    def _losses(self, images: Tensor, targets: Targets) -> Losses:
        try:
            with sparing_unknown(self.network, targets, extent_of(images)):
                output = self._run(self.network, images, labels=list(self._labels(images, targets)))
        except ValueError:  # the matcher refuses what is not finite, and the loop must hear of that as a loss
            output = self._run(self.network, images)
            overflow = (output.logits.sum() + output.pred_boxes.sum()).float()
            if overflow.isfinite():
                raise
            return {"matching": overflow}
        losses = _weighted_terms(output.loss, output.loss_dict)
        if self.spec.own_masks and _lacks_masks(targets).any():
            losses["mask"] = 0 * losses["mask"]
        if self.attributes:
            scores = _scores(output.logits, len(self.card.classes)).amax(dim=2)
            by_image = zip(scores, _boxes(output, images), targets.boxes, strict=True)
            queries = torch.stack([_best_queries(*one_image)[0] for one_image in by_image])
            features = _query_features(output).take_along_dim(queries[..., None], dim=1).flatten(0, 1)
            losses["attributes"] = self.attributes.loss(
                features, targets, targets.rows.flatten(), targets.valid.flatten()
            )
        return losses

    def _labels(self, images: Tensor, targets: Targets) -> Iterator[dict[str, Tensor]]:
        extent = extent_of(images)
        for row, valid in enumerate(targets.valid):
            boxes = box_convert(targets.boxes[row, valid] / extent.repeat(2), "xyxy", "cxcywh")
            labels = {"class_labels": targets.classes[row, valid], "boxes": boxes}
            if self.spec.own_masks:
                gt_idxs = valid.nonzero()[:, 0]
                whole = torch.cat([0 * extent, extent]).expand(len(gt_idxs), 4)
                labels["masks"] = targets.masks_in(torch.full_like(gt_idxs, row), gt_idxs, whole, images.shape[3] // 2)
            yield labels


def _scores(logits: Tensor, classes: int) -> Tensor:
    """The original DETR has a softmax with a class for nothing. Its successors have a sigmoid a class."""
    return logits.float().softmax(dim=2)[..., :classes] if logits.shape[2] > classes else logits.float().sigmoid()


def _boxes(output: Any, images: Tensor) -> Tensor:
    return box_convert(output.pred_boxes.float(), "cxcywh", "xyxy") * extent_of(images).repeat(2)


def _lacks_masks(targets: Targets) -> Tensor:
    """By image: whether any of its objects has only a box."""
    return (targets.valid & ~targets.objects.has_mask[targets.rows]).any(dim=1)


def _query_features(output: Any) -> Tensor:
    """Some families put other tokens before the queries."""
    return output.last_hidden_state[:, -output.logits.shape[1] :]


@torch.no_grad()
def _best_queries(scores: Tensor, boxes: Tensor, gt_boxes: Tensor) -> tuple[Tensor, Tensor]:
    """For each of an image's objects: the query that finds it best, and their IoU."""
    iou = box_iou(gt_boxes, boxes).nan_to_num()
    queries = (iou**2 * scores.sqrt()).argmax(dim=1)
    return queries, iou.gather(1, queries[:, None])[:, 0]


def _weighted_terms(total: Tensor, terms: Losses) -> Losses:
    """The families keep their terms' weights in no common place, but each is the total's derivative by its term."""
    terms = {name: term for name, term in terms.items() if term.requires_grad}
    if not terms:
        return {"total": total.float()}
    weights = torch.autograd.grad(total.sum(), list(terms.values()), retain_graph=True, materialize_grads=True)
    losses: Losses = {}
    for (name, term), weight in zip(terms.items(), weights, strict=True):
        kind = name.removeprefix("loss_").partition("_")[0]  # `loss_giou_aux_3` is `giou`
        losses[kind] = losses.get(kind, 0) + (weight * term).sum().float()
    return losses

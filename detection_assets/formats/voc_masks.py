"""Pascal VOC's `SegmentationObject` maps, whose classes are in the XML or in `SegmentationClass`."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from detection_assets.datasets.images import UnreadableImage
from detection_assets.formats.mask_images import VOC_VOID, WHITE, masks_by_value, read_mask_image, value_name
from detection_assets.geometry import rle
from detection_assets.geometry.boxes import box_iou

_NO_OBJECT = (0, WHITE, VOC_VOID)


class Segments(NamedTuple):
    size: tuple[int, int]  # width, height
    masks: list[str]
    class_names: list[str | None]


def read_segments(object_file: str, class_file: str | None, names: Mapping[int, str], *, numbered: bool) -> Segments:
    """With `numbered`, a class that `names` lacks goes by its value."""
    objects = read_mask_image(object_file)
    width, height = objects.size
    try:
        masks = [mask for value, mask in masks_by_value(objects.values).items() if value not in _NO_OBJECT]
    except ValueError as error:
        raise UnreadableImage(object_file, str(error)) from None
    if not class_file:
        return Segments(objects.size, masks, [None] * len(masks))
    classes = read_mask_image(class_file)
    if classes.size != objects.size:
        raise UnreadableImage(class_file, f"its size differs from that of {object_file}")
    no_class = [value for value in _NO_OBJECT if value != WHITE or WHITE not in names]
    class_names: list[str | None] = []
    for mask in masks:
        crop, left, top = rle.to_crop(mask, height, width)
        under = classes.values[top : top + crop.shape[0], left : left + crop.shape[1]][crop]
        values, counts = np.unique(under[~np.isin(under, no_class)], return_counts=True)
        if len(values):
            value = int(values[counts.argmax()])
            class_names.append(names.get(value, value_name(value) if numbered else None))
        else:
            class_names.append(None)
    return Segments(objects.size, masks, class_names)


def match_boxes(segments: Segments, boxes: Sequence[Sequence[float]]) -> dict[int, int]:
    """The mask of each box that has one, by position. Not every exporter numbers them in the XML's order."""
    if not segments.masks or not boxes:
        return {}
    from scipy.optimize import linear_sum_assignment

    extents, _ = rle.measure([rle.as_coco(mask, *segments.size[::-1]) for mask in segments.masks])
    iou = box_iou(np.array(boxes, float)[:, None], extents[None])
    rows, columns = linear_sum_assignment(iou, maximize=True)
    return {row: column for row, column in zip(rows.tolist(), columns.tolist(), strict=True) if iou[row, column] > 0.1}

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from pycocotools import mask as oracle

from detection_assets.geometry import rle
from detection_assets.geometry.boxes import box_iou
from detection_assets.geometry.outlines import outline
from detection_assets_tests.support import encoded, pixels

masks = arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=14))


def from_text(text, height, width, read=rle.from_runs):
    return read(*rle.parse_runs(text, height * width), height, width)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2 2", [[0, 1, 0], [1, 0, 0]]),
        ("6 1", [[0, 0, 0], [0, 0, 1]]),
        ("1 6", [[1, 1, 1], [1, 1, 1]]),
        ("5 1  1 1", [[1, 0, 1], [0, 0, 0]]),
        ("1 2 2 2 4 0", [[1, 1, 0], [1, 0, 0]]),
    ],
)
def test_runs_are_one_based_and_column_major(text, expected):
    assert from_text(text, 2, 3) == encoded(expected)


def test_row_major_runs():
    assert pixels(from_text("2 3", 2, 3, rle.from_row_major_runs), 2, 3).tolist() == [[0, 1, 1], [1, 0, 0]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("6 2", "passes the last"),
        ("0 1", "0-based"),
        ("1 2 3", "odd count"),
        ("0`0b1", "compressed COCO"),
        ("1 -2", "negative"),
        ("1.5 2", "whole numbers"),
        ("2 9223372036854775807", "passes the last"),
        ("1 99999999999999999999999", "passes the last"),
    ],
)
def test_bad_runs_name_their_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        rle.parse_runs(text, 6)


def test_one_pixel_has_a_half_open_box():
    boxes, areas = rle.measure([rle.as_coco(from_text("39 1", 7, 9), 7, 9)])
    assert boxes.tolist() == [[5, 3, 6, 4]]
    assert areas.tolist() == [1]


@given(masks)
def test_encoding_and_measures_equal_plain_numpy(mask):
    text = rle.from_crop(mask, 0, 0, *mask.shape)
    assert text == encoded(mask)
    counts = rle.to_counts(text)
    assert (np.repeat(np.arange(len(counts)) % 2, counts) == mask.ravel(order="F")).all()
    if mask.any():
        rows, columns = np.nonzero(mask)
        box, area = rle.measure([rle.as_coco(text, *mask.shape)])
        assert box.tolist() == [[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]]
        assert area == mask.sum()
        assert from_text(rle.format_runs(text), *mask.shape) == text


@given(masks, st.integers(1, 30), st.integers(1, 30))
def test_resizing_on_runs_equals_resizing_pixels(mask, height, width):
    rows, columns = (
        ((np.arange(new) + 0.5) * old / new).astype(int) for new, old in zip((height, width), mask.shape, strict=True)
    )
    assert rle.resize(encoded(mask), *mask.shape, height, width) == encoded(mask[np.ix_(rows, columns)])


@given(st.text(max_size=20))
def test_any_text_is_a_mask_or_a_value_error(text):
    for decode in (lambda: from_text(text, 4, 5), lambda: rle.from_counts(rle.to_counts(text), 4, 5)):
        try:
            mask = decode()
        except ValueError:
            continue
        assert rle.to_counts(mask).sum() == 20


@given(masks.filter(np.any))
def test_an_outline_fills_to_its_mask_with_holes_and_pieces(mask):
    points = outline(encoded(mask), *mask.shape)
    assert (oracle.decode(oracle.frPyObjects([points.ravel().tolist()], *mask.shape))[..., 0] == mask).all()


def test_a_huge_mask_is_never_drawn():
    tracemalloc.start()
    mask = from_text("1 60000000", 12_000, 10_000)
    small = rle.sample_window(mask, 12_000, (0, 0, 10_000, 12_000), (2, 4))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert small.tolist() == [[True, True, False, False]] * 2
    assert peak < 1_000_000


def test_pasting_stretches_and_clips():
    expected = np.zeros((6, 8))
    expected[0:3, 2:5] = 1
    assert rle.paste(np.ones((28, 28), np.float32), (2, -2, 5, 3), 6, 8) == encoded(expected)
    assert rle.paste(np.ones((28, 28), np.float32), (20, 20, 25, 23), 6, 8) == encoded(np.zeros((6, 8)))


@given(arrays(float, (2, 4), elements=st.integers(1, 20)))
def test_box_iou_equals_pycocotools(xywh):
    xyxy = np.concatenate([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]], axis=1)
    assert box_iou(xyxy[0], xyxy[1]) == pytest.approx(oracle.iou(xywh[:1], xywh[1:], [0])[0, 0])

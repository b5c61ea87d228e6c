import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from detection_assets.geometry.pieces import pieces
from detection_assets.geometry.rings import rotated_envelope
from detection_assets.geometry.turning import turn_box, turn_mask
from detection_assets_tests.exports import HEIGHT, WIDTH, any_box, any_mask
from detection_assets_tests.support import encoded, pixels


@given(any_mask.filter(np.any), st.integers(1, 8))
def test_labels_turn_as_pillow_turns_the_photo(mask, orientation):
    stored = Image.fromarray(mask)
    stored.getexif()[0x0112] = orientation
    upright = ImageOps.exif_transpose(stored)
    assert turn_mask(encoded(mask), orientation, HEIGHT, WIDTH) == encoded(np.asarray(upright))
    assert tuple(turn_box(np.array(stored.getbbox()), orientation, HEIGHT, WIDTH)) == upright.getbbox()


@given(any_box, st.floats(-360, 360))
def test_an_envelope_keeps_the_centre_and_has_the_projected_sides(box, degrees):
    x1, y1, x2, y2 = rotated_envelope(box, degrees)
    cos = abs(math.cos(math.radians(degrees)))
    sin = abs(math.sin(math.radians(degrees)))
    width = box[2] - box[0]
    height = box[3] - box[1]
    assert (x1 + x2, y1 + y2) == pytest.approx((box[0] + box[2], box[1] + box[3]))
    assert (x2 - x1, y2 - y1) == pytest.approx((width * cos + height * sin, width * sin + height * cos))


def test_pixels_that_touch_at_a_corner_are_one_piece():
    found = pieces(encoded(np.array([[1, 0, 0, 1], [0, 1, 0, 0]])), 2, 4, limit=2)
    assert [np.argwhere(pixels(piece, 2, 4)).tolist() for piece in found] == [[[0, 0], [1, 1]], [[0, 3]]]


@given(any_mask.filter(np.any))
def test_the_pieces_cover_the_mask_once(mask):
    found = pieces(encoded(mask), HEIGHT, WIDTH, limit=100)
    assert np.array_equal(sum(pixels(piece, HEIGHT, WIDTH) for piece in found), mask)

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

from detection_assets.geometry.boxes import XYXY
from detection_assets.geometry.framing import Framing
from detection_assets.inference.detections import detect, load_pictures
from detection_assets.models.detections import Detections
from detection_assets.settings.card import read_network_card
from detection_assets.training.image_cache import SHARDS
from detection_assets.training.train_set import TrainSet
from detection_assets_tests.models.builders import card
from detection_assets_tests.support import pixels, stages_for


def test_the_views_of_a_wide_image_and_a_small_one():
    assert Framing(64, 128).views(300, 100) == [
        ((0, 0, 300, 100), (64, 21)),
        *[((left, 0, left + 128, 100), (64, 50)) for left in (0, 86, 172)],
    ]
    assert Framing(64, 64).views(40, 20) == [((0, 0, 40, 20), (40, 20))]


@given(st.integers(1, 3000), st.integers(32, 700), st.floats(0.01, 0.5))
def test_tiles_cover_the_image_and_overlap_enough(width, tile, overlap):
    spans = [(window[0], window[2]) for window, _ in Framing(64, tile, overlap).views(width, 1)][width > tile :]
    assert (spans[0][0], spans[-1][1]) == (0, width)
    assert all(end - start >= overlap * tile for (_, end), (start, _) in itertools.pairwise(spans))


def white_boxes(images, min_scores):
    """A perfect detector of white rectangles."""
    rows = [
        (number, xs.start, ys.start, xs.stop, ys.stop)
        for number, image in enumerate(images)
        for ys, xs in ndimage.find_objects(ndimage.label(image[..., 0] > 127)[0])
    ]
    rows = np.array(rows).reshape(-1, 5)
    boxes, count = rows[:, 1:].astype(float), len(rows)
    return Detections(rows[:, 0], boxes, np.ones(count), np.zeros(count, int), np.ones((count, 28, 28)), boxes)


@pytest.mark.parametrize("seed", range(5))
def test_each_object_is_found_once_wherever_the_tiles_cut_it(seed):
    random, image, boxes = np.random.default_rng(seed), np.zeros((384, 512), np.uint8), [[16, 272, 400, 352]]
    for y in range(0, 240, 40):
        for x in range(0, 480, 40):
            left, top, width, height = random.integers([x, y, 3, 3], [x + 12, y + 12, 26, 26]).tolist()
            boxes.append([left, top, left + width, top + height])
    for x1, y1, x2, y2 in boxes:
        image[y1:y2, x1:x2] = 255
    Image.fromarray(image).save("a.png")
    own = card(size=128, tile=128)
    found = detect(own, white_boxes, next(load_pictures(["a"], ["a.png"], own.framing)), {"a": 0.6})
    assert sorted(found[XYXY].to_numpy().tolist()) == sorted(boxes)
    assert np.array_equal(sum(pixels(mask, 384, 512) for mask in found.rle)[:256], image[:256] // 255)


def test_training_tiles_hold_the_original_pixels_and_their_objects(tmp_path, shapes):
    stages = stages_for(tmp_path, shapes, tile=96, image_size=None)
    targets, train = stages.targets().artifact, stages.dataset.dataset().split("train")
    train_set = TrainSet(
        read_network_card(targets.folder), targets.folder, train.images, stages.dataset.cache.memos / SHARDS
    )
    views = targets.table("views").merge(train.images, on="content_hash", how="left")
    assert set(views.split) == {"train"}
    tiles = views[(views.right - views.left == 96) & (views.objects > 0)]
    assert len(tiles) > len(train.images)
    for tile in tiles[:20].itertuples():
        batch, window = train_set.batch([tile.Index]), (tile.left, tile.top, tile.right, tile.bottom)
        assert np.array_equal(batch.images[0], Image.open(tile.path).convert("RGB").crop(window))
        whole = train.instances.loc[train.instances.image_id == tile.image_id, XYXY].to_numpy() - window[:2] * 2
        assert all(box in whole.clip(0, 96).tolist() for box in batch.boxes[0].tolist())

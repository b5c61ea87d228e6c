import numpy as np
import pytest

from detection_assets.settings.card import PAD_VALUE, ModelCard
from detection_assets.training.image_cache import SHARDS
from detection_assets.training.train_set import TrainSet
from detection_assets_tests.exports import HEIGHT, NUT, WIDTH, coco_set, filled, xywh
from detection_assets_tests.support import encoded, stages_for

REGION = (30, 4, 90, 60)
RING = filled(REGION) & ~filled((60, 20, 70, 30))


def first_image(folder, annotations):
    coco_set(folder / "data", annotations)
    stages = stages_for(folder, folder / "data", image_size=WIDTH)
    targets = stages.targets()
    card = ModelCard.model_validate_json((targets.artifact.folder / "card.json").read_text())
    train_set = TrainSet(card, targets.artifact.folder, targets.train.images(), stages.dataset.cache.memos / SHARDS)
    return train_set.batch([0]), np.array(train_set.pixels[0])


@pytest.mark.parametrize(
    ("crowd", "region"),
    [
        ({"bbox": xywh(REGION)}, filled(REGION)),
        ({"segmentation": {"size": [HEIGHT, WIDTH], "counts": encoded(RING)}}, RING),
    ],
    ids=["box", "mask"],
)
def test_a_crowd_is_hidden_from_training_but_the_objects_in_it_are_not(tmp_path, crowd, region):
    batch, expected = first_image(tmp_path, [{"bbox": xywh(NUT)}, crowd | {"iscrowd": 1}])
    expected[region & ~filled(NUT)] = PAD_VALUE
    assert np.array_equal(batch.images[0, :HEIGHT], expected)
    assert batch.boxes[batch.valid].tolist() == [list(NUT)]

import json
import subprocess

import pytest
import torch

from detection_assets.settings.card import read_network_card
from detection_assets.training import ranks
from detection_assets.training.feed import Feed
from detection_assets.training.image_cache import SHARDS
from detection_assets.training.train_set import TrainSet
from detection_assets_tests.support import (
    command,
    materialise_command,
    stages_for,
    write,
)


@pytest.mark.usefixtures("plugins")
def test_two_ranks_learn_what_one_does_and_count_each_val_image_once(tmp_path, shapes):
    """With no random augmentation and no batch statistics, only rounding tells the two apart."""
    model = {"kind": "centres", "image_size": 128, "epochs": 6, "augment": False, "precision": "float32"}
    models = {"one": model, "two": model | {"devices": 2}}
    write(tmp_path / "detection.yaml", json.dumps({"datasets": {"d": {"path": str(shapes), "models": models}}}))
    subprocess.run(materialise_command("*d/one/model,*d/two/metrics"), check=True)

    def sql(query):
        return [row["value"] for row in json.loads(command("sql", query, "--json").stdout)]

    one, two = (sql(f"SELECT loss AS value FROM epochs WHERE model = '{name}' ORDER BY epoch") for name in models)
    assert two == pytest.approx(one, rel=1e-3)
    [trained] = tmp_path.glob("data/store/artifacts/d/two/model/*/provenance.json")
    training = json.loads(trained.read_text())["training"]
    assert training["val_images_by_rank"] == [5, 4]
    # The ranks' shares of val give the AP that one process then finds on all of it.
    overall = "split = 'val' AND metric = 'coco_box_ap' AND class_name IS NULL AND iou IS NULL"
    assert sql(f"SELECT value FROM metrics WHERE {overall}") == [pytest.approx(training["val_ap"], rel=0.01)]
    assert training["val_ap"] > 0


def test_the_ranks_parts_make_up_the_whole_batch(tmp_path, shapes, monkeypatch):
    stages = stages_for(tmp_path, shapes)
    folder, images = stages.targets().artifact.folder, stages.dataset.dataset().split("train").images
    train_set = TrainSet(read_network_card(folder), folder, images, stages.dataset.cache.memos / SHARDS)

    def part(number, count):
        monkeypatch.setattr(ranks, "number", lambda: number)
        monkeypatch.setattr(ranks, "count", lambda: count)
        return Feed(train_set, 8, torch.device("cpu"), seed=0, fixed_shapes=False)[7].images

    assert torch.equal(torch.stack([part(0, 2), part(1, 2)], dim=1).flatten(0, 1), part(0, 1))

import pytest
import torch

from detection_assets.evaluation.scoring import look_up
from detection_assets.settings.card import ModelCard
from detection_assets.training import ranks
from detection_assets.training.feed import Feed
from detection_assets.training.train_set import TrainSet
from detection_assets_tests.support import run_data, run_model, stages_for, write_project


def test_two_ranks_learn_as_one_does_and_count_each_val_image_once(tmp_path, shapes, trained):
    model = trained.settings.models["grid"].model_dump(mode="json") | {"devices": 2}
    data = write_project(tmp_path, path=str(shapes), models={"grid": model})
    run_data(data)
    made = run_model(data)
    one, two = (each.current("grid/model").facts["val_ap"] for each in (trained, data))
    assert two > 0.7 * one > 0.1
    # The ranks' shares of val give the AP that one process then finds on all of it.
    assert two == pytest.approx(
        look_up(made["metrics"].table("metrics").query("split == 'val'"), "coco_box_ap"), abs=2e-3
    )
    assert made["model"].facts["val_images_by_rank"] == [5, 4]


def test_the_ranks_parts_make_up_the_whole_batch(tmp_path, shapes, monkeypatch):
    stages = stages_for(tmp_path, shapes)
    folder, images = stages.targets().folder, stages.data.dataset().split("train").images
    train_set = TrainSet(ModelCard.read(folder), folder, images, stages.data.cache("shards"))

    def part(number, count):
        monkeypatch.setattr(ranks, "number", lambda: number)
        monkeypatch.setattr(ranks, "count", lambda: count)
        return Feed(train_set, 8, torch.device("cpu"), fixed_shapes=False)[7].images

    assert torch.equal(torch.stack([part(0, 2), part(1, 2)], dim=1).flatten(0, 1), part(0, 1))

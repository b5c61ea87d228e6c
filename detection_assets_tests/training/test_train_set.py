import numpy as np

from detection_assets.pipeline.model import ModelPipeline
from detection_assets.settings.card import read_network_card
from detection_assets.training.image_cache import SHARDS
from detection_assets.training.train_set import TrainSet
from detection_assets_tests.support import TINY, run_data, voc_image, voc_object, write_project


def test_an_empty_image_of_a_partial_source_gives_up_most_turns(tmp_path):
    for number in range(20):
        voc_image(tmp_path / "cats", f"c{number}", voc_object("cat") if number % 2 else "")
        voc_image(tmp_path / "both", f"b{number}", voc_object("cat") + voc_object("dog", (21, 1, 30, 10)))
    sources = [{"path": "cats", "split": "train"}, {"path": "both"}]
    data = write_project(tmp_path, sources=sources, models={"m": TINY})
    run_data(data)
    targets = ModelPipeline(data, "m").targets()
    folder = targets.artifact.folder
    train_set = TrainSet(read_network_card(folder), folder, targets.train.images(), data.cache.memos / SHARDS)

    is_empty = ~train_set.batch(range(len(train_set))).valid.any(dim=1).numpy()
    epochs = np.array([train_set.epoch_views(epoch) for epoch in range(200)])
    turns = np.bincount(epochs.ravel())
    assert epochs.shape[1] == len(train_set)
    assert all(set(np.flatnonzero(~is_empty)) <= set(epoch) for epoch in epochs)
    assert 0.1 < turns[is_empty].mean() / turns[~is_empty].mean() < 0.2

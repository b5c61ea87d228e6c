"""On BCCD: how well the report's suspects find spoilt labels, and how soon a warm start matches a cold one."""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.common import prepare, project, real_data
from detection_assets.evaluation import analysis
from detection_assets.evaluation.scoring import Scoring
from detection_assets.formats.registry import write_dataset
from detection_assets.geometry.boxes import XYXY, box_iou
from detection_assets.pipeline.champion import promote_best
from detection_assets.pipeline.model import ModelPipeline


def trained(folder, dataset, name, model):
    write_dataset(dataset, folder / name, "voc")
    stages = ModelPipeline(prepare(project(folder, path=name, models={"m": model})), "m")
    stages.model()
    return stages


def suspects(folder, bccd, model):
    """5% of all labels, train's too, are spoilt: half get another class, and half are removed."""
    random, instances = np.random.default_rng(0), bccd.instances.copy()
    spoilt = instances.sample(frac=0.05, random_state=0)
    swapped, removed = spoilt.index[::2], spoilt.index[1::2]
    instances.loc[swapped, "class_name"] = [
        random.choice([name for name in bccd.classes if name != own]) for own in spoilt.class_name[::2]
    ]
    stages = trained(folder, replace(bccd, instances=instances.drop(removed)), "spoilt", model)
    evaluation = stages.metrics()
    thresholds = evaluation.artifact.facts.score_thresholds
    ranked = []
    for subset in (evaluation.val, evaluation.test):
        eval_set = evaluation.predictions.eval_set(subset.load())
        for row in analysis.suspects(Scoring(eval_set, thresholds)).itertuples():
            own = spoilt.loc[spoilt.image_id == row.image_id, XYXY].to_numpy()
            ranked.append(
                (row.suspicion, row.score, (box_iou(own, np.array([row.x1, row.y1, row.x2, row.y2])) >= 0.5).any())
            )
    right = [hit for *_, hit in sorted(ranked, reverse=True)]
    total = spoilt.image_id.isin(bccd.split("val", "test").images.image_id).sum()
    print(
        f"suspects: precision {np.mean(right[:50]):.0%} in the report's 50; "
        f"all {len(right)} hold {sum(right)} of {total} spoilt labels"
    )


def warm_start(folder, bccd, model):
    """The champion trains on five sixths of train; then the rest arrives."""
    late = bccd.split("train").images.image_id[::6]
    stages = trained(folder, bccd.of_images(bccd.images[~bccd.images.image_id.isin(late)]), "before", model)
    stages.export(), promote_best(stages.dataset)
    stages = trained(folder, bccd, "after", model)
    warm = stages.current_model().artifact.table("epochs")
    cold = stages.model(force=True).artifact.table("epochs")
    print(
        f"cold: val AP {cold.val_ap.max():.3f} in {cold.seconds.sum():.0f} s; warm by epoch: "
        f"{warm.val_ap.round(3).tolist()}"
    )
    reached = warm.seconds.cumsum()[warm.val_ap >= cold.val_ap.max()]
    share = (reached.min() if len(reached) else warm.seconds.sum()) / cold.seconds.sum()
    print(f"the warm start {'reaches it' if len(reached) else 'ends short of it'} after {share:.0%} of that time")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--image-size", type=int, default=256)
    model = vars(parser.parse_args())
    for study in (suspects, warm_start):
        with tempfile.TemporaryDirectory() as name:
            study(Path(name), prepare(project(Path(name, "given"), path=real_data() / "bccd")).dataset(), model)

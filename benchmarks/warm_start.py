"""On BCCD: how soon a warm start matches a cold one."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.common import prepare, project, real_data
from detection_assets.formats.registry import write_dataset
from detection_assets.pipeline.champion import promote_best
from detection_assets.pipeline.model import ModelPipeline


def trained(folder, dataset, name, model):
    write_dataset(dataset, folder / name, "voc")
    stages = ModelPipeline(prepare(project(folder, path=name, models={"m": model})), "m")
    stages.model()
    return stages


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
    with tempfile.TemporaryDirectory() as name:
        warm_start(Path(name), prepare(project(Path(name, "given"), path=real_data() / "bccd")).dataset(), model)

"""Search, tiles, fusion and two ranks beside the default model on BCCD's test split, with paired 95% intervals."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.common import materialise, measured, project, real_data
from detection_assets.evaluation.bootstrap import compare
from detection_assets.evaluation.matching import match
from detection_assets.pipeline.model import ModelPipeline

DEFAULT = {"minutes": 0.6}
SPACE = {"learning_rate": {"min": 0.002, "max": 0.02, "log": True}, "image_size": [256, 320, 416], "batch_size": [4, 8]}
# Each model's settings, and the model that it is compared with.
MODELS = {
    "default": (DEFAULT, None),
    "searched": (DEFAULT | {"search": {"space": SPACE, "trials": 6}}, "default"),
    "tiled": (DEFAULT | {"tile": 320}, "default"),
    "tta": (DEFAULT | {"tta": True}, "default"),
    "ensemble": ({"kind": "ensemble", "members": ["default", "searched", "tiled"]}, "default"),
    "one_rank": ({"epochs": 8}, None),
    "two_ranks": ({"epochs": 8, "devices": 2}, "one_rank"),
}


def run(folder):
    data = project(folder, path=real_data() / "bccd", models={name: model for name, (model, _) in MODELS.items()})
    matches = {}
    for name, (_, rival) in MODELS.items():
        seconds, _, _ = measured(*materialise(f"*d/{name}/metrics"))
        stages = ModelPipeline(data, name)
        evaluation = stages.metrics()
        model = evaluation.model
        matches[name] = match(evaluation.predictions.eval_set(evaluation.test.load()))
        gap = compare(matches[name], matches[rival or name])
        against = f", {gap.difference:+.3f} ({gap.low:+.3f} to {gap.high:+.3f}) against {rival}" if rival else ""
        chosen = model.provenance.search.winner if model.provenance.search else getattr(model.card, "weights", "")
        print(
            f"{name}: AP {gap.first:.3f}{against}; "
            f"a run of {seconds:.0f} s, training {model.provenance.seconds:.0f} s; "
            f"{evaluation.predictions.artifact.facts.latency_ms:.0f} ms an image {chosen}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the project")
    with tempfile.TemporaryDirectory() as scratch:
        run(parser.parse_args().keep or Path(scratch))

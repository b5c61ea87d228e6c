"""A seeded simulation of the promotion rule, on synthetic detections."""

import argparse

import numpy as np
import pandas as pd

from detection_assets.datasets.dataset import Dataset
from detection_assets.evaluation import coco
from detection_assets.evaluation.eval_set import EvalSet
from detection_assets.geometry.boxes import XYXY
from detection_assets.release.judge import judge


class World:
    """A val split of three classes and about five objects an image. Images and objects differ in difficulty."""

    def __init__(self, random, images):
        self.random, image = random, np.repeat(np.arange(images), random.poisson(4, images) + 1)
        self.difficulty = random.normal(0, 0.6, images)[image] + random.normal(0, 0.6, len(image))
        corners = random.uniform(0, 900, (len(image), 2))
        instances = pd.DataFrame(np.hstack([corners, corners + 60]), columns=XYXY).assign(
            image_id=image.astype(str), class_name=random.choice(list("abc"), len(image), p=[0.6, 0.3, 0.1])
        )
        instances = instances.assign(area=3600.0, stated_area=np.nan, is_crowd=False, is_difficult=False, rle=None)
        table = pd.DataFrame({"image_id": np.arange(images).astype(str), "width": 1000, "height": 1000})
        self.dataset = Dataset(table, instances, dict.fromkeys("abc"))

    def luck(self):
        return self.random.normal(size=(len(self.difficulty), 8))

    def model(self, skill, luck=None):
        """A detector whose errors are its own, but for the objects' difficulty, which all models share."""
        luck = self.luck() if luck is None else luck
        ease, labels = skill - self.difficulty, self.dataset.instances[["image_id", "class_name", *XYXY]]
        found = labels.assign(score=ease + luck[:, 4])
        found[XYXY] += (luck[:, :4] * 4 * np.exp(-0.3 * ease)[:, None]).clip(-25, 25)
        alarms = labels.assign(score=luck[:, 5] - 1)
        alarms[XYXY] += 100
        return EvalSet(self.dataset, pd.concat([found[ease + luck[:, 6] > -1.5], alarms[luck[:, 7] > 0]]), masks=False)

    def epochs(self, skill, count=15):
        """Equally good epochs, as on a plateau, each sharing most of its luck with the one before."""
        luck = self.luck()
        return [self.model(skill, luck := 0.9 * luck + np.sqrt(1 - 0.9**2) * self.luck()) for _ in range(count)]


def skill_for(gain):
    """The skill whose true AP is `gain` above that of skill 0."""
    world, skills = World(np.random.default_rng(0), 10_000), np.linspace(-0.3, 0.5, 5)
    luck = world.luck()
    aps = np.array([coco.mean_ap(world.model(skill, luck)) for skill in skills])
    return np.interp(np.interp(0, skills, aps) + gain, aps, skills)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=200)
    parser.add_argument("--eval_sets", type=int, default=200)
    parser.add_argument("--resamples", type=int, default=200, help="the pipeline draws 1,000")
    options = parser.parse_args()
    better, worse = skill_for(0.05), skill_for(-0.01)
    worlds = [World(np.random.default_rng([1, eval_set]), options.images) for eval_set in range(options.eval_sets)]

    def wins(challenger, champion, earlier=0):
        return judge(challenger, champion, earlier=earlier, resamples=options.resamples).better

    for name, skill, earlier in (
        ("equal", 0, 0),
        ("5 points better", better, 0),
        ("the same, on night 30", better, 30),
    ):
        share = np.mean([wins(world.model(skill), world.model(0), earlier) for world in worlds])
        print(f"{name}: promoted in {share:.1%}", flush=True)

    flattery = []
    for world in worlds[: options.eval_sets // 2]:
        epochs, champion = world.epochs(0), world.model(0)
        aps = list(map(coco.mean_ap, epochs))
        flattery.append((max(aps) - aps[-1], wins(epochs[np.argmax(aps)], champion), wins(epochs[-1], champion)))
    points, by_best, by_last = np.mean(flattery, axis=0)
    print(
        f"the best of 15 equal epochs gains {100 * points:.1f} points: promoted in {by_best:.1%}, "
        f"and the last in {by_last:.1%}",
        flush=True,
    )

    kept = []
    for world in worlds[: options.eval_sets // 2]:
        champion = world.model(0)
        kept.append(not any(wins(world.model(worse), champion, night) for night in range(30)))
    print(f"after 30 challengers that are 1 point worse, the champion stands in {np.mean(kept):.1%}")

"""Seeded COCO documents with crowds, ties, empty images and absent classes."""

import json

import numpy as np

from detection_assets.evaluation.eval_set import EvalSet
from detection_assets.formats.loading import load_dataset
from detection_assets.formats.results import read_predictions
from detection_assets.settings.datasets import ReadingSettings
from detection_assets_tests.support import encoded, write


def random_case(seed, *, masks=False, attributes=False):
    random = np.random.default_rng(seed)

    side = 200 if masks else 100  # boxes overhang the smaller

    def shape(box):
        x, y, width, height = box = [int(value) for value in box]
        own = {"bbox": box, "area": width * height}
        if masks:
            mask = np.zeros((200, 200))
            mask[y : y + height, x : x + width] = np.tri(height, width, random.integers(width // 2, width))
            own |= {"segmentation": {"size": [200, 200], "counts": encoded(mask)}, "area": int(mask.sum())}
        return own | ({"attribute_ids": np.flatnonzero(random.random(6) < 0.15).tolist()} if attributes else {})

    images = random.permutation(30)[:12].tolist()
    labels, results = [], []
    for image in images:
        for _ in range(random.integers(0, 7)):
            box, category = (
                [*random.integers(2, 7, 2) * 5, *random.choice([10, 20, 40, 110], 2)],
                int(random.integers(4)),
            )
            labels.append(
                {
                    "id": len(labels) + 1,
                    "image_id": image,
                    "category_id": category,
                    "iscrowd": int(random.random() < 0.15),
                    **shape(box),
                }
            )
            for _ in range(random.integers(0, 4)):
                guess = category if random.random() < 0.8 else int(random.integers(5))
                found = shape(box + random.integers(-2, 3, 4) * random.integers(3))
                results.append(
                    {"image_id": image, "category_id": guess, "score": int(random.integers(1, 9)) / 10, **found}
                )
    document = {
        "info": {},
        "images": [{"id": image, "file_name": f"{image}.jpg", "width": side, "height": side} for image in images],
        "categories": [{"id": key, "name": f"c{key}"} for key in range(6)],
        "attributes": [{"id": key, "name": f"a{key}"} for key in range(6)],
        "annotations": labels,
    }
    return document, results


def as_files(folder, document, results):
    return write(folder / "labels/labels.json", json.dumps(document)), write(
        folder / "results.json", json.dumps(results)
    )


def eval_set_of(labels, results, **options):
    dataset, _ = load_dataset(ReadingSettings(path=labels), for_scoring=True)
    return EvalSet(dataset, read_predictions(results, dataset), **options)

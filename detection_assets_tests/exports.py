"""Builders of small synthetic exports, and ways to look at what was read from them."""

import json

import numpy as np
from hypothesis import strategies as st
from PIL import Image

from detection_assets.geometry.boxes import XYXY
from detection_assets_tests.support import encoded, picture, pixels, write

WIDTH, HEIGHT = SIZE = (96, 64)
COUNT = 12  # photos
NUT = (10, 20, 40, 44)
BOLT = (60, 8, 84, 28)
WASHER = (50, 40, 70, 60)

# What an editor or another system does to a text file
RESAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "byte-order mark": lambda text: "\ufeff" + text,
    "blank lines": lambda text: "\n" + text.replace("\n", "\n\n"),
}

any_box = st.tuples(st.integers(0, 46), st.integers(0, 30), st.integers(2, 48), st.integers(2, 32)).map(
    lambda xywh: (xywh[0], xywh[1], xywh[0] + xywh[2], xywh[1] + xywh[3])
)
any_name = st.text('ab é猫,;"<&=', min_size=1, max_size=5).map(lambda text: f"x{text.replace(' ', '_')}")
any_objects = st.lists(st.tuples(any_name, any_box), min_size=1, max_size=4, unique=True)
any_mask = st.lists(any_box, min_size=1, max_size=4).map(
    lambda boxes: np.bitwise_xor.reduce([filled(b) for b in boxes])
)
any_json = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=6,
)


def photo(folder, name="a.png"):
    return picture(folder / name, SIZE)


def write_json(path, document):
    return write(path, json.dumps(document, indent=1))


def xywh(box):
    return [box[0], box[1], box[2] - box[0], box[3] - box[1]]


def corners(box):
    x1, y1, x2, y2 = box
    return [[x1, y1], [x2, y1], [x2, y2], [x1, y2]]


def filled(*boxes):
    mask = np.zeros((HEIGHT, WIDTH), bool)
    for x1, y1, x2, y2 in boxes:
        mask[y1:y2, x1:x2] = True
    return mask


def painted(values_by_box, mode="L", ground=0):
    image = Image.new(mode, SIZE, ground)
    for box, value in values_by_box.items():
        image.paste(value, box)
    return image


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def segmentation(box):
    return {"size": [HEIGHT, WIDTH], "counts": encoded(filled(box))}


def coco_set(root, annotations, *, names=None, categories=None, file="labels.json"):
    """Each photo has the same `annotations`, or those that a function gives for its number. Ids count from 1."""
    names = names or [f"p{number}.png" for number in range(COUNT)]
    images = []
    listed = []
    for number, name in enumerate(names):
        photo(root / "images", name)
        images.append({"id": number + 1, "file_name": name, "width": WIDTH, "height": HEIGHT})
        for each in annotations(number) if callable(annotations) else annotations:
            listed.append({"id": len(listed) + 1, "image_id": number + 1, "category_id": 1} | each)
    categories = categories or [{"id": 1, "name": "nut"}, {"id": 2, "name": "bolt"}]
    return write_json(root / file, {"images": images, "annotations": listed, "categories": categories})


def yolo_row(class_id, box, tail=""):
    x, y, width, height = xywh(box)
    return f"{class_id} {(x + width / 2) / WIDTH} {(y + height / 2) / HEIGHT} {width / WIDTH} {height / HEIGHT}{tail}\n"


def yolo_set(root, names, rows=None):
    for name in names:
        photo(root / "images", f"{name}.png")
        write(root / "labels" / f"{name}.txt", rows or yolo_row(0, NUT))


def objects(dataset):
    """Each object's class and box, in order."""
    boxes = dataset.instances[XYXY].to_numpy(float).round(3).tolist()
    return list(zip(dataset.instances.class_name, map(tuple, boxes), strict=True))


def masks(dataset):
    return [pixels(mask, HEIGHT, WIDTH).astype(bool) for mask in dataset.instances.rle]


def split_counts(dataset):
    return dataset.images.split.value_counts().to_dict()

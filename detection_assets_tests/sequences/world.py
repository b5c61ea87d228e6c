"""A user's project folder, with what only the test knows of it."""

import csv
import hashlib
import io
import itertools
import json
import random
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from detection_assets.pipeline.dataset import DatasetPipeline
from detection_assets.project import load_project
from detection_assets_tests.sequences.stand_ins import COLOURS, Machine
from detection_assets_tests.support import voc_object, write

WIDTH = 64
HEIGHT = 48
FORMATS = ("coco", "rle_csv", "voc")


@dataclass
class Photo:
    picture: int  # what it shows, which only the test knows
    name: str
    labels: list  # (class, x, y, width, height), at the picture's own size
    painted: list  # the same, as they really are
    suffix: str = "png"
    quality: int = 95
    scale: float = 1
    flipped: bool = False

    def encoded(self):
        noise = np.random.default_rng(self.picture).integers(0, 150, (5, 6, 3), np.uint8)
        pixels = np.array(Image.fromarray(noise).resize((WIDTH, HEIGHT), Image.Resampling.BILINEAR))
        for colour, x, y, width, height in self.painted:
            pixels[y : y + height, x : x + width] = 255 * np.eye(3)[COLOURS.index(colour)]
        image = Image.fromarray(pixels).resize(self.size, Image.Resampling.BILINEAR)
        buffer = io.BytesIO()
        (ImageOps.mirror(image) if self.flipped else image).save(
            buffer, "PNG" if self.suffix == "png" else "JPEG", quality=self.quality, subsampling=0
        )
        return buffer.getvalue()

    @property
    def size(self):
        return round(WIDTH * self.scale), round(HEIGHT * self.scale)

    def boxes(self):
        for name, x, y, width, height in self.labels:
            left = WIDTH - x - width if self.flipped else x
            yield name, [round(value * self.scale) for value in (left, y, width, height)]


@dataclass
class World:
    home: Path
    chance: random.Random
    machine: Machine
    name: str = "d"
    label_format: str = "coco"
    class_ids: dict = field(default_factory=lambda: {"red": 1, "green": 2, "blue": 3})
    photos: list = field(default_factory=list)
    unlabelled: list = field(default_factory=list)
    removed: list = field(default_factory=list)
    picture_of: dict = field(default_factory=dict)  # by content hash
    backups: list = field(default_factory=list)
    went_back: bool = False  # to an earlier backup, since the last run
    numbers: itertools.count = field(default_factory=itertools.count)

    def __post_init__(self):
        self.root = self.home / "project"
        models = {"a": {"image_size": 64}}
        self.entry = {"path": "data", "unlabelled": "new", "max_dropped": 0.2, "models": models}
        self.photos = [self.new_photo(COLOURS[:2]) for _ in range(40)]
        # One has no labels, and one has the wrong size in them, so that the settings for those matter.
        self.stray = self.new_photo(COLOURS[:2])
        self.misdeclared = self.photos[0]
        for name in ("weights.safetensors", "checkpoint/config.json", "checkpoint/model.safetensors"):
            write(self.root / name, "0")
        self.add_unlabelled_photo()
        self.save()

    @property
    def store(self):
        return self.root / "store"

    def pipeline(self):
        return DatasetPipeline.open(self.name, load_project(self.root / "detection.yaml"))

    def new_photo(self, colours):
        number = next(self.numbers)
        painted = [
            (self.chance.choice(colours), left + self.chance.randrange(8), self.chance.randrange(24), 18, 20)
            for left in (2, 34)
        ]
        labels = painted[: 1 if self.chance.random() < 0.3 else 2]  # what is left out is a false alarm
        if number % 3 == 0:  # a speck, which some input sizes are too small for
            labels.append((painted[0][0], 27, 2, 6, 6))
        return Photo(number, f"clip{number % 25}_{number}", labels, painted)

    def add_unlabelled_photo(self):
        photo = self.new_photo(COLOURS[:2])
        self.unlabelled.append(photo)
        write(self.root / "new" / f"{photo.name}.png", photo.encoded())

    def save(self):
        """Write what has changed, as an editor would."""
        files = {f"images/{photo.name}.{photo.suffix}": photo for photo in [*self.photos, self.stray]}
        contents = {name: photo.encoded() for name, photo in files.items()}
        self.picture_of |= {content_hash(contents[name]): photo.picture for name, photo in files.items()}
        contents |= {"coco": self._coco, "rle_csv": self._csv, "voc": self._voc}[self.label_format]()
        folder = self.root / "data"
        for path in [path for path in folder.rglob("*") if path.is_file()]:
            if path.relative_to(folder).as_posix() not in contents:
                path.unlink()
        for name, content in contents.items():
            if not ((folder / name).exists() and (folder / name).read_bytes() == content):
                write(folder / name, content)
        write(self.root / "detection.yaml", json.dumps({"output": "store", "datasets": {self.name: self.entry}}))

    def _declared_size(self, photo):
        return [side + 8 if photo is self.misdeclared else side for side in photo.size]

    def _coco(self):
        document = {
            "images": [],
            "annotations": [],
            "categories": [{"id": key, "name": name} for name, key in self.present_ids().items()],
            "attributes": [{"id": 5, "name": "wide"}],
        }
        for number, photo in enumerate(self.photos, 1):
            width, height = self._declared_size(photo)
            document["images"].append(
                {"id": number, "file_name": f"{photo.name}.{photo.suffix}", "width": width, "height": height}
            )
            for name, (x, y, w, h) in photo.boxes():
                document["annotations"].append(
                    {"image_id": number, "category_id": self.class_ids[name], "bbox": [x, y, w, h]}
                    | {"segmentation": [[x, y, x + w, y, x + w, y + h, x, y + h]], "attribute_ids": [5]}
                )
        return {"labels.json": json.dumps(document).encode()}

    def _csv(self):
        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow(["ImageId", "EncodedPixels", "Width", "Height", "ClassId"])
        for photo in self.photos:
            width, height = self._declared_size(photo)
            for name, (x, y, w, h) in photo.boxes():
                runs = " ".join(f"{column * height + y + 1} {h}" for column in range(x, x + w))
                writer.writerow([photo.name, runs, width, height, self.class_ids[name]])
        categories = [{"id": key, "name": name} for name, key in self.present_ids().items()]
        return {
            "labels.csv": text.getvalue().encode(),
            "label_descriptions.json": json.dumps({"categories": categories}).encode(),
        }

    def _voc(self):
        files = {}
        for photo in self.photos:
            objects = "".join(voc_object(name, (x + 1, y + 1, x + w, y + h)) for name, (x, y, w, h) in photo.boxes())
            size = "<size><width>{}</width><height>{}</height></size>".format(*self._declared_size(photo))
            files[f"labels/{photo.name}.xml"] = f"<annotation>{size}{objects}</annotation>".encode()
        return files

    def present_ids(self):
        present = {label[0] for photo in self.photos for label in photo.labels}
        return {name: key for name, key in self.class_ids.items() if name in present}

    def photo_in(self, split):
        """A photo that the last run put in a split."""
        images = self.pipeline().splits().load().split(split).images
        pictures = set(images.content_hash.map(self.picture_of))
        return self.chance.choice([photo for photo in self.photos if photo.picture in pictures] or self.photos)

    def some_photos(self):
        return self.chance.sample(self.photos, self.chance.choice([1, 10, len(self.photos)]))


def content_hash(content):
    return hashlib.sha256(content).hexdigest()[:32]

"""Quick, repeatable stand-ins for training, engines and pages. What each gives depends on all that it was given."""

import hashlib
import importlib
import json
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pandas as pd
from PIL import Image
from scipy import ndimage

from detection_assets.datasets.images import load_whole
from detection_assets.geometry import rle
from detection_assets.geometry.framing import Resize
from detection_assets.inference.fusion import fuse
from detection_assets.models.detections import Detections
from detection_assets.models.huggingface.checkpoint import CheckpointSpec
from detection_assets.release.parity import Parity
from detection_assets.settings.search import SearchResult, SearchTrial
from detection_assets.training.checkpoints import Epoch
from detection_assets.training.progress import write_epochs
from detection_assets.training.summary import TrainingSummary
from detection_assets.training.train_set import TrainSet

COLOURS = ("red", "green", "blue")
PLACEMENT = {"device", "devices"}


@dataclass
class Machine:
    """What the stand-ins take the machine to be, and what they have been asked to do."""

    gpu: bool = False
    torch_version: int = 1
    trainings: list = field(default_factory=list)


def digest(*values):
    def plain(value):
        if isinstance(value, pd.DataFrame):
            return value.to_json(orient="values", date_format="iso")
        return hashlib.md5(value.tobytes()).hexdigest() if isinstance(value, np.ndarray) else repr(value)

    return hashlib.md5(json.dumps(values, default=plain).encode()).hexdigest()


def labels_digest(dataset):
    """Whatever the images' names and order."""
    objects = dataset.of_images(dataset.images).objects_with_images()[
        ["content_hash", "class_name", "x1", "y1", "x2", "y2", "area"]
    ]
    return digest(sorted(objects.to_numpy().tolist()), sorted(dataset.images.content_hash))


def settings_seen(settings):
    """With each local file's text in place of its path."""
    files = {name: [path.read_text() for path in paths] for name, paths in settings.local_files().items()}
    if settings.start_from:
        files["start_from"] = digest(read_weights(settings.start_from))
    return settings.model_dump(mode="json", exclude=PLACEMENT) | files


def read_weights(folder, name="weights"):
    return json.loads((folder / f"{name}.safetensors").read_bytes())


@contextmanager
def standing_in(machine):
    def fit(job, folder, *_):
        machine.trainings.append(job)
        train_set = TrainSet(job.card, job.targets, job.images, job.shards)
        batch = train_set.batch(range(len(train_set)))
        parent = read_weights(job.start) if job.start else {"photos": []}
        weights = {
            "settings": settings_seen(job.settings),
            "photos": sorted({*job.images.content_hash, *parent["photos"]}),
            "train": sorted(job.images.content_hash),
            "objects": int(batch.valid.sum()),
            "val": labels_digest(job.val),
            "learnt": digest([tensor.numpy() for tensor in batch], job.card, parent, job.new_share),
        }
        (folder / "weights.safetensors").write_text(json.dumps(weights))
        if digest(weights) < "8":
            (folder / "last.safetensors").write_text(json.dumps(weights | {"epoch": "last"}))
        job.card.write(folder)
        write_epochs(folder / "epochs.parquet", [Epoch(epoch=1, seconds=1, images_per_second=1, loss=1, val_ap=0.5)])
        figures = dict.fromkeys(["epochs", "best_epoch", "val_ap", "seconds", "batch_size", "parameters"], 1)
        return TrainingSummary(**figures, val_images_by_rank=[1], hardware="none")

    def search(job):
        seen = digest(
            settings_seen(job.settings), labels_digest(job.train), job.val and labels_digest(job.val), job.gpu
        )
        trial = SearchTrial(trial=1, changes={"seed": 7}, outcome=seen, ap=0.5, seconds=1)
        return SearchResult(winner=trial.changes, trials=[trial], folds=job.settings.search.folds)

    def trace_graph(card, path):
        path.write_text(digest(card, machine.torch_version))

    def describe(checkpoint, pretrained, image_size):
        config = {"text": Path(checkpoint, "config.json").read_text() if Path(checkpoint).is_dir() else checkpoint}
        return CheckpointSpec(config=config, mean=[0], std=[1], pretrained=pretrained), image_size or 64, Resize(1)

    def probe(*given):
        """From 0 to 1, so that every choice comes up."""
        return int(labels_digest(given[-1])[:4], 16) / 0xFFFF

    replacements = {
        "training.probe.similarity": lambda *given: 16 * probe(*given) % 1,
        "training.probe.detector_ap": probe,
        "training.probe.segmenter_iou": lambda *given: 0.6 + 0.4 * probe(*given),
        "training.probe.cpu_power": lambda: 2,
        "training.recipe.fit": fit,
        "training.torchrun.fit_on_ranks": fit,
        "training.search.search": search,
        "models.huggingface.checkpoint.describe": describe,
        "models.segmenter.describe": lambda name, size: {"name": Path(name).name, "size": size},
        "inference.embedding.embed": _embed,
        "inference.box_masks.masks_for_boxes": _masks_for_boxes,
        "stages.suspects.suspects_report": lambda name, suspects, dataset: digest(name, suspects, dataset.images),
        "pipeline.training._has_gpu": lambda device: machine.gpu,
        "inference.predictor.load_engine": load_engine,
        "release.export.trace_graph": trace_graph,
        "release.export.write_onnx": _write_onnx,
        "stages.export.version": lambda name: str(machine.torch_version),
        "stages.export.compare_engines": _compare_engines,
        "stages.training.choose_weights": _choose_weights,
        "stages.evaluation.median_latency_ms": _latency_ms,
        "stages.reports.model_report": _model_report,
        "stages.reports.profile_report": _profile_report,
        "stages.reports.leaderboard": _leaderboard,
        "reports.drawing.preview": lambda *_: b"",
        "release.model.datetime": mock.Mock(now=lambda zone: datetime(2020, 1, 1)),
    }
    for name in replacements:  # or one that is first imported under the patches would keep a stand-in for good
        importlib.import_module(f"detection_assets.{name.rpartition('.')[0]}")
    with ExitStack() as patches:
        for name, replacement in replacements.items():
            patches.enter_context(mock.patch(f"detection_assets.{name}", replacement))
        patches.enter_context(mock.patch("os.fsync"))
        patches.enter_context(mock.patch("torch.backends.mps.is_available", return_value=True))  # for `device: mps`
        yield


def load_engine(card, folder, name, device, last_epoch, boxes_only):
    """It finds rectangles of pure colour. Its weights decide how far off its boxes are."""
    last = last_epoch and (folder / "last.safetensors").exists()
    luck = int(digest(read_weights(folder, "last" if last else "weights")), 16)
    shift = luck % 1000 / 1000 * card.image_size / 40

    def run(images, min_scores):
        rows = []
        for number, pixels in enumerate(images):
            for channel, colour in enumerate(COLOURS):
                label = card.classes.index(colour) if colour in card.classes else 0
                for ys, xs in ndimage.find_objects(ndimage.label(pixels[..., channel] > 200)[0]):
                    score = 0.3 + (xs.start + 3 * ys.start) % 13 / 20
                    rows.append((number, xs.start + shift, ys.start, xs.stop + shift, ys.stop, score, label))
        rows = np.array(rows).reshape(-1, 7)
        boxes = rows[:, 1:5]
        extras = {"mask": np.ones((len(rows), 4, 4)), "mask_window": boxes} if card.masks and not boxes_only else {}
        if card.attributes:
            extras["attributes"] = np.ones((len(rows), len(card.attributes)))
        return Detections(rows[:, 0].astype(int), boxes, rows[:, 5], rows[:, 6].astype(int), **extras)

    return run


def _embed(photos, side, photo_size):
    """Each window's mean colour."""
    vectors = []
    for file, windows in photos:
        picture = load_whole(file)
        boxes = windows.clip(0, 1) * np.tile(picture.size, 2)
        vectors += [np.asarray(picture.resize((1, 1), Image.Resampling.BOX, tuple(box)))[0, 0] for box in boxes]
    return np.array(vectors, np.float16)


def _masks_for_boxes(name, photos):
    return [[rle.paste(np.ones((2, 2)), box, *load_whole(file).size[::-1]) for box in boxes] for file, boxes in photos]


def _latency_ms(predictor, images, min_score):
    """A little over the input's size."""
    return getattr(predictor.card, "image_size", 200) + int(digest(sorted(images.content_hash))[:2], 16) / 256


def _write_onnx(folder, graph):
    model = onnx.ModelProto(doc_string=digest(graph.read_text(), read_weights(folder)))
    onnx.helper.set_model_props(model, {"card": (folder / "card.json").read_text()})
    onnx.save(model, folder / "model.onnx")


def _compare_engines(dataset, reference, served, masks):
    return Parity(agreement=1, ap_difference=int(labels_digest(dataset)[:6], 16) * 1e-12)


def _choose_weights(clustered, sources, limit, mean_ap):
    return [1 + mean_ap(fuse(clustered, [1] * sources, limit)), *[1] * (sources - 1)]


def _model_report(inputs):
    shown = [(scoring.eval_set.images, scoring.eval_set.labels) for scoring in inputs.scorings.values()]
    texts = [inputs.title, inputs.provenance, inputs.verdict, inputs.rival]
    return json.dumps([*texts, digest(shown, inputs.metrics, inputs.diff, inputs.search)])


def _profile_report(inputs):
    dataset = inputs.dataset.of_images(inputs.dataset.images)
    return digest(dataset.images, dataset.instances, vars(inputs) | {"dataset": None})


def _leaderboard(title, ranking, history):
    return digest(title, ranking, history)

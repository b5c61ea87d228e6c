"""What only a GPU can show. Each check trains on the synthetic demo, downloads nothing, and returns what it saw."""

from contextlib import suppress
from unittest import mock

import torch

from benchmarks.common import prepare, project
from detection_assets.inference.predictor import Predictor
from detection_assets.models.grid.detector import Grid
from detection_assets.pipeline.model import ModelPipeline
from detection_assets.release.parity import compare_engines
from detection_assets.training.checkpoints import Checkpoints
from detection_assets.training.muon import orthogonalise
from detection_assets.training.step import Stepper
from detection_assets_tests.models import families

QUICK = {"backbone": "resnet18", "pretrained": False, "image_size": 192, "epochs": 12}
LEARNT_AP = 0.25  # a broken training stays near 0
# Untrained, their queries' scores are equal, so that even float32 and float64 on a CPU select different ones.
TIED_FAMILIES = ("rt_detr", "rt_detr_v2")


class Killed(BaseException):
    pass


def pipeline(folder, **settings):
    return ModelPipeline(prepare(project(folder, format="demo", models={"m": settings})), "m")


def watched(stages):
    """The training's summary, and its stepper."""
    with mock.patch.object(Stepper, "share_statistics", autospec=True) as called:
        training = stages.model().provenance.training
    return training, called.call_args.args[0]


def learnt(training):
    assert training.val_ap > LEARNT_AP, training
    return f"AP {training.val_ap:.3f}, {training.skipped_steps} steps skipped"


def agreement(stages, images=None):
    """Of the GPU's detections with the CPU's."""
    model = stages.model()
    val = stages.dataset.dataset().split("val")
    val = val.of_images(val.images[:images])
    on_cpu, on_gpu = (
        Predictor(model.folder, device=device).predict_listed(val.images, min_score=0.05) for device in ("cpu", "cuda")
    )
    return compare_engines(val, on_cpu, on_gpu, masks=model.card.masks)


def graph(folder):
    replayed, stepper = watched(pipeline(folder / "graph", **QUICK))
    assert stepper.replays
    with mock.patch.object(Grid, "fixed_shapes", False):
        eager, _ = watched(pipeline(folder / "eager", **QUICK))
    assert abs(replayed.val_ap - eager.val_ap) < 0.1, (replayed, eager)
    return f"replayed: {learnt(replayed)}; eager: {learnt(eager)}"


def unrecordable_backbone(folder):
    training, stepper = watched(pipeline(folder, **QUICK | {"backbone": "edgenext_xx_small"}))
    assert not stepper.replays
    return learnt(training)


def float16(folder):
    return learnt(watched(pipeline(folder, **QUICK, precision="float16"))[0])


def overflow(folder):
    """One replayed step sees infinite pixels."""
    gain = torch.ones((), device="cuda")
    gains = iter([1] * 20 + [torch.inf])
    losses = Grid.losses
    step = Stepper.__call__

    def spoilt_step(*arguments):
        gain.fill_(next(gains, 1))
        return step(*arguments)

    with (
        mock.patch.object(Grid, "losses", lambda self, images, targets: losses(self, images * gain, targets)),
        mock.patch.object(Stepper, "__call__", spoilt_step),
    ):
        training, _ = watched(pipeline(folder, **QUICK))
    assert training.skipped_steps == 1, training
    return learnt(training)


def resuming(folder):
    stages = pipeline(folder, **QUICK)
    save = Checkpoints.save

    def save_and_die(self, state, *rest):
        if len(state.epochs) == 10:
            save(self, state, *rest)
            raise Killed

    with (
        mock.patch.object(Checkpoints, "due", return_value=True),
        mock.patch.object(Checkpoints, "save", save_and_die),
        suppress(Killed),
    ):
        stages.model()
    with mock.patch.object(Stepper, "restore", autospec=True, side_effect=Stepper.restore) as restore:
        epochs = stages.model().artifact.table("epochs")
    restore.assert_called_once()
    before, after = epochs.val_ap.iloc[[9, -1]]
    assert after > max(LEARNT_AP, before - 0.05), epochs
    return f"AP {before:.3f} when killed, and {after:.3f} in the end"


def out_of_memory(folder):
    torch.cuda.set_per_process_memory_fraction(1.5e9 / torch.cuda.mem_get_info()[1])
    try:
        training, stepper = watched(pipeline(folder, **QUICK | {"image_size": 512, "batch_size": 32, "epochs": 25}))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert stepper.pieces > 1
    return f"{stepper.pieces} parts a batch, {learnt(training)}"


def freed_memory(folder):
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    pipeline(folder, **QUICK | {"image_size": 512, "batch_size": 32, "epochs": 2}).model()
    peak, kept = ((held - before) / 1e6 for held in (torch.cuda.max_memory_reserved(), torch.cuda.memory_reserved()))
    assert kept < peak / 4, (kept, peak)
    return f"{kept:.0f} MB kept of {peak:.0f}"


def muon_under_tf32(folder):
    """On gradients of low rank, as real ones are."""
    gradients = torch.randn(4, 64, 8) @ torch.randn(4, 8, 576) + 1e-3 * torch.randn(4, 64, 576)
    [expected] = orthogonalise([gradients.double()], [1])
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        guarded, unguarded = (
            ((function([gradients.cuda()], [1])[0].cpu() - expected).norm() / expected.norm()).item()
            for function in (orthogonalise, orthogonalise.__wrapped__)
        )
    finally:
        torch.set_float32_matmul_precision(before)
    assert guarded < 0.05, guarded
    return f"relative error {guarded:.2g}, where TF32 gives {unguarded:.2g}"


def tiles_and_tta(folder):
    stages = pipeline(folder, **QUICK | {"tile": 160, "image_size": 160, "epochs": 4, "tta": True})
    parity = agreement(stages, images=8)
    assert parity.passed, parity
    return str(parity)


def family(name):
    """A check of one of transformers' detectors, as a tiny network with a tiny SAM."""

    def check(folder):
        checkpoints = {
            "checkpoint": families.save_checkpoint(name, folder),
            "segmenter": families.save_segmenter(folder),
        }
        seen = []
        for fine_tune in ("all", "decoder"):
            settings = {"kind": "huggingface", "fine_tune": fine_tune, "epochs": 1, "batch_size": 32}
            stages = pipeline(folder / fine_tune, **settings, **checkpoints, segmenter_size=256)
            parity = agreement(stages, images=4)
            assert parity.passed or name in TIED_FAMILIES, parity
            assert not stages.model().provenance.training.skipped_steps
            seen.append(f"{fine_tune}: {parity.agreement:.0%} as on the CPU")
        return ", ".join(seen)

    return check


CHECKS = {
    check.__name__: check
    for check in (
        graph,
        unrecordable_backbone,
        float16,
        overflow,
        resuming,
        out_of_memory,
        freed_memory,
        muon_under_tf32,
        tiles_and_tta,
    )
} | {name: family(name) for name in families.FAMILIES}
USUAL_CHECKS = [name for name in CHECKS if name == "detr" or name not in families.FAMILIES]  # each takes a minute

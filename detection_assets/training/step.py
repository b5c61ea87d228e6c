"""One optimisation step, with the averaged weights. On a GPU it is recorded once and replayed."""

import copy
import logging
import math
import warnings
from collections import defaultdict
from collections.abc import Collection
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from detection_assets.inference.devices import Hardware
from detection_assets.inference.torch_engine import place
from detection_assets.models.base import Detector, Losses, Targets
from detection_assets.training import ranks
from detection_assets.training.augment import Canvas, augment
from detection_assets.training.muon import Muon
from detection_assets.training.schedule import ScheduleState
from detection_assets.training.train_set import Batch

logger = logging.getLogger(__name__)

WEIGHT_DECAY = 0.05
_MAX_GRADIENT_NORM = 10
_EAGER_STEPS = 3  # before a graph is recorded, so that cuDNN and the optimisers have set themselves up
# float16 needs its gradients scaled up to be represented. The scale halves when they overflow, and else grows.
_FIRST_LOSS_SCALE = 256.0
_MAX_LOSS_SCALE = 65536.0
_LOSS_SCALE_GROWTH = 2 ** (1 / 200)  # a step


class StepResult(NamedTuple):
    """Scalars, still on the device."""

    losses: Losses
    skipped: Tensor  # 1 if the gradients were not finite, so that the batch taught nothing


class _Loss(nn.Module):
    """DistributedDataParallel shares the gradients of a module's `forward` alone."""

    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, images: Tensor, targets: Targets) -> Losses:
        return self.detector.losses(images, targets)


class Stepper:
    def __init__(
        self, detector: Detector, hardware: Hardware, peak_rate: float, augmentations: Collection[str]
    ) -> None:
        self.detector = place(detector, hardware.device).train()
        self.hardware = hardware
        self.averaged = copy.deepcopy(detector).eval().requires_grad_(False)
        self.pieces = 1  # how many parts a batch is cut into, to fit in memory
        self.replays = hardware.device.type == "cuda" and detector.fixed_shapes and ranks.count() == 1
        self._loss: nn.Module = _Loss(detector)
        if ranks.count() > 1:
            self._group: Any = distributed.new_group(backend="nccl" if hardware.device.type == "cuda" else "gloo")
            self._loss = DistributedDataParallel(
                self._loss, process_group=self._group, broadcast_buffers=False, find_unused_parameters=True
            )
        self._peak_rate = peak_rate
        self._augmentations = augmentations
        # Tensors, so that a recorded graph reads their new values.
        self._mosaic_share = torch.zeros((), device=hardware.device)
        self._average_rate = torch.zeros((), device=hardware.device)
        self._scales_loss = hardware.dtype == torch.float16
        self._loss_scale = torch.full((), _FIRST_LOSS_SCALE if self._scales_loss else 1.0, device=hardware.device)
        self._parameters = [parameter for parameter in detector.parameters() if parameter.requires_grad]
        self._frozen = {name for name, parameter in detector.named_parameters() if not parameter.requires_grad}
        self._backbone = [parameter for parameter in detector.pretrained_backbone() if parameter.requires_grad]
        self.optimisers = self._make_optimisers()
        self._averages = self._moving(self.averaged)
        self._currents = self._moving(detector)
        self._statistics = _statistics(detector)
        self._averaged_statistics = _statistics(self.averaged)
        self._graph: tuple[torch.cuda.CUDAGraph, Batch, StepResult] | None = None
        self._eager_steps = 0
        self._canvas: Canvas | None = None

    def _moving(self, model: Detector) -> list[Tensor]:
        tensors = [*model.named_parameters(), *model.named_buffers()]  # unlike `state_dict`, tied weights come once
        return [tensor.detach() for name, tensor in tensors if tensor.is_floating_point() and name not in self._frozen]

    def _make_optimisers(self) -> list[torch.optim.Optimizer]:
        shares = self.detector.rate_shares()
        backbone = set(self._backbone)

        def groups(parameters: list[Tensor]) -> list[dict[str, Any]]:
            by_share = defaultdict(list)
            for parameter in parameters:
                by_share[shares.get(parameter, 1.0), parameter in backbone].append(parameter)
            return [
                {"params": members, "share": share, "eases": eases, "lr": torch.zeros((), device=self.hardware.device)}
                for (share, eases), members in by_share.items()
            ]

        # Muon takes the dense convolutions; depthwise filters, stems and narrow outputs are not matrices that it suits.
        convolutions = [layer for layer in self.detector.modules() if isinstance(layer, nn.Conv2d)]
        matrices = {
            layer.weight for layer in convolutions if self.detector.uses_muon and min(layer.weight.shape[:2]) >= 16
        }
        for_muon = groups([parameter for parameter in self._parameters if parameter in matrices])
        for_adam = groups([parameter for parameter in self._parameters if parameter not in matrices])
        adam = torch.optim.AdamW(for_adam, betas=(0.9, 0.99), weight_decay=0, fused=True, capturable=self.replays)
        return [Muon(for_muon, WEIGHT_DECAY), adam] if for_muon else [adam]

    def __call__(self, batch: Batch, schedule: ScheduleState) -> StepResult:
        """Learn from a batch."""
        for optimiser in self.optimisers:
            for group in optimiser.param_groups:
                share = group["share"] * (schedule.backbone_rate if group["eases"] else 1)
                group["lr"].fill_(self._peak_rate * share * schedule.rate)
        self._mosaic_share.fill_(schedule.mosaic)
        self._average_rate.fill_(schedule.averaging)
        if schedule.canvas != self._canvas:  # a graph has fixed shapes
            self._canvas = schedule.canvas
            self._forget_graph()
        for parameter in self._backbone:
            parameter.requires_grad_(schedule.backbone_rate > 0)
        while True:
            try:
                return self._replay(batch) if self.replays else self._step(batch)
            except torch.OutOfMemoryError:
                if self.pieces >= len(batch.images) or ranks.count() > 1:  # ranks must keep in step
                    raise
            self.pieces *= 2
            self._forget_graph()
            torch.cuda.empty_cache()

    def _forget_graph(self) -> None:
        self._graph = None
        self._eager_steps = 0

    def _step(self, batch: Batch) -> StepResult:
        self.detector.zero_grad()
        padded = not self.detector.card.resize.multiple
        images, targets = augment(batch, self._augmentations, self._mosaic_share, self._canvas, shifts=padded)
        totals: Losses = {}
        size = math.ceil(len(images) / self.pieces)
        for part in (slice(start, start + size) for start in range(0, len(images), size)):
            share = len(images[part]) / len(images)
            with self.hardware.autocast():
                losses = self._loss(images[part], targets.of_images(part))
            (torch.stack(list(losses.values())).sum() * share * self._loss_scale).backward()
            for name, loss in losses.items():
                totals[name] = totals.get(name, 0) + loss.detach() * share
        finite = self._clip_gradients()
        self._mend_statistics(finite)
        if self._scales_loss:
            self._loss_scale.mul_(torch.where(finite, _LOSS_SCALE_GROWTH, 0.5)).clamp_(max=_MAX_LOSS_SCALE)
        for optimiser in self.optimisers:
            optimiser.step()
        changes = torch._foreach_sub(self._currents, self._averages)
        torch._foreach_mul_(changes, self._average_rate)
        torch._foreach_add_(self._averages, changes)
        return StepResult(totals, finite.logical_not().float())

    def _clip_gradients(self) -> Tensor:
        """Take the loss scale out too. Returns whether they were finite; if not, they are now zero."""
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients)
        torch._foreach_mul_(gradients, torch.minimum(_MAX_GRADIENT_NORM / norm, 1 / self._loss_scale))
        finite = norm.isfinite()
        if self._may_be_false(finite):
            for gradient in gradients:
                gradient.nan_to_num_(0, 0, 0)
        return finite

    def _mend_statistics(self, finite_gradients: Tensor) -> None:
        """After an overflow, go back to the averaged statistics. Training does not read them, so no loss would tell."""
        sound = finite_gradients & torch.nn.utils.get_total_norm(self._statistics).isfinite()
        if self._may_be_false(sound):
            for present, averaged in zip(self._statistics, self._averaged_statistics, strict=True):
                torch.where(sound, present, averaged, out=present)

    def _may_be_false(self, condition: Tensor) -> bool:
        return self.hardware.device.type != "cpu" or not condition  # asking a GPU would make the host wait

    def _replay(self, batch: Batch) -> StepResult:
        """A small network's step is a thousand tiny kernels, which take longer to launch than to run."""
        if self._eager_steps < _EAGER_STEPS:
            self._eager_steps += 1
            return self._step(batch) if self._eager_steps < _EAGER_STEPS else self._rehearse(batch)
        if self._graph is None:
            graph = torch.cuda.CUDAGraph()
            inputs = Batch(*(tensor.clone() for tensor in batch))
            with torch.cuda.graph(graph, stream=_recording_stream(self.hardware.device)):
                self._graph = graph, inputs, self._step(inputs)
        graph, inputs, result = self._graph
        for held, tensor in zip(inputs, batch, strict=True):
            held.copy_(tensor)
        graph.replay()
        return StepResult({name: loss.clone() for name, loss in result.losses.items()}, result.skipped.clone())

    def _rehearse(self, batch: Batch) -> StepResult:
        """A step that shows whether it can be recorded: not if the host waits for the GPU, as to copy to it."""
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                result = self._step(batch)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        if any("called a synchronizing" in str(warning.message) for warning in caught):
            logger.info("This network waits for the GPU within a step, so it trains without a CUDA graph, more slowly")
            self.replays = False
        return result

    def share_statistics(self) -> None:
        """Give every rank the batch statistics of rank 0, whose model is the one that is kept."""
        for buffer in self.averaged.buffers() if ranks.count() > 1 else ():
            distributed.broadcast(buffer, 0, group=self._group)

    def learnt(self, model: Detector) -> dict[str, Tensor]:
        """A model's state without its frozen parameters, which may be most of it."""
        return {name: tensor for name, tensor in model.state_dict().items() if name not in self._frozen}

    def state(self) -> dict[str, Tensor]:
        """Every tensor that a resumed training needs."""
        tensors = {
            f"{role}/{name}": tensor
            for role, model in self._models().items()
            for name, tensor in self.learnt(model).items()
        }
        for number, optimiser in enumerate(self.optimisers):
            for index, state in optimiser.state_dict()["state"].items():
                tensors |= {f"optimiser{number}/{index}/{name}": tensor for name, tensor in state.items()}
        return tensors | {"loss_scale": self._loss_scale}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        self._loss_scale.copy_(tensors["loss_scale"])
        for role, model in self._models().items():
            model.load_state_dict({name: tensors[f"{role}/{name}"] for name in self.learnt(model)}, strict=False)
        for number, optimiser in enumerate(self.optimisers):
            parameters = [parameter for group in optimiser.param_groups for parameter in group["params"]]
            for key in (key for key in tensors if key.startswith(f"optimiser{number}/")):
                _, index, name = key.split("/")
                parameter = parameters[int(index)]
                saved = tensors[key]
                # Fused AdamW reads its state in the parameter's memory layout.
                held = (
                    torch.empty_like(parameter).copy_(saved)
                    if saved.shape == parameter.shape
                    else saved.to(parameter.device, copy=True)
                )
                optimiser.state[parameter][name] = held

    def _models(self) -> dict[str, Detector]:
        return {"raw": self.detector, "averaged": self.averaged}


@cache
def _recording_stream(device: torch.device) -> torch.cuda.Stream:
    """PyTorch's own stays on the first GPU that it recorded on. Each new one would keep cuBLAS's workspace for good."""
    return torch.cuda.Stream(device)


def _statistics(model: Detector) -> list[Tensor]:
    """The running means and variances of its norms."""
    return [buffer for name, buffer in model.named_buffers() if name.endswith(("running_mean", "running_var"))]

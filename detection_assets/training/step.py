"""One optimisation step, with the averaged weights. On a GPU it is recorded once and replayed."""

import copy
import math
from typing import Any

import torch
from torch import Tensor

from detection_assets.inference.devices import Hardware
from detection_assets.inference.torch_engine import place
from detection_assets.models.base import Detector
from detection_assets.training.augment import augment
from detection_assets.training.muon import Muon
from detection_assets.training.pack import Batch

# The recipe; docs/models.md says how it was chosen.
WARMUP = 0.05  # of the budget
FINAL_RATE = 0.02  # of the peak
MOSAIC_SHARE, MOSAIC_UNTIL = 0.7, 0.8  # of the images, and of the budget
BACKBONE_RATE = 0.12  # of the learning rate, where the backbone is pretrained
WEIGHT_DECAY = 0.05
_EAGER_STEPS = 3  # before a graph is recorded, so that cuDNN and the optimisers have set themselves up


class Stepper:
    def __init__(self, detector: Detector, hardware: Hardware, effort: float = 1.0) -> None:
        self.detector, self.hardware = place(detector, hardware.device).train(), hardware
        self.averaged = copy.deepcopy(detector).eval().requires_grad_(False)
        self.pieces = 1  # how many parts a batch is cut into, to fit in memory
        self.replays = hardware.device.type == "cuda" and detector.fixed_shapes
        self._peak_rate = detector.card.settings.learning_rate * effort
        self._mosaic = MOSAIC_SHARE if effort > 0.5 else 0  # a short warm start has no time to recover from it
        # Tensors, so that a recorded graph reads their new values.
        self._mosaic_share, self._average_rate = (torch.zeros((), device=hardware.device) for _ in range(2))
        self._parameters = [parameter for parameter in detector.parameters() if parameter.requires_grad]
        self.optimisers = self._make_optimisers()
        self._pairs = list(zip(*(self._moving(model) for model in (self.averaged, detector)), strict=True))
        self._graph: tuple[torch.cuda.CUDAGraph, Batch, Tensor] | None = None
        self._eager_steps = 0

    def _moving(self, model: Detector) -> list[Tensor]:
        frozen = {name for name, parameter in self.detector.named_parameters() if not parameter.requires_grad}
        return [
            tensor for name, tensor in model.state_dict().items() if tensor.is_floating_point() and name not in frozen
        ]

    def _make_optimisers(self) -> list[torch.optim.Optimizer]:
        device, pretrained = self.hardware.device, self.detector.card.settings.pretrained
        backbone = set(self.detector.backbone.parameters()) if pretrained else set()

        def groups(parameters: list[Tensor]) -> list[dict[str, Any]]:
            shares = {BACKBONE_RATE: [each for each in parameters if each in backbone]}
            shares.setdefault(1.0, []).extend(each for each in parameters if each not in backbone)
            return [
                {"params": own, "share": share, "lr": torch.zeros((), device=device)}
                for share, own in shares.items()
                if own
            ]

        # Muon takes the dense convolutions; depthwise filters, stems and narrow outputs are not matrices that it suits.
        convolutions = [layer for layer in self.detector.modules() if isinstance(layer, torch.nn.Conv2d)]
        matrices = {layer.weight for layer in convolutions if min(layer.weight.shape[:2]) >= 16}
        for_muon = groups([parameter for parameter in self._parameters if parameter in matrices])
        for_adam = groups([parameter for parameter in self._parameters if parameter not in matrices])
        return [
            Muon(for_muon, WEIGHT_DECAY, self.hardware.dtype),
            torch.optim.AdamW(for_adam, betas=(0.9, 0.99), weight_decay=0, fused=True, capturable=self.replays),
        ]

    def __call__(self, batch: Batch, progress: float, step: int) -> Tensor:
        """Learn from a batch, when `progress` of the budget is spent. Returns the loss, still on the device."""
        rate = min((progress + 1e-3) / WARMUP, 1) * (
            FINAL_RATE + (1 - FINAL_RATE) * (1 + math.cos(math.pi * progress)) / 2
        )
        for optimiser in self.optimisers:
            for group in optimiser.param_groups:
                group["lr"].fill_(self._peak_rate * group["share"] * rate)
        self._mosaic_share.fill_(self._mosaic * (progress < MOSAIC_UNTIL))
        self._average_rate.fill_(1 / (1 + 0.05 * step))  # the mean of about the last 5% of the steps
        while True:
            try:
                return self._replay(batch) if self.replays else self._step(batch)
            except torch.OutOfMemoryError:
                if self.pieces >= len(batch.images):
                    raise
            self.pieces, self._graph, self._eager_steps = 2 * self.pieces, None, 0
            torch.cuda.empty_cache()

    def _step(self, batch: Batch) -> Tensor:
        self.detector.zero_grad()
        images, targets = augment(batch, self.detector.card.settings.augment, self._mosaic_share)
        # float16 needs its gradients scaled up to be represented; clipping takes the scale out again.
        scale = 256.0 if self.hardware.dtype == torch.float16 else 1.0
        total, size = images.new_zeros(()), math.ceil(len(images) / self.pieces)
        for part in (slice(start, start + size) for start in range(0, len(images), size)):
            with self.hardware.autocast():
                loss = self.detector.loss(images[part], targets.of_images(part)) * (len(images[part]) / len(images))
            (loss * scale).backward()
            total += loss.detach()
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients)
        torch._foreach_mul_(gradients, (10 / norm).clamp(max=1 / scale))
        if self.hardware.device.type != "cpu" or not norm.isfinite():  # asking a GPU would make the host wait
            for gradient in gradients:
                gradient.nan_to_num_(0, 0, 0)
        for optimiser in self.optimisers:
            optimiser.step()
        averaged, current = map(list, zip(*self._pairs, strict=True))
        changes = torch._foreach_sub(current, averaged)
        torch._foreach_mul_(changes, self._average_rate)
        torch._foreach_add_(averaged, changes)
        return total

    def _replay(self, batch: Batch) -> Tensor:
        """A small network's step is a thousand tiny kernels, which take longer to launch than to run."""
        if self._eager_steps < _EAGER_STEPS:
            self._eager_steps += 1
            return self._step(batch)
        if self._graph is None:
            graph, inputs = torch.cuda.CUDAGraph(), Batch(*(tensor.clone() for tensor in batch))
            with torch.cuda.graph(graph):
                self._graph = graph, inputs, self._step(inputs)
        graph, inputs, loss = self._graph
        for held, tensor in zip(inputs, batch, strict=True):
            held.copy_(tensor)
        graph.replay()
        return loss.clone()

    def state(self) -> dict[str, Tensor]:
        """Every tensor that a resumed training needs."""
        tensors = {
            f"{role}/{name}": tensor
            for role, model in self._models().items()
            for name, tensor in model.state_dict().items()
        }
        for number, optimiser in enumerate(self.optimisers):
            for index, state in optimiser.state_dict()["state"].items():
                tensors |= {f"optimiser{number}/{index}/{name}": tensor for name, tensor in state.items()}
        return tensors

    def restore(self, tensors: dict[str, Tensor]) -> None:
        for role, model in self._models().items():
            model.load_state_dict({name: tensors[f"{role}/{name}"] for name in model.state_dict()})
        for number, optimiser in enumerate(self.optimisers):
            parameters = [parameter for group in optimiser.param_groups for parameter in group["params"]]
            for key in (key for key in tensors if key.startswith(f"optimiser{number}/")):
                _, index, name = key.split("/")
                parameter, saved = parameters[int(index)], tensors[key]
                # Fused AdamW reads its state in the parameter's memory layout.
                held = (
                    torch.empty_like(parameter).copy_(saved)
                    if saved.shape == parameter.shape
                    else saved.to(parameter.device, copy=True)
                )
                optimiser.state[parameter][name] = held

    def _models(self) -> dict[str, Detector]:
        return {"raw": self.detector, "averaged": self.averaged}

"""A detector's frozen backbone and encoder, which are run once an image.

The families' `forward` methods take no common argument for that, so the modules' outputs are recorded and replayed.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from detection_assets.models.feature_cache import FeatureCache, key_of

_STAGES = ("embeddings", "backbone", "conv_encoder", "encoder")  # in the order in which they run
_BETWEEN_STAGES = ("input_projection", "input_proj", "encoder_input_proj", "position_embedding", "level_embed")


def stages(network: nn.Module) -> list[nn.Module]:
    core = _core(network)
    found = [getattr(core, name) for name in _STAGES if hasattr(core, name)]
    return [getattr(stage, "conv_encoder", stage) for stage in found]  # the wrapper adds positions for the decoder


def freeze(network: nn.Module) -> None:
    for name, parameter in _core(network).named_parameters():
        if name.partition(".")[0] in (*_STAGES, *_BETWEEN_STAGES):
            parameter.requires_grad_(False)


def _core(network: Any) -> nn.Module:
    """The part under the heads."""
    return network if network.base_model is network else _core(network.base_model)


@contextmanager
def cached(network: nn.Module, image: Tensor, cache: FeatureCache) -> Iterator[None]:
    """Around one call of the network on one image. Networks that share a cache must have the same trunk."""
    key = key_of(image)
    with ExitStack() as changes:
        if outputs := cache.get(key):
            for stage, output in zip(stages(network), outputs, strict=True):
                changes.enter_context(_replaying(stage, output))
            yield
            return
        recorded = []
        for stage in stages(network):
            changes.enter_context(stage.register_forward_hook(lambda *call: recorded.append(_copy(call[-1]))))
        yield
    # Only the last stage's values reach the decoder. Of the others, which are far larger, the shapes will do.
    cache.offer(key, [*tree_map_only(Tensor, _hollow, recorded[:-1]), recorded[-1]])


@contextmanager
def _replaying(module: nn.Module, output: Any) -> Iterator[None]:
    module.forward = lambda *_, **__: _copy(output)
    try:
        yield
    finally:
        del module.forward


def _copy(output: Any) -> Any:
    """The same tensors in new containers, since some families append to them."""
    return tree_map_only(Tensor, lambda tensor: tensor, output)


def _hollow(tensor: Tensor) -> Tensor:
    return tensor.new_zeros(()).expand_as(tensor) if tensor.is_floating_point() else tensor

"""Batch norms folded into their convolutions for prediction, which saves a pass over every feature map."""

from itertools import pairwise

from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

# Modules in which a norm that follows a convolution is all that reads it. Elsewhere a shortcut might too.
_CHAINS = {"Sequential", "ConvNormAct", "ConvBnAct", "MobileNetV3", "MobileNetV3Features"}


def fold_norms(network: nn.Module) -> None:
    """Change a network that is in evaluation mode, in place."""
    for chain in [module for module in network.modules() if type(module).__name__ in _CHAINS]:
        for (conv_name, conv), (norm_name, norm) in pairwise(list(chain.named_children())):
            if type(conv) is nn.Conv2d and isinstance(norm, nn.BatchNorm2d):
                setattr(chain, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(chain, norm_name, getattr(norm, "act", nn.Identity()))  # timm's norms hold their activation

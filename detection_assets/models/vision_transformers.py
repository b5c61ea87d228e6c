"""timm's plain vision transformers."""

from typing import Any

import timm
from timm.models.vision_transformer import VisionTransformer

from detection_assets.errors import TransientError, UserError


def vision_transformer(name: str, *, pretrained: bool, **options: Any) -> Any:
    if not timm.is_model(name):
        raise UserError(f"The `encoder` {name!r} is not a timm model. One that is: vit_small_patch14_dinov2.lvd142m.")
    try:
        body = timm.create_model(name, pretrained=pretrained, num_classes=0, **options)
    except Exception as error:  # the hub's client raises many kinds
        raise TransientError(
            f"The `encoder` {name} could not be loaded ({type(error).__name__}: {str(error)[:200]}).\n"
            "Run once with network access, which caches its weights."
        ) from None
    if type(body) is not VisionTransformer or body.pos_embed is None:
        raise UserError(f"The `encoder` {name!r} is not a plain vision transformer, such as DINOv2's.")
    return body

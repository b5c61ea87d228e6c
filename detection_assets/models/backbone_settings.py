"""The settings of the kinds that stand on a backbone."""

from pathlib import Path
from typing import Annotated, ClassVar, Literal, NamedTuple, Self

from pydantic import AfterValidator, BaseModel, Field, ValidationInfo, model_validator

from detection_assets.settings.base import Location
from detection_assets.settings.models import ModelSettings


class Preset(NamedTuple):
    backbone: str
    channels: int  # the width after the backbone
    encoder: str | None = None


PRESETS = {
    "small": Preset("mobilenetv4_conv_small.e2400_r224_in1k", 64),
    "medium": Preset("convnext_atto.d2_in1k", 96),
    "large": Preset("convnext_tiny.in12k_ft_in1k", 128),
}


def _anchored(name: str, info: ValidationInfo) -> str:
    folder = Path(info.context or ".", Path(name).expanduser())
    return str(folder.resolve()) if folder.is_dir() else name


Checkpoint = Annotated[str, AfterValidator(_anchored)]  # a name on the Hugging Face Hub, or a folder
SegmenterSize = Annotated[
    int, Field(ge=256, le=1024, multiple_of=128, description="The side at which the segmenter sees an image.")
]


def checkpoint_files(**checkpoints: str | None) -> dict[str, list[Path]]:
    """The files of those that are folders, by setting."""
    folders = {setting: Path(name) for setting, name in checkpoints.items() if name and Path(name).is_absolute()}
    return {
        setting: sorted([*folder.glob("*.json"), *folder.glob("*.safetensors")]) for setting, folder in folders.items()
    }


class BackboneSpec(BaseModel):
    """What a card records of the backbone."""

    backbone: str
    pretrained: bool  # its statistics and early layers are then frozen


class BackboneSettings(ModelSettings):
    target_fields: ClassVar[tuple[str, ...]] = ("backbone",)  # some take only squares

    size: Literal["auto", "small", "medium", "large"] = Field(
        "auto", description="A preset network. `auto`: small on a CPU, medium on a GPU."
    )
    backbone: str = Field("auto", description="A timm model's name. `auto`: that of `size`.")
    pretrained: bool = Field(True, description="Start from the backbone's published weights.")
    weights: Location | None = Field(None, description="A local .safetensors file of the backbone's weights.")

    def local_files(self) -> dict[str, list[Path]]:
        return {"weights": [self.weights]} if self.weights else {}

    def sized(self, *, gpu: bool) -> Self:
        default_size = "medium" if gpu else "small"
        size = default_size if self.size == "auto" else self.size
        preset = self._preset(size)._asdict() | {"size": size}
        unset = [name for name in preset if name in type(self).model_fields and getattr(self, name) in (None, "auto")]
        return self.model_copy(update={name: preset[name] for name in unset})

    def _preset(self, size: str) -> Preset:
        return PRESETS[size]

    @model_validator(mode="after")
    def _usable_weights(self) -> Self:
        if self.weights and self.weights.suffix != ".safetensors":
            raise ValueError("`weights` must be a .safetensors file: pickled checkpoints can run code")
        if self.weights and not self.pretrained:
            raise ValueError("`weights` contradicts `pretrained: false`")
        if self.weights and self.backbone == self.size == "auto":
            raise ValueError("`weights` needs the `backbone` or `size` that they are for")
        return self

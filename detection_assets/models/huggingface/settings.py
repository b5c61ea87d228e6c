"""The settings of a transformers detector."""

from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from detection_assets.models.backbone_settings import BackboneSettings
from detection_assets.settings.models import Augmentations

if TYPE_CHECKING:
    from detection_assets.models.base import Detector


class HuggingFaceSettings(BackboneSettings):
    default_image_size = 640  # as most checkpoints were trained
    target_fields = ("checkpoint",)  # its processor says whether the input is square

    kind: Literal["huggingface"] = "huggingface"
    checkpoint: str = Field(description="A detector's name on the Hugging Face Hub, or its folder.")
    image_size: int | None = Field(None, ge=32, le=4096, multiple_of=32, description="The longer side. Unset: 640.")
    learning_rate: float = Field(1e-4, gt=0, description="The peak rate of the layers after the backbone.")
    augment: Augmentations = ["zoom", "flip", "colour"]

    @staticmethod
    def detector() -> "type[Detector]":
        from detection_assets.models.huggingface.detector import HuggingFace

        return HuggingFace

    def local_files(self) -> dict[str, list[Path]]:
        folder = Path(self.checkpoint)
        if not folder.is_absolute():
            return {}
        return {"checkpoint": sorted([*folder.glob("*.json"), *folder.glob("*.safetensors")])}

    def sized(self, *, gpu: bool) -> Self:
        return self

    @field_validator("checkpoint")
    @classmethod
    def _anchored(cls, name: str, info: ValidationInfo) -> str:
        folder = Path(info.context or ".", Path(name).expanduser())
        return str(folder.resolve()) if folder.is_dir() else name

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if self.weights or not self.backbone == self.size == "auto":
            raise ValueError("`checkpoint` is the whole network, so `backbone`, `size` and `weights` do not apply")
        return self

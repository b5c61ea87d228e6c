"""The settings of a transformers detector."""

from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

from pydantic import Field, model_validator

from detection_assets.models.backbone_settings import BackboneSettings, Checkpoint, SegmenterSize, checkpoint_files
from detection_assets.settings.models import SAM_TINY, Augmentations

if TYPE_CHECKING:
    from detection_assets.models.base import Detector


class HuggingFaceSettings(BackboneSettings):
    revision = 2
    predicts_instances = True
    default_image_size = 640  # for the audit, which reads no checkpoint; the checkpoint's processor has the last word
    target_fields = ("checkpoint", "segmenter")

    kind: Literal["huggingface"] = "huggingface"
    checkpoint: Checkpoint = Field(description="A detector's name on the Hugging Face Hub, or its folder.")
    segmenter: Checkpoint = Field(SAM_TINY, description="The SAM 2 model that makes masks, if the checkpoint does not.")
    segmenter_size: SegmenterSize = 512
    fine_tune: Literal["auto", "decoder", "all"] = Field(
        "auto", description="`decoder` runs the rest once an image. `auto`: that on a CPU, and `all` on a GPU."
    )
    image_size: int | None = Field(None, ge=32, le=4096, description="The longer side. Unset: the checkpoint's own.")
    learning_rate: float = Field(1e-4, gt=0, description="The peak rate of the layers after the backbone.")
    augment: Augmentations = ["zoom", "flip", "colour"]

    @staticmethod
    def detector() -> "type[Detector]":
        from detection_assets.models.huggingface.detector import HuggingFace

        return HuggingFace

    def local_files(self) -> dict[str, list[Path]]:
        return checkpoint_files(checkpoint=self.checkpoint, segmenter=self.segmenter)

    def sized(self, *, gpu: bool) -> Self:
        if self.fine_tune == "all" or (self.fine_tune == "auto" and (gpu or not self.pretrained)):
            return self.model_copy(update={"fine_tune": "all"})
        flips = [name for name in self.augment if name.startswith("flip")]  # any other change makes a new image
        return self.model_copy(update={"fine_tune": "decoder", "augment": flips})

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if self.weights or not self.backbone == self.size == "auto":
            raise ValueError("`checkpoint` is the whole network, so `backbone`, `size` and `weights` do not apply")
        return self

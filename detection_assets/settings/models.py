"""Each kind of model's settings. The descriptions appear in Dagster's Launchpad."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from detection_assets.settings.base import Location, Settings, parse

DEFAULT_BACKBONE = "mobilenetv4_conv_small.e2400_r224_in1k"

Augmentations = Annotated[
    list[Literal["mosaic", "zoom", "flip", "flip_vertical", "colour"]],
    BeforeValidator(lambda value: [] if value is False else value),
]
_AUGMENT = "Any of mosaic, zoom, flip, flip_vertical and colour."


class ModelSettings(Settings):
    kind: str
    backbone: str = Field(DEFAULT_BACKBONE, description="A timm model's name.")
    pretrained: bool = Field(True, description="Start from the backbone's published weights.")
    weights: Location | None = Field(None, description="A local .safetensors file of the backbone's weights.")
    image_size: int | None = Field(
        None, ge=32, le=4096, multiple_of=32, description="The longer side in pixels. Unset: chosen from the data."
    )
    batch_size: int | None = Field(None, ge=1, description="Unset: 8 to 32, by the number of images.")
    epochs: int | None = Field(None, ge=1, description="Unset, with no `minutes`: chosen from the data.")
    minutes: float | None = Field(None, gt=0, description="A wall-clock budget, in place of `epochs`.")
    learning_rate: float = Field(7e-3, gt=0, description="The peak rate of the layers that start untrained.")
    augment: Augmentations = Field(["mosaic", "zoom", "flip", "colour"], description=_AUGMENT)
    masks: bool = Field(True, description="Predict masks, if the data has them and the kind can.")
    attributes: bool = Field(True, description="Predict attributes, if the data has them and the kind can.")
    warm_start: bool = Field(True, description="On changed data, start from a champion with the same settings.")
    seed: int = Field(0, ge=0, lt=2**32, description="Seeds the weights, the order and the augmentation.")
    device: Literal["auto", "cpu", "cuda", "mps"] = Field("auto", description="`auto`: CUDA if present, else the CPU.")
    precision: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto", description="`auto`: mixed precision where the hardware has it."
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.epochs and self.minutes:
            raise ValueError("give `epochs` or `minutes`, not both")
        if self.weights and self.weights.suffix != ".safetensors":
            raise ValueError("`weights` must be a .safetensors file: pickled checkpoints can run code")
        if self.weights and not self.pretrained:
            raise ValueError("`weights` contradicts `pretrained: false`")
        return self

    def overridden(self, values: dict[str, Any]) -> Self:
        """These settings with a run's changes. A new `epochs` replaces `minutes`, and the reverse."""
        own = self.model_dump(mode="json")
        changes = {key: value for key, value in values.items() if key not in own or value != own[key]}
        if changes.get("epochs") or changes.get("minutes"):
            own |= {"epochs": None, "minutes": None}
        return parse(type(self), own | changes, "The run config")


class GridSettings(ModelSettings):
    kind: Literal["grid"] = "grid"
    channels: int = Field(64, ge=16, le=512, multiple_of=8, description="The width of the neck and head.")


class YoloV1Settings(ModelSettings):
    kind: Literal["yolo_v1"] = "yolo_v1"
    backbone: str = Field(DEFAULT_BACKBONE, description="A timm model's name, or `darknet`: the paper's network.")
    image_size: int | None = Field(448, ge=32, le=4096, multiple_of=32, description="The input's side in pixels.")
    learning_rate: float = Field(2e-3, gt=0, description="The peak rate of the layers that start untrained.")
    augment: Augmentations = Field(["zoom", "flip", "colour"], description=_AUGMENT)
    grid_size: int = Field(7, ge=1, le=64, description="S: cells along each side.")
    boxes_per_cell: int = Field(2, ge=1, le=16, description="B: boxes that each cell predicts.")

    @model_validator(mode="before")
    @classmethod
    def _darknet_starts_untrained(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("backbone") == "darknet":
            if values.get("pretrained") or values.get("weights"):
                raise ValueError("`darknet` has no published weights here: set `pretrained: false`")
            return values | {"pretrained": False}
        return values


class MaskRcnnSettings(ModelSettings):
    kind: Literal["mask_rcnn"] = "mask_rcnn"
    backbone: str = Field(DEFAULT_BACKBONE, description="A timm model's name, or `coco`: torchvision's trained model.")
    learning_rate: float = Field(5e-3, gt=0, description="The peak rate of the layers that start untrained.")
    channels: int = Field(64, ge=16, le=512, multiple_of=8, description="The pyramid's width on a timm backbone.")


def _grid_by_default(values: Any) -> Any:
    return {"kind": "grid"} | (values or {}) if isinstance(values, dict | None) else values


AnyModelSettings = Annotated[
    GridSettings | YoloV1Settings | MaskRcnnSettings, Field(discriminator="kind"), BeforeValidator(_grid_by_default)
]

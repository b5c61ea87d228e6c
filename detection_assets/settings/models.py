"""Each kind of model's settings. The descriptions appear in Dagster's Launchpad."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError, ValidationInfo, field_validator, model_validator

from detection_assets.settings.base import Location, Settings, parse
from detection_assets.settings.search import Range, Search

# Each `size`'s backbone, and its width after the backbone.
PRESETS = {
    "small": ("mobilenetv4_conv_small.e2400_r224_in1k", 64),
    "medium": ("convnext_atto.d2_in1k", 96),
    "large": ("convnext_tiny.in12k_ft_in1k", 128),
}

Augmentations = Annotated[
    list[Literal["mosaic", "zoom", "flip", "flip_vertical", "colour"]],
    BeforeValidator(lambda value: [] if value is False else value),
]
_AUGMENT = "Any of mosaic, zoom, flip, flip_vertical and colour."
_UNSEARCHABLE = {"kind", "search", "device", "devices", "tta", "warm_start", "weights"}  # a trial could not tell

Device = Literal["auto", "cpu", "cuda", "mps"]


class ModelSettings(Settings):
    kind: str
    size: Literal["auto", "small", "medium", "large"] = Field(
        "auto", description="A preset backbone and width. `auto`: small on a CPU, medium on a GPU."
    )
    backbone: str = Field("auto", description="A timm model's name. `auto`: that of `size`.")
    pretrained: bool = Field(True, description="Start from the backbone's published weights.")
    weights: Location | None = Field(None, description="A local .safetensors file of the backbone's weights.")
    image_size: int | None = Field(
        None, ge=32, le=4096, multiple_of=32, description="The longer side in pixels. Unset: chosen from the data."
    )
    tile: int | None = Field(None, ge=32, le=4096, description="Work on crops of this side, in original pixels.")
    tile_overlap: float = Field(0.25, gt=0, le=0.5, description="The least share of a tile that the next repeats.")
    batch_size: int | None = Field(None, ge=1, description="Over all devices. Unset: 8 to 32, by the number of images.")
    epochs: int | None = Field(None, ge=1, description="Unset, with no `minutes`: chosen from the data.")
    minutes: float | None = Field(None, gt=0, description="A wall-clock budget, in place of `epochs`.")
    learning_rate: float = Field(7e-3, gt=0, description="The peak rate of the layers that start untrained.")
    augment: Augmentations = Field(["mosaic", "zoom", "flip", "colour"], description=_AUGMENT)
    masks: bool = Field(True, description="Predict masks, if the data has them and the kind can.")
    attributes: bool = Field(True, description="Predict attributes, if the data has them and the kind can.")
    warm_start: bool = Field(True, description="On changed data, start from a champion with the same settings.")
    seed: int = Field(0, ge=0, lt=2**32, description="Seeds the weights, the order and the augmentation.")
    tta: bool = Field(False, description="Fuse predictions over flips and scales.")
    search: Search | None = None
    device: Device = Field("auto", description="`auto`: CUDA if present, else the CPU.")
    devices: int = Field(1, ge=1, le=64, description="How many GPUs, or processes on a CPU, train this one model.")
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
        if self.weights and self.backbone == self.size == "auto":
            raise ValueError("`weights` needs the `backbone` or `size` that they are for")
        if self.batch_size and self.batch_size % self.devices:
            raise ValueError("`batch_size` must be a multiple of `devices`")
        if self.tta and not {"flip", "zoom"} & set(self.augment):
            raise ValueError("`tta` needs `flip` or `zoom` in `augment`: it uses only what the model has learnt")
        return self

    @model_validator(mode="after")
    def _searchable(self, info: ValidationInfo) -> Self:
        """Each value to be tried is checked now, and not hours into the search."""
        names = [name for name in type(self).model_fields if name not in _UNSEARCHABLE]
        for name, choices in self.search.space.items() if self.search else ():
            if name not in names:
                raise ValueError(f"`search.space` cannot hold `{name}`; the keys are {', '.join(names)}")
            for value in (choices.min, choices.max) if isinstance(choices, Range) else choices:
                try:
                    self.model_validate(self._with({name: value, "search": None}), context=info.context)
                except ValidationError as error:
                    raise ValueError(f"`search.space.{name}` holds {value!r}: {error.errors()[0]['msg']}") from None
        return self

    @property
    def local_files(self) -> list[Path]:
        """The user's own files that training starts from."""
        return [self.weights] if self.weights else []

    def sized(self, *, gpu: bool) -> Self:
        """These settings, with what they leave to `size` filled in."""
        size = self.size if self.size != "auto" else "medium" if gpu else "small"
        preset = dict(zip(("backbone", "channels"), PRESETS[size], strict=True)) | {"size": size}
        unset = {name: value for name, value in preset.items() if getattr(self, name, 0) in (None, "auto")}
        return self.model_copy(update=unset)

    def overridden(self, values: dict[str, Any]) -> Self:
        """These settings with a run's changes, which a search then leaves alone."""
        own = self.model_dump(mode="json")
        changes = {key: value for key, value in values.items() if key not in own or value != own[key]}
        if own["search"] and "search" not in changes:
            space = {name: choices for name, choices in own["search"]["space"].items() if name not in changes}
            changes["search"] = own["search"] | {"space": space} if space else None
        return parse(type(self), self._with(changes), "The run config")

    def _with(self, changes: dict[str, Any]) -> dict[str, Any]:
        """A new `epochs` replaces `minutes`, and the reverse."""
        budget = {"epochs": None, "minutes": None} if changes.get("epochs") or changes.get("minutes") else {}
        return self.model_dump(mode="json") | budget | changes


class GridSettings(ModelSettings):
    kind: Literal["grid"] = "grid"
    channels: int | None = Field(None, ge=16, le=512, multiple_of=8, description="The width of the neck and head.")


class YoloV1Settings(ModelSettings):
    kind: Literal["yolo_v1"] = "yolo_v1"
    backbone: str = Field("auto", description="A timm model's name, or `darknet`: the paper's network.")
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
    backbone: str = Field("auto", description="A timm model's name, or `coco`: torchvision's trained model.")
    learning_rate: float = Field(5e-3, gt=0, description="The peak rate of the layers that start untrained.")
    channels: int | None = Field(None, ge=16, le=512, multiple_of=8, description="The pyramid's width.")


class HuggingFaceSettings(ModelSettings):
    kind: Literal["huggingface"] = "huggingface"
    checkpoint: str = Field(description="A detector's name on the Hugging Face Hub, or its folder.")
    image_size: int | None = Field(None, ge=32, le=4096, multiple_of=32, description="The longer side. Unset: 640.")
    learning_rate: float = Field(1e-4, gt=0, description="The peak rate of the layers after the backbone.")
    augment: Augmentations = Field(["zoom", "flip", "colour"], description=_AUGMENT)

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

    @property
    def local_files(self) -> list[Path]:
        folder = Path(self.checkpoint)
        return sorted([*folder.glob("*.json"), *folder.glob("*.safetensors")]) if folder.is_absolute() else []

    def sized(self, *, gpu: bool) -> Self:
        return self


class EnsembleSettings(Settings):
    kind: Literal["ensemble"] = "ensemble"
    members: list[str] = Field(min_length=2)
    device: Device = "auto"


def _grid_by_default(values: Any) -> Any:
    return {"kind": "grid"} | (values or {}) if isinstance(values, dict | None) else values


NetworkSettings = GridSettings | YoloV1Settings | MaskRcnnSettings | HuggingFaceSettings
AnyModelSettings = Annotated[
    NetworkSettings | EnsembleSettings, Field(discriminator="kind"), BeforeValidator(_grid_by_default)
]

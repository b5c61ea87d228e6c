"""The settings that every trained kind of model has. The descriptions appear in Dagster's Launchpad."""

from abc import abstractmethod
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, ValidationInfo, model_validator

from detection_assets.geometry.boxes import round_up
from detection_assets.settings.base import Location, Settings, parse
from detection_assets.settings.card import STRIDE
from detection_assets.settings.search import Range, Search

if TYPE_CHECKING:
    from detection_assets.models.base import Detector

SAM_TINY = "facebook/sam2.1-hiera-tiny"  # the default segmenter

Device = Literal["auto", "cpu", "cuda", "mps"]
Augmentation = Literal["mosaic", "zoom", "flip", "flip_vertical", "colour"]
Augmentations = Annotated[
    list[Augmentation],
    BeforeValidator(lambda value: [] if value is False else value),
    AfterValidator(lambda given: [name for name in get_args(Augmentation) if name in given]),  # order means nothing
    Field(description="Any of mosaic, zoom, flip, flip_vertical and colour."),
]

# A trial could not tell what these change.
_UNSEARCHABLE = {"kind", "search", "device", "devices", "tta", "warm_start", "weights", "start_from"}


class NetworkSettings(Settings):
    """What the network is."""

    kind: str
    image_size: int | None = Field(
        None, ge=32, le=4096, multiple_of=32, description="The longer side in pixels. Unset: chosen from the data."
    )
    tile: int | None = Field(None, ge=32, le=4096, description="Work on crops of this side, in original pixels.")
    tile_overlap: float = Field(0.25, gt=0, le=0.5, description="The least share of a tile that the next repeats.")
    masks: bool = Field(True, description="Predict masks, if the data has them and the kind can.")
    attributes: bool = Field(True, description="Predict attributes, if the data has them and the kind can.")


class TrainingSettings(Settings):
    """How it is trained."""

    batch_size: int | None = Field(None, ge=1, description="Over all devices. Unset: 8 to 32, by the number of images.")
    epochs: int | None = Field(None, ge=1, description="Unset, with no `minutes`: chosen from the data.")
    minutes: float | None = Field(None, gt=0, description="A wall-clock budget. With `epochs`, the sooner holds.")
    restart_after: int | None = Field(
        None, ge=1, description="Finish the schedule in this many epochs, then run it again in the rest of the budget."
    )
    learning_rate: float = Field(7e-3, gt=0, description="The peak rate of the layers that start untrained.")
    augment: Augmentations = ["mosaic", "zoom", "flip", "colour"]
    seed: int = Field(0, ge=0, lt=2**32, description="Seeds the weights, the order and the augmentation.")
    precision: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto", description="`auto`: mixed precision where the hardware has it."
    )
    search: Search | None = None
    start_from: Location | None = Field(None, description="An exported bundle, whose weights it starts from.")


class RunSettings(Settings):
    """Where and how it runs. A training is not given these, so they are not in its key."""

    device: Device = Field("auto", description="`auto`: CUDA if present, else the CPU.")
    devices: int = Field(1, ge=1, le=64, description="How many GPUs, or processes on a CPU, train this one model.")
    warm_start: bool = Field(True, description="On changed data, start from a champion with the same settings.")
    tta: bool = Field(False, description="Fuse predictions over flips and scales.")


class ModelSettings(RunSettings, TrainingSettings, NetworkSettings):
    """A kind of model is a subclass, which narrows `kind` to its name. Any field that it adds is in a training's key.

    Its module must not import PyTorch, because every command reads the project file.
    """

    revision: ClassVar[int] = 1  # raise it when the kind's code or a default changes what the same settings train
    predicts_instances: ClassVar[bool] = False  # masks and attributes
    default_image_size: ClassVar[int | None] = None  # None: chosen from the data
    target_fields: ClassVar[tuple[str, ...]] = ()  # its own fields that the input's shape or the cell targets follow

    @staticmethod
    @abstractmethod
    def detector() -> "type[Detector]":
        """The network's class, imported on demand."""

    def local_files(self) -> dict[str, list[Path]]:
        """For each field that names the user's own files: those files. They are keyed by content, and not by path."""
        return {}

    def sized(self, *, gpu: bool) -> Self:
        """These settings, with what they leave to the hardware filled in."""
        return self

    @property
    def fixed_image_size(self) -> int | None:
        """None if the data decides. Without an `image_size`, tiles stay at their own resolution."""
        return self.image_size or (self.tile and round_up(self.tile, STRIDE)) or self.default_image_size

    def for_training(self) -> Self:
        """These settings, with all that cannot change the weights back at its default."""
        unused = list(RunSettings.model_fields)
        if not self.tile:
            unused.append("tile_overlap")
        if not self.predicts_instances:
            unused += ["masks", "attributes"]
        return self._with_defaults(unused)

    def for_targets(self) -> Self:
        """These settings, with all that cannot change the targets back at its default."""
        used = {*NetworkSettings.model_fields, *self.target_fields}
        return self.for_training()._with_defaults(type(self).model_fields.keys() - used)

    def overridden(self, values: dict[str, Any], folder: Path | None = None) -> Self:
        """These settings with a run's changes, which a search then leaves alone. Their paths start at `folder`."""
        present = self.model_dump(mode="json")
        changes = {key: value for key, value in values.items() if key not in present or value != present[key]}
        if present["search"] and "search" not in changes:
            space = {name: choices for name, choices in present["search"]["space"].items() if name not in changes}
            changes["search"] = present["search"] | {"space": space} if space else None
        return parse(type(self), self._values_with(changes), "The run config", folder)

    def _with_defaults(self, names: Collection[str]) -> Self:
        fields = type(self).model_fields
        return self.model_copy(update={name: fields[name].get_default(call_default_factory=True) for name in names})

    def _values_with(self, changes: dict[str, Any]) -> dict[str, Any]:
        """A new `epochs` replaces a lone `minutes`, and the reverse."""
        replaces = (changes.get("epochs") or changes.get("minutes")) and not (self.epochs and self.minutes)
        budget = {"epochs": None, "minutes": None} if replaces else {}
        return self.model_dump(mode="json") | budget | changes

    @model_validator(mode="after")
    def _consistent(self) -> Self:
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
                    self.model_validate(self._values_with({name: value, "search": None}), context=info.context)
                except ValidationError as error:
                    raise ValueError(f"`search.space.{name}` holds {value!r}: {error.errors()[0]['msg']}") from None
        return self

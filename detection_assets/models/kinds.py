"""The table of kinds, ours and other packages'. Nothing outside `models` names one."""

from contextlib import suppress
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import PlainValidator, SerializeAsAny, ValidationInfo

from detection_assets.errors import UserError, load_plugin
from detection_assets.models.auto.settings import AUTO, AutoSettings
from detection_assets.models.ensemble import ENSEMBLE, EnsembleSettings
from detection_assets.models.grid.settings import GridSettings
from detection_assets.models.huggingface.settings import HuggingFaceSettings
from detection_assets.models.mask_rcnn.settings import MaskRcnnSettings
from detection_assets.models.start import inherited
from detection_assets.models.yolo_v1.settings import YoloV1Settings
from detection_assets.settings.models import ModelSettings

if TYPE_CHECKING:
    from detection_assets.models.base import Detector

ENTRY_POINTS = "detection_assets.models"
DEFAULT_KIND = "grid"

_BUILT_IN: dict[str, type[ModelSettings]] = {
    "grid": GridSettings,
    "yolo_v1": YoloV1Settings,
    "mask_rcnn": MaskRcnnSettings,
    "huggingface": HuggingFaceSettings,
}


def kind_names() -> list[str]:
    """The kinds of network, which is all but `auto` and the ensemble."""
    return list(dict.fromkeys([*_BUILT_IN, *sorted(entry_points(group=ENTRY_POINTS).names)]))


@cache
def settings_class(kind: str) -> type[ModelSettings]:
    """Another package's kind is imported only when a project or a card names it."""
    if kind in _BUILT_IN:
        return _BUILT_IN[kind]
    for entry in entry_points(group=ENTRY_POINTS, name=kind):
        return load_plugin(entry)
    raise UserError(f"No installed package has the kind of model `{kind}`.")


def detector_class(kind: str) -> "type[Detector]":
    return settings_class(kind).detector()


def _of_start(values: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
    """A bundle that cannot be read fails its model's training, and not every command."""
    with suppress(UserError):
        if isinstance(values.get("start_from"), str):
            own = inherited(Path(info.context or ".", Path(values["start_from"]).expanduser()))
            return own if values.get("kind", own["kind"]) == own["kind"] else {}
    return {}


def _parse_by_kind(values: Any, info: ValidationInfo) -> ModelSettings | EnsembleSettings:
    if isinstance(values, ModelSettings | EnsembleSettings):
        return values
    if not isinstance(values, dict | None):
        raise ValueError("a model is a mapping of its settings")
    values = {"kind": DEFAULT_KIND} | _of_start(values or {}, info) | (values or {})
    if values["kind"] == ENSEMBLE:
        return EnsembleSettings.model_validate(values)
    if values["kind"] == AUTO:
        return AutoSettings.model_validate(values)
    if str(values["kind"]) not in _BUILT_IN and values["kind"] not in kind_names():
        kinds = ", ".join(map(repr, [*kind_names(), AUTO, ENSEMBLE]))
        raise ValueError(f"there is no `kind` {values['kind']!r}; the kinds are {kinds}")
    return settings_class(values["kind"]).model_validate(values, context=info.context)


AnyModelSettings = Annotated[ModelSettings | EnsembleSettings, PlainValidator(_parse_by_kind), SerializeAsAny()]

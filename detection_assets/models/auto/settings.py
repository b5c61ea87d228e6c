"""The settings of a model that leaves its kind open."""

from typing import Literal, NoReturn, Self

from pydantic import Field, model_validator

from detection_assets.models.grid.settings import GridSettings
from detection_assets.models.huggingface.settings import HuggingFaceSettings
from detection_assets.settings.models import ModelSettings

AUTO = "auto"


class AutoSettings(ModelSettings):
    """Whatever is given is passed on to the kind that is chosen."""

    revision = 3 + GridSettings.revision + HuggingFaceSettings.revision  # the first term is the plan's own
    predicts_instances = True

    kind: Literal["auto"] = "auto"
    plan_for: Literal["auto", "cpu", "gpu"] = Field(
        "auto", description="The hardware that the start and the budget must suit. `auto`: that which trains it."
    )
    tta: bool | None = Field(None, description="Fuse predictions over flips and scales. Unset: chosen.")  # type: ignore[assignment]

    @staticmethod
    def detector() -> NoReturn:
        raise TypeError("Only the kind that `auto` chooses has a network.")

    def sized(self, *, gpu: bool) -> Self:
        return self.model_copy(update={"plan_for": "gpu" if gpu else "cpu"}) if self.plan_for == "auto" else self

    @model_validator(mode="after")
    def _suits_every_kind(self) -> Self:
        for name in ("learning_rate", "search", "start_from"):
            if getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f"`{name}` depends on the kind, so name the one that the report says `auto` chose")
        return self

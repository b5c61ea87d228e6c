"""A search over a model's settings, and its result."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, Discriminator, Field, Tag, model_validator

from detection_assets.settings.base import Settings
from detection_assets.store.stage import Facts


class Range(Settings):
    min: float
    max: float
    log: bool = False

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min >= self.max:
            raise ValueError("`min` must be under `max`")
        if self.log and self.min <= 0:
            raise ValueError("`log` needs a `min` above 0")
        return self


Choices = Annotated[
    Annotated[Range, Tag("range")] | Annotated[list[Any], Field(min_length=1), Tag("list")],
    Discriminator(lambda value: "range" if isinstance(value, dict | Range) else "list"),
]


class Search(Settings):
    """It ends at `trials` or after `minutes`, whichever comes first."""

    space: dict[str, Choices] = Field(min_length=1)
    trials: int | None = Field(None, ge=1)
    minutes: float | None = Field(None, gt=0)
    folds: int | None = Field(None, ge=2, le=20)

    @model_validator(mode="after")
    def _bounded(self) -> Self:
        if not (self.trials or self.minutes):
            raise ValueError("give the search a budget: `trials` or `minutes`")
        return self


class SearchTrial(BaseModel):
    trial: int  # from 1
    changes: dict[str, Any]  # to the model's settings
    outcome: str
    ap: float | None
    seconds: float


class SearchResult(Facts):
    winner: dict[str, Any]  # the best trial's changes
    trials: list[SearchTrial]
    folds: int | None

    def identity(self) -> Any:
        return self.model_dump(exclude={"trials": {"__all__": {"seconds"}}})

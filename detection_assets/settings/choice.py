"""What a model of `kind: auto` records of its choice."""

from typing import Any

from pydantic import BaseModel


class Decision(BaseModel):
    subject: str
    choice: str
    reason: str


class Choice(BaseModel):
    asked: dict[str, Any]  # the model's own settings
    decisions: list[Decision]
    kept: bool  # it was made for earlier data
    tta: bool = False  # where the model's own settings leave it open

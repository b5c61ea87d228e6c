"""How each request for a model was met, so that asking again gives the same one whatever has happened since."""

from dataclasses import dataclass

from pydantic import BaseModel

from detection_assets.state.folder import State


class TrainingRecord(BaseModel):
    version: str
    parent: str | None  # the version that it started from
    gpu: bool  # whose presets filled in what the settings left open
    attempt: int  # how many times it has been forced


@dataclass(frozen=True)
class Trainings:
    """A request is the fingerprint of a model's data and settings."""

    state: State
    model: str

    def get(self, request: str) -> TrainingRecord | None:
        return self.state.read(self._name(request), TrainingRecord)

    def put(self, request: str, record: TrainingRecord) -> None:
        self.state.write(self._name(request), record)

    def _name(self, request: str) -> str:
        return f"trainings/{self.model}/{request}.json"

"""What a finished training says of itself. Reading it needs no PyTorch."""

from pydantic import BaseModel


class TrainingSummary(BaseModel):
    epochs: int
    best_epoch: int
    val_ap: float
    val_images_by_rank: list[int]
    seconds: float
    batch_size: int
    parameters: int
    hardware: str
    skipped_steps: int = 0  # whose loss or gradients were not finite

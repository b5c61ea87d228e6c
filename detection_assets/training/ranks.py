"""The processes that train one model together. A process on its own is rank 0 of 1."""

from typing import Any, TypeVar

from torch import distributed

Value = TypeVar("Value")


def number() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def count() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def gathered(value: Value) -> list[Value]:
    """Every rank's value. It returns once all have called it."""
    values: list[Any] = [value] * count()
    if count() > 1:
        distributed.all_gather_object(values, value)
    return values


def agreed(value: Value) -> Value:
    """Rank 0's value, for decisions that depend on the clock."""
    return gathered(value)[0]

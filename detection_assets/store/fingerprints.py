"""Short, stable hashes of JSON values and tables. Baseline files and the state hold them, so they never change."""

import hashlib
import json
from typing import Any

import pandas as pd
from pydantic import BaseModel
from pydantic_core import to_jsonable_python


def fingerprint(*inputs: Any) -> str:
    """A hash of the content of JSON values, settings and data frames."""
    return hashlib.sha256(json.dumps(inputs, sort_keys=True, default=_plain).encode()).hexdigest()[:16]


def _plain(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    if not isinstance(value, pd.DataFrame):
        return to_jsonable_python(value)
    digest = hashlib.sha256()
    for start in range(0, len(value), 10_000):  # in pieces, since masks can make a table large
        digest.update(value[start : start + 10_000].to_json(orient="values", double_precision=15).encode())
    return digest.hexdigest()

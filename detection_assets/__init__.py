"""A Dagster pipeline from labelled images to trained detectors, mAP and reports.

>>> import detection_assets as da
>>> model = da.train("photos/", minutes=2)
>>> model.predict("new.jpg")
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from detection_assets.cores import limit_spinning

if TYPE_CHECKING:
    from detection_assets.api.labels import Labels, read, score
    from detection_assets.api.model import Model, load, to_supervision
    from detection_assets.api.training import train
    from detection_assets.errors import UserError

__all__ = ["Labels", "Model", "UserError", "load", "read", "score", "to_supervision", "train"]

limit_spinning()

# Each is imported when it is first used, so that serving never pays for training's packages.
_MODULES = {
    **dict.fromkeys(["Labels", "read", "score"], "api.labels"),
    **dict.fromkeys(["Model", "load", "to_supervision"], "api.model"),
    "train": "api.training",
    "UserError": "errors",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

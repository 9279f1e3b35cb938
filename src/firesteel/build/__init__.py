"""Turns kernels into machine code, in worker processes and through a cache.

Names load when first used, since a worker imports this package and needs none of them.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from firesteel.build.batch import Batch, HeadStart, build, submit
    from firesteel.build.workers import start_workers

__all__ = ["Batch", "HeadStart", "build", "start_workers", "submit"]

_HOMES = {"Batch": "batch", "HeadStart": "batch", "build": "batch", "submit": "batch", "start_workers": "workers"}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

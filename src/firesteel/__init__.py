"""A compiler for PyTorch programs.

Names load when first used, since a build worker imports this package and must not load torch.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from firesteel.errors import BuildError, FallbackWarning, FiresteelError, FormatError, LaunchError, UnsupportedError

if TYPE_CHECKING:
    from firesteel.api.backend import backend_report
    from firesteel.api.direct import compile
    from firesteel.api.loaded import load
    from firesteel.driver.report import Report

__all__ = [
    "BuildError",
    "FallbackWarning",
    "FiresteelError",
    "FormatError",
    "LaunchError",
    "Report",
    "UnsupportedError",
    "backend_report",
    "compile",
    "load",
]

_HOMES = {
    "compile": "firesteel.api.direct",
    "backend_report": "firesteel.api.backend",
    "Report": "firesteel.driver.report",
    "load": "firesteel.api.loaded",
}
# Stored pickles and the installed entry point name these, under modules that this package answers for.
_STORED = {
    "firesteel.backend": ("backend", "firesteel.api.backend"),
    "firesteel.compiled": ("Compiled", "firesteel.api.compiled"),
    "firesteel.module": ("compile_module", "firesteel.api.module"),
    "firesteel.options": ("Options", "firesteel.driver.options"),
}
_HOMES.update(_STORED.values())
sys.modules.update(dict.fromkeys(_STORED, sys.modules[__name__]))


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("firesteel")
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'firesteel' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

"""A compiler for PyTorch programs.

Names load when first used, since a build worker imports this package and must not load torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from firesteel.errors import BuildError, FallbackWarning, FiresteelError, FormatError, LaunchError, UnsupportedError

if TYPE_CHECKING:
    from firesteel.backend import backend_report
    from firesteel.direct import compile
    from firesteel.report import Report
    from firesteel.saved.loading import load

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
    "compile": "firesteel.direct",
    "backend_report": "firesteel.backend",
    "Report": "firesteel.report",
    "load": "firesteel.saved.loading",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("firesteel")
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'firesteel' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

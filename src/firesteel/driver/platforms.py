"""The systems and Pythons on which firesteel compiles. Elsewhere every module still imports, and PyTorch does the work.

Native code and the tracer read CPython's own structures, so a version is listed only once it has been tested.
"""

import sys

from firesteel.errors import UnsupportedError

OLDEST_PYTHON, NEWEST_PYTHON = (3, 11), (3, 14)
_SYSTEMS = {"darwin": "macOS", "win32": "Windows"}


def obstacle_in_platform() -> str:
    """Why nothing can be compiled in this process, on any processor. Empty if it can."""
    if (system := sys.platform) != "linux":
        return f"firesteel compiles only on Linux, and this is {_SYSTEMS.get(system, system)}"
    name, version = sys.implementation.name, sys.version_info[:2]
    if name != "cpython" or not OLDEST_PYTHON <= version <= NEWEST_PYTHON:
        oldest, newest, this = (f"{major}.{minor}" for major, minor in (OLDEST_PYTHON, NEWEST_PYTHON, version))
        name = "Python" if name == "cpython" else name
        return f"firesteel compiles only on CPython {oldest} to {newest}, and this is {name} {this}"
    # Such a build lays its objects out differently, even with the GIL turned on.
    return "firesteel compiles only on a Python with the GIL, and this one is free-threaded" * ("t" in sys.abiflags)


def refuse(obstacle: str) -> None:
    """For work that PyTorch cannot do instead."""
    if obstacle:
        raise UnsupportedError(f"{obstacle}.")

"""What a Dask worker runs. The scheduler imports this module too, so it loads the rest lazily."""

import asyncio
import os
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from firesteel.tune.runner import Runner

_RECURSION_LIMIT = 20_000  # expressions are encoded recursively


@cache
def release() -> str:
    """Identifies this release by source hash too, since trials and images are valid only for identical source."""
    from firesteel.build.cache import key_of

    try:
        number = version("firesteel")
    except PackageNotFoundError:
        number = "of no version"
    return f"firesteel {number} with llvmlite {version('llvmlite')} (source {key_of()[:12]})"


async def describe() -> dict[str, Any]:
    return await asyncio.to_thread(_description)  # importing torch would stop the worker's heartbeat


def build(texts: list[str]) -> list[tuple[bytes, str]]:
    """For each trial, the packed code of its two schedules, or the reason why there is none."""
    from firesteel.build.cache import pack
    from firesteel.tune import builder
    from firesteel.tune.trials import Trial

    with _host_to_ourselves():
        built = builder.build([Trial.from_json(text) for text in texts])
    return [(pack([image for image in (x.candidate, x.reference) if image]), x.error) for x in built]


def run(texts: list[str], code: list[tuple[bytes, str]], careful: bool) -> list[str]:
    from firesteel.build.cache import unpack
    from firesteel.tune.builder import Built
    from firesteel.tune.trials import Trial

    trials, images = [Trial.from_json(text) for text in texts], []
    for packed, error in code:
        candidate, reference = unpack(packed) or (None, None)
        images.append(Built(candidate, reference, error))
    with _host_to_ourselves():
        outcomes = (_runner().compare if careful else _runner().run)(trials, images)
    return [outcome.to_json() for outcome in outcomes]


@cache
def _runner() -> "Runner":
    """Its process ends with the worker."""
    from firesteel.tune.runner import Runner

    return Runner()


def _description() -> dict[str, Any]:
    import psutil

    from firesteel.build.cores import usable_cores
    from firesteel.driver.host import resolve_target, runnable_targets
    from firesteel.ir import serial

    sys.setrecursionlimit(max(sys.getrecursionlimit(), _RECURSION_LIMIT))
    # Not PyTorch's thread count, which Dask sets to 1 in its workers.
    processors = usable_cores()
    cores = min(processors, psutil.cpu_count(logical=False) or processors)
    targets = tuple(resolve_target(name, cores) for name in runnable_targets())
    return {"release": release(), "host": _host(), "targets": serial.dumps(targets), "processors": processors}


def _host() -> str:
    """Containers on one machine have names of their own, and share its cores and its boot."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return file.read().strip()
    except OSError:
        return socket.gethostname()


@contextmanager
def _host_to_ourselves() -> Iterator[None]:
    """Lock the host against other tuners' tasks and a killed tuner's leftovers. A tuner never overlaps its own."""
    import fcntl  # Windows has none

    path = os.path.join(tempfile.gettempdir(), f"firesteel-tune-{os.geteuid()}.lock")
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)

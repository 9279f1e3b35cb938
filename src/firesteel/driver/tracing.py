"""Running a trace with the user's objects to itself, and what compiled programs do when they are called inside one."""

import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

from firesteel.capture.result import Untraceable
from firesteel.driver import exclusion
from firesteel.errors import FiresteelError

T = TypeVar("T")

_tracer = threading.local()


class ProgramFailed(Exception):
    """The program has raised while it was traced. Its error is the cause."""


def trace_alone(trace: Callable[[], T], state_lock: "threading.RLock", optional: bool = False) -> T | None:
    """An `optional` trace is skipped, which gives None, if calls that run as Python do not end in time."""
    with exclusion.alone(insist=optional) as quiet, state_lock:
        _tracer.active = True
        try:
            return trace() if quiet or not optional else None
        except (Untraceable, FiresteelError):
            raise
        except Exception as error:
            raise ProgramFailed from error
        finally:
            _tracer.active = False


def is_traced() -> bool:
    """Whether Dynamo or our own tracer is running the caller, and so should see the original program."""
    return torch.compiler.is_dynamo_compiling() or getattr(_tracer, "active", False)


def inline(function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """Call it as a part of the program that `is_traced`."""
    if not torch.compiler.is_dynamo_compiling():
        from firesteel.capture.python.observer import active

        if observer := active.get():
            return observer.inline(function, args, kwargs)
    return function(*args, **kwargs)

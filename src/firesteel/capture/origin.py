"""The line of the user's program that is running."""

import os
import re
import sys
from contextvars import ContextVar
from functools import cache
from types import FrameType

import torch

_LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep, "<frozen")
_STANDARD = os.path.dirname(os.__file__) + os.sep
_COMMANDS = os.path.join(_LIBRARIES[1], "cli", "")  # above these there is only the command line's parser
UNKNOWN = "an unknown line"

_FRAME = re.compile(r'File "(.*)", line (\d+), in (.*)')

# While a graph is run in place of the user's code: the formatted stack that made its current node.
recorded_stack: ContextVar[str | None] = ContextVar("recorded_stack", default=None)


@cache
def _user_file(path: str) -> str | None:
    """The name of a file of the user's. It is empty for one of the commands', and None for any other."""
    if path.startswith(_COMMANDS):
        return ""
    standard = path.startswith(_STANDARD) and "-packages" not in path
    return None if standard or path.startswith(_LIBRARIES) else os.path.basename(path)


def is_users(frame: FrameType) -> bool:
    """Whether the code is neither Python's, PyTorch's nor firesteel's."""
    return bool(_user_file(frame.f_code.co_filename))


def user_line() -> str:
    """Such as "model.py:41, in Head.forward"."""
    stack = recorded_stack.get()
    for path, line, function in reversed(_FRAME.findall(stack)) if stack else ():
        if name := _user_file(path):
            return f"{name}:{line}, in {function}"
    return line_of(sys._getframe(1))


def line_of(frame: FrameType | None) -> str:
    """The user's line that `frame` is at, or was called from."""
    while frame is not None:
        code = frame.f_code
        if name := _user_file(code.co_filename):
            return f"{name}:{frame.f_lineno}, in {code.co_qualname}"
        frame = frame.f_back if name is None else None
    return UNKNOWN

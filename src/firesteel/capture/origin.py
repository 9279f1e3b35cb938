"""The line of the user's program that is running."""

import os
import sys
from functools import cache
from types import FrameType

import torch

_LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)


@cache
def _user_file(path: str) -> str | None:
    return None if path.startswith(_LIBRARIES) or path.endswith("contextlib.py") else os.path.basename(path)


def user_line() -> str:
    """Such as "model.py:41, in Head.forward"."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if name := _user_file(frame.f_code.co_filename):
            return f"{name}:{frame.f_lineno}, in {frame.f_code.co_qualname}"
        frame = frame.f_back
    return "an unknown line"

"""Linux's permission to use AMX, without which the first use of a tile raises SIGILL."""

import ctypes
import platform
from functools import cache

_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


@cache
def request_tiles() -> bool:
    """Whether it is granted. It then holds for all threads and for forked children, but not across an `exec`."""
    arguments = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return platform.machine() == "x86_64" and ctypes.CDLL(None).syscall(*arguments) == 0

"""The interpreter's settings while compiling."""

import gc
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_RECURSION_LIMIT = 20_000  # expressions are rewritten recursively

_limits: dict[object, int] = {}  # for each compilation under way, the recursion limit from before the first
_limit_lock = threading.RLock()
os.register_at_fork(before=_limit_lock.acquire, after_in_parent=_limit_lock.release, after_in_child=_limit_lock.release)


@contextmanager
def room_to_compile(collect: bool = False) -> Iterator[None]:
    """Compiling makes many objects and little garbage, so the cycle collector would only cost time.

    It must go on, with `collect`, while the user's code runs in another thread.
    """
    pausing, mine = gc.isenabled() and not collect, object()
    if pausing:
        gc.disable()
    with _limit_lock:
        _limits[mine] = next(iter(_limits.values()), sys.getrecursionlimit())
        sys.setrecursionlimit(max(_limits[mine], _RECURSION_LIMIT))
    try:
        yield
    finally:
        with _limit_lock:
            limit = _limits.pop(mine)
            if not _limits:
                sys.setrecursionlimit(limit)
        if pausing:
            gc.enable()

"""What runs inside a worker process: read a job, answer with its image, and again.

Standard input is a two-way socket that carries one line of JSON for each job and each answer.
"""

import ctypes
import gc
import json
import os
import select
import signal
import sys
import threading
from binascii import b2a_base64
from contextlib import suppress
from typing import Any

_CHANNEL = 0
_SET_PARENT_DEATH_SIGNAL = 1
_SPARE_BYTES = 8 << 20
_PAUSE_SECONDS = 0.1
_WARM_UP = "define void @f(ptr %p) nounwind {\nstore <4 x float> splat (float 1.0), ptr %p, align 4\nret void\n}"


def main(parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGCONT)  # the parent may die while this is paused
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    sys.setrecursionlimit(20_000)  # emitters recurse over expressions, and here a crash harms nobody
    _prepare()
    gc.freeze()
    gc.enable()
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # only glibc needs asking
    resident = 0
    with open(_CHANNEL, "rb", closefd=False) as jobs, open(_CHANNEL, "wb", closefd=False) as answers:
        for line in jobs:
            answers.write(json.dumps(_answer(line) | {"resident": resident}).encode() + b"\n")
            answers.flush()
            # Keep a little spare memory for a job that follows at once, which would only fault the same pages back in.
            if _resident_bytes() > resident + _SPARE_BYTES or not _job_arrives(_PAUSE_SECONDS):
                gc.collect()
                if trim:
                    trim(0)
                resident = _resident_bytes()


def _job_arrives(seconds: float) -> bool:
    return bool(select.select([_CHANNEL], [], [], seconds)[0])


def _exit_with(parent: int) -> None:
    """End the process when the channel closes or the parent dies, even in the middle of a job."""
    hangup = select.poll()
    hangup.register(_CHANNEL, select.POLLHUP)
    while not hangup.poll(500) and os.getppid() == parent:
        pass
    os._exit(0)


def _prepare() -> None:
    """Do ahead of the first job, while the parent is still tracing, whatever every job needs."""
    import firesteel.ir.serial
    from firesteel.ir.target import TARGETS

    with suppress(Exception):  # the job that needs it will report the error
        import firesteel.cpu.algorithms
        import firesteel.cpu.emit  # noqa: F401
        from firesteel.build.codegen import image_from_text

        native = [target for target in TARGETS.values() if target.triple.startswith(os.uname().machine)]
        if native and not _job_arrives(0):
            image_from_text(_WARM_UP, "f", native[0])


def _answer(line: bytes) -> dict[str, Any]:
    from firesteel.backends import backend_of, schedule_named
    from firesteel.ir import serial

    try:
        job = serial.loads(line, schedule_named)
        image = backend_of(job.target).build(job)
    except Exception:
        import traceback

        return {"error": traceback.format_exc()}
    return {"code": b2a_base64(image.code).decode(), "entry": image.entry, "imports": image.imports}


def _resident_bytes() -> int:
    try:
        with open("/proc/self/statm", "rb") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        return 0

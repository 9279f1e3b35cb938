"""The native entry point that every program shares: an interpreter of `ir.bytecode`."""

import platform

from firesteel.cpu.entry.flow import module_of
from firesteel.cpu.entry.interpreter import emit_interpreter
from firesteel.cpu.entry.run import emit_run
from firesteel.cpu.entry.worker import emit_worker


def emit_entry(triple: str = "") -> str:
    """An LLVM module whose `entry` is a CPython fast-call function. It is for the host, unless `triple` is given.

    `run` comes first, so a host without Python finds it at the image's first byte.
    """
    x86 = (triple or platform.machine()).startswith("x86")
    return module_of(emit_run(), emit_worker(x86), emit_interpreter())

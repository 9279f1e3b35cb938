"""The native entry point that every program shares: an interpreter of `ir.bytecode`."""

import platform

from firesteel.cpu.entry.flow import module_of
from firesteel.cpu.entry.interpreter import emit_interpreter
from firesteel.cpu.entry.launches import emit_worker


def emit_entry(triple: str = "") -> str:
    """An LLVM module whose `entry` is a CPython fast-call function. It is for the host, unless `triple` is given."""
    return module_of(emit_interpreter(), emit_worker(x86=(triple or platform.machine()).startswith("x86")))

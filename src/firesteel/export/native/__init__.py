"""The C interface of an exported library, as LLVM IR. It is the same for every program, and follows a description."""

from firesteel.cpu.entry.flow import module_of
from firesteel.cpu.entry.run import emit_run
from firesteel.cpu.entry.worker import emit_worker
from firesteel.export.native import calls, errors, frames, models, pool, ports


def emit_interface(x86: bool) -> str:
    parts = errors.emit(), pool.emit(x86), frames.emit(), models.emit(x86), ports.emit(), calls.emit()
    return module_of(emit_run(), emit_worker(x86), *(function for part in parts for function in part))

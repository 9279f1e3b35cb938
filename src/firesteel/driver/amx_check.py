"""Before a machine first runs AMX kernels, they are compared with the vector kernels in a process of their own.

That process runs `main`, and needs neither PyTorch nor LLVM.
"""

import ctypes
import os
import signal
import struct
import subprocess
import sys
import warnings
from dataclasses import replace
from functools import cache as once
from random import Random
from typing import Any

from firesteel import build
from firesteel.build import cache
from firesteel.errors import BuildError, first_line
from firesteel.ir.image import Job
from firesteel.ir.target import AMX, AMX_INT8, Target
from firesteel.runtime.loader import load
from firesteel.runtime.permission import request_tiles

_ROWS, _DEPTH, _COLUMNS = 70, 96, 50  # whole tiles, and a tail each way
_PADDED_DEPTH = 128  # whole tiles of bytes
_BOOT = "import sys; sys.path[:] = sys.argv[1:]; from firesteel.driver.amx_check import main; main()"
_DIFFERS = 3  # an exit status
_PATIENCE_SECONDS = 120


def amx_works(target: Target) -> bool:
    """If not, this warns, once in a process."""
    return _works(replace(target, threads=1, winograd=True))


@once
def _works(target: Target) -> bool:
    key = cache.key_of("amx", repr(target), os.uname().release, os.uname().version)
    try:
        if (fault := cache.fetch(key)) is None:
            cache.store(key, fault := _fault(target).encode())
    except (OSError, BuildError, subprocess.SubprocessError) as error:  # not the CPU's doing, so it is not remembered
        fault = f"the check did not run ({first_line(error)})".encode()
    if fault:
        message = f"firesteel is using vector kernels, since AMX failed its check: {fault.decode()}."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return not fault


def _fault(target: Target) -> str:
    """Empty if each two kernels agree."""
    jobs = _jobs(target)
    code = cache.pack(build.build(jobs, ["the check of AMX"] * len(jobs)))
    home = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    command = [sys.executable or "python3", "-S", "-P", "-c", _BOOT, home, *filter(None, sys.path)]
    done = subprocess.run(command, input=code, capture_output=True, timeout=_PATIENCE_SECONDS)
    if -done.returncode in (signal.SIGILL, signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE):
        return f"it raised {signal.Signals(-done.returncode).name}"
    if done.returncode == _DIFFERS:
        return "its product differs from the vector kernel's"
    if done.returncode or done.stdout != b"equal":
        raise ChildProcessError(f"exit status {done.returncode}")
    return ""


def _jobs(target: Target) -> list[Job]:
    """Each product as one task, on tiles and then on vectors. They have every tile instruction that kernels use."""
    from firesteel.backends import schedule_named
    from firesteel.ir import scalar
    from firesteel.ir.dtypes import BF16, F32, I8, I32, U8
    from firesteel.ir.index import var
    from firesteel.ir.kernel import Kernel, Store
    from firesteel.ir.quantized import GROUP, QuantizedWeight

    i, j, k, lanes = var("i0", _ROWS), var("i1", _COLUMNS), var("k0", _DEPTH), target.vector_bytes // 4
    floats = scalar.load(1, BF16, k * _COLUMNS + j).to(F32)
    codes = QuantizedWeight(scalar.load(2, U8, 0), scalar.load(1, BF16, 0), 8, _DEPTH // GROUP, j, k).element()
    rows = scalar.load(0, BF16, i * _DEPTH + k).to(F32)
    of_floats, of_codes = scalar.dot(rows, floats, k), scalar.dot(rows, codes, k)
    # Random bytes are as good a packed weight as any. The vector kernel reads them where the tiles expect them.
    unsigned, tiles = scalar.load(4, U8, i * _DEPTH + k).to(I32), {"rows": 32, "vectors": 32 // lanes}
    places = j * _DEPTH + k, j // 16 * 16 * _PADDED_DEPTH + k // 4 * 64 + j % 16 * 4 + k % 4
    packed, in_place = (scalar.dot(unsigned, scalar.load(5, I8, at).to(I32), k).to(F32) for at in places)
    cases: list[tuple[str, Any, str, dict[str, Any]]] = [
        (AMX.feature, of_floats, "amx", {**tiles, "stream": True}),
        (AMX.feature, of_floats, "matmul", {}),
        (AMX_INT8, of_codes, "quantized_amx", {**tiles, "rows": 12}),
        (AMX_INT8, of_codes, "quantized", {}),
        (AMX_INT8, packed, "amx", {**tiles, "packed": True, "stage_left": True}),
        (AMX_INT8, in_place, "matmul", {}),
    ]
    shared: Any = {"lanes": lanes, "vector_axis": 1, "row_block": _ROWS, "column_block": _COLUMNS}
    jobs = []
    for feature, total, name, fields in cases:
        if target.has(feature):
            store, weights = Store(3, i * _COLUMNS + j, total), (5,) * (total is packed)
            kernel = Kernel((i, j), (store,), (BF16, BF16, U8, F32, U8, I8), weights=weights)  # type: ignore[arg-type]
            jobs.append(Job(target, kernel, schedule_named(name)(**shared, **fields)))
    return jobs


def main() -> None:
    import resource  # Windows has none

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    request_tiles()
    code, random = load(cache.unpack(sys.stdin.buffer.read())), Random(0)
    # Every sum of these is exact in float32, in any order. The two quantised kernels round alike.
    operands = [
        ctypes.create_string_buffer(b"".join(struct.pack("<f", random.randint(-255, 255))[2:] for _ in range(count)))
        for count in (_ROWS * _DEPTH, _DEPTH * _COLUMNS)
    ]
    operands.append(ctypes.create_string_buffer(random.randbytes(_DEPTH * 64)))  # whole panels of codes
    unsigned = ctypes.create_string_buffer(random.randbytes(_ROWS * _DEPTH))
    panels = (random.randbytes(16 * _DEPTH).ljust(16 * _PADDED_DEPTH, b"\0") for _ in range(0, _COLUMNS, 16))
    signed = ctypes.create_string_buffer(b"".join(panels))
    results = [(ctypes.c_float * (_ROWS * _COLUMNS))() for _ in code.addresses]
    for address, result in zip(code.addresses, results, strict=True):
        kernel = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)(address)
        buffers: list[ctypes.Array[Any]] = [*operands, result, unsigned, signed]
        kernel(0, 1, (ctypes.c_void_p * 6)(*map(ctypes.addressof, buffers)))
    if any(ours[:] != theirs[:] or not any(ours) for ours, theirs in zip(results[::2], results[1::2], strict=True)):
        sys.exit(_DIFFERS)
    sys.stdout.write("equal")

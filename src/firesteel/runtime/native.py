"""The entry point in this process, and the C functions that programs call."""

import ctypes
import threading
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch

from firesteel.errors import UnsupportedError
from firesteel.forks import on_fork
from firesteel.ir.image import Image
from firesteel.pytorch import torch_private
from firesteel.runtime import wires
from firesteel.runtime.layout import layout
from firesteel.runtime.loader import LoadedCode, load

_FAST_CALL_WITH_KEYWORDS = 0x80 | 0x02

_OMP_PAUSE_SOFT = 1

# Of PyTorch's thread pools, only OpenMP's can be ended before a fork.
_threads_usable = ctypes.c_int64(torch.backends.openmp.is_available())
_forking = threading.local()


class _MethodDef(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


@cache
def _torch_library() -> ctypes.CDLL:
    return ctypes.CDLL(torch_private.extension_path())


@cache
def function_address(name: str) -> int:
    """A C function of CPython or of PyTorch."""
    try:
        function = (ctypes.pythonapi if name.startswith("Py") else _torch_library())[name]
    except AttributeError:
        raise UnsupportedError(f"firesteel needs the function {name}, which torch {torch.__version__} lacks.") from None
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@cache
def c_function(address: int) -> Callable[[int, int, int], int]:
    return ctypes.CFUNCTYPE(ctypes.c_uint32, *[ctypes.c_int64] * 3)(address)


class NativeCheck(NamedTuple):
    """A call of a C function, and the low 32 bits of what it must return. `Op.FIND` reads all but the last field."""

    function: int
    a: int
    b: int
    c: int
    expected: int = 0
    kept: Any = None  # the owner of memory that it reads

    def passes(self) -> bool:
        return c_function(self.function)(self.a, self.b, self.c) == self.expected


def keep_to_this_thread() -> None:
    """Have PyTorch do this thread's work on it alone. `torch.set_num_threads` would also tell later threads so."""
    torch.get_num_threads()  # a thread's first call sets both counts
    for name in ("omp_set_num_threads", "MKL_Set_Num_Threads_Local"):
        if hasattr(_torch_library(), name):
            _torch_library()[name](1)


def _end_pool() -> None:
    """A forked child would wait for ever for OpenMP's threads. Once they have ended, each process starts its own."""
    pause = getattr(_torch_library(), "omp_pause_resource_all", None)
    _forking.ended_pool = pause is not None and pause(_OMP_PAUSE_SOFT) == 0


def _start_child() -> None:
    if not _forking.ended_pool:
        _threads_usable.value = 0


on_fork(before=_end_pool, in_child=_start_child)


@cache
def _definition(entry: Image) -> tuple[_MethodDef, LoadedCode]:
    symbols = {name: function_address(name) for _, name in entry.imports if name.startswith(("Py", "torch_"))}
    symbols |= layout()._asdict()
    symbols |= {
        "tensor_type": id(torch.Tensor),
        "parameter_type": id(torch.nn.Parameter),
        "exception_type": id(Exception),
        "storage_materializer": wires.materializer_offset(),
        "armed_wire": wires.ARMED,
        "tuple_items": tuple.__basicsize__,
        "threads_usable": ctypes.addressof(_threads_usable),
    }
    loaded = load([entry], symbols)
    definition = _MethodDef(b"compiled", loaded.addresses[0], _FAST_CALL_WITH_KEYWORDS, None), loaded
    # A function may be called, or freed, after this module's globals have been cleared at exit.
    ctypes.pythonapi["Py_IncRef"](ctypes.py_object((definition, _threads_usable)))
    return definition


@cache
def _constructor() -> Any:
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    return prototype(function_address("PyCFunction_NewEx"))


def new_function(entry: Image, owner: list[Any]) -> Callable[..., Any]:
    """A builtin function that runs `entry` with `owner` as its `self`."""
    return _constructor()(ctypes.addressof(_definition(entry)[0]), owner, None)

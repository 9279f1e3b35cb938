"""NVIDIA's driver, through ctypes. Triton's own launcher would need a C compiler."""

import ctypes
from ctypes import POINTER, c_char_p, c_int, c_uint, c_ulonglong, c_void_p, pointer
from functools import cache
from typing import Any

from firesteel.errors import LaunchError

_HANDLE = POINTER(c_void_p)
_PARAMETERS: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDevicePrimaryCtxRetain": (_HANDLE, c_int),
    "cuCtxGetCurrent": (_HANDLE,),
    "cuCtxSetCurrent": (c_void_p,),
    "cuModuleLoadData": (_HANDLE, c_char_p),
    "cuModuleGetFunction": (_HANDLE, c_void_p, c_char_p),
    "cuFuncSetCacheConfig": (c_void_p, c_int),
    "cuFuncSetAttribute": (c_void_p, c_int, c_int),
    # The function, three sizes of the grid, three of a block, shared bytes, the stream, parameters, and no extras.
    "cuLaunchKernel": (c_void_p, *[c_uint] * 7, c_void_p, _HANDLE, _HANDLE),
    "cuStreamCreate": (_HANDLE, c_uint),
    "cuStreamBeginCapture_v2": (c_void_p, c_int),
    "cuStreamEndCapture": (c_void_p, _HANDLE),
    "cuGraphInstantiateWithFlags": (_HANDLE, c_void_p, c_ulonglong),
    "cuGraphLaunch": (c_void_p, c_void_p),
    "cuGraphDestroy": (c_void_p,),
    "cuGraphExecDestroy": (c_void_p,),
}


class Current:
    """Makes a context this thread's. A thread has none until PyTorch needs one, and then keeps it."""

    def __init__(self, context: int) -> None:
        self._context = context

    def __enter__(self) -> None:
        self._before = handle_from("cuCtxGetCurrent")
        if self._before != self._context:
            call("cuCtxSetCurrent", self._context)

    def __exit__(self, *_: object) -> None:
        if self._before not in (0, self._context):
            call("cuCtxSetCurrent", self._before)


@cache
def primary_context(index: int) -> int:
    """The context that PyTorch's memory and streams belong to."""
    device = c_int()
    call("cuInit", 0)
    call("cuDeviceGet", pointer(device), index)
    return handle_from("cuDevicePrimaryCtxRetain", device.value)


def handle_from(name: str, *arguments: Any) -> int:
    handle = c_void_p()
    call(name, pointer(handle), *arguments)
    return handle.value or 0


def call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), name)(*arguments):
        text = c_char_p()
        library().cuGetErrorName(status, pointer(text))
        raise LaunchError(f"{name} failed with {text.value.decode() if text.value else f'error {status}'}.")


@cache
def library() -> Any:
    try:
        opened = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise LaunchError(f"NVIDIA's driver cannot be loaded: {error}.") from None
    for name, parameters in _PARAMETERS.items():
        getattr(opened, name).argtypes = parameters
    return opened

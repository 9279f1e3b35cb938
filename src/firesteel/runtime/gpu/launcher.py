"""Loads and launches kernels through the CUDA driver. Triton's own launcher would need a C compiler."""

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_int, c_int64, c_uint, c_void_p, pointer
from functools import cache
from typing import Any

from firesteel.errors import LaunchError
from firesteel.ir.cubin import FUNCTION, Cubin

_WARP = 32
_MOST_BLOCKS = 2**31 - 1
_PLAIN_SHARED_BYTES = 48 << 10  # a kernel must ask for more than this
_MAX_DYNAMIC_SHARED_SIZE_BYTES, _PREFER_SHARED = 8, 1  # of CUfunction_attribute and CUfunc_cache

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
}


class Function:
    """A kernel on the GPU that PyTorch numbers `index`."""

    def __init__(self, cubin: Cubin, index: int) -> None:
        self._cubin, self._context = cubin, _primary_context(index)
        count = len(cubin.buffers) + len(cubin.symbols) + cubin.hidden
        self._words, self._pointers = c_int64 * count, c_void_p * count
        self._handle = _loaded(cubin.binary, cubin.shared_bytes, self._context)

    def launch(self, blocks: int, addresses: Sequence[int], sizes: Sequence[int], stream: int) -> None:
        """Queue it on `stream`, which is a `torch.cuda.Stream.cuda_stream`, and return at once."""
        cubin = self._cubin
        if (len(addresses), len(sizes)) != (len(cubin.buffers), len(cubin.symbols)):
            raise LaunchError(f"The kernel takes {len(cubin.buffers)} addresses and {len(cubin.symbols)} sizes.")
        if blocks > _MOST_BLOCKS:
            raise LaunchError(f"A kernel needs {blocks} blocks, and a GPU launches at most {_MOST_BLOCKS}.")
        if blocks <= 0:
            return
        words = self._words(*addresses, *sizes)  # the hidden parameters stay null
        first = ctypes.addressof(words)
        parameters = self._pointers(*range(first, first + ctypes.sizeof(words), 8))
        with _Current(self._context):
            grid, block = (blocks, 1, 1), (_WARP * cubin.warps, 1, 1)
            _call("cuLaunchKernel", self._handle, *grid, *block, cubin.shared_bytes, stream, parameters, None)


class _Current:
    """Makes a context this thread's. A thread has none until PyTorch needs one, and then keeps it."""

    def __init__(self, context: int) -> None:
        self._context = context

    def __enter__(self) -> None:
        self._before = _handle_from("cuCtxGetCurrent")
        if self._before != self._context:
            _call("cuCtxSetCurrent", self._context)

    def __exit__(self, *_: object) -> None:
        if self._before not in (0, self._context):
            _call("cuCtxSetCurrent", self._before)


@cache
def _loaded(binary: bytes, shared_bytes: int, context: int) -> int:
    """It is never unloaded: a queued launch, or a CUDA graph of the user's, may outlive its program."""
    with _Current(context):
        function = _handle_from("cuModuleGetFunction", _handle_from("cuModuleLoadData", binary), FUNCTION.encode())
        if shared_bytes > _PLAIN_SHARED_BYTES:
            _call("cuFuncSetCacheConfig", function, _PREFER_SHARED)
            _call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)
    return function


@cache
def _primary_context(index: int) -> int:
    """The context that PyTorch's memory and streams belong to."""
    device = c_int()
    _call("cuInit", 0)
    _call("cuDeviceGet", pointer(device), index)
    return _handle_from("cuDevicePrimaryCtxRetain", device.value)


def _handle_from(name: str, *arguments: Any) -> int:
    handle = c_void_p()
    _call(name, pointer(handle), *arguments)
    return handle.value or 0


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_driver(), name)(*arguments):
        text = c_char_p()
        _driver().cuGetErrorName(status, pointer(text))
        raise LaunchError(f"{name} failed with {text.value.decode() if text.value else f'error {status}'}.")


@cache
def _driver() -> Any:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise LaunchError(f"NVIDIA's driver cannot be loaded: {error}.") from None
    for name, parameters in _PARAMETERS.items():
        getattr(library, name).argtypes = parameters
    return library

"""Loads and launches kernels."""

import ctypes
from collections.abc import Sequence
from ctypes import c_int64, c_void_p
from functools import cache

from firesteel.errors import LaunchError
from firesteel.ir.cubin import FUNCTION, Cubin
from firesteel.runtime.gpu.driver import Current, call, handle_from, primary_context

_WARP = 32
_MOST_BLOCKS = 2**31 - 1
_PLAIN_SHARED_BYTES = 48 << 10  # a kernel must ask for more than this
_MAX_DYNAMIC_SHARED_SIZE_BYTES, _PREFER_SHARED = 8, 1  # of CUfunction_attribute and CUfunc_cache


class Function:
    """A kernel on the GPU that PyTorch numbers `index`."""

    def __init__(self, cubin: Cubin, index: int) -> None:
        self._cubin, self._context = cubin, primary_context(index)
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
        with Current(self._context):
            grid, block = (blocks, 1, 1), (_WARP * cubin.warps, 1, 1)
            call("cuLaunchKernel", self._handle, *grid, *block, cubin.shared_bytes, stream, parameters, None)


@cache
def _loaded(binary: bytes, shared_bytes: int, context: int) -> int:
    """It is never unloaded: a queued launch, or a CUDA graph of the user's, may outlive its program."""
    with Current(context):
        function = handle_from("cuModuleGetFunction", handle_from("cuModuleLoadData", binary), FUNCTION.encode())
        if shared_bytes > _PLAIN_SHARED_BYTES:
            call("cuFuncSetCacheConfig", function, _PREFER_SHARED)
            call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)
    return function

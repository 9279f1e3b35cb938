"""CUDA graphs, captured through the driver.

`torch.cuda.CUDAGraph` would disturb the rest of the process. In PyTorch 2.11 it puts the default generator in capture
state, so another thread's `rand` raises; later, dropping one frees the cuBLAS workspace of every graph of its stream.
"""

import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from ctypes import c_void_p, pointer
from functools import cache
from typing import Generic, TypeVar

import torch

from firesteel.errors import LaunchError
from firesteel.pytorch import torch_private
from firesteel.runtime.gpu import driver

T = TypeVar("T")

_NON_BLOCKING = 1  # of CUstream_flags: the default stream does not wait for it, which would end a capture
_RELAXED = 2  # of CUstreamCaptureMode: no call of any thread is forbidden meanwhile


class _Recorder:
    """A GPU's stream for capturing. PyTorch's own come from a small pool, so other work could land on one."""

    def __init__(self, place: torch.device) -> None:
        self.place, self.index, self.lock = place, place.index or 0, threading.Lock()
        self.context = driver.primary_context(self.index)
        with driver.Current(self.context):
            self.stream = torch.cuda.ExternalStream(driver.handle_from("cuStreamCreate", _NON_BLOCKING), place)
        self._workspaces = torch.cuda.graph_pool_handle()

    def reserve_workspace(self) -> None:
        """Graphs hold the address of cuBLAS's workspace for this stream, which anything may tell PyTorch to free.

        So it comes from a pool that is never released, and that nothing else draws on.
        """
        with torch_private.allocating_from(self.index, self._workspaces):
            square = torch.empty(16, 16, dtype=torch.float32, device=self.place)
            torch.mm(square, square)


_recorder = cache(_Recorder)


class CudaGraph(Generic[T]):
    """What `work` queues, with its `result`. It shares its memory with `beside`, so the two must take turns.

    With `uses_libraries`, this thread must have run `work` before: cuDNN cannot start up inside a capture.
    """

    def __init__(
        self, place: torch.device, work: Callable[[], T], uses_libraries: bool, beside: "CudaGraph[T] | None" = None
    ) -> None:
        recorder = _recorder(place)
        self._context: int = recorder.context
        self._pool: tuple[int, int] = beside._pool if beside else torch.cuda.graph_pool_handle()
        stream, graph = recorder.stream.cuda_stream, c_void_p()
        with recorder.lock, driver.Current(self._context), torch.cuda.stream(recorder.stream):
            if uses_libraries:
                recorder.reserve_workspace()
            with torch_private.allocating_from(recorder.index, self._pool):
                weakref.finalize(self, torch_private.release_pool, recorder.index, self._pool).atexit = False
                driver.call("cuStreamBeginCapture_v2", stream, _RELAXED)
                try:
                    self.result = work()
                    driver.call("cuStreamEndCapture", stream, pointer(graph))
                    self._handle = driver.handle_from("cuGraphInstantiateWithFlags", graph, 0)
                except BaseException:
                    if not graph:
                        with suppress(LaunchError):
                            driver.call("cuStreamEndCapture", stream, pointer(graph))
                    raise
                finally:
                    if graph:
                        driver.call("cuGraphDestroy", graph)
        weakref.finalize(self, driver.library().cuGraphExecDestroy, self._handle).atexit = False

    def launch(self, stream: int) -> None:
        with driver.Current(self._context):
            driver.call("cuGraphLaunch", self._handle, stream)

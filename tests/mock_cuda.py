"""A pytest plugin that gives the simulated GPUs a driver, streams and CUDA graphs. It cannot be undone.

The driver takes real cubins through ctypes, and runs their source in Triton's interpreter. It refuses what a real
one would: no context, memory that is not the device's, and more shared memory than a kernel has asked for.
"""

import contextlib
import ctypes
import itertools
import threading
from types import SimpleNamespace

import simulated_gpu
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from firesteel.ir.cubin import Cubin
from firesteel.pytorch import torch_private
from firesteel.runtime.gpu import launcher

INVALID_VALUE, INVALID_IMAGE, INVALID_CONTEXT, NOT_FOUND = 1, 200, 201, 500
_NAMES = {1: b"CUDA_ERROR_INVALID_VALUE", 200: b"CUDA_ERROR_INVALID_IMAGE", 201: b"CUDA_ERROR_INVALID_CONTEXT"}
_INT, _UNSIGNED, _POINTER = ctypes.c_int, ctypes.c_uint, ctypes.c_void_p
_PROTOTYPES = {  # as in cuda.h
    "cuInit": (_UNSIGNED,),
    "cuGetErrorName": (_INT, _POINTER),
    "cuDeviceGet": (_POINTER, _INT),
    "cuDevicePrimaryCtxRetain": (_POINTER, _INT),
    "cuCtxGetCurrent": (_POINTER,),
    "cuCtxSetCurrent": (_POINTER,),
    "cuModuleLoadData": (_POINTER, _POINTER),
    "cuModuleGetFunction": (_POINTER, _POINTER, ctypes.c_char_p),
    "cuFuncSetCacheConfig": (_POINTER, _INT),
    "cuFuncSetAttribute": (_POINTER, _INT, _INT),
    "cuLaunchKernel": (_POINTER, *[_UNSIGNED] * 7, _POINTER, _POINTER, _POINTER),
}
_HIGH = 1 << 40  # handles have more than 32 bits, which a wrong prototype would lose


def _put(address, value, kind=_POINTER):
    kind.from_address(address).value = value
    return 0


class Driver:
    """`library` stands for libcuda.so.1. Each launch is added to `launches`, and handed to `run`."""

    def __init__(self, run=lambda launch: None):
        self.cubins, self.functions, self.launches, self.run = {}, {}, [], run
        self.thread = threading.local()
        self._callbacks = {name: ctypes.CFUNCTYPE(_INT, *x)(getattr(self, name)) for name, x in _PROTOTYPES.items()}
        untyped = ctypes.CFUNCTYPE(_INT)
        addresses = {name: ctypes.cast(x, _POINTER).value for name, x in self._callbacks.items()}
        self.library = SimpleNamespace(**{name: untyped(address) for name, address in addresses.items()})

    def know(self, cubin):
        self.cubins[cubin.binary] = cubin
        return cubin

    @property
    def context(self):
        return getattr(self.thread, "context", None)

    def cuInit(self, flags):
        return INVALID_VALUE if flags else 0

    def cuGetErrorName(self, status, name):
        return _put(name, _NAMES[status], ctypes.c_char_p) if status in _NAMES else INVALID_VALUE

    def cuDeviceGet(self, device, index):
        return _put(device, 10 + index, _INT)

    def cuDevicePrimaryCtxRetain(self, context, device):
        return _put(context, _HIGH + device)

    def cuCtxGetCurrent(self, context):
        return _put(context, self.context)

    def cuCtxSetCurrent(self, context):
        self.thread.context = context
        return 0

    def cuModuleLoadData(self, module, image):
        if self.context is None:
            return INVALID_CONTEXT
        given = ctypes.string_at(
            image, ctypes.c_ssize_t.from_address(image - 16).value
        )  # where bytes keep their length
        if given not in self.cubins:
            return INVALID_IMAGE
        handle = 2 * _HIGH + len(self.functions)
        self.functions[handle] = SimpleNamespace(cubin=self.cubins[given], context=self.context, shared=48 << 10)
        return _put(module, handle)

    def cuModuleGetFunction(self, function, module, name):
        return _put(function, module) if name == b"kernel" else NOT_FOUND

    def cuFuncSetCacheConfig(self, function, choice):
        return 0 if function in self.functions and choice in range(4) else INVALID_VALUE

    def cuFuncSetAttribute(self, function, attribute, value):
        if attribute != 8 or value > 163 << 10:
            return INVALID_VALUE
        self.functions[function].shared = value
        return 0

    def cuLaunchKernel(self, handle, x, y, z, threads, threads_y, threads_z, shared, stream, parameters, extra):
        function = self.functions[handle]
        cubin = function.cubin
        if self.context != function.context:
            return INVALID_CONTEXT
        if not x or (y, z, threads, threads_y, threads_z) != (1, 1, 32 * cubin.warps, 1, 1) or extra:
            return INVALID_VALUE
        if not cubin.shared_bytes <= shared <= function.shared:
            return INVALID_VALUE
        count = len(cubin.buffers) + len(cubin.symbols) + cubin.hidden
        words = [ctypes.c_int64.from_address(at).value for at in (_POINTER * count).from_address(parameters)]
        self.launches.append(launch := SimpleNamespace(cubin=cubin, blocks=x, words=words, stream=stream or 0))
        return self.run(launch) or 0


_thread = threading.local()
_handles = itertools.count(_HIGH)
_interpreting = threading.Lock()
replays = []  # for each, the stream and all that it had waited for


class Stream:
    """Work is done at once. `after` has the replays that a real GPU would have finished before this stream's next."""

    def __init__(self, device=None, priority=0):
        self.cuda_stream, self.after = next(_handles), set()

    def wait_event(self, event):
        self.after |= event.after

    def wait_stream(self, other):
        self.after |= other.after

    def record_event(self):
        event = Event()
        event.record(self)
        return event

    def synchronize(self):
        if is_capturing():
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")


class Event:
    after = frozenset()

    def record(self, stream):
        self.after = frozenset(stream.after)


_default_stream = Stream()
_default_stream.cuda_stream = 0


def current_stream(device=None):
    return getattr(_thread, "stream", _default_stream)


@contextlib.contextmanager
def on_stream(stream):
    before, _thread.stream = current_stream(), stream
    try:
        yield
    finally:
        _thread.stream = before


def is_capturing():
    return getattr(current_stream(), "graph", None) is not None


class CUDAGraph(TorchDispatchMode):
    """While it captures, nothing is computed: results hold rubbish until a replay."""

    def capture_begin(self, pool=None, capture_error_mode="global"):
        assert current_stream() is not _default_stream and not is_capturing()
        self.work, self.stream = [], current_stream()
        self.stream.graph = self
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        self.stream.graph = None

    def pool(self):
        return id(self)

    def replay(self):
        stream = current_stream()
        replays.append(SimpleNamespace(stream=stream, after=set(stream.after)))
        stream.after.add(len(replays) - 1)
        with torch.no_grad():
            for work in self.work:
                work()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name, kwargs = operator._opname, kwargs or {}
        if operator.is_view or name.startswith("empty") or name == "set_":
            return operator(*args, **kwargs)
        if operator._schema.is_mutable:
            self.work.append(lambda: operator(*args, **kwargs))
            return args[0]
        result = operator(*args, **kwargs)
        if not (isinstance(result, torch.Tensor) and result.is_cuda):
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        self.work.append(lambda: result.copy_(operator(*args, **kwargs)))
        return result.fill_(77)


@contextlib.contextmanager
def capturing(graph):
    with on_stream(Stream()):
        graph.capture_begin()
        try:
            yield
        finally:
            graph.capture_end()


def _memory_at(address, dtype):
    """The rest of the allocation on a simulated GPU that `address` is in."""
    for x in reversed(simulated_gpu._memory):
        storage = x.untyped_storage()
        if 0 <= (skip := address - storage.data_ptr()) < storage.nbytes():
            count = (storage.nbytes() - skip) // dtype.itemsize
            return torch.frombuffer((ctypes.c_char * (count * dtype.itemsize)).from_address(address), dtype=dtype)
    return None if address else torch.empty(0, dtype=dtype)


def _run(launch):
    from firesteel.runtime.gpu.interpreter import Interpreted

    cubin, count = launch.cubin, len(launch.cubin.buffers)
    with torch._C._DisableTorchDispatch():
        buffers = [_memory_at(at, getattr(torch, x)) for at, x in zip(launch.words, cubin.buffers, strict=False)]
    if any(x is None for x in buffers) or any(address % 16 for address in launch.words[:count]):
        return INVALID_VALUE

    def work():
        with _interpreting:
            Interpreted(cubin)(launch.blocks, buffers, launch.words[count : count + len(cubin.symbols)])

    if launch.stream != current_stream().cuda_stream:
        return INVALID_VALUE
    return current_stream().graph.work.append(work) if is_capturing() else work()


driver = Driver(_run)
properties = SimpleNamespace(
    name="Mock A100", major=8, minor=0, shared_memory_per_block_optin=163 << 10, multi_processor_count=108
)


def pytest_configure():
    simulated_gpu.install()
    cuda, read_cubin, open_library = torch.cuda, Cubin.of, ctypes.CDLL
    cuda.Stream, cuda.Event, cuda.CUDAGraph, cuda.graph = Stream, Event, CUDAGraph, capturing
    cuda.current_stream, cuda.stream, cuda.is_current_stream_capturing = current_stream, on_stream, is_capturing
    cuda.device, cuda.device_count = lambda _: contextlib.nullcontext(), lambda: 2
    cuda.synchronize = lambda device=None: current_stream().synchronize()
    cuda.get_device_properties = lambda device=None: properties
    torch.Tensor.record_stream = lambda *_: None
    torch_private.in_dispatch_mode = lambda: torch._C._len_torch_dispatch_stack() > is_capturing()  # ours is none
    Cubin.of = staticmethod(lambda image: driver.know(read_cubin(image)))
    ctypes.CDLL = lambda name: driver.library
    launcher._driver()
    ctypes.CDLL = open_library

"""A pytest plugin that gives the simulated GPUs a driver, streams and CUDA graphs. It cannot be undone.

The driver takes real cubins through ctypes, and runs their source in Triton's interpreter. It refuses what a real
one would: no context, memory that is not the device's, and more shared memory than a kernel has asked for.

PyTorch's side has its real hazards: streams come from a small pool, `CUDAGraph` puts the generator in capture state
and frees cuBLAS's workspace when it is dropped, and nothing may wait for a stream that is capturing.
"""

import collections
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
from firesteel.runtime.gpu import driver as binding

INVALID_VALUE, INVALID_IMAGE, INVALID_CONTEXT, NOT_FOUND, ILLEGAL_ADDRESS = 1, 200, 201, 500, 700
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
    "cuStreamCreate": (_POINTER, _UNSIGNED),
    "cuStreamBeginCapture_v2": (_POINTER, _INT),
    "cuStreamEndCapture": (_POINTER, _POINTER),
    "cuGraphInstantiateWithFlags": (_POINTER, _POINTER, ctypes.c_ulonglong),
    "cuGraphLaunch": (_POINTER, _POINTER),
    "cuGraphDestroy": (_POINTER,),
    "cuGraphExecDestroy": (_POINTER,),
}
_HIGH = 1 << 40  # handles have more than 32 bits, which a wrong prototype would lose


def _put(address, value, kind=_POINTER):
    kind.from_address(address).value = value
    return 0


class Driver:
    """`library` stands for libcuda.so.1. Each launch is added to `launches`, and handed to `run`."""

    def __init__(self, run=lambda launch: None):
        self.cubins, self.functions, self.launches, self.run = {}, {}, [], run
        self.thread, self.graphs = threading.local(), {}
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

    def cuStreamCreate(self, stream, flags):
        return _put(stream, Stream().cuda_stream) if self.context else INVALID_CONTEXT

    def cuStreamBeginCapture_v2(self, stream, mode):
        Graph().begin(_streams[stream])
        return 0

    def cuStreamEndCapture(self, stream, graph):
        self.graphs[handle := next(_handles)] = _streams[stream].graph.end()
        return _put(graph, handle)

    def cuGraphInstantiateWithFlags(self, executable, graph, flags):
        self.graphs[handle := next(_handles)] = self.graphs[graph]
        return _put(executable, handle)

    def cuGraphLaunch(self, executable, stream):
        return self.graphs[executable].launch(_streams[stream or 0])

    def cuGraphDestroy(self, graph):
        del self.graphs[graph]
        return 0

    cuGraphExecDestroy = cuGraphDestroy


_thread = threading.local()
_handles = itertools.count(_HIGH)
_interpreting = threading.Lock()
_streams, _workspaces, _generator_held = {}, {}, []
pools = collections.Counter()  # how many hold each
replays = []  # for each, the stream and all that it had waited for


class Stream:
    """Work is done at once. `after` has the replays that a real GPU would have finished before this stream's next."""

    def __init__(self, handle=None):
        self.cuda_stream, self.after, self.graph = next(_handles) if handle is None else handle, set(), None
        _streams[self.cuda_stream] = self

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


_default_stream, _pooled_streams = Stream(0), itertools.cycle([Stream() for _ in range(32)])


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
    return current_stream().graph is not None


@contextlib.contextmanager
def allocating_from(gpu, pool):
    pools[pool] += 1
    before, _thread.pool = getattr(_thread, "pool", None), pool
    try:
        yield
    finally:
        _thread.pool = before


def _observe(operator):
    if torch.Tag.nondeterministic_seeded in operator.tags and _generator_held and not is_capturing():
        raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")
    if operator._opname == "mm" and not getattr(_thread, "replaying", False):
        new = SimpleNamespace(pool=getattr(_thread, "pool", None), freed=False)
        workspace = _workspaces.setdefault(current_stream(), new)
        if is_capturing():
            current_stream().graph.workspaces.append(workspace)


def free_workspaces(streams=None):
    for stream in streams or list(_workspaces):
        if stream in _workspaces:
            _workspaces.pop(stream).freed = True


class Graph(TorchDispatchMode):
    """While it captures, nothing is computed: results hold rubbish until a launch."""

    def begin(self, stream):
        assert stream is not _default_stream and stream.graph is None
        self.work, self.workspaces, self.stream, stream.graph = [], [], stream, self
        self.__enter__()

    def end(self):
        self.__exit__(None, None, None)
        self.stream.graph = None
        return self

    def launch(self, stream):
        if any(x.freed and not pools[x.pool] for x in self.workspaces):
            return ILLEGAL_ADDRESS
        replays.append(SimpleNamespace(stream=stream, after=set(stream.after)))
        stream.after.add(len(replays) - 1)
        _thread.replaying = True
        try:
            with torch.no_grad():
                for work in self.work:
                    work()
        finally:
            _thread.replaying = False
        return 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name, kwargs = operator._opname, kwargs or {}
        if operator.is_view or name.startswith("empty") or name == "set_":
            return operator(*args, **kwargs)
        if operator._schema.is_mutable or name == "_assert_async":
            self.work.append(lambda: operator(*args, **kwargs))
            return args[0] if operator._schema.returns else None
        result = operator(*args, **kwargs)
        if not (isinstance(result, torch.Tensor) and result.is_cuda):
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        self.work.append(lambda: result.copy_(operator(*args, **kwargs)))
        return result.fill_(77)


class CUDAGraph:
    graph = SimpleNamespace(stream=None)

    def capture_begin(self):
        self.graph = Graph()
        self.graph.begin(current_stream())
        _generator_held.append(self)

    def capture_end(self):
        _generator_held.remove(self)
        self.graph.end()

    def replay(self):
        assert self.graph.launch(current_stream()) == 0

    def __del__(self):
        free_workspaces([self.graph.stream])


@contextlib.contextmanager
def capturing(graph):
    with on_stream(next(_pooled_streams)):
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
    cuda.Event, cuda.CUDAGraph, cuda.graph, cuda.graph_pool_handle = Event, CUDAGraph, capturing, _handles.__next__
    cuda.Stream, cuda.ExternalStream = lambda *_: next(_pooled_streams), lambda handle, _: _streams[handle]
    torch_private.allocating_from, torch_private.release_pool = allocating_from, lambda _, pool: pools.subtract([pool])
    torch._C._cuda_clearCublasWorkspaces = free_workspaces
    simulated_gpu.observers.append(_observe)
    cuda.current_stream, cuda.stream, cuda.is_current_stream_capturing = current_stream, on_stream, is_capturing
    cuda.device, cuda.device_count = lambda _: contextlib.nullcontext(), lambda: 2
    cuda.synchronize = lambda device=None: current_stream().synchronize()
    cuda.get_device_properties = lambda device=None: properties
    tolist = torch.Tensor.tolist
    torch.Tensor.tolist = lambda x: (x.is_cuda and current_stream().synchronize()) or tolist(x)
    torch.Tensor.record_stream = lambda *_: None
    torch_private.in_dispatch_mode = lambda: torch._C._len_torch_dispatch_stack() > is_capturing()  # ours is none
    Cubin.of = staticmethod(lambda image: driver.know(read_cubin(image)))
    ctypes.CDLL = lambda name: driver.library
    binding.library()
    ctypes.CDLL = open_library

"""Every private name of PyTorch that firesteel uses."""

import inspect
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

# Capture

HigherOrderOperator = torch._ops.HigherOrderOperator
no_torch_function = torch._C.DisableTorchFunction
no_torch_dispatch = torch._C._DisableTorchDispatch
no_autocast = torch._C._DisableAutocast
# Operators then reach a dispatch mode whole, and writes move no version counter.
below_autograd = torch._C._AutoDispatchBelowADInplaceOrView
skip_torch_function = torch._C._disabled_torch_function_impl
subclasses_see_functions = torch._C._is_torch_function_enabled
encoder_layer: Any = torch._transformer_encoder_layer_fwd
NESTED_ENCODER_OPERATORS = (
    "aten._nested_tensor_from_mask_left_aligned",
    "aten._nested_tensor_from_mask",
    "aten._transformer_encoder_layer_fwd",
    "aten.to_padded_tensor",
)
CONTROL_OPERATORS = ("aten._assert_async", "aten._assert_scalar", "aten._linalg_check_errors")


class DispatchMode(TorchDispatchMode):
    """A mode that does not import Dynamo, and that several threads may enter at once."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __enter__(self) -> Any:
        torch._C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *_: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)


class SymbolNode:
    """The base of what a `torch.SymInt`, `SymFloat` or `SymBool` holds."""

    __slots__ = ()

    def _graph_repr(self) -> str:
        return repr(self)


def schema_of(overload: Any) -> Any:
    return overload._schema


def has_kernel(overload: Any, key: str) -> bool:
    name = overload.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)  # type: ignore[arg-type]


def open_composite(overload: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run the C++ kernel that writes the operator in terms of others."""
    return call_kernel(overload, "CompositeImplicitAutograd", *args, **kwargs)


def call_kernel(overload: Any, key: str, *args: Any, **kwargs: Any) -> Any:
    return overload._op_dk(getattr(torch._C.DispatchKey, key), *args, **kwargs)


def tensor_without_data(kind: type, dtype: torch.dtype, shape: Any, strides: Any, offset: Any, device: Any) -> Any:
    """A tensor of class `kind`. Whatever asks for its data gets an error that `is_missing_data` knows."""
    tensor = torch.Tensor._make_wrapper_subclass(kind, shape, strides, offset, dtype=dtype, device=device)  # type: ignore[arg-type,var-annotated]
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def with_lazy_bits(tensor: Any, conj: bool, neg: bool) -> Any:
    """A new tensor, marked as the conjugate or the negative of what its memory holds."""
    if conj or neg:
        torch._C._set_conj(tensor, conj)
        torch._C._set_neg(tensor, neg)
    return tensor


def is_wrapper(kind: type) -> bool:
    """Whether it is a tensor subclass that says which other tensors it is made of."""
    return (
        hasattr(kind, "__tensor_flatten__") and hasattr(kind, "__tensor_unflatten__") and issubclass(kind, torch.Tensor)
    )


def is_wrapped_parameter(x: Any) -> bool:
    """A wrapper keeps its class when it becomes a parameter."""
    return is_wrapper(type(x)) and "_is_param" in vars(x)


def is_missing_data(error: Exception) -> bool:
    texts = ("Cannot access data pointer", "its data is not allocated yet")
    return isinstance(error, RuntimeError) and any(text in str(error) for text in texts)


def become(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Give `tensor` the class and the contents of `other`, which must not be used again."""
    torch._C._swap_tensor_impl(tensor, other)
    tensor.__class__, other.__class__ = other.__class__, tensor.__class__


def pytree_node(kind: type) -> Any:
    """What was registered for taking `kind` apart, with `flatten_fn` and `unflatten_fn`, or None."""
    return _pytree.SUPPORTED_NODES.get(kind)


@contextmanager
def _on_real_tensors() -> Iterator[None]:
    keys, excluded = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with (
        no_torch_function(),
        no_torch_dispatch(),
        # A dispatch mode is entered with these off, and kernels rely on them.
        excluded(keys.Conjugate, False),
        excluded(keys.Negative, False),
        excluded(keys.ZeroTensor, False),
        torch._C._DisableFuncTorch(),
    ):
        yield


@contextmanager
def plain_eager() -> Iterator[None]:
    """Operators run on real tensors as they are given, whatever modes and autocast are on."""
    with _on_real_tensors(), no_autocast(), below_autograd():
        yield


def autocast_was_on(device_types: Sequence[str]) -> list[str]:
    """Inside a dispatch mode, where autocast is off: for which of these it was on where the operator was called."""
    with torch._C._RestorePythonTLSSnapshot():  # type: ignore[attr-defined]
        return [kind for kind in device_types if torch.is_autocast_enabled(kind)]


def has_autocast_kernel(overload: Any, device_type: str) -> bool:
    return has_kernel(overload, f"Autocast{device_type.upper()}")


@contextmanager
def autocast_only_for(device_types: Sequence[str]) -> Iterator[None]:
    keys, excluded = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with excluded(keys.AutocastCPU, "cpu" not in device_types), excluded(keys.AutocastCUDA, "cuda" not in device_types):
        yield


# Following Python code

MODULE_TABLES = ("_parameters", "_buffers", "_modules")
MODULE_HOOKS = ("_backward_hooks", "_backward_pre_hooks", "_forward_hooks", "_forward_pre_hooks")
MODULE_CALL = torch.nn.Module._wrapped_call_impl.__code__
call_module = torch.nn.Module._call_impl  # with its hooks
MODULE_INTERCEPTOR = "_compiled_call_impl"  # the attribute that, unless it is None, gets a module's calls
float_tensor = partial(torch.scalar_tensor, dtype=torch.float64, device="cpu")
in_transform = torch._C._are_functorch_transforms_active
_PURE_CODE = tuple(
    f"torch.{name}."
    for name in """nn.functional functional _tensor _tensor_str overrides _ops _VF fx.experimental _library library
    autograd.grad_mode autograd.profiler profiler _dynamo cuda""".split()
)
# Each looks an operator up at the first use of its name, and then keeps it as an attribute.
OPERATOR_TABLES = frozenset({type(torch.ops), type(torch.ops.aten), torch._ops.OpOverloadPacket})
_CALLS_THE_USER = ("torch._dynamo.eval_frame.", "torch._dynamo.external_utils.", "torch._dynamo.decorators.")
_GETTERS = {
    "_set_sdp_use_flash": "_get_flash_sdp_enabled",
    "_set_sdp_use_mem_efficient": "_get_mem_efficient_sdp_enabled",
    **{f"_set_sdp_use_{name}": f"_get_{name}_sdp_enabled" for name in ("math", "cudnn", "fa3", "overrideable")},
    "_set_fp32_precision_setter": "_get_fp32_precision_getter",
}


def has_global_hooks() -> bool:
    return any(getattr(torch.nn.modules.module, f"_global{name}") for name in MODULE_HOOKS)


def is_pure_code(module: str, function: str) -> bool:
    """Whether a Python function of PyTorch's depends on its arguments alone. `module` ends with a dot."""
    if module == "torch.":
        return function.startswith(("Sym", "sym_", "_check"))
    if module == "torch.autograd.function.":  # a new class only takes the next number
        return function == "FunctionMeta.__init__"
    if function == "lazy_load_decompositions":  # once in a process, for `vmap`
        return module.startswith("torch._functorch.")
    if module == "torch._dynamo.mutation_guard.":  # once Dynamo has run, it wraps `Module.__init__` and `__setstate__`
        return not function.startswith("install_generation_tagging_init.")
    return module.startswith(_PURE_CODE) and not module.startswith(_CALLS_THE_USER)


def _setting_name(function: Any) -> str:
    name = getattr(function, "__name__", "")
    return name if getattr(torch._C, name, None) is function else ""


def is_getter(function: Any) -> bool:
    """Whether it reads a setting. Excludes `torch.jit.trace`'s state: every module asks, and no variant follows it."""
    name = _setting_name(function)
    return name.lstrip("_").startswith(("get_", "is_")) and name != "_get_tracing_state"


def getter_for(setter: Any) -> Any:
    """The getter that matches `setter`, or None if it is no setter. If it has none, one that raises `TypeError`."""
    name = _setting_name(setter)
    if not name.lstrip("_").startswith("set_"):
        return None
    stem = re.sub("^_?set_", "", name)
    names = (_GETTERS.get(name, ""), *[prefix + stem for prefix in ("_get_", "get_", "is_", "_is_")])
    return next((getattr(torch._C, name) for name in names if hasattr(torch._C, name)), len)


def suppressed_by(manager: Any) -> tuple[type, ...]:
    """The exceptions of a `contextlib.suppress`."""
    return manager._exceptions


@contextmanager
def above_autograd() -> Iterator[None]:
    """Operators run on real tensors, and autograd sees them, even while a program is traced."""
    key, excluded = torch._C.DispatchKey.ADInplaceOrView, torch._C._SetExcludeDispatchKeyGuard
    with _on_real_tensors(), torch.inference_mode(False), excluded(key, False):
        yield


AccumulateGrad = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]
TensorBase = torch._C.TensorBase
TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")  # which lie in the Python object
# (outputs, their gradients, retain_graph, create_graph, inputs, allow_unused, accumulate)
run_backward = torch.autograd.Variable._execution_engine.run_backward
is_transformed = torch._C._functorch.is_functorch_wrapped_tensor
# The functions by which `torch.func` and forward-mode differentiation begin.
DIFFERENTIATING = ("_grad_increment_nesting", "_jvp_increment_nesting", "_enter_dual_level")
PUSH_SAVED_TENSOR_HOOKS = "_push_saved_tensors_default_hooks"


def requires_grad(x: torch.Tensor) -> bool:
    """What autograd itself takes the tensor for, whatever its class says."""
    with no_torch_function():
        return torch.Tensor.requires_grad.__get__(x)  # type: ignore[attr-defined]


@cache
def saves_tensors(kind: type) -> bool:
    """Whether a node of autograd's graph may hold any, and so can run only once unless the graph is retained."""
    return kind.__name__ in ("CopySlices", "CppFunction") or any(x.startswith("_raw_saved_") for x in dir(kind))


def is_shallow_copy() -> bool:
    """Inside a dispatch mode that gets `detach`: whether autograd is copying a tensor that it saves or restores."""
    return not torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.AutogradFunctionality)


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def bare_apply(function: type) -> Any:
    """A custom function's `apply`, without the microseconds that it spends on `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[arg-type,misc]


def set_versions(tensors: Sequence[torch.Tensor], versions: Sequence[int]) -> None:
    torch._C._autograd._unsafe_set_version_counter(tuple(tensors), tuple(versions))


@contextmanager
def no_onednn() -> Iterator[None]:
    before = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(before)


backward_number = torch._C._current_graph_task_id
backward_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph  # type: ignore[attr-defined]
const_address: Any = getattr(torch.Tensor, "const_data_ptr", None)  # does not trip the storage's write watch
flattened = torch._C._nn.flatten_dense_tensors  # of a single tensor, a view


def keep_during_backward(x: object) -> None:
    """Until the backward pass that is under way ends or fails."""
    torch.autograd.Variable._execution_engine.queue_callback(lambda _=x: None)  # type: ignore[misc]


def versions_of(tensors: Sequence[torch.Tensor]) -> list[int]:
    try:
        return [x._version for x in tensors]
    except RuntimeError:
        return [0 if x.is_inference() else x._version for x in tensors]


def has_tangent(x: torch.Tensor) -> bool:
    return torch.autograd.forward_ad.unpack_dual(x).tangent is not None


def in_dual_level() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def sets_default_device(mode: Any) -> bool:
    return type(mode).__module__ == "torch.utils._device"


def function_modes() -> list[Any]:
    return [torch._C._get_function_stack_at(at) for at in range(torch._C._len_torch_function_stack())]


# Dynamo and AOTAutograd


def in_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def in_fx_trace() -> bool:
    """Whether `torch.fx.symbolic_trace` is running the caller."""
    return torch.fx._symbolic_trace.is_fx_symbolic_tracing()


def hide_from_dynamo(function: Any) -> None:
    """After a graph break, Dynamo leaves its frame and all that it calls alone. This does not import Dynamo."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def marked_dynamic(x: torch.Tensor, axis: int) -> bool | None:
    """What `torch._dynamo.mark_dynamic`, `mark_static` and their kin say of the axis, if anything."""
    marks = {"_dynamo_dynamic_indices": True, "_dynamo_weak_dynamic_indices": True, "_dynamo_static_indices": False}
    return next((dynamic for name, dynamic in marks.items() if axis in getattr(x, name, ())), None)


def running_compiled() -> Any:
    """The original of the innermost function or module of `torch.compile` that this thread is in."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "compile_wrapper" and frame.f_globals["__name__"] == "torch._dynamo.eval_frame":
            return frame.f_locals["fn"]
        frame = frame.f_back
    raise LookupError("calibration needs a call through torch.compile, and this graph was called directly")


def is_module_state(placeholder: Any) -> bool:
    """Whether Dynamo found this input of its graph among a module's parameters or buffers."""
    return bool(placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def grad_modes_set_by(nodes: Any) -> list[bool]:
    return [node.args[0] for node in nodes if node.target is torch._C._set_grad_enabled]


def changes_settings(target: Any) -> bool:
    """Whether an FX node's target sets global state, other than the grad mode, that outlives the graph."""
    scoped = ("_set_grad_enabled", "_set_fwd_grad_enabled")
    name = getattr(target, "__name__", "")
    own = getattr(torch._C, name, None) is target or getattr(torch, name, None) is target
    return own and name.startswith(("set_", "_set_")) and name not in scoped


def is_transform(target: Any) -> bool:
    """Whether an FX node's target takes a subgraph, or is part of `vmap`, `grad` or `jvp`."""
    home = getattr(target, "__module__", None) or ""
    return isinstance(target, HigherOrderOperator) or "_functorch" in home


def is_aot_graph_pure(forward: Any) -> bool:
    """While AOTAutograd hands it over: whether it writes no input, draws no number and returns no alias."""
    facts: Any = torch._guards.TracingContext.get().fw_metadata
    writes = any(x.mutates_data or x.mutates_metadata for x in facts.input_info) or facts.tokens
    aliases = facts.num_outputs_aliased or facts.num_intermediate_bases
    draws = any(torch.Tag.nondeterministic_seeded in getattr(x.target, "tags", ()) for x in forward.graph.nodes)
    return not (writes or aliases or draws or facts.grad_enabled_mutation is not None)


def through_aot_autograd(module: Any, example_inputs: Any, compile_graph: Any) -> Any:
    """`compile_graph` takes a graph and, if it is for inference, the positions of the inputs that are weights."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.aot_autograd import make_boxed_func

    def training(graph: Any, _: Any) -> Any:
        return make_boxed_func(compile_graph(graph))

    def inference(graph: Any, _: Any) -> Any:
        metadata = torch._guards.TracingContext.get().fw_metadata
        return make_boxed_func(compile_graph(graph, metadata.static_input_indices if metadata else ()))

    compiler = aot_autograd(fw_compiler=training, inference_compiler=inference, keep_inference_input_mutations=True)
    return compiler(module, example_inputs)


# Runtime

# C++ functions that take nothing, or the CPU's device type (0), and return one byte.
GRAD_MODE_SYMBOL = "_ZN3c108GradMode10is_enabledEv"
INFERENCE_MODE_SYMBOL = "_ZN3c1013InferenceMode10is_enabledEv"
DEFAULT_DTYPE_SYMBOL = "_ZN3c1031get_default_dtype_as_scalartypeEv"
DISPATCH_MODES_SYMBOL = "_ZN3c104impl20TorchDispatchModeTLS9stack_lenEv"
FUNCTION_MODES_SYMBOL = "_ZN2at4impl22PythonTorchFunctionTLS9stack_lenEv"
AUTOCAST_SYMBOL = "_ZN2at8autocast19is_autocast_enabledEN3c1010DeviceTypeE"
AUTOCAST_DTYPE_SYMBOL = "_ZN2at8autocast18get_autocast_dtypeEN3c1010DeviceTypeE"
KEY_INCLUDED_SYMBOL = "_ZN3c104impl28tls_is_dispatch_key_includedENS_11DispatchKeyE"  # this one takes a dispatch key
JIT_TRACER_KEY = int(torch._C._dispatch_key_parse("Tracer"))  # type: ignore[arg-type,call-overload]

empty_strided_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
# (tensor, shape, strides, further offset): a plain tensor on the same storage, which autograd does not know as a view.
reinterpret = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]
storage_use_count = torch._C._storage_Use_Count


def extension_path() -> str:
    """A shared library that links to all of PyTorch's."""
    return torch._C.__file__


def impl_address(x: torch.Tensor | torch.UntypedStorage) -> int:
    return x._cdata


def dispatch_keys(x: torch.Tensor) -> int:
    return torch._C._dispatch_keys(x).raw_repr()


def version_of(x: torch.Tensor) -> int:
    return x._version


def copy_on_write(x: torch.Tensor) -> torch.Tensor:
    return torch._lazy_clone(x)


def dual_level() -> tuple[dict[str, Any], str]:
    """Where the level of forward-mode differentiation is kept. It is -1 outside one."""
    return vars(torch.autograd.forward_ad), "_current_level"


@cache
def materialize_before_lazy_clones() -> object:
    """`_lazy_clone` refuses a storage whose materializer is not its own. This holds while the result is cached."""

    def lazy_clone(x: torch.Tensor) -> Any:
        if not torch._C._is_cow_tensor(x):  # type: ignore[attr-defined]
            x.untyped_storage().data_ptr()
        return torch.ops.aten._lazy_clone.default._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, x)

    library = torch.library.Library("aten", "IMPL")
    for key in ("CPU", "CUDA"):
        library.impl("_lazy_clone", lazy_clone, key)
    return library


def read_address(x: torch.Tensor) -> int:
    """`data_ptr`, without tripping the write watch. A copy-on-write storage still gets memory of its own."""
    if hasattr(x, "const_data_ptr") and not torch._C._is_cow_tensor(x):  # type: ignore[attr-defined]
        return x.const_data_ptr()
    return x.data_ptr()


def use_count(x: torch.Tensor) -> int:
    return x._use_count()  # type: ignore[attr-defined]


def storage_at(address: int) -> torch.UntypedStorage:
    return torch.UntypedStorage._new_with_weak_ptr(address)


def base_of(x: torch.Tensor) -> torch.Tensor | None:
    return x._base


def dynamo_counts() -> dict[str, int]:
    """What Dynamo has done in this process, under the names of PyTorch's benchmark files."""
    from torch._dynamo.utils import counters

    return {
        "calls_captured": counters["stats"]["calls_captured"],
        "unique_graphs": counters["stats"]["unique_graphs"],
        "graph_breaks": sum(counters["graph_break"].values()),
        "unique_graph_breaks": len(counters["graph_break"]),
        "autograd_captures": counters["compiled_autograd"]["captures"],
        "autograd_compiles": counters["compiled_autograd"]["compiles"],
    }


def tune_inductor_for_inference() -> None:
    """Frozen weights and the C++ wrapper, for the whole process."""
    from torch._inductor import config

    config.freezing = config.cpp_wrapper = True


# CUDA


@contextmanager
def allocating_from(gpu: int, pool: tuple[int, int]) -> Iterator[None]:
    """This thread's new tensors take memory that stays with `pool`, until each entry is matched by `release_pool`."""
    torch._C._cuda_beginAllocateCurrentThreadToPool(gpu, pool)
    try:
        yield
    finally:
        torch._C._cuda_endAllocateToPool(gpu, pool)


def release_pool(gpu: int, pool: tuple[int, int]) -> None:
    torch._C._cuda_releasePool(gpu, pool)


def assert_on_device(holds: torch.Tensor, message: str) -> None:
    torch._assert_async(holds, message)


# Profiling

PROFILING_SYMBOL = "_ZN5torch8profiler4impl15profilerEnabledEv"  # takes nothing, and returns one byte


profiler_range = torch._C._profiler._RecordFunctionFast


def open_profiler_range(name: str) -> object:
    """A range in `torch.profiler`'s record, which lasts until the result is dropped."""
    opened = profiler_range(name)
    opened.__enter__()
    return opened

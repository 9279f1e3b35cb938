"""Running the calls of a graph in eager PyTorch: between plain data and PyTorch's objects.

`device` is where the program keeps its values. On a GPU, each operand is brought to where eager had it, and each
result to the GPU.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch

from firesteel.errors import UnsupportedError
from firesteel.ir.calls import EagerCall, Item, Named, Window, windows_in
from firesteel.ir.index import Formula, Index, Shape, with_sizes
from firesteel.pytorch.torch_private import read_address, schema_of, with_lazy_bits

Sizes = Mapping[Formula, int]
CPU = torch.device("cpu")
NAMED_TYPES = (torch.dtype, torch.device, torch.layout, torch.memory_format, complex)


@cache
def operator_named(name: str) -> Any:
    """The overload called `name`, such as "aten.add.Tensor"."""
    target: Any = torch.ops
    try:
        for part in name.split("."):
            target = getattr(target, part)
    except AttributeError:
        raise UnsupportedError(f"PyTorch has no operator {name}. Import the library that defines it.") from None
    return target


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def to_torch(named: Named) -> Any:
    if named.kind == "device":
        return torch.device(named.name)
    return complex(named.name) if named.kind == "complex" else getattr(torch, named.name)


def to_named(x: torch.dtype | torch.device | torch.layout | torch.memory_format | complex) -> Named:
    for kind in NAMED_TYPES:
        if isinstance(x, kind):
            return Named(kind.__name__, str(x).removeprefix("torch."))
    raise TypeError(f"a value of type {type(x).__name__} has no name in a graph")


def size_of(size: Index, sizes: Sizes) -> int:
    if isinstance(size, int):
        return size
    return sizes[size] if size in sizes else with_sizes(size, sizes)


def shape_of(shape: Shape, sizes: Sizes) -> tuple[int, ...]:
    return tuple(size_of(size, sizes) for size in shape)


def view_of(source: torch.Tensor, window: Window, sizes: Sizes) -> torch.Tensor:
    """The part of `source` that `window` shows. It shares memory, and may have another dtype."""
    if window.whole:
        return source
    dtype = getattr(torch, window.dtype)
    shape, strides = shape_of(window.shape, sizes), shape_of(window.strides, sizes)
    first, stray = divmod(int(source.storage_offset()) * source.itemsize, dtype.itemsize)
    if stray:
        raise RuntimeError(f"A tensor that is viewed as {window.dtype} must have a storage_offset divisible by 2.")
    if source.requires_grad:
        source = source.detach()
    if dtype != source.dtype:
        # A dtype view needs whole elements, so take it of as much of the storage as makes them.
        widest = max(dtype.itemsize, source.itemsize)
        count = source.untyped_storage().nbytes() // widest * widest // source.itemsize
        source = source.as_strided((count,), (1,), 0).view(dtype)
    view = source.as_strided(shape, strides, first + size_of(window.offset, sizes))
    return with_lazy_bits(view, window.conj, window.neg)


def _realised(argument: Any, operand: Callable[[Window], torch.Tensor], sizes: Sizes) -> Any:
    if isinstance(argument, Window):
        return operand(argument)
    if isinstance(argument, tuple):
        return [_realised(part, operand, sizes) for part in argument]
    if isinstance(argument, Item):
        return operand(argument.window).item()
    if isinstance(argument, Formula):
        return size_of(argument, sizes)
    return to_torch(argument) if isinstance(argument, Named) else argument


def call_operator(call: EagerCall, known: Mapping[int, torch.Tensor], sizes: Sizes, device: torch.device = CPU) -> Any:
    if device != CPU:
        return _call_on_gpu(call, known, sizes, device)
    return _invoke(call, lambda window: view_of(known[window.source], window, sizes), sizes)


def _invoke(call: EagerCall, operand: Callable[[Window], torch.Tensor], sizes: Sizes, **defaults: Any) -> Any:
    kwargs = defaults | {name: _realised(x, operand, sizes) for name, x in call.kwargs}
    return operator_named(call.operator)(*_realised(call.args, operand, sizes), **kwargs)


def _call_on_gpu(call: EagerCall, known: Mapping[int, torch.Tensor], sizes: Sizes, device: torch.device) -> Any:
    moved: dict[int, torch.Tensor] = {}

    def operand(window: Window) -> torch.Tensor:
        source, home = known[window.source], CPU if window.host else device
        if source.device != home:
            if window.source not in moved:
                moved[window.source] = moved_to(source, home)
            source = moved[window.source]
        return view_of(source, window, sizes)

    result = _invoke(call, operand, sizes, **({"device": device} if takes_device(call.operator) else {}))
    for source, _ in call.written:
        if source in moved:
            _span(known[source]).copy_(_span(moved[source]))
    return result


@cache
def takes_device(name: str) -> bool:
    """Whether it is an ATen operator with a `device` keyword, which a call leaves out if that is the program's."""
    arguments = schema_of(operator_named(name)).arguments
    return name.startswith("aten.") and any(x.name == "device" and x.kwarg_only for x in arguments)


def sources_of(call: EagerCall) -> list[int]:
    """What `call` reads or writes, each once."""
    sources: dict[int, None] = {}
    for argument in (*call.args, *[argument for _, argument in call.kwargs]):
        if type(argument) is Window:
            sources[argument.source] = None
        elif isinstance(argument, (tuple, Item)):
            sources.update((window.source, None) for window in windows_in(argument))
    return list(sources)


def _leaves(result: Any) -> list[Any]:
    return [leaf for part in result for leaf in _leaves(part)] if isinstance(result, (tuple, list)) else [result]


def new_results(call: EagerCall, result: Any, sizes: Sizes, device: torch.device = CPU) -> dict[int, torch.Tensor]:
    """The new tensors in `result` by their numbers, each laid out as its window says."""
    if not any(call.results):
        return {}
    leaves = _leaves(result)
    if len(leaves) != len(call.results):
        raise _unexpected(call, f"{len(leaves)} results", str(len(call.results)))
    pairs = zip(call.results, leaves, strict=True)
    return {
        window.source: _conformed(call, leaf, window, sizes, device) for window, leaf in pairs if window is not None
    }


def _conformed(call: EagerCall, x: Any, window: Window, sizes: Sizes, device: torch.device) -> torch.Tensor:
    dtype, shape = getattr(torch, window.dtype), shape_of(window.shape, sizes)
    if isinstance(x, (bool, int, float, complex)) and not shape:
        return torch.tensor(x, dtype=dtype, device=device)
    if not isinstance(x, torch.Tensor):
        raise _unexpected(call, f"a {type(x).__name__}", "a tensor")
    if x.dtype != dtype or x.shape != shape:
        raise _unexpected(call, f"{dtype_name(x.dtype)}{list(x.shape)}", f"{window.dtype}{list(shape)}")
    if x.layout != torch.strided or not (x.is_cpu or x.device == device):
        raise _unexpected(call, f"a {x.layout} tensor on {x.device}", f"a dense tensor on {device}")
    strides = shape_of(window.strides, sizes)
    laid_out = all(size == 1 or a == b for size, a, b in zip(shape, x.stride(), strides, strict=True))
    if not laid_out or x.is_conj() or x.is_neg():
        x = copy_with_strides(x, strides)
    return x if device == CPU else moved_to(x, device)


def _unexpected(call: EagerCall, actual: str, expected: str) -> UnsupportedError:
    where = f" ({call.origin})" if call.origin else ""
    return UnsupportedError(
        f"{call.operator}{where} gave {actual} where the compiled program expects {expected}. "
        "Its result depends on the data: keep it outside the compiled function."
    )


def copy_with_strides(x: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    copy = torch.empty_strided(x.shape, strides, dtype=x.dtype, device=x.device)
    once = tuple(slice(None) if stride else slice(1) for stride in strides)  # broadcast axes are written once
    copy[once].copy_(x[once])
    return copy


def _span_length(x: torch.Tensor) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True)) if x.numel() else 0


def _span(x: torch.Tensor) -> torch.Tensor:
    """All the memory that `x` spans, gaps included, since windows may look at any of it."""
    return x.detach().as_strided((_span_length(x),), (1,))


def byte_range(x: torch.Tensor) -> tuple[int, int]:
    start = read_address(x)
    return start, start + _span_length(x) * x.itemsize


def copy_to(x: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy with the very same strides."""
    return _span(x).to(device, copy=True).as_strided(x.shape, x.stride(), 0)


def moved_to(x: torch.Tensor, device: torch.device) -> torch.Tensor:
    return x if x.device == device else copy_to(x, device)


def run_recipes(
    recipes: Sequence[EagerCall],
    known: dict[int, torch.Tensor],
    sizes: Sizes,
    wanted: Callable[[int], bool] | None = None,
    device: torch.device = CPU,
) -> Any:
    """Run the calls in order, add their results to `known`, and return what the last one returned.

    A call that writes works on a copy, so no value ever changes. If `wanted` is given, each value
    that the calls make and that it rejects is dropped after its last use. Grad mode and autocast are the caller's.
    """
    last_use = {} if wanted is None else {source: at for at, call in enumerate(recipes) for source in sources_of(call)}
    new: set[int] = set()
    result = None
    for at, call in enumerate(recipes):
        operands = {source: known[source] for source in sources_of(call)}
        operands.update({old: copy_to(known[old], known[old].device) for old, _ in call.written})
        result = call_operator(call, operands, sizes, device)
        made = new_results(call, result, sizes, device)
        made |= {after: moved_to(operands[old], device) for old, after in call.written}
        new.update(value for value in made if value not in known)
        known.update(made)
        if wanted is not None:
            for value in {*operands, *made}:
                if last_use.get(value, at) <= at and value in new and not wanted(value):
                    del known[value]
    return result

"""The functions that reach a tensor's data, autograd or a symbolic number without passing through the dispatcher."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from firesteel.capture import spectral
from firesteel.capture.dataflow import WEIGHT
from firesteel.capture.operators import leaves, map_leaves
from firesteel.capture.origin import user_line
from firesteel.capture.result import Untraceable
from firesteel.capture.symbols import SYMBOLIC_TYPES, node_of
from firesteel.capture.tracer import Tracer
from firesteel.pytorch import torch_private

LONGEST_LIST = 64  # `tolist()` gives at most this many run-time numbers
_REFUSED: dict[Any, str] = {
    **dict.fromkeys((Tensor.numpy, Tensor.__array__), "converts a tensor to NumPy"),
    **dict.fromkeys((Tensor.__repr__, Tensor.__format__), "prints a tensor"),
    **dict.fromkeys(
        (Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage, Tensor.__dlpack__, Tensor.__reduce_ex__),
        "takes the memory of a tensor",
    ),
    **dict.fromkeys((Tensor.share_memory_, Tensor.apply_, Tensor.map_, Tensor.is_set_to), "uses a tensor's storage"),
}
HOOKING = (Tensor.register_hook, Tensor.register_post_accumulate_grad_hook, Tensor.retain_grad)
_OF_AUTOGRAD = frozenset({Tensor.backward, torch.autograd.grad, torch.autograd.backward, *HOOKING})


class Escapes(TorchFunctionMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self.tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.tracer.suspend()
        try:
            result = self.tracer.wrappers.function(func, types, args, kwargs or {}) if types else NotImplemented
            return self._apply(func, args, kwargs) if result is NotImplemented else result
        finally:
            self.tracer.resume()

    def _apply(self, func: Any, args: Any, kwargs: Any) -> Any:
        tracer, kwargs = self.tracer, kwargs or {}
        if isinstance(func, torch_private.HigherOrderOperator):
            raise tracer.refuse(f"the program uses the higher-order operator {func.name()}")
        try:
            if func in _OF_AUTOGRAD or (kwargs.get("requires_grad") and func is not Tensor.requires_grad_):
                tracer.require_autograd()
            if func in tracer.of_autograd:
                return tracer.of_autograd[func](*args, **kwargs)
            if func in _HANDLERS and not (tracer.differentiates and func in spectral.HANDLERS):
                if func not in _THROUGH_OPERATORS:
                    tracer.recorder.place = user_line()
                return _HANDLERS[func](tracer, func, *args, **kwargs)
        except Untraceable as refusal:
            raise tracer.refuse(str(refusal)) from None
        return _without_data(tracer, func, args, kwargs) if tracer.differentiates else func(*args, **kwargs)


def _without_data(tracer: Tracer, func: Any, args: Any, kwargs: Any) -> Any:
    """Autograd opens composite operators itself, and a few of them read lengths or indices straight from memory."""
    if getattr(func, "__name__", "") in ("__get__", "__set__", "__hash__"):
        return func(*args, **kwargs)
    real: dict[int, Tensor] = {}

    def hidden(x: Any) -> Any:
        if type(x) is not Tensor or x.dtype not in (torch.int64, torch.int32) or torch_private.is_transformed(x):
            return x
        with torch_private.no_torch_dispatch():
            real[id(stand_in := tracer.tensor(tracer.handle(x)))] = x
        return stand_in

    args, kwargs = [*map(hidden, args)], {name: hidden(x) for name, x in kwargs.items()}
    return real.get(id(result := func(*args, **kwargs)), result)


def _refuse(tracer: Tracer, func: Any, *args: Any, **kwargs: Any) -> None:
    raise Untraceable(f"the program {_REFUSED[func]}")


def _item(tracer: Tracer, func: Any, x: Tensor) -> Any:
    if torch_private.is_transformed(x):
        return Tensor.item(x)
    with torch_private.no_torch_dispatch():
        return tracer.number(x).wrapped()


def _to_list(tracer: Tracer, func: Any, x: Tensor) -> Any:
    handle = tracer.handle(x)
    if not tracer.recorder.flow.depends[handle.cell.value]:
        with torch_private.plain_eager():
            return tracer.recorder.example(handle).tolist()
    if x.numel() > LONGEST_LIST:
        raise Untraceable(f"the program calls tolist() on more than {LONGEST_LIST} elements")
    return [_to_list(tracer, func, row) for row in x.unbind()] if x.dim() else _item(tracer, func, x)


def _requires_grad(tracer: Tracer, func: Any, x: Tensor, requires_grad: bool = True) -> Any:
    if requires_grad != x.requires_grad:
        tracer.require_autograd()
    return x if func is Tensor.requires_grad_ else None


def _from_data(tracer: Tracer, func: Any, *args: Any, **kwargs: Any) -> Any:
    """`torch.tensor` and its kin, which read the numbers in a list straight from memory."""
    at = int(func is Tensor.new_tensor)
    data = args[at] if len(args) > at else kwargs.pop("data", kwargs.pop("obj", None))
    data = tuple(data) if isinstance(data, torch.Size) else data
    parts = leaves(data)
    if isinstance(data, Tensor) or not any(isinstance(part, (Tensor, *SYMBOLIC_TYPES)) for part in parts):
        return func(*args[:at], data, *args[at + 1 :], **kwargs)
    if at:
        kwargs["device"] = args[0].device if kwargs.get("device") is None else kwargs["device"]
    with torch_private.plain_eager():
        model = func(*[_blank(x) for x in args[:at]], map_leaves(_blank, data), *args[at + 1 :], **kwargs)
    elements = [
        x.reshape(()).to(model.dtype) if isinstance(x, Tensor) else torch.scalar_tensor(x, dtype=model.dtype)
        for x in parts
    ]
    made = torch.stack([x.to(model.device) for x in elements]).reshape(model.shape).detach()
    return made.requires_grad_() if model.requires_grad else made


def _data(tracer: Tracer, func: Any, x: Tensor) -> Tensor:
    with torch_private.below_autograd():  # so that it has a version counter of its own
        return x.detach()


def _set_data(tracer: Tracer, func: Any, x: Tensor, data: Tensor) -> None:
    """`x.data -= y` writes in place, and then assigns the memory that `x` has already."""
    with torch_private.no_torch_dispatch():
        old, new = tracer.handle(x), tracer.handle(data)
    if old.cell is not new.cell or old.array().window != new.array().window:
        tracer.require_autograd()
        tracer.rebind(x, data)


def _deep_copy(tracer: Tracer, func: Any, x: Tensor, memo: Any) -> Tensor:
    if tracer.differentiates and x.requires_grad:
        raise Untraceable("the program makes a deep copy of a tensor that requires grad")
    return x.clone()


def _blank(x: Any) -> Any:
    """A real object of the same type."""
    if isinstance(x, Tensor):
        return torch.zeros((), dtype=x.dtype)
    return node.kind() if (node := node_of(x)) else x


def _to_float(tracer: Tracer, func: Any, x: Any) -> Any:
    return node.sym_float().wrapped() if (node := node_of(x)) else func(x)


def _index(tracer: Tracer, func: Any, x: Tensor, index: Any, *value: Any) -> Any:
    """Indexing takes only plain ints, where `select` takes symbolic ones too."""
    parts = list(index) if type(index) is tuple else [index]
    if parts and not value and _is_held_mask(tracer, x, parts[0]):
        positions = parts[0].nonzero_static(size=int(parts[0].sum()))  # the variant is bound to their number
        return _index(tracer, func, x, (*positions.unbind(1), *parts[1:]))
    if not any(isinstance(part, torch.SymInt) for part in parts) or not all(map(_is_plain_index, parts)):
        return func(x, index, *value)
    for at in reversed(range(len(parts))):
        if isinstance(parts[at], torch.SymInt):
            from_the_end = any(part is Ellipsis for part in parts[:at])
            passed = sum(part is not None for part in (parts[at + 1 :] if from_the_end else parts[:at]))
            x = x.select(-1 - passed if from_the_end else passed, parts.pop(at))
    return func(x, tuple(parts), *value) if parts or value else x


def _is_held_mask(tracer: Tracer, x: Tensor, mask: Any) -> bool:
    """Its positions are worked out once, like anything else from weights alone. Indexing by them has kernels."""
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool or torch_private.is_transformed(mask):
        return False
    with torch_private.no_torch_dispatch():
        is_held = not tracer.recorder.flow.depends[tracer.handle(mask).cell.value] & ~WEIGHT
    return is_held and mask.is_cpu and mask.dim() > 0 and mask.shape == x.shape[: mask.dim()]


def _is_plain_index(part: Any) -> bool:
    """A mask is not, as it may span several axes."""
    if isinstance(part, Tensor):
        return part.dtype not in (torch.bool, torch.uint8)
    return part is None or part is Ellipsis or type(part) in (int, slice) or isinstance(part, torch.SymInt)


def _attention(tracer: Tracer, func: Any, *args: Any, **kwargs: Any) -> Any:
    """The operator takes only a plain float as its scale, so a symbolic one multiplies the queries instead."""
    if args and isinstance(kwargs.get("scale"), torch.SymFloat):
        return func(args[0] * kwargs.pop("scale"), *args[1:], scale=1.0, **kwargs)
    return func(*args, **kwargs)


_HANDLERS: dict[Any, Any] = dict.fromkeys(_REFUSED, _refuse) | {
    Tensor.item: _item,
    Tensor.tolist: _to_list,
    Tensor.data.__get__: _data,  # type: ignore[attr-defined]
    Tensor.data.__set__: _set_data,  # type: ignore[attr-defined]
    Tensor.__deepcopy__: _deep_copy,
    Tensor.requires_grad_: _requires_grad,
    Tensor.requires_grad.__set__: _requires_grad,  # type: ignore[attr-defined]
    torch.sym_float: _to_float,
    Tensor.__getitem__: _index,
    Tensor.__setitem__: _index,
    torch.nn.functional.scaled_dot_product_attention: _attention,
    **spectral.HANDLERS,
    **dict.fromkeys((torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor), _from_data),
}
_THROUGH_OPERATORS = {func for func, handler in _HANDLERS.items() if handler in (_index, _attention)}

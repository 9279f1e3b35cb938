"""The dispatch mode that hands a program's operators to the recorder, over tensors that have no data."""

import builtins
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from weakref import ref

import torch

from firesteel.capture import devices, dropout
from firesteel.capture.assembly import Assembly
from firesteel.capture.draws import Draws
from firesteel.capture.fallback import DataShaped
from firesteel.capture.fast_paths import PaddedBatches
from firesteel.capture.handles import Cell, Handle, Held
from firesteel.capture.inputs import Symbols
from firesteel.capture.operators import Operator, describe, functional_form, leaves, map_leaves
from firesteel.capture.origin import user_line
from firesteel.capture.result import Untraceable
from firesteel.capture.shapes import KEPT_WHOLE
from firesteel.capture.symbols import DTYPES, SymNode, node_of
from firesteel.ir import dtypes
from firesteel.ir.index import Formula, Index
from firesteel.ops import builder
from firesteel.ops.array import Array
from firesteel.pytorch import torch_private

aten = torch.ops.aten
_PLAIN = frozenset({int, float, bool, str, complex, type(None), torch.dtype, torch.memory_format, torch.layout})
_PLACEMENT = ("layout", "pin_memory", "device")
# On a GPU their parts read the addresses of the weights, and leave tensors in caches of cuDNN's.
_WHOLE_ON_GPU = frozenset({"aten.lstm", "aten.gru", "aten.rnn_tanh", "aten.rnn_relu"})
# Composite operators that autocast leaves alone, as it does all that they are made of.
_UNCAST = frozenset(
    {"aten.batch_norm", "aten.layer_norm", "aten.group_norm", "aten.instance_norm", "aten.rms_norm", "aten.dropout"}
    | {"aten.softmax", "aten.log_softmax", "aten.type_as", "aten.max_pool2d", "aten.adaptive_avg_pool2d"}
)


class Traced(torch.Tensor):
    """Stands for a tensor while a program is traced."""

    handle: Handle
    tracer: "Tracer"

    __torch_function__ = torch_private.skip_torch_function  # type: ignore[assignment]

    @property
    def requires_grad(self) -> bool:
        return self.tracer.requires_grad(self)

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        self.requires_grad_(requires_grad)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise Untraceable(f"{func} is applied to a traced tensor in another thread, or with dispatch modes off")


class Tracer(torch_private.DispatchMode):
    """It runs below autograd, and so meets composite operators whole, unless the program `differentiates`."""

    def __init__(self, assembly: Assembly, differentiates: bool = False) -> None:
        super().__init__()
        self.differentiates, self.needs_autograd = differentiates, False
        self.seen_by_autograd: set[Any] = set()  # the operands whose `requires_grad` has had a say
        self.customised = ""  # something of the program's that autograd would call, and a record does not hold
        self.assembly, self.recorder = assembly, assembly.recorder
        self.symbols = Symbols(self.recorder.builder.hints)
        self.held: dict[int, Handle] = {}  # by the id of each real tensor, which the assembly keeps alive
        self.adopted: set[Cell] = set()  # new memory that has become a real tensor's, as in `rebinding.py`
        self._made: list[ref[Traced]] = []
        self.padded = PaddedBatches()
        self.casting: list[list[str]] = []  # for each composite being opened: device types that autocast its parts
        self.grad_mode = torch.is_grad_enabled()  # the caller's
        self.close()

    def close(self) -> None:
        """Reset the hooks that a trace sets while it runs. A trace does not follow Python code inside an operator."""
        self.refusal: Untraceable | None = None  # stands even if the program catches it
        self.suspend: Callable[[], object] = tuple
        self.resume: Callable[[], object] = tuple
        self.may_raise: Callable[[type[Exception], str], None] = lambda *_: None
        self.requires_grad: Callable[[Traced], bool] = lambda _: False
        self.wrappers: Any = None  # as in `wrappers.py`
        self.of_autograd: dict[Any, Callable[..., Any]] = {}  # what replaces each function, if it `differentiates`
        self.rebind: Callable[[torch.Tensor, torch.Tensor], None] = lambda *_: None  # likewise, for setting `data`
        self.draws = Draws(self.recorder)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.casting:
            return self._dispatch(describe(func), args, kwargs or {})
        self.suspend()
        try:
            if any(kind is not Traced and torch_private.is_wrapper(kind) for kind in types):
                return self.wrappers.operator(func, types, args, kwargs or {})
            if self.differentiates and func is aten.detach.default and torch_private.is_shallow_copy():
                with torch_private.no_torch_function():  # it keeps its history, so a record must not show a `detach`
                    return self.tensor(self.handle(args[0]))
            return self._outermost(func, args, kwargs)
        finally:
            self.resume()

    def _outermost(self, func: Any, args: Any, kwargs: Any, whole: bool = False) -> Any:
        recorder, raises, operator = self.recorder, self.recorder.builder.raises, describe(func)
        recorder.place = place = user_line()
        if recorder.grad is not None:
            recorder.grad = torch.is_grad_enabled() == self.grad_mode
        checks, applications = len(raises), len(recorder.flow.applications)
        try:
            with torch_private.no_torch_function():
                result = (self._apply_whole if whole else self._dispatch)(operator, args, kwargs or {})
            for name in raises[checks:]:
                self.may_raise(getattr(builtins, name, RuntimeError), operator.family)
            for x in recorder.flow.applications[applications:]:
                if x.is_call and x.operands and not (x.random and "multinomial" not in x.operator.family):
                    self.may_raise(RuntimeError if x.operator.builtin else Exception, x.operator.family)
            return result
        except Untraceable as refusal:
            raise self.refuse(str(refusal)) from None
        except Exception as error:
            # On a GPU, eager's strides can depend on which library takes an operator, so it may yet allow the view.
            if self.recorder.devices.gpus and "view size is not compatible" in str(error):
                raise self.refuse("a view does not fit the strides that tracing expects") from None
            error.add_note(f"In {operator.family} ({place}).")
            raise

    def refuse(self, reason: str, line: str = "") -> Untraceable:
        self.refusal = self.refusal or Untraceable(f"{reason} ({line or user_line()})")
        return self.refusal

    def require_autograd(self) -> None:
        """End a trace below autograd, to be made again above it."""
        if not self.differentiates:
            self.needs_autograd = self.needs_autograd or self.refusal is None
            raise Untraceable("the program computes gradients")

    # Between the program's objects and the recorder's

    def tensor(self, handle: Handle) -> Traced:
        view = handle.view
        shape, strides, offset = view.shape, view.strides, view.offset
        if self.recorder.builder.hints and Formula in map(type, (*shape, *strides, offset)):
            shape, strides, offset = map_leaves(self.size, (shape, strides, offset))
        dtype = getattr(torch, view.dtype)
        tensor = torch_private.tensor_without_data(Traced, dtype, shape, strides, offset, handle.cell.device)
        torch_private.with_lazy_bits(tensor, *view.lazy_bits)
        tensor.handle, tensor.tracer = handle, self
        self._made.append(ref(tensor))
        return tensor

    def alive(self) -> list[Traced]:
        return [tensor for made in self._made if (tensor := made()) is not None]

    def size(self, size: Index) -> Any:
        return SymNode(self.recorder, int, size).wrapped() if type(size) is Formula else size

    def handle(self, tensor: torch.Tensor) -> Handle:
        if type(tensor) is Traced:
            if tensor.tracer is not self:
                raise Untraceable("a tensor comes from another trace that is under way")
            return tensor.handle
        if id(tensor) not in self.held:
            if torch_private.is_transformed(tensor) or id(tensor) in self.draws.states:
                raise Untraceable(
                    "the program takes a tensor out of a transform, or reads the random generator's state"
                )
            self.held[id(tensor)] = self.assembly.add_input(self.symbols.spec(tensor, (), weight=True), tensor)
        return self.held[id(tensor)]

    def is_written(self, tensor: torch.Tensor, first: Any) -> bool:
        """Whether its memory holds another value than `first`, or than the caller's if that is None."""
        cell = self.handle(tensor).cell
        return cell.value is not (first or cell.source)

    def number(self, tensor: torch.Tensor, kind: type | None = None) -> SymNode:
        """What a tensor of one element holds, as a Python number of the type `kind`."""
        handle = self.handle(tensor)
        view = handle.view
        if not builder.same(view.numel, 1):
            count = builder.hint(view.numel)
            raise RuntimeError(f"a Tensor with {count} elements cannot be converted to Scalar")
        if view.dtype not in dtypes.COMPUTABLE:
            raise Untraceable(f"the program takes a Python number from a {view.dtype} tensor")
        kind = kind or (float if view.dtype in dtypes.FLOATS else bool if view.dtype == dtypes.BOOL else int)
        if view.shape:
            handle = self.recorder.apply(describe(aten.squeeze.default), (handle,), {})
        handle = self.recorder.apply(describe(aten._to_copy.default), (handle,), {"dtype": DTYPES[kind]})
        node = SymNode(self.recorder, kind, handle)
        if not self.recorder.flow.depends[handle.cell.value]:
            node.decided()
        return node

    def _operand(self, x: Any, kind: str) -> Any:
        if type(x) in _PLAIN:
            return x
        if isinstance(x, torch.Tensor):
            return self.handle(x)
        if isinstance(x, (list, tuple)):
            return tuple([self._operand(part, kind) for part in x])
        if node := node_of(x):
            return node.argument(may_vary=kind in ("number", "Optional[number]", "List[number]", "Tensor"))
        if isinstance(x, torch.device):
            self.recorder.devices.meet(device := devices.resolved(x))
            return device
        raise Untraceable(f"the program uses {type(x)}")

    def _operands(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        types = operator.types
        positional = tuple([self._operand(x, kind) for x, kind in zip(args, types.values(), strict=False)])
        named = {name: self._operand(x, types[name]) for name, x in kwargs.items()}
        if named and operator.builtin:
            if named.get("layout") not in (None, torch.strided) or named.get("pin_memory"):
                raise Untraceable("the program makes a sparse or pinned tensor")
            implied = _PLACEMENT[:-1] if self.recorder.devices.gpus else _PLACEMENT
            named = {name: x for name, x in named.items() if name not in implied}
        return positional, named

    def _result(self, operator: Operator, result: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if type(result) is Handle:
            if operator.writes or operator.composite:
                for x in (*args, *kwargs.values()):
                    if isinstance(x, torch.Tensor) and self.handle(x) is result:
                        return x
            return self.tensor(result)
        if type(result) is tuple:
            parts = [self._result(operator, part, args, kwargs) for part in result]
            return parts if len(operator.return_types) == 1 else tuple(parts)
        if type(result) is Held:
            return self.recorder.decide(result.handle)
        return self.size(result)

    # Operators

    def _dispatch(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if operator.family in _SPECIAL:
            return _SPECIAL[operator.family](self, *args)
        if operator.family.startswith("profiler."):
            return operator.overload(*args, **kwargs)
        if (
            operator.family in torch_private.NESTED_ENCODER_OPERATORS
            and (done := self._apply_padded(operator, args)) is not None
        ):
            return done
        positional, named = self._operands(operator, args, kwargs)
        if operator.family.startswith("aten.as_strided") and not self.casting and _gives_offset(operator, args, kwargs):
            self._require_known_offset(positional[0])
        if self.differentiates:
            if torch.is_grad_enabled() or operator.is_view:
                self.seen_by_autograd.update(x for x in leaves((positional, *named.values())) if type(x) is Handle)
            self._require_no_new_history(operator, args, kwargs, positional, named)
        if operator.changes_layout:
            return self._change_layout(operator, args[0], positional, named)
        if operator.outs and (done := self._fill_outs(operator, args, kwargs)) is not None:
            return done
        result = NotImplemented
        if (
            not operator.composite
            or operator.is_view
            or operator.family in _UNCAST
            or not self._autocast_enters(operator)
        ):
            apply = partial(self.recorder.apply, operator, positional, named, call=operator.parts is None)
            logs = operator.random and self.draws.states and operator.parts is None
            result = self.draws.apply(operator, positional, named, apply) if logs else apply()
        if result is NotImplemented:
            whole = operator.family in _WHOLE_ON_GPU and args[0].is_cuda
            whole |= operator.family in KEPT_WHOLE and bool(self.recorder.builder.hints)
            opened = NotImplemented if whole else self._open(operator, args, kwargs)
            if opened is not NotImplemented:
                return opened
            if "cuda" in self._autocast_enters(operator) and operator.family not in _UNCAST:
                raise Untraceable(f"autocast acts inside {operator.family}, where tracing cannot follow")
            result = self.recorder.apply(operator, positional, named)
        return self._result(operator, result, args, kwargs)

    def _require_no_new_history(self, operator: Operator, args: Any, kwargs: Any, *operands: Any) -> None:
        """Autograd would put the trace's own graph on the caller's tensor."""
        if operator.writes in ((), ("running_mean", "running_var")):  # statistics have no gradient
            return
        cells = [x.cell for x in operator.written(*operands)]
        if torch.is_grad_enabled() and any(x.source is not None or x in self.adopted for x in cells):
            tensors = [x for x in leaves((args, *kwargs.values())) if isinstance(x, torch.Tensor)]
            if any(map(torch_private.requires_grad, tensors)):
                raise Untraceable(
                    "grad mode is on, and the program writes a value with a gradient to a tensor it is given"
                )

    def call_whole(self, overload: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Apply an operator from outside the dispatcher, which would make its symbolic sizes fit its schema."""
        with torch_private.no_torch_dispatch():
            return self._outermost(overload, args, kwargs, whole=True)

    def _apply_whole(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = self.recorder.apply(operator, *self._operands(operator, args, kwargs))
        return self._result(operator, result, args, kwargs)

    def _open(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Trace the parts of a composite operator. `NotImplemented` if it can only be called whole."""
        real: dict[int, torch.Tensor] = {}

        def traced(x: Any) -> Any:
            if not isinstance(x, torch.Tensor) or type(x) is Traced:
                return x
            stand_in = self.tensor(self.handle(x))  # so that the kernel cannot read a weight unnoticed
            real[id(stand_in)] = x
            return stand_in

        args, kwargs = map_leaves(traced, args), {name: map_leaves(traced, x) for name, x in kwargs.items()}
        mark, count = self.recorder.mark(), len(self.recorder.flow.applications)
        self.casting.append(self._autocast_enters(operator))
        try:
            with self, torch_private.autocast_only_for(self.casting[-1]):
                result = operator.parts(*args, **kwargs) if operator.parts else NotImplemented
        except (Untraceable, RuntimeError) as error:
            stuck = isinstance(error, Untraceable) or torch_private.is_missing_data(error)
            if not stuck or isinstance(error, DataShaped) or not self.recorder.undo(mark):
                raise
            return NotImplemented
        finally:
            self.casting.pop()
        # A check among the parts would run at every call, even where the whole can be precomputed.
        checks = any(x.is_call and not x.operator.return_types for x in self.recorder.flow.applications[count:])
        return NotImplemented if checks and self.recorder.undo(mark) else real.get(id(result), result)

    def _autocast_enters(self, operator: Operator) -> list[str]:
        """The device types whose autocast acts on the parts of a composite operator, having no kernel for the whole."""
        in_use = ("cpu", "cuda") if self.recorder.devices.gpus else ("cpu",)
        enabled = self.casting[-1] if self.casting else torch_private.autocast_was_on(in_use)
        return [kind for kind in enabled if not torch_private.has_autocast_kernel(operator.overload, kind)]

    def _apply_padded(self, operator: Operator, args: Sequence[Any]) -> Any:
        with self:
            return self.padded.apply(operator.family, args)

    def _change_layout(self, operator: Operator, tensor: torch.Tensor, args: Any, kwargs: dict[str, Any]) -> Any:
        handle = args[0]
        if operator.family == "aten.detach_":
            given = self.assembly
            if handle in given.handles and given.tensors[given.position_of(handle)].requires_grad:
                raise Untraceable("the program detaches an argument or a weight in place")
            self.recorder.apply(operator, args, kwargs)
            return tensor
        if operator.family in ("aten.resize_", "aten.resize_as_"):
            shape = args[1].view.shape if isinstance(args[1], Handle) else args[1]
            if not kwargs and builder.same_shape(shape, handle.view.shape):
                return tensor
            if 0 in handle.view.shape:
                options = kwargs | {"dtype": tensor.dtype} | ({"device": tensor.device} if tensor.is_cuda else {})
                made = self.recorder.apply(describe(aten.empty.memory_format), (shape,), options)
                self._adopt(tensor, made)
                return tensor
        self._require_own(tensor)
        self.recorder.apply(operator, args, kwargs)
        self._show_layout(tensor)
        return tensor

    def _fill_outs(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """An `out=` form as its functional form and copies. None if the two may differ."""
        functional = functional_form(operator)
        outs: list[Any] = [kwargs.get(name) for name in operator.outs]
        if functional is None or functional.random or not all(isinstance(out, torch.Tensor) for out in outs):
            return None
        mark = self.recorder.mark()
        rest = {name: x for name, x in kwargs.items() if name not in operator.outs}
        pairs = list(zip(outs, leaves(self._dispatch(functional, args, rest)), strict=False))
        for out, x in pairs:
            castable = out.dtype == x.dtype or (functional.pointwise and torch.can_cast(x.dtype, out.dtype))
            if not castable or out.device != x.device:
                self.recorder.undo(mark)
                return None
        for out, x in pairs:
            if builder.same_shape(self.handle(out).view.shape, self.handle(x).view.shape):
                self._dispatch(describe(aten.copy_.default), (out, x), {})
            elif 0 in self.handle(out).view.shape:
                self._adopt(
                    out, self.recorder.apply(describe(aten._to_copy.default), (x.handle,), {"dtype": out.dtype})
                )
            else:
                raise Untraceable(f"{operator.family} resizes its `out` tensor")
        return outs[0] if len(outs) == 1 else tuple(outs)

    def _require_own(self, tensor: torch.Tensor) -> None:
        handle = self.handle(tensor)
        if type(tensor) is not Traced or (handle.cell.source is not None and handle in self.assembly.handles):
            raise Untraceable("the program changes the shape of an argument or a weight in place")

    def _require_known_offset(self, handle: Handle) -> None:
        source = handle.cell.source
        if source is None:
            return
        if self.recorder.flow.examples.known[source.number].storage_offset():
            raise Untraceable("as_strided counts from the start of a storage that an input does not begin at")
        self.assembly.pin_to_storage_start(handle)

    def _adopt(self, tensor: Any, source: Handle) -> None:
        self._require_own(tensor)
        self.recorder.adopt(tensor.handle, source)
        self._show_layout(tensor)

    def _show_layout(self, tensor: Any) -> None:
        with torch_private.no_torch_dispatch():
            tensor.data = self.tensor(tensor.handle)

    def _constant(self, tensor: torch.Tensor) -> Any:
        """What `torch.tensor` made from Python data."""
        if type(tensor) is Traced or (tensor.is_cpu and not tensor.untyped_storage().resizable()):  # NumPy's may change
            return tensor
        if tensor.numel() == 1 and (tensor.is_cpu or tensor.is_cuda):
            with torch_private.plain_eager():
                args = (tuple(tensor.shape), tensor.item())
            return self._dispatch(describe(aten.full.default), args, {"dtype": tensor.dtype, "device": tensor.device})
        return self._dispatch(describe(aten.clone.default), (tensor,), {})

    def _primal(self, tensor: torch.Tensor, *_: Any) -> Any:
        """Autograd keeps the tangent, and asks only for another view."""
        self.require_autograd()
        return self._dispatch(describe(aten.alias.default), (tensor,), {})

    def _truth(self, tensor: torch.Tensor) -> bool:
        count = builder.hint(self.handle(tensor).view.numel)
        if count != 1:
            amount = "more than one value" if count else "no values"
            raise RuntimeError(f"Boolean value of Tensor with {amount} is ambiguous")
        return self.number(tensor, bool).decided()

    def _same_size(self, a: torch.Tensor, b: torch.Tensor) -> bool:
        return builder.same_shape(self.handle(a).view.shape, self.handle(b).view.shape)

    def _same_storage_size(self, *tensors: torch.Tensor) -> bool:
        return builder.same(*[Array.of(self.handle(x).cell.value).numel for x in tensors])

    def _equal(self, a: torch.Tensor, b: torch.Tensor) -> bool:
        if not self._same_size(a, b):
            return False
        each = self._dispatch(describe(aten.eq.Tensor), (a, b), {})
        return self._truth(self._dispatch(describe(aten.all.default), (each,), {}))


_SPECIAL: dict[str, Any] = {
    "aten.lift_fresh": Tracer._constant,
    "aten.lift_fresh_copy": Tracer._constant,
    "aten._local_scalar_dense": lambda tracer, x: tracer.number(x).wrapped(),
    "aten.item": lambda tracer, x: tracer.number(x).wrapped(),
    "aten.is_nonzero": Tracer._truth,
    "aten.is_same_size": Tracer._same_size,
    "aten.equal": Tracer._equal,
    "aten._make_dual": Tracer._primal,
    "aten._fw_primal": Tracer._primal,
    "aten.native_dropout": dropout.draw_and_multiply,
    "aten.size": lambda tracer, x, axis: builder.fixed(tracer.handle(x).view.shape[axis]),
    "aten.stride": lambda tracer, x, axis: builder.fixed(tracer.handle(x).view.strides[axis]),
    "aten._has_same_storage_numel": Tracer._same_storage_size,
    "aten.is_pinned": lambda *_: False,
    "aten._has_compatible_shallow_copy_type": lambda *_: True,
    "aten._assert_tensor_metadata": lambda *_: None,
}


def _gives_offset(operator: Operator, args: Any, kwargs: dict[str, Any]) -> bool:
    return operator.bind(args, kwargs).get("storage_offset") is not None

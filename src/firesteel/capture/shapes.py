"""The shapes of the results of an operator that PyTorch runs, in terms of symbolic sizes."""

from collections.abc import Callable
from typing import Any

from firesteel.capture.application import Application
from firesteel.capture.operators import leaves, map_leaves
from firesteel.ir import dtypes
from firesteel.ir.index import Index, Shape
from firesteel.ops import builder
from firesteel.ops.array import Array
from firesteel.ops.strides import broadcast_shapes

# Composite operators whose own code takes sizes as plain numbers, so tracing their parts would fix them.
KEPT_WHOLE = frozenset({"aten.stft", "aten.istft"})

_FACTORIES = frozenset({"aten.rand", "aten.randn", "aten.randint"})
_SHAPE_KEEPERS = frozenset(
    f"aten.{name}"
    for name in ("native_dropout", "bernoulli", "poisson", "cumsum", "cumprod", "cummax", "cummin", "_fft_c2c")
)


def shape_of_result(application: Application, position: int, example: tuple[int, ...]) -> Shape | None:
    """The shape of the result at `position`, whose shape in the example is `example`. None if it is not known."""
    operator, operands = application.operator, application.operands
    given = operator.bind(application.args, application.kwargs)
    if operator.family in _SHAPES:
        return _SHAPES[operator.family](given.pop("self"), example, **given)
    if operator.family in _FACTORIES:
        return given["size"]
    if operator.family in _SHAPE_KEEPERS or operator.family.endswith("_like"):
        return operands[0].shape if operands else None
    if operator.pointwise:
        try:
            return broadcast_shapes(*(x.shape for x in operands))
        except builder.Decline:
            return None
    return _from_rule(application, position)


def _from_rule(application: Application, position: int) -> Shape | None:
    """A rule that has no kernel for a dtype, such as a complex one, gives the same shapes for real numbers."""
    rule, real = application.operator.rule(), builder.current.get()
    if rule is None or application.operator.writes:
        return None
    scratch = builder.GraphBuilder(builder.no_dispatch, real.hints, real.conditions, on_gpu=real.on_gpu)

    def stand_in(x: Any) -> Any:
        if type(x) is Array and not {x.dtype, x.value.dtype} <= dtypes.COMPUTABLE:
            dtype = x.dtype if x.dtype in dtypes.COMPUTABLE else dtypes.F32
            return Array.of(scratch.new_value(dtype, x.shape, x.strides))
        return dtypes.F32 if x in tuple(dtypes.PART_OF) else 1.0 if type(x) is complex else x

    token = builder.current.set(scratch)
    try:
        named = {name: map_leaves(stand_in, x) for name, x in application.kwargs.items()}
        return leaves(rule.function(*map_leaves(stand_in, application.args), **named))[position].shape
    except Exception:  # as when it was tried on the operands themselves
        return None
    finally:
        builder.current.reset(token)


def _resized(x: Array, axis: int, size: Index) -> Shape:
    return tuple(size if at == axis % x.rank else old for at, old in enumerate(x.shape))


def _from_real(x: Array, _: Shape, dim: tuple[int, ...], onesided: bool, **__: Any) -> Shape:
    return _resized(x, dim[-1], x.shape[dim[-1]] // 2 + 1) if onesided else x.shape


def _to_real(x: Array, _: Shape, dim: tuple[int, ...], last_dim_size: Index, **__: Any) -> Shape:
    return _resized(x, dim[-1], last_dim_size)


def _stft(x: Array, example: Shape, n_fft: Index, hop_length: Index | None = None, **options: Any) -> Shape | None:
    if "center" in options or options.get("align_to_window"):
        return None
    frames = 1 + (x.shape[-1] - n_fft) // (n_fft // 4 if hop_length is None else hop_length)
    return (*x.shape[:-1], example[x.rank - 1], frames, *example[x.rank + 1 :])


def _istft(x: Array, _: Shape, n_fft: Index, hop_length: Index | None = None, **options: Any) -> Shape:
    length, hop = options.get("length"), n_fft // 4 if hop_length is None else hop_length
    if length is None:
        length = hop * (x.shape[-1] - 1) + (n_fft % 2 if options.get("center", True) else n_fft)
    return (*x.shape[:-2], length)


_SHAPES: dict[str, Callable[..., Shape | None]] = {
    "aten._fft_r2c": _from_real,
    "aten._fft_c2r": _to_real,
    "aten.stft": _stft,
    "aten.istft": _istft,
}

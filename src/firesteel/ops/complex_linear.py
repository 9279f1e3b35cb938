"""Operators that are linear in their complex operands. The rule for real numbers is applied to the parts."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from firesteel.ir.dtypes import BOOL, PART_OF, DType
from firesteel.ops import builder, complex_arithmetic, strides
from firesteel.ops.array import Array
from firesteel.ops.builder import Decline, compute_complex, require
from firesteel.ops.complex_views import conj
from firesteel.ops.folding import Dims, fold_of
from firesteel.ops.pairs import complex_type, is_complex, part_of
from firesteel.ops.registry import complex_rule, find_rule


def _real(name: str, *args: Any, **kwargs: Any) -> Array:
    """The operator's rule for real numbers. It may hand nothing to PyTorch, since a part's strides are not true."""
    graph, found = builder.current.get(), find_rule(f"aten.{name}")
    if found is None:
        raise Decline(f"{name} has no rule")
    dispatch, graph.dispatch = graph.dispatch, builder.no_dispatch
    try:
        return found.function(*args, **kwargs)
    finally:
        graph.dispatch = dispatch


def _on_part(name: str, data: Sequence[int], which: int, args: Sequence[Any], kwargs: dict[str, Any]) -> Array:
    """`data` has the positions of the arguments that hold elements, rather than indices, sizes or settings."""
    parts = list(args)
    for at, x in enumerate(args):
        if at in data:
            parts[at] = tuple(part_of(piece, which) for piece in x) if type(x) is tuple else part_of(x, which)
    others = [y for x in (*parts, *kwargs.values()) for y in (x if type(x) is tuple else (x,))]
    require(not any(map(is_complex, others)), "an index or a setting is complex")
    if kwargs.get("dtype") in PART_OF:
        kwargs = kwargs | {"dtype": PART_OF[kwargs["dtype"]]}
    return _real(name, *parts, **kwargs)


def _joined(re: Array, im: Array) -> Array:
    return compute_complex(re.shape, complex_type(re.dtype), re.at, im.at, re.strides)


def _partwise(name: str, data: Sequence[int], *args: Any, **kwargs: Any) -> Array:
    require(kwargs.get("dtype") in (None, *PART_OF), "the result is not complex")
    return _joined(*(_on_part(name, data, which, args, kwargs) for which in (0, 1)))


def _in_first_type(name: str, data: Sequence[int], *args: Any, **kwargs: Any) -> Array:
    """The result has the type of the first operand, and the others are converted to it."""
    require(is_complex(args[0]) or kwargs.get("dtype") in PART_OF, "a complex value does not fit a real tensor")
    return _partwise(name, data, *args, **kwargs)


def _in_one_type(name: str, data: Sequence[int], *args: Any, **kwargs: Any) -> Array:
    require(all(x.is_complex for at, x in enumerate(args) if at in data and type(x) is Array), "the dtypes differ")
    require(kwargs.get("reduce") in (None, "add"), "the reduction is not linear")
    return _partwise(name, data, *args, **kwargs)


def _shaped_like(name: str, x: Any, *args: Any, **kwargs: Any) -> Array:
    """A constant, which is real whatever its type. `x` only lends its shape, its strides or its type."""
    if (kwargs.get("dtype") or getattr(x, "dtype", None)) not in PART_OF:
        return _on_part(name, (0,), 0, (x, *args), kwargs)
    re = _on_part(name, (0,) if type(x) is Array else (), 0, (x, *args), kwargs)
    return compute_complex(re.shape, complex_type(re.dtype), re.at, lambda *_: 0, re.strides)


_PROMOTING = {"cat": (0,), "stack": (0,), "where.self": (1, 2), "full.default": (1,), "scalar_tensor": (0,)}
_CONVERTING = {
    **dict.fromkeys(("sum", "cumsum", "zero", "flip", "roll", "repeat", "tril", "triu", "trace"), (0,)),
    **dict.fromkeys(("index.Tensor", "_unsafe_index.Tensor", "index_select", "gather", "take", "diag_embed"), (0,)),
    **dict.fromkeys(("slice_backward", "select_backward", "diagonal_backward", "unfold_backward"), (0,)),
    **dict.fromkeys((f"{kind}_pad{rank}d" for kind in ("reflection", "replication") for rank in (1, 2, 3)), (0,)),
    **dict.fromkeys(("fill", "full_like", "slice_scatter", "select_scatter", "diagonal_scatter"), (0, 1)),
    **dict.fromkeys(("constant_pad_nd", "masked_fill", "new_full"), (0, 2)),
    "index_fill": (0, 3),
}
_ALIKE = {
    **{f"{kind}_pad{rank}d_backward": (0, 1) for kind in ("reflection", "replication") for rank in (1, 2, 3)},
    **dict.fromkeys(("index_put", "_unsafe_index_put", "_index_put_impl"), (0, 2)),
    **dict.fromkeys(("index_add", "index_copy", "scatter", "scatter_add"), (0, 3)),
}
for _lift, _table in ((_partwise, _PROMOTING), (_in_first_type, _CONVERTING), (_in_one_type, _ALIKE)):
    for _name, _data in _table.items():
        complex_rule(_name)(partial(_lift, _name if "." in _name else f"{_name}.default", _data))

_CONSTANTS = ("zeros", "ones", "eye", "empty_strided", "new_empty_strided")
for _name in (*_CONSTANTS, *(form.format(x) for x in ("zeros", "ones", "empty") for form in ("{}_like", "new_{}"))):
    complex_rule(_name)(partial(_shaped_like, f"{_name}.default"))
complex_rule("empty.memory_format")(partial(_shaped_like, "empty.memory_format"))


def _as_real(x: Any, dtype: DType) -> Any:
    """What a conversion to a real type keeps."""
    require(type(x) is Array, "a complex number does not fit a real tensor")
    if dtype != BOOL:
        return x.part(0)
    return complex_arithmetic.differ(x, 0).viewed(x.shape, x.strides, lambda at: at)


@complex_rule("clone", "_to_copy", "lift_fresh_copy")
def convert(x: Array, **options: Any) -> Array:
    if (dtype := options.get("dtype") or x.dtype) in PART_OF:
        return _partwise("_to_copy.default", (0,), x, **options)
    return _real("_to_copy.default", _as_real(x, dtype), **options)


@complex_rule("copy.default")
def copy(target: Array, source: Any, non_blocking: bool = False) -> Array:
    if target.is_complex:
        return _partwise("copy.default", (0, 1), target, source)
    return _real("copy.default", target, _as_real(source, target.dtype))


@complex_rule("mean")
def mean(x: Array, dim: Dims = None, keepdim: bool = False, dtype: DType | None = None) -> Array:
    total = _partwise("sum.default", (0,), x, dim, keepdim, dtype=dtype)
    return complex_arithmetic.divide(total, fold_of(x.shape, dim).size)


def _product(name: str, a: Array, b: Array) -> Array:
    """Four real products. Three would do, at the price of cancellation."""
    require(a.is_complex and a.dtype == b.dtype, "the operands need one dtype")
    rr, ii, ri, ir = (_real(f"{name}.default", a.part(i), b.part(j)) for i, j in ((0, 0), (1, 1), (0, 1), (1, 0)))
    return compute_complex(rr.shape, a.dtype, lambda *at: rr.at(*at) - ii.at(*at), lambda *at: ri.at(*at) + ir.at(*at))


def _product_added(name: str, addend: Array, a: Array, b: Array, *, beta: Any = 1, alpha: Any = 1) -> Array:
    """With a `beta` of 0, not even a NaN in `addend` counts."""
    result = _product(name, a, b)
    require(addend.dtype == a.dtype and isinstance(beta, (int, float, complex)), "the addend does not fit")
    strides.require_expands(addend.shape, result.shape)
    result = result if alpha == 1 else complex_arithmetic.multiply(result, alpha)
    return result if beta == 0 else builder.copy(complex_arithmetic.add(result, addend, beta))


for _name in ("matmul", "mm", "bmm", "mv", "dot"):  # in PyTorch 2.11, `matmul`'s own code fixes symbolic sizes
    complex_rule(f"{_name}.default")(partial(_product, _name))
for _name, _plain in (("addmm", "mm"), ("baddbmm", "bmm"), ("addmv", "mv")):
    complex_rule(f"{_name}.default")(partial(_product_added, _plain))
complex_rule("vdot")(lambda a, b: _product("dot", conj(a), b))

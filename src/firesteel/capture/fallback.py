"""The shapes of what an operator returns when PyTorch runs it."""

from typing import Any

import torch

from firesteel.capture.application import Application
from firesteel.capture.operators import leaves
from firesteel.capture.result import Untraceable
from firesteel.eager import dtype_name
from firesteel.ir import dtypes
from firesteel.ir.index import Formula, Shape, dense_strides, symbols_in
from firesteel.ops import draft

Layout = tuple[str, Shape, Shape]  # dtype, shape and strides
NUMBER_DTYPES = {bool: dtypes.BOOL, int: dtypes.I64, float: dtypes.F64}
_SHAPE_KEEPERS = frozenset(
    f"aten.{name}" for name in ("native_dropout", "bernoulli", "poisson", "cumsum", "cumprod", "cummax", "cummin")
)
_FACTORIES = frozenset({"aten.rand", "aten.randn", "aten.randint"})


def layout_of(application: Application, result: Any) -> Layout:
    """How to describe `result`, which eager returned for the example."""
    if type(result) in NUMBER_DTYPES:
        pin_sizes(application)
        return NUMBER_DTYPES[type(result)], (), ()
    if not is_dense_cpu(result):
        raise Untraceable(f"{application.operator.family} returns something other than a dense tensor on the CPU")
    dtype, shape, strides = dtype_name(result.dtype), tuple(result.shape), result.stride()
    sizes = _symbolic_shape(application)
    if sizes is not None and tuple(map(draft.hint, sizes)) == shape:
        order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
        if all(size == 1 or a == b for size, a, b in zip(shape, strides, dense_strides(shape, order), strict=True)):
            return dtype, sizes, dense_strides(sizes, order)
    pin_sizes(application)
    return dtype, shape, strides


def is_dense_cpu(x: Any) -> bool:
    if type(x) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return x.is_cpu and x.layout == torch.strided and not (x.is_nested or x.is_quantized or x.is_mkldnn)


def _symbolic_shape(application: Application) -> Shape | None:
    """The shape of the results, if the operator takes it straight from its arguments."""
    operator = application.operator
    if operator.family in _FACTORIES:
        return operator.bind(application.args, application.kwargs)["size"]
    if operator.pointwise or operator.family in _SHAPE_KEEPERS or operator.family.endswith("_like"):
        shapes = {x.shape for x in application.operands if x.shape}
        return shapes.pop() if len(shapes) == 1 else None
    return None


def pin_sizes(application: Application) -> None:
    given = [x for x in leaves((application.args, *application.kwargs.values())) if isinstance(x, Formula)]
    for symbol in symbols_in(given + [size for x in application.operands for size in x.shape]):
        draft.fixed(symbol)


def has_data_shaped_result(application: Application) -> bool:
    operator = application.operator
    if operator.family == "aten.index":
        return any(x.dtype in (dtypes.BOOL, dtypes.U8) for x in application.operands[1:])
    return operator.data_shaped and "output_size" not in application.kwargs and "linalg" not in operator.family

"""Leaving an operator to PyTorch. What it returns is learnt from the example."""

from typing import Any

import torch

from firesteel.capture.application import Application
from firesteel.capture.dataflow import WEIGHT, Dataflow
from firesteel.capture.examples import Examples
from firesteel.capture.handles import Handle, Held
from firesteel.capture.operators import leaves, map_leaves
from firesteel.capture.result import Untraceable
from firesteel.capture.shapes import shape_of_result
from firesteel.ir import dtypes
from firesteel.ir.graph import Value
from firesteel.ir.index import Formula, Shape, dense_strides, symbols_in
from firesteel.ops import builder
from firesteel.ops.array import Array, Number
from firesteel.pytorch.eager import CPU, call_operator, dtype_name
from firesteel.pytorch.torch_private import has_kernel, plain_eager

Layout = tuple[str, Shape, Shape]  # dtype, shape and strides
NUMBER_DTYPES = {bool: dtypes.BOOL, int: dtypes.I64, float: dtypes.F64}


class DataShaped(Untraceable):
    """The shape of a result depends on the contents of a tensor."""


def call_in_pytorch(
    flow: Dataflow, application: Application, handles: list[Handle], written: list[Handle], given: Any, layouts: Any,
    home: torch.device,
) -> Any:  # fmt: skip
    """The result as handles. `given` has the arguments by name, and eager puts a GPU's results on `home`."""
    operator, memory = application.operator, flow.memory
    cells = {handle.cell.value: handle.cell for handle in written}
    application.written = [(old, flow.builder.new_value(*old.tensor_layout)) for old in cells]
    result, aliased = add_call(flow, application, layouts)
    for old, new in application.written:
        memory.write(cells[old], new)
    if application.random or operator.effect:
        memory.changes.append(-1)

    def handle_for(x: Any) -> Any:
        if type(x) is not Array:
            return Held(memory.handle(x.array)) if type(x) is Number else x
        handle = memory.handle(x, device=home if x.value in application.gpu_results else CPU)
        handle.cell.frozen = bool(aliased)
        return handle

    for handle in handles:
        handle.cell.frozen |= handle.cell.value in aliased
    if not any(operator.returned):
        return map_leaves(handle_for, result)
    parts = zip(operator.returned, leaves(result), strict=True)
    outputs = tuple(given[name] if name else handle_for(part) for name, part in parts)
    return outputs if len(outputs) > 1 else outputs[0]


def add_call(flow: Dataflow, application: Application, layouts: Any = None) -> tuple[Any, set[Value]]:
    """The result as arrays, and the operands that it shares memory with."""
    operator = application.operator
    application.is_call = True
    result, aliased = None, set[Value]()
    if layouts is not None:
        application.results = [layout and Array.of(flow.builder.new_value(*layout[:3])) for layout in layouts]
        pairs = zip(application.results, layouts, strict=True)
        application.gpu_results = {x.value for x, layout in pairs if x and layout[3:]}
        application.random = operator.random or not operator.builtin
        result = tuple(application.results)
    elif operator.return_types or application.written:
        if _has_data_shaped_result(application) and flow.dependence(application) & ~WEIGHT:
            raise DataShaped(f"the shape of the result of {operator.family} depends on the data")
        flow.examples.compute([x.value for x in application.operands])
        _require_foreseeable_shapes(application, flow.examples)
        result, aliased = _run_on_example(flow, application)
    if len(flow.builder.values) == application.first:
        flow.builder.new_value(dtypes.BOOL, ())  # gives the call its place among the values
    flow.add(application)
    return result, aliased


def _run_on_example(flow: Dataflow, application: Application) -> tuple[Any, set[Value]]:
    """The result as new arrays, with None for an argument that is returned, and the operands that it aliases."""
    operator, examples = application.operator, flow.examples
    result, after = examples.run(application)
    lasting = application.random or not operator.builtin
    for _, new in application.written:
        examples.give(new, after[new.number], lasting)
    memory = {after[x.value.number].untyped_storage().data_ptr(): x.value for x in application.operands}
    aliased: set[Value] = set()

    def described(x: Any) -> Any:
        array = None if x is None else Array.of(flow.builder.new_value(*_layout_of(application, x)))
        application.results.append(array)
        if array is None:
            return None
        examples.give(array.value, examples.stored(x, array.dtype), lasting)
        if not isinstance(x, torch.Tensor):
            return Number(array)
        if x.is_cuda:
            application.gpu_results.add(array.value)
        if x.numel() and (address := x.untyped_storage().data_ptr()) in memory:
            aliased.add(memory[address])
        return array

    given = operator.bind(application.args, application.kwargs)
    parts = []
    for name, part in zip(operator.returned, result if len(operator.returned) > 1 else (result,), strict=False):
        if name and tuple(part.shape) != tuple(map(builder.hint, given[name].shape)):
            raise Untraceable(f"{operator.family} resizes its argument {name!r}")
        parts.append(map_leaves(described, None if name else part))
    return (tuple(parts) if len(parts) > 1 else parts[0] if parts else None), aliased


def _layout_of(application: Application, result: Any) -> Layout:
    """How to describe `result`, which eager returned for the example."""
    if type(result) in NUMBER_DTYPES:
        _pin_sizes(application)
        return NUMBER_DTYPES[type(result)], (), ()
    if not is_dense(result):
        raise Untraceable(
            f"{application.operator.family} returns something other than a dense tensor on the CPU or a GPU"
        )
    dtype, shape, strides = dtype_name(result.dtype), tuple(result.shape), result.stride()
    sizes = shape_of_result(application, len(application.results), shape) if _symbols_of(application) else None
    if sizes is not None and tuple(map(builder.hint, sizes)) == shape:
        order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
        steps = dense_strides(sizes, order)
        if all(size == 1 or a == builder.hint(b) for size, a, b in zip(shape, strides, steps, strict=True)):
            return dtype, sizes, steps
    _pin_sizes(application)
    return dtype, shape, strides


def is_dense(x: Any) -> bool:
    if type(x) not in (torch.Tensor, torch.nn.Parameter):
        return False
    supported = x.is_cpu or (x.is_cuda and not torch.version.hip)
    return supported and x.layout == torch.strided and not (x.is_nested or x.is_quantized or x.is_mkldnn)


def _symbols_of(application: Application) -> list[Formula]:
    given = [x for x in leaves((application.args, *application.kwargs.values())) if isinstance(x, Formula)]
    return symbols_in(given + [size for x in application.operands for size in x.shape])


def _pin_sizes(application: Application) -> None:
    for symbol in _symbols_of(application):
        builder.fixed(symbol)


def _require_foreseeable_shapes(application: Application, examples: Examples) -> None:
    """Only its fake kernel can tell that a custom operator's results have the same shapes whatever the data."""
    operator = application.operator
    if operator.builtin or not any("Tensor" in kind for kind in operator.return_types):
        return
    reason = f"{operator.family} has no fake kernel that gives its results' shapes without the data"
    if not has_kernel(operator.overload, "Meta"):
        raise DataShaped(reason)
    if not application.operands:
        return
    with plain_eager():
        known = {x.value.number: examples.known[x.value.number] for x in application.operands}
        empty = {at: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") for at, x in known.items()}
        try:
            call_operator(application.call(), empty, examples.hints)
        except Exception as error:  # if the arguments are to blame, eager raises in its turn
            raise DataShaped(reason) from error


def _has_data_shaped_result(application: Application) -> bool:
    operator = application.operator
    if operator.family == "aten.index":
        return any(x.dtype in (dtypes.BOOL, dtypes.U8) for x in application.operands[1:])
    if operator.family == "aten._pack_padded_sequence":
        return True
    return operator.data_shaped and "output_size" not in application.kwargs and "linalg" not in operator.family

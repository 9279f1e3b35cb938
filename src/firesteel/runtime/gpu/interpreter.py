"""Running a kernel's source in Triton's interpreter, on CPU tensors.

Some parts of the interpreter get stand-ins. Its `fma` rounds twice, which the elementary functions do not survive,
and it has no `libdevice`. It truncates to bfloat16, and multiplies tiles of those as integers. It keeps the bits that
TF32 drops. It would also call a reduction's combiner once for each element, where these call it on whole slices.
"""

import ctypes
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle, interpreter_builder

from firesteel.ir.cubin import FUNCTION, Cubin

_launching = threading.Lock()  # the interpreter patches `triton.language` while it runs


class Interpreted:
    def __init__(self, cubin: Cubin) -> None:
        names = cubin.definitions()
        names.update(fma=_fma, libdevice=_CLibrary(), reduce=_reduce, associative_scan=_scan)
        # Triton 3.6 turns a loop's count into an int in a way that recent NumPy refuses.
        names["range"] = lambda count: range(count.handle.data.item() if isinstance(count, tl.tensor) else count)
        self._function = InterpretedFunction(names[FUNCTION].fn)

    def __call__(self, blocks: int, buffers: Sequence[torch.Tensor], sizes: Sequence[int]) -> None:
        """Each buffer is a flat tensor that starts at the address that the kernel is given."""
        flat = [x.view(torch.uint8) if x.dtype == torch.bool else x for x in buffers]
        # Its checks for overflow would take most of the time, and their results are not looked at.
        options = replace(interpreter_builder.options, sanitize_overflow=False)
        mended = patch.multiple(interpreter_builder, options=options, cast_impl=_cast, create_dot=_dot)
        with _launching, np.errstate(all="ignore"), mended:
            self._function[(blocks,)](*flat, *sizes)


def _widened(x: Any) -> Any:
    return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32) if x.dtype == tl.bfloat16 else x


def _cast(x: Any, goal: Any) -> Any:
    if goal.scalar != tl.bfloat16:
        return InterpreterBuilder.cast_impl(interpreter_builder, _widened(x), goal)
    bits = x.data.astype(np.float32).view(np.uint32)
    nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return TensorHandle(np.where(np.isnan(x.data), 0x7FC0, nearest_even).astype(np.uint16), tl.bfloat16)


def _dot(a: Any, b: Any, total: Any, precision: Any, *rest: Any) -> Any:
    if a.dtype == tl.float32 and precision.name == "TF32":
        a, b = (TensorHandle((x.data.view(np.int32) & -1 << 13).view(np.float32), tl.float32) for x in (a, b))
    return InterpreterBuilder.create_dot(interpreter_builder, _widened(a), _widened(b), total, precision, *rest)


def _tensor(data: Any, dtype: Any, is_block: bool = True) -> Any:
    kind = tl.block_type(dtype, list(data.shape)) if is_block else dtype
    return tl.tensor(TensorHandle(data, dtype), kind)


def _elementwise(function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    arrays = [x.handle.data for x in operands]
    result = function(*arrays).astype(arrays[0].dtype)
    return _tensor(result, operands[0].dtype, any(x.type.is_block() for x in operands))


class _CLibrary:
    def rsqrt(self, x: Any) -> Any:
        return _elementwise(lambda a: 1 / np.sqrt(a), [x])

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*operands: Any) -> Any:
            function = ctypes.CDLL("libm.so.6")[name]
            function.restype, function.argtypes = ctypes.c_double, [ctypes.c_double] * len(operands)
            return _elementwise(np.vectorize(function, otypes=[float]), operands)

        if name.startswith("_"):
            raise AttributeError(name)
        return call


def _fma(*operands: Any) -> Any:
    if operands[0].dtype == tl.float64:
        return _CLibrary().fma(*operands)
    return _elementwise(lambda a, b, c: a.astype(float) * b + c, operands)  # in float64 the product is exact


def _combined(combiner: Any, a: Any, b: Any, dtype: Any) -> Any:
    return combiner.fn(_tensor(a, dtype), _tensor(b, dtype)).handle.data


def _reduce(x: Any, axis: int | None, combiner: Any, keep_dims: bool = False) -> Any:
    data = x.handle.data.reshape(1, -1) if axis is None else x.handle.data
    while data.shape[1] > 1:
        left, right = np.split(data, 2, axis=1)
        data = _combined(combiner, left, right, x.dtype)
    return _tensor(data if keep_dims else data.reshape(-1), x.dtype, axis is not None)


def _scan(x: Any, axis: int, combiner: Any) -> Any:
    data, size = x.handle.data.copy(), x.handle.data.shape[axis]
    for step in (1 << bit for bit in range(size.bit_length() - 1)):
        data[:, step:] = _combined(combiner, np.roll(data, step, axis), data, x.dtype)[:, step:]
    return _tensor(data, x.dtype)

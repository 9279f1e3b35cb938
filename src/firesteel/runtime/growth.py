"""The part of a program that finds memory for each `Grown` buffer: its input's if that has room, or else a copy."""

import operator
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch

from firesteel.ir import bytecode
from firesteel.ir.bytecode import Op
from firesteel.ir.calls import Window
from firesteel.ir.index import SMALLEST_SYMBOL, dense_strides, symbol
from firesteel.ir.plan import Grown, Plan
from firesteel.pytorch import roomy, torch_private
from firesteel.runtime.assembler import BYTE, C_INT, Assembler
from firesteel.runtime.inputs import Inputs
from firesteel.runtime.layout import layout

# One above the smallest if this call makes roomy tensors. It is a symbol so that a change renews the kept sizes.
_MODE = symbol("mode")
_PY_EQ = 2
_SOLE_USERS = 3  # of a storage: the old tensor, the new one, and the storage's Python object


class _Shared(NamedTuple):
    """The slots that buffers of one form have in common."""

    arguments: Sequence[int]  # of `roomy.moved`, after the tensor
    view: Sequence[int]  # of `reinterpret`, likewise
    key: int
    record: int


class Growth:
    """It comes before the inputs are checked. `may_record` says that gradients may be recorded outside grad mode."""

    def __init__(self, code: Assembler, plan: Plan, inputs: Inputs, may_record: bool) -> None:
        self._code, self._inputs = code, inputs
        self._grown = [(x, buffer) for x in plan.outputs if isinstance(buffer := plan.buffers[x.source], Grown)]
        self._shared: dict[object, _Shared] = {}
        if not (positions := [buffer.position for _, buffer in self._grown]):
            return
        self._maker, self._register, self._none = roomy.Maker(), code.owned(), code.constant(None)
        code.symbols[_MODE] = mode = code.compute(Op.ADD, code.number(SMALLEST_SYMBOL), code.zero)
        for position in positions:
            inputs.described[position] = code.compute(Op.ADD, inputs.objects[position], code.zero)
        recording = code.number(1) if may_record else code.native(torch_private.GRAD_MODE_SYMBOL, mask=BYTE)
        with code.when(recording, code.zero), code.when(made := code.apply(self._maker.begin), self._none, equal=False):
            code.emit(Op.HOLD, self._register, made)
            code.emit(Op.ADD, mode, mode, code.number(1))
            for position in positions:  # a roomy tensor matches if the one that eager would have made does
                with code.when(self._type_of(inputs.objects[position]), code.constant(roomy.Roomy)):
                    record = self._record_of(inputs.objects[position])
                    code.load(record, tuple.__basicsize__, into=inputs.described[position])

    def allocate(self, tensors: dict[int, int], addresses: dict[int, int]) -> None:
        """Note the slots of each buffer's output, and of its first byte."""
        code, fields = self._code, layout()
        if self._grown:
            self._inputs.pin()
        for window, buffer in self._grown:
            length, step = buffer.shape[buffer.axis], buffer.strides[buffer.axis]
            code.symbols[buffer.pitch] = code.size(length + (_MODE - SMALLEST_SYMBOL) * (buffer.capacity - length))
            tensors[window.source] = new = self._output(window, buffer)
            impl, item = code.load(new, fields.tensor_impl), getattr(torch, window.dtype).itemsize
            first = code.compute(
                Op.ADD, code.load(impl, fields.impl_offset), code.size((window.shape[buffer.axis] - length) * step)
            )
            data = code.load(code.load(impl, fields.impl_storage), fields.storage_data)
            addresses[window.source] = code.compute(Op.ADD, data, code.compute(Op.MULTIPLY, first, code.number(item)))

    def _output(self, window: Window, buffer: Grown) -> int:
        code, old, new = self._code, self._inputs.objects[buffer.position], self._code.owned()
        form = (window.dtype, window.shape, window.whole, buffer.axis, buffer.shape, buffer.pitch)
        shared = self._shared[form] = self._shared.get(form) or self._share(window, buffer)
        with code.when(self._type_of(old), code.constant(roomy.Roomy)):
            self._take_over(old, new, buffer, shared)
        with code.when(new, code.zero):
            code.emit(Op.HOLD, new, code.apply(roomy.moved, old, *shared.arguments))
        with code.when(self._register, code.zero, equal=False):
            code.apply(setattr, new, code.constant(roomy.RECORD), shared.record)
            code.apply(setattr, new, code.constant("__class__"), code.constant(roomy.Roomy))
            code.apply(operator.setitem, self._register, code.box(new), code.apply(weakref.ref, new))
        return new

    def _take_over(self, old: int, new: int, buffer: Grown, shared: _Shared) -> None:
        """The old tensor stays as it is, whatever becomes of the call: only memory beyond its end is written."""
        code, fields = self._code, layout()
        key = code.tuple_item(self._record_of(old), 1)
        alike = code.native("PyObject_RichCompareBool", key, shared.key, code.number(_PY_EQ), mask=C_INT)
        impl = code.load(old, fields.tensor_impl)
        offset, storage = code.load(impl, fields.impl_offset), code.load(impl, fields.impl_storage)
        spare = code.size((buffer.pitch - buffer.shape[buffer.axis]) * buffer.strides[buffer.axis])
        with code.when(alike, code.number(1)), code.when(code.compute(Op.LEAST, offset, spare), offset):
            # Making the tensor claims the room, so that another call that appends to the old one must copy.
            made = code.apply(torch_private.reinterpret, old, *shared.view)
            with code.when(code.apply(torch_private.storage_use_count, code.box(storage)), code.constant(_SOLE_USERS)):
                code.emit(Op.HOLD, new, made)

    def _share(self, window: Window, buffer: Grown) -> _Shared:
        code, axis = self._code, buffer.axis
        skipped = buffer.shape[axis] - window.shape[axis]
        start = self._none if window.whole else code.boxed_size(skipped)
        shape, kept, strides = map(code.boxed_shape, (buffer.shape, window.shape, buffer.strides))
        place, offset = (code.constant(axis), code.boxed_size(buffer.pitch)), code.boxed_size(window.offset)
        key = code.tuple_of([*place, code.apply(torch.is_inference_mode_enabled)])
        dense, dtype = code.boxed_shape(dense_strides(buffer.shape)), code.constant(getattr(torch, window.dtype))
        untouched = code.apply(torch_private.empty_strided_cpu, shape, dense, dtype)
        stand_in = code.apply(torch_private.reinterpret, untouched, kept, dense, offset)
        record = code.tuple_of([stand_in, key, start, code.constant(self._maker)])
        return _Shared((shape, strides, *place, start), (kept, strides, offset), key, record)

    def _type_of(self, tensor: int) -> int:
        return self._code.load(tensor, 8 * bytecode.TYPE_WORD)

    def _record_of(self, tensor: int) -> int:
        return self._code.apply(getattr, tensor, self._code.constant(roomy.RECORD))

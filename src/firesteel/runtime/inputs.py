"""The part of a program that checks the input tensors, binds the symbolic sizes and finds the data."""

from collections.abc import Collection, Sequence
from operator import attrgetter

import torch

from firesteel.ir.bytecode import DATA, IMPL, LAST_BYTE, TENSOR_SLOTS, Op
from firesteel.ir.index import SMALLEST_SYMBOL, Formula, Index, low
from firesteel.ir.signature import Signature
from firesteel.pytorch import torch_private
from firesteel.runtime import wires
from firesteel.runtime.arguments import Arguments
from firesteel.runtime.assembler import BYTE, Assembler
from firesteel.runtime.layout import dtype_code, layout


class Inputs:
    """For each position, `objects` has the tensor's slot, and `slots` the first of those that `Op.TENSOR` fills."""

    def __init__(
        self, code: Assembler, signature: Signature, arguments: Arguments, examples: Sequence[torch.Tensor]
    ) -> None:
        self._code, self._signature, self._arguments = code, signature, arguments
        self._kinds = [type(example) for example in examples]
        self.supplied = arguments.tensors.keys()
        self.objects = [arguments.tensors.get(at) or code.constant(example) for at, example in enumerate(examples)]
        self.described = list(self.objects)  # the tensors whose layouts are checked
        self.slots = [code.slot(TENSOR_SLOTS) for _ in examples]
        self._checked: Sequence[int] = ()
        self._pinned = code.owned()
        self._pending: list[tuple[int, Index, Index]] = []  # a slot, its value, and a size that excuses it if 1

    def check(self, positions: Sequence[int], written: Collection[int]) -> None:
        code, start, self._checked = self._code, len(self._code.words), positions
        for slot, value in self._arguments.sizes:
            self._pending.append((slot, value, 0))
        for position in positions:
            self.check_tensor(position)
        for position in written:
            self._unshare(position, start)
        self._check_sizes()
        for condition in self._signature.conditions:
            code.require_at_least(code.margin(condition), code.zero)
        if reach := self._signature.reach:
            footprint = code.size(reach.footprint)
            code.require_at_least(code.number(reach.most), footprint)
            code.require_at_least(footprint, code.number(reach.least))
        self._check_overlap(positions, written)

    def check_tensor(self, position: int) -> None:
        code, spec = self._code, self._signature.inputs[position]
        dtype = getattr(torch, spec.dtype)
        pairs = [self._compared(size, 0) for size in spec.shape]
        pairs += [self._compared(stride, size) for size, stride in zip(spec.shape, spec.strides, strict=True)]
        code.emit(Op.TENSOR, self.slots[position], self.described[position], code.address_of(self._kinds[position]))
        code.emit(dtype_code(dtype), dtype.itemsize, len(spec.shape), *(slot for pair in pairs for slot in pair))
        if spec.starts_storage:
            code.require(code.load(self.slots[position] + IMPL, layout().impl_offset), code.zero)

    def _compared(self, value: Index, along: Index) -> tuple[int, int]:
        """Where to store a size or a stride, and what to compare it with there and then."""
        code = self._code
        if isinstance(value, int) or value in code.symbols:
            return code.ignored, code.size(value)
        slot = code.slot()
        if value.op == "symbol" and (along == 0 or low(along) > 1):
            code.symbols[value] = slot
        else:
            self._pending.append((slot, value, along))
        return slot, slot

    def _check_sizes(self) -> None:
        code = self._code
        for slot, value, _ in self._pending:
            if isinstance(value, Formula) and value.op == "symbol":
                code.symbols.setdefault(value, slot)
        for slot in code.symbols.values():
            code.require_at_least(slot, code.number(SMALLEST_SYMBOL))
        code.keep_sizes()
        for slot, value, along in self._pending:
            if along == 1 or (expected := code.size(value)) == slot:
                continue
            if along == 0 or low(along) > 1:
                code.require(slot, expected)
            else:
                with code.when(slot, expected, equal=False):
                    code.require_at_least(code.number(1), code.size(along))

    def _unshare(self, position: int, start: int) -> None:
        """A copy-on-write storage gets memory of its own. That moves it, so the tensors are read again."""
        code, fields = self._code, layout()
        storage = code.load(self.slots[position] + IMPL, fields.impl_storage)
        with code.when(code.load(storage, fields.storage_deleter), code.number(fields.shared_deleter)):
            owner = code.apply(torch.Tensor.untyped_storage, self.objects[position])
            code.drop(code.apply(torch.UntypedStorage.data_ptr, owner))
            code.drop(owner)
            code.jump_back(start)
        # `Op.BUMP` trips the wire too, but a call that raises after writing never gets there.
        with code.when(code.load(storage, wires.materializer_offset()), code.number(wires.ARMED)):
            code.drop(code.apply(wires.trip, impl := code.box(storage)))
            code.drop(impl)

    def _check_overlap(self, positions: Sequence[int], written: Collection[int]) -> None:
        code, specs = self._code, self._signature.inputs
        groups = {position: (specs[position].anchor or (position, 0))[0] for position in positions}
        for position in positions:
            if (anchor := specs[position].anchor) and anchor[0] != position:
                expected = code.compute(Op.ADD, self.slots[anchor[0]] + DATA, code.number(anchor[1]))
                code.require(self.slots[position] + DATA, expected)
        changing = {groups[position] for position in written}
        leading = [position for position in positions if groups[position] in changing]
        ordered = leading + [position for position in positions if groups[position] not in changing]
        self._apart(len(leading), [(self.slots[at] + DATA, self.slots[at] + LAST_BYTE, groups[at]) for at in ordered])

    def _apart(self, leading: int, ranges: Sequence[tuple[int, int, int]]) -> None:
        if leading and len(ranges) > 1:
            self._code.emit(Op.APART, leading, len(ranges), *(word for one in ranges for word in one))

    def pin(self) -> None:
        """Keep the memory that the checks found until the call ends, whatever another thread assigns to `data`.

        It must come before anything that runs Python code or releases the GIL.
        """
        code = self._code
        code.emit(Op.PIN, self._pinned, code.address_of(torch.Tensor.untyped_storage), len(self._checked))
        code.emit(*(self.objects[position] for position in self._checked))

    def require_distinct(self) -> None:
        """The traced code may have asked whether two arguments are one object."""
        self._apart(len(self.supplied) - 1, [(self.objects[at], self.objects[at], at) for at in self.supplied])

    def any_requires_grad(self) -> int:
        """A slot that holds `True` or else something else. Most tensors lack even the record that would say so."""
        code, fields, records = self._code, layout(), self._code.zero
        for slot in self.objects:
            records = code.compute(
                Op.MOST, records, code.load(code.load(slot, fields.tensor_impl), fields.impl_autograd)
            )
        answer = code.compute(Op.ADD, code.zero, code.zero)
        with code.when(records, code.zero, equal=False):
            flags = code.apply(map, code.constant(attrgetter("requires_grad")), code.tuple_of(self.objects))
            code.emit(Op.ADD, answer, code.apply(any, flags), code.zero)
        return answer

    def require_writable(self, written: Collection[int]) -> None:
        code = self._code
        for position in written:
            with code.when(code.load(self.slots[position] + IMPL, layout().impl_counter), code.zero):  # noqa: SIM117
                with code.when(code.native(torch_private.INFERENCE_MODE_SYMBOL, mask=BYTE), code.zero):
                    code.apply(refuse_inference_write)

    def count_writes(self, written: Collection[int]) -> None:
        if written:
            self._code.emit(Op.BUMP, len(written), *(self.slots[position] + IMPL for position in written))


def refuse_inference_write() -> None:
    raise RuntimeError("Inplace update to inference tensor outside InferenceMode is not allowed. Pass a clone of it.")

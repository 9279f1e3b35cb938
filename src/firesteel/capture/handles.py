"""The tensors of a program as the recorder knows them: views of shared, changing memory."""

from typing import Any
from weakref import ref

import torch

from firesteel.capture.record import Ref
from firesteel.ir.graph import Value
from firesteel.ops.array import Array
from firesteel.pytorch.eager import CPU, NAMED_TYPES, to_named


class Cell:
    """The memory that a tensor and its views share. `value` is what it holds now."""

    __slots__ = ("__weakref__", "device", "frozen", "owner", "source", "value")

    def __init__(self, value: Value, owner: int, device: torch.device, source: Value | None = None) -> None:
        self.value = value
        self.device = device  # where eager has it
        self.owner = owner  # the number of the tensor that the others are views of
        self.source = source  # the value that it starts from, if it is the caller's memory
        self.frozen = False  # whether PyTorch made a view of it, which a write would not reach


class Handle:
    """A tensor of the program."""

    __slots__ = ("cell", "number", "view")

    def __init__(self, number: int, cell: Cell, view: Array) -> None:
        self.number, self.cell, self.view = number, cell, view

    def array(self) -> Array:
        view, value = self.view, self.cell.value
        if view.value is not value:
            view = self.view = Array(value, view.dtype, view.shape, view.strides, view.offset, view.steps)
        return view


class Held:
    """As an argument, the Python number that a 0-dim tensor holds."""

    __slots__ = ("handle",)

    def __init__(self, handle: Handle) -> None:
        self.handle = handle


class Memory:
    """Makes the program's handles and cells, and logs the changes to them."""

    def __init__(self) -> None:
        self.count = 0  # of handles
        self.changes: list[int] = []  # the owner of each cell that was written, and -1 for a draw or an effect
        self._cells: dict[int, ref[Cell]] = {}  # by value; not those of unwritten inputs

    def handle(self, view: Array, cell: Cell | None = None, device: torch.device = CPU) -> Handle:
        if cell is None:
            cell = Cell(view.value, self.count, device)
            self._cells[view.value.number] = ref(cell)
        self.count += 1
        return Handle(self.count - 1, cell, view)

    def write(self, cell: Cell, value: Value) -> None:
        cell.value = value
        self._cells[value.number] = ref(cell)
        self.changes.append(cell.owner)

    def is_live(self, number: int) -> bool:
        """Whether a tensor of the program still holds the value with this number."""
        cell = self._cells[number]() if number in self._cells else None
        return cell is not None and cell.value.number == number


def number_of(x: Any) -> int | None:
    return x.number if type(x) is Handle else x.handle.number if type(x) is Held else None


def recorded(x: Any) -> Any:
    """An argument as a `Step` holds it."""
    if type(x) is Handle:
        return Ref(x.number)
    if type(x) is Held:
        return Ref(x.handle.number, item=True)
    return to_named(x) if isinstance(x, NAMED_TYPES) else x

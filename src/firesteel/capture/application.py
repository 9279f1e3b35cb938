"""One use of an operator on arrays, and the calls by which eager PyTorch gets the same values."""

from dataclasses import replace
from typing import Any

from firesteel.capture.operators import Operator, leaves, map_leaves
from firesteel.ir.calls import EagerCall, Item, Named, Window, map_windows
from firesteel.ir.graph import Value
from firesteel.ir.index import Formula
from firesteel.ops.array import Array, Number
from firesteel.pytorch.eager import NAMED_TYPES, takes_device, to_named

# These read only the shape and dtype of their tensor. None: the last argument is what they fill with.
FILLS = {
    f"aten.{name}": fill
    for stem, fill in (("zeros", 0), ("ones", 1), ("empty", 0), ("full", None))
    for name in (f"{stem}_like", f"new_{stem}")
} | {"aten.new_empty_strided": 0}


class Application:
    def __init__(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], place: str, first: int):
        self.operator, self.args, self.kwargs, self.place = operator, args, kwargs, place
        self.first = self.last = first  # it made the values whose numbers lie from `first` up to `last`
        self.operands: list[Array] = []  # those whose contents it reads
        self.symbolic = False
        self.results: list[Array | None] = []  # the new arrays in the flattened result
        self.written: list[tuple[Value, Value]] = []
        self.is_call = self.random = False
        # In a program on a GPU: the numbers of the operands that eager has on the CPU, and whether its result is there.
        self.host_operands: frozenset[int] = frozenset()
        self.on_host = False
        self.gpu_results: set[Value] = set()  # of a call, whose results need not be on one device
        # For a result that is a view of its value: the intermediate value that holds eager's result.
        self.whole: dict[Value, Value] = {}
        for leaf in leaves((args, *kwargs.values()) if kwargs else args):
            if type(leaf) is Array:
                self.operands.append(leaf)
            elif type(leaf) is Number:
                self.operands.append(leaf.array)
            elif type(leaf) is Formula:
                self.symbolic = True

    def made(self) -> list[Value]:
        return [x.value for x in self.results if x is not None] + [new for _, new in self.written]

    def move_to_host(self) -> None:
        self.host_operands, self.on_host = frozenset(x.value.number for x in self.operands), True

    def call(self) -> EagerCall:
        call = self._call()
        if self.host_operands:
            hosted = self.host_operands
            args, kwargs = map_windows((call.args, call.kwargs), lambda x: replace(x, host=x.source in hosted))
            call = replace(call, args=args, kwargs=kwargs)
        if self.on_host and takes_device(call.operator):
            call = replace(call, kwargs=(*call.kwargs, ("device", Named("device", "cpu"))))
        return call

    def _call(self) -> EagerCall:
        operator, args, kwargs = self.operator, self.args, self.kwargs
        results = tuple(None if x is None else Array.of(self.whole.get(x.value, x.value)).window for x in self.results)
        if not self.is_call and operator.family in FILLS and (made := results[0]):
            fill = FILLS[operator.family]
            full = (made.shape, _plain(args[-1]) if fill is None else fill)
            return EagerCall("aten.full.default", full, (("dtype", Named("dtype", made.dtype)),), results)
        given = {name: _argument(x, operator.types[name]) for name, x in operator.bind(args, kwargs).items()}
        return EagerCall(
            operator.name,
            tuple(given[name] for name in operator.names[: len(args)]),
            tuple((name, given[name]) for name in kwargs),
            results,
            tuple((old.number, new.number) for old, new in self.written),
            self.random,
            self.place,
        )

    def recipes(self) -> list[EagerCall]:
        calls = [self.call()]
        for value, held in self.whole.items():
            window = Window(held.number, value.dtype, value.shape, value.strides)
            calls.append(EagerCall("aten.alias.default", (window,), (), (Array.of(value).window,)))
        return calls


def _argument(x: Any, kind: str) -> Any:
    return Named("dtype", x) if isinstance(x, str) and "ScalarType" in kind else map_leaves(_plain, x)


def _plain(x: Any) -> Any:
    if isinstance(x, Array):
        return x.window
    if isinstance(x, Number):
        return Item(x.array.window)
    return to_named(x) if isinstance(x, NAMED_TYPES) else x

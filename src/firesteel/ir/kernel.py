"""A kernel says what to compute, on numbered buffers; a schedule says how."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from firesteel.ir.dtypes import DType
from firesteel.ir.frozen import frozen
from firesteel.ir.index import Formula, Index, stride_along
from firesteel.ir.node import Node, rewrite, walk
from firesteel.ir.scalar import ANCHORS, BINDERS, TRUE, Scalar


@frozen
class Store:
    buffer: int
    address: Index
    value: Scalar
    combiner: str | None = None  # joins `value` with what the buffer holds
    when: Scalar = TRUE


@frozen
class Kernel:
    """For each point of `axes`, evaluate every store's value and then do the stores.

    Points are independent, except along the axes in `ordered`, which run in order.

    On a CPU it becomes `void kernel(i64 begin, i64 end, ptr arguments)`, which does the tasks from
    `begin` up to `end`. The arguments are 64-bit words: each buffer's address, then each symbol's value.
    """

    axes: tuple[Formula, ...]
    stores: tuple[Store, ...]
    buffers: tuple[DType, ...]
    symbols: tuple[Formula, ...] = ()
    ordered: tuple[Formula, ...] = ()
    weights: tuple[int, ...] = ()  # the buffers that a schedule may ask to have repacked
    paired: tuple[int, ...] = ()  # the buffers of bytes in which elements 2n and 2n + 1 add up to 128 at most in size

    @property
    def expressions(self) -> list[Scalar | Index]:
        return [part for store in self.stores for part in (store.value, store.address, store.when)]

    @property
    def anchor(self) -> Scalar | None:
        """The contraction, attention, scan or sort that the rest is fused around."""
        return _last_anchor(tuple(self.expressions))


@frozen
class Packing:
    """How to store a weight for a contraction.

    View the source with `shape`, `strides` and `offset`: the axes are (batch..., depth..., column).
    With `winograd`, they are (batch..., 3, 3, depth, column), and the two 3s become the two sides of
    the transformed filter. Pad the columns with zeros to a multiple of `panel`, and store the result
    as (batch..., column // panel, depth..., column % panel), in `dtype`. A `group` of
    neighbours along the last depth axis then lie side by side in each column. Winograd pads with
    the first columns again, since it judges a pixel's size by a whole panel of outputs.
    With `depth_multiple`, the depth axes first become one, which is padded with zeros to a multiple of that.
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    batch_axes: int
    panel: int
    dtype: DType
    winograd: int = 0
    group: int = 1
    depth_multiple: int = 0


@lru_cache(maxsize=2)  # one kernel is asked about many times in a row
def _last_anchor(expressions: tuple[Scalar | Index, ...]) -> Scalar | None:
    anchors = [node for node in walk(expressions) if node.op in ANCHORS]
    return anchors[-1] if anchors else None


def indices_in(expressions: Sequence[Scalar | Index]) -> list[Formula]:
    """The addresses and the other whole indices in `expressions`."""
    indices = [root for root in expressions if isinstance(root, Formula)]
    for node in walk(expressions):
        if isinstance(node, Scalar):
            operands = node.args[: BINDERS.get(node.op)]
            indices += [arg for arg in operands if isinstance(arg, Formula)]
    return list(dict.fromkeys(indices))


def walk_as_one(outer: Formula, inner: Formula, indices: Sequence[Formula]) -> bool:
    """Whether the two variables occur in `indices` only as `outer * inner.extent + inner`."""
    for index in indices:
        step = stride_along(index, inner)
        if step is None or stride_along(index, outer) != step * inner.extent:
            return False
    return True


def transformed(kernel: Kernel, change: Callable[[Any, list[Any]], Any], done: dict[Any, Any]) -> tuple[Store, ...]:
    """The stores, with `change(node, its changed operands)` in the place of each node that is not in `done`."""
    for node in walk(kernel.expressions):
        if node not in done:
            done[node] = change(node, [done[arg] if isinstance(arg, Node) else arg for arg in node.args])
    return tuple(
        replace(store, address=done.get(store.address, store.address), value=done[store.value], when=done[store.when])
        for store in kernel.stores
    )


def stores_reading(kernel: Kernel, result: Scalar) -> list[Store]:
    """The kernel's stores, with `result` in the place of its anchor."""
    return stores_with(kernel, {kernel.anchor: result})


def stores_with(kernel: Kernel, replacements: Mapping[Any, Scalar]) -> list[Store]:
    done = dict(replacements)

    def changed(root: Scalar | Index) -> Scalar:
        return rewrite(root, done, lambda node: isinstance(node, Scalar) or node.loads)

    return [Store(s.buffer, changed(s.address), changed(s.value), s.combiner, changed(s.when)) for s in kernel.stores]  # type: ignore[arg-type]


def rebuilt(node: Node, args: list[Any]) -> Any:
    return node if tuple(args) == node.args else node.rebuilt(args)

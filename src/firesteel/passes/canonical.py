"""The plainest form of a kernel: few loops, addresses without divisions, and no constant offsets.

Kernels that differ only in where their data lies then come out equal, and are built once.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from firesteel.ir import scalar
from firesteel.ir.index import Formula, Index, exact_quotient, high, low, rejoin, symbols_in, terms, var
from firesteel.ir.kernel import Kernel, indices_in, rebuilt, transformed, walk_as_one
from firesteel.ir.node import free_in, walk
from firesteel.ir.quantized import PANEL, QuantizedWeight
from firesteel.ir.scalar import BINDERS
from firesteel.passes.polynomials import contract_polynomials

Loops = dict[Formula, tuple[Index, ...]]  # the loops that replace each loop


def canonical(kernel: Kernel) -> tuple[Kernel, list[int]]:
    """The kernel, and by how many elements each buffer's address must be advanced for it."""
    if not kernel.ordered:
        while split := _find_split(kernel):
            kernel = _with_loops(kernel, *split)
        kernel = _merged(kernel)
    kernel, shifts = _without_offsets(contract_polynomials(kernel))
    return with_symbols(kernel), shifts


def with_symbols(kernel: Kernel) -> Kernel:
    return replace(kernel, symbols=tuple(sorted(symbols_in([*kernel.axes, *kernel.expressions]), key=str)))


def _with_loops(kernel: Kernel, values: dict[Formula, Index], loops: Loops) -> Kernel:
    def relisted(variables: Iterable[Formula]) -> tuple[Formula, ...]:
        return tuple(new for old in variables for new in loops.get(old, (old,)) if isinstance(new, Formula))

    def change(node: Any, args: list[Any]) -> Any:
        if node.op in BINDERS:
            args = [*args[: BINDERS[node.op]], *relisted(node.bound)]
        result = rebuilt(node, args)
        return rejoin(result) if node.op == "sum" and result is not node else result

    return replace(kernel, axes=relisted(kernel.axes), stores=transformed(kernel, change, dict(values)))


def _nests(kernel: Kernel, nodes: Sequence[Any]) -> list[tuple[Formula, ...]]:
    """The loop nests whose loops may be split and merged."""
    anchor = kernel.anchor
    axes = [kernel.axes] if anchor is None or anchor.op == "dot" else []
    return axes + [node.bound for node in nodes if node.op in ("reduce", "dot")]


def _find_split(kernel: Kernel) -> tuple[dict[Formula, Index], Loops] | None:
    """Find a loop whose variable is divided by a factor of its extent, and the two loops that replace it."""
    nodes = walk(kernel.expressions)
    divisions = [node for node in nodes if node.op in ("floordiv", "mod") and node.free]
    if not divisions:
        return None
    splittable = {variable for nest in _nests(kernel, nodes) for variable in nest}
    wrapped = {variable for node in divisions if node.op == "mod" for variable in node.free}
    columns = [QuantizedWeight(*node.args).column for node in nodes if node.op == "dequantized"]
    in_panels = {variable for column in columns for variable, scale in terms(column)[0].items() if scale == 1}
    for node in divisions:
        dividend, divisor = node.args
        for variable, scale in terms(dividend)[0].items():
            if variable not in splittable or free_in(divisor) or scale < 1:
                continue
            inner = exact_quotient(divisor, scale)
            # Lanes that read one element are a shuffle, and cheaper than a loop too short to fill a vector.
            if inner in (2, 4, 8) and kernel.axes[-1:] == (variable,) and variable not in wrapped:
                continue
            if variable in in_panels and inner is not None and inner % PANEL != 0:
                continue  # the integer kernels need an axis that starts at a panel
            outer = None if inner is None else exact_quotient(variable.extent, inner)
            if inner is not None and outer is not None and low(inner) > 1 and low(outer) > 1:
                parts = var(f"{variable}a", outer), var(f"{variable}b", inner)
                short = variable not in kernel.axes and high(inner) < min(8, low(outer))  # a sum may run in any order
                return {variable: parts[0] * inner + parts[1]}, {variable: parts[::-1] if short else parts}
    return None


def _merged(kernel: Kernel) -> Kernel:
    """Join neighbouring loops that every index walks through as one."""
    nodes, indices = walk(kernel.expressions), indices_in(kernel.expressions)
    values: dict[Formula, Index] = {}
    loops: Loops = {}
    for nest in _nests(kernel, nodes):
        runs = [[variable] for variable in nest[:1]]
        for outer, inner in pairwise(nest):
            if walk_as_one(outer, inner, indices):
                runs[-1].append(inner)
            else:
                runs.append([inner])
        for *outers, last in (run for run in runs if len(run) > 1):
            extent = last.extent
            for outer in outers:
                values[outer], loops[outer], extent = 0, (), extent * outer.extent
            values[last] = var(str(last), extent)
            loops[last] = (values[last],)
    return _with_loops(kernel, values, loops) if values else kernel


def _without_offsets(kernel: Kernel) -> tuple[Kernel, list[int]]:
    accesses = [node.args for node in walk(kernel.expressions) if node.op == "load"]
    accesses += [(store.buffer, store.address) for store in kernel.stores]
    starts: dict[int, int] = {}
    for buffer, address in accesses:
        start = terms(address)[1]
        starts[buffer] = min(start, starts.get(buffer, start))
    shifts = [max(0, starts.get(buffer, 0)) for buffer in range(len(kernel.buffers))]
    return shifted(kernel, shifts), shifts


def shifted(kernel: Kernel, shifts: Sequence[Index]) -> Kernel:
    """The kernel with its addresses adjusted for buffers that are advanced by `shifts` elements."""
    if all(shift == 0 for shift in shifts):
        return kernel

    def change(node: Any, args: list[Any]) -> Any:
        return scalar.load(args[0], node.dtype, args[1] - shifts[args[0]]) if node.op == "load" else rebuilt(node, args)

    stores = transformed(kernel, change, {})
    return replace(kernel, stores=tuple(replace(s, address=s.address - shifts[s.buffer]) for s in stores))

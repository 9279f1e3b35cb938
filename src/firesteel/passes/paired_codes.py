"""Weights for x86 without VNNI, where the quickest product of bytes adds neighbouring terms in 16 bits and saturates.

It is exact if no two neighbouring codes add up to more than 128 in size. That takes a somewhat larger scale, so only
the weights that firesteel rounds itself are made so, and each kernel is told which those are.
"""

from collections.abc import Collection
from dataclasses import replace

from firesteel.ir.dtypes import I32
from firesteel.ir.graph import Graph, Map, operands_of
from firesteel.ir.kernel import Kernel
from firesteel.ir.quantized import QUANTIZE_COLUMNS
from firesteel.passes.lowering import Argument


def pair_codes(graph: Graph) -> tuple[Graph, set[int]]:
    """With the numbers of the values that hold such codes."""
    products = (x for x in graph.nodes if isinstance(x, Map) and x.body.op == "dot" and x.body.dtype == I32)
    multiplied, recipes, paired = {value.number for node in products for value in operands_of(node)}, [], set()
    for call in graph.recipes:
        if call.operator == QUANTIZE_COLUMNS and (codes := call.results[0]) and codes.source in multiplied:
            call = replace(call, kwargs=(*call.kwargs, ("paired", True)))
            paired.add(codes.source)
        recipes.append(call)
    return replace(graph, recipes=tuple(recipes)), paired


def marked(paired: Collection[int], kernel: Kernel, arguments: list[Argument]) -> tuple[Kernel, list[Argument]]:
    buffers = (at for at, (owner, start) in enumerate(arguments) if owner and owner.number in paired and start % 2 == 0)
    return replace(kernel, paired=tuple(buffers)) if paired else kernel, arguments

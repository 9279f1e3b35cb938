"""Graphs and kernels as text."""

from typing import TYPE_CHECKING

from firesteel.ir.notation import ranges
from firesteel.ir.scalar import TRUE

if TYPE_CHECKING:
    from firesteel.ir.graph import Graph
    from firesteel.ir.kernel import Kernel


def graph_text(graph: "Graph") -> str:
    lines = []
    for node in graph.nodes:
        result = getattr(node, "result", None)
        parts = [f"{name}={getattr(node, name)}" for name in node.__dataclass_fields__ if name != "result"]
        head = f"{result}: {result.dtype}{list(result.shape)} = " if result else ""
        lines.append(f"{head}{type(node).__name__}({', '.join(parts)})")
    return "\n".join([*lines, "return " + ", ".join(f"v{output.source}" for output in graph.outputs)])


def kernel_text(kernel: "Kernel") -> str:
    lines = [f"for {ranges(kernel.axes) or 'one point'}:"]
    for store in kernel.stores:
        condition = "" if store.when is TRUE else f" if {store.when}"
        lines.append(f"  b{store.buffer}[{store.address}] {store.combiner or ''}= {store.value}{condition}")
    return "\n".join(lines)

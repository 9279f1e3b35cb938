"""Expressions, graphs and kernels as text."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from firesteel.ir.node import Node, walk
from firesteel.ir.scalar import BINDERS, TRUE, Scalar

if TYPE_CHECKING:
    from firesteel.ir.graph import Graph
    from firesteel.ir.kernel import Kernel

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<=", "eq": "==", "and": "&", "or": "|"}


def _ranges(variables: Sequence[Any]) -> str:
    return ", ".join(f"{variable} < {variable.extent}" for variable in variables)


def _spell(node: Scalar, args: list[str]) -> str:
    if node.op in ("const", "index"):
        return args[0]
    if node.op in ("read", "load"):
        return f"{'b' * (node.op == 'load')}{args[0]}[{', '.join(args[1:])}]"
    if node.op == "nonnegative":
        return f"({args[0]} >= 0)"
    if node.op in _INFIX:
        return f"({args[0]} {_INFIX[node.op]} {args[1]})"
    if node.op in BINDERS:
        return f"{node.op}({', '.join(args[: BINDERS[node.op]])} for {_ranges(node.bound)})"
    return f"{node.dtype if node.op == 'cast' else node.op}({', '.join(args)})"


def expression(root: Scalar) -> str:
    """A part that is used more than once is named where it first occurs."""
    nodes = walk([root], lambda node: isinstance(node, Scalar))
    uses = Counter(arg for node in nodes for arg in node.args if isinstance(arg, Node))
    texts: dict[Node, str] = {}
    for number, node in enumerate(nodes):
        args = []
        for arg in node.args:
            args.append(texts[arg] if isinstance(arg, Scalar) else str(arg))
            if isinstance(arg, Scalar) and " := " in texts[arg] and uses[arg] > 1:
                texts[arg] = texts[arg][1 : texts[arg].index(" := ")]
        text = _spell(node, args)
        texts[node] = f"(t{number} := {text})" if uses[node] > 1 and node.op != "const" else text
    return texts[root]


def graph_text(graph: "Graph") -> str:
    lines = []
    for node in graph.nodes:
        result = getattr(node, "result", None)
        parts = [f"{name}={getattr(node, name)}" for name in node.__dataclass_fields__ if name != "result"]
        head = f"{result}: {result.dtype}{list(result.shape)} = " if result else ""
        lines.append(f"{head}{type(node).__name__}({', '.join(parts)})")
    return "\n".join([*lines, "return " + ", ".join(f"v{output.source}" for output in graph.outputs)])


def kernel_text(kernel: "Kernel") -> str:
    lines = [f"for {_ranges(kernel.axes) or 'one point'}:"]
    for store in kernel.stores:
        condition = "" if store.when is TRUE else f" if {store.when}"
        lines.append(f"  b{store.buffer}[{store.address}] {store.combiner or ''}= {store.value}{condition}")
    return "\n".join(lines)

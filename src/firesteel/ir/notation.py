"""Scalar expressions as text."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from firesteel.ir.node import Node, walk

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<=", "eq": "==", "and": "&", "or": "|"}


def ranges(variables: Sequence[Any]) -> str:
    return ", ".join(f"{variable} < {variable.extent}" for variable in variables)


def _spell(node: Any, args: list[str], binders: Mapping[str, int]) -> str:
    if node.op in ("const", "index"):
        return args[0]
    if node.op in ("read", "load"):
        return f"{'b' * (node.op == 'load')}{args[0]}[{', '.join(args[1:])}]"
    if node.op == "nonnegative":
        return f"({args[0]} >= 0)"
    if node.op in _INFIX:
        return f"({args[0]} {_INFIX[node.op]} {args[1]})"
    if node.op in binders:
        return f"{node.op}({', '.join(args[: binders[node.op]])} for {ranges(node.bound)})"
    return f"{node.dtype if node.op == 'cast' else node.op}({', '.join(args)})"


def expression(root: Node, binders: Mapping[str, int]) -> str:
    """A part that is used more than once is named where it first occurs. `binders` is `scalar.BINDERS`."""
    nodes = walk([root], _is_scalar)
    uses = Counter(arg for node in nodes for arg in node.args if isinstance(arg, Node))
    texts: dict[Node, str] = {}
    for number, node in enumerate(nodes):
        args = []
        for arg in node.args:
            args.append(texts[arg] if _is_scalar(arg) else str(arg))
            if _is_scalar(arg) and " := " in texts[arg] and uses[arg] > 1:
                texts[arg] = texts[arg][1 : texts[arg].index(" := ")]
        text = _spell(node, args, binders)
        texts[node] = f"(t{number} := {text})" if uses[node] > 1 and node.op != "const" else text
    return texts[root]


def _is_scalar(x: Any) -> bool:
    return isinstance(x, Node) and x.dtype != "index"

"""The fused graph, for Graphviz."""

import shutil
import subprocess
from collections import defaultdict

from firesteel.errors import FiresteelError
from firesteel.inspection.listings import stored_by, type_text
from firesteel.inspection.program import Program, ProgramPart
from firesteel.ir.graph import Call, Input, Value
from firesteel.ir.node import walk

_MOST_OPERATORS = 12  # in one box
_LEFT = "\\l"  # ends a line that is aligned to the left
_COLOURS = {"PyTorch": "#f8d7c4", "attention": "#dcd3f2"} | dict.fromkeys(("matmul", "winograd", "amx"), "#cfe2f7")


def dot_text(program: Program) -> str:
    """A box for each step, and an arrow for each value that goes through memory. Weights are left out."""
    graph, places = program.stages["splitting"], program.stages["layout"]
    lines = ["digraph fused {", 'node [shape=box, style="rounded,filled", fontname=Helvetica, fontsize=10]']
    lines.append("edge [fontname=Helvetica, fontsize=9]")
    writers: dict[Value, list[str]] = defaultdict(list)  # the pieces of a concatenation each have their own

    def box(name: str, colour: str, rows: list[str], reads: list[Value]) -> None:
        lines.append(f'{name} [label="{"".join(_escaped(row) + _LEFT for row in rows)}", fillcolor="{colour}"]')
        for value in dict.fromkeys(reads):
            lines.extend(f'{writer} -> {name} [label=" {type_text(value)}"]' for writer in writers[value])

    for node in graph.nodes:
        if isinstance(node, Input) and not node.weight:
            box(f"input{node.position}", "white", [f"input {node.position}"], [])
            writers[node.result].append(f"input{node.position}")
    for piece in program.pieces:
        algorithm, rows, name = program.algorithm(piece), piece.operators, f"step{piece.number}"
        if len(rows) > _MOST_OPERATORS:
            rows[_MOST_OPERATORS - 1 :] = [f"and {len(rows) - _MOST_OPERATORS + 1} more"]
        reads = [places[value].owner for value in _read_by(piece)]
        box(name, _COLOURS.get(algorithm, "#e4efdc"), [f"{piece.number}: {algorithm}", *rows], reads)
        for value in stored_by(piece):
            writers[places[value].owner].append(name)
    owners = {value.number: place.owner for value, place in places.items()}
    box("result", "white", ["result"], [owners[window.source] for window in graph.outputs])
    return "\n".join([*lines, "}\n"])


def svg_text(dot: str) -> str:
    if (graphviz := shutil.which("dot")) is None:
        raise FiresteelError("An SVG picture needs Graphviz's dot, which is not installed. Ask for a .dot file.")
    done = subprocess.run([graphviz, "-Tsvg"], input=dot, capture_output=True, encoding="utf-8", check=False)
    if done.returncode:
        raise FiresteelError(f"Graphviz could not draw the graph: {done.stderr.strip()}")
    return done.stdout


def _read_by(piece: ProgramPart) -> list[Value]:
    source = piece.source
    if isinstance(source, Call):
        return list(source.operands)
    owners = (source.arguments[node.args[0]][0] for node in walk(source.kernel.expressions) if node.op == "load")
    return [owner for owner in owners if owner is not None]


def _escaped(text: str) -> str:
    """Graphviz reads backslashes and HTML entities even inside quotes."""
    printable = "".join(character if character.isprintable() else " " for character in text)
    return printable.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")

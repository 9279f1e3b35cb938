"""`firesteel explain`: what was fused, what fell back, and what recompiles."""

import re
import sys
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from firesteel.cli import BadInput, files, targets
from firesteel.cli.model_options import takes_model
from firesteel.cli.output import json_option, print_json, print_rows
from firesteel.errors import FallbackWarning, UnsupportedError

if TYPE_CHECKING:
    from firesteel.bench.models import Workload
    from firesteel.driver.options import Options
    from firesteel.inspection.program import Program

STAGES = ("capture", "graph", "writes", "splitting", "layout", "fusion", "merging", "schedules", "plan")

_SIZE = r"[1-9][0-9]*"


def _parse_calls(ctx: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> list[dict[str, Any]]:
    calls = []
    for text in texts:
        sizes: dict[str, Any] = {}
        for part in text.split(","):
            if not re.fullmatch(rf"(batch|length)={_SIZE}|shape={_SIZE}(x{_SIZE})*", part):
                raise click.BadParameter(f"{text!r} is not like batch=4, length=64 or batch=2,shape=160x160.")
            name, value = part.split("=")
            sizes[name] = tuple(map(int, value.split("x"))) if name == "shape" else int(value)
        calls.append(sizes)
    return calls


@click.command("explain")
@takes_model
@targets.target_option
@targets.quantize_option
@click.option("--then", multiple=True, callback=_parse_calls, metavar="SIZES", help="Call again, as in batch=4.")
@click.option("--graph", type=files.OUTPUT_FILE, metavar="FILE", help="Draw the fused graph, as .dot or .svg.")
@click.option("--ir", type=click.Choice(STAGES), help="Print the IR after this stage.")
@click.option("--assembly", type=click.IntRange(min=0), metavar="STEP", help="Print a step's assembly, or its Triton.")
@json_option
def command(
    load: Callable[..., "Workload"],
    target: str | None,
    quantize: str | None,
    then: list[dict[str, Any]],
    graph: Path | None,
    ir: str | None,
    assembly: int | None,
    as_json: bool,
) -> None:
    """Show what was fused, what fell back to PyTorch, and why a call recompiles.

    MODEL is named as for `firesteel run`.

    \b
    Examples:
      firesteel explain resnet18 --graph fused.svg
      firesteel explain my_model.py:build --then batch=4 --then batch=8
      firesteel explain resnet18 --assembly 2
    """
    if graph and graph.suffix not in (".dot", ".svg"):
        raise BadInput(f"Invalid value for '--graph': {graph} ends in neither .dot nor .svg.")
    files.require_folder(graph)
    import torch

    from firesteel.bench.models import check_in_eager
    from firesteel.capture.result import Untraceable
    from firesteel.inspection.listings import describe
    from firesteel.inspection.program import plan_program

    options = targets.options_for(target, quantize=quantize, background=False, search_space=0)
    load = targets.placing(load, options)
    workload = load()
    facts: dict[str, Any] = targets.setting_of(workload, options) | {"steps": [], "untraceable": None}
    with torch.no_grad(), redirect_stdout(sys.stderr):
        check_in_eager(workload)
        try:
            program = plan_program(workload.model, workload.args, workload.kwargs, options)
        except Untraceable as error:
            if graph or ir or assembly is not None:
                raise UnsupportedError(f"{workload.name} has no graph, since it runs in PyTorch: {error}") from None
            facts["untraceable"] = str(error)
        else:
            facts["steps"] = [describe(program, piece) for piece in program.pieces]
            facts |= _on_request(program, graph, ir, assembly)
        facts["calls"] = _further_calls(workload, [load(**sizes) for sizes in then], options) if then else []
    (print_json if as_json else _print)(facts)


def _on_request(program: "Program", graph: Path | None, ir: str | None, assembly: int | None) -> dict[str, str]:
    from firesteel.inspection import listings, picture
    from firesteel.ir.plan import Launch

    texts = {"ir": listings.stage_text(program, ir)} if ir else {}
    if assembly is not None:
        if assembly >= len(program.pieces):
            raise BadInput(f"There is no step {assembly}: the program has {len(program.pieces)}, counted from 0.")
        piece = program.pieces[assembly]
        if not isinstance(piece.step, Launch):
            raise BadInput(f"Step {assembly} has no assembly, since PyTorch runs {piece.origin}.")
        texts["assembly"] = listings.assembly_of(program, piece.step)
    if graph:
        dot = picture.dot_text(program)
        files.write_file(graph, picture.svg_text(dot) if graph.suffix == ".svg" else dot)
    return texts


def _further_calls(first: "Workload", others: list["Workload"], options: "Options") -> list[dict[str, Any]]:
    """What an ordinary compiled program does with each call after the first."""
    from firesteel.api.compiled import Compiled
    from firesteel.bench.models import check_in_eager, describe_inputs

    fast, calls = Compiled(first.model, options), []
    with warnings.catch_warnings(action="ignore", category=FallbackWarning):
        fast(*first.args, **first.kwargs)
        for other in others:
            check_in_eager(other._replace(model=first.model))
            before = fast.report()
            fast(*other.args, **other.kwargs)
            after = fast.report()
            outcome, reason = "reuses a variant", None
            if after.variants > before.variants:
                outcome, reason = "recompiles", after.recompiles[-1] if after.recompiles else None
            elif after.eager_calls > before.eager_calls:
                outcome, reason = "runs in PyTorch", after.fallbacks[-1]
            calls.append({"inputs": describe_inputs(other), "outcome": outcome, "reason": reason})
    return calls


def _print(facts: Any) -> None:
    if listings := [facts[key] for key in ("ir", "assembly") if key in facts]:
        click.echo("\n\n".join(listings))
    else:
        _print_steps(facts)
    for call in facts["calls"]:
        print_rows([("then", f"{call['inputs']} {call['outcome']}" + f": {call['reason']}" * bool(call["reason"]))])


def _print_steps(facts: Any) -> None:
    for step in facts["steps"]:
        click.echo(f"{step['number']}: {step['algorithm']} -> {', '.join(step['results']) or 'a check'}")
        for operator in step["operators"]:
            click.echo(f"    {operator}")
        if "schedule" in step:
            choices = [name if value is True else f"{name}={value}" for name, value in step["schedule"].items()]
            click.echo(f"    schedule: {', '.join([*choices, 'tasks=' + str(step['tasks'])])}\n")
        else:
            click.echo(f"    because {step['reason']}\n")
    kernels = [step["kernel"] for step in facts["steps"] if "kernel" in step]
    fallbacks = [f"{step['operators'][0]}: {step['reason']}" for step in facts["steps"] if "reason" in step]
    if facts["untraceable"]:
        fallbacks.append(f"the whole call: {facts['untraceable']}")
    rows = [*targets.setting_rows(facts), ("kernels", f"{len(kernels)} launched, {len(set(kernels))} distinct")]
    print_rows([*rows, ("fallbacks", len(fallbacks) or "none"), *(("", text) for text in dict.fromkeys(fallbacks))])

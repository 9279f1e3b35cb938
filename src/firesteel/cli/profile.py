"""`firesteel profile`: where the time of a call goes."""

import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from firesteel.cli import BadInput, files, targets
from firesteel.cli.measuring import seconds_option
from firesteel.cli.model_options import takes_model
from firesteel.cli.output import duration, json_option, print_json, print_rows, print_table
from firesteel.errors import UnsupportedError

if TYPE_CHECKING:
    from firesteel.bench.models import Workload


@click.command("profile")
@takes_model
@targets.target_option
@targets.quantize_option
@seconds_option(default=3.0, most=600)
@click.option("--top", type=click.IntRange(min=1), metavar="N", help="List only the N slowest steps.")
@click.option("--trace", type=files.OUTPUT_FILE, metavar="FILE", help="Write a Chrome trace, for Perfetto.")
@json_option
def command(
    load: Callable[[], "Workload"],
    target: str | None,
    quantize: str | None,
    seconds: float,
    top: int | None,
    trace: Path | None,
    as_json: bool,
) -> None:
    """Time each kernel of a model, beside what this machine can do.

    MODEL is named as for `firesteel run`.

    \b
    Examples:
      firesteel profile resnet18 --top 10
      firesteel profile my_model.py:build --trace trace.json
    """
    files.require_folder(trace)
    import torch

    from firesteel.bench.models import check_in_eager
    from firesteel.capture.result import Untraceable
    from firesteel.inspection.program import plan_program, timed_variant
    from firesteel.inspection.trace import chrome_trace

    _require_cpu(target == "cuda")
    options, workload = targets.options_for(target, quantize=quantize, background=False, search_space=0), load()
    with torch.no_grad(), redirect_stdout(sys.stderr):
        check_in_eager(workload)
        try:
            program = plan_program(workload.model, workload.args, workload.kwargs, options)
        except Untraceable as error:
            raise UnsupportedError(f"{workload.name} has no kernels, since it runs in PyTorch: {error}") from None
        _require_cpu(program.traced.target.is_gpu)
        from firesteel.inspection.profiling import measure, summarise  # it loads LLVM

        measured = measure(program, timed_variant(program, options), workload.args, workload.kwargs, seconds)
    facts = targets.setting_of(workload, options) | summarise(program, measured)
    if top:
        facts["steps"] = sorted(facts["steps"], key=lambda step: -step["seconds"])[:top]
    if trace:
        files.write_file(trace, json.dumps(chrome_trace(workload.name, program, measured.typical_call())))
    (print_json if as_json else _print)(facts)


def _require_cpu(on_gpu: bool) -> None:
    if on_gpu:
        raise BadInput("Only a CPU's kernels can be profiled. On a GPU, use torch.profiler, or `firesteel tune`.")


def _print(facts: Any) -> None:
    heads = ("step", "time", "share", "GFLOPS", "GB/s", "roofline", "bound", "algorithm", "source")
    print_table(heads, map(_row, facts["steps"]), left=(6, 7, 8))
    click.echo()
    phases = ", ".join(f"{name} {duration(seconds)}" for name, seconds in facts["phase_seconds"].items())
    limits = f"{facts['peak_gflops']:.0f} GFLOPS in float32, {facts['memory_gb_per_second']:.1f} GB/s from memory"
    print_rows(
        [
            *targets.setting_rows(facts),
            ("limits", limits),
            ("call", f"{duration(facts['call_seconds'])}, the median of {facts['calls']}"),
            ("phases", phases),
            ("speed", f"{facts['gflops']:.1f} GFLOPS, {facts['roofline_share']:.0%} of the roofline"),
        ]
    )
    if any(step.get("roofline_share", 0) > 1 for step in facts["steps"]):
        print_rows([("note", "a kernel beat the limits, so they are too low: is another process busy?")])


def _row(step: dict[str, Any]) -> tuple[object, ...]:
    speeds = ["", "", "", ""]
    if "bound" in step:
        gflops = f"{step['gflops']:.1f}" if step["flops"] else ""
        speeds = [gflops, f"{step['gb_per_second']:.1f}", f"{step['roofline_share']:.0%}", step["bound"]]
    others = len(step["operators"]) - 1
    source = step["origin"] + (f" +{others}" if others > 0 else "")
    return step["number"], duration(step["seconds"]), f"{step['share']:.1%}", *speeds, step["algorithm"], source

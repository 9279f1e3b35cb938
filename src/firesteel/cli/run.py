"""`firesteel run`: compile a model and compare it with eager PyTorch."""

import copy
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from firesteel.cli import targets
from firesteel.cli.measuring import seconds_option
from firesteel.cli.model_options import takes_model
from firesteel.cli.output import duration, json_option, print_json, print_rows

if TYPE_CHECKING:
    from firesteel.bench.models import Workload


@click.command("run")
@takes_model
@click.option("--backend", is_flag=True, help="Go through torch.compile rather than firesteel.compile.")
@click.option("--strict", is_flag=True, help="Fail if PyTorch would run anything but FFTs and random draws.")
@targets.target_option
@targets.quantize_option
@seconds_option(default=2.0, most=3600)
@json_option
def command(
    load: Callable[[], "Workload"],
    backend: bool,
    strict: bool,
    target: str | None,
    quantize: str | None,
    seconds: float,
    as_json: bool,
) -> None:
    """Compile a model and compare it with eager PyTorch.

    MODEL is a timm or Hugging Face name, a model's folder, a name from `firesteel bench --list`, or
    file.py:function where the function returns (model, inputs). The default is timm/resnet50.a1_in1k.

    \b
    Examples:
      firesteel run
      firesteel run google-bert/bert-base-uncased --length 64 --strict
      firesteel run my_model.py:build --json
    """
    import torch

    options = {name: x for name, x in {"strict": strict, "target": target, "quantize": quantize}.items() if x}
    resolved = targets.options_for(target, quantize=quantize)
    workload = targets.placing(load, resolved)()
    setting = targets.setting_of(workload, resolved)
    with torch.no_grad(), redirect_stdout(sys.stderr):
        figures, report = _compare(workload, backend, options, seconds)
    if as_json:
        weights = {name: [*map(asdict, getattr(report, name))] for name in ("quantized", "unquantized")}
        print_json(setting | figures | {"report": report._asdict() | weights})
        return
    latency, eager = figures["latency_seconds"], figures["eager_seconds"]
    beside_float = []
    if quantize:
        plain, errors = figures["float_seconds"], (figures["error"], figures["float_error"])
        beside_float = [
            ("in float", f"{duration(plain)} (speed-up from {quantize} {plain / latency:.2f}x)"),
            ("error", "{:.1e} relative RMS (in float {:.1e})".format(*errors)),
        ]
    print_rows(
        [
            *targets.setting_rows(setting),
            ("first call", f"{duration(figures['first_call_seconds'])}, compiling included"),
            ("latency", f"{duration(latency)} (eager {duration(eager)}, speed-up {eager / latency:.2f}x)"),
            ("difference", f"{figures['difference']:.1e} of eager's largest output"),
            *beside_float,
        ]
    )
    click.echo(f"\n{report}")


def _compare(workload: "Workload", backend: bool, options: dict[str, Any], seconds: float) -> tuple[dict, Any]:
    import torch

    import firesteel
    from firesteel.bench.measure import completed, difference, latencies, tensors_in
    from firesteel.bench.models import blaming_eager, device_of
    from firesteel.driver.verification import relative_errors

    device = device_of(workload)
    # Each side has inputs of its own, since a model may write them, and draws the same random numbers.
    with blaming_eager(workload):
        args, kwargs = copy.deepcopy((workload.args, workload.kwargs))
        unquantized = copy.deepcopy((args, kwargs))
        eager = completed(partial(workload.model, *args, **kwargs), device)
        torch.manual_seed(0)
        want = eager()
    torch.manual_seed(0)
    start = time.perf_counter()
    fast: Any
    if backend:
        from firesteel.api.backend import backend as compiler  # by name, it would need firesteel to be installed

        fast = torch.compile(workload.model, backend=compiler, options=options)
    else:
        fast = firesteel.compile(workload.model, **options)
    compiled = completed(partial(fast, *workload.args, **workload.kwargs), device)
    got = compiled()
    figures = {"first_call_seconds": time.perf_counter() - start}
    figures["difference"] = difference((got, workload.args, workload.kwargs), (want, args, kwargs))
    calls = {"latency_seconds": compiled, "eager_seconds": eager}
    if "quantize" in options:
        # The backend has one report for all its programs, so this one goes through the other entry point.
        plain = firesteel.compile(workload.model, **options | {"quantize": None})
        calls["float_seconds"] = completed(partial(plain, *unquantized[0], **unquantized[1]), device)
        torch.manual_seed(0)
        for name, result in {"error": got, "float_error": calls["float_seconds"]()}.items():
            figures[name] = max(relative_errors([*tensors_in(result)], [*tensors_in(want)]), default=0.0)
    figures.update(zip(calls, latencies([*calls.values()], seconds), strict=True))
    return figures, firesteel.backend_report() if backend else fast.report()

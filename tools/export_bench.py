"""Measure exported models from C, beside ONNX Runtime's C interface and `firesteel.compile`.

In each turn, each C program is a new process that loads its model, answers once, and is then timed. Both get their
outputs' memory from the caller, and find their files in the page cache. A figure is the median of the turns.
It needs gcc and the `rivals` extra.
"""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from statistics import median

import click
import torch

import firesteel
from firesteel.bench.engines import to_onnx, why_unavailable
from firesteel.bench.measure import difference, latencies, tensors_in
from firesteel.bench.models import load_model
from firesteel.cli.output import duration, json_option, print_json, print_table

MODELS = ("lennard_jones", "resnet50", "bert")
TIMER = Path(__file__).with_suffix(".c")
ONNX_DTYPES = {torch.float32: 1, torch.uint8: 2, torch.int8: 3, torch.int16: 5, torch.int32: 6, torch.int64: 7}
ONNX_DTYPES |= {torch.bool: 9, torch.float16: 10, torch.float64: 11}
TOLERANCE = 1e-3  # of eager's largest output
SETTLING_SECONDS = 0.3  # for PyTorch's threads to stop spinning


def braced(items):
    return "{" + ", ".join(map(str, items)) + "}"


def declared(variable, names, tensors):
    rows = (
        [json.dumps(name), ONNX_DTYPES[x.dtype], x.nbytes, x.ndim, braced(x.shape or [0])]
        for name, x in zip(names, tensors, strict=True)
    )
    return f"static tensor {variable}[] = {braced(map(braced, rows))};\n"


def build_timers(workload, fast, want, folder):
    """For each engine, its program, its model and its library."""
    import onnx

    paths, (model, arrays) = fast.export(folder), to_onnx(workload, dynamic=False)
    (folder / "model.onnx").write_bytes(model)
    (folder / "inputs.bin").write_bytes(b"".join(x.tobytes() for x in arrays))
    graph = onnx.load_from_string(model).graph
    inputs = declared("inputs", [x.name for x in graph.input], map(torch.from_numpy, arrays))
    (folder / "call.h").write_text(inputs + declared("outputs", [x.name for x in graph.output], want))
    package = Path(importlib.util.find_spec("onnxruntime").origin).parent
    (theirs,) = package.glob("capi/libonnxruntime.so.*")
    (folder / "libonnxruntime.so.1").symlink_to(theirs)
    engines = {"exported": (paths["weights"], paths["library"]), "onnxruntime": (folder / "model.onnx", theirs)}
    for engine, (_, library) in engines.items():
        options = ["-DONNX"] * (engine == "onnxruntime") + [f"-I{folder}", f"-Wl,-rpath,{folder}"]
        subprocess.run(["gcc", "-std=gnu11", "-O2", *options, TIMER, library, "-o", folder / engine], check=True)
    return engines


def take_turn(folder, engine, model, seconds, want):
    command = [folder / engine, model, str(torch.get_num_threads()), str(seconds)]
    start = time.monotonic()
    done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=True)
    answered, latency, peak = map(float, done.stdout.split())
    parts = torch.frombuffer(bytearray((folder / "outputs.bin").read_bytes()), dtype=torch.uint8)
    parts = parts.split([x.nbytes for x in want])
    error = difference([part.clone().view(x.dtype).view(x.shape) for part, x in zip(parts, want, strict=True)], want)
    if not error <= TOLERANCE:
        raise click.ClickException(f"{engine} differs from eager by {error:.1e} of its largest output.")
    return {"latency_seconds": latency, "first_answer_seconds": answered - start, "peak_bytes": peak}


def measure(name, turns, seconds, folder):
    workload = load_model(name)
    want = list(tensors_in(workload.model(*workload.args, **workload.kwargs)))
    direct = partial(fast := firesteel.compile(workload.model, strict=True), *workload.args, **workload.kwargs)
    direct()
    engines = build_timers(workload, fast, want, folder)
    os.sync()  # or the new files would be written back during the turns
    taken = {engine: [] for engine in (*engines, "firesteel_direct")}
    for _ in range(turns):
        for engine, (model, _library) in engines.items():
            time.sleep(SETTLING_SECONDS)
            taken[engine].append(take_turn(folder, engine, model, seconds, want))
        taken["firesteel_direct"].append({"latency_seconds": latencies([direct], seconds)[0]})
    figures = {engine: {key: median(x[key] for x in rows) for key in rows[0]} for engine, rows in taken.items()}
    for engine, (model, library) in engines.items():
        figures[engine] |= {"library_bytes": library.stat().st_size, "weights_bytes": model.stat().st_size}
    return figures


def shown(key, value):
    return "" if value is None else duration(value) if key.endswith("seconds") else f"{value / 1e6:.2f} MB"


def print_figures(name, figures):
    ours, theirs, direct = figures.values()
    rows = [
        [key.rpartition("_")[0].replace("_", " "), *(shown(key, x.get(key)) for x in figures.values())]
        + [f"{ours[key] / x[key]:.3f}" for x in (theirs, direct) if key in x]
        for key in ours
    ]
    print_table([name, *figures, "over onnxruntime", "over direct"], rows)
    click.echo()


@click.command(help=__doc__)
@click.argument("models", nargs=-1)
@click.option("--threads", type=click.IntRange(1, 1024), help="Threads.  [default: PyTorch's]")
@click.option("--turns", type=click.IntRange(min=1), default=7, show_default=True)
@click.option("--seconds", type=click.FloatRange(min=0), default=1.0, show_default=True, help="Of calls, in each turn.")
@json_option
def main(models, threads, turns, seconds, as_json):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    if reason := why_unavailable("onnxruntime"):
        raise click.ClickException(reason)
    torch.set_num_threads(threads or torch.get_num_threads())
    results = {}
    for name in models or MODELS:
        with tempfile.TemporaryDirectory() as folder, torch.no_grad(), redirect_stdout(sys.stderr):
            try:
                results[name] = measure(name, turns, seconds, Path(folder))
            except firesteel.FiresteelError as error:
                raise click.ClickException(str(error)) from None
        if not as_json:
            print_figures(name, results[name])
    if as_json:
        print_json({"threads": torch.get_num_threads(), "models": results})


if __name__ == "__main__":
    main()

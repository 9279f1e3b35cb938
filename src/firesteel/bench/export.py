"""What an engine's process does to measure an exported model from C. It answers the same requests as `worker.py`."""

import importlib.util
import json
import os
import shutil
import subprocess
import time
from collections.abc import Iterable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch

import firesteel
from firesteel.bench import engines
from firesteel.bench.facts import TOLERANCES, setting_of
from firesteel.bench.measure import difference, tensors_in
from firesteel.bench.models import Workload, blaming_eager

_TIMER = Path(__file__).with_name("export_timer.c")
_ONNX_DTYPES = {torch.float32: 1, torch.uint8: 2, torch.int8: 3, torch.int16: 5, torch.int32: 6, torch.int64: 7}
_ONNX_DTYPES |= {torch.bool: 9, torch.float16: 10, torch.float64: 11}
_SETTLING_SECONDS = 0.3  # for PyTorch's threads to stop spinning


class _Export(NamedTuple):
    model: Path
    library: Path
    input_names: list[str]
    output_names: list[str]
    flags: list[str]


def _firesteel(workload: Workload, folder: Path) -> _Export:
    fast: Any = firesteel.compile(workload.model, strict=True)
    fast(*workload.args, **workload.kwargs)
    paths = fast.export(folder)
    return _Export(paths["weights"], paths["library"], [], [], [])


def _onnxruntime(workload: Workload, folder: Path) -> _Export:
    import onnx

    model, _ = engines.to_onnx(workload, dynamic=False)
    (folder / "model.onnx").write_bytes(model)
    graph, package = onnx.load_from_string(model).graph, importlib.util.find_spec("onnxruntime")
    assert package and package.origin
    (library,) = Path(package.origin).parent.glob("capi/libonnxruntime.so.*")
    (folder / "libonnxruntime.so.1").symlink_to(library)
    inputs, outputs = ([x.name for x in side] for side in (graph.input, graph.output))
    return _Export(folder / "model.onnx", library, inputs, outputs, ["-DONNX"])


FROM_C = {"firesteel_export": _firesteel, "onnxruntime_c": _onnxruntime}


def why_unavailable(engine: str) -> str | None:
    if engine not in FROM_C:
        return engines.why_unavailable(engine)
    if shutil.which("gcc") is None:
        return f"{engine} is timed from C, which needs gcc."
    return engines.why_unavailable("onnxruntime") if engine == "onnxruntime_c" else None


def serve(pipe: Connection, job: dict[str, Any], workload: Workload) -> None:
    inputs = [x.clone() for x in tensors_in((workload.args, workload.kwargs), only_own=True)]
    with blaming_eager(workload):
        want = [x.clone() for x in tensors_in(workload.model(*workload.args, **workload.kwargs))]
    facts = setting_of(workload, job["batch"])
    pipe.send(facts)

    pipe.recv()
    (folder := Path(job["cache"], "export")).mkdir(parents=True)
    start = time.perf_counter()
    export = FROM_C[job["engine"]](workload, folder)
    pipe.send({"seconds": time.perf_counter() - start, "peak_bytes": 0})

    pipe.recv()
    _build_timer(export, inputs, want, folder)
    os.sync()  # or the new files would be written back during the turns
    time.sleep(_SETTLING_SECONDS)
    _run_timer(export, folder, 0)
    tolerance = job["tolerance"] or TOLERANCES[facts["dtype"]]
    sizes = {"library_bytes": export.library.stat().st_size, "weights_bytes": export.model.stat().st_size}
    pipe.send({"error": difference(_answer(folder, want), want), "tolerance": tolerance, **sizes})

    while seconds := pipe.recv():
        pipe.send(_run_timer(export, folder, seconds))


def _braced(items: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, items)) + "}"


def _declared(variable: str, names: list[str], tensors: list[torch.Tensor]) -> str:
    rows = (
        [json.dumps(name), _ONNX_DTYPES.get(x.dtype, 0), x.nbytes, x.ndim, _braced(x.shape or [0])]
        for name, x in zip(names or [""] * len(tensors), tensors, strict=True)
    )
    return f"static tensor {variable}[] = {_braced(map(_braced, rows))};\n"


def _build_timer(export: _Export, inputs: list[torch.Tensor], outputs: list[torch.Tensor], folder: Path) -> None:
    parts = (x.flatten().contiguous().view(torch.uint8).numpy().tobytes() for x in inputs)
    (folder / "inputs.bin").write_bytes(b"".join(parts))
    declarations = _declared("inputs", export.input_names, inputs), _declared("outputs", export.output_names, outputs)
    (folder / "call.h").write_text("".join(declarations))
    options = ["-std=gnu11", "-O2", *export.flags, f"-I{folder}", f"-Wl,-rpath,{folder}"]
    _run(folder, "gcc", *options, _TIMER, export.library, "-o", "timer")


def _run_timer(export: _Export, folder: Path, seconds: float) -> dict[str, float]:
    """A new process, which loads the model, answers once, and is then timed."""
    start = time.monotonic()
    printed = _run(folder, folder / "timer", export.model, torch.get_num_threads(), seconds)
    answered, latency, peak = map(float, printed.split())
    return {"seconds": latency, "first_answer_seconds": answered - start, "process_bytes": peak}


def _run(folder: Path, *command: object) -> str:
    done = subprocess.run(list(map(str, command)), cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RuntimeError(f"{Path(done.args[0]).name} ended with status {done.returncode}. {done.stderr}")
    return done.stdout


def _answer(folder: Path, like: list[torch.Tensor]) -> list[torch.Tensor]:
    written = torch.frombuffer(bytearray((folder / "outputs.bin").read_bytes()), dtype=torch.uint8)
    parts = written.split([x.nbytes for x in like])
    return [part.clone().view(x.dtype).view(x.shape) for part, x in zip(parts, like, strict=True)]

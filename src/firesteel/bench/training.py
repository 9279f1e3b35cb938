"""What an engine's process does to measure training steps. It answers the same requests as `worker.py` does."""

import importlib.util
import math
import os
import shutil
import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import torch

from firesteel.bench import engines
from firesteel.bench.facts import TOLERANCES, peak_bytes, reset_peak, setting_of
from firesteel.bench.measure import completed, difference, tensors_in, turn
from firesteel.bench.models import ModelError, Workload, blaming_eager, device_of
from firesteel.bench.twins import jax_step

_RATE = 1e-3
_FIRST_STEPS = 3  # an optimizer makes its state in the first, so an engine may compile again after it
_DRIFT_STEPS = 20


def default_engines(device: str | None) -> list[str]:
    has_compiler = device == "cuda" or shutil.which(os.environ.get("CXX", "g++")) is not None
    return ["firesteel_direct", *["inductor"] * has_compiler, *["jax"] * (why_unavailable("jax", device) is None)]


def why_unavailable(engine: str, device: str | None) -> str | None:
    if engine in engines.INFERENCE_ONLY:
        return f"{engine} cannot train. Choose one of firesteel's engines, jax, or a torch.compile backend."
    if engine != "jax":
        return engines.why_unavailable(engine, device)
    if device == "cuda":
        return "jax is measured on the CPU only."
    return None if importlib.util.find_spec("jax") else 'jax is not installed: pip install "firesteel[rivals]".'


def serve(pipe: Connection, job: dict[str, Any], load: Callable[[], Workload]) -> None:
    torch.set_grad_enabled(True)
    want = _eager_losses(load())
    workload = load()
    device, facts = device_of(workload), setting_of(workload, job["batch"])
    training = _with_step(workload)
    reset_peak(device)
    pipe.send(facts)

    pipe.recv()
    torch.manual_seed(0)
    start = time.perf_counter()
    prepared = jax_step(workload, _RATE) if job["engine"] == "jax" else _prepared(job, training)
    step = completed(prepared, device)
    got = [float(step()) for _ in range(_FIRST_STEPS)]
    pipe.send({"seconds": time.perf_counter() - start, "peak_bytes": peak_bytes(device)})

    pipe.recv()
    # Training amplifies rounding, so only the first losses decide whether an engine passes.
    error = difference(*(torch.tensor(x[:_FIRST_STEPS], dtype=torch.float64) for x in (got, want)))
    got += [float(step()) for _ in range(_DRIFT_STEPS - _FIRST_STEPS)]
    drift = difference(got[-1], want[-1])
    tolerance = job["tolerance"] or TOLERANCES[facts["dtype"]]
    counts = {} if job["engine"] == "jax" else engines.counts(job["engine"], prepared)
    pipe.send({"error": error if drift < math.inf else drift, "drift": drift, "tolerance": tolerance, **counts})

    while seconds := pipe.recv():
        pipe.send({"seconds": statistics.median(turn(step, seconds))})


def _prepared(job: dict[str, Any], training: Workload) -> engines.Call:
    if job["engine"] != "inductor":
        return engines.prepare(job["engine"], training, job["dynamic"])
    # With its own generator, its dropout masks and so its losses would not be eager's.
    step = torch.compile(training.model, dynamic=job["dynamic"], options={"fallback_random": True})
    return partial(step, *training.args, **training.kwargs)


def _eager_losses(workload: Workload) -> list[float]:
    with blaming_eager(workload):
        step, losses = _with_step(workload).model, []
        torch.manual_seed(0)
        for _ in range(_DRIFT_STEPS):
            loss = step(*workload.args, **workload.kwargs)
            if not (isinstance(loss, float) or (isinstance(loss, torch.Tensor) and loss.numel() == 1)):
                raise ModelError(f"{workload.name} is neither a module nor a training step that returns its loss.")
            losses.append(float(loss))
    if not all(map(math.isfinite, losses)):
        raise ModelError(f"The loss of {workload.name} is not finite within {_DRIFT_STEPS} steps in eager PyTorch.")
    return losses


def _with_step(workload: Workload) -> Workload:
    """A module is trained with Adam. Anything else is taken to be a whole step already."""
    model = workload.model
    if not isinstance(model, torch.nn.Module):
        return workload
    weights = [x for x in model.train().parameters() if x.requires_grad]
    if not weights:
        raise ModelError(f"{workload.name} has no parameter that requires grad, so there is nothing to train.")
    optimizer = torch.optim.Adam(weights, _RATE)

    def step(*args: Any, **kwargs: Any) -> torch.Tensor:
        optimizer.zero_grad()
        loss = _loss_of(model(*args, **kwargs))
        loss.backward()
        optimizer.step()
        return loss.detach()

    return workload._replace(model=step)


def _loss_of(result: Any) -> torch.Tensor:
    """The model's own loss, or else the mean squared distance of its outputs from 1."""
    if isinstance(result, Mapping) and isinstance(result.get("loss"), torch.Tensor):
        return result["loss"].mean()
    if isinstance(result, torch.Tensor) and result.dim() == 0:
        return result
    losses = [(x - 1).square().mean() for x in tensors_in(result, only_own=True) if x.requires_grad]
    if not losses:
        raise ValueError("no output depends on a parameter")
    return sum(losses[1:], losses[0])

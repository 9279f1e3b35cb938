"""The process in which one engine runs one model. `runner` starts this file by its path."""

import importlib.util
import os
import statistics
import sys
import time
from copy import deepcopy
from functools import partial
from multiprocessing.connection import Connection


def _serve(pipe: Connection) -> None:
    """Answer in steps, each on request: load the model, make the first call, check it, and then time turns."""
    import torch

    from firesteel.bench import engines, export
    from firesteel.bench.facts import INT8_TOLERANCE, TOLERANCES, peak_bytes, reset_peak, setting_of
    from firesteel.bench.measure import completed, difference, rms_error, tensors_in, turn
    from firesteel.bench.models import InputSizes, Workload, blaming_eager, device_of, load_model

    job = pipe.recv()
    torch.set_grad_enabled(False)
    if job["threads"]:
        torch.set_num_threads(job["threads"])
    if job["generate"] and job["model"]:
        from firesteel.bench.generation import serve

        return serve(pipe, job)
    sizes = InputSizes(*(job[name] for name in InputSizes._fields))
    load = partial(load_model, job["model"], sizes, job["dtype"] and getattr(torch, job["dtype"]), job["device"])
    if job["train"] and job["model"]:
        from firesteel.bench import training

        return training.serve(pipe, job, load)
    if job["engine"] in export.FROM_C:
        return export.serve(pipe, job, load())
    if job["model"] is None:
        workload = Workload("primer", lambda x: x.sin() + 1, (torch.ones(64, device=job["device"]),), {})
    else:
        workload = load()
    device = device_of(workload)
    inputs = workload.args, workload.kwargs
    tensors = list(tensors_in(inputs, only_own=True))
    buffers = list(workload.model.buffers()) if isinstance(workload.model, torch.nn.Module) else []
    original = [(x, x.clone()) for x in (*tensors, *buffers)]

    def reset(varied: bool = False) -> None:
        """Restore the inputs and buffers. With `varied`, alter the inputs so that a stored answer would not match."""
        for x, values in original:
            if not torch.equal(x, values):
                x.copy_(values)
        for x in tensors if varied else ():
            if x.is_floating_point() and 0 not in x.stride():
                x.mul_(0.75)
            elif len(tensors) == 1 and 0 not in x.stride():
                x.copy_(x.roll(1))
        torch.manual_seed(0)

    def eager_answer(varied: bool) -> list[torch.Tensor]:
        reset(varied)
        args, kwargs = deepcopy(inputs)
        return [x.clone() for x in tensors_in((workload.model(*args, **kwargs), args, kwargs))]

    def held_out_error(call: engines.Call) -> float:
        """On the workload's held-out inputs, or else on the varied ones."""
        ours, theirs = [], []
        for values in workload.held_out or [()]:
            reset(varied=True)
            for x, value in zip(tensors, values, strict=False):
                x.copy_(value)
            args, kwargs = deepcopy(inputs)
            theirs += [x.clone() for x in tensors_in(workload.model(*args, **kwargs))]
            ours += [x.clone() for x in tensors_in(call())]
        return rms_error(ours, theirs)

    with blaming_eager(workload):
        want, want_varied = eager_answer(False), eager_answer(True)
    reset()
    facts = setting_of(workload, job["batch"])
    reset_peak(device)
    pipe.send(facts)

    pipe.recv()
    start = time.perf_counter()
    prepared = engines.prepare(job["engine"], workload, job["dynamic"])
    call = completed(prepared, device)
    got = call()
    pipe.send({"seconds": time.perf_counter() - start, "peak_bytes": peak_bytes(device)})

    counting = pipe.recv()
    if job["engine"] in engines.INT8:
        error, tolerance = held_out_error(call), INT8_TOLERANCE
    else:
        error, tolerance = difference((got, inputs), want), TOLERANCES[facts["dtype"]]
        reset(varied=True)
        error = max(error, difference((call(), inputs), want_varied))
    reset()
    counts = engines.counts(job["engine"], prepared) if counting else {}
    pipe.send({"error": error, "tolerance": job["tolerance"] or tolerance, **counts})

    while seconds := pipe.recv():
        pipe.send({"seconds": statistics.median(turn(call, seconds))})


def _use_this_harness() -> None:
    """Use this folder as `firesteel.bench`, even when a bisection puts an older firesteel on the path."""
    import firesteel

    spec = importlib.util.spec_from_file_location(
        "firesteel.bench", os.path.join(os.path.dirname(__file__), "__init__.py")
    )
    assert spec is not None
    vars(firesteel)["bench"] = sys.modules[spec.name] = importlib.util.module_from_spec(spec)


def _main() -> None:
    pipe = Connection(int(sys.argv[1]))
    os.set_inheritable(pipe.fileno(), False)  # or a child would keep it open, and hide a crash
    try:
        _use_this_harness()
        _serve(pipe)
    except Exception as error:
        kind = "" if type(error).__name__ == "ModelError" else f"{type(error).__name__}: "
        pipe.send({"failure": kind + next(iter(str(error).strip().splitlines()), "")})


if __name__ == "__main__":
    _main()

"""How fast programs run, and how far their answers lie apart."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy
import torch

_TURNS = 5
_BATCH_SECONDS = 1e-3  # long enough to hide the clock


def completed(call: Callable[[], Any], device: torch.device) -> Callable[[], Any]:
    """A call that returns only when its work is done. On a GPU, a plain one has merely queued it."""
    if device.type != "cuda":
        return call

    def waiting() -> Any:
        result = call()
        torch.cuda.synchronize(device)
        return result

    return waiting


def latencies(calls: Sequence[Callable[[], object]], seconds: float) -> list[float]:
    """The median seconds for each call. They take turns, so that a busy machine slows them alike."""
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(_TURNS):
        for call, own in zip(calls, samples, strict=True):
            own += turn(call, seconds / _TURNS / len(calls))
    return [statistics.median(own) for own in samples]


def turn(call: Callable[[], object], seconds: float) -> list[float]:
    """Seconds per call for each batch of calls that fits the time (at least one), after a warm-up call."""
    deadline = time.perf_counter() + seconds
    samples = [_timed(call, 1)]
    while len(samples) < 2 or time.perf_counter() < deadline:
        samples.append(_timed(call, max(1, int(_BATCH_SECONDS / samples[-1]))))
    return samples[1:]


def median_interval(samples: Sequence[float]) -> tuple[float, float]:
    """A 95% confidence interval for the median of any distribution, given at least six independent samples."""
    ordered, count = sorted(samples), len(samples)
    dropped, tail = 0, 1 + count
    while 40 * tail <= 2**count:
        dropped += 1
        tail += math.comb(count, dropped + 1)
    return ordered[dropped], ordered[-1 - dropped]


def _timed(call: Callable[[], object], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return max(time.perf_counter() - start, 1e-9) / repeats


def difference(got: Any, want: Any) -> float:
    """The largest error in any output, over that output's largest finite value. Infinite for a mismatch in kind."""
    ours, theirs = list(tensors_in(got)), list(tensors_in(want))
    if [(x.shape, x.dtype) for x in ours] != [(x.shape, x.dtype) for x in theirs]:
        return math.inf
    worst = 0.0
    for a, b in zip(ours, theirs, strict=True):
        a, b = (x.detach().to(torch.complex128 if x.is_complex() else torch.float64) for x in (a, b))
        finite = b.isfinite()
        if not (a.isfinite() == finite).all() or not torch.allclose(a[~finite], b[~finite], equal_nan=True):
            return math.inf
        if finite.any():
            worst = max(worst, float((a - b)[finite].abs().max()) / (float(b[finite].abs().max()) or 1.0))
    return worst


def rms_error(got: Any, want: Any) -> float:
    """The 2-norm of the error in all floating-point outputs, over theirs. Infinite for a mismatch in kind."""
    if difference(got, want) == math.inf:
        return math.inf
    pairs = [(a, b) for a, b in zip(tensors_in(got), tensors_in(want), strict=True) if b.is_floating_point()]
    gap = math.hypot(*(float((a.double() - b)[b.isfinite()].norm()) for a, b in pairs))
    size = math.hypot(*(float(b.double()[b.isfinite()].norm()) for _, b in pairs))
    return gap / (size or 1.0) if pairs else difference(got, want)


def tensors_in(tree: Any, only_own: bool = False) -> Iterator[torch.Tensor]:
    """Numbers and arrays become tensors, or are left out if `only_own`."""
    if isinstance(tree, torch.Tensor):
        yield tree
    elif isinstance(tree, numpy.ndarray) and not only_own:
        yield torch.tensor(tree)
    elif isinstance(tree, bool | int | float) and not only_own:
        yield torch.tensor(tree, dtype=torch.float64)
    elif isinstance(tree, Mapping | tuple | list):
        for part in tree.values() if isinstance(tree, Mapping) else tree:
            yield from tensors_in(part, only_own)

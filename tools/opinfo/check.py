"""Checks one OpInfo entry in one dtype, or its derivatives of one order."""

import contextlib
import copy
import functools
import random
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.testing._internal import common_methods_invocations as opinfos
from torch.utils._pytree import tree_flatten, tree_unflatten

import firesteel

from .compare import HALVES, difference
from .gradients import recorded_derivatives

DTYPES = ("float32", "float64", "int64", "int32", "uint8", "bool", "bfloat16", "float16")
ORDERS = ("backward", "double backward")  # in float32; these stand where a dtype does
OURS, PARTLY, PYTORCH, NO_SAMPLES, FAILED = "ours", "partly", "pytorch", "no samples", "failed"
UNINITIALISED = ("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided")
IN_PLACE_SAMPLES = 2
_BATCH = 12  # samples in one compiled function


class Outcome(NamedTuple):
    name: str
    dtype: str
    verdict: str
    calls: int = 0
    detail: str = ""  # what failed, or what PyTorch ran


class Case:
    """One call, as a function of its tensors alone."""

    def __init__(self, label: str, function: Callable[..., Any], sample: Any, cancels: bool = False) -> None:
        self.label, self._function, self.cancels = label, function, cancels
        self._leaves, self._tree = tree_flatten(((sample.input, *sample.args), sample.kwargs))

    def differentiated(self, order: int) -> "Case":
        function, tensors = recorded_derivatives(self, self.tensors(), order)
        return Case(str(self), function, opinfos.SampleInput(*tensors), cancels=True)

    def tensors(self) -> list[torch.Tensor]:
        """Copies that keep strides, offsets and overlap."""
        tensors = [x.detach().requires_grad_(x.requires_grad) for x in self._leaves if isinstance(x, torch.Tensor)]
        return (
            copy.deepcopy(tensors) if all(x.layout == torch.strided for x in tensors) else [*map(torch.clone, tensors)]
        )

    def __call__(self, tensors: list[torch.Tensor]) -> Any:
        given = iter(tensors)
        leaves = [next(given) if isinstance(x, torch.Tensor) else x for x in self._leaves]
        args, kwargs = tree_unflatten(leaves, self._tree)
        return self._function(*args, **kwargs)

    def in_float64(self) -> Any:
        narrow = (torch.float32,) if self.cancels else HALVES
        tensors = [x.double() if x.dtype in narrow else x for x in self.tensors()]
        try:
            return tensors, self(tensors)
        except Exception:
            return None

    def runs_in_eager(self) -> bool:
        try:
            self(self.tensors())
        except Exception:
            return False
        return True

    def __str__(self) -> str:
        brief = [f"{x.dtype}{list(x.shape)}" if isinstance(x, torch.Tensor) else x for x in self._leaves]
        return f"{self.label} {tree_unflatten(brief, self._tree)}"


@functools.cache
def entries() -> dict[str, Any]:
    return {entry.full_name: entry for entry in opinfos.op_db}


def pairs() -> list[tuple[str, str]]:
    """Each entry with each dtype that it supports on the CPU."""
    return [
        (name, dtype)
        for dtype in DTYPES
        for name, entry in entries().items()
        if getattr(torch, dtype) in entry.supported_dtypes("cpu")
    ]


def gradient_pairs() -> list[tuple[str, str]]:
    """Each entry that has gradients on the CPU, with each order that it supports."""
    return [
        (name, order)
        for name, entry in entries().items()
        if entry.supports_autograd and torch.float32 in entry.supported_backward_dtypes("cpu")
        for order in ORDERS[: 1 + entry.supports_gradgrad]
    ]


def check(name: str, dtype: str, cap: int | None = None) -> Outcome:
    # Random entries seed the generator inside the call, a Python side effect that only tracing would see.
    unseeded = mock.patch.object(opinfos, "wrapper_set_seed", lambda op, *args, **kwargs: op(*args, **kwargs))
    with unseeded, torch.no_grad(), warnings.catch_warnings(action="ignore"):
        if dtype in ORDERS:
            cases = _gradient_cases(entries()[name], ORDERS.index(dtype) + 1, cap)
        else:
            cases = _cases(entries()[name], getattr(torch, dtype), cap)
        try:
            reports = [r for at in range(0, len(cases), _BATCH) for r in _run(name, cases[at : at + _BATCH])]
        except AssertionError as error:
            return Outcome(name, dtype, FAILED, len(cases), str(error))
    fallbacks = sorted({fallback.split(" (")[0] for report in reports for fallback in report.fallbacks})
    if not fallbacks:
        return Outcome(name, dtype, OURS if cases else NO_SAMPLES, len(cases))
    some = any(report.kernels or not report.fallbacks for report in reports)
    return Outcome(name, dtype, PARTLY if some else PYTORCH, len(cases), "; ".join(fallbacks))


def _samples(entry: Any, dtype: torch.dtype, cap: int | None, requires_grad: bool = False) -> list[tuple[int, Any]]:
    torch.manual_seed(0)
    samples = list(enumerate(entry.sample_inputs("cpu", dtype, requires_grad, set_seed=False)))
    return random.Random(f"{entry.full_name} {dtype}").sample(samples, len(samples))[:cap]


def _gradient_cases(entry: Any, order: int, cap: int | None) -> list[Case]:
    cases = []
    for at, sample in _samples(entry, torch.float32, cap, requires_grad=True):
        with contextlib.suppress(RuntimeError):  # eager has no such derivative for this sample
            cases.append(Case(f"sample {at}", entry.op, sample).differentiated(order))
    return [case for case in cases if case.runs_in_eager()]


def _cases(entry: Any, dtype: torch.dtype, cap: int | None) -> list[Case]:
    samples = _samples(entry, dtype, cap)
    cases = [Case(f"sample {at}", entry.op, sample) for at, sample in samples]
    if entry.inplace_variant:
        writable = [(at, sample) for at, sample in samples if not sample.broadcasts_input][:IN_PLACE_SAMPLES]
        cases += [Case(f"sample {at} in place", entry.inplace_variant, sample) for at, sample in writable]
    return [case for case in cases if case.runs_in_eager()]


def _run(name: str, cases: list[Case]) -> list[firesteel.Report]:
    """Compile the cases as one function, or one by one if that fails or cannot be traced."""
    try:
        report = _compare(name, cases)
        if len(cases) == 1 or not report.eager_calls:
            return [report]
    except Exception as error:
        if len(cases) == 1:
            raise AssertionError(f"{cases[0]}: {type(error).__name__}: {error}") from error
        for case in cases:
            _run(name, [case])
        raise AssertionError(f"only in one function: {type(error).__name__}: {error}") from error
    return [report for case in cases for report in _run(name, [case])]


def _compare(name: str, cases: list[Case]) -> firesteel.Report:
    def program(arguments: list[list[torch.Tensor]]) -> list[Any]:
        return [case(tensors) for case, tensors in zip(cases, arguments, strict=True)]

    def outcomes(function: Callable[..., Any]) -> list[Any]:
        arguments = [case.tensors() for case in cases]
        torch.default_generator.manual_seed(0)
        return list(zip(arguments, function(arguments), strict=True))

    compiled = firesteel.compile(program, strict=False, dynamic=False)
    for case, got, want in zip(cases, outcomes(compiled), outcomes(program), strict=True):
        problem = difference(got, want, values=name not in UNINITIALISED, exact=case.in_float64, cancels=case.cancels)
        assert problem is None, problem
    return compiled.report()

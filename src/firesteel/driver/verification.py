"""Measures a calibrated program's error, and keeps the layers that cause most of it in float."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from firesteel.capture.result import Untraceable
from firesteel.driver.calibration import Calibrator
from firesteel.driver.compilation import Compilation
from firesteel.driver.examples import tensors_in
from firesteel.driver.interception import intercepting
from firesteel.driver.options import Options
from firesteel.driver.pipeline import ScheduleSource, build_variant, trace_variant
from firesteel.driver.report import Ledger
from firesteel.driver.sensitivity import suspects
from firesteel.driver.tracing import ProgramFailed, trace_alone
from firesteel.errors import first_line
from firesteel.pytorch import torch_private

_WORTH_IT = 0.7  # the error with some layers in float, over that without
_MISS = object()


def measure(
    built: Compilation | None, options: Options, ledger: Ledger, schedules: ScheduleSource, state_lock: Any
) -> None:
    """`built` is a variant of the whole program, which spares a compile if it takes one of the examples."""
    calibrator = options.calibration
    assert calibrator is not None
    program, plain = calibrator.find_program(), calibrator.findings
    options = replace(options, search_space=0, background=False, strict=False)

    def error_of_new_variant() -> float | None:
        args, kwargs = calibrator.examples[0].copied()
        with intercepting(None):
            traced = trace_alone(
                lambda: trace_variant(
                    program, args, kwargs, options, Ledger(), schedules=schedules, symbolic=lambda *_: False
                ),
                state_lock,
            )
        assert traced is not None
        return _error_of(build_variant(traced, options, Ledger()), calibrator)

    try:
        error = _error_of(built, calibrator) if built else None
        if error is None and (error := error_of_new_variant()) is None:
            raise Untraceable("the first example gives no floating-point result to compare")
        with torch_private.plain_eager():
            chosen = frozenset() if plain.in_float else suspects(calibrator.observation.layers, error)
        if chosen:
            calibrator.findings = plain._replace(in_float=chosen)
            try:
                lower, tried = error_of_new_variant(), calibrator.findings
            finally:
                calibrator.findings = plain
            if lower is not None and lower <= _WORTH_IT * error:
                calibrator.adopt(tried)
                error = lower
        ledger.error = error
    except (Untraceable, ProgramFailed) as failure:
        reason = first_line(failure.__cause__) if isinstance(failure, ProgramFailed) and failure.__cause__ else failure
        ledger.error = None
        ledger.add_note(f"The error of quantising has not been measured: {str(reason).rstrip('.')}.")
    calibrator.is_measured = True


def _error_of(compilation: Compilation, calibrator: Calibrator) -> float | None:
    """The largest on any measured example that the variant takes."""
    variant, program, errors = compilation.variant, calibrator.find_program(), []
    variant.on_miss = lambda *_, **__: _MISS
    for example, want in zip(calibrator.examples, calibrator.observation.results, strict=False):
        args, kwargs = example.copied()
        with calibrator.observation.undone(getattr(program, "__self__", program)):
            if (result := variant.function(*args, **kwargs)) is not _MISS:
                errors += relative_errors(list(tensors_in(result)), want)
    return max(errors, default=None)


def relative_errors(got: Sequence[torch.Tensor], want: Sequence[torch.Tensor]) -> list[float]:
    """For each floating-point result, the root mean square of the error over that of the values."""
    errors = []
    for ours, theirs in zip(got, want, strict=False):
        if theirs.is_floating_point() and ours.shape == theirs.shape:
            ours, theirs = (x.detach().double().where(theirs.isfinite(), 0) for x in (ours, theirs))
            error = float((ours - theirs).norm()) / (float(theirs.norm()) or 1.0)
            errors.append(math.inf if math.isnan(error) else error)
    return errors

"""Applies the option `quantize` to a capture."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from firesteel.build import cache
from firesteel.capture.result import Capture
from firesteel.driver.options import Options
from firesteel.ir.quantized import Calibration
from firesteel.ir.signature import Same, Tensor


def quantized(
    capture: Capture, options: Options, names: Sequence[str], calibration: Calibration | None = None
) -> Capture:
    """The plan holds the inputs' `names`, for the report and for errors, so they count in the fingerprint.

    A capture with no names keeps its float weights.
    """
    if not options.quantize or not names:
        return capture
    from firesteel.passes.quantization import quantize

    unquantized, bits = capture.lower, int(options.quantize.removeprefix("int"))
    lower = functools.cache(lambda: quantize(unquantized(), bits, names, calibration or Calibration()))
    fingerprint = cache.key_of(options.quantize, capture.fingerprint, repr(calibration), *names)
    return replace(capture, lower=lower, fingerprint=fingerprint, calibration=calibration)


def input_names(capture: Capture, argument_names: Sequence[str] = ()) -> tuple[str, ...]:
    """Each input as the program would write it, where that is known."""
    signature = capture.signature
    found = [*zip(signature.args, argument_names, strict=False), *((x.expected, x.name) for x in signature.guards)]
    names = {x.position: name for x, name in reversed(found) if type(x) is Tensor}
    held = {id(x.value): name for x, name in reversed(found) if type(x) is Same}
    return tuple(names.get(at) or held.get(id(x)) or f"input {at}" for at, x in enumerate(capture.inputs))

"""The options of both entry points."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from firesteel.ir.target import CUDA, TARGETS

if TYPE_CHECKING:
    from firesteel.driver.calibration import Calibrator


@dataclass(frozen=True)
class Options:
    dynamic: bool | None = None  # None: a size becomes symbolic once it has changed
    strict: bool = False  # raise wherever PyTorch would have run part of the work
    freeze: bool = False  # a promise that the weights will not change
    target: str | None = None  # None: the host, or the GPU that the tensors are on
    winograd: bool = True  # whether 3x3 convolutions may use Winograd's algorithm
    search_space: int = 0  # 0: no measuring; 1: tens of trials a kernel; 2: a guided search
    background: bool = False  # calls run in PyTorch until a thread has built their code
    quantize: str | None = None  # "int8" or "int4": how to store the weights of matrix products and embeddings
    calibration: "Calibrator | None" = None  # example calls, which fix the scales of "int8" and show its error


_CHOICES: dict[str, tuple[Any, ...]] = {
    "dynamic": (None, True, False),
    "strict": (True, False),
    "freeze": (True, False),
    "target": (None, *TARGETS, CUDA),
    "winograd": (True, False),
    "search_space": (0, 1, 2),
    "background": (True, False),
    "quantize": (None, "int8", "int4"),
}
_NEVER_A_DEFAULT = ("quantize",)  # it changes results, so only the caller may ask for it
_SPELLINGS = {"1": True, "true": True, "0": False, "false": False, "none": None}


def resolve_options(given: Mapping[str, Any]) -> Options:
    """Check the options in `given`, and take the others from `FIRESTEEL_<NAME>` where that is set."""
    values, given = {}, dict(given)
    calls = given.pop("calibration", None)
    for name, value in given.items():
        if name not in _CHOICES:
            raise TypeError(f"firesteel has no option {name!r}. The options are {', '.join(_CHOICES)}, calibration.")
        values[name] = _checked(name, value, f"{name}={value!r}")
    for name in _CHOICES:
        variable = f"FIRESTEEL_{name.upper()}"
        if name not in (*given, *_NEVER_A_DEFAULT) and (text := os.environ.get(variable)):
            spellings = {str(choice): choice for choice in _CHOICES[name] if type(choice) is int} or _SPELLINGS
            values[name] = _checked(name, spellings.get(text.lower(), text.lower()), f"{variable}={text}")
    if calls is None:
        return Options(**values)
    if values.get("quantize") != "int8":
        raise ValueError('calibration is only for quantize="int8". Add that, or leave calibration out.')
    from firesteel.driver.calibration import Calibrator
    from firesteel.driver.examples import examples_from

    return Options(**values, calibration=Calibrator(calls.examples if type(calls) is Calibrator else examples_from(calls)))


def _checked(name: str, value: Any, source: str) -> Any:
    choices = _CHOICES[name]
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise ValueError(f"{source} is not valid. Choose from {', '.join(map(repr, choices))}.")
    return value

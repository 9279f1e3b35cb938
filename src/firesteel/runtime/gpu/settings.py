"""The settings of PyTorch that a GPU's code depends on."""

from collections.abc import Iterator
from itertools import compress
from typing import Any, NamedTuple

import torch

from firesteel.ir.signature import Modes
from firesteel.ir.target import DETERMINISTIC, TF32_CONV, TF32_MATMUL, Target
from firesteel.runtime.matching import Difference

SETTINGS = (TF32_MATMUL, TF32_CONV, DETERMINISTIC)


def settings_as_features() -> tuple[str, ...]:
    """`allow_tf32` and `set_float32_matmul_precision` write these too, and raise when read after a mix of the two."""
    matmul, conv = torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]
    return tuple(compress(SETTINGS, (matmul == "tf32", conv == "tf32", torch.are_deterministic_algorithms_enabled())))


def thread_settings() -> tuple[int, torch.dtype | None]:
    """Which GPU a bare "cuda" names, and the autocast of the work that a GPU's program does on the CPU."""
    return torch.cuda.current_device(), torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None


class Surroundings(NamedTuple):
    """What a variant on a GPU relies on beside its signature. With no `modes`, Dynamo has guarded them."""

    modes: Modes | None
    target: Target
    device: torch.device
    thread: tuple[Any, ...] = ()  # `thread_settings()`; empty for the interpreter

    def differences(self) -> Iterator[Difference]:
        if self.thread and (now := thread_settings()) != self.thread:
            for name, value, old in zip(("the current GPU", "the CPU's autocast"), now, self.thread, strict=True):
                yield from [Difference(name, f"is {value}, not {old}")] * (value != old)
        features = settings_as_features()
        for setting in SETTINGS:
            if (setting in features) != self.target.has(setting):
                yield Difference(f"the GPU's setting {setting[1:]}", "is on" if setting in features else "is off")

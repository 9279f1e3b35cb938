"""What tracing hands to the rest of the compiler."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from firesteel.capture.record import Record
from firesteel.ir.frozen import frozen
from firesteel.ir.graph import Graph
from firesteel.ir.quantized import Calibration
from firesteel.ir.signature import Guard, Signature
from firesteel.pytorch.eager import CPU


class Untraceable(Exception):
    """The program does something that no graph can hold, so it runs as Python."""

    guards: tuple[Guard, ...] = ()  # on the state that had led there
    stops_modules = False  # whether the modules that it calls cannot be compiled either


class Fallback(NamedTuple):
    """An operator that PyTorch runs at each call."""

    operator: str
    origin: str  # the user's line
    reason: str

    def __str__(self) -> str:
        return f"{self.operator} ({self.origin})"


@frozen
class Capture:
    signature: Signature
    inputs: tuple[torch.Tensor, ...]  # the example's tensor at each position of `signature.inputs`
    fingerprint: str  # equal for captures whose graphs are equal
    lower: Callable[[], Graph]  # builds the graph, which a hit in the cache makes needless
    fallbacks: tuple[Fallback, ...] = ()  # one for each `Call` of the graph
    record: Record | None = None
    notes: tuple[str, ...] = ()  # for the report
    grad_mode: bool | None = None  # the caller's, while it was traced. A saved record does not say what autograd saw.
    # Where all its values and results lie. On a GPU, an input that is only read may be on the CPU: see its spec.
    device: torch.device = CPU
    calibration: Calibration | None = None  # that `lower` quantises with

"""What tracing hands to the rest of the compiler."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from firesteel.ir.graph import Graph
from firesteel.ir.signature import Signature


class Untraceable(Exception):
    """The program does something that no graph can hold, so the whole call runs in PyTorch."""


@dataclass(frozen=True)
class Capture:
    signature: Signature
    inputs: tuple[torch.Tensor, ...]  # the example's tensor at each position of `signature.inputs`
    # The variant holds while `table.get(key) is expected`: modules' flags, weights and children.
    state: tuple[tuple[dict[Any, Any], Any, Any], ...]
    fingerprint: str  # equal for captures whose graphs are equal
    lower: Callable[[], Graph]  # builds the graph, which a hit in the cache makes needless

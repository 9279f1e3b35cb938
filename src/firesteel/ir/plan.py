"""A plan: the buffers of a program and the steps that one call takes. The runtime follows it."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import TypeAlias

from firesteel.ir.calls import EagerCall, Failure, Window
from firesteel.ir.dtypes import DType
from firesteel.ir.frozen import frozen
from firesteel.ir.index import Formula, Index, Shape
from firesteel.ir.kernel import Kernel, Packing
from firesteel.ir.loop import Loop
from firesteel.ir.quantized import StoredWeight
from firesteel.ir.schedule import Schedule


@frozen
class External:
    """The caller's tensor at `position` of the signature's inputs."""

    position: int


@frozen
class Prepared:
    """Value number `value`, which is a weight or comes from `Plan.recipes`, repacked if asked."""

    value: int
    packing: Packing | None = None


@frozen
class Scratch:
    """A part of the arena, `offset` bytes in. The arena is aligned to 64 bytes."""

    offset: Index


@frozen
class Owned:
    """A tensor of its own, which `Allocate` or `Invoke` makes anew in each call."""

    dtype: DType
    shape: Shape
    strides: Shape


@frozen
class Grown:
    """Memory of `shape` that already begins, along `axis`, with the input at `position`. One output is its end.

    The symbol `pitch` in `strides` is `capacity` in a call that may leave room, and the length in any other.
    """

    position: int
    axis: int
    shape: Shape
    strides: Shape
    pitch: Formula
    capacity: Index


@frozen
class Status:
    """Two int64 words, zero at first. A check that fails sets the first, with its detail in the second."""


Buffer: TypeAlias = External | Prepared | Scratch | Owned | Grown | Status


@frozen
class Launch:
    """Run `tasks` tasks of a kernel. With a `failure`, look at the status afterwards."""

    kernel: int
    buffers: tuple[tuple[int, Index], ...]  # each a buffer and an offset into it, in bytes
    sizes: tuple[Formula, ...]  # the values of the kernel's symbols
    tasks: Index
    parallel: Index  # whether threads share them, which may depend on the sizes: zero says no
    failure: Failure | None = None
    origin: str = ""
    loop: Loop | None = None  # adjacent launches in one loop are repeated together


@frozen
class Allocate:
    buffer: int


@frozen
class Invoke:
    """Call PyTorch. The windows name buffers that are tensors: external, prepared or owned."""

    call: EagerCall


@frozen
class Release:
    """Drop an owned tensor that no later step uses."""

    buffer: int


Step: TypeAlias = Launch | Allocate | Invoke | Release


def runs_of(steps: Iterable[Step]) -> Iterator[tuple[Index, list[Step]]]:
    """The steps in runs, each with how many times it is done."""
    for loop, run in groupby(steps, lambda step: step.loop if isinstance(step, Launch) else None):
        yield (loop.turns if loop else 1), list(run)


@frozen
class Plan:
    kernels: tuple[tuple[Kernel, Schedule], ...]  # the distinct ones
    buffers: tuple[Buffer, ...]
    steps: tuple[Step, ...]
    arena_bytes: Index
    outputs: tuple[Window, ...]  # of external, owned or grown buffers
    written: tuple[int, ...]  # the positions of the inputs that the steps write
    recipes: tuple[EagerCall, ...]  # in order; their windows name values
    weights: tuple[tuple[int, int], ...]  # the value number and position of each input that is prepared from
    uses_amx: bool = False  # if so, a machine must pass a check before it runs the plan
    uses_tf32: bool = False  # in some product; if so, it and eager agree less closely
    stored_weights: tuple[StoredWeight, ...] = ()  # as in the graph

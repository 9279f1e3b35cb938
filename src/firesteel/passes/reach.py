"""The sizes for which a plan is worth keeping. Its layouts, fusions and tiles were all chosen for the example's."""

from firesteel.ir.cost import Hints, guess
from firesteel.ir.dtypes import BYTES
from firesteel.ir.index import Formula, linear, product
from firesteel.ir.plan import Owned, Plan
from firesteel.ir.signature import InputSpec, Reach, Signature

FACTOR = 16
SMALL_BYTES, LARGE_BYTES = 512 << 10, 4 << 20  # outside this range, sizes change few choices
UNBOUNDED = 1 << 62


def reach_of(plan: Plan, signature: Signature, hints: Hints) -> Reach | None:
    """A call is measured by the bytes of its arena, and of its inputs and results of symbolic size."""
    tensors: list[InputSpec | Owned] = [*signature.inputs, *(x for x in plan.buffers if isinstance(x, Owned))]
    sizes = [(plan.arena_bytes, 1), *((product(x.shape), BYTES.get(x.dtype, 8)) for x in tensors)]
    footprint = linear(pair for pair in sizes if isinstance(pair[0], Formula))
    if not isinstance(footprint, Formula):
        return None
    example = guess(footprint, hints)
    least = min(example // FACTOR, SMALL_BYTES) if example > SMALL_BYTES else 0
    return Reach(footprint, least, max(example * FACTOR, SMALL_BYTES) if example < LARGE_BYTES else UNBOUNDED)

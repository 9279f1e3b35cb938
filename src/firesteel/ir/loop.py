"""A run of a graph's nodes, and so of a plan's launches, that is done several times over.

The nodes are those of one turn. What a turn passes on to the next, or leaves for after the loop, it
writes in place to a value from before the loop. Loops do not nest, and hold no check and no call.
"""

from firesteel.ir.cost import Hints
from firesteel.ir.frozen import frozen
from firesteel.ir.index import SMALLEST_SYMBOL, Index, symbol

# The iteration counter is passed to kernels like a size, so it starts at the least value that a size may have.
TURN, FIRST_TURN = symbol("turn"), SMALLEST_SYMBOL


def with_turn(hints: Hints) -> Hints:
    return {**hints, TURN: FIRST_TURN}


@frozen
class Loop:
    number: int  # distinguishes it from adjacent loops
    turns: Index  # at least 2

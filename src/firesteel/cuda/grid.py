"""How groups of axes are cut into a GPU's tiles, whose sides are powers of two."""

from collections.abc import Sequence

from firesteel.ir.index import Formula, Index, ceildiv, high, product

WARP = 32  # threads
SMALLEST_DOT = 16  # the least side of a tile that tensor cores take

Variables = Sequence[Formula]


def covering(count: Index, most: int = 1 << 62) -> int:
    """The least power of two that holds `count`, or `most`."""
    return 1 << (int(min(high(count), most)) - 1).bit_length()


def count_of(variables: Variables) -> Index:
    return product(variable.extent for variable in variables)


def laid_out(variables: Variables, size: int) -> tuple[Variables, Variables]:
    """Split `variables` into those fixed within a tile of `size` points and the last few, which the tile spans."""
    cut = len(variables)
    while cut and size > 1:
        cut -= 1
        count = count_of(variables[cut:])
        if isinstance(count, int) and (count % size == 0 or count >= 16 * size):
            break
    return variables[:cut], variables[cut:]


def turns(variables: Variables, size: int) -> Index:
    """How many tiles of `size` points cover `variables`."""
    fixed, spread = laid_out(variables, size)
    return count_of(fixed) * ceildiv(count_of(spread), size)

"""The elementary functions, as branch-free expressions of the primitive scalar operations.

docs/accuracy.md lists their errors, and tools/fit_polynomials.py fits their polynomials.
"""

from collections.abc import Callable, Sequence

from firesteel.ir.elementary import exact, exponentials, logarithms, powers, special, trigonometry
from firesteel.ir.elementary.exponentials import exp_of_nonpositive
from firesteel.ir.scalar import FUNCTIONS, Scalar

__all__ = ["exp_of_nonpositive", "expand"]

_EXPANSIONS: dict[str, Callable[..., Scalar]] = {
    name: function
    for family in (exact, exponentials, logarithms, powers, special, trigonometry)
    for name, function in vars(family).items()
    if name in FUNCTIONS
}


def expand(name: str, args: Sequence[Scalar]) -> Scalar:
    """One of `FUNCTIONS`, in float32 or float64. The result holds none of them, beyond those in `args`.

    It may hold `libm(c_name, rare, quick, *operands)`, which is `quick` except in the lanes where `rare`
    holds. There it is the C library's `c_name(*operands)`.
    """
    return _EXPANSIONS[name](*args)

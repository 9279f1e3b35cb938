"""The ATen-level record of a program: plain data, from which its graph can be built again."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from firesteel.ir.index import Formula
from firesteel.ir.scalar import Scalar
from firesteel.ir.signature import InputSpec

# The steps that are not operators.
INPUT = "input"  # (position,) -> a tensor
GUARD = "guard"  # (0-dim tensor, number): the call belongs to another variant unless they are equal
ADOPT = "adopt"  # (tensor, source): an empty `out=` tensor becomes the source
FUNCTION = "function"  # (class, *arguments) -> the tensors that a custom `autograd.Function` has returned


class Ref(NamedTuple):
    """The tensor that some step numbered so, or with `item` the Python number that it holds."""

    number: int
    item: bool = False


class Step(NamedTuple):
    """`operator(*args, **kwargs)`. An argument is a `Ref`, a `Named`, a size, a plain value or a tuple of them.

    `results` has the number of each tensor in the flattened result. For an operator that PyTorch
    runs, `layouts` has the dtype, shape and strides of each new one, and then its device if that is a GPU.
    """

    operator: str
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...] = ()
    results: tuple[int | None, ...] = ()
    layouts: tuple[Any, ...] | None = None
    origin: str = ""
    # Whether its grad mode is the caller's, or the other. None inside a custom function, which has its own backward.
    grad: bool | None = True


class Record(NamedTuple):
    inputs: tuple[InputSpec, ...]
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]  # the numbers of the tensors
    hints: tuple[tuple[Formula, int], ...]
    default_dtype: str

    def fingerprint(self, conditions: Sequence[Scalar]) -> str:
        """A hash of all that decides the graph. Given the `conditions`, the example's sizes decide only its speed."""
        from hashlib import blake2b

        steps = tuple([step[:5] for step in self.steps if step.operator != FUNCTION])
        hints = tuple([(symbol, size.bit_length()) for symbol, size in self.hints])
        text = repr(self._replace(steps=steps, hints=hints)) + "".join(map(repr, conditions))  # type: ignore[arg-type]
        return blake2b(text.encode(), digest_size=16).hexdigest()

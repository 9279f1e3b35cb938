"""What the calls of a program have looked like: which sizes and values change."""

import enum
import inspect
import re
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from firesteel.capture.python import values
from firesteel.ir.access import is_same
from firesteel.ir.signature import Container, Plain, Same
from firesteel.pytorch import torch_private
from firesteel.pytorch.containers import leaves_of

if TYPE_CHECKING:
    from firesteel.runtime.matching import Difference

_REPLACEMENTS = 2  # an object that is replaced once, as a checkpoint replaces a buffer, may well stay from then on


class Invocation:
    """The arguments of a call that no variant has answered."""

    def __init__(self, program: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        self.program, self.args, self.kwargs = program, args, kwargs
        self.leaves = leaves_of(*args, *kwargs.values())
        autocast = torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")
        modes = obstacle_in_modes(), autocast, torch.is_grad_enabled(), torch_private.in_dual_level()
        # Equal for calls that differ only in sizes and numbers, which seldom decide whether a program traces.
        self.kind: Hashable = (modes, *kwargs, *dict.fromkeys(map(_kind, self.leaves)))
        self.options = tuple([x for x in self.leaves if isinstance(x, (str, enum.Enum))])  # which may well decide it
        # Calls of different forms can never share a variant, however symbolic.
        units = [tuple([size == 1 for size in shape]) for shape in map(_shape, self.leaves) if shape]
        self.form: Hashable = (frozenset(kwargs), frozenset(units))

    def described(self) -> "Invocation":
        """A copy that keeps neither the program nor its arguments."""
        made = Invocation(tuple, (), {})
        made.kind, made.options, made.form = self.kind, self.options, self.form
        return made

    def with_names(self, text: str) -> str:
        """`text`, with each positional argument called what the program calls it."""
        names = parameter_names(self.program)
        return re.sub(
            r"argument (\d+)", lambda x: f"argument {names[int(x[1])]!r}" if int(x[1]) < len(names) else x[0], text
        )


def parameter_names(program: Any) -> list[str]:
    """Those that can be passed by position, as far as they are known."""
    if getattr(program, "__func__", None) is torch_private.call_module:
        program = program.__self__
    try:
        parameters = inspect.signature(program.forward if isinstance(program, torch.nn.Module) else program)
    except (TypeError, ValueError):
        return []
    return [x.name for x in parameters.parameters.values() if x.kind < x.VAR_POSITIONAL]


def obstacle_in_modes() -> str:
    """Why nothing can be compiled here and now. Empty if it can."""
    if torch_private.in_dispatch_mode():
        return "a TorchDispatchMode is active, and must see each operator"
    if torch.jit.is_tracing():
        return "torch.jit.trace is running, and must see each operator"
    if not all(map(torch_private.sets_default_device, torch_private.function_modes())):
        return "a TorchFunctionMode is active, and must see each function"
    return "it is called inside a transform of torch.func" * torch_private.in_transform()


class Specializer:
    """It keeps descriptions and never a tensor."""

    def __init__(self, dynamic: bool | None) -> None:
        self._dynamic = dynamic
        self.changing: set[Hashable] = set()  # the places of guards, and the numbers of leaves among the arguments
        self._sizes: dict[tuple[Hashable, int | None, int | None], set[int]] = {}  # by place, rank and axis
        self._expected: set[Hashable] = set()  # the sizes that were likely to change when they were first met
        self._numbers: dict[int, Any] = {}
        self._replaced: Counter[Hashable] = Counter()

    def is_symbolic(self, call: Invocation, place: Hashable, axis: int | None, size: int) -> bool:
        """Whether the next variant should take any size at `axis` of a tensor, or any int if `axis` is None."""
        x = call.leaves[place] if type(place) is int else None
        marked = None if axis is None or x is None else torch_private.marked_dynamic(x, axis)
        if marked is not None:
            return marked
        if self._dynamic is not None:
            return self._dynamic
        key = place, getattr(x, "ndim", None), axis
        # A new size that equals a value of a changing one, as a cache's length equals the prompt's, will change too.
        # If the program ties it to a number, the trace drops the symbol, so a coincidence costs nothing.
        if key not in self._sizes and axis is not None and size in self._changed_sizes():
            self._expected.add(key)
        seen = self._sizes.setdefault(key, set())
        seen.add(size)
        return len(seen) > 1 or key in self._expected

    def _changed_sizes(self) -> set[int]:
        return {size for key, seen in self._sizes.items() if len(seen) > 1 and key[2] is not None for size in seen}

    def learn(self, call: Invocation, differences: Sequence["Difference"]) -> None:
        """Record what changes, from a call that is about to be traced and its differences from the variants."""
        for leaf, x in enumerate(call.leaves):
            if type(x) is int and self._dynamic is None:
                self._sizes.setdefault((leaf, None, None), set()).add(x)
            for axis, size in enumerate(_shape(x)):  # before the trace, which may meet a new size first
                self._sizes.get((leaf, x.ndim, axis), set()).add(size)
            if values.is_number(x) and not is_same(x, self._numbers.setdefault(leaf, x)):
                self.changing |= {leaf} if type(x) is not int or self._dynamic is not False else set()
        for name in {x.name for x in differences if x.resized and x.guard is None}:
            self._replaced[name] += 1
            self.changing |= {name} if self._replaced[name] >= _REPLACEMENTS else set()
        expected = {x.guard.place: x.guard.expected for x in differences if x.guard and x.guard.place is not None}
        for place, pattern in expected.items():
            if type(pattern) is Same and not values.is_value(pattern.value):
                self._replaced[place] += 1
            numbers = type(pattern) is Plain and (values.is_number(pattern.value) or isinstance(pattern.value, tuple))
            if numbers or type(pattern) is Container or self._replaced[place] >= _REPLACEMENTS:
                self.changing.add(place)


def _shape(x: Any) -> Sequence[int]:
    with torch_private.no_torch_function():
        return x.shape if isinstance(x, torch.Tensor) and not x.is_nested else ()


def _kind(x: Any) -> Any:
    if isinstance(x, torch.Tensor):
        return type(x), x.dtype, x.device, x.layout, x.is_nested, x.ndim, x.is_neg(), x.is_conj(), x.requires_grad
    return x if type(x) is bool else type(x)

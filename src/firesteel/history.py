"""What the calls of a program have looked like: which sizes change, and which argument is the cause."""

import reprlib
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch

from firesteel.capture.patterns import leaves_of
from firesteel.eager import dtype_name
from firesteel.runtime.gpu.settings import settings_as_features
from firesteel.torch_private import in_dispatch_mode, marked_dynamic

Facts = dict[tuple[int | str | None, int, str], str]  # by argument (None for PyTorch's modes), leaf and aspect

_CALLS_KEPT = 16
_DIFFERENCES_SHOWN = 3


class Call:
    """The arguments of a call that no variant has answered."""

    def __init__(self, program: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        self.program, self.args, self.kwargs = program, args, kwargs
        given: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
        self.groups = {key: leaves_of(x) for key, x in given}
        self.leaves = [leaf for group in self.groups.values() for leaf in group]

    @property
    def kind(self) -> Hashable:
        """Equal for calls that differ only in sizes and numbers, which seldom decide whether a program traces."""
        autocast = torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")
        modes = in_dispatch_mode(), autocast, getattr(self.program, "training", None)
        return modes, *self.kwargs, *map(_kind, self.leaves)

    def name(self, key: int | str) -> str:
        """What the program calls the argument at position or keyword `key`."""
        import inspect

        if isinstance(key, str):
            return f"argument {key!r}"
        try:
            function = self.program.forward if isinstance(self.program, torch.nn.Module) else self.program
            parameter = list(inspect.signature(function).parameters.values())[key]
        except (IndexError, TypeError, ValueError):
            return f"argument {key}"
        return f"argument {parameter.name!r}" if parameter.kind < parameter.VAR_POSITIONAL else f"argument {key}"


class History:
    """It keeps descriptions and never a tensor."""

    def __init__(self, dynamic: bool | None) -> None:
        self._dynamic = dynamic
        self._sizes: dict[Hashable, set[int]] = {}
        self._forms: dict[int | str, set[str]] = {}
        self._recent: deque[Facts] = deque(maxlen=_CALLS_KEPT)

    def is_symbolic(self, call: Call, leaf: int, axis: int | None, size: int) -> bool:
        """Whether the next variant should take any size at `axis` of a tensor, or any int if `axis` is None."""
        x = call.leaves[leaf]
        marked = None if axis is None else marked_dynamic(x, axis)
        if marked is not None:
            return marked
        if self._dynamic is not None:
            return self._dynamic
        return bool(self._sizes.get(_place(x, leaf, axis), set()) - {size})

    def difference(self, call: Call) -> str:
        """How `call` differs from the recorded call that is most like it. Empty if it does not."""
        now = _facts(call)
        changes = [[key for key in now | old if old.get(key) != now.get(key)] for old in self._recent]
        keys, old = min(
            zip(changes[::-1], reversed(self._recent), strict=True), key=lambda x: len(x[0]), default=([], {})
        )
        found: dict[Hashable, str] = {}  # only the first aspect of each leaf, since the later ones follow from it
        for key in keys:
            argument, leaf, aspect = key
            subject = aspect if argument is None else f"the {aspect} of {call.name(argument)}"
            if argument is not None and len(call.groups.get(argument, ())) > 1:
                subject += f" (item {leaf})"
            found.setdefault(key[:2], f"{subject} is {now.get(key, 'absent')}, and was {old.get(key, 'absent')}")
        return "; ".join(list(found.values())[:_DIFFERENCES_SHOWN])

    def record(self, call: Call) -> None:
        self._recent.append(_facts(call))
        for leaf, x in enumerate(call.leaves):
            if isinstance(x, torch.Tensor):
                for axis, size in enumerate(x.shape):
                    self._sizes.setdefault(_place(x, leaf, axis), set()).add(size)
            elif type(x) is int:
                self._sizes.setdefault(_place(x, leaf, None), set()).add(x)
        for key, group in call.groups.items():
            self._forms.setdefault(key, set()).add(repr([_form(x) for x in group]))

    def blame(self, call: Call) -> str:
        """Why there are so many variants."""
        key = max(self._forms, key=lambda key: len(self._forms[key]), default=None)
        if key is None or len(self._forms[key]) < 3:
            return "its branches on tensors' values or the state of its modules keep changing"
        is_float = any(type(x) is float for x in call.groups.get(key, ()))
        return f"{call.name(key)} keeps changing" + "; pass a float that changes as a tensor" * is_float


def _autocast(device_type: str) -> str:
    return dtype_name(torch.get_autocast_dtype(device_type)) if torch.is_autocast_enabled(device_type) else "off"


def _facts(call: Call) -> Facts:
    facts: Facts = {
        (None, 0, "autocast"): _autocast("cpu"),
        (None, 2, "CUDA's autocast"): _autocast("cuda"),
        (None, 3, "the GPU's settings"): " and ".join(name[1:] for name in settings_as_features()) or "none",
        (None, 4, "the current GPU"): str(torch.cuda.current_device() if torch.cuda.is_initialized() else 0),
        (None, 1, "the default dtype"): dtype_name(torch.get_default_dtype()),
    }
    for key, group in call.groups.items():
        for leaf, x in enumerate(group):
            if isinstance(x, torch.Tensor):
                aspects = {"device": str(x.device), "dtype": dtype_name(x.dtype), "shape": str(list(x.shape))}
                aspects["layout"] = f"strides {x.stride()}"
            else:
                aspects = {"value": reprlib.repr(x)}
            facts |= {(key, leaf, aspect): text for aspect, text in aspects.items()}
    return facts


def _place(x: Any, leaf: int, axis: int | None) -> Hashable:
    return leaf if axis is None else (leaf, x.ndim, axis)


def _kind(x: Any) -> Any:
    if isinstance(x, torch.Tensor):
        return type(x), x.dtype, x.device, x.layout, x.is_nested, x.ndim, x.is_neg(), x.is_conj()
    return x if type(x) is bool else type(x)


def _form(x: Any) -> Any:
    return (x.device, x.dtype, x.shape, x.stride()) if isinstance(x, torch.Tensor) else x

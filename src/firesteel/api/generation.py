"""What is known of the generation loop of transformers: the methods through which its steps can be compiled.

Only the library's own generic code is. A user's may print or draw numbers, and a model's may call its modules.
"""

import inspect
import operator
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import groupby
from types import FunctionType
from typing import Any

import torch

from firesteel.api.hot import HotFunctions

_LIBRARY, _GENERIC = "transformers.", "transformers.generation."
_STEPS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")  # called for each token
_PROCESSORS, _CRITERIA = "LogitsProcessorList", "StoppingCriteriaList"
_BUILDERS = ("_get_logits_processor", "_get_stopping_criteria")  # of those lists, which are called for each token
_SETTINGS = (type(None), bool, int, float, str, torch.Tensor)


def is_hook(name: str, member: Any) -> bool:
    return type(member) is FunctionType and (name in _BUILDERS or (name in _STEPS and _is_generic(member)))


class Loop:
    """The compiled steps of one model's loop."""

    def __init__(self, hot: HotFunctions) -> None:
        self._hot = hot
        self._steps: dict[Any, Callable[..., Any] | None] = {}

    def replacement(self, name: str, function: Any) -> Callable[..., Any] | None:
        """What to call for a hook, with the compiled module, the original, and the hook's own arguments."""
        if name in _BUILDERS:
            return partial(self._build, function)
        if function not in self._steps:
            self._steps[function] = partial(_step, self._hot.of(function, name).run) if _is_generic(function) else None
        return self._steps[function]

    def _build(self, function: Any, module: Any, _: Any, /, *args: Any, **kwargs: Any) -> Any:
        made = function(module, *args, **kwargs)
        subclass = _list_like(type(made))  # type: ignore[arg-type]
        if subclass is None or vars(made) or any(made is x for x in (*args, *kwargs.values())):  # a copy would not do
            return made
        steps = subclass(made)
        steps._hot = self._hot
        return steps


def _step(run: Callable[..., Any], _: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    return run(original, *args, **kwargs)


class _Steps(list[Any]):
    """A list of processors or of criteria, in which each stretch of the library's own is one compiled function."""

    _hot: HotFunctions | None = None
    _kind: type
    _members: tuple[Any, ...] = ()  # as they were when `_parts` was made
    _parts: tuple[Callable[..., Any], ...] = ()

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        if len(self) != len(self._members) or not all(map(operator.is_, self, self._members)):
            self._members, self._parts = tuple(self), tuple([self._part(*x) for x in groupby(self, _is_plain)])
        if len(self._parts) == 1:
            return self._parts[0](input_ids, scores, **kwargs)
        if not self._parts or self._kind.__name__ == _CRITERIA:
            return self._kind(self._parts)(input_ids, scores, **kwargs)
        for part in self._parts:
            scores = part(input_ids, scores, **kwargs)
        return scores

    def _part(self, is_plain: bool, members: Any) -> Callable[..., Any]:
        part = self._kind(members)
        if not is_plain or self._hot is None or not _is_generic(self._kind.__call__):
            return part
        return partial(self._hot.of(self._kind.__call__, " + ".join(type(x).__name__ for x in part)).run, part)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy is the library's own list."""
        return self._kind, (list(self),)


@lru_cache(16)
def _list_like(kind: type) -> type[_Steps] | None:
    """None unless `kind` is one of the library's two lists, and is called as expected."""
    if not (kind.__name__ in (_PROCESSORS, _CRITERIA) and kind.__bases__ == (list,) and _is_generic(kind.__call__)):
        return None
    if inspect.signature(kind.__call__).parameters.keys() != inspect.signature(_Steps.__call__).parameters.keys():
        return None
    return type(kind.__name__, (_Steps, kind), {"_kind": kind})


def _is_plain(member: Any) -> bool:
    """Whether it is the library's, and holds only settings: no model, tokenizer or function of the user's."""
    kind = type(member)
    if not (kind.__module__.startswith(_GENERIC) and _is_generic(kind.__call__)) or isinstance(member, list):
        return False
    return _is_setting([*vars(member).values()])


def _is_setting(x: Any) -> bool:
    return all(map(_is_setting, x)) if type(x) in (list, tuple) else type(x) in _SETTINGS


def _is_generic(function: Any) -> bool:
    """`__module__` would not tell, since a decorator copies it."""

    def is_from(package: str, x: Any) -> bool:
        return type(x) is FunctionType and x.__globals__.get("__name__", "").startswith(package)

    return is_from(_GENERIC, inspect.unwrap(function, stop=lambda x: not is_from(_LIBRARY, x)))

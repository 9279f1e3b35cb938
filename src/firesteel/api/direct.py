"""The direct entry point, `firesteel.compile`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, overload

from torch import nn

from firesteel.api.compiled import Compiled
from firesteel.api.module import CompiledModule, compile_module
from firesteel.driver.options import resolve_options


@overload
def compile(model: nn.Module, inputs: tuple[Any, ...] | None = None, **options: Any) -> Any: ...
@overload
def compile(model: Callable[..., Any], inputs: tuple[Any, ...] | None = None, **options: Any) -> Compiled: ...
@overload
def compile(**options: Any) -> Callable[[Callable[..., Any]], Compiled]: ...
def compile(model: Any = None, inputs: Any = None, **options: Any) -> Any:
    """Compile a function, a method or a module, which stays a module. Also a decorator, with or without options.

    With `inputs`, a tuple of example arguments, it compiles now; otherwise at the first call. The
    options are `dynamic`, `strict`, `freeze`, `background`, `winograd`, `search_space`, `target`, `quantize`
    and `calibration`.
    """
    resolved = resolve_options(options)
    if model is None:
        return functools.partial(compile, inputs=inputs, **options | {"calibration": resolved.calibration})
    if not callable(model):
        raise TypeError(f"firesteel.compile takes a function or a module, not a {type(model).__name__}.")
    if inputs is not None and not isinstance(inputs, (tuple, list)):
        raise TypeError(f"inputs must be a tuple of example arguments, such as (x,), not a {type(inputs).__name__}.")
    if isinstance(model, (Compiled, CompiledModule)):
        model = model._callable() if isinstance(model, Compiled) else model.__wrapped__
    made = compile_module(model, resolved) if isinstance(model, nn.Module) else Compiled(model, resolved)
    if inputs is not None:
        precompile(made, tuple(inputs), {})
    return made


def precompile(program: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
    """Compile a variant for a call, without making it."""
    (program._firesteel if isinstance(program, CompiledModule) else program)._precompile(args, kwargs)

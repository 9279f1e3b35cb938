"""From a file to a program that can be called."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import firesteel.pytorch.column_quantization  # noqa: F401  (defines an operator of saved programs)
from firesteel.api.rebuilding import rebuilt
from firesteel.capture.delegated import is_delegated
from firesteel.capture.operators import describe
from firesteel.driver import dispatch, exclusion, pipeline
from firesteel.driver.compilation import Compilation, Source
from firesteel.driver.host import obstacle_in_host
from firesteel.driver.interpreter import compile_settings
from firesteel.driver.options import Options, resolve_options
from firesteel.driver.platforms import refuse
from firesteel.driver.report import Ledger, Report
from firesteel.errors import FormatError, UnsupportedError
from firesteel.pytorch.containers import leaves_of
from firesteel.pytorch.eager import dtype_name, operator_named
from firesteel.saved import file, tensors
from firesteel.saved.saving import save, stamp
from firesteel.saved.variants import decode_variant

_OPTIONS = ("strict", "freeze", "target")


def load(path: str | os.PathLike[str], **options: Any) -> "LoadedProgram":
    """Open a program that `save` wrote. The options are `strict`, `freeze` and `target`.

    The file holds native code, which calls then run: load only files that you would run as programs.
    """
    for name in options:
        if name not in _OPTIONS:
            raise TypeError(f"firesteel.load has no option {name!r}. The options are {', '.join(_OPTIONS)}.")
    refuse(obstacle_in_host())
    resolved, path = resolve_options(options), os.fspath(path)
    try:
        with torch.inference_mode(False), torch.device("cpu"):
            program, code, blocks = file.read(path)
            held = tensors.put_together(program["tensors"], blocks)
        kept = {"winograd": program["winograd"], "quantize": program.get("quantize")}
        resolved = resolve_options(options | kept)
        code = code if program["built_for"] == stamp(resolved) else {}
        sources = [decode_variant(x, held, code.get(f"code.{at}")) for at, x in enumerate(program["variants"])]
    except (LookupError, TypeError, ValueError) as error:
        raise FormatError(f"{path} is damaged: {type(error).__name__}: {error}.") from error
    return LoadedProgram(program["name"], sources, resolved)


class LoadedProgram(dispatch.Dispatcher):
    """A saved program. It answers the calls that its variants match, and has no original to run for others."""

    def __init__(self, name: str, sources: list[Source], options: Options) -> None:
        super().__init__(_untraceable, options, Ledger())
        self._title = name
        self._waiting = sources
        self._load_waiting()

    def report(self) -> Report:
        """What has been loaded. `cached_variants` counts those that needed no building."""
        return self._ledger.report()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the program again, with its buffers as they are now and with this machine's code."""
        save(path, self._title, [*(x.source for x in self._variants), *self._waiting], self._options)

    def export(
        self, folder: str | os.PathLike[str], name: str = "model", targets: Sequence[str] | None = None,
        threads: int | None = None,
    ) -> dict[str, Path]:  # fmt: skip
        """As for a compiled program. The file has no names for positional arguments, so they are numbered."""
        from firesteel.api.exporting import Request, export

        request = Request.of(self._title, folder, name, targets, threads)
        return export(request, [*(x.source for x in self._variants), *self._waiting], [], self._options)

    def _load_waiting(self) -> None:
        """Rules and recipes follow the default dtype, so a variant for another one waits until that is set."""
        default = dtype_name(torch.get_default_dtype())
        with exclusion.compiling(), compile_settings():
            ready = [x for x in self._waiting if x.modes.default_dtype == default]
            if ready:
                self._variants = [*self._variants, *(_loaded(x, self._options, self._ledger) for x in ready)]
                self._waiting = [x for x in self._waiting if x.modes.default_dtype != default]
                self._link()

    def _answer(self, generation: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._load_waiting()
        if generation != self._generation:
            return self(*args, **kwargs)
        reasons = [_difference(x, args, kwargs) for x in self._variants]
        reasons += [f"the default dtype is not {x.modes.default_dtype}" for x in self._waiting]
        reasons = [f"\n  variant {at}: {reason}" for at, reason in enumerate(reasons)]
        raise UnsupportedError(
            f"No saved variant of {self._title} answers this call.{''.join(reasons)}\n"
            "Make such a call before saving. With dynamic=True, one variant takes all sizes from 2 up, "
            "and a size of 1 needs its own: call with a batch of 1 and a batch of 2."
        )

    def __reduce__(self) -> Any:
        raise TypeError("A loaded program cannot be pickled or copied. Load its file again.")

    def __repr__(self) -> str:
        return f"<firesteel.load of {self._title}>"


def _difference(compilation: Compilation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    if differences := compilation.matcher.differences(args, kwargs):
        return str(differences[0])
    leaves = leaves_of(*args, *kwargs.values())
    if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in leaves):
        return "an argument requires grad, and a saved program is for inference"
    return compilation.source.other_branch()


def _untraceable(*args: Any, **kwargs: Any) -> Any:
    raise UnsupportedError("A loaded program cannot be traced into another. Call it outside the compiled function.")


def _loaded(source: Source, options: Options, ledger: Ledger) -> Compilation:
    # An operator that is missing is an error now, and not at some call.
    called = [describe(operator_named(step.operator)) for step in source.record.steps if step.layouts is not None]
    accepted = tuple(f"{operator.family} (" for operator in called if is_delegated(operator))
    refused = options.strict and not all(fallback.startswith(accepted) for fallback in source.fallbacks)
    has_code = source.code is not None and not refused
    if has_code and (compilation := pipeline.from_code(source, options, ledger)) is not None:
        return compilation
    return rebuilt(source, options, ledger)

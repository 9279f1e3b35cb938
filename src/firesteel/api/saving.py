"""Which variants a file gets. A loaded program has no source to trace, so what it may need is traced now."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from firesteel.api.rebuilding import rebuilt
from firesteel.capture.result import Untraceable
from firesteel.driver import exclusion
from firesteel.driver.compilation import Compilation, Source
from firesteel.driver.interpreter import compile_settings
from firesteel.driver.pipeline import build_variant
from firesteel.driver.recompilation import VARIANT_LIMIT
from firesteel.driver.report import Ledger
from firesteel.driver.specialization import Invocation
from firesteel.driver.tracing import ProgramFailed, trace_alone
from firesteel.errors import FiresteelError, UnsupportedError
from firesteel.runtime.matching import current_modes
from firesteel.saved.examples import example_call
from firesteel.saved.freezing import frozen
from firesteel.saved.quantization import holding_codes

if TYPE_CHECKING:
    from firesteel.api.compiled import Compiled


def variants_to_save(program: "Compiled") -> list[Source]:
    sources = standalone_variants(program, f"{program._name()} cannot be saved")
    with exclusion.compiling(), compile_settings():
        return _without_floats(program, sources) if program._options.quantize else sources


def standalone_variants(program: "Compiled", refusal: str) -> list[Source]:
    """Those that hold as the program's state is now, and the other side of each of their branches on a tensor.

    `refusal` is how an error begins.
    """
    program.wait()
    if not program._variants:
        advice = " ".join(program._ledger.fallbacks) or "Call it first, or give firesteel.compile example inputs."
        raise FiresteelError(f"{refusal}: nothing has been compiled yet as a whole. {advice}")
    with exclusion.compiling(), compile_settings():
        sources: list[Source] = []
        for compilation in sorted(program._variants, key=_largest_first):
            source = frozen(compilation, refusal)
            if source is None and compilation.source.signature.effects:  # its own first call may have filled a cache
                source = traced_again(program, compilation.source, refusal)
            if source and not any(_answers(other, source, _outcomes(source)) for other in sources):
                sources.append(source)
        if not sources:
            raise FiresteelError(
                f"{refusal}: what it reads has changed since it was compiled. Call it once more first."
            )
        attempts = 0
        for source in sources:  # the list grows during the loop
            taken = _outcomes(source)
            for outcomes in ((*taken[:at], not taken[at]) for at in range(len(taken))):
                if attempts < VARIANT_LIMIT and not any(_answers(other, source, outcomes) for other in sources):
                    attempts += 1
                    sources += filter(None, [traced_again(program, source, refusal, outcomes)])
        return sources


def _without_floats(program: "Compiled", sources: list[Source]) -> list[Source]:
    """The same variants, built to read the codes of their weights as inputs."""
    if other := {x.modes.default_dtype for x in sources} - {current_modes().default_dtype}:
        raise FiresteelError(f"{program._name()} can be saved only under the default dtype of its calls, {min(other)}.")
    options, alive = replace(program._options, search_space=0), list[Any]()
    with torch.no_grad():
        return [rebuilt(holding_codes(x, options, alive), options, Ledger()).source if x.names else x for x in sources]


def _largest_first(compilation: Compilation) -> float:
    """Sort key that puts first the plan that serves all sizes, the only one of a variant's plans to be saved."""
    reach = compilation.source.signature.reach
    return -reach.most if reach else -math.inf


def _outcomes(source: Source) -> tuple[bool, ...]:
    return tuple(step.args[1] for step in source.branches() if type(step.args[1]) is bool)


def _form(source: Source) -> Any:
    signature = source.signature
    supplied = [signature.inputs[at] for at in sorted(signature.supplied())]
    numbers = [step.args[1] for step in source.branches() if type(step.args[1]) is not bool]
    guards = [(x.operation, x.name, getattr(x.expected, "value", None)) for x in signature.guards]
    return signature.args, signature.kwargs, supplied, source.modes, numbers, guards, signature.conditions


def _answers(one: Source, other: Source, outcomes: tuple[bool, ...]) -> bool:
    """Whether `one` accepts the same arguments as `other`, and its first branches go as `outcomes` says."""
    same = _form(one) == _form(other) or (
        one.traced_for is not None and one.traced_for == (other.traced_for or _form(other))
    )
    return (same or other.traced_for == _form(one)) and _outcomes(one)[: len(outcomes)] == outcomes


def traced_again(
    program: "Compiled", source: Source, refusal: str, outcomes: Sequence[bool] | None = None
) -> Source | None:
    """With zeros for arguments, and by default its own `outcomes`. None if it raises, or cannot be compiled."""
    taken = _outcomes(source) if outcomes is None else outcomes
    if source.modes != current_modes():
        return None
    try:
        call = Invocation(program._callable(), *example_call(source))
    except LookupError:
        return None
    ledger, options = Ledger(), replace(program._options, search_space=0)
    try:
        traced = trace_alone(lambda: program._trace(call, ledger, taken), program._state_lock)
        assert traced is not None
        compilation: Compilation = build_variant(traced, options, ledger)
    except (Untraceable, UnsupportedError, ProgramFailed):
        return None
    made = frozen(compilation, refusal)
    return made and made._replace(traced_for=source.traced_for or _form(source))

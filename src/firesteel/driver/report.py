"""What was compiled, how long it took, and what was left to PyTorch."""

import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from firesteel.ir.quantized import StoredWeight

_REASONS_KEPT = 100  # a program whose weights keep being replaced compiles without end
_NAMES_SHOWN = 2


class Report(NamedTuple):
    kernels: int  # the distinct ones of each variant, added up
    fallbacks: tuple[str, ...]  # each operator or whole call that PyTorch runs, with the reason
    variants: int
    compile_seconds: float
    stage_seconds: Mapping[str, float]
    cached_variants: int  # those whose code was found on disk
    eager_calls: int  # calls that ran as Python
    notes: tuple[str, ...] = ()  # why nothing was compiled, or why a variant has fixed sizes or no CUDA graph
    recompiles: tuple[str, ...] = ()  # for each variant after a program's first, why the earlier ones would not do
    library_calls: tuple[str, ...] = ()  # the contractions on a GPU that cuBLAS or cuDNN computes
    eager_gradients: int = 0  # backward passes and tangents of compiled calls, which PyTorch has computed
    replans: int = 0  # how often a variant was compiled again, for sizes far from those that it was planned for
    quantized: tuple[StoredWeight, ...] = ()  # each weight that `quantize` has stored in fewer bits
    unquantized: tuple[StoredWeight, ...] = ()  # each weight of two or more axes that it has left in floating point
    error: float | None = None  # with `calibration`: the results' relative RMS error against the float model's
    kept_in_float: tuple[str, ...] = ()  # the weights of the layers that caused most of the error

    def __repr__(self) -> str:
        stages = ", ".join(f"{name} {seconds:.2f}" for name, seconds in self.stage_seconds.items())
        rows = [
            ("variants", f"{self.variants}" + f" ({self.cached_variants} from the cache)" * bool(self.cached_variants)),
            *[("replans", f"{self.replans}")] * bool(self.replans),
            ("kernels", f"{self.kernels}"),
            ("compile time", f"{self.compile_seconds:.2f} s" + f" ({stages})" * bool(stages)),
            ("fallbacks", f"{len(self.fallbacks) or 'none'}"),
            *[("", fallback) for fallback in self.fallbacks],
            *[("library calls", f"{len(self.library_calls)}")] * bool(self.library_calls),
            *[("", call) for call in self.library_calls],
            *_weight_rows("quantised", self.quantized),
            *_weight_rows("left in float", self.unquantized),
            *[("kept in float", f"{', '.join(self.kept_in_float)}, for accuracy")] * bool(self.kept_in_float),
            *([] if self.error is None else [("error", f"{self.error:.2%} (relative RMS, on calibration examples)")]),
            *[("eager calls", f"{self.eager_calls}")] * bool(self.eager_calls),
            *[("gradients", f"{self.eager_gradients} in PyTorch")] * bool(self.eager_gradients),
            *[("note", note) for note in self.notes],
            *[("recompiled", reason) for reason in self.recompiles],
        ]
        return "\n".join(f"{name:14}{value}" for name, value in rows)


def _weight_rows(title: str, weights: Sequence[StoredWeight]) -> Iterator[tuple[str, str]]:
    """One for each number of bits."""
    for bits in sorted({x.bits or 0 for x in weights}):
        alike = sorted((x for x in weights if (x.bits or 0) == bits), key=lambda x: -x.bytes_before)
        before, after = _size(sum(x.bytes_before for x in alike)), _size(sum(x.bytes_after for x in alike))
        sizes = f" to {bits} bits, {before} to {after}" if bits else f", {before}"
        names, others = ", ".join(x.name for x in alike[:_NAMES_SHOWN]), len(alike[_NAMES_SHOWN:])
        yield (
            title,
            f"{len(alike)} weight{'s' * (len(alike) > 1)}{sizes}: {names}" + f" and {others} more" * bool(others),
        )
        title = ""


def _size(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"


class Ledger:
    """The running totals behind a report. It holds numbers and text, so it keeps no program alive."""

    def __init__(self, unused: str = "") -> None:
        self._unused = unused
        self.clear()

    def clear(self) -> None:
        self.idle = self._unused  # why there is no variant, while there is none
        self.counts: Counter[str] = Counter()  # of events, so each only grows
        self.seconds: dict[str, float] = {}
        self.fallbacks: dict[str, None] = {}
        self.warned: set[str] = set()  # the reasons for which a call has run as Python
        self.notes: dict[str, None] = {}
        self.library_calls: dict[str, None] = {}
        self.recompiles: deque[str] = deque(maxlen=_REASONS_KEPT)
        self.weights: Counter[StoredWeight] | None = None  # until a variant is compiled with `quantize`
        self.error: float | None = None
        self.kept_in_float: dict[str, None] = {}

    @contextmanager
    def stage(self, name: str, within: str | None = None) -> Iterator[None]:
        """Its time does not count for the stage that it runs `within`."""
        start = time.perf_counter()
        try:
            yield
        finally:
            seconds = time.perf_counter() - start
            if within:
                self.seconds[within] = self.seconds.get(within, 0.0) - seconds
            self.seconds[name] = self.seconds.get(name, 0.0) + seconds

    def add_variant(self, kernels: int, fallbacks: Iterable[object], notes: Iterable[str], cached: bool) -> None:
        self.counts.update(built=1, kernels=kernels, cached=int(cached))
        self.add_fallbacks(fallbacks)
        self.notes.update(dict.fromkeys(notes))

    def add_weights(self, weights: Iterable[StoredWeight]) -> None:
        """Variants share their weights, so one that has been met before does not count again."""
        self.weights = (self.weights or Counter()) | Counter(weights)

    def add_fallbacks(self, fallbacks: Iterable[object]) -> None:
        self.fallbacks.update(dict.fromkeys(map(str, fallbacks)))

    def add_note(self, note: str) -> None:
        self.notes[note] = None

    def report(self) -> Report:
        seconds = dict(self.seconds)
        variants = self.counts["built"] - self.counts["replans"] - self.counts["discarded"]
        weights = list(self.weights.elements()) if self.weights else []
        quantized = tuple(x for x in weights if x.bits)
        notes = [*self.notes, *[f"Nothing has been compiled: {self.idle}."] * (not variants)]
        if self.weights is not None and not quantized:
            notes.append("Nothing has been quantised: no matrix product or embedding has a weight that qualifies.")
        return Report(
            kernels=self.counts["kernels"],
            fallbacks=tuple(self.fallbacks),
            variants=variants,
            compile_seconds=sum(seconds.values()),
            stage_seconds=seconds,
            cached_variants=self.counts["cached"],
            eager_calls=self.counts["eager_calls"],
            notes=tuple(notes),
            eager_gradients=self.counts["eager_gradients"],
            replans=self.counts["replans"],
            recompiles=tuple(self.recompiles),
            library_calls=tuple(self.library_calls),
            quantized=quantized,
            unquantized=tuple(x for x in weights if not x.bits),
            error=self.error,
            kept_in_float=tuple(self.kept_in_float),
        )

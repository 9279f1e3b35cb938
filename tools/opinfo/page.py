"""The text of docs/operators.md."""

import platform
from collections import Counter, defaultdict
from importlib.metadata import version

import torch

from firesteel.driver.host import resolve_target

from .check import DTYPES, FAILED, IN_PLACE_SAMPLES, NO_SAMPLES, ORDERS, OURS, PARTLY, PYTORCH, UNINITIALISED, Outcome
from .compare import TOLERANCES

Results = list[tuple[Outcome, int | None]]  # each with its cap on samples
VERDICTS = {
    OURS: "wholly ours",
    PARTLY: "partly in PyTorch",
    PYTORCH: "wholly in PyTorch",
    NO_SAMPLES: "not checked",
    FAILED: "wrong or raises",
}
GRADIENTS = "\n## Gradients\n"


def updated(page: str, results: Results, gradients: bool) -> str:
    """`page` with a new last section, on gradients, or with all the rest new."""
    operators, heading, rest = page.partition(GRADIENTS)
    return operators + GRADIENTS + _gradients(results) if gradients else _operators(results) + heading + rest


def _gradients(results: Results) -> str:
    left = {outcome.name for outcome, _ in results if outcome.verdict != OURS}
    return f"""
`python -m tools.opinfo --gradients` writes this section, and takes `--samples`, `--name`, `--entries` and `--log`. \
For each float32 sample it records the operators that eager runs for the call and for one or two backward passes \
along random directions. It compiles those as one program, and compares the gradients as above. Their sums cancel, so \
the absolute tolerance is multiplied by a gradient's largest element, where that exceeds 1. An element also \
passes if its error against float64 is no larger than eager's largest in that gradient. These results are for \
torch {torch.__version__} and the target `{resolve_target(None, 1).name}`.

{_table(("pass", "samples an entry", "calls", *VERDICTS.values()), [_totals(results, order) for order in ORDERS])}

Every entry that has gradients is wholly ours, except for these:

{_table(("entry", *ORDERS), _rows([result for result in results if result[0].name in left], ORDERS))}
"""


def _operators(results: Results) -> str:
    tolerances = [(str(dtype).removeprefix("torch."), *pair) for dtype, pair in TOLERANCES.items()]
    return f"""# Operators

`python -m tools.opinfo` runs PyTorch's own operator samples (OpInfo) through `firesteel.compile`, compares them with \
eager, and writes this page. `--samples N` caps the samples of an entry, `--name`, `--dtype` and `--entries` filter, \
and `--log FILE` resumes. `tests/ops/test_opinfo.py` runs a seeded choice of entries.

These results are for torch {torch.__version__} and llvmlite {version("llvmlite")}, on {platform.machine()} with the \
target `{resolve_target(None, 1).name}` and one thread.

{_table(("dtype", "samples an entry", "calls", *VERDICTS.values()), [_totals(results, dtype) for dtype in DTYPES])}

An entry is *wholly ours* if no checked call has a fallback in its report; a view needs no kernel, and counts. It is \
*wholly in PyTorch* if no kernel ran, and *not checked* if eager accepts none of the chosen samples.

## Method

- Samples come from `sample_inputs` in the installed wheel, in each dtype that the entry supports on the CPU. A cap \
takes a seeded choice. Up to {IN_PLACE_SAMPLES} of them also go through the in-place variant. Calls that eager \
refuses are left out.
- Several calls are compiled as one function, with `strict=False` and static shapes. `out=` is not run.
- Results, and the arguments afterwards, must have eager's containers, dtypes, shapes, strides (of axes longer than \
1), shared memory and values. NaN equals NaN, and the sign of zero is not compared.
- Integers and bools must be equal, and floats within the tolerance below. A float16 or bfloat16 element also passes \
if it is at least as near to the float64 answer as eager's, or within the tolerance of that answer.
- Random entries start from one seed, and are compared by value.
- Values are not compared where memory is uninitialised: {", ".join(f"`{name}`" for name in UNINITIALISED)}.

{_table(("dtype", "relative", "absolute"), tolerances)}

[Accuracy](accuracy.md) lists the known differences from eager.

## Symbolic sizes

`nn.LSTM`, `nn.GRU` and `nn.RNN` run as a loop over time in firesteel's kernels, so one variant takes any length and \
batch. That does not hold under autocast, or for a `PackedSequence`.

Fourier transforms are left to PyTorch. \
[Complex arithmetic](python.md#complex-numbers-fourier-transforms-and-random-draws) compiles, and is not in the \
table. Sizes stay symbolic through `stft`, \
`istft`, `torch.fft`, elementwise operators, and those that have a kernel for real numbers. Most other operators \
that PyTorch runs fix their operands' sizes, so each new shape makes a variant.

## Entries

A blank cell is a dtype that the entry does not support.

{_table(("entry", *DTYPES), _rows(results, DTYPES))}
"""


def _totals(results: Results, dtype: str) -> tuple[object, ...]:
    own = [(outcome, cap) for outcome, cap in results if outcome.dtype == dtype]
    caps = " or ".join(sorted({f"up to {cap}" if cap else "all" for _, cap in own}))
    counts = Counter(outcome.verdict for outcome, _ in own)
    return dtype, caps, sum(outcome.calls for outcome, _ in own), *(counts[verdict] for verdict in VERDICTS)


def _rows(results: Results, columns: tuple[str, ...]) -> list[tuple[object, ...]]:
    cells: dict[str, dict[str, str]] = defaultdict(dict)
    for outcome, _ in results:
        cells[outcome.name][outcome.dtype] = outcome.verdict
    return [(f"`{name}`", *(cells[name].get(column, "") for column in columns)) for name in sorted(cells)]


def _table(head: tuple[str, ...], rows: list[tuple[object, ...]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (head, ["---"] * len(head), *rows))

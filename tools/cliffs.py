"""Sweeps operators, dtypes and first examples, to find where a dynamic program is far slower than it could be.

Each line gives microseconds in eager, compiled for the very shape, and compiled with `dynamic=True` after a first call
at that shape and after one at a tiny shape. A `!` marks a dynamic time beyond `--tolerance` of the static one, and a
`?` a static time beyond eager's. The exit status is 1 if there is a `!`.
"""

import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import click
import torch
from torch import nn
from torch.nn import functional

import firesteel

DTYPES = ("float32", "bfloat16", "float64")


class Case(NamedTuple):
    name: str
    program: Any
    tiny: tuple[int, ...]
    large: tuple[int, ...]


def cases() -> Iterator[Case]:
    matrix: dict[str, Callable[[torch.Tensor], Any]] = {
        "add": lambda x: x + 1,
        "gelu": functional.gelu,
        "broadcast": lambda x: x * x[:, :1] + x[:1],
        "transpose": lambda x: x.t().contiguous(),
        "sum": torch.sum,
        "sum rows": lambda x: x.sum(1),
        "sum columns": lambda x: x.sum(0),
        "variance": lambda x: x.var(1),
        "argmax": lambda x: x.argmax(1),
        "softmax": lambda x: x.softmax(1),
        "softmax columns": lambda x: x.softmax(0),
        "cumsum": lambda x: x.cumsum(1),
        "topk": lambda x: x.topk(2).values,
        "cat": lambda x: torch.cat([x, x * 2], 1),
        "pad": lambda x: functional.pad(x, (1, 1, 1, 1)),
        "stencil": lambda x: x[1:-1, 2:] + x[1:-1, :-2] + x[2:, 1:-1] + x[:-2, 1:-1],
        "gram": lambda x: x @ x.t(),
        "matvec": lambda x: x @ x[0],
    }
    for name, program in matrix.items():
        yield Case(name, program, (5, 6), (768, 1000))
    yield Case("bmm", lambda x: x @ x.mT, (2, 3, 4), (16, 200, 64))
    for causal in (False, True):
        attend = lambda x, causal=causal: functional.scaled_dot_product_attention(x, x, x, is_causal=causal)  # noqa: E731
        yield Case("causal attention" if causal else "attention", attend, (1, 4, 5, 64), (1, 4, 512, 64))
    yield Case("linear", nn.Linear(512, 512), (2, 512), (1000, 512))
    yield Case("layer norm", nn.LayerNorm(512), (2, 512), (1000, 512))
    yield Case("encoder", nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True), (2, 3, 256), (4, 200, 256))
    yield Case("lstm", nn.LSTM(128, 128), (3, 2, 128), (100, 32, 128))
    yield Case("conv1d", nn.Conv1d(64, 64, 5), (2, 64, 8), (4, 64, 1000))
    images = {
        "conv 3x3": nn.Conv2d(64, 64, 3, padding=1),
        "conv 1x1": nn.Conv2d(64, 128, 1),
        "depthwise": nn.Conv2d(64, 64, 3, padding=1, groups=64),
        "transposed conv": nn.ConvTranspose2d(64, 32, 2, 2),
        "max pool": nn.MaxPool2d(2),
        "mean pool": nn.AdaptiveAvgPool2d(1),
        "group norm": nn.GroupNorm(8, 64),
        "upsample": nn.Upsample(scale_factor=2, mode="bilinear"),
    }
    for name, module in images.items():
        yield Case(name, module, (1, 64, 5, 6), (1, 64, 112, 120))


def best_times(programs: Sequence[Any], x: torch.Tensor, seconds: float) -> list[float]:
    """They take turns, so that a busy moment spoils all alike."""
    best, end = [float("inf")] * len(programs), time.perf_counter() + seconds
    while time.perf_counter() < end:
        for at, program in enumerate(programs):
            for _ in range(3):
                start = time.perf_counter()
                program(x)
                best[at] = min(best[at], (time.perf_counter() - start) * 1e6)
    return best


def measure(case: Case, dtype: torch.dtype, seconds: float) -> list[float]:
    program = case.program.to(dtype).eval() if isinstance(case.program, nn.Module) else case.program
    x, tiny = torch.randn(case.large).to(dtype), torch.randn(case.tiny).to(dtype)
    compiled = [
        firesteel.compile(program, (first,), dynamic=dynamic)
        for first, dynamic in ((x, False), (x, True), (tiny, True))
    ]
    want = compiled[0](x)
    for fast in compiled[1:]:
        torch.testing.assert_close(fast(x), want, rtol=0.05, atol=0.05)
    return best_times([program, *compiled], x, seconds)


@click.command(help=__doc__)
@click.option("--name", default="", help="Only cases whose name matches this regular expression.")
@click.option("--dtype", "dtypes", multiple=True, type=click.Choice(DTYPES), default=DTYPES, help="May be repeated.")
@click.option("--tolerance", default=1.15, show_default=True)
@click.option("--seconds", default=0.5, show_default=True, help="Of timing, for each line.")
def main(name: str, dtypes: Sequence[str], tolerance: float, seconds: float) -> None:
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    print(f"{'':26}{'eager':>9} {'static':>9} {'dynamic':>9} {'from tiny':>9}")
    cliffs = 0
    for dtype in dtypes:
        for case in cases():
            if re.search(name, case.name):
                eager, static, *dynamic = measure(case, getattr(torch, dtype), seconds)
                cells = [f"{x:9.0f}{'!' if x > tolerance * static else ' '}" for x in dynamic]
                cliffs += any("!" in cell for cell in cells)
                mark = "?" if static > tolerance * eager else " "
                print(f"{case.name:17}{dtype:9}{eager:9.0f} {static:9.0f}{mark}{''.join(cells)}", flush=True)
    sys.exit(bool(cliffs))


if __name__ == "__main__":
    main()

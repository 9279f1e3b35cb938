"""What `./gpu` runs: the GPU tests, and then the benchmark against its targets."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import click
import torch

from firesteel.bench.engines import SEARCHING
from firesteel.bench.result_file import Row, write_csv
from firesteel.bench.results import benchmark
from firesteel.bench.runner import Settings
from firesteel.bench.suite import expand_groups
from firesteel.cli import BadInput, files
from firesteel.cli.bench_tables import print_results
from firesteel.cli.measuring import require_a_model, stoppable
from firesteel.cli.output import print_table

ROOT = Path(__file__).resolve().parent.parent
TESTS = ("tests/cuda", "tests/runtime/gpu", "tests/tune/test_gpu.py")
RIVAL = "inductor"
SETTINGS = Settings(device="cuda", seconds=5.0, timeout=1800.0)
AS_FAST, SOONER = 1.0, 3.0  # the targets: Inductor's latency and first call, each over ours


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("models", nargs=-1, metavar="[MODEL]...")
@click.option("--only", type=click.Choice(["tests", "benchmark"]), help="Run one of the two parts.")
@click.option("--search-space", "spaces", type=click.IntRange(0, 2), multiple=True, help="[default: 0 and 2]")
@click.option("--csv", "path", type=files.OUTPUT_FILE, help="Write the results to this file.")
def main(models: tuple[str, ...], only: str | None, spaces: tuple[int, ...], path: Path | None) -> None:
    """Run the GPU tests, and then measure firesteel beside eager PyTorch and Inductor.

    MODEL is named as for `firesteel bench`. The default is resnet50_b128 and densenet121_b128: batch 128, float16,
    channels last. The exit status is 1 if a test or an engine fails, or a target is missed.
    """
    files.require_folder(path)
    if not torch.cuda.is_available():
        why = "finds no NVIDIA GPU here" if torch.version.cuda else "was built without CUDA"
        raise BadInput(f"Nothing was run: torch {torch.__version__} {why}. Without a GPU, ./test interprets kernels.")
    if only != "benchmark" and importlib.util.find_spec("pytest") is None:
        raise BadInput(f"The tests need pytest, which {sys.executable} lacks. Install it, or pass --only benchmark.")
    os.environ.pop("TRITON_INTERPRET", None)
    outcomes = {}
    with stoppable():
        if only != "benchmark":
            outcomes["tests"] = not subprocess.run([sys.executable, "-m", "pytest", "-ra", *TESTS], cwd=ROOT).returncode
        if only != "tests":
            rows = measure(expand_groups(models or ["gpu"]), spaces or (0, 2), path)
            outcomes["benchmark"] = report(rows)
    click.echo("\n" + ", ".join(f"{part} {'passed' if passed else 'FAILED'}" for part, passed in outcomes.items()))
    sys.exit(not all(outcomes.values()))


def measure(models: list[str], spaces: tuple[int, ...], path: Path | None) -> list[Row]:
    engines, rows = [RIVAL, *(name for name, space in SEARCHING.items() if space in spaces)], []
    for model in models:
        rows += benchmark(model, engines, SETTINGS, False, lambda step: click.echo(step, err=True))
        if path:
            write_csv(path, rows)
    return rows


def report(rows: list[Row]) -> bool:
    """Print the figures, and say whether every target is met."""
    require_a_model(rows)
    print_results(rows)
    rivals = {row["name"]: row for row in rows if row["engine"] == RIVAL}
    lines = [
        (row["name"], row["engine"], *line)
        for row in rows
        if row["engine"] in SEARCHING
        for line in against_targets(row, rivals[row["name"]])
    ]
    click.echo()
    print_table(("model", "engine", "figure", "Inductor's / ours", "target", "verdict"), lines, left=(0, 1, 2, 5))
    return all(line[-1] in ("met", "") for line in lines)


def against_targets(ours: Row, rival: Row) -> list[tuple[str, str, str, str]]:
    """A first call that tunes has no target."""
    if ours["accuracy"] != "pass" or ours["eager_calls"]:
        return [("", "", "", "PyTorch ran it instead" if ours["eager_calls"] else "it failed")]
    if rival["accuracy"] != "pass":
        return [("", "", "", "unknown, since Inductor failed")]
    lines, sooner = [], None if SEARCHING[ours["engine"]] else SOONER
    for figure, column, least in (("latency", "abs_latency", AS_FAST), ("first call", "compilation_latency", sooner)):
        ratio = rival[column] / ours[column]
        verdict = (f"{least:g}x", "met" if ratio >= least else "MISSED") if least else ("none", "")
        lines.append((figure, f"{ratio:.2f}x", *verdict))
    return lines


if __name__ == "__main__":
    main(prog_name="./gpu")

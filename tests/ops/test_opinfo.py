"""A seeded choice of PyTorch's OpInfo entries. `python -m tools.opinfo` runs them all."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tools.opinfo.compare import difference


@pytest.mark.parametrize(("count", "options"), [(250, ["--samples", "3"]), (40, ["--samples", "2", "--gradients"])])
def test_a_seeded_choice_of_entries_matches_eager(count, options):
    """In a process of its own, because importing PyTorch's test library changes global settings."""
    command = [sys.executable, "-m", "tools.opinfo", "--entries", str(count), *options]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert [line for line in run.stdout.splitlines() if "failed" in line] == [f"0 of {count} failed"], run.stderr
    assert run.stdout.count(": ours") > count // 2
    assert ": pytorch" in run.stdout


@pytest.mark.parametrize(
    "spoil",
    [lambda x: x + 0.01, torch.Tensor.double, torch.Tensor.flatten, torch.clone, lambda x: x.t().contiguous().t()],
    ids=["values", "dtype", "shape", "aliasing", "strides"],
)
def test_a_difference_is_seen(spoil):
    x = torch.randn(3, 4)
    assert difference((x, x), (x, x)) is None
    assert difference((x, spoil(x)), (x, x))
    assert spoil is torch.clone or difference(spoil(x), x)


def test_a_half_may_be_nearer_to_the_truth_than_eager():
    truth = torch.ones(1, dtype=torch.float64)
    near, far = (truth + 0.1).half(), (truth + 0.2).half()
    assert difference(near, far, exact=lambda: truth) is None
    assert difference(far, near, exact=lambda: truth)

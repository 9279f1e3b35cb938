from dataclasses import replace

import pytest
import torch
from click.testing import CliRunner

from firesteel.ir.target import gpu_target
from tools import gpu_build

pytest.importorskip("triton")

MODEL = """
import torch

def build():
    model = torch.nn.Sequential(torch.nn.Conv2d(32, 64, 3), torch.nn.ReLU(), torch.nn.MaxPool2d(2)).half()
    return model, (torch.empty(8, 32, 18, 18).half().contiguous(memory_format=torch.channels_last),)
"""


def test_each_architecture_gets_a_row(tmp_path):
    (tmp_path / "net.py").write_text(MODEL)
    done = CliRunner().invoke(gpu_build.main, [f"{tmp_path}/net.py:build"], catch_exceptions=False)
    _, ampere, hopper = done.stdout.splitlines()
    assert done.exit_code == 0 and "1 of 1" in ampere and "1 of 1" in hopper
    assert "sm_80" in ampere and ampere.endswith("163 KB") and "sm_90" in hopper and hopper.endswith("227 KB")


def test_spills_and_plain_products_are_faults(monkeypatch):
    target, x = gpu_target(80), torch.empty(256, 128).half()
    built = gpu_build.build_for(target, torch.nn.Linear(128, 128).half(), x)
    (cubin,) = built.cubins
    assert cubin.binary.startswith(b"\x7fELF") and gpu_build.faults(built) == []

    bad = built._replace(cubins=[replace(cubin, spilled_bytes=8, tensor_cores=False)])
    monkeypatch.setattr(gpu_build, "_build", lambda *_: bad)
    done = CliRunner().invoke(gpu_build.main, ["lennard_jones", "--sm", "80"], catch_exceptions=False)
    assert done.exit_code == 1 and "0 of 1" in done.stdout
    assert all(words in done.stderr for words in ("spills 8 bytes", "no tensor-core"))


def test_too_much_shared_memory_is_a_fault(monkeypatch, tmp_path):
    (tmp_path / "net.py").write_text(MODEL)
    build = gpu_build._build
    monkeypatch.setattr(gpu_build, "_build", lambda plan, target: build(plan, replace(target, l1_bytes=0)))
    done = CliRunner().invoke(gpu_build.main, [f"{tmp_path}/net.py:build", "--sm", "80"], catch_exceptions=False)
    assert done.exit_code == 1 and "of shared memory" in done.stderr

import json

import pytest
import torch
from click.testing import CliRunner
from exports import assert_answers, loader_of

from firesteel.bench.models import load_model
from firesteel.cli import main

MODELS = """
import torch

class Counting(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) + self.calls.add_(1)

def counting(batch=3):
    model = Counting(6, 4)
    model.register_buffer("calls", torch.zeros(1))
    return model, {"x": torch.randn(batch, 6)}

def factoring():
    return lambda x: torch.linalg.qr(x).R, torch.randn(3, 3)

def broken():
    return torch.nn.Linear(2, 2), torch.randn(3)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "models.py").write_text(MODELS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


def export(*arguments):
    return CliRunner().invoke(main, ["export", *arguments], catch_exceptions=False)


def test_a_dynamic_export_takes_any_batch_and_starts_from_the_models_state():
    result = export("models.py:counting", "-o", "out", "--name", "counter", "--dynamic", "--json")
    assert result.exit_code == 0, result.output
    facts = json.loads(result.stdout)
    assert facts["library"]["path"] == "out/libcounter.so"
    model, program = loader_of({"loader": facts["loader"]["path"]}).load(), load_model("models.py:counting").model
    for batch in (1, 2, 9):
        assert_answers(model, program, x=torch.randn(batch, 6))


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["models.py:factoring"], 1, "needs PyTorch to run aten.linalg_qr"),
        (["models.py:broken"], 2, "fails in eager PyTorch"),
        (["models.py:counting", "--name", "a b"], 2, "The name 'a b' is not valid"),
        (["models.py:counting", "--targets", "avx2,neon"], 2, "one architecture"),
        (["models.py:counting", "-o", "models.py/out"], 2, "Cannot write models.py/out"),
    ],
)
def test_errors_are_one_line(arguments, status, message):
    result = export(*arguments)
    assert result.exit_code == status and message in result.stderr and len(result.stderr.splitlines()) == 1

"""The cache of whole programs, and what a first call loads."""

import json
import os
import subprocess
import sys

import torch
from support import assert_matches_eager

from firesteel.build import cache

SCRIPT = """
import json, os, sys
import torch, firesteel

model, x = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()), torch.randn(3, 8)
compiled = firesteel.compile(model, strict=True)
result, modules = compiled(x), list(sys.modules)
assert torch.allclose(result, model(x), atol=1e-5)
try:
    os.waitpid(-1, os.WNOHANG)
    workers = True
except ChildProcessError:
    workers = False
print(json.dumps({"cached": compiled.report().cached_variants, "workers": workers, "modules": modules}))
"""


def test_second_process_needs_no_passes_and_no_workers(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT)
    environment = os.environ | {"FIRESTEEL_CACHE_DIR": str(tmp_path / "cache")}
    cold, warm = [json.loads(subprocess.check_output([sys.executable, script], env=environment)) for _ in range(2)]
    assert (cold["cached"], cold["workers"]) == (0, True)
    assert (warm["cached"], warm["workers"]) == (1, False)
    assert not {"torch._dynamo", "sympy", "llvmlite.binding"} & set(cold["modules"])
    assert "firesteel.passes.optimize" not in warm["modules"]


def test_equal_programs_share_an_entry_and_different_ones_do_not(tmp_path, monkeypatch):
    monkeypatch.setenv("FIRESTEEL_CACHE_DIR", str(tmp_path))
    programs = [lambda x: x * 2.0, lambda y: y * 2.0, lambda x: x * 3.0]
    hits = [assert_matches_eager(program, torch.randn(8)).report().cached_variants for program in programs]
    assert hits == [0, 1, 0]


def test_damaged_entries_are_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("FIRESTEEL_CACHE_DIR", str(tmp_path))
    assert_matches_eager(torch.cos, torch.randn(8))
    assert cache.usage().entries
    for path in tmp_path.rglob("*"):
        if path.is_file():
            path.write_bytes(path.read_bytes()[:-9])
    assert assert_matches_eager(torch.cos, torch.randn(8)).report().cached_variants == 0


def test_long_chain_compiles():
    def chain(x):
        for step in range(1500):
            x = (x + step % 3).abs() * 0.5
        return x

    assert_matches_eager(chain, torch.randn(8))

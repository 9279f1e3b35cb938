"""Where firesteel cannot compile, PyTorch does the work. The platforms are simulated, each in a process of its own."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import firesteel
from firesteel.driver import platforms

ROOT = Path(__file__).parent.parent


def test_everything_works_without_what_only_linux_has():
    """The pretended Windows lacks all that macOS does. The other platforms differ only in the reason."""
    command = [sys.executable, ROOT / "tests" / "platform_cases.py", "this is Windows", "--as-windows"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and done.stdout.endswith("passed\n"), done.stderr


@pytest.mark.parametrize(
    ("facts", "reason"),
    [
        ({"platform": "darwin"}, "only on Linux, and this is macOS"),
        ({"platform": "freebsd14"}, "only on Linux, and this is freebsd14"),
        ({"abiflags": "t"}, "free-threaded"),
        ({"version_info": (3, 15, 0)}, "CPython 3.11 to 3.14, and this is Python 3.15"),
        ({"implementation": SimpleNamespace(name="pypy")}, "and this is pypy 3"),
        ({}, "AVX2 or NEON"),
    ],
)
def test_the_warning_names_the_obstacle(facts, reason, compile_with, monkeypatch):
    monkeypatch.setattr(platforms, "sys", SimpleNamespace(**vars(sys) | facts))
    if not facts:
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"sse4_2": True, "avx": True})
    x, fast = torch.randn(5), compile_with(lambda x: x.sin() * 2)
    with pytest.warns(firesteel.FallbackWarning, match=reason) as caught:
        assert all(torch.equal(fast(y), y.sin() * 2) for y in (x, x, x.double()))
    assert [warning.category for warning in caught].count(firesteel.FallbackWarning) == 1
    with pytest.raises(firesteel.UnsupportedError, match=reason):
        compile_with(lambda x: x.cos(), strict=True)(x)


def test_the_package_claims_just_the_pythons_that_it_compiles_on():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (_, oldest), (_, newest) = platforms.OLDEST_PYTHON, platforms.NEWEST_PYTHON
    assert project["requires-python"] == f">=3.{oldest}"
    assert [*map(int, re.findall(r":: 3\.(\d+)", str(project["classifiers"])))] == [*range(oldest, newest + 1)]
    assert any(re.match(f"llvmlite.*python_version < '3.{newest + 1}'", x) for x in project["dependencies"])

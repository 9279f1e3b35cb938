import ast
import json
import os
import re
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SOURCE = ROOT / "src" / "firesteel"

TORCH = {"torch", "numpy", "torch_private", "eager"}
MAY_IMPORT = {  # beyond itself, `errors` and the standard library
    "ir": set(),
    "passes": {"ir"},
    "cpu": {"ir"},
    "cuda": {"ir"},
    "ops": {"ir", *TORCH},
    "capture": {"ir", "ops", *TORCH},
    "build": {"ir", "cpu", "cuda", "llvmlite", "triton", "platformdirs", "tqdm", "starlette", "prometheus_client"},
    "runtime": {"ir", "safetensors", "numpy", "triton", *TORCH},
}

SCRIPT = """
import json, sys, torch, firesteel

print("started")
model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.GELU()).eval()
x = torch.randn(1, 3, 8, 8)
with torch.no_grad():
    fast = firesteel.compile(model, strict=True)
    assert torch.allclose(fast(x), model(x), rtol=1e-4, atol=1e-4)  # assert_close would import sympy
    heavy = [name for name in ("torch._dynamo", "sympy", "llvmlite.binding") if name in sys.modules]
    through_dynamo = torch.compile(model, backend="firesteel", options={"strict": True})
    torch.testing.assert_close(through_dynamo(x), model(x), rtol=1e-4, atol=1e-4)
print(json.dumps({"home": firesteel.__file__, "heavy": heavy, "kernels": fast.report().kernels}))
"""


def imports_of(path):
    """The part of firesteel, or the outside package, behind each import."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            for alias in node.names:
                name = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                yield name.removeprefix("firesteel.").partition(".")[0]


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_point_one_way(folder):
    allowed = MAY_IMPORT[folder] | {folder, "errors"} | sys.stdlib_module_names
    paths = list((SOURCE / folder).rglob("*.py"))
    assert paths
    assert {(path.name, name) for path in paths for name in imports_of(path) if name not in allowed} == set()


def test_the_dependencies_are_what_the_source_imports():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [line for lines in project["optional-dependencies"].values() for line in lines]
    required, optional = (
        {re.split(r"\W", line.replace("-", "_"))[0] for line in lines} for lines in (project["dependencies"], extras)
    )
    own = {path.stem for path in SOURCE.iterdir()} | {"firesteel"}
    imported = {name for path in SOURCE.rglob("*.py") for name in imports_of(path)} - own - sys.stdlib_module_names
    assert imported <= required | optional
    assert required - {"numpy"} <= imported  # torch warns at import without numpy


def test_the_wheel_works_outside_the_checkout_with_no_compiler_and_no_main_guard(tmp_path):
    pytest.importorskip("hatchling")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere" / "json.py").write_text("raise SystemExit('a worker imported from its directory')")
    settings = {"PATH": "", "PYTHONPATH": str(tmp_path / "site"), "FIRESTEEL_CACHE_DIR": str(tmp_path / "cache")}
    done = subprocess.run(
        [sys.executable, tmp_path / "script.py"],
        cwd=tmp_path / "elsewhere",
        env=os.environ | settings,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    started, line = done.stdout.splitlines()
    facts = json.loads(line)
    assert started == "started" and facts["home"].startswith(str(tmp_path / "site"))
    assert facts["kernels"] >= 1 and facts["heavy"] == []

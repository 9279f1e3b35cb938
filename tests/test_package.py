import ast
import graphlib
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

TORCH = {"torch", "numpy"}
MAY_ALSO_IMPORT = {  # beyond the folders that docs/architecture.md allows, `errors`, `forks` and the standard library
    "ir": set(),
    "pytorch": TORCH,
    "ops": TORCH,
    "capture": TORCH,
    "passes": set(),
    "cpu": set(),
    "cuda": set(),
    "build": {"llvmlite", "triton", "platformdirs", "tqdm", "starlette", "prometheus_client"},
    "runtime": {"triton", *TORCH},
    "export": {"numpy"},  # in the loader, which is only copied
    "backends": {"torch"},
    "gradients": TORCH,
    "driver": {"triton", *TORCH},
    "tune": {"lightgbm", "distributed", "psutil", *TORCH},
    "inspection": TORCH,
    "saved": {"safetensors", *TORCH},
    "api": TORCH,
    "bench": {
        *("firesteel", "torch", "numpy", "psutil", "matplotlib"),
        *("torchvision", "transformers", "timm", "skimage", "sklearn"),
        *("onnx", "onnxruntime", "openvino", "nncf", "jax", "gguf", "llama_cpp"),
    },
    "cli": {"firesteel", "click", "tqdm", "matplotlib", "uvicorn", *TORCH},
}
ARCHITECTURE = (ROOT / "docs" / "architecture.md").read_text()
FOLDERS_BELOW = {
    folder: set(names.split(", ")) - {"nothing"}
    for folder, names in re.findall(r"^\| `(\w+)/` \|.*\| ([a-z, ]+) \|$", ARCHITECTURE.partition("\n## ")[0], re.M)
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


@pytest.mark.parametrize("folder", MAY_ALSO_IMPORT)
def test_a_folder_imports_just_what_the_architecture_says(folder):
    allowed = FOLDERS_BELOW[folder] | MAY_ALSO_IMPORT[folder] | {folder, "errors", "forks"} | sys.stdlib_module_names
    imports = {(path.name, name) for path in (SOURCE / folder).rglob("*.py") for name in imports_of(path)}
    assert {(file, name) for file, name in imports if name not in allowed} == set()
    assert FOLDERS_BELOW[folder] <= {name for _, name in imports}


def test_imports_point_one_way():
    order = list(FOLDERS_BELOW)
    assert all(order.index(below) < order.index(folder) for folder in order for below in FOLDERS_BELOW[folder])


def modules_imported(node, modules):
    """At any depth, so inside functions too, but not those for the type checker alone."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        for alias in node.names:
            name = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            yield from modules & {name if name in modules else name.rpartition(".")[0]}
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from modules_imported(child, modules)


def test_no_modules_import_each_other():
    paths = {".".join(x.relative_to(SOURCE.parent).with_suffix("").parts): x for x in SOURCE.rglob("*.py")}
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}
    imports = {name: {*modules_imported(ast.parse(x.read_text()), paths.keys())} - {name} for name, x in paths.items()}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(paths)


def test_the_architecture_names_every_folder_and_module():
    assert {path.parent.name for path in SOURCE.glob("*/__init__.py")} == set(FOLDERS_BELOW) == set(MAY_ALSO_IMPORT)
    paths = [*SOURCE.glob("[!_]*.py"), *SOURCE.glob("driver/[!_]*.py"), *SOURCE.glob("api/[!_]*.py")]
    assert [path.name for path in paths if f"`{path.name}`" not in ARCHITECTURE] == []


def test_there_is_one_fork_hook_and_it_needs_only_the_standard_library():
    assert [path.name for path in SOURCE.rglob("*.py") if "register_at_fork" in path.read_text()] == ["forks.py"]
    assert set(imports_of(SOURCE / "forks.py")) <= sys.stdlib_module_names


def test_the_dependencies_are_what_the_source_imports():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [line for lines in project["optional-dependencies"].values() for line in lines]
    required, optional = (
        {re.split(r"\W", line.replace("-", "_"))[0] for line in lines} for lines in (project["dependencies"], extras)
    )
    own = {path.stem for path in SOURCE.iterdir()} | {"firesteel"}
    imported = {name for path in SOURCE.rglob("*.py") for name in imports_of(path)} - own - sys.stdlib_module_names
    packages = {"skimage": "scikit_image", "sklearn": "scikit_learn", "llama_cpp": "llama_cpp_python"}
    assert {packages.get(name, name) for name in imported} <= required | optional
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

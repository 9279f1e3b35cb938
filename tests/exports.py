"""Running an exported model: through its loader, from a C program, and in a Python that has only NumPy."""

import importlib.util
import io
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
import torch
from support import FLOAT32_TOLERANCE
from torch.utils._pytree import tree_leaves, tree_map_only

import firesteel

DRIVER = Path(__file__).parent / "export" / "driver.c"
STRICT = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror"]
WITH_ONLY_NUMPY = """
import importlib.util, pickle, sys
sys.path += sys.argv[1:]
assert not any(map(importlib.util.find_spec, ("torch", "firesteel", "llvmlite")))
import model
run = model.load()
pickle.dump([run(*args, **kwargs) for args, kwargs in pickle.load(sys.stdin.buffer)], sys.stdout.buffer)
"""


def needs(*programs):
    missing = [name for name in programs if not shutil.which(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


def loader_of(paths):
    spec = importlib.util.spec_from_file_location("exported", paths["loader"])
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def exported(program, folder, *calls, name="model", targets=None, **options):
    """The paths of an export that has been compiled for `calls`, each a tuple of arguments."""
    with torch.no_grad():
        fast = firesteel.compile(program, calls[0], **options)
        for args in calls[1:]:
            fast(*args)
    return fast.export(folder, name, targets, threads=2)


def loaded(program, folder, *calls, **options):
    return loader_of(exported(program, folder, *calls, **options)).load(threads=2)


def arrays(tree):
    """They share the tensors' memory. One for bfloat16 holds its bits."""
    return tree_map_only(
        torch.Tensor, lambda x: (x.view(torch.uint16) if x.dtype == torch.bfloat16 else x).numpy(), tree
    )


def assert_close(got, want, **tolerance):
    for ours, theirs in zip(tree_leaves(got), tree_leaves(want), strict=True):
        if isinstance(theirs, torch.Tensor):
            ours = torch.tensor(ours).view(torch.bfloat16) if ours.dtype == "uint16" else torch.tensor(ours)
            torch.testing.assert_close(ours, theirs, **(tolerance or FLOAT32_TOLERANCE))
        else:
            assert type(ours) is type(theirs) and ours == (
                pytest.approx(theirs, abs=1e-4) if type(ours) is float else theirs
            )


def assert_answers(model, program, *args, **kwargs):
    got = model(*arrays(args), **arrays(kwargs))
    with torch.no_grad():
        assert_close(got, program(*args, **kwargs))
    return got


def build_driver(paths, compiler="gcc"):
    folder = paths["library"].parent
    linking = [f"-I{folder}", f"-L{folder}", "-lmodel", "-pthread", "-Wl,-rpath,$ORIGIN", "-Wl,--fatal-warnings"]
    subprocess.run([compiler, *STRICT, DRIVER, "-o", folder / "driver", *linking], check=True)
    return folder / "driver"


def run_driver(paths, calls, threads=2, callers=1, emulator=()):
    sent = b"".join(
        numpy.array([x.nbytes, *x.shape]).tobytes() + x.numpy().tobytes() for call in calls for x in tree_leaves(call)
    )
    command = [*emulator, paths["library"].parent / "driver", paths["weights"], str(threads), str(callers)]
    return subprocess.run(command, input=sent, capture_output=True, timeout=300)


def answers_of(done):
    """The target that the driver has picked, and the float32 outputs of all its calls."""
    assert done.returncode == 0, done.stderr
    stream, outputs = io.BytesIO(done.stdout), []
    target = stream.readline().decode().strip()
    while rank := stream.read(8):
        shape = numpy.frombuffer(stream.read(8 * int.from_bytes(rank, "little")), numpy.int64)
        outputs.append(numpy.frombuffer(stream.read(4 * shape.prod()), numpy.float32).reshape(shape))
    return target, outputs


def run_with_only_numpy(paths, calls):
    """Each call is a tuple of arguments and a dict of them."""
    folder, installed = paths["library"].parent, Path(numpy.__file__).parent.parent
    (folder / "site").mkdir(exist_ok=True)
    for path in (installed / "numpy", installed / "numpy.libs"):
        (folder / "site" / path.name).symlink_to(path)
    command = [sys.executable, "-I", "-S", "-c", WITH_ONLY_NUMPY, folder, folder / "site"]
    done = subprocess.run(command, input=pickle.dumps(arrays(calls)), capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr.decode()
    return pickle.loads(done.stdout)

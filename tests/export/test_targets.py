"""The library as a file, and the build that it picks on each CPU."""

import platform
import re
import subprocess

import pytest
import torch
from exports import (
    answers_of,
    arrays,
    assert_close,
    build_driver,
    exported,
    loader_of,
    needs,
    run_driver,
)
from torch import nn

import firesteel
from firesteel.driver.host import runnable_targets
from firesteel.export.abi import FUNCTIONS, Status

pytestmark = [
    pytest.mark.usefixtures("no_grad"),
    pytest.mark.skipif(platform.machine() != "x86_64", reason="it takes x86 for the host, and emulates the others"),
]
ARM = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]


class Mixed(nn.Module):
    """It has parallel kernels, a check, and kernels that call `malloc` and `sinf`."""

    def __init__(self):
        super().__init__()
        self.words, self.up, self.down = nn.Embedding(50, 64), nn.Linear(64, 256), nn.Linear(256, 64)

    def forward(self, ids, angles):
        return self.down(self.up(self.words(ids)).relu()).sort().values, angles.sin()


def call(length):
    return torch.randint(50, (length,)), torch.randn(5) * torch.tensor([1, 1e3, 1e6, 1e9, 1e20])


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return Mixed().eval()


@pytest.fixture(scope="module")
def both(model, tmp_path_factory):
    return exported(model, tmp_path_factory.mktemp("both"), call(40), dynamic=True, targets=("avx2", "avx512"))


def test_this_cpu_gets_its_best_build(model, both):
    library, args = loader_of(both).load(), call(33)
    assert library.target == runnable_targets()[0]
    assert_close(library(*arrays(args)), model(*args))


@needs("gcc", "qemu-x86_64")
def test_an_older_cpu_gets_an_older_build_or_an_error(model, both):
    build_driver(both)
    calls = [call(3), call(70)]
    target, got = answers_of(run_driver(both, calls, emulator=["qemu-x86_64", "-cpu", "Haswell"]))
    assert target == "avx2"
    assert_close(got, [model(*args) for args in calls])
    for cpu in ("qemu64", "IvyBridge", "Haswell,-fma", "Haswell,-xsave"):
        done = run_driver(both, calls, emulator=["qemu-x86_64", "-cpu", cpu])
        assert done.returncode == Status.UNSUPPORTED_CPU, cpu
        assert b"This CPU runs none of the library's targets: avx512, avx2." in done.stderr


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_default_target_asks_only_for_the_features_in_use(dtype, tmp_path):
    program, x = nn.Linear(128, 256, dtype=dtype).eval(), torch.randn(32, 128, dtype=dtype)
    library = loader_of(exported(program, tmp_path, (x,))).load()
    uses_bfloat16 = dtype == torch.bfloat16 and torch.cpu.get_capabilities().get("avx512_bf16", False)
    assert library.target == runnable_targets()[0] + "+bf16" * uses_bfloat16
    assert_close(library(arrays(x)), program(x), rtol=2e-2, atol=1e-2)


@needs("readelf")
def test_it_needs_only_the_c_library_and_its_code_is_never_written(both):
    done = subprocess.run(["readelf", "--wide", "--all", both["library"]], capture_output=True, text=True, check=True)
    assert done.stderr == "" and "TEXTREL" not in done.stdout
    assert set(re.findall(r"Shared library: \[(.*)\]", done.stdout)) == {"libc.so.6", "libm.so.6", "libpthread.so.0"}
    assert re.findall(r"(?:LOAD|GNU_STACK) .* ([RWE ]{3}) 0x\w+$", done.stdout, re.M) == ["R E", "RW ", "RW "]
    assert re.findall(r"FUNC +GLOBAL DEFAULT +\d+ (\w+)", done.stdout) == [f"model_{name}" for name in FUNCTIONS]


@needs("aarch64-linux-gnu-gcc", "qemu-aarch64")
def test_neon_runs_under_emulation(model, tmp_path):
    paths, calls = exported(model, tmp_path, call(40), dynamic=True, targets=("neon",)), [call(3), call(70)]
    build_driver(paths, "aarch64-linux-gnu-gcc")
    target, got = answers_of(run_driver(paths, calls, threads=3, callers=2, emulator=ARM))
    assert target == "neon"
    assert_close(got, [model(*args) for args in calls])
    done = run_driver(paths, [(torch.tensor([1, 50]), torch.zeros(5))], emulator=ARM)
    assert (done.returncode, done.stderr) == (Status.BAD_VALUE, b"index out of range in self\n")


@needs("aarch64-linux-gnu-gcc", "qemu-aarch64")
def test_an_arm_cpu_gets_the_dot_product_only_if_it_has_it(tmp_path):
    model, x = nn.Linear(128, 64).eval(), torch.randn(5, 128)
    paths = exported(model, tmp_path, (x,), quantize="int8", targets=("neon", "neon+dotprod"))
    build_driver(paths, "aarch64-linux-gnu-gcc")
    for cpu, expected in {"cortex-a53": "neon", "max": "neon+dotprod"}.items():
        target, got = answers_of(run_driver(paths, [x], emulator=[*ARM, "-cpu", cpu]))
        assert target == expected
        assert_close(got, model(x), rtol=0, atol=0.03)


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"targets": ("avx2", "neon")}, ValueError, "one architecture"),
        ({"targets": ("cuda",)}, ValueError, "no target 'cuda'"),
        ({"targets": ("avx2+bf16",)}, ValueError, r"Choose from .*'avx2\+vnni'"),
        ({"targets": "avx2"}, TypeError, "a tuple of names"),
        ({"targets": ()}, TypeError, "a tuple of names"),
        ({"threads": 0}, ValueError, "threads=0"),
        *(({"name": name}, ValueError, "is not valid") for name in ("", "a-b", "../a", "a\n", "é", "class", "1a", 3)),
        *(({"name": name}, ValueError, "standard library") for name in ("c", "json", "numpy")),
    ],
)
def test_bad_arguments_write_nothing(arguments, kind, message, tmp_path):
    with pytest.raises(kind, match=message):
        firesteel.compile(torch.relu, (torch.ones(2),)).export(tmp_path / "out", **arguments)
    assert not (tmp_path / "out").exists()

"""The kernels for quantised weights against exact arithmetic, in each set of instructions.

Each group of a row holds whole numbers times one power of two, so that its rotation is exact in any order.
"""

import ctypes
import re
import shutil
from dataclasses import replace
from functools import cache
from random import Random

import pytest
import torch
import torch.nn.functional as F
from amx import HAS_AMX, amx_target
from arm import run_kernel_on_neon
from support import fenced, threads
from torch import nn

import firesteel
from firesteel.backends import backend_of
from firesteel.build.codegen import assembly, build_image
from firesteel.cpu.algorithms import ALGORITHMS, Quantized, QuantizedAmx
from firesteel.driver import pipeline
from firesteel.driver.host import runnable_targets
from firesteel.ir import scalar, serial
from firesteel.ir.dtypes import BF16, F32, U8
from firesteel.ir.image import Job
from firesteel.ir.index import symbol, var, with_sizes
from firesteel.ir.kernel import Kernel, Store
from firesteel.ir.quantized import QuantizedWeight
from firesteel.ir.schedule import Problem
from firesteel.ir.target import TARGETS
from firesteel.ir.verify import verified_job
from firesteel.runtime.loader import load

ROWS = symbol("s0")
SETS = {  # each with its row of TARGETS, its features, and what the CPU needs beyond that row
    "avx2": ("avx2", "", None),
    "avx-vnni": ("avx2", "+avxvnni", "avx_vnni"),
    "avx512": ("avx512", "", None),
    "vnni": ("avx512", "+avx512vnni", "avx512_vnni"),
    "amx": ("avx512", "+avx512vnni,+amx-int8", "amx_int8"),
    "neon": ("neon", "+neon", None),
    "sdot": ("neon", "+neon,+dotprod", "dot"),
}

each_width = pytest.mark.parametrize("bits", [4, 8])


def target_named(name):
    if name == "amx-model":
        return amx_target(quantized=True)
    return replace(TARGETS[SETS[name][0]], features=SETS[name][1], threads=2)


def is_native(name):
    row, _, need = SETS[name]
    is_granted = name != "amx" or HAS_AMX
    return row in runnable_targets() and (not need or torch.cpu.get_capabilities().get(need)) and is_granted


NATIVE = [*filter(is_native, SETS), "amx-model"]
EMULATED = [name for name in ("neon", "sdot") if name not in NATIVE and shutil.which("qemu-aarch64")]
each_set = pytest.mark.parametrize("name", NATIVE + EMULATED)


@cache
def hadamard():
    return torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(32)] for i in range(32)], dtype=torch.float64)


def problem_of(target, rows, depth, columns, bits, hint=48):
    i, j, k = var("i0", rows), var("i1", columns), var("k0", depth)
    weight = QuantizedWeight(scalar.load(1, U8, 0), scalar.load(2, BF16, 0), bits, -(-depth // 32), j, k)
    store = Store(3, i * columns + j, scalar.dot(scalar.load(0, F32, i * depth + k), weight.element(), k))
    symbols = (ROWS,) * (rows is ROWS)
    kernel = Kernel((j,) if rows == 1 else (i, j), (store,), (F32, U8, BF16, F32), symbols)
    return Problem(kernel, target, dict.fromkeys(symbols, hint))


def weight(depth, columns, bits):
    """Codes as (column, group, element), and scales. The first columns have only the extreme codes."""
    shape, top = (-(-columns // 16) * 16, -(-depth // 32)), 2**bits - 1
    codes = torch.randint(0, top + 1, (*shape, 32))
    codes[0], codes[1], codes[2] = 0, top, torch.randint(0, 2, codes[2].shape) * top
    scales = torch.randn(shape).bfloat16()
    scales[3], scales[4, 0] = 0, 0
    return codes, scales


def stored(codes, scales, bits):
    lines = codes.view(-1, 16, codes.size(1), 8, 4).permute(0, 2, 3, 1, 4)
    lines = lines[:, :, :4] + 16 * lines[:, :, 4:] if bits == 4 else lines
    return lines.flatten().byte(), scales.view(-1, 16, scales.size(1)).mT.flatten()


def hard_rows(count, depth):
    """A row with one element in each group rotates to bytes that are all 127 or -127."""
    x = torch.randint(-999, 1000, (max(count, 12), depth)).float()
    x *= (2.0 ** torch.randint(-4, 4, (len(x), depth))).repeat_interleave(32, 1)[:, :depth]
    x[1:5] = 0
    x[1, ::32], x[2, ::32], x[3, 21::32] = 3, -3, 5
    x[5, -1], x[6, 0], x[7, depth // 2] = torch.nan, torch.inf, -torch.inf
    x[8] *= 2.0**-135
    x[9] *= 2.0**-100
    x[10] *= 2.0**90
    return x


def assert_exact(got, x, codes, scales, bits):
    """Only adding up the groups rounds."""
    rotated = F.pad(x, (0, -x.size(1) % 32)).double().view(len(x), -1, 32) @ hadamard()
    largest = rotated.abs().amax(2, keepdim=True).float().clamp(min=1e-35)
    whole = (rotated * torch.full_like(largest, 127).div(largest)).round()
    terms = torch.einsum("igk,jgk->ijg", whole, codes.double() - 2 ** (bits - 1)) * scales * (largest / 127).mT
    terms, is_finite = terms[:, : got.size(1)], x.isfinite().all(1)
    assert got[~is_finite].isnan().all()
    room = terms.abs().sum(2) * 2.0**-24 * (4 + terms.size(2)) + 1e-44
    assert ((got - terms.sum(2)).abs() <= room)[is_finite].all()


@pytest.fixture
def check(name, bits, tmp_path):
    """Runs a schedule on all the hard rows, in calls with each of `counts` rows, against inaccessible pages."""

    def check(problem, schedule, counts, depth, columns):
        kernel, (codes, scales), calls = problem.kernel, weight(depth, columns, bits), []
        assert backend_of(problem.target).accepts(kernel, schedule)
        for count in counts:
            x = hard_rows(count, depth)
            for first in range(0, len(x), count):
                tensors = x.roll(-first, 0)[:count], *stored(codes, scales, bits), torch.ones(count, columns)
                tasks = with_sizes(schedule.task_count(kernel), {ROWS: count})
                calls += [(tasks, [fenced(y, at_end) for y in tensors], [count]) for at_end in (True, False)]
        image = build_image(Job(problem.target, kernel, schedule))
        if name in EMULATED:
            run_kernel_on_neon(image, calls, tmp_path / "program")
        else:
            code = load([image])
            function = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)(code.addresses[0])
            for tasks, tensors, sizes in calls:
                function(0, tasks, (ctypes.c_int64 * 5)(*(x.data_ptr() for x in tensors), *sizes))
        for _, (x, *_, got), _ in calls:
            assert_exact(got, x, codes, scales, bits)

    with threads(1):
        yield check


@each_set
@each_width
@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 96, 200), (2, 70, 53), (5, 32, 16), (59, 275, 71)])
def test_extreme_and_special_values_with_tails_on_every_side(check, name, bits, rows, depth, columns):
    problem = problem_of(target_named(name), rows, depth, columns, bits)
    schedule = backend_of(problem.target).default(problem)
    assert type(schedule) is (QuantizedAmx if "amx" in name and rows == 59 else Quantized)
    check(problem, schedule, [rows], depth, columns)


@each_set
@each_width
def test_a_symbolic_count_of_rows_may_end_anywhere_in_a_tile(check, name, bits):
    problem = problem_of(target_named(name), ROWS, 256, 100, bits)
    schedule = backend_of(problem.target).default(problem)
    assert type(schedule) is (QuantizedAmx if "amx" in name else Quantized)
    check(problem, schedule, [2, 3, 4, 6, 7, 12, 13, 19, 150], 256, 100)


@each_set
@each_width
def test_random_schedules(check, name, bits):
    problem, random = problem_of(target_named(name), 41, 288, 110, bits), Random(f"{name} {bits}")
    schedule = backend_of(problem.target).default(problem)
    for _ in range(2):
        fields = {field: random.choice(values) for field, values in schedule.choices(problem).items() if values}
        schedule = replace(schedule, **fields).repaired(problem)
        check(problem, schedule, [41], 288, 110)


@pytest.mark.usefixtures("no_grad")
@pytest.mark.filterwarnings("error:.*AMX failed")
@pytest.mark.parametrize("name", NATIVE)
@pytest.mark.parametrize(("quantize", "error"), [("int4", 0.12), ("int8", 0.015)])
def test_a_layer_at_any_length_is_near_eager(name, quantize, error, monkeypatch):
    monkeypatch.setattr(pipeline, "target_for", lambda *_: target_named(name))
    layer = nn.Sequential(nn.Linear(260, 150), nn.ReLU())
    fast = firesteel.compile(layer, strict=True, quantize=quantize, dynamic=True)
    for x in (torch.randn(*rows, 260) for rows in ((3, 17), (2, 31))):
        assert 0 < (fast(fenced(x)) - layer(x)).norm() < error * layer(x).norm()


@each_width
@pytest.mark.parametrize(("rows", "groups"), [(1, 18), (23, 18), (128, 7), (128, 1025)])
def test_tiles_leave_few_rows_and_extreme_depths_to_the_vector_kernel(bits, rows, groups):
    problem = problem_of(target_named("amx"), rows, 32 * groups, 1024, bits)
    assert type(backend_of(problem.target).default(problem)) is Quantized


def listing(name, bits, rows=96):
    problem = problem_of(target_named(name), rows, 576, 192, bits)
    job = Job(problem.target, problem.kernel, backend_of(problem.target).default(problem))
    assert verified_job(serial.dumps(job), ALGORITHMS) == job
    return assembly(job)


@each_width
def test_the_real_tile_instructions_are_built_between_a_configuration_and_a_release(bits):
    text = listing("amx", bits)
    used = re.findall(r"^\s*(ldtilecfg|tile[a-z]+|tdp[a-z]+)", text, re.M)
    assert used[0] == "ldtilecfg" and used.count("ldtilecfg") == 1 and "tilerelease" in used
    products = set(re.findall(r"tdpbsud\s+%tmm(\d), %tmm(\d), %tmm(\d)", text))  # unsigned codes, signed rows, sums
    assert products == {("6", "4", "0"), ("7", "4", "1"), ("6", "5", "2"), ("7", "5", "3")}


@each_width
@pytest.mark.parametrize("rows", [1, 96])
def test_avx_vnni_needs_nothing_of_avx512(bits, rows):
    text = listing("avx-vnni", bits, rows)
    assert text.count("vpdpbusd") == len(re.findall(r"\{vex\}\s+vpdpbusd", text)) > 0
    assert not re.search(r"%zmm|%k[0-7]|%[xy]mm(1[6-9]|[23]\d)|\{1to|\{evex\}", text)

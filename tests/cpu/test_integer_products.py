"""The kernels for sums of unsigned times signed bytes against exact arithmetic, in each set of instructions."""

import ctypes
import re
import shutil
from dataclasses import replace
from math import prod
from random import Random

import pytest
import torch
import torch.nn.functional as F
from amx import HAS_AMX, amx_target
from arm import run_kernel_on_neon, run_on_neon
from support import fenced
from torch import nn

import firesteel
from firesteel.backends import backend_of
from firesteel.build.codegen import assembly, build_image
from firesteel.cpu.algorithms import ALGORITHMS
from firesteel.driver import pipeline
from firesteel.driver.host import runnable_targets
from firesteel.ir import scalar, serial
from firesteel.ir.dtypes import I8, I32, U8
from firesteel.ir.image import Job
from firesteel.ir.index import symbol, var, with_sizes
from firesteel.ir.kernel import Kernel, Store
from firesteel.ir.schedule import Problem
from firesteel.ir.target import TARGETS
from firesteel.ir.verify import verified_job
from firesteel.pytorch.column_quantization import quantize_columns
from firesteel.runtime.loader import load
from firesteel.runtime.packing import pack, packed_shape
from firesteel.tune.search import random_picks
from firesteel.tune.space import Space

ROWS = symbol("s0")
SETS = {  # each with its row of TARGETS, its features, what the CPU needs beyond that row, and its instruction
    "avx2": ("avx2", "", None, "pmaddwd"),
    "avx2-paired": ("avx2", "", None, "pmaddubsw"),
    "avx-vnni": ("avx2", "+avxvnni", "avx_vnni", "dpbusd.avx"),
    "avx512": ("avx512", "", None, "pmaddwd"),
    "avx512-paired": ("avx512", "", None, "pmaddubsw"),
    "vnni": ("avx512", "+avx512vnni", "avx512_vnni", "dpbusd"),
    "amx": ("avx512", "+avx512vnni,+amx-int8", "amx_int8", "amx"),
    "neon": ("neon", "+neon", None, "fma"),
    "sdot": ("neon", "+neon,+dotprod", "dot", "sdot"),
}


def is_native(name):
    row, _, need, _ = SETS[name]
    is_granted = name != "amx" or HAS_AMX
    return row in runnable_targets() and (not need or torch.cpu.get_capabilities().get(need)) and is_granted


NATIVE = [*filter(is_native, SETS), "amx-model"]
EMULATED = [name for name in ("neon", "sdot") if name not in NATIVE and shutil.which("qemu-aarch64")]
each_set = pytest.mark.parametrize("name", NATIVE + EMULATED)


def target_named(name):
    if name == "amx-model":
        return amx_target(quantized=True)
    return replace(TARGETS[SETS[name][0]], features=SETS[name][1], threads=2)


def instruction_of(schedule):
    return getattr(schedule, "instruction", schedule.algorithm)


def expected_of(name):
    return SETS[name.removesuffix("-model")][3]


def problem_of(name, axes, left, address, depth):
    place = 0
    for axis in axes:
        place = place * axis.extent + axis
    store = Store(2, place, scalar.dot(left, scalar.load(1, I8, address).to(I32), *depth))
    symbols = (ROWS,) * (axes[0].extent is ROWS)
    kernel = Kernel(axes, (store,), (U8, I8, I32), symbols, weights=(1,), paired=(1,) * name.endswith("paired"))
    return Problem(kernel, target_named(name), dict.fromkeys(symbols, 48))


def product(name, rows, depth, columns):
    i, j, k = var("i0", rows), var("i1", columns), var("k0", depth)
    return problem_of(
        name, (j,) if rows == 1 else (i, j), scalar.load(0, U8, i * depth + k).to(I32), j * depth + k, [k]
    )


def convolution(name, side, channels, columns, taps, stride, zero):
    """Of two images with their channels last, padded with `zero`."""
    size = (side - 1) // stride + 1
    n, y, x, j = (var(f"i{at}", extent) for at, extent in enumerate((2, size, size, columns)))
    u, v, k = (var(f"k{at}", extent) for at, extent in enumerate((taps, taps, channels)))
    down, across = y * stride + u - taps // 2, x * stride + v - taps // 2
    pixel = scalar.load(0, U8, ((n * side + down) * side + across) * channels + k).to(I32)
    left = scalar.guard(scalar.inside(down, side) & scalar.inside(across, side), pixel, zero)
    return problem_of(name, (n, y, x, j), left, ((j * taps + u) * taps + v) * channels + k, [u, v, k])


def activations(*shape):
    """The first rows have only the extreme codes."""
    x = torch.randint(0, 256, shape, dtype=torch.uint8)
    x[..., :1, :], x[..., 1:2, :] = 255, 0
    return x


def weights(name, *shape):
    """The first columns have the largest sums that the kernel may meet."""
    w = torch.randint(-128, 128, shape)
    w[0], w[1], w[2] = 127, -128, -127
    if name.endswith("paired"):
        w[3], w[..., ::2] = 64, w[..., ::2].clamp(min=-127)
        w[..., 1::2] = w[..., 1::2].clamp(-128 - w[..., ::2], 128 - w[..., ::2])
    return w.to(torch.int8)


@pytest.fixture
def check(name, tmp_path):
    def run(problem, schedule, w, calls):
        """Each call has the activations and their exact sums."""
        kernel, target, _ = problem
        assert backend_of(target).accepts(kernel, schedule)
        for packing in schedule.packings(kernel).values():
            source, w = w.flatten(), torch.zeros(prod(packed_shape(packing)), dtype=torch.int8)
            pack(source, packing, w)
        image, runs = build_image(Job(target, kernel, schedule)), []
        for at, (x, want) in enumerate(calls):
            tensors = [fenced(y, at % 2 == 0) for y in (x, w, torch.full_like(want, -1, dtype=torch.int32))]
            tasks = with_sizes(schedule.task_count(kernel), {ROWS: len(x)})
            runs.append((tasks, tensors, [len(x)] * len(kernel.symbols)))
        if name in EMULATED:
            run_kernel_on_neon(image, runs, tmp_path / "program")
        else:
            code = load([image])
            function = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)(code.addresses[0])
            for tasks, tensors, sizes in runs:
                function(0, tasks, (ctypes.c_int64 * 4)(*(x.data_ptr() for x in tensors), *sizes))
        for (_, tensors, _), (_, want) in zip(runs, calls, strict=True):
            assert torch.equal(tensors[-1].double(), want), schedule

    return run


def default(problem):
    return backend_of(problem.target).default(problem)


def product_case(name, rows, depth, columns, counts=()):
    w = weights(name, columns, depth)
    inputs = [activations(count, depth) for count in counts or (rows, rows)]
    return product(name, rows, depth, columns), w, [(x, x.double() @ w.double().T) for x in inputs]


def convolution_case(name, side, channels, columns, taps, stride, zero):
    w, calls = weights(name, columns, taps, taps, channels), []
    for x in (activations(2, side, side, channels) for _ in range(2)):
        padded = F.pad(x.double().movedim(3, 1), [taps // 2] * 4, value=zero)
        calls.append((x, F.conv2d(padded, w.double().movedim(3, 1), stride=stride).movedim(1, 3).contiguous()))
    return convolution(name, side, channels, columns, taps, stride, zero), w, calls


@each_set
@pytest.mark.parametrize(
    "sizes", [(64, 128, 64), (37, 100, 50), (5, 1284, 33), (131, 36, 70), (7, 1 << 15, 17)], ids=str
)
def test_products_with_tails_on_every_side(name, check, sizes):
    problem, *operands = product_case(name, *sizes)
    assert instruction_of(default(problem)) == expected_of(name)
    check(problem, default(problem), *operands)


@each_set
@pytest.mark.parametrize("sizes", [(1, 260, 75), (3, 16, 8), (9, 1 << 16, 9)], ids=str)
def test_one_row_and_the_shortest_and_longest_sums(name, check, sizes):
    problem, *operands = product_case(name, *sizes)
    check(problem, default(problem), *operands)


@each_set
@pytest.mark.parametrize("depth", [64, 72])
def test_a_symbolic_count_of_rows_may_end_anywhere_in_a_tile(name, check, depth):
    problem, *operands = product_case(name, ROWS, depth, 50, [*range(1, 36), 150])
    assert instruction_of(default(problem)) == expected_of(name)
    check(problem, default(problem), *operands)


@each_set
@pytest.mark.parametrize(
    "form", [(19, 64, 40, 3, 1, 128), (9, 128, 32, 3, 1, 0), (11, 24, 50, 3, 2, 128), (15, 4, 33, 7, 2, 128)], ids=str
)
def test_padded_convolutions(name, check, form):
    problem, *operands = convolution_case(name, *form)
    assert instruction_of(default(problem)) == expected_of(name)
    check(problem, default(problem), *operands)


@each_set
@pytest.mark.parametrize("case", [(product_case, 45, 192, 70), (convolution_case, 7, 64, 40, 3, 1, 128)])
def test_the_tuners_other_candidates(name, check, case):
    problem, *operands = case[0](name, *case[1:])
    space = Space(problem, default(problem))
    picks = random_picks(space, {}, 6, Random(0))
    assert len(picks) == 6
    for schedule in (*filter(None, map(space.repaired, space.listed)), *picks):
        check(problem, schedule, *operands)


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("avx2", r"vpmaddwd.*ymm"),
        ("avx2-paired", r"vpmaddubsw.*ymm"),
        ("avx-vnni", r"\{vex\}\s+vpdpbusd.*ymm"),
        ("vnni", r"vpdpbusd.*zmm"),
        ("amx", r"tdpbusd\s+%tmm7, %tmm5, %tmm3"),
        ("sdot", r"sdot\s"),
    ],
)
def test_the_real_instructions_are_built_and_may_be_served(name, pattern):
    problem = product(name, 96, 256, 128)
    job = Job(problem.target, problem.kernel, default(problem))
    assert verified_job(serial.dumps(job), ALGORITHMS) == job
    assert re.search(pattern, assembly(job))


@pytest.mark.parametrize("address", [lambda j, k: j * 64 + k + 1, lambda j, k: j * 65 + k, lambda j, k: k * 32 + j])
def test_the_saturating_instruction_is_refused_where_steps_straddle_the_pairs(address):
    i, j, k = var("i0", 20), var("i1", 32), var("k0", 64)
    problem = problem_of("avx2-paired", (i, j), scalar.load(0, U8, i * 64 + k).to(I32), address(j, k), [k])
    schedule = default(problem)
    assert schedule.instruction == "pmaddwd"
    assert not backend_of(problem.target).accepts(problem.kernel, replace(schedule, instruction="pmaddubsw"))


@pytest.mark.parametrize("shape", [(40, 768), (40, 3, 3, 3), (40, 5, 5, 1)])
def test_paired_codes_cannot_saturate_and_cost_little_accuracy(shape):
    w = torch.randn(shape)
    w[0], w[1] = 1, -1
    errors = []
    for paired in (False, True):
        codes, scales, _ = quantize_columns(w, None, len(shape) - 1, 0, paired)
        errors.append(((codes[..., : shape[-1]].movedim(0, -1) * scales).movedim(-1, 0) - w)[2:].norm())
    assert codes.unflatten(-1, (-1, 2)).sum(-1).abs().max() <= 128 and errors[1] < 1.5 * errors[0]


def small_network():
    layers = nn.Conv2d(3, 64, 5, 2, 2), nn.ReLU(), nn.Conv2d(64, 64, 3, padding=1), nn.Flatten(2), nn.Linear(144, 50)
    return nn.Sequential(*layers), torch.randn(2, 3, 24, 24)


@pytest.mark.parametrize("name", EMULATED)
def test_a_quantised_model_runs_on_arm(name, tmp_path, no_grad):
    model, x = small_network()
    (got,), plan = run_on_neon(model, [x], tmp_path / "program", target_named(name), "int8")
    assert (got - model(x)).norm() < 0.03 * model(x).norm()
    assert {instruction_of(x) for kernel, x in plan.kernels if kernel.anchor is not None} == {expected_of(name)}


@pytest.mark.filterwarnings("error:.*AMX failed")
@pytest.mark.parametrize("name", [name for name in NATIVE if name not in ("avx2", "avx512")])
def test_a_quantised_model_runs_on_the_quickest_instruction(name, monkeypatch, tmp_path, no_grad):
    """Equal weights and inputs give the largest codes throughout, which would show any saturation."""
    schedules, building = [], pipeline.building

    def watched(plan, *rest):
        schedules.extend(x for kernel, x in plan.kernels if kernel.anchor is not None)
        return building(plan, *rest)

    monkeypatch.setattr(pipeline, "target_for", lambda *_: target_named(name))
    monkeypatch.setattr(pipeline, "building", watched)
    monkeypatch.setenv("FIRESTEEL_CACHE_DIR", str(tmp_path))
    model, x = small_network()
    fast = firesteel.compile(model, strict=True, quantize="int8")
    for _ in range(2):
        assert (fast(x) - model(x)).norm() < 0.03 * model(x).norm()
        for y in (x, *model.parameters()):
            y.fill_(1)
    assert set(map(instruction_of, schedules)) == {expected_of(name)}

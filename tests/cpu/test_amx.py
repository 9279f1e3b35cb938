"""Operands are small whole numbers, so that every order of a sum gives what eager does in float32."""

import copy
import re
from contextlib import closing
from dataclasses import replace
from random import Random

import pytest
import torch
import torch.nn.functional as F
from amx import KINDS, amx_target
from plans import algorithms, graph_of
from support import fenced, threads
from torch import nn
from tuning import only_task

import firesteel
from firesteel.backends import backend_of
from firesteel.build.codegen import assembly
from firesteel.cpu.algorithms import ALGORITHMS, Amx, Matmul
from firesteel.cpu.amx import configuration
from firesteel.cpu.amx_model import ModelTileUnit
from firesteel.cpu.code import Code
from firesteel.driver import pipeline
from firesteel.errors import BuildError
from firesteel.ir import serial
from firesteel.ir.image import Job
from firesteel.ir.target import TARGETS
from firesteel.ir.verify import verified_job
from firesteel.tune.runner import LocalExecutor
from firesteel.tune.search import random_picks

SAPPHIRE_RAPIDS = replace(
    TARGETS["avx512"], features="+avx512bf16,+amx-bf16", l1_bytes=48 << 10, l2_bytes=2 << 20, threads=2
)

pytestmark = [pytest.mark.usefixtures("no_grad"), pytest.mark.filterwarnings("error:.*AMX failed")]


@pytest.fixture(params=KINDS)
def target(request, monkeypatch):
    target = amx_target(request.param)
    monkeypatch.setattr(pipeline, "target_for", lambda *_: target)
    return target


@pytest.fixture
def built(target, monkeypatch, tmp_path):
    """The AMX schedules that compiles have built."""
    schedules, building = [], pipeline.building

    def watched(plan, *rest):
        schedules.extend(schedule for _, schedule in plan.kernels if isinstance(schedule, Amx))
        return building(plan, *rest)

    monkeypatch.setattr(pipeline, "building", watched)
    monkeypatch.setenv("FIRESTEEL_CACHE_DIR", str(tmp_path))
    return schedules


def whole(*shape):
    return torch.randint(-3, 4, shape).bfloat16()


def image(*shape):
    return whole(*shape).contiguous(memory_format=torch.channels_last)


def filled(layer):
    for parameter in layer.bfloat16().requires_grad_(False).parameters():
        parameter.copy_(whole(*parameter.shape))
    return layer


def assert_exact(program, *calls, **options):
    """Each argument lies against an inaccessible page, at its end and then at its start."""
    fast = firesteel.compile(program, strict=True, **options)
    wide = copy.deepcopy(program).float() if isinstance(program, nn.Module) else program
    for args in calls:
        want = wide(*(x.float() for x in args)).bfloat16()
        for at_end in (True, False):
            torch.testing.assert_close(fast(*(fenced(x, at_end) for x in args)), want, rtol=0, atol=0, equal_nan=True)
    return fast


@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(64, 64, 64), (48, 96, 48), (5, 320, 100), (33, 33, 130), (177, 17, 49), (83, 1301, 70), (700, 128, 200)],
)
def test_linear_layers_with_tails_on_every_side(built, rows, depth, columns):
    assert_exact(filled(nn.Sequential(nn.Linear(depth, columns), nn.ReLU())), [whole(rows, depth)])
    assert [(x.packed, x.stage_left) for x in built] == [(True, depth % 32 != 0)]


@pytest.mark.parametrize(
    "operand",
    [lambda x: x[:, 3:67], lambda x: x.t()[:, :64], lambda x: x[:, :128:2], lambda x: x[:, :64].relu()],
    ids=["gaps", "transposed", "strided", "computed"],
)
def test_left_operands_in_every_layout(built, operand):
    weight = whole(50, 64)
    assert_exact(lambda x: F.linear(operand(x), weight.to(x.dtype)), [whole(75, 131)])
    assert len(built) == 1


def test_a_weight_may_start_at_an_odd_element(built):
    layer = filled(nn.Linear(64, 64))
    layer.weight = nn.Parameter(whole(1 + 64 * 64)[1:].view(64, 64), requires_grad=False)
    assert_exact(layer, [whole(40, 64)])
    assert len(built) == 1


CONVOLUTIONS = {  # with whether the rows are the pixels of the padded image
    "stem": (lambda: nn.Conv2d(3, 40, 7, 2, 3), (2, 3, 30, 33), False),
    "3x3": (lambda: nn.Conv2d(64, 50, 3, 1, 1), (2, 64, 27, 30), True),
    "unpadded 3x5": (lambda: nn.Conv2d(32, 32, (3, 5)), (1, 32, 40, 43), True),
    "grouped": (lambda: nn.Conv2d(64, 40, 3, 1, 1, groups=2), (1, 64, 20, 21), True),
    "strided": (lambda: nn.Conv2d(24, 40, 3, 2, 1), (2, 24, 9, 11), False),
    "dilated": (lambda: nn.Conv2d(32, 48, 3, 1, 2, dilation=2), (1, 32, 10, 7), False),
    "strided 1x1": (lambda: nn.Conv2d(64, 70, 1, 2), (2, 64, 13, 14), False),
    "1x1": (lambda: nn.Conv2d(64, 70, 1), (1, 64, 7, 7), False),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(built, name):
    layer, shape, halo = CONVOLUTIONS[name]
    assert_exact(filled(layer()), [image(*shape)], [whole(*shape)])
    assert {x.halo for x in built} == {halo}


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(64, 64, 64), (37, 45, 70)])
def test_products_of_two_activations(built, rows, depth, columns, transposed):
    right = whole(3, columns, depth).mT if transposed else whole(3, depth, columns)
    assert_exact(torch.bmm, [whole(3, rows, depth), right])
    assert [x.packed for x in built] == [False]


@pytest.mark.parametrize("depth", [64, 70])
def test_a_symbolic_count_of_rows_may_end_anywhere_in_a_tile(built, depth):
    calls = [[whole(rows, depth)] for rows in (40, *range(2, 67), 600)]
    with threads(3):
        assert assert_exact(filled(nn.Linear(depth, 72)), *calls, dynamic=True).report().variants == 1
    assert built


def test_symbolic_images_columns_and_empty_products(built):
    conv = filled(nn.Conv2d(32, 32, 3, padding=1))
    assert_exact(conv, *([image(n, 32, h, w)] for n, h, w in ((3, 20, 21), (2, 5, 4), (5, 9, 33))), dynamic=True)
    assert built
    weight, count = whole(64, 64), len(built)

    def scores(x, y):
        return F.linear(x[3:], weight.to(x.dtype)).clamp(-2, 2) @ F.linear(y, weight.to(x.dtype)).clamp(-2, 2).t()

    assert_exact(scores, *([whole(m, 64), whole(n, 64)] for m, n in ((50, 41), (3, 5), (36, 97))), dynamic=True)
    assert any(not x.packed for x in built[count:])


@pytest.mark.parametrize(
    ("program", "shapes"),
    [
        (lambda: filled(nn.Linear(70, 50)), [(83, 70)]),
        (lambda: filled(nn.Linear(64, 50)), [(83, 64)]),
        (lambda: filled(nn.Conv2d(32, 40, 3, padding=1)), [(2, 32, 20, 21)]),
        (lambda: filled(nn.Conv2d(3, 40, 7, 2, 3)), [(2, 3, 30, 33)]),
        (lambda: torch.bmm, [(3, 37, 45), (3, 45, 70)]),
    ],
)
def test_nan_and_infinity_reach_only_their_own_sums_and_not_the_next_call(built, program, shapes):
    marked = [whole(*shape) for shape in shapes]
    for x in marked:
        x.view(-1)[[0, x.numel() // 3, -1]] = torch.tensor([torch.inf, torch.nan, -torch.inf]).bfloat16()
    poison = [torch.full_like(x, torch.nan) for x in marked]
    assert_exact(program(), marked, poison, [whole(*shape) for shape in shapes])
    assert built


def test_subnormal_operands_count_as_zero(built):
    x = torch.full((64, 64), 2.0**-130).bfloat16()
    assert not firesteel.compile(torch.mm, strict=True)(x, torch.full_like(x, 2.0**100)).any() and built


def test_a_residual_block_and_an_mlp_match_eager(built):
    layers = nn.Conv2d(64, 32, 1), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 64, 3, padding=1), nn.BatchNorm2d(64)
    block = nn.Sequential(*layers).bfloat16().eval()
    mlp = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)).bfloat16()

    def program(x):
        y = (block(x) + x).relu().flatten(2).mT
        return y + mlp(y)

    x = torch.randn(2, 64, 14, 14).bfloat16()
    torch.testing.assert_close(firesteel.compile(program, strict=True)(x), program(x), rtol=2e-2, atol=2e-2)
    assert len(built) == 4


SEARCHED = {
    "linear": lambda: (filled(nn.Linear(96, 150)), whole(203, 96)),
    "3x3": lambda: (filled(nn.Conv2d(32, 70, 3, padding=1)), image(2, 32, 11, 13)),
    "product": lambda: (torch.bmm, whole(2, 100, 64), whole(2, 64, 70)),
}


@pytest.mark.parametrize("name", SEARCHED)
def test_random_schedules_agree_with_the_vector_kernel(target, name):
    task = only_task(*SEARCHED[name](), target=target)
    picks = [x for x in random_picks(task.space, {}, 60, Random(0)) if isinstance(x, Amx)][:8]
    assert len(picks) == 8 and all(x.suits(task.space.kernel, target) and task.space.repaired(x) == x for x in picks)
    trials = [replace(task.trial(x), reference=Matmul.default(task.space.problem)) for x in picks]
    with closing(LocalExecutor()) as executor:
        for trial, outcome in executor.measure(trials):
            assert outcome.status == "ok", (trial.schedule, outcome)


@pytest.mark.parametrize(
    ("layer", "shape", "dtype", "algorithm"),
    [
        (lambda: nn.Conv2d(64, 64, 3, padding=1), (1, 64, 56, 56), torch.bfloat16, "amx"),
        (lambda: nn.Conv2d(64, 64, 3, padding=1), (1, 64, 56, 56), torch.float32, "winograd"),
        (lambda: nn.Linear(768, 768), (128, 768), torch.float16, "in_place"),
        (lambda: nn.Linear(768, 768), (1, 768), torch.bfloat16, "matvec"),
        (lambda: nn.Linear(768, 10), (128, 768), torch.bfloat16, "matmul"),
        (lambda: nn.Linear(32, 32), (32, 32), torch.bfloat16, "matmul"),
    ],
)
def test_tiles_take_only_large_products_in_bfloat16(layer, shape, dtype, algorithm):
    plan = backend_of(SAPPHIRE_RAPIDS).plan(graph_of(layer().to(dtype), torch.randn(shape, dtype=dtype)))
    assert set(algorithms(plan)) - {"loops", "transposing"} == {algorithm}
    assert plan.uses_amx == (algorithm == "amx")


@pytest.mark.parametrize("name", SEARCHED)
def test_the_real_instructions_are_built_between_a_configuration_and_a_release(name):
    space = only_task(*SEARCHED[name](), target=SAPPHIRE_RAPIDS).space
    job = Job(SAPPHIRE_RAPIDS, space.kernel, space.default)
    assert verified_job(serial.dumps(job), ALGORITHMS) == job
    text = assembly(job)
    used = re.findall(r"^\s*(ldtilecfg|tile[a-z]+|tdpbf16ps)", text, re.M)
    assert used[0] == "ldtilecfg" and used.count("ldtilecfg") == 1 and "tilerelease" in used
    products = set(re.findall(r"tdpbf16ps\s+%tmm(\d), %tmm(\d), %tmm(\d)", text))  # right, left, sums
    assert products == {("6", "4", "0"), ("7", "4", "1"), ("6", "5", "2"), ("7", "5", "3")}


def test_the_configuration_has_the_layout_of_the_manual():
    assert configuration([(16, 64), (3, 8)]) == b"\1" + bytes(15) + b"\x40\0\x08\0" + bytes(28) + b"\x10\3" + bytes(14)


@pytest.mark.parametrize(
    ("shapes", "tiles", "complaint"),
    [
        ([(17, 64)], (0, 1, 2), "too large"),
        ([(16, 68)], (0, 1, 2), "too large"),
        ([(16, 0)], (0, 1, 2), "empty one way"),
        ([(16, 62)], (0, 1, 2), "whole words"),
        ([(16, 64)] * 9, (0, 1, 2), "reserved"),
        ([(16, 64)] * 2, (0, 1, 2), "not configured"),
        ([(16, 64)] * 3, (0, 1, 1), "twice"),
        ([(16, 64), (8, 64), (16, 64)], (0, 1, 2), "do not fit"),
        ([(16, 64), (16, 32), (16, 64)], (0, 1, 2), "do not fit"),
    ],
)
def test_the_model_refuses_what_the_hardware_does(shapes, tiles, complaint):
    unit = ModelTileUnit(Code("kernel", ()))
    with pytest.raises(BuildError, match=complaint):
        unit.configure(configuration(shapes))
        unit.multiply(*tiles)

import subprocess
import sys

import pytest
import torch
from amx import KINDS, amx_target

import firesteel
from firesteel import build
from firesteel.api import rebuilding
from firesteel.build import cache
from firesteel.build.codegen import build_image
from firesteel.cpu.amx_model import ModelTileUnit
from firesteel.driver import amx_check, pipeline
from firesteel.saved import saving

pytestmark = pytest.mark.filterwarnings("error:.*AMX failed")


@pytest.fixture(autouse=True)
def checks(monkeypatch, tmp_path):
    """The targets that have been checked, on a machine that has not been before."""
    made, fault = [], amx_check._fault
    monkeypatch.setenv("FIRESTEEL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(amx_check, "_fault", lambda target: made.append(target) or fault(target))
    amx_check._works.cache_clear()
    yield made
    amx_check._works.cache_clear()


def use(monkeypatch, kind):
    for module in (pipeline, rebuilding, saving):
        monkeypatch.setattr(module, "target_for", lambda *_: amx_target(kind))


def break_the_model(monkeypatch):
    """For the check alone, which is then built in this process."""
    multiply = ModelTileUnit.multiply
    monkeypatch.setattr(ModelTileUnit, "multiply", lambda unit, sums, left, right: multiply(unit, sums, right, left))
    monkeypatch.setattr(build, "build", lambda jobs, _: list(map(build_image, jobs)))


def runs_on_tiles(fast=None, rows=64):
    """Only the tiles take a subnormal operand for zero, since vector kernels widen a product of two arguments."""
    x, y = torch.full((rows, 64), 2.0**-130).bfloat16(), torch.full((64, 64), 2.0**100).bfloat16()
    result = (fast or firesteel.compile(torch.mm, strict=True))(x, y)
    assert result.unique().tolist() in ([0], [2.0**-24])
    return not result.any()


@pytest.mark.parametrize("kind", KINDS)
def test_the_first_product_on_tiles_is_checked_and_the_result_is_kept(kind, checks, monkeypatch):
    use(monkeypatch, kind)
    firesteel.compile(torch.mm, strict=True)(torch.randn(64, 64), torch.randn(64, 64))
    firesteel.compile(torch.neg, strict=True)(torch.randn(64).bfloat16())
    assert not checks
    assert runs_on_tiles() and len(checks) == 1
    amx_check._works.cache_clear()  # as in another process
    assert runs_on_tiles(rows=70) and len(checks) == 1


def test_a_wrong_product_brings_one_warning_and_the_vector_kernels(checks, monkeypatch):
    use(monkeypatch, "model")
    break_the_model(monkeypatch)
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="AMX failed its check: its product differs") as caught:
            assert not runs_on_tiles() and not runs_on_tiles(rows=70)
        assert len(caught) == len(checks) == 1
        amx_check._works.cache_clear()


def test_a_wrong_product_of_bytes_brings_the_vector_kernels_to_a_quantised_program(checks, monkeypatch):
    target, layer, x = amx_target(quantized=True), torch.nn.Linear(256, 128), torch.randn(48, 256)
    monkeypatch.setattr(pipeline, "target_for", lambda *_: target)
    with torch.no_grad():
        want = firesteel.compile(layer, strict=True, quantize="int4")(x)
        assert len(checks) == 1
        cache.clear()
        amx_check._works.cache_clear()
        monkeypatch.setattr(ModelTileUnit, "multiply_bytes", lambda *_, **__: None)
        monkeypatch.setattr(build, "build", lambda jobs, _: list(map(build_image, jobs)))
        with pytest.warns(RuntimeWarning, match="AMX failed its check: its product differs"):
            assert torch.equal(firesteel.compile(layer, strict=True, quantize="int4")(x), want)


def test_tiles_that_take_unsigned_rows_for_signed_fail_the_check(monkeypatch):
    multiply = ModelTileUnit.multiply_bytes
    monkeypatch.setattr(ModelTileUnit, "multiply_bytes", lambda *tiles, **_: multiply(*tiles, signed_left=True))
    monkeypatch.setattr(build, "build", lambda jobs, _: list(map(build_image, jobs)))
    with pytest.warns(RuntimeWarning, match="AMX failed its check: its product differs"):
        assert not amx_check.amx_works(amx_target(quantized=True))


@pytest.mark.skipif(torch.cpu.get_capabilities().get("amx_tile") is not False, reason="it needs an x86 without AMX")
def test_an_illegal_instruction_ends_only_the_check(monkeypatch):
    use(monkeypatch, "hardware")
    with pytest.warns(RuntimeWarning, match="it raised SIGILL"):
        assert not runs_on_tiles()


def test_a_check_that_could_not_run_is_tried_again_by_the_next_process(checks, monkeypatch):
    def refuse(*_, **__):
        raise BlockingIOError("too many processes")

    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="the check did not run"):
        patch.setattr(subprocess, "run", refuse)
        assert not amx_check.amx_works(amx_target())
    amx_check._works.cache_clear()
    assert amx_check.amx_works(amx_target()) and len(checks) == 2


def test_saved_code_is_checked_where_it_is_loaded(checks, monkeypatch, tmp_path):
    use(monkeypatch, "model")
    fast = firesteel.compile(torch.mm, strict=True)
    assert runs_on_tiles(fast)
    fast.save(path := tmp_path / "program.firesteel")
    program = firesteel.load(path)
    assert runs_on_tiles(program) and program.report().cached_variants == 1
    cache.clear()
    amx_check._works.cache_clear()
    break_the_model(monkeypatch)
    with pytest.warns(RuntimeWarning, match="AMX failed its check"):
        assert not runs_on_tiles(firesteel.load(path))


def test_the_checking_process_needs_neither_pytorch_nor_llvm():
    script = "import sys, firesteel.driver.amx_check; print({'torch', 'llvmlite.binding'} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"

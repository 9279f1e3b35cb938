import pytest
import torch

from firesteel import UnsupportedError
from firesteel.driver import host
from firesteel.driver.host import resolve_target
from firesteel.driver.options import Options

AVX2 = dict.fromkeys(["avx2", "fma3", "f16c", "bmi", "bmi2", "lzcnt"], True)
AVX512 = AVX2 | {f"avx512_{part}": True for part in ("f", "bw", "cd", "dq", "vl")}


@pytest.fixture
def cpu(monkeypatch):
    features = {}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    return features


@pytest.mark.parametrize(
    ("features", "best"),
    [(AVX512, "avx512"), (AVX512 | {"avx512_vl": False}, "avx2"), (AVX2, "avx2"), ({"neon": True}, "neon")],
)
def test_the_best_target_that_the_cpu_runs_is_chosen(cpu, features, best):
    cpu.update(features)
    target = resolve_target(None, 3)
    assert (target.name, target.threads) == (best, 3)
    assert target.l1_bytes > 0 and "bf16" not in target.features


def test_cache_sizes_and_bfloat16_come_from_the_cpu(cpu):
    cpu.update(AVX512, avx512_bf16=True, l1d_cache_size=48 << 10, l2_cache_size=2 << 20)
    target = resolve_target(None, 1)
    assert (target.features, target.l1_bytes, target.l2_bytes) == ("+avx512bf16", 48 << 10, 2 << 20)
    assert resolve_target("avx2", 1).features == ""


@pytest.mark.parametrize("granted", [False, True])
def test_amx_needs_the_cpu_and_the_permission(cpu, granted, monkeypatch):
    monkeypatch.setattr(host, "request_tiles", lambda: granted)
    cpu.update(AVX512, avx512_bf16=True, amx_tile=True)
    assert resolve_target(None, 1).features == "+avx512bf16"
    cpu.update(amx_bf16=True)
    assert resolve_target(None, 1).features == "+avx512bf16" + ",+amx-bf16" * granted
    assert resolve_target("avx2", 1).features == ""


@pytest.mark.parametrize("granted", [False, True])
def test_only_quantised_programs_name_the_integer_instructions(cpu, granted, monkeypatch):
    monkeypatch.setattr(host, "request_tiles", lambda: granted)
    cpu.update(AVX512, avx512_vnni=True, avx_vnni=True, amx_tile=True, amx_int8=True)
    assert host.target_for(Options()).features == ""
    assert host.target_for(Options(quantize="int4")).features == "+avx512vnni" + ",+amx-int8" * granted
    assert host.target_for(Options(quantize="int4", target="avx2")).features == "+avxvnni"


def test_a_target_that_cannot_run_is_refused_with_the_reason(cpu):
    with pytest.raises(UnsupportedError, match="AVX2 or NEON"):
        resolve_target(None, 1)
    cpu.update(AVX2)
    with pytest.raises(UnsupportedError, match=r"lacks avx512_f.*Choose from 'avx2'"):
        resolve_target("avx512", 1)
    with pytest.raises(ValueError, match="no target 'sse'"):
        resolve_target("sse", 1)

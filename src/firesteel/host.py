"""Describes the machine that this process runs on as a target."""

import sys
from dataclasses import replace
from functools import cache

import torch

from firesteel.errors import UnsupportedError
from firesteel.ir.target import TARGETS, Target

_AVX2 = ("avx2", "fma3", "f16c", "bmi", "bmi2", "lzcnt")
_NEEDS = {  # best first, in PyTorch's spelling
    "avx512": (*_AVX2, "avx512_f", "avx512_bw", "avx512_cd", "avx512_dq", "avx512_vl"),
    "avx2": _AVX2,
    "neon": ("neon",),
}


def resolve_target(name: str | None, threads: int) -> Target:
    """The target called `name`, or the best that this CPU runs, with this CPU's cache sizes."""
    if name is not None and name not in TARGETS:
        raise ValueError(f"There is no target {name!r}. Choose from {', '.join(map(repr, TARGETS))}.")
    if sys.platform != "linux":
        raise UnsupportedError(f"firesteel generates code for Linux only, and this is {sys.platform}.")
    cpu, runnable = torch.cpu.get_capabilities(), runnable_targets()
    if not runnable:
        raise UnsupportedError("firesteel needs a CPU with AVX2 or NEON, and this one has neither.")
    name = name or runnable[0]
    if name not in runnable:
        missing = ", ".join(feature for feature in _NEEDS[name] if not cpu.get(feature))
        raise UnsupportedError(
            f"This CPU cannot run target {name!r}: it lacks {missing}. Choose from {', '.join(map(repr, runnable))}."
        )
    target = TARGETS[name]
    return replace(
        target,
        features="+avx512bf16" if name == "avx512" and cpu.get("avx512_bf16") else target.features,
        l1_bytes=cpu.get("l1d_cache_size") or target.l1_bytes,
        l2_bytes=cpu.get("l2_cache_size") or target.l2_bytes,
        threads=threads,
        tune=_x86_tuning() if name == runnable[0] and name != "neon" else "",
    )


def runnable_targets() -> list[str]:
    """The names of the targets that this CPU runs, best first."""
    cpu = torch.cpu.get_capabilities()
    return [name for name, needs in _NEEDS.items() if all(cpu.get(feature) for feature in needs)]


@cache
def _x86_tuning() -> str:
    """LLVM's name for the nearest design. Features tell the generation, since model numbers would go stale."""
    cpu = torch.cpu.get_capabilities()
    if cpu.get("sse4a"):  # only AMD has it
        generations = {"avx512_vp2intersect": "znver5", "avx512_f": "znver4", "clwb": "znver2", "avx2": "znver1"}
    else:
        generations = {
            "amx_tile": "sapphirerapids",
            "avx512_vbmi2": "icelake-server",
            "avx512_f": "skylake-avx512",
            "avx_vnni": "alderlake",
            "clflushopt": "skylake",
        }
    return next((design for feature, design in generations.items() if cpu.get(feature)), "")

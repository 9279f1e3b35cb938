"""Describes the machine that this process runs on as a target."""

import os
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from firesteel.capture.result import Untraceable
from firesteel.driver.options import Options
from firesteel.driver.platforms import obstacle_in_platform, refuse
from firesteel.errors import UnsupportedError
from firesteel.ir.target import AMX, AMX_INT8, CUDA, INTERPRETED, LIBRARIES, SDOT, TARGETS, VNNI, Target, gpu_target
from firesteel.runtime.permission import request_tiles

_AVX2 = ("avx2", "fma3", "f16c", "bmi", "bmi2", "lzcnt")
_NEEDS = {  # best first, in PyTorch's spelling
    "avx512": (*_AVX2, "avx512_f", "avx512_bw", "avx512_cd", "avx512_dq", "avx512_vl"),
    "avx2": _AVX2,
    "neon": ("neon",),
}
_INTEGER_DOTS = {"avx512": (VNNI[0], "avx512_vnni"), "avx2": (VNNI[1], "avx_vnni"), "neon": (SDOT, "dot")}
_OLDEST_GPU, _OLDEST_TRITON = 80, (3, 6)
_INTERPRETED_BLOCKS = 4  # the count that schedules aim for: a small tile takes as long to interpret as a large one


def obstacle_in_host() -> str:
    """Why nothing can be compiled in this process. Empty if it can."""
    too_old = "firesteel compiles only on a CPU with AVX2 or NEON, and this one has neither"
    return obstacle_in_platform() or ("" if runnable_targets() else too_old)


def target_for(options: Options, device: torch.device | None = None) -> Target:
    """`device` is where the program's tensors are, if that is known."""
    refuse(obstacle_in_host())
    on_gpu = device is not None and device.type == CUDA
    if options.quantize and (on_gpu or options.target == CUDA):
        raise UnsupportedError(f"quantize={options.quantize!r} is for CPUs, and this program runs on a GPU.")
    if on_gpu and options.target not in (None, CUDA):
        raise Untraceable(f"target={options.target!r} is a CPU, and the tensors are on {device}")
    if options.target == CUDA:
        return resolve_gpu(device, libraries=not options.strict)
    if on_gpu:
        try:
            return resolve_gpu(device, libraries=not options.strict)
        except UnsupportedError as error:  # nobody asked for Triton, so the call goes on without it
            raise Untraceable(" ".join(str(error).split()).rstrip(".")) from None
    target = replace(resolve_target(options.target, torch.get_num_threads()), winograd=options.winograd)
    return _with_integer_dots(target) if options.quantize else target


def _with_integer_dots(target: Target) -> Target:
    """Only quantised programs name these features, so the others share code and tuning with CPUs that lack them."""
    cpu, (feature, name) = torch.cpu.get_capabilities(), _INTEGER_DOTS[target.name]
    has_tiles = target.name == "avx512" and cpu.get("amx_tile") and cpu.get("amx_int8") and request_tiles()
    features = target.features, feature * bool(cpu.get(name)), AMX_INT8 * bool(has_tiles)
    return replace(target, features=",".join(filter(None, features)))


def resolve_target(name: str | None, threads: int) -> Target:
    """The target called `name`, or the best that this CPU runs, with this CPU's cache sizes."""
    if name == CUDA:
        return resolve_gpu()
    if name is not None and name not in TARGETS:
        raise ValueError(f"There is no target {name!r}. Choose from {', '.join(map(repr, [*TARGETS, CUDA]))}.")
    refuse(obstacle_in_host())
    cpu, runnable = torch.cpu.get_capabilities(), runnable_targets()
    name = name or runnable[0]
    if name not in runnable:
        missing = ", ".join(feature for feature in _NEEDS[name] if not cpu.get(feature))
        raise UnsupportedError(
            f"This CPU cannot run target {name!r}: it lacks {missing}. Choose from {', '.join(map(repr, runnable))}."
        )
    target = TARGETS[name]
    return replace(
        target,
        features=_bfloat16_features() if name == "avx512" else target.features,
        l1_bytes=cpu.get("l1d_cache_size") or target.l1_bytes,
        l2_bytes=cpu.get("l2_cache_size") or target.l2_bytes,
        threads=threads,
        tune=_x86_tuning() if name == runnable[0] and name != "neon" else "",
    )


def _bfloat16_features() -> str:
    """Every process resolves its target before it runs a kernel, so this is where it asks for the tiles."""
    cpu = torch.cpu.get_capabilities()
    has_amx = cpu.get("amx_tile") and cpu.get("amx_bf16") and request_tiles()
    return ",".join(name for name, has in (("+avx512bf16", cpu.get("avx512_bf16")), (AMX.feature, has_amx)) if has)


def resolve_gpu(device: torch.device | None = None, libraries: bool = True) -> Target:
    """The GPU `device`, or Triton's interpreter for the CPU. By default, the interpreter if it is switched on."""
    from firesteel.runtime.gpu.settings import settings_as_features

    interpreting = os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")
    if device is None:
        device = torch.device(CUDA if torch.cuda.is_available() and not interpreting else "cpu")
    if device.type != CUDA:
        if not interpreting:
            raise UnsupportedError(
                "target='cuda' needs tensors on an NVIDIA GPU, and these are on the CPU.\n"
                "Move them to one, or set TRITON_INTERPRET=1 to run the kernels in Triton's interpreter."
            )
        features = [INTERPRETED, *settings_as_features(), _triton_feature()]
        return gpu_target(_OLDEST_GPU, features, processors=_INTERPRETED_BLOCKS)
    if torch.version.hip:
        raise Untraceable("its tensors are on an AMD GPU, and firesteel compiles for NVIDIA's")
    if interpreting:
        raise Untraceable("TRITON_INTERPRET is set, and the interpreter takes only tensors on the CPU")
    gpu: Any = torch.cuda.get_device_properties(device)
    if (capability := 10 * gpu.major + gpu.minor) < _OLDEST_GPU:
        raise Untraceable(f"the {gpu.name} is an sm_{capability} GPU, and firesteel needs sm_{_OLDEST_GPU} or later")
    features = [*[LIBRARIES] * libraries, *settings_as_features(), _triton_feature()]
    return gpu_target(capability, features, gpu.shared_memory_per_block_optin, gpu.multi_processor_count, gpu.name)


def _triton_feature() -> str:
    """As a feature, the version is part of every key of the cache."""
    version = _triton_version()
    if version is None or tuple(map(int, version.split(".")[:2])) < _OLDEST_TRITON:
        installed = f"this is Triton {version}" if version else "it is not installed"
        raise UnsupportedError(
            f"Compiling for a GPU needs Triton {'.'.join(map(str, _OLDEST_TRITON))} or later, and {installed}.\n"
            'Install the cuda extra: pip install "firesteel[cuda]".'
        )
    return f"+triton-{version}"


@cache
def _triton_version() -> str | None:
    from importlib import metadata

    try:
        return metadata.version("triton")  # importing it takes far longer, and only the workers need it
    except metadata.PackageNotFoundError:
        pass
    try:
        import triton  # PyTorch's nightly builds install it under another name
    except ImportError:
        return None
    return str(triton.__version__)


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

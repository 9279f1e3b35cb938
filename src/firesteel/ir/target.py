"""What the compiler knows about a machine."""

from collections.abc import Iterable
from dataclasses import replace

from firesteel.ir.dtypes import BF16, I8, U8, DType
from firesteel.ir.frozen import frozen

CUDA = "cuda"
# The features of a GPU target.
INTERPRETED = "+interpreted"  # Triton's interpreter runs the kernels, so nothing is compiled
LIBRARIES = "+libraries"  # cuBLAS and cuDNN may stand in for a template
DETERMINISTIC = "+deterministic"  # writes that may meet at one address take effect in order
TF32_MATMUL, TF32_CONV = "+tf32-matmul", "+tf32-conv"


@frozen
class Dot:
    """An instruction that adds products to a vector of sums (see `cpu/dots.py`), or to a tile (`cpu/amx.py`)."""

    name: str
    feature: str  # that a target needs for it
    operands: DType | None  # None: the type of the sums
    depth: int  # steps of the sum that it does at once; with more than one, a vector's operands fill 32 bits
    rate: float  # multiply-adds a cycle, over FMA's
    fewest_lanes: int = 1
    rows: int = 1  # of sums; a tile has as many columns
    weights: DType | None = None  # the type of the right operand, if it differs
    spare: int = 0  # registers that it needs for itself
    saturates: bool = False  # unless the weight is among `Kernel.paired`
    signed: bool = False  # whether it takes the left operand's bytes less 128


FMA = Dot("fma", "", None, 1, 1)
AMX = Dot("tdpbf16ps", "+amx-bf16", BF16, 32, 16, rows=16)
VNNI, SDOT = ("+avx512vnni", "+avxvnni"), "+dotprod"  # the features for dot products of bytes
AMX_INT8 = "+amx-int8"  # and for tiles of them
AMX_BYTES = Dot("tdpbusd", AMX_INT8, U8, 64, 32, rows=16, weights=I8)
X86 = "+x86"  # a feature that every such target has, and none names
DOTS = {
    dot.name: dot
    for dot in (
        FMA,
        Dot("dpbf16ps", "+avx512bf16", BF16, 2, 2, fewest_lanes=4),
        AMX,
        AMX_BYTES,
        Dot("pmaddwd", X86, U8, 2, 1.5, fewest_lanes=4, weights=I8, spare=1),
        Dot("pmaddubsw", X86, U8, 4, 2, fewest_lanes=4, weights=I8, spare=2, saturates=True),
        Dot("sdot", SDOT, U8, 4, 4, fewest_lanes=4, weights=I8, signed=True),
        Dot("dpbusd", VNNI[0], U8, 4, 4, fewest_lanes=4, weights=I8),
        Dot("dpbusd.avx", VNNI[1], U8, 4, 4, fewest_lanes=4, weights=I8),
    )
}
AMX_MODEL = "+amx-model"  # a feature that only tests add: ordinary code stands in for the tile instructions


@frozen
class Target:
    name: str
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    l1_bytes: int = 32 << 10
    l2_bytes: int = 1 << 20
    threads: int = 1  # shapes the default schedules; the code runs on any number
    winograd: bool = True  # whether 3x3 convolutions may use Winograd's algorithm
    tune: str = ""  # the LLVM cpu whose costs guide code generation; it enables no instruction
    band_percent: int = 60  # of the threads' L2 caches, for one value of a chain that runs band by band; 0 for none

    @property
    def is_gpu(self) -> bool:
        return self.name == CUDA

    @property
    def dots(self) -> list[Dot]:
        """Those that it has for vectors."""
        return [dot for dot in DOTS.values() if dot.rows == 1 and (not dot.feature or self.has(dot.feature))]

    @property
    def wants_paired_codes(self) -> bool:
        """Whether its quickest product of bytes saturates."""
        return max(self.dots, key=lambda dot: dot.rate * (dot.weights == I8)).saturates

    def has(self, feature: str) -> bool:
        return self.triple == _X86 if feature == X86 else feature in self.features.split(",")

    def without(self, feature: str) -> "Target":
        return replace(self, features=",".join(x for x in self.features.split(",") if x != feature))

    def without_tiles(self) -> "Target":
        return self.without(AMX.feature).without(AMX_INT8)


_X86 = "x86_64-unknown-linux-gnu"
TARGETS = {
    "avx512": Target("avx512", _X86, "x86-64-v4", "", 64, 32),
    "avx2": Target("avx2", _X86, "x86-64-v3", "", 32, 16, l2_bytes=512 << 10),
    "neon": Target("neon", "aarch64-unknown-linux-gnu", "generic", "+neon", 16, 32, l1_bytes=64 << 10),
}
# What `host.py` may add to a row, in this order. A compile server accepts these and no others.
OPTIONAL_FEATURES = {"avx512": ("+avx512bf16", "+amx-bf16", VNNI[0], AMX_INT8), "avx2": (VNNI[1],), "neon": (SDOT,)}
_INTEL = ("skylake", "alderlake", "skylake-avx512", "icelake-server", "sapphirerapids")
TUNINGS = {_X86: (*_INTEL, "znver1", "znver2", "znver4", "znver5")}


def gpu_target(
    capability: int, features: Iterable[str] = (), shared_bytes: int = 0, processors: int = 108, model: str = ""
) -> Target:
    """An NVIDIA GPU, such as capability 80 for sm_80.

    `l1_bytes` is the shared memory that one block may have, `threads` counts the multiprocessors, and `tune` is
    the model's name.
    """
    shared_bytes = shared_bytes or {80: 163 << 10, 90: 227 << 10}.get(capability, 99 << 10)
    return Target(
        CUDA, "nvptx64-nvidia-cuda", f"sm_{capability}", ",".join(features), 16, 255,
        l1_bytes=shared_bytes, l2_bytes=0, threads=processors, winograd=False, tune=model,
    )  # fmt: skip

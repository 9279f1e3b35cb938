"""What the compiler knows about a machine."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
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


_X86 = "x86_64-unknown-linux-gnu"
TARGETS = {
    "avx512": Target("avx512", _X86, "x86-64-v4", "", 64, 32),
    "avx2": Target("avx2", _X86, "x86-64-v3", "", 32, 16, l2_bytes=512 << 10),
    "neon": Target("neon", "aarch64-unknown-linux-gnu", "generic", "+neon", 16, 32, l1_bytes=64 << 10),
}
# What `host.py` may add to a row. A compile server accepts these and no others.
OPTIONAL_FEATURES = {"avx512": ("+avx512bf16",)}
_INTEL = ("skylake", "alderlake", "skylake-avx512", "icelake-server", "sapphirerapids")
TUNINGS = {_X86: (*_INTEL, "znver1", "znver2", "znver4", "znver5")}

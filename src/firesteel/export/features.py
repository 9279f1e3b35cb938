"""What each target needs of a CPU, as bits in the words that the CPU or Linux reports."""

from firesteel.ir.target import SDOT, VNNI, Target

# On x86, each word is a register (eax, ebx, ecx, edx) after `cpuid` with a leaf and a subleaf. The last is XCR0,
# which says what state the operating system saves. On Arm, the only one is the auxiliary vector's `AT_HWCAP`.
CPUID_WORDS = ((1, 0, 2), (7, 0, 1), (7, 0, 2), (7, 1, 0), (0x80000001, 0, 2))
OSXSAVE = 27  # in the first word: whether XCR0 may be read
_LEAF_1, _LEAF_7_B, _LEAF_7_C, _LEAF_7_1, _EXTENDED, _XCR0 = range(6)
_HWCAP = 0

_AVX2 = {
    _LEAF_1: (0, 9, 12, 13, 19, 20, 22, 23, 26, OSXSAVE, 28, 29),  # SSE3 to SSE4.2, FMA, MOVBE, AVX, F16C and others
    _LEAF_7_B: (3, 5, 8),  # BMI1, AVX2, BMI2
    _EXTENDED: (0, 5),  # LAHF, LZCNT
    _XCR0: (1, 2),
}
_NEEDS: dict[str, list[dict[int, tuple[int, ...]]]] = {
    "avx2": [_AVX2],
    "avx512": [_AVX2, {_LEAF_7_B: (16, 17, 28, 30, 31), _XCR0: (5, 6, 7)}],  # F, DQ, CD, BW, VL
    "+avx512bf16": [{_LEAF_7_1: (5,)}],
    VNNI[0]: [{_LEAF_7_C: (11,)}],
    VNNI[1]: [{_LEAF_7_1: (4,)}],
    "neon": [{_HWCAP: (0,)}],
    "+neon": [{_HWCAP: (1,)}],
    SDOT: [{_HWCAP: (20,)}],
}


def needs_of(target: Target) -> list[int]:
    masks: dict[int, int] = {}
    for name in (target.name, *filter(None, target.features.split(","))):
        for word, bits in (pair for part in _NEEDS[name] for pair in part.items()):
            masks[word] = masks.get(word, 0) | sum(1 << bit for bit in bits)
    return [masks.get(word, 0) for word in range(1 + max(masks))]

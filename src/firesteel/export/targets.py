"""The targets of a library by name: a row of `TARGETS`, and then any of its optional features, as in "avx512+vnni"."""

from collections.abc import Sequence
from dataclasses import replace

from firesteel.ir.target import SDOT, TARGETS, VNNI, Target

BFLOAT16 = "+avx512bf16"
_FEATURES = {"avx512": {"bf16": BFLOAT16, "vnni": VNNI[0]}, "avx2": {"vnni": VNNI[1]}, "neon": {"dotprod": SDOT}}


def targets_named(names: Sequence[str]) -> list[Target]:
    """Best first, which is the order in which a library tries them."""
    if isinstance(names, str) or not isinstance(names, (tuple, list)) or not names:
        raise TypeError(f'targets must be a tuple of names, such as ("avx2", "avx512"), not {names!r}.')
    targets = {_target_named(name) for name in names}
    if len({x.triple for x in targets}) > 1:
        raise ValueError(f"One library is for one architecture, and {', '.join(names)} are not. Export each by itself.")
    return sorted(targets, key=lambda x: (x.vector_bytes, name_of(x).count("+"), x.features), reverse=True)


def _target_named(name: str) -> Target:
    row, *features = name.split("+") if isinstance(name, str) else [""]
    if row not in _FEATURES or not {*features} <= _FEATURES[row].keys():
        choices = [repr(row + x) for row, known in _FEATURES.items() for x in ("", *(f"+{word}" for word in known))]
        raise ValueError(f"There is no target {name!r} to export for. Choose from {', '.join(choices)}.")
    added = [feature for word, feature in _FEATURES[row].items() if word in features]
    return replace(TARGETS[row], features=",".join(filter(None, (TARGETS[row].features, *added))))


def name_of(target: Target) -> str:
    return "+".join([target.name, *(word for word, feature in _FEATURES[target.name].items() if target.has(feature))])

"""Whether compiled code has given what eager PyTorch gives."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch

from firesteel.ir import dtypes
from firesteel.ir.dtypes import DType
from firesteel.ir.signature import Container, NumberOutput, Pattern, Tensor
from firesteel.pytorch import containers
from firesteel.pytorch.eager import dtype_name

# Relative to the largest value. They allow for rounding in a deep network, where eager rounds at other places.
_TOLERANCES = {dtypes.BF16: 8e-2, dtypes.F16: 2e-2, dtypes.F32: 1e-3, dtypes.F64: 1e-8}
_PART = 1 << 24  # elements that are compared at once


def tolerance_for(used: Collection[DType], tf32: bool) -> float:
    """The coarsest type that a program computes with decides. TF32 has the precision of float16."""
    kinds = {*used, dtypes.F16} if tf32 and dtypes.F32 in used else used
    return max((_TOLERANCES.get(dtype, 0.0) for dtype in kinds), default=0.0)


def result_difference(pattern: Pattern, outputs: Sequence[torch.Tensor], theirs: Any, tolerance: float) -> str:
    """How our outputs differ from eager's result. Empty if they agree."""
    if isinstance(pattern, (Tensor, NumberOutput)):
        ours = outputs[pattern.position] if isinstance(pattern, Tensor) else outputs[pattern.position].item()
        return first_difference([(f"output {pattern.position}", ours, theirs)], tolerance)
    if not isinstance(pattern, Container):
        return ""
    children = containers.children_of(pattern.kind, pattern.keys, theirs) if type(theirs) is pattern.kind else None
    if children is None or len(children) != len(pattern.children):
        return "its result has other containers than eager's"
    pairs = zip(pattern.children, children, strict=True)
    return next(filter(None, (result_difference(part, outputs, child, tolerance) for part, child in pairs)), "")


def first_difference(pairs: Iterable[tuple[str, Any, Any]], tolerance: float) -> str:
    for name, ours, theirs in pairs:
        if how := _difference(_as_tensor(ours), _as_tensor(theirs), tolerance):
            return f"{name} {how}"
    return ""


def _as_tensor(x: Any) -> torch.Tensor:
    return x if isinstance(x, torch.Tensor) else torch.tensor(x, device="cpu")


def _difference(ours: torch.Tensor, theirs: torch.Tensor, tolerance: float) -> str:
    if _form(ours) != _form(theirs):
        return f"is {_form(ours)}, and eager's is {_form(theirs)}"
    if not ours.numel():
        return ""
    if not (ours.is_floating_point() or ours.is_complex()):
        # Rounding may tip an argmax or a comparison that was nearly a tie.
        wrong = int((ours != theirs).sum())
        return f"differs from eager's in {wrong} of {ours.numel()} elements" * (wrong > tolerance * ours.numel())
    tolerance = max(tolerance, _TOLERANCES.get(dtype_name(ours.real.dtype), 0.0))
    wide = torch.complex128 if ours.is_complex() else torch.float64
    error = largest = 0.0
    for a, b in zip(ours.reshape(-1).split(_PART), theirs.reshape(-1).split(_PART), strict=True):
        a, b = a.to(wide), b.to(wide)
        same = (a == b) | (a.isnan() & b.isnan())
        if not bool((same | (a.isfinite() & b.isfinite())).all()):
            return "has a NaN or an infinity that eager's lacks, or lacks one that it has"
        error = max(error, float((a - b).abs().masked_fill(same, 0).max()))
        largest = max(largest, float(b.abs().masked_fill(~b.isfinite(), 0).max()))
    return f"differs from eager's by {error:.3g}, in values of up to {largest:.3g}" * (error > tolerance * largest)


def _form(x: torch.Tensor) -> str:
    return f"{dtype_name(x.dtype)}{list(x.shape)} on {x.device}"

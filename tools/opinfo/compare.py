"""When a compiled call counts as giving eager's answer."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_flatten

# Relative and absolute. Other dtypes must be equal.
TOLERANCES = {
    torch.float64: (1e-7, 1e-7),
    torch.float32: (1e-4, 2e-5),
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (8e-3, 1e-5),
}
HALVES = (torch.float16, torch.bfloat16)


def difference(
    got: Any, want: Any, *, values: bool = True, exact: Callable[[], Any] | None = None, cancels: bool = False
) -> str | None:
    """How `got` differs from `want`, if it does. `exact` gives the answer in float64, to judge halves and sums by.

    In a sum that `cancels`, as a gradient does, the absolute tolerance grows with the tensor's largest element.
    """
    (ours, our_tree), (theirs, their_tree) = tree_flatten(got), tree_flatten(want)
    if our_tree != their_tree:
        return "the results are in other containers"
    for at, (x, y) in enumerate(zip(ours, theirs, strict=True)):
        if _form(x) != _form(y):
            return f"leaf {at} is {_form(x)}, not {_form(y)}"
        if values and not (close := _close(x, y, cancels)).all():
            if exact and (cancels or getattr(y, "dtype", None) in HALVES) and (truth := exact()) is not None:
                close |= _as_near(x, y, tree_flatten(truth)[0][at], cancels)
            if not close.all():
                return f"leaf {at} has {_dense(x)[~close][:4].tolist()} for {_dense(y)[~close][:4].tolist()}"
    if _sharing(ours) != _sharing(theirs):
        return f"memory is shared as {_sharing(ours)}, not {_sharing(theirs)}"
    return None


def _is_filled(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.layout == torch.strided and x.numel() > 0


def _form(x: Any) -> Any:
    if not isinstance(x, torch.Tensor):
        return type(x)
    strides = [step for size, step in zip(x.shape, x.stride(), strict=True) if size > 1] if _is_filled(x) else None
    return x.dtype, x.layout, tuple(x.shape), strides


def _sharing(leaves: list[Any]) -> list[tuple[int, int]]:
    """For each tensor, the first one in the same storage and the distance from it in bytes."""
    tensors = [x for x in leaves if _is_filled(x)]
    storages = [x.untyped_storage().data_ptr() for x in tensors]
    owners = [storages.index(storage) for storage in storages]
    return [(owner, x.data_ptr() - tensors[owner].data_ptr()) for x, owner in zip(tensors, owners, strict=True)]


def _dense(x: Any) -> torch.Tensor:
    if not isinstance(x, torch.Tensor):
        return torch.tensor(x, dtype=torch.float64 if isinstance(x, float) else None)
    return x.to(torch.complex64) if x.dtype == torch.complex32 else x.to_dense()


def _close(got: Any, want: Any, cancels: bool = False) -> torch.Tensor:
    if not isinstance(want, (torch.Tensor, int, float, complex)):
        return torch.tensor(True) if got == want else torch.tensor(False)
    x, y = _dense(got), _dense(want)
    if y.dtype.to_real() not in TOLERANCES:
        return x == y
    rtol, atol = TOLERANCES[y.dtype.to_real()]
    if cancels and y.numel():
        atol *= max(1, y.abs().nan_to_num(0, 0).max().item())
    wide = torch.promote_types(y.dtype, torch.float64)
    return torch.isclose(x.to(wide), y.to(wide), rtol=rtol, atol=atol, equal_nan=True)


def _as_near(got: torch.Tensor, want: torch.Tensor, truth: torch.Tensor, cancels: bool) -> torch.Tensor:
    """Which elements of a sum that `cancels` come out well is chance, so there eager's largest error counts."""
    errors = (want.double() - truth).abs()
    nearer = (got.double() - truth).abs() <= (errors.nan_to_num(0, 0).max() if cancels else errors)
    return nearer | _close(got, truth.to(want.dtype))

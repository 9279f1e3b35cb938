"""Helpers that the tests share. Eager PyTorch is the oracle."""

import copy
import ctypes
import mmap
from contextlib import contextmanager

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_structure

import firesteel

FLOAT32_TOLERANCE = {"rtol": 2e-4, "atol": 5e-5}


def assert_matches_eager(function, *args, strict=True, rtol=None, atol=None, **options):
    """Run `function` eagerly and compiled, each on its own copy of `args`, and return the compiled function."""
    compiled = firesteel.compile(function, strict=strict, **options)
    assert_calls_match(compiled, function, *args, rtol=rtol, atol=atol)
    return compiled


def assert_calls_match(compiled, function, *args, rtol=None, atol=None):
    """Compare one call of each: the results, the arguments afterwards, and which of them share memory."""
    ours, theirs = copy_arguments(args), copy_arguments(args)
    with torch.no_grad():
        with torch.random.fork_rng(devices=[]):
            want = function(*theirs)
        got = compiled(*ours)
    assert_same((ours, got), (theirs, want), rtol=rtol, atol=atol)


def assert_same(got, want, *, rtol=None, atol=None):
    """Compare containers, types, values, dtypes, strides and aliasing."""
    assert tree_structure(got) == tree_structure(want)
    for ours, theirs in zip(tree_leaves(got), tree_leaves(want), strict=True):
        if isinstance(theirs, torch.Tensor):
            torch.testing.assert_close(ours, theirs, equal_nan=True, **_tolerance(theirs, rtol, atol))
        elif isinstance(theirs, float):
            assert type(ours) is type(theirs)
            torch.testing.assert_close(ours, theirs, equal_nan=True, **_tolerance(torch.tensor(0.0), rtol, atol))
        else:
            assert type(ours) is type(theirs) and ours == theirs, f"{ours!r}, not {theirs!r}"
    assert _strides(got) == _strides(want), f"strides are {_strides(got)}, not {_strides(want)}"
    assert _owners(got) == _owners(want), f"memory is shared as {_owners(got)}, not {_owners(want)}"


def copy_arguments(args):
    """A deep copy that keeps strides, offsets, overlap between tensors and tensors that occur twice."""
    memo = {}
    return tree_map(lambda leaf: copy.deepcopy(leaf, memo) if isinstance(leaf, torch.Tensor) else leaf, args)


def fenced(tensor, at_end=True):
    """A copy whose last (or first) element lies against a page that faults when it is touched."""
    if not tensor.numel():
        return tensor
    count = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    size, page = count * tensor.element_size(), mmap.PAGESIZE
    room = -(-size // page) * page
    memory = mmap.mmap(-1, room + 2 * page)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for fence in (start, start + page + room):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence), ctypes.c_size_t(page), 0) == 0
    flat = torch.frombuffer(memory, dtype=tensor.dtype, count=count, offset=page + (room - size) * at_end)
    return flat.as_strided(tensor.shape, tensor.stride()).copy_(tensor).detach()


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _tolerance(tensor, rtol, atol):
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return {}
    if rtol is None and atol is None:
        return FLOAT32_TOLERANCE if tensor.dtype == torch.float32 else {}
    return {"rtol": rtol or 0.0, "atol": atol or 0.0}


def _filled(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and leaf.numel()]


def _strides(tree):
    return [[step for size, step in zip(t.shape, t.stride(), strict=True) if size > 1] for t in _filled(tree)]


def _owners(tree):
    addresses = [t.untyped_storage().data_ptr() for t in _filled(tree)]
    return [addresses.index(address) for address in addresses]

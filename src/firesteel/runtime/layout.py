"""Where the fields of PyTorch's tensors lie in memory, found by looking at sample tensors."""

import ctypes
import sys
from array import array
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch

from firesteel.errors import UnsupportedError
from firesteel.ir import bytecode
from firesteel.pytorch import torch_private
from firesteel.pytorch.torch_private import dispatch_keys, empty_strided_cpu, impl_address

_IMPL_WORDS, _STORAGE_WORDS, _OBJECT_WORDS = 23, 10, 13  # how far to look


class Layout(NamedTuple):
    """Offsets in bytes, then values to compare with. The entry point imports these by name."""

    tensor_impl: int
    impl_storage: int
    impl_autograd: int
    impl_counter: int
    impl_rank: int
    impl_sizes: int
    impl_offset: int
    impl_numel: int
    impl_dtype: int
    impl_keys: int
    storage_data: int
    storage_deleter: int
    storage_context: int  # what the deleter is given
    storage_bytes: int
    storage_object: int  # its `UntypedStorage`, once that has been asked for
    counter_version: int
    dense_keys: int
    optional_keys: int  # those that an inference tensor lacks
    shared_deleter: int  # that of a copy-on-write storage


def word_at(address: int) -> int:
    return ctypes.c_int64.from_address(address).value


def _words(address: int, count: int) -> list[int]:
    return (ctypes.c_int64 * count).from_address(address)[:]


def _expect(holds: bool, what: str) -> None:
    if not holds:
        raise UnsupportedError(
            f"firesteel cannot find {what} in the memory of torch {torch.__version__} on Python "
            f"{sys.version.split()[0]}. Use a version of each that this release of firesteel supports."
        )


def _offset(words: Sequence[int], value: int, what: str) -> int:
    _expect(value in words, what)
    return 8 * words.index(value)


def _impl_words(x: torch.Tensor) -> list[int]:
    return _words(impl_address(x), _IMPL_WORDS)


@cache
def layout() -> Layout:
    _verify_python()
    with torch_private.no_torch_function(), torch_private.no_torch_dispatch(), torch.inference_mode(False):
        probed = _probe()
        _verify(probed)
    return probed


def _probe() -> Layout:
    base = empty_strided_cpu((1009,), (1,), torch.float32)
    sample = base.as_strided((5, 7, 11), (101, 13, 1), 17)
    with torch.inference_mode():
        inference = empty_strided_cpu((1,), (1,), torch.float32)
    learned = empty_strided_cpu((1,), (1,), torch.float32).requires_grad_()
    words, storage = _impl_words(sample), impl_address(base.untyped_storage())
    stored = _words(storage, _STORAGE_WORDS)
    rank, numel = _offset(words, 3, "a tensor's rank"), _offset(words, 385, "a tensor's element count")
    counter = _only_set_in(base, inference, rank, "a tensor's version counter")
    data = _offset(stored, base.data_ptr(), "a storage's data")
    for _ in range(3):
        torch.autograd.graph.increment_version(base)
    versions = [word & 0xFFFFFFFF for word in _words(words[counter // 8], 3)]
    shared = torch_private.copy_on_write(base)
    return Layout(
        tensor_impl=_offset(_words(id(sample), 5), impl_address(sample), "a tensor's C++ object"),
        impl_storage=_offset(words, storage, "a tensor's storage"),
        impl_autograd=_only_set_in(learned, base, rank, "a tensor's autograd record"),
        impl_counter=counter,
        impl_rank=rank,
        impl_sizes=rank + 8,
        impl_offset=_offset(words, 17, "a tensor's offset"),
        impl_numel=numel,
        impl_dtype=numel + 8,
        impl_keys=_offset(words, dispatch_keys(sample), "a tensor's dispatch keys"),
        storage_data=data,
        storage_deleter=data + 8,
        storage_context=data + 16,
        storage_bytes=_offset(stored, 4036, "a storage's size"),
        storage_object=_offset(_words(storage, _OBJECT_WORDS), id(base.untyped_storage()), "a storage's object"),
        counter_version=8 + _offset(versions[1:], torch_private.version_of(base), "a tensor's version"),
        dense_keys=dispatch_keys(base),
        optional_keys=dispatch_keys(base) ^ dispatch_keys(inference),
        shared_deleter=word_at(impl_address(shared.untyped_storage()) + data + 8),
    )


def _only_set_in(having: torch.Tensor, lacking: torch.Tensor, before: int, what: str) -> int:
    pairs = list(zip(_impl_words(having), _impl_words(lacking), strict=True))[: before // 8]
    candidates = [8 * at for at, (one, other) in enumerate(pairs) if one and not other]
    _expect(len(candidates) == 1, what)
    return candidates[0]


def _verify(probed: Layout) -> None:
    """Read other tensors than those that were probed, in the way that the entry point does."""
    base = empty_strided_cpu((2003,), (1,), torch.int16)
    storage = impl_address(base.untyped_storage())
    for shape, strides in (((2, 3, 4, 5, 6), (400, 130, 31, 6, 1)), ((2, 3, 2, 4, 2, 5), (700, 200, 90, 21, 10, 2))):
        x, rank = base.as_strided(shape, strides, 9), len(shape)
        impl = word_at(id(x) + probed.tensor_impl)
        _expect(impl == impl_address(x) and word_at(impl + probed.impl_rank) == rank, "a tensor's rank")
        sizes = impl + probed.impl_sizes if rank == 5 else word_at(impl + probed.impl_sizes)
        _expect(_words(sizes, 2 * rank) == [*shape, *strides], "a tensor's sizes and strides")
        fields = (probed.impl_storage, probed.impl_offset, probed.impl_numel, probed.impl_keys)
        _expect(
            [word_at(impl + at) for at in fields] == [storage, 9, x.numel(), probed.dense_keys], "a tensor's fields"
        )
    codes = {
        _dtype_code(probed, empty_strided_cpu((), (), dtype)) for dtype in (torch.int16, torch.half, torch.bfloat16)
    }
    _expect(len(codes) == 3 and _dtype_code(probed, base) in codes, "a tensor's dtype")
    shared = torch_private.copy_on_write(base)
    was_shared = word_at(storage + probed.storage_deleter) == probed.shared_deleter
    stored = [base.data_ptr(), 4006]  # asking for the address ends the sharing
    _expect(was_shared and word_at(storage + probed.storage_deleter) != probed.shared_deleter, "a storage's owner")
    _expect([word_at(storage + at) for at in (probed.storage_data, probed.storage_bytes)] == stored, "a storage's data")
    _expect(word_at(storage + probed.storage_context) == stored[0], "a storage's owner")
    del shared


def _verify_python() -> None:
    marker, numbers = object(), array("q", [7, 7, 7])
    listed, pair = [marker], (None, marker)
    holds = (
        word_at(id(listed) + 8 * bytecode.TYPE_WORD) == id(list)
        and word_at(id(pair) + 8 * bytecode.LENGTH_WORD) == 2
        and word_at(id(pair) + tuple.__basicsize__ + 8) == id(marker)
        and word_at(id(numbers) + 8 * bytecode.ITEMS_WORD) == numbers.buffer_info()[0]
        and word_at(word_at(id(listed) + 8 * bytecode.ITEMS_WORD)) == id(marker)
    )
    _expect(holds, "the items of Python's containers")


def _dtype_code(fields: Layout, x: torch.Tensor) -> int:
    return word_at(impl_address(x) + fields.impl_dtype) & 0xFFFF


@cache
def dtype_code(dtype: torch.dtype) -> int:
    """What a tensor's dtype field holds."""
    return _dtype_code(layout(), empty_strided_cpu((0,), (1,), dtype))

"""What a compiled program holds, and that dropping it gives everything back."""

import gc
import weakref
from contextlib import contextmanager

import psutil
import pytest
import torch
from large_programs import numbered
from support import threads
from torch import nn

import firesteel
from firesteel.build import workers
from firesteel.ir import node
from firesteel.runtime import loader, memory


@pytest.fixture
def mappings(monkeypatch):
    """The live memory that firesteel has mapped, by its kind. The entry point, which programs share, is not in it."""
    firesteel.compile(torch.neg)(torch.ones(1))
    found = {"code": weakref.WeakSet(), "arena": weakref.WeakSet(), "weights": weakref.WeakSet()}
    make_block, make_code = memory.Block.__init__, loader.LoadedCode.__init__

    def block(self, size, huge_pages=True):
        make_block(self, size, huge_pages)
        found["arena" if huge_pages else "weights"].add(self.pages)

    def code(self, pages, addresses):
        make_code(self, pages, addresses)
        found["code"].add(pages)

    monkeypatch.setattr(memory.Block, "__init__", block)
    monkeypatch.setattr(loader.LoadedCode, "__init__", code)
    return lambda: {kind for kind, live in found.items() if live}


@contextmanager
def no_cycle_collector():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def small_model():
    return nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 64)).eval()


def test_dropping_a_program_frees_weights_code_and_arena_at_once(mappings):
    model = small_model()
    with no_cycle_collector():
        fast = firesteel.compile(model, strict=True)
        result = fast(torch.randn(64, 64))
        assert mappings() == {"code", "arena", "weights"}
        del fast
        assert not mappings()
    assert result.isfinite().all()


@torch.no_grad()
def test_resetting_the_backend_frees_weights_code_and_arena(mappings, compile_with_backend):
    model = small_model()
    compile_with_backend(model, strict=True)(torch.randn(64, 64))
    assert mappings() == {"code", "arena", "weights"}
    torch.compiler.reset()
    gc.collect()
    assert not mappings()


@pytest.mark.parametrize("dynamic", [False, True])
def test_dropping_a_program_and_its_model_frees_the_models_weights_at_once(dynamic):
    firesteel.compile(small_model(), dynamic=dynamic)(torch.randn(3, 64))  # imports may leave frames in cycles
    with no_cycle_collector():
        model = small_model()
        storage = weakref.ref(model[0].weight.untyped_storage())
        firesteel.compile(model, dynamic=dynamic)(torch.randn(3, 64))
        del model
        assert storage() is None


def _branches(x):
    return x.sin() if x.sum() > 0 else x.cos()


def _writes(x):
    return x[1:].mul_(2)


def _falls_back(x):
    return torch.linalg.qr(x * 2).R + 1


@pytest.mark.parametrize("program", [small_model(), _branches, _writes, _falls_back], ids=range(4))
@pytest.mark.parametrize("dynamic", [False, True])
@torch.no_grad()
def test_a_program_holds_no_example_no_intermediate_and_no_result(compile_with, program, dynamic):
    def large_tensors():
        gc.collect()
        alike = [x for x in gc.get_objects() if type(x) is torch.Tensor and x.shape == (77, 64)]
        return sum(x.untyped_storage().nbytes() > x.itemsize for x in alike)  # a stand-in has one element

    before, fast, x = large_tensors(), compile_with(program, dynamic=dynamic), torch.randn(77, 64)
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in (x, fast(x))]
    del x
    assert large_tensors() == before
    assert [storage() for storage in storages] == [None, None]


@pytest.mark.parametrize("program", [small_model(), _branches, _writes, _falls_back], ids=range(4))
def test_an_example_is_freed_without_the_cycle_collector(program):
    firesteel.compile(program)(torch.randn(5, 64))
    with no_cycle_collector():
        x = torch.randn(6, 64)
        storage, fast = weakref.ref(x.untyped_storage()), firesteel.compile(program, (x,))
        del x
        assert storage() is None and fast.report().variants == 1


def test_two_hundred_programs_leave_under_twenty_megabytes():
    def after(numbers):
        for number in numbers:
            model, args = numbered(number)
            firesteel.compile(model, strict=True)(*args)
        return psutil.Process().memory_info().rss

    with threads(1):
        start = after(range(5))
        assert after(range(5, 205)) - start < 20 << 20


def test_the_expressions_of_a_dropped_program_go_too():
    def program(x):
        return (x * 1234.5).softmax(-1)

    firesteel.compile(program)(torch.randn(3, 5))
    firesteel.compile(lambda x: (x * 2.5).sum(0).cumsum(0) @ x.t())(torch.randn(3, 5))  # the latest are remembered
    gc.collect()
    assert not [key for key in list(node._interned) if key[0] == "const" and "1234.5" in repr(key)]


def test_idle_workers_wait_less_than_ten_seconds():
    assert workers.shared_pool().limits.idle_seconds < 10

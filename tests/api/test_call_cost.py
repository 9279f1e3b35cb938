"""A call that reads and writes objects runs none of our Python helpers for them, and a miss ends early."""

import sys
from collections import Counter, OrderedDict

import pytest
import torch
from torch.utils._pytree import register_pytree_node

import firesteel


class Layer:
    def __init__(self, length):
        self.keys = torch.zeros(length)


class Slotted:
    __slots__ = ("keys", "scale")

    def __init__(self, length):
        self.keys = torch.zeros(length)


class Loud(list):
    def __getitem__(self, index):
        Loud.reads += 1
        return super().__getitem__(index)

    reads = 0


class Output(OrderedDict):
    def __init__(self, **items):
        super().__init__(items)
        vars(self).update(items, spare=None)


register_pytree_node(
    Output, lambda x: ([*x.values()], [*x]), lambda xs, keys: Output(**dict(zip(keys, xs, strict=True)))
)


class Cache:
    def __init__(self, kind, length, count=40):
        self.layers = [kind(length) for _ in range(count)]


def step(x, cache):
    for layer in cache.layers:
        layer.keys = torch.cat([layer.keys, x * getattr(layer, "scale", 1)])
    return Output(total=x.sum(), cache=cache)


def calls_during(function, *args):
    """The names of the Python functions that run."""
    names = Counter()

    def count(frame, event, argument):
        if event == "call":
            names[frame.f_code.co_name] += 1

    sys.setprofile(count)
    try:
        function(*args)
    finally:
        sys.setprofile(None)
    return names


def test_objects_are_read_written_and_built_without_python():
    fast, cache = firesteel.compile(step, strict=True), Cache(Layer, 2)
    for _ in range(3):
        result = fast(torch.ones(1), cache)
    assert fast.report().variants == 2
    assert set(calls_during(fast, torch.ones(1), cache)) <= {"are_apart"}
    assert cache.layers[-1].keys.tolist() == [0, 0, 1, 1, 1, 1]
    assert type(result) is Output and list(result) == ["total", "cache"]
    assert vars(result).keys() == {"total", "cache", "spare"} and result.spare is None
    assert result.total is result["total"] and result.cache is result["cache"] is cache


def test_a_variant_for_other_sizes_misses_before_its_later_guards():
    fast = firesteel.compile(step, strict=True)
    for size, length in ((3, 2), (4, 3), (1, 4), (1, 5)):
        fast(torch.ones(size), Cache(Layer, length))
    assert fast.report().variants >= 3
    assert calls_during(fast, torch.ones(1), Cache(Layer, 9))["are_apart"] == 1


def test_slots_that_come_and_go_are_followed():
    fast, cache = firesteel.compile(step, strict=True), Cache(Slotted, 2, count=2)
    fast(torch.ones(1), cache)
    cache.layers[0].scale = 3
    fast(torch.ones(1), cache)
    del cache.layers[0].scale
    fast(torch.ones(1), cache)
    assert cache.layers[0].keys.tolist() == [0, 0, 1, 3, 1]


def test_guards_do_not_run_the_methods_of_a_subclass():
    fast, cache = firesteel.compile(step, strict=True, dynamic=True), Cache(Layer, 2, count=2)
    cache.layers = Loud(cache.layers)
    for _ in range(3):
        fast(torch.ones(1), cache)
    assert Loud.reads == 0 and len(cache.layers.pop().keys) == 5


@pytest.mark.parametrize("extra", [5, [1]], ids=["plain", "object"])
def test_a_result_has_eagers_items(extra):
    def program(x):
        return Output(first=x + 1, rest=(x * 2, None), extra=extra)

    got, want = firesteel.compile(program, strict=True)(torch.ones(2)), program(torch.ones(2))
    assert repr(got) == repr(want) and repr(vars(got)) == repr(vars(want)) and got.rest is got["rest"]

"""Which calls a variant answers, and which it passes on."""

from collections import OrderedDict, namedtuple

import pytest
import torch
from support import assert_same
from variants import MISS, variant_of

Pair = namedtuple("Pair", "left right")


def double(x):
    return x * 2


def resized_to_nothing():
    x = torch.ones(3, 4)
    x.untyped_storage().resize_(0)
    return x


class Subclass(torch.Tensor):
    pass


OTHER_TENSORS = {
    "dtype": lambda: torch.ones(3, 4, dtype=torch.int32),
    "shape": lambda: torch.ones(2, 4),
    "rank": lambda: torch.ones(3, 4, 1),
    "strides": lambda: torch.ones(4, 3).t(),
    "device": lambda: torch.ones(3, 4, device="meta"),
    "sparse": lambda: torch.ones(3, 4).to_sparse(),
    "negative bit": lambda: torch._neg_view(torch.ones(3, 4)),
    "no memory": lambda: torch._efficientzerotensor((3, 4)),
    "resized storage": resized_to_nothing,
    "subclass": lambda: torch.ones(3, 4).as_subclass(Subclass),
    "requires grad": lambda: torch.ones(3, 4, requires_grad=True),
    "result that requires grad": lambda: torch.ones(3, 4, requires_grad=True) + 1,
    "no tensor": lambda: 1.5,
}


@pytest.mark.parametrize("kind", OTHER_TENSORS)
def test_another_kind_of_tensor_is_a_miss(kind):
    assert variant_of(double, torch.ones(3, 4)).function(OTHER_TENSORS[kind]()) is MISS


def test_offsets_parameters_and_inference_tensors_are_accepted():
    function = variant_of(double, torch.ones(3, 4)).function
    with torch.inference_mode():
        inference = torch.randn(3, 4)
    for x in (torch.randn(5, 4)[2:], torch.nn.Parameter(torch.randn(3, 4)), inference, torch.randn(3, 4)._lazy_clone()):
        with torch.no_grad():
            assert_same(function(x), x * 2)


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3, 2, 3, 2), (2, 3, 2, 3, 2, 3, 2)])
def test_every_rank_is_read(shape):
    x = torch.randn(shape)
    function = variant_of(double, x).function
    assert_same(function(x), x * 2)
    assert function(torch.randn(*shape[:-1], 5)) is MISS


def test_a_stride_along_a_size_of_one_is_ignored():
    x = torch.randn(4).as_strided((1, 4), (99, 1))
    assert_same(variant_of(double, torch.ones(1, 4)).function(x), x * 2)


def test_a_miss_passes_on_the_same_arguments():
    variant, x = variant_of(double, torch.ones(3)), torch.ones(3)
    variant.on_miss = lambda *args, **kwargs: (args, kwargs)
    assert variant.function(x, 2, key=3) == ((x, 2), {"key": 3})
    assert variant.function(x=x) == ((), {"x": x})
    assert variant.function() == ((), {})


def test_keywords_and_plain_values_select_the_variant():
    x = torch.randn(3)
    function = variant_of(lambda x, n, scale, name: x * n * scale, x, 2, scale=0.0, name="a b").function
    assert_same(function(x, 2, scale=float("0"), name=" ".join("ab")), x * 0.0)
    for n, scale, name in ((3, 0.0, "a b"), (2.0, 0.0, "a b"), (2, -0.0, "a b"), (2, 0, "a b"), (2, 0.0, "c")):
        assert function(x, n, scale=scale, name=name) is MISS
    assert function(x, 2, scale=0.0, other="a b") is MISS
    assert function(x, 2) is MISS


def test_containers_are_matched_and_built():
    def shuffle(pair, items, table, ordered):
        total = pair.left + pair.right + items[0] + table["a"] + ordered["b"]
        return Pair(total, total), [total + 1, None], {"c": 1.5, "d": total * 2}, {3: total - 1}, total.max(0)

    def arguments(**changes):
        a, b, c, d, e = torch.randn(5, 4)
        given = {"pair": Pair(a, b), "items": [c], "table": {"a": d}, "ordered": OrderedDict(b=e)}
        return list((given | changes).values())

    function, given, x = variant_of(shuffle, *arguments()).function, arguments(), torch.ones(4)
    assert_same(function(*given), shuffle(*given))
    changes = [("pair", (x, x + 1)), ("items", []), ("items", (x,)), ("table", {"z": x}), ("ordered", OrderedDict(z=x))]
    for name, other in changes:
        assert function(*arguments(**{name: other})) is MISS


def test_whether_two_arguments_are_one_object_selects_the_variant():
    def compare(x, y):
        return x + 1 if x is y else x - y

    x, y = torch.randn(3), torch.randn(3)
    assert variant_of(compare, x, y).function(x, x) is MISS
    assert variant_of(compare, x, x).function(x, y) is MISS


def test_symbolic_sizes_are_bound_and_conditions_checked():
    def program(x, y, n):
        return (x[: x.shape[0] // 2] + y * n).sum(0) if x.shape[0] % 3 else x, x.shape[0] % 3 + n

    function = variant_of(program, torch.randn(8, 5), torch.randn(5), 7, dynamic=True).function
    for rows, columns, n in ((8, 5, 7), (13, 9, 2), (1000, 70, 40)):
        given = torch.randn(rows, columns), torch.randn(columns), n
        assert_same(function(*given), program(*given), rtol=1e-4, atol=1e-3)
    for rows, columns, length, n in ((9, 5, 5, 7), (8, 5, 6, 7), (8, 1, 1, 7), (8, 5, 5, 1 << 70), (8, 5, 5, 7.0)):
        assert function(torch.randn(rows, columns), torch.randn(length), n) is MISS


def test_the_default_dtype_autocast_and_forward_gradients_select_the_variant():
    x = torch.ones(3)
    function = variant_of(double, x).function
    with torch.autocast("cpu"):
        assert function(x) is MISS
        under_autocast = variant_of(double, x).function
        assert_same(under_autocast(x), x * 2)
    with torch.autocast("cpu", dtype=torch.float16):
        assert under_autocast(x) is MISS
    with torch.autograd.forward_ad.dual_level():
        assert function(x) is MISS
    torch.set_default_dtype(torch.float64)
    try:
        assert function(x) is MISS
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same(function(x), x * 2)


@pytest.mark.parametrize("tags", [True, False])
@torch.no_grad()
def test_state_is_checked_with_and_without_dict_tags(tags, monkeypatch):
    if not tags:
        monkeypatch.setattr("firesteel.runtime.watchpoints.DICT_TAGS", False)
    model, x = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Dropout()).eval(), torch.randn(4)
    function = variant_of(model, x).function
    model[1].unrelated = 1
    assert_same(function(x), model(x))
    assert model.train() and function(x) is MISS
    assert_same(model.eval()(x), function(x))

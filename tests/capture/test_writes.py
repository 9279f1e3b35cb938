import pytest
import torch
from support import assert_calls_match, assert_matches_eager
from tracing import node_kinds, traced

import firesteel
from firesteel.capture.result import Untraceable
from firesteel.ir.graph import operands_of, overwritten_by


def view_taken_before_a_write(x):
    y = x + 1
    row = y[1]
    y.mul_(2)
    row.add_(1)
    return row, y


def to_and_dropout_alias(x):
    torch.dropout(x.to(torch.float32).contiguous(), 0.5, False).add_(1)
    return x.to(torch.float64).add_(1), x.to(torch.float32, copy=True).add_(1)


def layout_changed_in_place(x):
    y = x * 2
    flat = y.view(-1)
    y.t_().unsqueeze_(0)
    y[0, 0] = 7.0
    return y, flat, y.shape[1]


def out_forms(x):
    grown, wide = torch.empty(0), torch.empty(5, 3, dtype=torch.float64)
    torch.sin(x, out=grown)
    torch.add(x, 1, out=wide)
    torch.mul(grown[0], 2, out=x[1])
    return grown, wide, grown.shape[0]


def constant_written_twice(x):
    table = torch.tensor([1.0, 2.0, 3.0])
    table[0] = 5.0
    table += x[0]
    return table


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.t()[1:].mul_(2),
        lambda x: (x, x.detach(), x[1], x.t()),
        lambda x: x.data.pow_(2),
        lambda x: x.gt_(0).long().__ior__(2),
        lambda x: x.index_add_(0, torch.tensor([1, 0, 3, 2, 4]), x.flip(0)),
        view_taken_before_a_write,
        to_and_dropout_alias,
        layout_changed_in_place,
        out_forms,
        constant_written_twice,
    ],
)
def test_views_and_writes_match_eager(function):
    x = torch.randn(5, 3)
    assert_calls_match(assert_matches_eager(function, x), function, x)


def test_no_node_reads_what_was_overwritten():
    gone = set()
    for node in traced(view_taken_before_a_write, torch.randn(5, 3)).lower().nodes:
        assert gone.isdisjoint(operands_of(node))
        gone.update(old for old, _ in overwritten_by(node))
    assert gone


def test_replacing_a_whole_intermediate_needs_no_write():
    assert node_kinds(lambda x: (x + 1).relu_(), torch.randn(4)) == ["Map", "Map"]


def test_indexed_write_to_an_argument_copies_nothing():
    def update(cache, at, row):
        cache[at] = row

    assert "Map" not in node_kinds(update, torch.randn(100, 8), torch.tensor([3]), torch.randn(8))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.long().add_(0.5), "can't be cast"),
        (lambda x: x[0].add_(x + 1), "doesn't match the broadcast shape"),
        (lambda x: x[0].expand(2, 3).add_(1), "more than one element"),
        (lambda x: x[1:].add_(x[:-1]), "single memory location"),
    ],
)
def test_bad_write_raises_as_eager_does(function, message):
    with pytest.raises(RuntimeError, match=message):
        traced(function, torch.randn(5, 3))


def test_reshaping_an_argument_in_place_is_refused():
    with pytest.raises(Untraceable, match="changes the shape of an argument"):
        traced(lambda x: x.t_(), torch.randn(5, 3))


def test_overlapping_arguments_are_anchored_only_if_one_is_written():
    def update(a, b):
        return a.add_(1), a * b, b

    row = torch.randn(9)
    assert [spec.anchor for spec in traced(torch.mul, row[2:], row[:-2]).signature.inputs] == [None, None]
    assert [spec.anchor for spec in traced(update, row[2:], row[:-2]).signature.inputs] == [(0, 0), (0, 8)]
    assert_matches_eager(update, row[2:], row[:-2])


def test_argument_that_overlaps_a_held_tensor_sees_its_writes():
    held = torch.zeros(4)
    assert firesteel.compile(lambda x: held.add_(1).sum() + x, strict=True)(held[:2]).tolist() == [5.0, 5.0]


@pytest.mark.filterwarnings("ignore::firesteel.FallbackWarning")
@pytest.mark.parametrize("take", [torch.as_strided, torch.as_strided_copy])
def test_explicit_storage_offset_holds_for_an_argument_that_starts_elsewhere(take):
    def window(x):
        return take(x, (3, 2), (2, 1), 4) * 2

    compiled, storage = firesteel.compile(window), torch.arange(30.0)
    for x in (storage[:12], storage[2:14], storage[:12]):
        assert torch.equal(compiled(x), window(x))

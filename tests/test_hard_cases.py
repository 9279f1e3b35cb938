"""Programs that compilers get wrong, call by call against eager, through both entry points."""

import pytest
import torch
from hard_case_runs import CASES, assert_case_matches_eager
from support import assert_calls_match

import firesteel


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_case_matches_eager(case, compile_with):
    assert_case_matches_eager(case, compile_with)


def test_branch_on_a_mask_has_one_variant_for_each_outcome():
    def masked(x, mask):
        return x.softmax(-1) if mask.all() else x.masked_fill(~mask, -9.0).softmax(-1)

    compiled = firesteel.compile(masked, strict=True)
    for kept in (5, 3, 5, 1):
        assert_calls_match(compiled, masked, torch.randn(2, 5), torch.arange(5) < kept)
    assert compiled.report().variants == 2


@pytest.mark.filterwarnings("ignore::firesteel.FallbackWarning")
def test_tensor_made_from_a_list_of_tensors_follows_the_argument():
    def gathered(x):
        return torch.tensor([x.sum(), x.max()]) + 1

    compiled = firesteel.compile(gathered)
    for _ in range(2):
        assert_calls_match(compiled, gathered, torch.randn(5))

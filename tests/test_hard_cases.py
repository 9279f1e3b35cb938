"""Programs that compilers get wrong, call by call against eager, through both entry points."""

import inspect

import hard_cases
import pytest
import torch
from support import assert_calls_match, assert_same

import firesteel

CASES = [case for name, case in vars(hard_cases).items() if inspect.isfunction(case) and not name.startswith("_")]
MAY_FALL_BACK = {hard_cases.random_draws_are_independent}


def built(case):
    torch.manual_seed(0)
    return case()


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
@torch.no_grad()
def test_case_matches_eager(case, compile_with):
    (eager, eager_calls), (program, calls) = built(case), built(case)
    compiled = compile_with(program, strict=case not in MAY_FALL_BACK)
    results = []
    for eager_args, args in zip(eager_calls, calls, strict=True):
        try:
            want = eager(*eager_args)
        except (IndexError, RuntimeError) as expected:
            with pytest.raises(type(expected)) as raised:
                compiled(*args)
            assert raised.type is type(expected)
            continue
        got = compiled(*args)
        assert_same((args, got), (eager_args, want))
        results.append((got, want))
    for got, want in results:  # later calls have left them alone
        assert_same(got, want)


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

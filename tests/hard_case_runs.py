"""Running one of `hard_cases`, call by call against eager."""

import inspect

import hard_cases
import pytest
import torch
from support import assert_same

CASES = [case for name, case in vars(hard_cases).items() if inspect.isfunction(case) and not name.startswith("_")]
MAY_FALL_BACK = {hard_cases.random_draws_are_independent}


def built(case):
    torch.manual_seed(0)
    return case()


@torch.no_grad()
def assert_case_matches_eager(case, compile_with):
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

import pytest
import torch
from plans import on_each_target
from support import assert_matches_eager


@on_each_target
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_casts_round_to_even_and_need_no_library(target, dtype):
    halves = torch.arange(-(1 << 15), 1 << 15).short().view(dtype)
    ties = (halves[1:].double() + halves[:-1].double()).div(2).float()
    assert_matches_eager(lambda x, y: (x.to(dtype), y.float()), ties, halves, rtol=0, atol=0, target=target)

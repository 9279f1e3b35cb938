import math

import pytest
import torch

from firesteel.bench.measure import difference, rms_error

NAN, INF = math.nan, math.inf


@pytest.mark.parametrize(
    ("got", "want", "expected"),
    [
        ([1.0, -5.0], [1.0, -4.0], 0.25),
        ([NAN, INF, 3.0], [NAN, INF, 2.0], 0.5),
        ([NAN, 1.0], [1.0, 1.0], INF),
        ([-INF], [INF], INF),
        ([0.5], [0.0], 0.5),
        ([1.0], [1.0, 1.0], INF),
        ([1], [1.0], INF),
        ([], [], 0.0),
    ],
)
def test_difference_is_relative_to_the_largest_finite_output(got, want, expected):
    assert difference({"x": [torch.tensor(got)]}, {"x": [torch.tensor(want)]}) == expected


def test_the_rms_error_pools_the_floating_point_outputs():
    want = [torch.tensor([3.0, -INF]), torch.tensor([4.0]), torch.tensor([100])]
    assert rms_error([torch.tensor([3.0, -INF]), torch.tensor([5.0]), torch.tensor([7])], want) == pytest.approx(0.2)
    assert rms_error([torch.tensor([NAN, -INF]), *want[1:]], want) == INF

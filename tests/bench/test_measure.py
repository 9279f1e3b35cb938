import math

import pytest
import torch

from firesteel.bench.measure import difference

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

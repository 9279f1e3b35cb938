import pytest
import torch

from firesteel.runtime.gpu.comparison import first_difference, tolerance_for

NAN, INF = float("nan"), float("inf")


def difference(ours, theirs, tolerance=1e-3):
    return first_difference([("output 0", torch.as_tensor(ours), torch.as_tensor(theirs))], tolerance)


def test_rounding_and_equal_special_values_are_no_difference():
    assert difference([100.01, 0.01, NAN, -INF], [100.0, 0.0, NAN, -INF]) == ""
    assert difference([1j], [1j]) == difference([], []) == ""


@pytest.mark.parametrize("ours", [[1.1, INF], [NAN, INF], [1.0, -INF], [1.0, 1e30], [1.0], [1, 2]])
def test_a_difference_is_not_hidden_by_an_infinity(ours):
    assert difference(ours, [1.0, INF]).startswith("output 0 ")


def test_a_few_integers_may_differ_only_where_floats_led_to_them():
    ours, theirs = torch.arange(100), torch.arange(100).clamp(min=1)
    assert difference(ours, theirs, tolerance_for({"float16", "int64"}, False)) == ""
    assert "1 of 100" in difference(ours, theirs, tolerance_for({"int64"}, True))


def test_tf32_has_the_tolerance_of_float16():
    assert tolerance_for({"float32"}, False) < tolerance_for({"float32"}, True) == tolerance_for({"float16"}, False)

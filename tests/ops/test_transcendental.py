import torch
from operands import assert_each_matches, each_dtype, edge_pairs, edges

NAMES = (
    "sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh "
    "erf erfc lgamma sigmoid deg2rad rad2deg sinc logit"
)


@each_dtype([torch.float32, torch.float64, torch.bfloat16])
def test_functions_of_edge_values(dtype):
    assert_each_matches([getattr(torch, name) for name in NAMES.split()], edges(dtype))


def test_integers_and_bools_give_floats():
    assert_each_matches([lambda x: (x.sqrt(), x.exp(), (x > 0).sin(), x.atan2(x + 1))], torch.arange(-3, 9))


@each_dtype([torch.float32, torch.float64])
def test_functions_of_two_edge_values(dtype):
    functions = [torch.atan2, torch.hypot, torch.xlogy, torch.special.xlog1py, torch.logaddexp, torch.logaddexp2]
    assert_each_matches([*functions, lambda a, b: (torch.special.entr(a), a.logit(0.1))], *edge_pairs(dtype))


@each_dtype([torch.float32, torch.float64])
def test_special_functions(dtype):
    near_one = 1 - torch.logspace(-1, -7, 13, dtype=dtype)
    x = torch.cat([edges(dtype), near_one, -near_one, torch.logspace(-9, 3, 25, dtype=dtype), torch.randn(99) / 2])
    tolerance = 1e-5 if dtype == torch.float32 else 1e-9
    assert_each_matches(
        [torch.erfinv, lambda x: (x.abs().digamma(), (x - 0.3).digamma())], x, rtol=tolerance, atol=tolerance
    )

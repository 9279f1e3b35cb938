"""The elementary functions against references of higher precision: evaluated in numpy, and compiled."""

import ctypes
import functools
import itertools
import math
import operator
import re
from pathlib import Path

import mpmath
import numpy as np
import pytest
import torch

import firesteel
from firesteel.ir import elementary, scalar
from firesteel.ir.node import walk

DTYPES = ("float32", "float64")
LIBM = ctypes.CDLL("libm.so.6")
SAMPLES = 1500  # for each range of each function


def documented_bounds():
    text = (Path(__file__).parents[2] / "docs/accuracy.md").read_text()
    rows = re.findall(r"^\| (`.*`) \| ([\d.]+) \| ([\d.]+) \|", text, re.MULTILINE)
    return {
        (name, dtype): float(bound)
        for names, *bounds in rows
        for name in re.findall(r"`(\w+)`", names)
        for dtype, bound in zip(DTYPES, bounds, strict=True)
    }


# An evaluator of scalar expressions


def in_c(name, *arrays):
    function = LIBM[name]
    function.restype = np.ctypeslib.as_ctypes_type(arrays[0].dtype)
    function.argtypes = [function.restype] * len(arrays)
    columns = [array.tolist() for array in np.broadcast_arrays(*arrays)]
    return np.array(list(map(function, *columns)), arrays[0].dtype)


def fused(a, b, c):
    """PyTorch's CPU kernels promise no single rounding, and numpy has no such operation."""
    if a.dtype == np.float32:
        return (a.astype(np.float64) * b + c).astype(np.float32)
    return in_c("fma", a, b, c)


PRIMITIVES = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor", "eq", "lt", "le")},
    **{name: getattr(np, name) for name in ("where", "sqrt", "floor", "trunc", "copysign")},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert, "shl": np.left_shift, "shr": np.right_shift},
    "div": np.divide,
    "fma": fused,
    "libm": lambda name, rare, quick, *operands: np.where(rare, in_c(name, *operands), quick),
}


def expansion(name, dtype, count):
    operands = [scalar.load(at, dtype, 0) for at in range(count)]
    return elementary.expand(name, operands)


def evaluated(name, *arrays):
    root, values = expansion(name, arrays[0].dtype.name, len(arrays)), {}
    for node in walk([root]):
        args = [values.get(arg, arg) for arg in node.args]
        if node.op == "load":
            value = arrays[args[0]]
        elif node.op == "const":
            value = np.array([node.value], node.dtype)
        elif node.op in ("cast", "bitcast"):
            value = args[0].astype(node.dtype) if node.op == "cast" else args[0].view(node.dtype)
        else:
            value = PRIMITIVES[node.op](*args)
        assert value.dtype == node.dtype
        values[node] = value
    return values[root]


def in_torch(name):
    return torch.nn.functional.gelu if name == "gelu" else getattr(torch, name)


def compiled(target, name, *arrays):
    function = in_torch(name)
    fast = firesteel.compile(lambda *operands: function(*operands), strict=True, target=target)
    return fast(*map(torch.from_numpy, arrays)).numpy()


# References


def normal_cdf(x):
    return mpmath.ncdf(min(max(x, -50), 50))


IN_MPMATH = {
    "erf": lambda x: mpmath.erf(min(max(x, -30), 30)),
    "erfc": lambda x: mpmath.erfc(min(max(x, -30), 30)),
    "gelu": lambda x: x * normal_cdf(x) if x > -50 else -0.0,
    "lgamma": lambda x: mpmath.loggamma(x).real,
}
IN_NUMPY = {
    **{name: getattr(np, "arc" + name[1:]) for name in ("asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh")},
    "pow": np.power,
    "exp_of_nonpositive": np.exp,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}


def reference(name, *arrays):
    """The result in a wider type, with PyTorch's float64 answer wherever a zero or an infinity is involved."""
    if name == "nextafter":
        return np.nextafter(*arrays)
    if name not in IN_MPMATH:
        return (IN_NUMPY.get(name) or getattr(np, name))(*(array.astype(np.longdouble) for array in arrays))
    (x,) = arrays
    want = in_torch(name)(torch.from_numpy(x).double()).numpy().astype(np.longdouble)
    if x.dtype == np.float64:
        with mpmath.workprec(80):
            for at in np.flatnonzero(np.isfinite(want) & np.isfinite(x) & (want != 0)):
                want[at] = np.longdouble(str(IN_MPMATH[name](mpmath.mpf(x[at]))))
    return want


def errors(name, got, want, x):
    """In units in the last place. A wrong NaN, infinity or sign of zero is infinitely far off."""
    info, rounded = np.finfo(got.dtype), want.astype(got.dtype)
    size = np.abs(want)
    if name == "gelu":
        size = np.maximum(size, np.abs(x) / 10)
    unit = np.ldexp(np.longdouble(1), np.frexp(np.clip(size, info.tiny, info.max))[1] - 1 - info.nmant)
    error = np.abs(got - want) / unit
    if name in ("sigmoid", "exp_of_nonpositive"):
        error[(got == 0) & (size < info.tiny)] = 0
    error[(got == rounded) & ~np.isfinite(got) | np.isnan(got) & np.isnan(want)] = 0
    error[np.isnan(error) | (np.signbit(got) != np.signbit(want)) & ~np.isnan(want)] = np.inf
    return error


# Arguments


def special_values(dtype):
    info = np.finfo(dtype)
    edges = np.array([0.5, 1, 2, info.tiny, math.log(info.max), math.log(info.max) + math.log(2)], dtype)
    values = [0, np.inf, np.nan, info.max, info.max / 1.5, info.smallest_subnormal, 3 * info.smallest_subnormal, 3, 8]
    values += [
        2.0**info.nmant + 1,
        2.0 ** (info.nmant + 1) - 1,
        *edges,
        *np.nextafter(edges, 0),
        *np.nextafter(edges, 1e4),
    ]
    values = np.array(values, dtype)
    return np.concatenate([values, -values])


def arguments(name, dtype, samples):
    random, info = np.random.default_rng(0), np.finfo(dtype)
    reach = -1.02 * math.log(info.smallest_subnormal)

    def spread():
        any_bits = np.frombuffer(random.bytes(samples * info.bits // 8), dtype)
        near_one = 1 + random.normal(size=samples) * 10 ** random.uniform(-8, 0, samples)
        sizes = random.choice([-1, 1], samples) * 2 ** random.uniform(-30, 45, samples)
        ranges = [random.uniform(-end, end, samples) for end in (1, 3, 9, 30, reach)]
        return np.concatenate([any_bits + 0, near_one, sizes, *ranges], dtype=dtype)

    x, special = spread(), special_values(dtype)
    if scalar.FUNCTIONS.get(name, 1) == 1:
        right_angles = (random.integers(1, 100_000, samples // 8) * (math.pi / 2)).astype(dtype)
        x = np.concatenate([x, special, right_angles])
        return [-np.abs(x) if name == "exp_of_nonpositive" else x]
    y = spread()
    pairs = [(x, y), (x, random.permutation(y)), np.array(list(itertools.product(special, special))).T]
    if name == "pow":
        pairs += [(np.abs(x), random.uniform(-reach, reach, len(x)) / np.log(np.abs(x))), (x, np.round(y))]
    if name == "fmod":
        pairs.append((y * np.round(random.permutation(x)), y))
    return [np.concatenate(column, dtype=dtype) for column in zip(*pairs, strict=True)]


@functools.cache
def case(name, dtype, samples=SAMPLES):
    arrays = arguments(name, dtype, samples // 4 if name in IN_MPMATH or name == "pow" else samples)
    return arrays, reference(name, *arrays)


# Tests

pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
    pytest.mark.skipif(np.finfo(np.longdouble).nmant < 63, reason="the references need a long double"),
]


def assert_within_bound(run, name, dtype):
    arrays, want = case(name, dtype)
    got = run(name, *arrays)
    error = errors(name, got, want, arrays[0])
    at = error.argmax()
    assert error[at] <= documented_bounds()[name, dtype], f"{got[at]!r}, not {want[at]}, at {[a[at] for a in arrays]}"


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", scalar.FUNCTIONS)
def test_expansion_is_within_its_documented_bound(name, dtype):
    assert_within_bound(evaluated, name, dtype)


@pytest.mark.parametrize("target", ["avx512", "avx2"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", [name for name in scalar.FUNCTIONS if name != "exp_of_nonpositive"])  # no operator
def test_compiled_function_is_within_its_documented_bound(name, dtype, target):
    if torch.backends.cpu.get_cpu_capability().lower() not in (target, "avx512"):
        pytest.skip(f"the host cannot run {target}")
    assert_within_bound(functools.partial(compiled, target), name, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_exp_of_nonpositive_reaches_zero(dtype):
    assert evaluated("exp_of_nonpositive", np.array([0, -np.inf, -1e4], dtype)).tolist() == [1, 0, 0]


@pytest.mark.parametrize("dtype", DTYPES)
def test_results_that_a_float_can_hold_are_exact(dtype):
    def results(name, *operands):
        return evaluated(name, *(np.array(operand, dtype) for operand in operands)).tolist()

    info = np.finfo(dtype)
    exponents = list(range(info.minexp - info.nmant, info.maxexp))
    assert results("exp2", exponents) == [2.0**n for n in exponents]
    assert results("log2", [2.0**n for n in exponents]) == exponents
    assert results("log10", [10.0**n for n in range(-20, 21)]) == list(range(-20, 21))
    powers = [(base, n) for base in range(-100, 101) for n in range(54) if abs(base**n) <= 2 << info.nmant]
    assert results("pow", *zip(*powers, strict=True)) == [base**n for base, n in powers]
    assert results("pow", [n * n for n in range(2000)], [0.5] * 2000) == list(range(2000))
    assert results("hypot", [3, 5, 8], [4, 12, 15]) == [5, 13, 17]
    assert results("lgamma", [1, 2]) == [0, 0]
    for name, at_zero in {"exp": 1, "cos": 1, "cosh": 1, "erfc": 1, "sigmoid": 0.5}.items():
        assert results(name, [0]) == [at_zero], name


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["tanh", "erf", "sigmoid"])
def test_saturating_functions_reach_one_and_never_pass_it(name, dtype):
    assert evaluated(name, np.linspace(2, 40, 20_000, dtype=dtype)).max() == 1
    assert (evaluated(name, np.array([40, 1e30, np.inf], dtype)) == 1).all()

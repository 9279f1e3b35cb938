"""Fit the polynomials of `firesteel.ir.elementary`, and write its `coefficients.py`.

Run `python tools/fit_polynomials.py`. It prints each fit's largest weighted error, in units of the
format's rounding error. The coefficients are rounded one at a time, and the rest refitted to make up for it.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import mpmath as mp
import numpy as np

mp.mp.dps = 60
OUTPUT = Path(__file__).parents[1] / "src/firesteel/ir/elementary/coefficients.py"
POINTS = 500


class Fit(NamedTuple):
    """`target` on an interval. An error in it, times `weight`, is a relative error in the final result."""

    form: str
    start: float
    stop: float
    terms: dict[str, int]
    target: Callable
    weight: Callable


def odd(form, function, stop, terms, slope=1):
    """`function(x) = slope x + x^3 P(x^2)`, up to `x = stop`."""
    return Fit(
        form,
        0,
        stop**2,
        terms,
        lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - slope) / z,
        lambda z: z * mp.sqrt(z) / function(mp.sqrt(z)),
    )


def both(single, double):
    return {"float32": single, "float64": double}


def twice_atanh(s):
    return 2 * mp.atanh(s)


def scaled_erfc(t, centre):
    a = centre * (1 + t) / (1 - t)
    return mp.erfc(a) * mp.exp(a * a) * (1 + 2 * a)


def erfc_fit(dtype, centre, stop, terms):
    return Fit(
        f"erfc(a) exp(a^2) (1 + 2a) = 1 + P((a - {centre}) / (a + {centre}))",
        -1,
        (stop - centre) / (stop + centre),
        {dtype: terms},
        lambda t: scaled_erfc(t, centre) - 1,
        lambda t: 1 / scaled_erfc(t, centre),
    )


def stirling_rest(x):
    return mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2


HALF_LN2 = 0.3467
LOG_RATIO = 0.1716  # the largest (m - 1) / (m + 1) for m within a factor sqrt(2) of 1
QUARTER_PI = 0.8  # with room for the rounding of a large quotient

FITS = {
    "EXP": Fit(
        "exp(r) = 1 + r P(r)", -HALF_LN2, HALF_LN2, both(5, 11), lambda r: mp.expm1(r) / r, lambda r: r / mp.exp(r)
    ),
    "EXP2": Fit("2^r = 1 + r P(r)", -0.5, 0.5, both(5, 11), lambda r: (2**r - 1) / r, lambda r: r / 2**r),
    "EXP2_SHORT": Fit(
        "2^r = 1 + r P(r), for float32 results", -0.5, 0.5, {"float64": 7}, lambda r: (2**r - 1) / r, lambda r: r / 2**r
    ),
    "EXPM1": Fit(
        "expm1(r) = r + r^2 P(r)",
        -HALF_LN2,
        HALF_LN2,
        both(5, 11),
        lambda r: (mp.expm1(r) - r) / r**2,
        lambda r: r**2 / mp.expm1(r),
    ),
    "TANH": odd("tanh(r) = r + r^3 P(r^2)", mp.tanh, HALF_LN2 / 2, both(2, 6)),
    "LOG1P": Fit(
        "log1p(f) = f + f^2 P(f)",
        -0.293,
        0.4143,
        {"float32": 8},
        lambda f: (mp.log1p(f) - f) / f**2,
        lambda f: f**2 / mp.log1p(f),
    ),
    "LOG": odd("2 atanh(s) = 2s + s^3 P(s^2)", twice_atanh, LOG_RATIO, {"float64": 7}, slope=2),
    "LOG_SHORT": odd("the same, for float32 results", twice_atanh, LOG_RATIO, {"float64": 4}, slope=2),
    "LOG_LONG": Fit(
        "2 atanh(s) = 2s + 2s^3 / 3 + s^5 P(s^2)",
        0,
        LOG_RATIO**2,
        {"float64": 7},
        lambda z: (twice_atanh(mp.sqrt(z)) / mp.sqrt(z) - 2 - 2 * z / 3) / z**2,
        lambda z: z**2 / 2,
    ),
    "SIN": odd("sin(r) = r + r^3 P(r^2)", mp.sin, QUARTER_PI, both(3, 6)),
    "COS": Fit(
        "cos(r) = 1 + r^2 P(r^2)",
        0,
        QUARTER_PI**2,
        both(4, 7),
        lambda z: (mp.cos(mp.sqrt(z)) - 1) / z,
        lambda z: z / mp.cos(mp.sqrt(z)),
    ),
    "ASIN": odd("asin(s) = s + s^3 P(s^2)", mp.asin, 0.5, both(5, 12)),
    "ATAN": odd("atan(t) = t + t^3 P(t^2)", mp.atan, 0.5, both(5, 12)),
    "ERF": Fit(
        "erf(x) = x + x P(x^2)",
        0,
        1,
        {"float64": 12},
        lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1,
        lambda z: mp.sqrt(z) / mp.erf(mp.sqrt(z)),
    ),
    "ERF_AS_TANH": Fit(
        "erf(x) = tanh(x + x P(x^2))",
        0,
        16,
        {"float32": 7},
        lambda z: mp.atanh(mp.erf(mp.sqrt(z))) / mp.sqrt(z) - 1,
        lambda z: mp.sqrt(z) * (1 - mp.erf(mp.sqrt(z)) ** 2) / mp.erf(mp.sqrt(z)),
    ),
    "ERFC_SINGLE": erfc_fit("float32", 2, 10.1, 10),
    "ERFC_DOUBLE": erfc_fit("float64", 4, 27.3, 23),
    "NORMAL_TAIL": Fit(
        "erfc(a / sqrt(2)) / 2 = 2^(a P(a) - 1), to an error relative to 0.1 at the least",
        0,
        6,
        {"float32": 7},
        lambda a: (mp.log(mp.ncdf(-a), 2) + 1) / a,
        lambda a: a * mp.log(2) * min(1, 10 * mp.ncdf(-a)),
    ),
    "LGAMMA": Fit(
        "lgamma(1.5 + t) = (t + 0.5) (t - 0.5) P(t)",
        -0.5,
        0.5,
        {"float64": 21},
        lambda t: mp.loggamma(1.5 + t) / (t * t - 0.25),
        lambda t: 2,
    ),
    "STIRLING": Fit(
        "lgamma(x) = (x - 0.5) log(x) - x + log(2 pi) / 2 + P(1 / x^2) / x",
        0,
        1 / 64,
        {"float64": 5},
        lambda z: stirling_rest(1 / mp.sqrt(z)) / mp.sqrt(z),
        lambda z: mp.sqrt(z) / mp.loggamma(1 / mp.sqrt(z)),
    ),
}


def minimax(columns, wanted):
    """Lawson's iteration: least squares, with ever more emphasis on the points where the error is large."""
    basis, triangle = np.linalg.qr(columns)
    emphasis = np.ones(len(wanted))
    for _ in range(200):
        weighted = basis.T * emphasis
        solution = np.linalg.lstsq(weighted @ basis, weighted @ wanted)[0]
        error = np.abs(basis @ solution - wanted)
        emphasis *= error / error.max() + 1e-3
        emphasis /= emphasis.max()
    return np.linalg.solve(triangle, solution)


def fitted(fit, dtype):
    """The coefficients from the constant up, and the largest weighted error."""
    count = fit.terms[dtype]
    nodes = (1 - np.cos(np.pi * (np.arange(POINTS) + 0.5) / POINTS)) / 2
    points = [mp.mpf(x) for x in fit.start + (fit.stop - fit.start) * nodes]
    samples = [(x, fit.target(x), abs(fit.weight(x))) for x in points]
    columns = np.array([[float(weight * x**power) for power in range(count)] for x, _, weight in samples])
    coefficients = [mp.mpf(0)] * count

    def residual():
        # Only this needs more than float64: each step solves for a small correction.
        return np.array([float(weight * (y - mp.polyval(coefficients[::-1], x))) for x, y, weight in samples])

    for first in [0, 0, *range(count)]:
        for power, step in enumerate(minimax(columns[:, first:], residual()), first):
            coefficients[power] += step
        coefficients[first] = mp.mpf(float(np.dtype(dtype).type(float(coefficients[first]))))
    return [float(c) for c in coefficients], np.abs(residual()).max()


def main():
    lines = [
        '"""Coefficients of each P, from the constant up. Written by tools/fit_polynomials.py."""',
        "",
        "# fmt: off",
    ]
    for name, fit in FITS.items():
        lines += [f"# {fit.form}", f"{name} = {{"]
        for dtype in fit.terms:
            coefficients, error = fitted(fit, dtype)
            print(f"{name:12} {dtype} {len(coefficients):2} terms, error {2 * error / np.finfo(dtype).eps:.3g}")
            words = [f"{np.dtype(dtype).type(c)!s}," for c in coefficients]
            step = 6 if dtype == "float32" else 4
            rows = [" " * 8 + " ".join(words[at : at + step]) for at in range(0, len(words), step)]
            lines += [f'    "{dtype}": (', *rows, "    ),"]
        lines.append("}")
    OUTPUT.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()

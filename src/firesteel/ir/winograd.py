"""The matrices of Winograd's F(m, 3), keyed by m: `Y = A [(G g G') * (B d B')] A'`.

The rows of `INPUT` and `FILTER`, and the columns of `OUTPUT`, stand for the interpolation points:
0, 1, -1 and infinity for m = 2; 0, a, -a, b, -b and infinity for m = 4.
"""

Matrix = tuple[tuple[float, ...], ...]

# These give less than half the float32 error of the usual 1 and 2, and `INPUT` and `OUTPUT` stay exact.
_A, _B = 0.625, 1.5
_PAIRED = ((_A, _B), (-_A, _B), (_B, _A), (-_B, _A))  # each point, with the size of the other pair
_ENDS = ((_A * _B) ** 2, 0, -(_A**2 + _B**2), 0, 1)  # the polynomial whose roots are those four points

INPUT: dict[int, Matrix] = {
    2: ((1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, 1, 0, -1)),
    4: ((*_ENDS, 0), *((0, -p * q * q, -q * q, p, 1, 0) for p, q in _PAIRED), (0, *_ENDS)),
}
FILTER: dict[int, Matrix] = {
    2: ((1, 0, 0), (0.5, 0.5, 0.5), (0.5, -0.5, 0.5), (0, 0, 1)),
    4: (
        (1 / _ENDS[0], 0, 0),
        *(tuple(p**power / (2 * p * p * (p * p - q * q)) for power in range(3)) for p, q in _PAIRED),
        (0, 0, 1),
    ),
}
OUTPUT: dict[int, Matrix] = {
    2: ((1, 1, 1, 0), (0, 1, -1, -1)),
    4: tuple((int(power == 0), *(p**power for p, _ in _PAIRED), int(power == 3)) for power in range(4)),
}

import itertools
from math import inf, nan

import pytest
import torch
from support import assert_calls_match, assert_matches_eager, assert_same
from torch import fft, nn
from torch.nn import functional

import firesteel

C64, C128 = torch.complex64, torch.complex128
CLOSE = {"rtol": 1e-4, "atol": 2e-5}


def randn(*shape, dtype=C64):
    return torch.randn(shape, dtype=dtype)


def called(compiled):
    return {fallback.partition(" ")[0] for fallback in compiled.report().fallbacks}


def updated(z, w, x):
    z.mul_(w).add_(x, alpha=2)
    w[1:, ::2] = z[:-1, 1::2].conj()
    w.imag[0].neg_()
    w.conj()[2].div_(2 + 1j)
    z.conj().imag[1].add_(x[1])
    torch.view_as_complex(x.view(4, 3, 2))[3].mul_(1j)
    fresh = z + 1
    fresh.real.zero_()
    fresh[0] = 2 - 3j
    fresh[torch.tensor([1, 3])] = w[:2]
    return fresh, torch.mul(z, z, out=torch.empty_like(z)), z.clone().copy_(x), x.clone().copy_(z.real)


ROWS = torch.tensor([2, 0, 2])
PROGRAMS = {
    "arithmetic": lambda z, w, x: (z * w - z / w + x, 1j - z, torch.sub(x, w, alpha=2j), -z.t() * x.t(), x * 1j, 2 / z),
    "functions": lambda z, w, x: (z.exp(), z.log(), z.sqrt(), z.rsqrt(), z.sgn(), z.abs(), z.angle(), w.reciprocal()),
    "powers": lambda z, w, x: (z**2, z**-2, z**0.5, z**0, z**1.5, z**w, 2**z, x**1j, z.square()),
    "from reals": lambda z, w, x: (torch.polar(x.abs(), x[0]), torch.complex(x, x * 2), x.to(C128), (x > 0).to(C64)),
    "casts": lambda z, w, x: (z.to(C128) * x, z * x.double(), z * x[0, 0].double(), z.bool(), (z * 9).real.long() * 1j),
    "choices": lambda z, w, x: (torch.where(x > 0, z, x), z == w, z != z[0], z.masked_fill(x < 0, 1j), z.isfinite()),
    "views": lambda z, w, x: (z.real, z.imag, z.mT[1:], torch.view_as_real(z * 2).flatten(1) + 1, (z + w).view(-1)[3:]),
    "lazy bits": lambda z, w, x: (z.conj(), (z * w).mH, z.conj().imag, z.conj().conj() + z.conj().imag, w.conj().real),
    "conjugates": lambda z, w, x: (z.conj().resolve_conj(), z.conj_physical(), z.conj().sum(0), z.conj().is_conj()),
    "sums": lambda z, w, x: (z.sum(), z.mean(1, keepdim=True), x.sum(0, dtype=C64), z.cumsum(1), z.norm(dim=0)),
    "folding": lambda z, w, x: (z @ torch.stack([w, z]).mT, torch.stack([z, w], 1) @ w.mH, z[0] @ w.mT[None]),
    "products": lambda z, w, x: (z @ w.mH, z @ w[0], z[0].vdot(w[0]), functional.linear(z, w, w[:, 0])),
    "batches": lambda z, w, x: (torch.einsum("ab,cb->bca", z, w), z[0, 0].baddbmm(z[None], w.t()[None], beta=2j)),
    "joins": lambda z, w, x: (torch.cat([z, x, w.conj()]), torch.stack([z, w], -1), z.roll(2, 1), z.flip(0).tril()),
    "pads": lambda z, w, x: (functional.pad(z, (1, 2), value=3), functional.pad(z, (2, 1), "reflect"), z.repeat(2, 1)),
    "indices": lambda z, w, x: (z[ROWS], z.index_select(1, ROWS), z.index_add(0, ROWS, w[:3]), z[:, None, ROWS]),
    "creation": lambda z, w, x: (
        *(torch.ones_like(z), z.new_zeros(2), torch.full((2,), 1j), torch.eye(3, dtype=C64), torch.tensor(2j) * x),
        *(torch.ones_like(z, dtype=x.dtype), torch.tensor([1j, 2]) * z[0, :2], z[:0] * 2, z[0, 0] * w[0, 0]),
    ),
    "writes": updated,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_complex_operators_compile(name):
    assert_matches_eager(PROGRAMS[name], randn(4, 6), randn(4, 6), torch.randn(4, 6), **CLOSE)


def test_double_precision_is_kept():
    assert_matches_eager(PROGRAMS["functions"], randn(4, 6, dtype=C128), randn(6, dtype=C128), None, rtol=1e-14, atol=0)


SPECIAL = {
    "abs": torch.abs,
    "angle": torch.angle,
    "neg": torch.neg,
    "exp": torch.exp,
    "log": torch.log,
    "sqrt": torch.sqrt,
    "reciprocal": torch.reciprocal,
    "add": lambda z: z[:, None] + z,
    "sub": lambda z: z[:, None] - z,
    "div": lambda z: z[:, None] / z,
    "scale": lambda z: z[:, None] * z.real,
    "power": lambda z: z**2.5,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_infinities_nan_and_extreme_magnitudes_are_eagers(dtype):
    def program(z):
        return {name: function(z) for name, function in SPECIAL.items()}

    limits = torch.finfo(dtype)
    sizes = [0.0, limits.tiny * 4, 1.0, 1.5, 89.0 if dtype == torch.float32 else 710.0, limits.max / 1.5, inf]
    pairs = list(itertools.product([nan, *sizes, *(-x for x in sizes)], repeat=2))
    z = torch.view_as_complex(torch.tensor(pairs, dtype=dtype))
    got = firesteel.compile(program, strict=True)(z)
    for name, want in program(z).items():
        ours, theirs = (torch.view_as_real(x) if x.is_complex() else x for x in (got[name], want))
        scale = theirs.nan_to_num(0, 0, 0).abs()
        scale = scale.amax(-1, keepdim=True) if want.is_complex() else scale  # errors are relative to the larger part
        allowed = scale * limits.eps * (4000 if name == "power" else 16) + limits.tiny
        assert (((ours - theirs).abs() <= allowed) | (ours == theirs) | (ours.isnan() & theirs.isnan())).all(), name


def test_sgn_neither_overflows_nor_divides_by_zero():
    assert_matches_eager(torch.sgn, torch.tensor([0, 2e38 - 2e38j, 3e-30 + 4e-30j]))


def test_the_sign_of_zero_picks_the_side_of_a_branch_cut():
    z = torch.complex(torch.tensor([-4.0, -4.0]), torch.tensor([0.0, -0.0]))
    assert_matches_eager(lambda z: (z.sqrt(), z.log(), z.angle(), z.conj().sqrt()), z)


class FourierLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(randn(3, 5, 4, 4))

    def forward(self, x):
        spectrum = fft.rfft2(x)
        result = torch.zeros(x.shape[0], 5, *spectrum.shape[2:], dtype=C64)
        result[:, :, :4, :4] = torch.einsum("bixy,ioxy->boxy", spectrum[:, :, :4, :4], self.weight)
        return functional.gelu(fft.irfft2(result, x.shape[2:]))


def test_a_fourier_layer_leaves_only_its_transforms_to_pytorch():
    layer = FourierLayer()
    fast = assert_matches_eager(layer, torch.randn(2, 3, 10, 12), dynamic=True)
    assert_calls_match(fast, layer, torch.randn(4, 3, 14, 16))
    assert called(fast) == {"aten._fft_r2c", "aten._fft_c2r"} and fast.report().variants == 1
    x = torch.randn(2, 3, 10, 12)
    assert_same(*(torch.autograd.grad(f(x).sum(), layer.weight) for f in (fast, layer)), **CLOSE)


def test_a_spectrogram():
    window, bands = torch.hann_window(32), torch.rand(8, 17)

    def program(x):
        return (bands @ torch.stft(x, 32, window=window, return_complex=True).abs() ** 2).log()

    assert called(assert_matches_eager(program, torch.randn(2, 200))) == {"aten._fft_r2c"}


def test_rotary_embedding_is_one_kernel():
    turns = torch.polar(torch.ones(7, 8), torch.randn(7, 8))

    def program(x):
        return torch.view_as_real(torch.view_as_complex(x.reshape(2, 7, 8, 2)) * turns).flatten(2)

    report = assert_matches_eager(program, torch.randn(2, 7, 16)).report()
    assert report.kernels == 1 and not report.fallbacks


def test_a_split_step_solver_follows_its_weights():
    potential, k = torch.rand(64), fft.fftfreq(64) * 6

    def program(psi):
        for _ in range(2):
            psi = psi * torch.exp(-0.05j * (potential + psi.abs() ** 2))
            psi = fft.ifft(fft.fft(psi) * torch.exp(-0.05j * k**2))
        return psi

    fast = assert_matches_eager(program, randn(64), **CLOSE)
    k.mul_(2)
    assert_calls_match(fast, program, randn(64), **CLOSE)
    assert called(fast) == {"aten._fft_c2c"}


def test_complex_weights_are_packed_and_watched():
    layer = nn.Linear(40, 48, dtype=C64)
    fast = assert_matches_eager(layer, randn(20, 40), **CLOSE)
    layer.weight.data.mul_(1j)
    assert_calls_match(fast, layer, randn(20, 40), **CLOSE)


def test_gradients_pass_through_lazy_conjugates():
    def program(z):
        return (z * z).mH

    z, fast = randn(3, 4).requires_grad_(), firesteel.compile(program, strict=True)
    assert_same(*(torch.autograd.grad((f(z) * 2j).real.sum(), z) for f in (fast, program)), **CLOSE)


def test_a_write_reaches_an_overlapping_argument():
    z = randn(9)
    assert_matches_eager(lambda a, b: a.mul_(1j).sum() + b.conj(), z[:6], z[3:], **CLOSE)


def test_a_lazily_conjugated_argument_is_not_taken_for_a_plain_one():
    z, fast = randn(5), firesteel.compile(lambda z: z * 1j)
    fast(z)
    with pytest.warns(firesteel.FallbackWarning, match="conjugate"):
        assert_same(fast(z.conj()), z.conj() * 1j)


def test_quantising_leaves_complex_weights_alone():
    weight, real = randn(64, 64), torch.randn(64, 64)
    assert_matches_eager(lambda z: z @ weight @ real.to(C64), randn(32, 64) / 64, quantize="int8", **CLOSE)


def test_the_backward_graph_compiles(compile_with_backend):
    def loss(z, w):
        y = (z @ w.mH).exp()[:, 1:] / z[:, :1]
        return (y.abs() * y.angle()).sum() + fft.irfft(z * w.real).square().mean()

    given = [(randn(4, 6) / 2).requires_grad_() for _ in range(2)]
    fast = compile_with_backend(loss, strict=True)
    assert_same(*(torch.autograd.grad(f(*given), given) for f in (fast, loss)), **CLOSE)


def test_other_operators_fall_back_with_their_lazy_bits():
    def program(z):
        return torch.linalg.solve(z.mH, z * 2), z.conj().prod(0), z.atan().conj(), z.conj().imag.cummax(0)[0]

    assert "aten.prod" in called(assert_matches_eager(program, randn(4, 4), strict=False, **CLOSE))
    with pytest.raises(firesteel.UnsupportedError, match=r"aten\.prod .* complex numbers"):
        firesteel.compile(torch.prod, strict=True)(randn(3))


@pytest.mark.parametrize(
    "program",
    [
        lambda z, x: x.add_(z),
        lambda z, x: z @ x,
        lambda z, x: z < z,
        lambda z, x: z.abs_(),
        lambda z, x: x.fill_(1j),
        lambda z, x: torch.add(x, x, alpha=1j),
        lambda z, x: z.index_put((ROWS,), x[:3]),
        lambda z, x: torch.view_as_real(z.conj()),
        lambda z, x: torch.view_as_complex(x[:, 1:3]) * 2,
    ],
)
def test_what_eager_refuses_is_refused(program):
    for function in (program, firesteel.compile(program)):
        with pytest.raises(RuntimeError):
            function(randn(4, 4), torch.randn(4, 4))


def test_a_saved_program_keeps_complex_weights_and_constants(tmp_path):
    weight = randn(6, 5)

    def program(z):
        return (fft.fft(z.conj() @ weight) * (2 - 0.5j)).mH, weight.exp()

    firesteel.compile(program, (randn(3, 6),), dynamic=True).save(tmp_path / "program")
    loaded = firesteel.load(tmp_path / "program", strict=True)
    assert_calls_match(loaded, program, randn(7, 6), **CLOSE)
    assert called(loaded) == {"aten._fft_c2c"}

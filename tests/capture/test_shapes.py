"""An operator that PyTorch runs leaves sizes symbolic, where its result's shape is known."""

import subprocess
import sys

import pytest
import torch
from support import assert_calls_match
from torch import fft

import firesteel

WINDOW, BANDS = torch.hann_window(64), torch.linspace(0, 1, 330).view(33, 10)


def stft(x, **options):
    return torch.stft(x, 64, 24, window=WINDOW, return_complex=True, **options)


def istft(x, **options):
    return torch.istft(x, 64, 24, window=WINDOW, **options)


PROGRAMS = {
    "stft": stft,
    "bands": lambda x: (stft(x)[..., :-1].abs() ** 2).mT @ BANDS,
    "parts": lambda x: (torch.view_as_real(stft(x[0])[:, 1:]), stft(x).real, stft(x).imag * 2),
    "options": lambda x: stft(x, center=False, normalized=True, onesided=False),
    "odd": lambda x: torch.istft(torch.stft(x, 31, window=WINDOW[9:40], return_complex=True), 31, window=WINDOW[9:40]),
    "uncentred": lambda x: torch.istft(stft(x), 64, 24, window=WINDOW + 1, center=False),
    "polar": lambda x: istft(torch.polar(stft(x).abs().sqrt(), stft(x).angle())),
    "length": lambda x: istft(stft(x) * stft(x).abs().sigmoid(), length=x.shape[-1]),
    "method": lambda x: stft(x).istft(64, 24, window=WINDOW, length=x.shape[-1] - 3),
    "filter": lambda x: fft.irfft(fft.rfft(x, 2 * x.shape[1]) * fft.rfft(x[0], 2 * x.shape[1]).conj())[:, : x.shape[1]],
    "axes": lambda x: (fft.ifft(fft.fft(x, dim=0)), fft.irfft2(fft.rfft2(x), x.shape), fft.hfft(fft.ihfft(x))),
    "frequencies": lambda x: (fft.rfftfreq(x.shape[1], 0.5) * fft.rfft(x).abs(), fft.fftfreq(x.shape[1], d=3)),
    "rules": lambda x: (fft.fftshift(fft.fftn(x)), torch.cat([stft(x)] * 2, -1).mean(1), stft(x).mT @ (BANDS * 1j)),
    "pairs": lambda x: torch.view_as_complex(torch.stack([x, -x], -1)) + torch.complex(x, x[0]),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_one_variant_transforms_any_length(name):
    fast = firesteel.compile(PROGRAMS[name], dynamic=True)
    for shape in ((3, 500), (2, 777), (5, 1024), (3, 131)):
        assert_calls_match(fast, PROGRAMS[name], torch.randn(shape) / 8)
    report = fast.report()
    assert (report.variants, report.eager_calls) == (1, 0) and bool(report.fallbacks) == (name != "pairs")


def test_a_signal_of_one_frame_or_less_is_eagers_to_judge():
    def program(x):
        return stft(x, center=False).abs()

    fast = firesteel.compile(program, dynamic=True)
    for length in (200, 70, 87, 88):
        assert_calls_match(fast, program, torch.randn(length))
    with pytest.raises(RuntimeError, match="n_fft"):
        fast(torch.randn(63))


def test_an_unknown_shape_fixes_the_sizes():
    fast = firesteel.compile(torch.linalg.svdvals, dynamic=True)
    for shape in ((4, 3), (3, 5)):
        assert_calls_match(fast, torch.linalg.svdvals, torch.randn(shape))
    assert fast.report().variants == 2


def test_no_symbolic_algebra_is_imported():
    script = """
import sys, torch, firesteel
window = torch.hann_window(16)
spectrum = lambda x: torch.stft(x, 16, window=window, return_complex=True)
program = lambda x: torch.istft(spectrum(x) * 2, 16, window=window, length=x.size(0)) + torch.fft.fft(x).mean().abs()
firesteel.compile(program, dynamic=True)(torch.randn(99))
print([name for name in ("sympy", "torch._dynamo") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"

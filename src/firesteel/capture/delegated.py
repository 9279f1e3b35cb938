"""The operators that are PyTorch's by design. The report lists their calls, and `strict` accepts them."""

from firesteel.capture.operators import Operator

_FOURIER_TRANSFORMS = frozenset({"aten._fft_r2c", "aten._fft_c2r", "aten._fft_c2c", "aten.stft", "aten.istft"})
# Whole layers are tagged as random for their dropout, though drawing is the least of their work.
_LAYERS = ("attention", "transformer", "rnn", "lstm", "gru")


def is_delegated(operator: Operator) -> bool:
    """Only PyTorch's own generators give eager's numbers after `torch.manual_seed`."""
    draws = operator.random and operator.builtin and not any(word in operator.family for word in _LAYERS)
    return draws or operator.family in _FOURIER_TRANSFORMS

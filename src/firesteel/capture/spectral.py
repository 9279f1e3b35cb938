"""The spectral functions whose schemas take a length as a plain int, which would fix a symbolic size."""

from typing import Any

import torch

from firesteel.capture.symbols import node_of
from firesteel.capture.tracer import Tracer

_LENGTH = 8  # its position among the arguments of `istft`


def _istft(tracer: Tracer, func: Any, *args: Any, **kwargs: Any) -> Any:
    length = args[_LENGTH] if len(args) > _LENGTH else kwargs.get("length")
    if not args or node_of(length) is None:
        return func(*args, **kwargs)
    return tracer.call_whole(torch.ops.aten.istft.default, args, kwargs)


def _frequencies(tracer: Tracer, func: Any, n: Any, d: Any = 1.0, **options: Any) -> Any:
    dtype = options.get("dtype") or torch.get_default_dtype()
    if node_of(n) is None or not options.keys() <= {"dtype", "device"} or not dtype.is_floating_point or not d:
        return func(n, d, **options)
    counts = torch.arange(n // 2 + 1 if func is torch.fft.rfftfreq else n, device=options.get("device"))
    if func is torch.fft.fftfreq:
        counts = torch.where(counts < (n + 1) // 2, counts, counts - n)
    return counts.to(dtype) * (1.0 / (n * float(d)))


HANDLERS: dict[Any, Any] = {
    torch.istft: _istft,
    torch.Tensor.istft: _istft,
    torch.fft.fftfreq: _frequencies,
    torch.fft.rfftfreq: _frequencies,
}

"""The settings of PyTorch that a GPU's code depends on."""

import torch

from firesteel.ir.target import TF32_CONV, TF32_MATMUL


def tf32_features() -> tuple[str, ...]:
    """`allow_tf32` and `set_float32_matmul_precision` write these too, and raise when read after a mix of the two."""
    matmul, conv = torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]
    return (TF32_MATMUL,) * (matmul == "tf32") + (TF32_CONV,) * (conv == "tf32")

import pytest
import torch


@pytest.fixture
def device(monkeypatch):
    """A GPU if there is one. Otherwise the CPU, on which Triton's interpreter runs the same kernels."""
    pytest.importorskip("triton")
    monkeypatch.setenv("FIRESTEEL_TARGET", "cuda")
    if torch.cuda.is_available():
        monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    else:
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # so that float32 is held to its own precision
        yield torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")

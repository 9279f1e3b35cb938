"""The tests that need a GPU, on a mock of one. It changes PyTorch for good, so it has a process of its own."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent


@pytest.mark.skipif(torch.cuda.is_available(), reason="the mock cannot stand beside a real GPU")
@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a build of PyTorch for CUDA")
@pytest.mark.parametrize("name", ["test_on_device.py", "mocked_cases.py"])
def test_on_a_mock_gpu(name):
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "mock_cuda", "-p", "no:cacheprovider", HERE / name]
    done = subprocess.run(command, cwd=HERE.parents[2], capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0 and "skipped" not in done.stdout.splitlines()[-1], done.stdout + done.stderr

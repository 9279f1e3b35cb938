import subprocess
import sys
from pathlib import Path

import pytest
import torch

CASES = Path(__file__).with_name("mocked_cases.py")


@pytest.mark.skipif(torch.cuda.is_available(), reason="the mock cannot stand beside a real GPU")
@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a build of PyTorch for CUDA")
def test_on_a_mock_gpu():
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "mock_cuda", "-p", "no:cacheprovider", CASES]
    done = subprocess.run(command, cwd=CASES.parents[2], capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stdout + done.stderr

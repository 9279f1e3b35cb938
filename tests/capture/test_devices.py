import subprocess
import sys
from pathlib import Path


def test_programs_on_cuda_tensors():
    """In a process of its own, since the simulated GPU cannot be taken out again."""
    cases = Path(__file__).with_name("cuda_cases.py")
    done = subprocess.run([sys.executable, "-m", "pytest", "-q", cases], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

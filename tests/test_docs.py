"""The examples in README.md and docs/ run. A new one is run by default; the tables here hold every exception."""

import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import click
import pytest
import torch
from click.testing import CliRunner
from loopback import DASK
from markdown_it import MarkdownIt

import firesteel
from firesteel.cli import main

ROOT = Path(__file__).parent.parent
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
LANGUAGES = {"python", "sh", ""}  # a block with none is output or a diagram

# By page and how the line starts. A `firesteel` command among them is still parsed.
NOT_RUN = {
    ("README.md", "./run"): "it installs; commands.md runs `firesteel run`, which is the rest of it",
    ("README.md", "./test"): "it runs this test",
    ("benchmarking.md", "firesteel bisect"): "it takes minutes, and a history with a slow commit",
    (
        "benchmarking.md",
        "firesteel bench HuggingFaceTB",
    ): "it takes minutes; cli/test_bench_generation.py has a small one",
    ("benchmarking.md", "firesteel bench training"): "it takes minutes; cli/test_bench_training.py has small ones",
    ("performance.md", "firesteel bench"): "it takes minutes, the `rivals` extra and a C++ compiler",
    ("server.md", "pip install"): "it installs",
    ("server.md", "export FIRESTEEL_SERVER_TOKEN"): "only the next line needs it",
    ("server.md", "firesteel serve --host 0.0.0.0"): "it listens on every interface",
}

# What makes a shell example quick and local, as regular expressions.
SUBSTITUTIONS = {
    r"^firesteel run$": "firesteel run resnet50",
    r"timm/resnet50\.a1_in1k|resnet18|resnet50": "small.py:convolution",
    r"google-bert/bert-base-uncased": "small.py:text",
    r"bench overhead": "bench lennard_jones",
    r"(bench) \S+ (my_model\.py:build)": r"\1 \2",
    r"--engines inductor,": "--engines ",
    r"^firesteel bench(?!.*--(engines|from)).*": r"\g<0> --engines firesteel_direct",
    r"^firesteel bench(?!.*--from).*": r"\g<0> --turns 6 --seconds 0.1",
    r"firesteel (run|profile)": r"\g<0> --seconds 0.1",
    r" --budget \w+": "",
    r"firesteel tune": r"\g<0> --budget 1s",
    r"10\.0\.0\.\d": "127.0.0.1",
    r"^firesteel serve$": "firesteel serve --port 7878",
    r"\b(7878|8786)\b": "$PORT",
}
SERVICES = ("firesteel serve", "dask ")  # they run until the page ends

RESULTS = "dev,name,batch_size,speedup,abs_latency\ncpu,bert,1,1.5,20.0\n"
SMALL_MODELS = """
import torch
from torch import nn

def convolution(batch=1, shape=None):
    layers = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 1)
    return nn.Sequential(*layers).eval(), torch.randn(batch, 3, *(shape or (16, 16))[-2:])

def text(length=8):
    return nn.Sequential(nn.Embedding(50, 16), nn.LayerNorm(16)).eval(), torch.randint(50, (1, length))
"""


def fences(page):
    return [token for token in MarkdownIt().parse(PAGES[page].read_text()) if token.type == "fence"]


def pages_with(language):
    return [page for page in PAGES if any(fence.info == language for fence in fences(page))]


def python_of(page):
    """A page's blocks as one script, each at its own line numbers."""
    lines = []
    for fence in fences(page):
        if fence.info == "python":
            lines += [""] * (fence.map[0] + 1 - len(lines)) + fence.content.splitlines()
    return "\n".join(lines) + "\n"


def commands_of(page):
    text = "".join(fence.content for fence in fences(page) if fence.info == "sh").replace("\\\n", " ")
    return [line for line in (re.sub(r"(^|\s)#.*", "", line).strip() for line in text.splitlines()) if line]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A reader's folder, with the files that the pages speak of. The path holds only a shell and what is installed."""
    files = {"my_model.py": python_of("commands.md"), "my_program.py": python_of("README.md"), "small.py": SMALL_MODELS}
    files |= {"old.csv": RESULTS, "new.csv": RESULTS, "cert.pem": "", "key.pem": ""}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "bin").mkdir()
    for name, arguments in {"python": "", "firesteel": "-m firesteel", "dask": f"-c {shlex.quote(DASK)}"}.items():
        (tmp_path / "bin" / name).write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} {arguments} "$@"\n')
        (tmp_path / "bin" / name).chmod(0o755)
    (tmp_path / "bin" / "bash").symlink_to(shutil.which("bash"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("PYTHONPATH", str(Path(firesteel.__file__).parent.parent), prepend=os.pathsep)
    monkeypatch.setenv("FIRESTEEL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("FIRESTEEL_TUNING_SECONDS", "1")
    monkeypatch.chdir(tmp_path)
    threads = torch.get_num_threads()
    yield tmp_path
    torch.set_num_threads(threads)
    torch.compiler.reset()


def run_in_shell(line):
    done = subprocess.run(["bash", "-c", line], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"
    assert not re.search("FallbackWarning|RuntimeWarning: .*(firesteel|server)", done.stderr), f"{line}\n{done.stderr}"


def run_here(line):
    """It spares each command the import of PyTorch."""
    result = CliRunner().invoke(main, shlex.split(line)[1:], catch_exceptions=False)
    assert result.exit_code == 0, f"{line}\n{result.output}"


def parse(line):
    _, name, *arguments = shlex.split(line)
    main.get_command(click.Context(main), name).make_context(name, arguments)


def start_service(line, port, stack):
    process = stack.enter_context(subprocess.Popen(["bash", "-c", line], start_new_session=True))

    @stack.callback
    def stop():
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    deadline = time.monotonic() + 120
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.1)
    pytest.fail(f"{line} did not start")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.mark.parametrize("page", pages_with("python"))
def test_python_examples_run(page, folder):
    script = folder / f"{Path(page).stem}_page.py"
    script.write_text(python_of(page))
    run_in_shell(f"python {script.name}")


@pytest.mark.filterwarnings("error::firesteel.errors.FallbackWarning")
@pytest.mark.parametrize("page", pages_with("sh"))
def test_shell_examples_run(page, folder):
    port, excused = free_port(), tuple(start for where, start in NOT_RUN if where == page)
    with ExitStack() as services:
        for line in commands_of(page):
            if line.startswith("firesteel "):
                parse(line)
            if line.startswith(excused):
                continue
            for pattern, replacement in SUBSTITUTIONS.items():
                line = re.sub(pattern, replacement.replace("$PORT", str(port)), line)
            if line.startswith(SERVICES):
                start_service(line, port, services)
            elif line.startswith("firesteel ") and not set(line) & set("|<>$;&"):
                run_here(line)
            else:
                run_in_shell(line)


def test_no_example_escapes_under_another_language():
    assert {(page, fence.info) for page in PAGES for fence in fences(page) if fence.info not in LANGUAGES} == set()


def test_each_exception_still_names_an_example():
    assert [key for key in NOT_RUN if not any(line.startswith(key[1]) for line in commands_of(key[0]))] == []


def test_a_stale_option_is_noticed():
    with pytest.raises(click.NoSuchOption):
        parse("firesteel bisect HEAD~1 HEAD bert --no-such-option")

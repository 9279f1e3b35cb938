"""The manual's code blocks run, and print what it shows. CONTRIBUTING.md has the rules, and the tables here hold
every exception."""

import os
import platform
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
import tomllib
from contextlib import ExitStack, suppress
from itertools import pairwise
from pathlib import Path
from string import Template

import click
import pytest
import torch
from click.testing import CliRunner
from loopback import DASK
from markdown_it import MarkdownIt

import firesteel
from firesteel.cli import main

ROOT = Path(__file__).parent.parent
PAGES = {path.name: path for path in (*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md")))}

# Commands that are checked but not run, by page and how the line starts. "*" is any page.
NOT_RUN = {
    ("*", "pip install"): "it needs the network",
    ("*", "./test"): "it runs this test",
    ("*", ".ci/run"): "it runs this test",
    ("*", "firesteel bisect"): "it takes minutes, and a history with a slow commit",
    ("*", "firesteel bench HuggingFaceTB"): "it needs the network; cli/test_bench_generation.py has a small model",
    ("*", "firesteel bench pretrained"): "it needs the network and the `rivals` extra",
    ("*", "firesteel bench lennard_jones resnet50 --export"): "it needs the `rivals` extra",
    ("*", "firesteel bench --survey"): "it takes an hour, the `rivals` extra and a C++ compiler",
}

# Blocks that have a test of their own, by page and how the block starts.
OWN_TESTS = {
    ("export.md", "#include"): "export/test_interface.py::test_the_manuals_c_program",
    ("benchmarking.md", "$ firesteel bisect"): "cli/test_bisect.py::test_the_manuals_transcript",
    ("comparing.md", "model "): "test_docs.py::test_the_table_of_a_comparison",
}

# What makes a shell example quick and local, as regular expressions.
SUBSTITUTIONS = {
    r"^\./run": "firesteel run",  # the script installs, and then does this
    r"^firesteel run$": "firesteel run resnet50",
    r"timm/resnet50\.a1_in1k|resnet18|resnet50": "small.py:convolution",
    r"google-bert/bert-base-uncased": "small.py:text",
    r"bench overhead": "bench lennard_jones",
    r"bench training": "bench pair_potential",
    r"(bench) \S+ (my_model\.py:build)": r"\1 \2",
    r"--engines inductor,": "--engines ",
    r"^firesteel bench(?!.*--(engines|from)).*": r"\g<0> --engines firesteel_direct",
    r"^firesteel bench(?!.*--from).*": r"\g<0> --turns 6 --seconds 0.1",
    r"firesteel (run|profile)": r"\g<0> --seconds 0.1",
    r" --budget \w+": "",
    r"firesteel tune": r"\g<0> --budget 1s",
    r"10\.0\.0\.\d": "127.0.0.1",
    r"^firesteel serve$": "firesteel serve --port 7878",
    r"--host 0\.0\.0\.0": "--host 127.0.0.1 --port $SECOND_PORT",
    r"\b(7878|8786)\b": "$PORT",
}
SETTINGS = r"^(\w+=\S+ )+"  # of variables, before a command
SERVICES = ("firesteel serve", "dask ")  # they run until the page ends

RESULTS = "dev,name,batch_size,speedup,abs_latency\ncpu,lennard_jones,1,1.5,20.0\n"
SMALL_MODELS = """
import torch
from torch import nn

def convolution(batch=1, shape=None):
    layers = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 1)
    return nn.Sequential(*layers).eval(), torch.randn(batch, 3, *(shape or (16, 16))[-2:])

def text(length=8):
    return nn.Sequential(nn.Embedding(50, 16), nn.LayerNorm(16)).eval(), torch.randint(50, (1, length))
"""


def tokens_of(page):
    return MarkdownIt().enable("table").parse(PAGES[page].read_text())


def inlines_of(page, kind):
    return [child for token in tokens_of(page) for child in token.children or () if child.type == kind]


def fences(page):
    return [token for token in tokens_of(page) if token.type in ("fence", "code_block")]


def block_of(page, start):
    (content,) = [fence.content for fence in fences(page) if fence.content.startswith(start)]
    return content


def examples_of(page):
    """Each block that has no test of its own, with the blocks of output that follow it."""
    elsewhere, examples = tuple(start for where, start in OWN_TESTS if where == page), []
    for fence in fences(page):
        if fence.content.startswith(elsewhere):
            continue
        if fence.info in ("", "text") and examples:
            examples[-1][1].append(fence.content)
        else:
            examples.append((fence, []))
    return examples


def file_named_by(fence):
    return (named := re.match(r"# (\w+\.py)\n", fence.content)) and named[1]


def scripted(page):
    return [(fence, shown) for fence, shown in examples_of(page) if fence.info == "python" and not file_named_by(fence)]


def python_of(page, separator=""):
    """A page's blocks as one script, each at its own line numbers, with `separator` on the line before."""
    lines = []
    for fence, _ in scripted(page):
        lines += [""] * (fence.map[0] - len(lines)) + [separator, *fence.content.splitlines()]
    return "\n".join(lines) + "\n"


def commands_of(fence):
    lines = fence.content.replace("\\\n", " ").splitlines() if fence.info == "sh" else []
    return [line for line in (re.sub(r"(^|\s)#.*", "", line).strip() for line in lines) if line]


def is_excused(page, line):
    return re.sub(SETTINGS, "", line).startswith(tuple(start for where, start in NOT_RUN if where in (page, "*")))


def unchecked_blocks(page):
    """The lines at which they start. Output counts as checked only if the block before it is run."""

    def is_checked(fence, shown):
        if fence.info == "python":
            return not (shown and file_named_by(fence))
        return fence.info == "sh" and not (shown and any(is_excused(page, line) for line in commands_of(fence)))

    return [fence.map[0] + 1 for fence, shown in examples_of(page) if not is_checked(fence, shown)]


def assert_shows(shown, printed):
    """Each block is a run of whole lines of what was printed. `...` stands for any text, or alone for any lines."""
    printed = "".join(f"{line.rstrip()}\n" for line in printed.splitlines())
    for block in shown:
        patterns = (
            r"(?:.*\n)*?" if line.strip() == "..." else ".*".join(map(re.escape, line.rstrip().split("..."))) + r"\n"
            for line in block.splitlines()
        )
        assert re.search("^" + "".join(patterns), printed, re.M), f"The page shows\n{block}\nbut this came:\n{printed}"


@pytest.fixture
def folder(page, tmp_path, monkeypatch):
    """A reader's folder, with the files that the pages speak of. The path holds only a shell and what is installed."""
    first_example = scripted("README.md")[0][0].content
    files = {"my_model.py": python_of("commands.md"), "my_program.py": first_example, "small.py": SMALL_MODELS}
    files |= {"old.csv": RESULTS, "new.csv": RESULTS, "cert.pem": "", "key.pem": ""}
    files |= {name: fence.content for fence in fences(page) if (name := file_named_by(fence))}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "bin").mkdir()
    for name, arguments in {"python": "", "firesteel": "-m firesteel", "dask": f"-c {shlex.quote(DASK)}"}.items():
        (tmp_path / "bin" / name).write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} {arguments} "$@"\n')
        (tmp_path / "bin" / name).chmod(0o755)
    for program in filter(None, map(shutil.which, ("bash", "openssl"))):
        (tmp_path / "bin" / Path(program).name).symlink_to(program)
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
    return done.stdout


def run_here(line):
    """It spares each command the import of PyTorch."""
    result = CliRunner().invoke(main, shlex.split(line)[1:], catch_exceptions=False)
    assert result.exit_code == 0, f"{line}\n{result.output}"
    return result.stdout


def parse(line):
    _, name, *arguments = shlex.split(line)
    main.get_command(click.Context(main), name).make_context(name, arguments)


def check_without_running(line):
    """A firesteel command parses. Any other is valid shell, and the extras, scripts and tests that it names exist."""
    line = re.sub(SETTINGS, "", line)
    if line.startswith("firesteel "):
        return parse(line)
    subprocess.run(["bash", "-n", "-c", line], check=True)
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert {name for names in re.findall(r"\[(.*?)]", line) for name in names.split(",")} <= set(extras), line
    paths = [word for word in shlex.split(line) if word.startswith(("./", ".ci/", "tests/"))]
    assert all((ROOT / path).exists() for path in paths), line


def start_service(line, stack):
    port = int(re.search(r"(?:--port |tcp://127\.0\.0\.1:)(\d+)", line)[1])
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


def run_command(line, services, monkeypatch):
    """Returns what it has printed."""
    if "--target avx2" in line and platform.machine() != "x86_64":
        pytest.skip("the page shows x86 code")
    if re.search("openssl|--certificate", line) and not shutil.which("openssl"):
        pytest.skip("needs openssl")
    if "--certificate" in line:
        run_in_shell("openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=test -out cert.pem -keyout key.pem")
    if line.startswith(SERVICES):
        start_service(line, services)
    elif exported := re.match(r"export (\w+)=", line):
        monkeypatch.setenv(exported[1], run_in_shell(f'{line} && printf %s "${exported[1]}"'))
    elif line.startswith("firesteel ") and not set(line) & set("|<>$;&"):
        return run_here(line)
    else:
        return run_in_shell(line)
    return ""


@pytest.mark.parametrize("page", [page for page in PAGES if scripted(page)])
def test_python_examples_run(page, folder):
    script = folder / f"{Path(page).stem}_page.py"
    script.write_text(python_of(page, separator='print(end="\\0", flush=True)'))
    outputs = run_in_shell(f"python {script.name}").split("\0")[1:]
    for (_, shown), printed in zip(scripted(page), outputs, strict=True):
        assert_shows(shown, printed)


@pytest.mark.filterwarnings("error::firesteel.errors.FallbackWarning")
@pytest.mark.parametrize("page", [page for page in PAGES if any(map(commands_of, fences(page)))])
def test_shell_examples_run(page, folder, monkeypatch):
    ports = {"PORT": free_port(), "SECOND_PORT": free_port()}
    with ExitStack() as services:
        for fence, shown in examples_of(page):
            printed = ""
            for line in commands_of(fence):
                if line.startswith("firesteel ") or is_excused(page, line):
                    check_without_running(line)
                if not is_excused(page, line):
                    for pattern, replacement in SUBSTITUTIONS.items():
                        line = re.sub(pattern, Template(replacement).substitute(ports), line)
                    printed += run_command(line, services, monkeypatch)
            if fence.info == "sh":
                assert_shows(shown, printed)


@pytest.mark.parametrize("page", ["comparing.md"])
def test_the_table_of_a_comparison(page, folder):
    head = "name,abs_latency,eager_latency,compilation_latency,dynamo_peak_mem,accuracy\n"
    old = "".join(f"{name},100,200,10,1,pass\n" for name in ("gpt2", "bert", "vit", "resnet"))
    new = "gpt2,,,,,fail_accuracy\nbert,135.1,193.8,11.8,1,pass\n"
    new += "vit,125.1,262.8,10.2,1.03,pass\nresnet,102.4,201.6,8.5,0.98,pass\n"
    (folder / "old.csv").write_text(head + old)
    (folder / "new.csv").write_text(head + new)
    assert_shows([block_of(page, "model ")], CliRunner().invoke(main, ["compare", "old.csv", "new.csv"]).stdout)


@pytest.mark.parametrize("page", PAGES)
def test_every_block_is_run_or_checked(page):
    assert unchecked_blocks(page) == []
    commands = " ".join(line for fence in fences(page) for line in commands_of(fence))
    assert [name for name in map(file_named_by, fences(page)) if name and name not in commands] == []


@pytest.mark.parametrize("page", PAGES)
def test_commands_in_the_text_have_the_options_that_it_names(page):
    for code in inlines_of(page, "code_inline"):
        if named := re.match(r"firesteel ([a-z]+)\b", code.content):
            command = main.get_command(click.Context(main), named[1])
            assert command, code.content
            options = {name for x in command.get_params(click.Context(command)) for name in x.opts + x.secondary_opts}
            assert set(re.findall(r"(?<= )--[a-z-]+", code.content)) <= options, code.content


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    def exists(link):
        name, _, anchor = link.partition("#")
        path = PAGES[page].parent / (name or page)
        if not (anchor and path.exists()):
            return path.exists()
        headings = [text.content for start, text in pairwise(tokens_of(path.name)) if start.type == "heading_open"]
        return anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]

    links = [link.attrs["href"] for link in inlines_of(page, "link_open")]
    assert [link for link in links if "://" not in link and not exists(link)] == []


def test_each_exception_still_names_an_example():
    lines = [(page, line) for page in PAGES for fence in fences(page) for line in commands_of(fence)]
    for where, start in NOT_RUN:
        assert any(where in (page, "*") and line.startswith(start) for page, line in lines), start
    for (page, start), test in OWN_TESTS.items():
        file, name = test.split("::")
        assert block_of(page, start) and f"def {name}(" in (ROOT / "tests" / file).read_text()


@pytest.mark.parametrize(
    "text",
    [
        "```c\nint x;\n```",
        "```\noutput of nothing\n```",
        "    indented",
        "```sh\npip install .\n```\n```\noutput of a command that is not run\n```",
    ],
)
def test_an_unchecked_block_is_noticed(text, tmp_path, monkeypatch):
    (tmp_path / "new.md").write_text(text)
    monkeypatch.setitem(PAGES, "new.md", tmp_path / "new.md")
    assert unchecked_blocks("new.md") == [1]


@pytest.mark.parametrize("shown", ["kernels 3", "ernels 2", "kernels", "kernels 2\nfallbacks none", "kernels ... none"])
def test_stale_output_is_noticed(shown):
    printed = "kernels 2\ntime 0.3 s\nfallbacks none\n"
    assert_shows(["kernels 2\ntime ... s", "kernels 2\n...\nfallbacks none"], printed)
    with pytest.raises(AssertionError):
        assert_shows([shown], printed)


def test_a_stale_option_is_noticed():
    with pytest.raises(click.NoSuchOption):
        parse("firesteel bisect HEAD~1 HEAD bert --no-such-option")

"""What must hold where firesteel compiles nothing. `test_platforms.py` runs this file in a process of its own.

On such a platform, run it directly, with the reason that the warning should give: `platform_cases.py free-threaded`.
On Linux, `--as-windows` first takes away what Windows lacks.
"""

import copy
import ctypes
import importlib
import importlib.util
import mmap
import os
import pickle
import pkgutil
import select
import signal
import sys
import tempfile
import warnings
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from torch import nn

SAVED = Path(__file__).parent / "saved" / "format_2.firesteel"
RESULTS = str(Path(__file__).parent / "bench" / "comparison" / "results_1.csv")


def remove(module, names):
    for name in names.split():
        delattr(module, name)


def pretend_to_be_windows():
    sys.platform = "win32"
    remove(os, "sched_getaffinity sched_setaffinity pipe2 O_PATH")
    sys.modules.update(fcntl=None, resource=None, llvmlite=None, triton=None)
    remove(sys, "abiflags")
    remove(os, "register_at_fork fork geteuid getuid uname sysconf killpg O_NOFOLLOW O_NONBLOCK O_CLOEXEC")
    remove(mmap, "MADV_HUGEPAGE MAP_PRIVATE PROT_READ PROT_EXEC")
    remove(signal, "SIGBUS SIGHUP SIGSTOP SIGCONT SIGKILL SIGPROF setitimer")
    remove(select, "poll")
    open_library = ctypes.CDLL.__init__
    # There is no library of the whole process, so `CDLL(None)` raises `TypeError`.
    ctypes.CDLL.__init__ = lambda self, name, *args, **kwargs: open_library(self, os.fspath(name), *args, **kwargs)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 4))

    def forward(self, x):
        return self.layers(x)

    def twice(self, x):
        return self.layers[2](self.layers[0](self(x)))


def function(x):
    return x.sin() * 2


@contextmanager
def one_warning(reason):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    ours = [x for x in caught if x.category.__name__ == "FallbackWarning"]
    assert len(ours) == 1 and reason in str(ours[0].message), [str(x.message) for x in ours]


def assert_explains(report, reason):
    assert report.variants == report.kernels == 0 and report.eager_calls > 0
    assert reason in report.notes[-1] and reason in report.fallbacks[0]


def check_functions(firesteel, reason, x):
    for options in ({}, {"inputs": (x,), "background": True}, {"search_space": 1, "target": "avx2"}):
        with one_warning(reason):
            fast = firesteel.compile(function, **options)
            assert all(torch.equal(fast(y), function(y)) for y in (x, x, x[0].double()))
            fast.wait()
            fast.refresh()
        assert_explains(fast.report(), reason)


def check_methods(firesteel, reason, x):
    class Counter:
        count = 0

        @firesteel.compile
        def add(self, x):
            self.count += 1
            return x + self.count

    counter = Counter()
    with one_warning(reason):
        assert torch.equal(counter.add(x), x + 1) and torch.equal(counter.add(x), x + 2)
    assert_explains(counter.add.report(), reason)


def check_modules(firesteel, reason, x):
    model = Net()
    for options in ({}, {"quantize": "int8", "calibration": [(x,)]}):
        with one_warning(reason):
            fast = firesteel.compile(model, **options)
            assert torch.equal(fast(x), model(x)) and torch.equal(fast.forward(x), model(x))
            assert torch.equal(fast.twice(x), model.twice(x))
            got, want = (torch.autograd.grad(f(x).sum(), [*model.parameters()]) for f in (fast, model))
            assert all(map(torch.equal, got, want))
        assert_explains(fast.report(), reason)
    for clone in (copy.deepcopy(fast), pickle.loads(pickle.dumps(firesteel.compile(model)))):
        with one_warning(reason):
            assert torch.equal(clone(x), model(x))


def check_generation(firesteel, reason, model):
    settings = {"inputs": torch.tensor([[1, 2, 3]]), "max_new_tokens": 40, "do_sample": False, "pad_token_id": 0}
    with one_warning(reason):
        fast = firesteel.compile(model)
        assert torch.equal(fast.generate(**settings), model.generate(**settings))
    assert_explains(fast.report(), reason)
    assert len(fast.report().notes) == 1


def check_backend(firesteel, reason, x):
    model, backend = Net(), importlib.import_module("firesteel.backend").backend
    with one_warning(reason):
        assert torch.equal(torch.compile(function, backend=backend)(x), function(x))
        fast = torch.compile(model, backend=backend)
        got, want = (torch.autograd.grad(f(x).sum(), [*model.parameters()]) for f in (fast, model))
        assert all(map(torch.equal, got, want))
        with torch.no_grad():
            assert torch.equal(fast(x[:2]), model(x[:2]))
    assert_explains(firesteel.backend_report(), reason)
    with pytest.raises(firesteel.UnsupportedError, match=reason):
        torch.compile(lambda x: x + 1, backend=backend, options={"strict": True})(x)


def check_errors(firesteel, reason, x):
    for work in (
        lambda: firesteel.compile(function, strict=True)(x),
        lambda: firesteel.compile(Net(), (x,), strict=True),
        lambda: firesteel.compile(Net(), strict=True).twice(x),
        lambda: firesteel.compile(Net()).save("unwritten.firesteel"),
        lambda: firesteel.compile(Net()).export("unwritten"),
        lambda: firesteel.load(SAVED),
    ):
        with pytest.raises(firesteel.UnsupportedError, match=reason):
            work()


def check_commands(reason):
    from firesteel.cli import COMMANDS, main

    lines = [f"{name} lennard_jones" for name in ("run", "bench", "profile", "explain", "tune", "export")]
    lines += ["bench gpt2 --generate 4", "bisect HEAD~1 HEAD lennard_jones"] + ["serve"] * ("AVX2" not in reason)
    for line in lines:
        done = CliRunner().invoke(main, line)
        assert done.exit_code == 1 and reason in done.stderr and done.stderr.count("\n") == 1, (line, done.output)
    lines = ["--help", "cache", "cache --clear", "database", "bench --list", *[f"{x} --help" for x in COMMANDS]]
    for line in (*lines, ["compare", RESULTS, RESULTS]):
        done = CliRunner().invoke(main, line, catch_exceptions=False)
        assert done.exit_code == 0, (line, done.output)
    assert "speed-up" in CliRunner().invoke(main, ["bench", "--from", RESULTS]).stdout


def check_imports(firesteel):
    """But for the programs that only a compile or a benchmark starts, and what needs a package that is absent."""
    for found in pkgutil.walk_packages(firesteel.__path__, "firesteel."):
        if not found.name.endswith(("__main__", "bench.worker")):
            try:
                importlib.import_module(found.name)
            except ModuleNotFoundError as error:
                assert error.name.partition(".")[0] not in (*sys.stdlib_module_names, "firesteel"), found.name


def language_model():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_layer": 1, "n_head": 2, "n_embd": 8, "vocab_size": 32, "bos_token_id": None, "eos_token_id": None}
    return GPT2LMHeadModel(GPT2Config(**sizes)).eval()


def main(reason, *flags):
    # Other packages are to see the real platform as they load.
    x, model = torch.randn(3, 4), language_model() if importlib.util.find_spec("transformers") else None
    torch.compile(lambda x: -x, backend="eager")(x)
    if "--as-windows" in flags:
        for name in ("asyncio", "sqlite3", "platformdirs", "multiprocessing.connection", "tqdm", "matplotlib.figure"):
            importlib.import_module(name)
        pretend_to_be_windows()
    import firesteel

    for check in (check_functions, check_methods, check_modules, check_backend, check_errors):
        check(firesteel, reason, x)
    if model:
        check_generation(firesteel, reason, model)
    assert "firesteel.runtime.watchpoints" not in sys.modules and "firesteel.capture.python.frames" not in sys.modules
    check_commands(reason)
    check_imports(firesteel)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FIRESTEEL_CACHE_DIR"] = folder
        main(*sys.argv[1:])
    print("passed")

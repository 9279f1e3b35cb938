"""What cannot be traced soundly runs as Python, and the modules that it calls stay compiled."""

import collections
import contextlib
import datetime
import functools
import inspect
import io
import itertools
import logging
import os
import queue
import random
import subprocess
import sys
import threading
import time
import uuid
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from support import assert_same
from torch import nn

import firesteel
from firesteel.driver.recompilation import VARIANT_LIMIT

pytestmark = [pytest.mark.usefixtures("no_grad"), pytest.mark.filterwarnings("ignore::firesteel.FallbackWarning")]
X = torch.linspace(-1, 1, 12).reshape(3, 4)


class Around(nn.Module):
    """`action` sits between two layers, with writes to Python state and to a tensor before it."""

    def __init__(self, action, state=None):
        super().__init__()
        self.action, self.state, self.calls, self.log = action, state, 0, []
        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 4)
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.log.append(self.calls)
        self.total += torch.rand(())
        y = self.first(x)
        return self.last(y + self.action(self.state, y))


def history(compile, action, state=lambda: None, inputs=(X, X * 2, -X, X)):
    torch.manual_seed(0), random.seed(0), numpy.random.seed(0)
    model = Around(action, state())
    fast = compile(model)
    results = [fast(x) for x in inputs]
    return fast, (results, model.calls, model.log, model.total, random.random(), numpy.random.rand(), torch.rand(1))


def assert_like_eager(*args, **kwargs):
    fast, got = history(firesteel.compile, *args, **kwargs)
    assert_same(got, history(lambda model: model, *args, **kwargs)[1])
    return fast


def nonzero(state, y):
    return y.relu().nonzero().sum()


def nothing():
    return None


UNTRACEABLE = {
    "time": (lambda s, y: time.time() * 0, nothing),
    "perf_counter": (lambda s, y: time.perf_counter() * 0, nothing),
    "datetime": (lambda s, y: datetime.datetime.now().year * 0, nothing),
    "uuid": (lambda s, y: uuid.uuid4().int * 0, nothing),
    "random": (lambda s, y: random.random(), nothing),
    "randint": (lambda s, y: random.randint(0, 99), nothing),
    "Random": (lambda s, y: s.uniform(0, 1), lambda: random.Random(1)),
    "numpy.random": (lambda s, y: numpy.random.rand(), nothing),
    "default_rng": (lambda s, y: s.normal(), lambda: numpy.random.default_rng(1)),
    "a partial": (lambda s, y: s(), lambda: functools.partial(random.random)),
    "manual_seed": (lambda s, y: (torch.manual_seed(3), torch.rand(()))[1], nothing),
    "a file": (lambda s, y: int(s.readline()), lambda: io.StringIO("1\n2\n3\n4\n")),
    "numpy()": (lambda s, y: float(y.numpy().max()), nothing),
    "nonzero": (lambda s, y: y.relu().nonzero().sum(), nothing),
    "a mask": (lambda s, y: y[y > 0].sum(), nothing),
    "unique": (lambda s, y: y.round().unique().sum(), nothing),
}


@pytest.mark.parametrize("name", UNTRACEABLE)
def test_it_runs_as_python_with_one_warning_that_names_the_line(name):
    action, state = UNTRACEABLE[name]
    with pytest.warns(firesteel.FallbackWarning) as caught:
        report = assert_like_eager(action, state).report()
    (warning,) = [x for x in caught if x.category is firesteel.FallbackWarning]
    assert f"test_stepping_down.py:{action.__code__.co_firstlineno}" in str(warning.message)
    assert warning.filename == __file__
    assert (report.variants, report.eager_calls) == (2, 4)


@pytest.mark.parametrize("name", UNTRACEABLE)
def test_strict_raises_and_leaves_no_trace(name):
    model, before = Around(UNTRACEABLE[name][0], UNTRACEABLE[name][1]()), torch.get_rng_state()
    with pytest.raises(firesteel.UnsupportedError, match=r"test_stepping_down\.py:\d+"):
        firesteel.compile(model, strict=True)(X)
    assert (model.calls, model.log, model.total) == (0, [], 0) and torch.equal(torch.get_rng_state(), before)


def filled_queue():
    made = queue.Queue()
    for number in range(9):
        made.put(number)
    return made


def started(generator):
    next(generator)
    return generator


def accumulator():
    total = 0
    while True:
        total += yield total


def first_of(state, y):
    for number in state:
        return number


STATEFUL = {
    "a list's iterator": (lambda s, y: next(s), lambda: iter([1, 2, 3, 4, 5])),
    "count": (lambda s, y: next(s), itertools.count),
    "cycle": (lambda s, y: s.__next__(), lambda: itertools.cycle([1.0, 2.0, 3.0])),
    "a generator": (lambda s, y: next(s), lambda: (x * x for x in range(9))),
    "send": (lambda s, y: s.send(2), lambda: started(accumulator())),
    "a loop over an iterator": (first_of, lambda: iter(range(9))),
    "islice": (lambda s, y: sum(itertools.islice(s, 2)), itertools.count),
    "a queue": (lambda s, y: s.get(), filled_queue),
    "a deque": (lambda s, y: s.popleft(), lambda: collections.deque(range(9))),
    "a torch.Generator": (lambda s, y: torch.rand((), generator=s), lambda: torch.Generator().manual_seed(1)),
    "random behind iter": (lambda s, y: next(iter(random.random, None)), nothing),
    "random behind map": (lambda s, y: sum(map(numpy.random.normal, [0.0, 1.0])), nothing),
    "random as a key": (lambda s, y: max(range(1, 50), key=random.getrandbits), nothing),
    "random as a factory": (lambda s, y: collections.defaultdict(random.random)[0], nothing),
    "a data loader": (lambda s, y: next(s), lambda: iter(torch.utils.data.DataLoader(torch.arange(9.0)))),
}


@pytest.mark.parametrize("name", STATEFUL)
def test_hidden_state_advances_once_a_call(name):
    assert assert_like_eager(*STATEFUL[name]).report().variants


@pytest.mark.parametrize("name", [name for name in STATEFUL if not name.startswith("random")])
def test_hidden_state_advances_once_before_something_untraceable(name):
    action, state = STATEFUL[name]
    assert assert_like_eager(lambda s, y: action(s, y) + nonzero(s, y), state).report().eager_calls == 4


FILES = {
    "read_text": (lambda path, x: path.write_text(str(x)), lambda path: float(path.read_text())),
    "getsize": (lambda path, x: path.write_text("x" * x), os.path.getsize),
    "loadtxt": (lambda path, x: path.write_text(str(x)), lambda path: float(numpy.loadtxt(path))),
    "torch.load": (lambda path, x: torch.save(torch.tensor(x), path), torch.load),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_read_at_each_call(name, tmp_path):
    (write, read), path = FILES[name], tmp_path / "file"
    fast = firesteel.compile(lambda x: x + read(path))
    for number in (1, 2, 3):
        write(path, number)
        assert_same(fast(X), X + number)


@pytest.mark.parametrize("how", ["a file", "print", "stdout", "logging", "a warning"])
def test_output_before_something_untraceable_comes_once_a_call(how, tmp_path, capsys, caplog, recwarn):
    warnings.simplefilter("default")  # which shows a warning once for each line
    with open(tmp_path / "log", "w", buffering=1) as file:
        say, heard = {
            "a file": (lambda: print("tick", file=file), (tmp_path / "log").read_text),
            "print": (lambda: print("tick"), lambda: capsys.readouterr().out),
            "stdout": (lambda: sys.stdout.write("tick"), lambda: capsys.readouterr().out),
            "logging": (lambda: logging.getLogger("user").error("tick"), lambda: caplog.text),
            "a warning": (lambda: warnings.warn("tick", stacklevel=1), lambda: [str(x.message) for x in recwarn]),
        }[how]
        fast = firesteel.compile(lambda x: (say(), x.nonzero())[1])
        fast(X), fast(X)
    assert heard().count("tick") == (1 if how == "a warning" else 2)


def excepting(x, index):
    try:
        return x.index_select(0, index)
    except (IndexError, RuntimeError):
        return x[:1]


def suppressing(x, index):
    with contextlib.suppress(IndexError, RuntimeError):
        return x.index_select(0, index)
    return x[:1]


@contextlib.contextmanager
def forgiving():
    try:
        yield
    except Exception:
        return


class Forgiving:
    def __enter__(self):
        return self

    def __exit__(self, *error):
        return True


def managed(manager):
    def program(x, index):
        with manager():
            return x.index_select(0, index)
        return x[:1]

    return program


def factorising(x, index):
    try:
        return torch.linalg.cholesky(torch.eye(2) * (5 - index))
    except torch.linalg.LinAlgError:
        return x[:1]


@pytest.mark.parametrize(
    "program",
    [excepting, suppressing, managed(forgiving), managed(Forgiving), factorising],
    ids=["except", "suppress", "contextmanager", "__exit__", "cholesky"],
)
def test_an_operators_error_reaches_the_programs_handler(program):
    fast = firesteel.compile(program)
    for index in map(torch.tensor, ([1], [7], [2])):
        assert_same(fast(X, index), program(X, index))


def test_a_handler_for_another_error_is_no_obstacle():
    def program(x, index):
        try:
            return x.index_select(0, index) * {}["scale"]
        except KeyError:
            return x.index_select(0, index)

    assert_same(firesteel.compile(program, strict=True)(X, torch.tensor([1])), X[1:2].clone())


def test_a_call_that_raises_leaves_what_eager_leaves():
    model = Around(lambda s, y: s.pop(), [1.0])
    fast = firesteel.compile(model)
    fast(X)
    with pytest.raises(IndexError, match="pop from empty list"):
        fast(X)
    assert (model.calls, model.log, model.state) == (2, [1, 2], [])


def test_only_the_modules_around_the_obstacle_run_as_python():
    def run(compile):
        torch.manual_seed(0)
        fast = compile(nn.Sequential(nn.Linear(4, 4), nn.Sequential(Around(nonzero), nn.Linear(4, 4))))
        return fast, [fast(X), fast(-X)]

    with pytest.warns(firesteel.FallbackWarning) as caught:
        fast, got = run(firesteel.compile)
    assert_same(got, run(lambda model: model)[1])
    assert len(caught) == 1 and fast.report().variants == 4


def test_hooks_run_once_on_a_module_that_runs_as_python():
    model, seen = Around(nonzero), []
    for module in (model, model.first):
        module.register_forward_hook(lambda module, args, result: seen.append(type(module)))
    fast = firesteel.compile(model)
    fast(X), fast(X)
    assert seen == [nn.Linear, Around] * 2


def test_gradients_pass_through_python_and_the_compiled_modules():
    model = Around(lambda s, y: y[y > 0].sum())
    with torch.enable_grad():
        got, want = (torch.autograd.grad(f(X).sum(), model.first.weight) for f in (firesteel.compile(model), model))
    assert_same(got, want)


def test_modules_that_are_made_at_each_call_are_not_compiled_each_time():
    fast = assert_like_eager(lambda s, y: nonzero(s, y) + nn.Softmax(1)(y), inputs=[X] * 8)
    assert fast.report().variants <= 3


def test_a_first_call_that_alone_is_untraceable_does_not_decide_the_rest():
    def set_up(state, y):
        if not state:
            state.append(float(y.numpy().max()))
        return state[0]

    assert assert_like_eager(set_up, list, inputs=[X] * 8).report().eager_calls <= 2


def test_a_flag_that_leads_to_an_obstacle_leaves_the_other_calls_compiled():
    fast = firesteel.compile(lambda x, mode: x * 2 if mode == "plain" else x.nonzero())
    for mode in ("debug", "plain") * 4:
        assert_same(fast(X, mode), fast.__wrapped__(X, mode))
    assert fast.report().eager_calls == 4


def test_beyond_the_variant_limit_the_modules_stay_compiled():
    layer = nn.Linear(4, 4)
    fast = firesteel.compile(lambda x, name: (layer(x), name.upper()))
    with pytest.warns(firesteel.FallbackWarning, match="'name' keeps changing") as caught:
        for number in range(VARIANT_LIMIT + 4):
            assert_same(fast(X, f"n{number}"), (layer(X), f"N{number}"))
    assert len(caught) == 1 and (fast.report().variants, fast.report().eager_calls) == (VARIANT_LIMIT + 1, 4)


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        return self.layer(x) + nonzero(None, x)


@pytest.mark.parametrize("background", [False, True])
def test_threads_share_a_program_that_runs_as_python(background):
    model = Plain()
    fast, inputs = firesteel.compile(model, background=background), [X * scale for scale in range(-12, 12)]
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(torch.no_grad()(lambda x: fast(x)), inputs, timeout=60))
    fast.wait()
    assert_same(got, [model(x) for x in inputs])
    assert_same(fast(X), model(X))
    fast.wait()
    assert fast.report().variants == 1


def test_a_program_may_wait_for_a_thread_that_compiles():
    inner = firesteel.compile(nn.Linear(4, 4))

    def program(x):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(torch.no_grad()(lambda: inner(x))).result(timeout=30)

    assert_same(firesteel.compile(program)(X), inner.__wrapped__(X))


def test_a_running_pool_gets_each_job_once():
    done = []
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        fast = firesteel.compile(lambda x: (pool.submit(done.append, 1).result(timeout=10), x * 2)[1])
        assert_same([fast(X) for _ in range(3)], [X * 2 for _ in range(3)])
    assert done == [1, 1, 1]


def test_other_threads_modules_are_left_alone():
    other = nn.Linear(4, 4)

    def program(x):
        thread = threading.Thread(target=other, args=(x,))
        thread.start(), thread.join()
        return x

    fast = firesteel.compile(program)
    fast(X), other(X)
    assert fast.report().variants == 0


TOOLS = {
    "dynamo": lambda model: torch.compile(model, backend="eager", fullgraph=True),
    "export": lambda model: torch.export.export(model, (X,)).module(),
    "fx": torch.fx.symbolic_trace,
    "script": torch.jit.script,
    "trace": lambda model: torch.jit.trace(model, X),
}


@pytest.mark.parametrize("inside", [False, True], ids=["beside", "inside"])
@pytest.mark.parametrize("tool", TOOLS)
def test_other_compilers_work_while_modules_are_intercepted(tool, inside):
    fast, model = firesteel.compile(Plain()), nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    fast(X)
    other = TOOLS[tool](model)
    run = firesteel.compile(lambda x: (x.nonzero(), other(x))[1]) if inside else other
    assert_same([run(X), run(-X)], [model(X), model(-X)])
    torch.compiler.reset()


def test_nn_module_is_as_it_was_once_the_program_is_dropped():
    script = f"""
import gc, warnings, torch, firesteel
from torch import nn
{inspect.getsource(nonzero)}
{inspect.getsource(Plain)}
warnings.simplefilter("ignore")
before = dict(vars(nn.Module))
gc.disable()
fast = firesteel.compile(Plain())
fast(torch.ones(3, 4))
assert fast.report().variants == 1
del fast
print([name for name, x in vars(nn.Module).items() if before.get(name, 0) is not x])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.stdout.strip() == "[]", done.stderr

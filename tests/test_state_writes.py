"""Each call leaves the Python state that eager would leave, and takes and gives any object."""

import gc
import signal
import sys
import threading
import time
import types
from collections import deque

import numpy as np
import pytest
import torch
from plans import graph_of
from test_state_reads import at_most_one_fallback, cases, example, namespace

import firesteel


def snapshot(x, seen=None):
    """A description that shows classes, order, contents, and which objects occur twice."""
    seen = {} if seen is None else seen
    kind = type(x).__name__
    if x is None or isinstance(x, (int, float, str, bytes, np.generic, type)):
        return kind, repr(x)
    if not isinstance(x, tuple):
        if id(x) in seen:
            return "again", seen[id(x)][0]
        seen[id(x)] = len(seen), x
    if isinstance(x, (torch.Tensor, np.ndarray)):
        return kind, str(x.dtype), x.tolist()
    if isinstance(x, set):
        return kind, sorted(map(repr, x))
    items = [*x.items()] if isinstance(x, dict) else [*x] if isinstance(x, (tuple, list, deque, bytearray)) else []
    items += [(name, y) for name, y in getattr(x, "__dict__", {}).items() if not name.startswith("__")]
    items += [(name, getattr(x, name)) for name in getattr(x, "__slots__", ()) if hasattr(x, name)]
    return kind, [snapshot(item, seen) for item in items]


def history(case, wrap, calls):
    """The set-up may define `arguments(step)` and `state()`. By default, all the state hangs on `o`."""
    setup, body = case[:2]
    body = "".join(f"\n {line}" for line in ["y = x * 2", *body.split("\n"), "return y"])
    defaults = "def state(): return o\ndef arguments(step): return ()"
    with namespace(defaults, setup, f"def f(x, a=None, b=None):{body}") as names:
        program, steps = wrap(names["f"]), []
        for step in range(calls):
            args = example(step), *names["arguments"](step)
            try:
                result = program(*args)
            except (ValueError, IndexError) as error:
                result = type(error)
            steps.append((snapshot((result, args, names["state"]())), result))
        return program, [described for described, _ in steps], snapshot([result for _, result in steps])


def assert_leaves_eagers_state(case, calls=8, variants=None, strict=True):
    _, want, all_wanted = history(case, lambda f: f, calls)
    compiled, got, all_results = history(case, lambda f: firesteel.compile(f, strict=strict), calls)
    for step in range(calls):
        assert got[step] == want[step], f"after call {step}"
    assert all_results == all_wanted, "results of different calls share other objects than eager's"
    assert variants is None or compiled.report().variants <= variants, compiled.report()


# The set-up, and the body of `f(x, a, b)`, between `y = x * 2` and `return y`.
WRITES = {
    "counter": ("", "o.k += 1"),
    "counter in use": ("", "o.k += 1; y = x * o.k"),
    "countdown": ("", "o.k -= 1; y = x * o.k"),
    "decay": ("o.k = 1.0", "o.k *= 0.5; y = x * o.k"),
    "NumPy counter": ("o.k = np.int64(0)", "o.k += 1"),
    "global": ("n = 0; state = lambda: n", "global n; n += 1"),
    "closure": ("def make(n):\n def g():\n  nonlocal n; n += 1; return n\n return g\ng = make(0)", "y = y, g()"),
    "mutable default": ("def g(n=[0]): n[0] += 1; return n[0]", "y = y, g()"),
    "class attribute": ("Box.n = 0; state = lambda: (Box.n, o)", "type(o).n += 1"),
    "class attribute shadowed": ("Box.n = 0; state = lambda: (Box.n, o)", "o.n += 1"),
    "function attribute": ("def g(): pass\ng.n = 0; state = lambda: g.n", "g.n += 1"),
    "slot": ("o = Slots(); o.k = 0", "o.k += 1; o.other = y"),
    "property": ("Box.p = property(lambda s: s.k, lambda s, k: setattr(s, 'k', k))", "o.p += 1"),
    "frozen dataclass": ("o = dataclasses.make_dataclass('F', 'k', frozen=True)(0)", "object.__setattr__(o, 'k', y)"),
    "thread-local": ("o = threading.local(); o.k = 0", "o.k += 1"),
    "module": ("o = nn.Module(); o.k = 0; o.register_buffer('b', T(0))", "o.k += 1; o.b = o.b + x"),
    "buffer registered": ("o = nn.Module()", "o.register_buffer('b', y, persistent=False)"),
    "mode toggled": ("o = nn.Identity()", "o.train(not o.training)"),
    "rebinding": ("o.h = T(0)", "o.h = y = o.h + x"),
    "previous argument": ("o.h = None", "y = y if o.h is None else o.h + x; o.h = x"),
    "swap": ("o.a, o.b = T(1), T(2)", "o.a, o.b = o.b, o.a; y = o.a + x"),
    "swap of lists": ("o.a, o.b = [], []", "o.a, o.b = o.b, o.a; o.a.append(y)"),
    "tuple of tensors": ("o.h = T(0), T(1)", "h, c = o.h; o.h = c, h + x"),
    "in place": ("o.h = T(0)", "o.h += x"),
    "growing tensor": ("o.h = T(0)", "o.h = torch.cat([o.h, x])"),
    "sum of items": ("o.k = 0.0", "o.k += x.sum().item()"),
    "first-call flag": ("o.ready = False; o.h = T(0)", "if not o.ready: o.h.copy_(x); o.ready = True\ny = o.h + x"),
    "lazy attribute": ("", "if not hasattr(o, 'h'): o.h = y\ny = o.h + x"),
    "cached_property": ("class B(Box): p = functools.cached_property(lambda s: T(2))\no = B()", "y = o.p + x"),
    "attribute comes and goes": ("", "if hasattr(o, 'h'): del o.h\nelse: o.h = y"),
    "set and put back": ("", "old, o.k = o.k, 3; y = x * o.k; o.k = old"),
    "vars": ("", "vars(o).update(h=y, k=o.k + 1)"),
    "one list in two places": ("", "o.a = o.b = [y]"),
    "cycle": ("", "o.a = Box(parent=o, h=y); o.a.me = o.a"),
    "item of a list": ("o.a = [0, None]", "o.a[0] += 1; o.a[-1] = y"),
    "append and pop": ("o.a = [1]", "o.a.append(y); y = o.a.pop()"),
    "clear and refill": ("o.a = []", "o.a.clear(); o.a += [y, x]"),
    "sort": ("o.a = [2, 3, 1]", "o.a.sort(reverse=o.a[0] < 3)"),
    "ring buffer": ("o.a = [None] * 2", "o.a[o.k % 2] = y; o.k += 1"),
    "ring of rows": ("o.h = torch.zeros(3, 4)", "o.h[o.k % 3] = x; o.k += 1"),
    "bounded deque": ("o.q = deque(maxlen=2)", "o.q.append(y); y = o.q[0] + x"),
    "window": ("o.a = [T(0), T(0)]", "o.a = o.a[1:] + [y]"),
    "delay line": ("o.a = [T(0), T(0)]", "o.a.append(y); y = o.a.pop(0) + x"),
    "rotation": ("o.q = deque([2, 3])", "o.q.rotate(); y = x * o.q[0]"),
    "key moves to the end": ("o.d = {'a': 1, 'b': 2}", "key = next(iter(o.d)); o.d[key] = o.d.pop(key)"),
    "move_to_end": ("o.d = OrderedDict(a=1, b=2)", "o.d.move_to_end(next(iter(o.d)))"),
    "merge in place": ("o.d = {'n': 0}", "o.d |= {'h': y, 'n': o.d['n'] + 1}"),
    "Counter": ("o.c = Counter()", "o.c['a'] += 1"),
    "Counter.update": ("o.c = Counter()", "o.c.update('aab')"),
    "defaultdict": ("o.d = defaultdict(int)", "o.d['a'] += 1"),
    "set": ("o.s = set()", "o.s ^= {1}; o.s.add(2)"),
    "UserDict": ("o.d = UserDict(n=0)", "o.d['n'] += 1"),
    "object in a set": ("s = {o}", "for member in s: member.k += 1"),
    "object as a key": ("d = {o: 1}", "for key, n in d.items(): key.k += n"),
    "enum member": ("E = enum.Enum('E', 'a'); E.a.n = 0; state = lambda: E.a.n", "E.a.n += 1"),
    "counter as a key": ("o.k = 0", "o.k += 1; o.d = {o.k % 2: y}; o.s = {o.k % 2}"),
    "counter in an array": ("o.k = 0", "o.k += 1; o.a = np.array([o.k % 2])"),
    "counter as a default": ("o.k = 0", "o.k += 1; y = y, o.g() if o.k > 1 else 0; o.g = lambda k=o.k: k"),
    "counter read twice": ("o.a = [0]", "o.a[0] += 1; y = y, o.a[-1]"),
    "counter under two names": ("o.a = o.b = Box(n=0)", "o.a.n += 1; y = y, o.b.n"),
    "counter in a tuple": ("o.t = Pair(0, T(0))", "o.t = Pair(o.t.k + 1, o.t.other + x)"),
    "counter in a new object": ("o.d = Data(0)", "o.d = dataclasses.replace(o.d, k=o.d.k + 1)"),
    "deep copy": ("o.a = [Box(h=T(0))]", "o.k += 1; o.b = copy.deepcopy([o.k])"),
    "running maximum": ("o.k = 0.0", "o.k = max(o.k, x.max().item())"),
    "size": ("", "o.k += x.shape[0]"),
    "unchanged value": ("def arguments(s): o.k = s % 2; return ()", "o.k = 0"),
    "cleared when empty": ("o.a = []\ndef arguments(s): o.a += [0] * (s % 2); return ()", "o.a.clear()"),
    "written before it is read": ("o.d = {}\ndef arguments(s): o.d.clear(); return ()", "o.d[0] = y; y = len(o.d)"),
    "lock": ("lock = threading.Lock()", "with lock: o.k += 1"),
    "context manager": (
        "@contextlib.contextmanager\ndef counted():\n o.k += 1\n try: yield\n finally: o.k += 2",
        "with counted(): y = x * o.k",
    ),
}
LOGS = {
    "list": ("o.a = []", "o.a.append(y)"),
    "numbers": ("o.a = []", "o.a.append(x.sum().item())"),
    "records": ("o.a = []", "o.k += 1; o.a.append({'step': o.k, 'y': y})"),
    "deque": ("o.a = deque()", "o.a.append(y)"),
    "long bounded deque": ("o.a = deque(maxlen=30)", "o.a.append(y)"),
    "in place": ("o.a = []", "o.a += [y]"),
    "length": ("o.a = []", "o.a.append(y); y = x * len(o.a)"),
    "last item": ("o.a = [T(0)]", "o.a.append(o.a[-1] + x)"),
    "last item after the append": ("o.a = []", "o.a.append(y); y = o.a[-1]"),
    "defaultdict": ("o.d = defaultdict(list)", "o.d['a'].append(y)"),
    "setdefault": ("o.d = {}", "o.d.setdefault('a', []).append(y)"),
    "dict by step": ("o.d = {}", "o.k += 1; o.d[o.k] = y"),
    "list by step": ("o.a = [None] * 50", "o.k += 1; o.a[o.k] = y"),
    "hook": ("o.a = []; m = nn.Identity(); m.register_forward_hook(lambda *a: o.a.append(a[2].detach()))", "m(y)"),
    "schedule": ("table = [t / 4 for t in range(50)]", "y = x * table[o.k]; o.k += 1"),
}
OBJECTS = {
    "dataclass": ("arguments = lambda s: [Data(T(s))]", "y = Data(a.k + x, a)"),
    "changed dataclass": ("arguments = lambda s: [Data(s)]", "a.k += 1; a.other = y"),
    "namedtuple": ("arguments = lambda s: [Pair(T(s), 1)]", "y = a._replace(k=a.k + x)"),
    "UserDict": ("arguments = lambda s: [UserDict(k=T(s))]", "y = UserDict(k=Box(**a).k + x)"),
    "OrderedDict": ("arguments = lambda s: [OrderedDict(k=T(s))]", "a['y'] = y; y = a"),
    "defaultdict": ("arguments = lambda s: [defaultdict(list)]", "a['y'].append(y); y = a.copy()"),
    "namespace": ("arguments = lambda s: [NS(k=T(s))]", "y = NS(k=a.k + x)"),
    "deque": ("arguments = lambda s: [deque([T(s)], 1)]", "a.append(a[0] + x); y = deque(a, 2)"),
    "set": ("arguments = lambda s: [{1}]", "a.add(2); y = y, {3}"),
    "array": ("arguments = lambda s: [np.full(4, s, 'f')]", "y = torch.from_numpy(a) + x, np.zeros(2)"),
    "list": ("arguments = lambda s: [[T(s)]]", "a.append(y); y = a"),
    "dict": ("arguments = lambda s: [{'k': T(s)}]", "a['y'] = a.pop('k') + x"),
    "function": ("arguments = lambda s: [lambda x: x * 2]", "y = a(x)"),
    "closure": ("arguments = lambda s: [lambda x: x * s]", "y = a(x)"),
    "bound method": ("Box.g = lambda s, x: s.k + x; arguments = lambda s: [Box(k=T(s)).g]", "y = a(x)"),
    "cache": ("c = Box(keys=[T(0)]); arguments = lambda s: [c]", "a.keys[0] = torch.cat([a.keys[0], x]); y = y, a"),
    "growing list": ("log = []; arguments = lambda s: [log]", "a.append(y)"),
    "new constant containers": ("", "y = y, [], {'a': []}"),
    "held object as a result": ("o.a = []", "y = y, o, o.a"),
    "cyclic result": ("", "y = [y]; y.append(y)"),
    "exception as a result": ("", "y = y, KeyError('a')"),
}
ALIASES = {
    "argument is the state": ("arguments = lambda s: [o if s % 2 else Box(k=2)]", "a.k += 1; y = x * o.k"),
    "argument was the state": ("arguments = lambda s: [Box(k=2) if s % 2 else o]", "a.k += 1; y = x * o.k"),
    "two arguments": ("arguments = lambda s: [p := Box(k=2), p if s % 2 else Box(k=2)]", "a.k += 1; y = x * b.k"),
    "two lists": ("arguments = lambda s: [p := [], p if s % 2 else []]", "a.append(1); y = x * len(b)"),
    "list is the state": ("o.a = []; arguments = lambda s: [o.a if s % 2 else []]", "o.a.append(1); y = y, a[:1]"),
    "list is kept": ("arguments = lambda s: [[s]]", "o.a = a"),
    "identity of lists": ("o.a = []; arguments = lambda s: [o.a if s % 2 else []]", "y = y, a is o.a"),
    "tensor is the state": ("o.h = T(0); arguments = lambda s: [o.h if s % 2 else T(0)]", "o.h += x; y = a + x"),
    "identity of tensors": ("o.h = T(0); arguments = lambda s: [o.h if s % 2 else T(0)]", "y = y, a is o.h"),
    "view is kept": ("o.h = T(0)", "o.h += x; o.v = o.h[1:]"),
}
ERRORS = {
    "at the first call": ("", "o.k += 1\nif o.k == 3: raise ValueError\no.h = y"),
    "at a later call": ("o.a = []", "o.k += 1; o.a.append(y)\nif o.k == 6: raise ValueError\no.h = y"),
    "on data": ("o.a = []", "o.a.append(y)\nif x[0] == 3: raise ValueError\no.h = y"),
    "after a write in place": ("o.h = T(0)", "o.h += x; o.k += 1\nif o.k == 5: raise ValueError"),
    "end of a table": ("table = [2.0] * 6", "o.k += 1; y = x * table[o.k]; o.h = y"),
    "of an operator": ("arguments = lambda s: [torch.tensor([s % 5])]", "o.k += 1; y = x[a]; o.h = y"),
    "of an operator after a write in place": (
        "o.h = T(0); arguments = lambda s: [torch.tensor([s % 5])]",
        "o.k += 1; o.h += x; y = x[a]",
    ),
    "finally": ("arguments = lambda s: [torch.tensor([s % 5])]", "try: y = x[a]\nfinally: o.k += 1"),
}
# These may run as Python, but no write is lost or doubled.
INDIRECT = {
    "temporary hook": (
        "m = nn.Identity(); state = lambda: (o, len(m._forward_hooks))",
        "with m.register_forward_hook(lambda *a: setattr(o, 'h', a[2])): m(y)",
    ),
    "iterator": ("c = itertools.count()", "o.k += 1; o.n = next(c)"),
    "generator": ("c = (n for n in range(99))", "o.k += 1; o.n = next(c)"),
    "random": ("r = random.Random(0)", "o.k += 1; o.n = r.random()"),
    "NumPy random": ("r = np.random.default_rng(0)", "o.k += 1; o.n = r.random()"),
    "random factory": ("d = defaultdict(random.Random(0).random)", "o.n = d['k']; d.clear()"),
    "mapped random": ("r = np.random.default_rng(0)", "o.n = list(map(r.integers, [1000]))"),
    "mapped append": ("o.a = []", "list(map(o.a.append, [y]))"),
    "mapped setattr": ("", "list(map(setattr, [o], 'k', [o.k + 1]))"),
    "array": ("o.a = np.zeros(2)", "o.k += 1; o.a[0] += 1"),
    "array written with its own value": (
        "o.a = np.zeros(2)\ndef arguments(s): o.a[0] = s % 2; return ()",
        "o.a[0] = 0",
    ),
    "array through a tensor": ("o.a = np.zeros(4, 'f')", "torch.from_numpy(o.a).add_(x); y = y, float(o.a[0])"),
    "view of an array": ("o.a = np.zeros(2)", "o.v = o.a[1:]; y = y, np.shares_memory(o.v, o.a)"),
    "array under a new tensor": ("", "o.a = np.zeros(4, 'f'); torch.from_numpy(o.a).add_(x)"),
    "bound method is kept": ("", "o.a = []; o.add = o.a.append; o.add(y)"),
    "parameter replaced": ("o = nn.Module()", "o.w = nn.Parameter(y, requires_grad=False)"),
    "data rebound": ("o.h = T(0)", "o.h.data = o.h + x"),
    "gradient cleared": (
        "w = nn.Parameter(T(0)); state = lambda: w.grad\ndef arguments(s): w.grad = T(s); return ()",
        "w.grad = None",
    ),
    "bytearray": ("o.a = bytearray()", "o.a.append(1)"),
    "stream": ("s = io.StringIO(); state = s.getvalue", "s.write('a')"),
    "print to a stream": ("s = io.StringIO(); state = s.getvalue", "print('a', file=s)"),
    "queue": ("q = queue.Queue(); state = lambda: q.queue", "q.put(y)"),
    "simple queue": ("q = queue.SimpleQueue(); state = q.qsize", "q.put(y)"),
    "heap": ("o.a = []", "heapq.heappush(o.a, -len(o.a))"),
    "lock left held": ("g = threading.Lock(); state = g.locked", "g.release() if g.locked() else g.acquire()"),
    "environment": ("state = lambda: os.environ['N']", "os.environ['N'] = str(int(os.getenv('N', 0)) + 1)"),
    "context variable": ("v = contextvars.ContextVar('v', default=0); state = v.get", "v.set(v.get() + 1)"),
    "cache cleared": ("g = functools.cache(lambda: setattr(o, 'k', o.k + 1))", "g.cache_clear(); g()"),
    "cached function that counts": ("g = functools.cache(lambda: setattr(o, 'k', o.k + 1))", "o.k += 1; g()"),
    "weak proxy": ("p = weakref.proxy(o)", "p.k += 1"),
    "hash": ("import hashlib; h = hashlib.sha1(); state = h.hexdigest", "h.update(b'a')"),
    "class": ("class B(Box): pass", "o.__class__ = B if type(o) is Box else Box"),
    "attribute of an argument": ("", "x.tag = o.k; o.k += 1; y = y, x.tag"),
    "numpy()": ("o.a = []", "o.a.append(y); o.k += 1; o.n = y.numpy()"),
    "shape from data": ("o.a = []", "o.a.append(y); o.k += len(x.nonzero())"),
    "logged tensor": (
        "o.a = []; g = logging.Logger('g'); g.addFilter(lambda r: o.a.append(r.getMessage()))",
        "g.warning('%s', y)",
    ),
}


@cases(WRITES)
def test_write(case):
    assert_leaves_eagers_state(case, calls=10, variants=6)


@cases(LOGS)
def test_log_grows_without_using_up_variants(case):
    assert_leaves_eagers_state(case, calls=40, variants=4)


@cases(OBJECTS)
def test_object_as_argument_or_result(case):
    assert_leaves_eagers_state(case, variants=4)


@cases(ALIASES)
def test_aliasing(case):
    with at_most_one_fallback():
        assert_leaves_eagers_state(case, strict=False)


@cases(ERRORS)
def test_error_leaves_the_writes_before_it(case):
    assert_leaves_eagers_state(case)


@cases(INDIRECT)
def test_indirect_write(case):
    with at_most_one_fallback():
        assert_leaves_eagers_state(case, calls=4, strict=False)


def test_refusal_under_strict_leaves_no_write():
    setup = "o.a, o.d, o.s, o.h = [1], {'a': 1, 'b': 2}, set(), T(0)"
    writes = "o.k += 1; o.new = x * 2; o.a.append(x); del o.d['a']; o.s.add(1); o.h += x; Box.c = 1"
    with namespace(setup, f"def f(x): {writes}; return random.random()") as names:
        before = snapshot(names["o"])
        with pytest.raises(firesteel.UnsupportedError, match=r"random.*program\.py:\d+"):
            firesteel.compile(names["f"], strict=True)(example())
        assert snapshot(names["o"]) == before and not hasattr(names["Box"], "c")


def test_returned_closure_holds_its_own_calls_tensors():
    def program(x):
        y = x * 2
        return lambda: y

    compiled = firesteel.compile(program, strict=True)
    getters = [compiled(example(step)) for step in range(3)]
    assert [get().tolist() for get in getters] == [(example(step) * 2).tolist() for step in range(3)]


@pytest.mark.parametrize("warm", [False, True], ids=["cold", "warm"])
def test_threads_lose_no_write(warm):
    state, lock = types.SimpleNamespace(count=0, total=torch.zeros(4), log=[]), threading.Lock()

    def program(x):
        with lock:
            state.count += 1
            state.total = state.total + x
            state.log.append(state.count)

    compiled = firesteel.compile(program, strict=True)

    def run():
        for _ in range(25):
            compiled(torch.ones(4))

    if warm:
        run()
    threads = [threading.Thread(target=run, daemon=True) for _ in range(4 - warm)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert (state.count, state.total.tolist(), state.log) == (100, [100.0] * 4, list(range(1, 101)))


def test_a_signal_handler_that_interrupts_tracing_is_no_part_of_the_program():
    seen = []

    def program(x):
        for _ in range(200_000):
            pass
        return x + 1

    previous = signal.signal(signal.SIGVTALRM, lambda *_: seen.append(time.time()))
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.001, 0.001)
    try:
        fast = firesteel.compile(program, (torch.ones(2),), strict=True)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
    count = len(seen)
    assert fast(torch.ones(2)).tolist() == [2, 2] and len(seen) == count > 0


def test_the_collectors_callbacks_are_no_part_of_the_program():
    seen = []

    def program(x):
        return x + len([[] for _ in range(5000)])

    gc.callbacks.append(lambda phase, figures: seen.append(time.time()))
    try:
        assert graph_of(program, torch.ones(2)).outputs  # unlike `compile`, this leaves the collector on
    finally:
        gc.callbacks.pop()
    assert seen


def test_the_first_use_of_an_operators_name_changes_no_state():
    library = torch.library.Library("firesteel_first_use", "DEF")
    library.define("twice(Tensor x) -> Tensor")
    library.impl("twice", lambda x: x * 2, "CompositeImplicitAutograd")
    vars(torch.ops).pop("firesteel_first_use", None)
    fast = firesteel.compile(lambda x: torch.ops.firesteel_first_use.twice.default(x), (torch.ones(2),), strict=True)
    assert fast(torch.ones(2)).tolist() == [2, 2] and fast.report().variants == 1


def test_an_import_may_set_up_what_the_program_has_read(tmp_path, monkeypatch):
    package = types.ModuleType("lazy_package")
    package.__path__ = [str(tmp_path)]
    (tmp_path / "part.py").write_text("SCALE = 3")
    monkeypatch.setitem(sys.modules, "lazy_package", package)
    exec("import importlib\ndef __getattr__(name): return importlib.import_module(f'{__name__}.{name}')", vars(package))
    fast = firesteel.compile(lambda x: x * package.part.SCALE, strict=True)
    try:
        assert [fast(torch.ones(1)).item() for _ in range(2)] == [3, 3] and fast.report().variants == 1
    finally:
        del sys.modules["lazy_package.part"]


def nested(x, depth, wrap):
    for _ in range(depth):
        x = wrap(x)
    return x


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: (x,), lambda x: {0: x}], ids=["list", "tuple", "dict"])
def test_arguments_may_be_nested_to_the_stated_depth(wrap):
    def innermost(x):
        return x + 1 if isinstance(x, torch.Tensor) else innermost(x[0])

    fast = firesteel.compile(innermost, strict=True)
    for size in (2, 3):
        assert fast(nested(torch.ones(size), 200, wrap)).tolist() == [2] * size
    loop = []
    loop.append(wrap(loop))
    for argument in (nested(torch.ones(2), 201, wrap), nested(torch.ones(2), 5000, wrap), loop):
        with pytest.raises(firesteel.UnsupportedError, match="nested more than 200"):
            fast(argument)

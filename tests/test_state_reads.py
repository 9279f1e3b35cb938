"""Whatever Python value a program has read, a change to it gives eager's answer at the next call.

A case is source text, which is run twice in namespaces of their own: once eagerly and once compiled.
"""

import math
import os
import threading
import types
import warnings
from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
from support import assert_same

import firesteel

PRELUDE = """
import abc, array, bisect, builtins, contextlib, contextvars, copy, dataclasses, enum, functools, heapq, inspect, io
import itertools, json, logging, math, numbers, operator, os, queue, random, sys, threading, types, weakref
from collections import ChainMap, Counter, OrderedDict, UserDict, UserList, defaultdict, deque, namedtuple
from types import SimpleNamespace as NS
import numpy as np, torch
from torch import nn

class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)

class Slots:
    __slots__ = ("k", "other")

@dataclasses.dataclass
class Data:
    k: object = 2
    other: object = None

Pair = namedtuple("Pair", "k other")

def T(value):
    return torch.full((4,), float(value))

o = Box(k=2)
"""


@contextmanager
def namespace(*sources):
    """The source may hand `cleanup`, an `ExitStack`, what it does to the process."""
    with ExitStack() as cleanup, torch.no_grad(), mock.patch.dict(os.environ):
        names = {"__name__": __name__, "cleanup": cleanup}
        exec(compile("\n".join([PRELUDE, *sources]), "program.py", "exec"), names)
        yield names


@contextmanager
def at_most_one_fallback():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    messages = [str(x.message) for x in caught if x.category is firesteel.FallbackWarning]
    assert len(messages) <= 1, messages


def example(step=0):
    return torch.arange(1.0, 5.0) + step


def cases(table):
    return pytest.mark.parametrize("case", table.values(), ids=[name.replace(" ", "_") for name in table])


# The set-up, the factor by which the program multiplies its argument, and edits that each change that factor.
VARIABLES = {
    "global": ("k = 2", "k", "k = 3", "k = 2"),
    "builtin shadowed later": ("", "abs(-2)", "abs = lambda _: 3", "del abs"),
    "globals()": ("k = 2", "globals()['k']", "k = 3"),
    "eval": ("k = 2", "eval('k')", "k = 3"),
    "closure": ("g = (lambda k: lambda: k)(2)", "g()", "g.__closure__[0].cell_contents = 3"),
    "closure replaced": ("make = lambda k: lambda: k; g = make(2)", "g()", "g = make(3)"),
    "default": ("def g(k=2): return k", "g()", "g.__defaults__ = (3,)"),
    "keyword default": ("def g(*, k=2): return k", "g()", "g.__kwdefaults__['k'] = 3"),
    "mutable default": ("def g(k=[2]): return k[0]", "g()", "g.__defaults__[0][0] = 3"),
    "code": ("def g(): return 2", "g()", "g.__code__ = (lambda: 3).__code__"),
    "function attribute": ("def g(): return g.k\ng.k = 2", "g()", "g.k = 3"),
    "module attribute": ("m = types.ModuleType('m'); m.k = 2", "m.k", "m.k = 3"),
    "local import": (
        "m = sys.modules['held'] = types.ModuleType('held'); m.k = 2; cleanup.callback(sys.modules.pop, 'held')\n"
        "def g():\n from held import k\n return k",
        "g()",
        "m.k = 3",
        "m = sys.modules['held'] = types.ModuleType('held'); m.k = 2",
    ),
    "environment": ("", "int(os.getenv('GAIN', 2))", "os.environ['GAIN'] = '3'", "del os.environ['GAIN']"),
    "environment has": ("", "2 + ('GAIN' in os.environ)", "os.environ['GAIN'] = ''"),
    "context variable": ("v = contextvars.ContextVar('v', default=2)", "v.get()", "t = v.set(3)", "v.reset(t)"),
    "thread-local": ("t = threading.local()", "getattr(t, 'k', 2)", "t.k = 3", "del t.k"),
    "lru_cache": ("k = 2; g = functools.lru_cache(lambda: k)", "g()", "k = 3; g.cache_clear()"),
    "lru_cache of a list": ("g = functools.cache(lambda n: [n])", "g(2)[0]", "g(2)[0] = 3"),
    "weak reference": ("r = weakref.ref(o)", "r().k if r() else 2", "o.k = 3", "del o"),
    "weak values": ("d = weakref.WeakValueDictionary(a=o)", "d['a'].k", "o.k = 3"),
    "weak keys": ("d = weakref.WeakKeyDictionary({o: 2})", "d[o]", "d[o] = 3"),
    "partial": ("p = functools.partial(lambda k: k, k=2)", "p()", "p.keywords['k'] = 3"),
    "partial of a list": ("a = [2]; p = functools.partial(sum, a)", "p()", "a.append(1)"),
    "bound method of a dict": ("d = {'k': 2}; g = d.get", "g('k')", "d['k'] = 3"),
}
ATTRIBUTES = {
    "instance": ("", "o.k", "o.k = 3", "o = Box(k=2)", "o.__dict__ = {'k': 3}"),
    "class": ("Box.c = 2", "o.c", "Box.c = 3", "o.c = 2", "del o.c"),
    "base class": ("Box.c = 2\nclass B(Box): pass", "B.c", "Box.c = 3", "B.c = 2"),
    "added and deleted": ("", "2 + hasattr(o, 'z')", "o.z = 0", "del o.z", "Box.z = 0"),
    "__getattr__ added": ("", "getattr(o, 'z', 2)", "Box.__getattr__ = lambda *_: 3"),
    "__bool__ added": ("", "2 if o else 3", "Box.__bool__ = lambda _: False"),
    "dynamic name": ("o.j = 3; name = 'k'", "getattr(o, name)", "name = 'j'", "o.j = 2"),
    "property": ("Box.p = property(lambda s: s.k)", "o.p", "o.k = 3", "Box.p = property(lambda s: 2)"),
    "cached_property": ("class B(Box): p = functools.cached_property(lambda s: s.k)\no = B(k=2)", "o.p", "o.p = 3"),
    "slot": ("s = Slots()", "getattr(s, 'k', 2)", "s.k = 3", "del s.k"),
    "config": ("o.c = NS(a=Data(2))", "o.c.a.k", "o.c.a.k = 3", "o.c.a = Data(2)", "o.c = NS(a=Data(3))"),
    "vars": ("", "sum(vars(o).values())", "o.j = 1"),
    "patched method": ("Box.g = lambda s: 2", "o.g()", "Box.g = lambda s: 3", "o.g = lambda: 2"),
    "super": ("Box.g = lambda s: 2\nclass B(Box):\n def g(s): return super().g()", "B().g()", "Box.g = lambda s: 3"),
    "classmethod": ("Box.c = 2; Box.g = classmethod(lambda c: c.c)", "o.g()", "Box.c = 3"),
    "patched operator": ("Box.__getitem__ = lambda s, i: 2", "o[0]", "Box.__getitem__ = lambda s, i: 3"),
    "patched __call__": ("Box.__call__ = lambda s: 2", "o()", "Box.__call__ = lambda s: 3"),
    "patched __init__": ("", "Data().k", "Data.__init__ = lambda s: setattr(s, 'k', 3)"),
    "patched staticmethod": ("Box.c = staticmethod(lambda: 2)", "Box.c()", "Box.c = staticmethod(lambda: 3)"),
    "descriptor": ("class D(Box):\n def __get__(s, *_): return s.k\nBox.d = d = D(k=2)", "o.d", "d.k = 3"),
    "partialmethod": ("Box.g = p = functools.partialmethod(lambda s, k: k, 2)", "o.g()", "p.args = (3,)"),
    "singledispatch": ("g = functools.singledispatch(lambda _: 2)", "g(o)", "g.register(Box, lambda _: 3)"),
    "virtual subclass": ("class A(abc.ABC): pass", "2 + isinstance(o, A)", "A.register(Box)"),
    "attribute of a tuple": ("class P(Pair): pass\np = P(0, 0); p.z = 2", "p.z", "p.z = 3"),
    "attribute of a list": ("class L(list): pass\na = L(); a.z = 2", "a.z", "a.z = 3"),
    "isinstance after a change of class": ("class B(Box): pass", "2 + isinstance(o, B)", "o.__class__ = B"),
    "type after a change of class": ("class B(Box): pass", "2 + (type(o) is B)", "o.__class__ = B"),
    "enum": ("E = enum.Enum('E', {'a': 2, 'b': 3}); e = E.a", "e.value", "e = E.b"),
    "attribute of an enum member": ("E = enum.Enum('E', 'a'); E.a.k = 2", "E.a.k", "E.a.k = 3"),
    "list in an enum member": ("E = enum.Enum('E', {'a': [2]})", "E.a.value[0]", "E.a.value[0] = 3"),
    "attribute of a str": ("class S(str): pass\ns = S('a'); s.k = 2", "s.k", "s.k = 3"),
    "attrgetter": ("", "operator.attrgetter('k')(o)", "o.k = 3"),
    "copy": ("", "copy.copy(o).k", "o.k = 3"),
    "deepcopy": ("o.a = [2]", "copy.deepcopy(o).a[0]", "o.a[0] = 3"),
    "dataclasses.replace": ("d = Data()", "dataclasses.replace(d, other=1).k", "d.k = 3"),
    "dataclass equality": ("d = Data()", "2 + (d == Data(3))", "d.k = 3"),
    "format": ("", "int('{0.k}'.format(o))", "o.k = 3"),
    "match": ("def g():\n match o:\n  case Box(k=k): return k", "g()", "o.k = 3"),
    "identity": ("p = o", "2 + (p is o)", "p = Box()", "p = o", "p = Box()", "p = o"),
    "logger level": ("g = logging.Logger('g', 20)", "2 + (g.getEffectiveLevel() == 10)", "g.setLevel(10)"),
}
CONTAINERS = {
    "nested": ("d = {'a': [0, {'k': 2}]}", "d['a'][1]['k']", "d['a'][1]['k'] = 3", "d['a'].insert(1, {'k': 2})"),
    "last item": ("a = [2]", "a[-1]", "a.append(3)", "a.pop()"),
    "slice": ("a = [1, 2]", "sum(a[1:])", "a.append(1)"),
    "length": ("a = [0, 0]", "len(a)", "a.append(0)", "a.pop()"),
    "truth": ("a = []", "3 if a else 2", "a.append(0)", "a.clear()"),
    "list in a tuple": ("t = (1, [2])", "t[1][0]", "t[1][0] = 3"),
    "list in a namedtuple": ("t = Pair([2], 0)", "t.k[0]", "t.k[0] = 3"),
    "star arguments": ("a = [1, 2]", "max(*a)", "a.append(3)"),
    "star keywords": ("d = {'k': 2}", "Box(**d).k", "d['k'] = 3"),
    "comparison of lists": ("a = [[1]]", "2 + (a == [[2]])", "a[0][0] = 2"),
    "text of a list": ("a = [[2]]", "int(f'{a}'[2])", "a[0][0] = 3"),
    "json": ("d = {'a': [2]}", "json.loads(json.dumps(d))['a'][0]", "d['a'][0] = 3"),
    "missing key": ("d = {}", "d.get('k', 2)", "d['k'] = 3", "d.clear()"),
    "caught KeyError": ("d = {}\ndef g():\n try: return d[0]\n except KeyError: return 2", "g()", "d[0] = 3"),
    "order of a dict": ("d = {2: 0, 3: 0}", "next(iter(d))", "d[2] = d.pop(2)"),
    "order of an OrderedDict": ("d = OrderedDict({2: 0, 3: 0})", "next(iter(d))", "d.move_to_end(2)"),
    "objects in a list": ("a = [o]", "sum(b.k for b in a)", "o.k = 3"),
    "objects as keys": ("d = {Box(k=2): 0}", "sum(b.k for b in d)", "next(iter(d)).k = 3"),
    "objects in a set": ("s = {o}", "sum(b.k for b in s)", "o.k = 3"),
    "objects in a frozenset": ("s = frozenset({o})", "sum(b.k for b in s)", "o.k = 3"),
    "objects in a WeakSet": ("s = weakref.WeakSet([o])", "sum(b.k for b in s)", "o.k = 3"),
    "set": ("s = {1}", "2 + (0 in s)", "s.add(0)", "s.clear()"),
    "set operator": ("s = {1, 2}", "len(s | {1})", "s.add(0)"),
    "deque": ("q = deque([2], maxlen=1)", "q[0]", "q.append(3)"),
    "defaultdict": ("d = defaultdict(lambda: 2)", "d['k']", "d['k'] = 3", "d.clear()"),
    "Counter": ("c = Counter()", "2 + c['a']", "c.update('a')"),
    "ChainMap": ("c = ChainMap({}, {'k': 2})", "c['k']", "c['k'] = 3"),
    "UserDict": ("d = UserDict(k=2)", "d['k']", "d['k'] = 3"),
    "mapping proxy": ("d = {'k': 2}; p = types.MappingProxyType(d)", "p['k']", "d['k'] = 3"),
    "items of a mapping proxy": ("d = {'k': 2}; p = types.MappingProxyType(d)", "sum(p.values())", "d['k'] = 3"),
    "class namespace": ("Box.c = 2", "vars(Box)['c']", "Box.c = 3"),
    "sorted by a field": ("a = [o, Box(k=1)]", "max(a, key=lambda b: b.k).k", "o.k = 3"),
    "array in a list": ("a = [np.array([2.0])]", "float(np.concatenate(a)[0])", "a[0][0] = 3"),
    "array as an operand": ("a = np.array([2.0])", "float((a * 1)[0])", "a[0] = 3"),
    "array": ("a = np.array([2.0])", "float(a[0])", "a[0] = 3"),
    "sum of an array": ("a = np.array([2.0])", "float(np.sum(a))", "a += 1"),
    "NumPy scalar": ("k = np.float32(2)", "float(k)", "k = np.float32(3)", "k = np.int64(2)"),
    "bytearray": ("a = bytearray([2])", "a[0]", "a[0] = 3"),
}
TENSORS = {
    "global": ("w = T(2)", "w", "w.add_(1)", "w = T(2)", "w = T(3)", "w = T(4)", "w.data.add_(1)"),
    "closure": ("g = (lambda w: lambda: w)(T(2))", "g()", "g().numpy()[:] = 3"),
    "default": ("def g(w=T(2)): return w", "g()", "g.__defaults__ = (T(3),)"),
    "class": ("Box.w = T(2)", "o.w", "Box.w.data = T(3)", "o.w = T(2)"),
    "slot": ("s = Slots(); s.k = T(2)", "s.k", "s.k = T(3)", "s.k = T(2)", "s.k = T(3)"),
    "containers": ("d = {'a': [(T(2),)]}", "d['a'][0][0]", "d['a'][0] = (T(3),)", "d['a'] = [(T(2),)]"),
    "set": ("s = {T(2)}", "next(iter(s))", "next(iter(s)).add_(1)", "s.clear(); s.add(T(2))"),
    "keyed by a parameter": ("w = nn.Parameter(T(0)); d = {w: T(2)}", "d[w]", "d[w] = T(3)"),
    "concatenated": ("a = [T(2)]", "torch.cat(a)", "a[0] = T(3)"),
    "partial": ("p = functools.partial(torch.mul, other=T(2))", "p(x)", "p.keywords['other'] = T(3)"),
    "lru_cache": ("g = functools.cache(T)", "g(2)", "g(2).add_(1)", "g.cache_clear()"),
    "context variable": ("v = contextvars.ContextVar('v'); v.set(T(2))", "v.get()", "v.set(T(3))"),
    "attribute of a tensor": ("w = T(0); w.k = 2", "w.k", "w.k = 3"),
    "size": ("w = torch.zeros(2)", "len(w)", "w.data = torch.zeros(3)"),
    "item": ("w = torch.tensor(2.0)", "w.item()", "w.fill_(3)"),
    "gradient": ("w = nn.Parameter(T(0))", "2 if w.grad is None else w.grad", "w.grad = T(3)"),
    "from_numpy": ("a = np.full(4, 2, 'f')", "torch.from_numpy(a)", "a[1] = 3", "a = a + 1"),
    "made from a list": ("a = [2.0] * 4", "torch.tensor(a)", "a[1] = 3.0"),
    "list as an index": ("a = [0] * 4", "x[a]", "a[1] = 3"),
    "number becomes a tensor": ("", "o.k", "o.k = 3", "o.k = T(2)", "o.k = 3.0"),
}
MODULES = {
    "mode": ("m = nn.Identity()", "2 + m.training", "m.eval()"),
    "child": ("m = nn.Sequential(nn.Identity())", "m(x)", "m[0] = nn.Tanh()", "m.append(nn.Tanh())"),
    "forward": ("m = nn.Identity()", "m(x)", "m.forward = torch.tanh", "del m.forward"),
    "hook": ("m = nn.Identity()", "m(x)", "h = m.register_forward_hook(lambda *a: a[2].tanh())", "h.remove()"),
    "pre-hook": ("m = nn.Identity()", "m(x)", "m.register_forward_pre_hook(lambda _, a: a[0].tanh())"),
    "global hook": (
        "m = nn.Identity()",
        "m(x)",
        "h = cleanup.enter_context(nn.modules.module.register_module_forward_hook(lambda *a: a[2].tanh()))",
        "h.remove()",
    ),
    "buffer added": ("m = nn.Module()", "getattr(m, 'w', 2)", "m.register_buffer('w', T(3))"),
    "parameters": ("m = nn.ParameterList([T(2)])", "[*m.parameters()][-1]", "m.append(T(3))"),
    "patched function of torch": (
        "cleanup.callback(setattr, nn.functional, 'relu', nn.functional.relu); m = nn.ReLU()",
        "m(x)",
        "nn.functional.relu = lambda x, inplace: x.tanh()",
    ),
}
# C code reads these on the program's behalf. They may run as Python, but never answer from the past.
INDIRECT = {
    "view of a dict": ("d = {'k': 2}; v = d.values()", "sum(v)", "d['k'] = 3"),
    "length of a view": ("d = {0: 0, 1: 0}; v = d.keys()", "len(v)", "d[2] = 0"),
    "mapped method": ("d = {'k': 2}", "sum(map(d.get, 'k'))", "d['k'] = 3"),
    "method as a sort key": ("d = {2: 1, 3: 0}", "max([2, 3], key=d.get)", "d[3] = 2"),
    "mapped getattr": ("", "sum(map(getattr, [o], 'k'))", "o.k = 3"),
    "reduced getattr": ("o.c = Box(k=2)", "functools.reduce(getattr, ['c', 'k'], o)", "o.c.k = 3"),
    "mapped cache": ("k = 2; g = functools.cache(lambda _: k); g(0)", "sum(map(g, [0]))", "k = 3; g.cache_clear()"),
    "weak proxy": ("p = weakref.proxy(o)", "p.k", "o.k = 3"),
    "memoryview": ("a = bytearray([2]); v = memoryview(a)", "v[0]", "a[0] = 3"),
    "array of objects": ("a = np.array([o])", "a[0].k", "o.k = 3"),
    "stream": ("s = io.StringIO('2')", "int(s.getvalue())", "s.write('3')"),
    "lock": ("g = threading.Lock()", "2 + g.locked()", "g.acquire()"),
    "signature": ("def g(k=2): pass", "inspect.signature(g).parameters['k'].default", "g.__defaults__ = (3,)"),
    "arguments of an error": ("e = ValueError([2])", "e.args[0][0]", "e.args[0][0] = 3"),
}


def answers(case, wrap):
    setup, factor, *edits = case
    with namespace(setup, f"def f(x): return x * ({factor})") as names:
        program, results = wrap(names["f"]), []
        for edit in ("", *edits):
            exec(edit, names)
            results.append([program(example()), program(example())])
        return results


def assert_follows(case, strict=True):
    want = answers(case, lambda f: f)
    assert not any(torch.equal(want[at][0], want[at + 1][0]) for at in range(len(want) - 1)), "an edit does nothing"
    assert_same(answers(case, lambda f: firesteel.compile(f, strict=strict)), want)


@cases(VARIABLES)
def test_variable(case):
    assert_follows(case)


@cases(ATTRIBUTES)
def test_attribute(case):
    assert_follows(case)


@cases(CONTAINERS)
def test_container(case):
    assert_follows(case)


@cases(TENSORS)
def test_held_tensor(case):
    assert_follows(case)


@cases(MODULES)
def test_module(case):
    assert_follows(case)


@cases(INDIRECT)
def test_indirect_read(case):
    with at_most_one_fallback():
        assert_follows(case, strict=False)


@cases(
    {
        "another global": ("k = 2", "k", "j = {step}"),
        "another attribute": ("", "o.k", "o.other = {step}"),
        "another key": ("d = {'k': 2}", "d['k']", "d[{step}] = 0"),
        "another item": ("a = [2]", "a[0]", "a.append({step})"),
        "another member": ("s = set()", "2 + ('k' in s)", "s.add({step})"),
        "another environment variable": ("", "int(os.getenv('GAIN', 2))", "os.environ['OTHER'] = '{step}'"),
        "an equal string": ("k = 'ab'", "len(k)", "k = ''.join('ab')"),
        "the contents of a tensor": ("w = T(2)", "w", "w.fill_({step})"),
    }
)
def test_change_that_needs_no_variant(case):
    setup, factor, edit = case
    with namespace(setup, f"def f(x): return x * ({factor})") as names:
        compiled = firesteel.compile(names["f"], strict=True)
        for step in range(4):
            exec(edit.format(step=step), names)
            assert_same(compiled(example()), names["f"](example()))
        assert compiled.report().variants == 1


@cases(
    {
        "tensor": ("w", "w = T({step})"),
        "config": ("o.k", "o = Box(k=2)"),
        "dict": ("d['k']", "d = dict(k={step} / 2)"),
        "tuple": ("t[1]", "t = (0, {step} / 2)"),
        "array": ("torch.from_numpy(a)", "a = np.full(4, {step}, 'f')"),
        "item of an array": ("float(a[0])", "a = np.full(4, {step}, 'f')"),
        "length": ("len(a)", "a = [0] * {step}"),
        "context variable": ("v.get()", "v = globals().get('v') or contextvars.ContextVar('v'); v.set({step} / 2)"),
        "class attribute": ("Box.c", "Box.c = {step} / 2"),
        "closure": (
            "g()",
            "g = globals().get('g') or (lambda k: lambda: k)(0); g.__closure__[0].cell_contents = {step}",
        ),
    }
)
def test_state_that_keeps_changing_uses_few_variants(case):
    factor, edit = case
    with namespace(f"def f(x): return x * ({factor})") as names:
        compiled = firesteel.compile(names["f"], strict=True)
        for step in range(2, 10):
            exec(edit.format(step=step), names)
            assert_same(compiled(example()), names["f"](example()))
        assert compiled.report().variants <= 4, compiled.report()


def test_each_thread_reads_its_own_thread_local():
    local, results = threading.local(), []
    compiled = firesteel.compile(lambda x: x * local.k, strict=True)

    def run(k):
        local.k = k
        results.append(compiled(example()))

    run(2)
    for k in (3, 2, 3):
        (thread := threading.Thread(target=run, args=(k,))).start()
        thread.join()
    assert_same(results, [example() * k for k in (2, 3, 2, 3)])


# Run-time scalars

FLOATS, INTS = [0.25 + 0.75 * step for step in range(10)], list(range(10))
SCALARS = {
    "factor": ("x * t", FLOATS),
    "arithmetic": ("x * (1 - t**2 / 3)", FLOATS),
    "math": ("x * (math.exp(-t) + math.cos(t))", FLOATS),
    "numpy": ("x * np.sqrt(t)", FLOATS),
    "float": ("x * float(t)", INTS),
    "int": ("x * int(t * 3)", FLOATS),
    "round": ("x * round(t, 1)", FLOATS),
    "min and max": ("x * max(min(t, 5.0), 1.0)", FLOATS),
    "max of a list": ("x * max([t, 1.0])", FLOATS),
    "sum": ("x * sum([t, 1.0])", FLOATS),
    "divmod": ("x * divmod(t, 100)[1]", INTS),
    "isinstance": ("x * (t if isinstance(t, float) and not torch.is_tensor(t) else 0)", FLOATS),
    "abstract class": ("x * (t if isinstance(t, numbers.Integral) and type(t) is int else 0)", INTS),
    "branch": ("x * (t if t > 3 else -t)", FLOATS),
    "parity": ("x * (2 if t % 2 else 3)", INTS),
    "membership": ("x * (2 if t in (3, 4) else 3)", INTS),
    "list": ("x * table[t]", INTS),
    "tuple": ("x * frozen[t]", INTS),
    "array": ("x * numbers_[t]", INTS),
    "tensor": ("x * tensor[t]", INTS),
    "negative index": ("x * table[-t - 1]", INTS),
    "negative ints": ("x * t", [-t for t in INTS]),
    "NumPy floats": ("x * t", [np.float64(t) for t in FLOATS]),
    "NumPy ints": ("x * t", [np.int64(t) for t in INTS]),
    "special floats": ("x * t", [1.0, 2.0, 0.0, -0.0, math.inf, -math.inf, math.nan, 1e-320, 1e300]),
    "scalar tensor": ("x * torch.as_tensor(t) + torch.scalar_tensor(t)", FLOATS),
    "power": ("x * 0.5**t", INTS),
    "math of an int": ("x * math.sqrt(t + 1)", INTS),
    "int through min": ("x * min(t, 100) * (t / 10)", INTS),
    "clipped by NumPy": ("x * float(np.clip(t, 0.0, 9.0))", FLOATS),
    "torch.tensor": ("x * torch.tensor(t)", FLOATS),
    "torch.tensor of a list": ("x * torch.tensor([t])", INTS),
    "torch.full": ("torch.full((4,), t)", FLOATS),
    "clamp": ("x.clamp(max=t)", FLOATS),
    "alpha": ("torch.add(x, x, alpha=t)", FLOATS),
    "promotion": ("x.long() * t", FLOATS),
    "result": ("(x * 2, t + 1, [t / 2])", INTS),
}
TABLES = "table = [t / 4 for t in range(10)]; frozen = tuple(table); numbers_ = np.array(table)\n"


@pytest.mark.parametrize("held", [False, True], ids=["argument", "state"])
@cases(SCALARS)
def test_changing_number_uses_few_variants(case, held):
    expression, values = case
    program = f"def f(x, {'_' if held else 't'}=None): return {expression}"
    with namespace(TABLES, "tensor = torch.tensor(table)", program) as names:
        compiled = firesteel.compile(names["f"], strict=True)
        for names["t"] in values:
            args = (example(),) if held else (example(), names["t"])
            assert_same(compiled(*args), names["f"](*args))
        assert compiled.report().variants <= 5, compiled.report()


@cases(
    {
        "text": ("(x * 2, f'{t:.1f}', str(t), '%s' % t)", [0.5, 1.5, 2.5]),
        "range": ("x * len(range(t))", [2, 3, 4]),
        "key": ("x * {2: 3, 3: 2, 4: 3}[t]", [2, 3, 4]),
        "method": ("x * (2 + t.is_integer())", [0.5, 1.5, 2.0]),
        "kind": ("x.long() * t", [2, 3, 2.0, 3.0, True]),
        "large ints": ("(x * 2, t * t)", [2, 3, 1 << 40, 1 << 70]),
        "negative division": ("(x * 2, t // 3, t % 3, -t >> 1)", [4, 5, -4, -5]),
        "sign of zero": ("(x * 2, math.copysign(1, t))", [1.0, 2.0, 0.0, -0.0]),
        "json": ("(x * 2, json.dumps({'t': t}))", [0.5, 1.5, 2.5]),
        "in containers": ("(x * 2, sorted([t, 2.0]), {t: 1}, [*{t}], slice(t))", [0.5, 1.5, 2.5]),
        "pattern": ("x * (2 + isinstance(t, (int, float)) + np.isscalar(t))", [0.5, 1.5, 2.5]),
        "repetition": ("(x * 2, 'a' * t, [0] * t)", [2, 3, 4]),
        "near overflow": ("(x * 2, t * t * t)", [2, 3, 1 << 30]),
        "hash": ("x * ((t * 6364136223846793005 + 1) % 1000)", [2, 3, 4]),
        "large bound": ("x * (2 if t < 1 << 70 else 3)", [2, 3, 4]),
        "NumPy overflow": ("(x * 2, t + t)", [np.uint8(2), np.uint8(3), np.uint8(100)]),
        "class": ("(x * 2, t.__class__.__name__, bool(t), complex(t))", [0.5, 1.5, 0.0]),
    }
)
def test_changing_number_behaves_as_a_number(case):
    expression, values = case
    with namespace(f"def f(x, t): return {expression}") as names:
        compiled = firesteel.compile(names["f"], strict=True)
        for t in values:
            assert_same(compiled(example(), t), names["f"](example(), t))


@pytest.mark.parametrize(
    "expression", ["bisect.bisect(a, t)", "float(np.interp(t, a, [1.0, 2.0]))", "float(np.add(a, t)[0])", "max(t, *a)"]
)
def test_list_is_followed_beside_a_changing_number(expression):
    with namespace("a = [0.0, 1.0]", f"def f(x, t): return x * ({expression})") as names:
        compiled = firesteel.compile(names["f"], strict=True)
        for t in (2.0, 3.0):
            compiled(example(), t)
        names["a"][:] = 4.0, 5.0
        assert_same(compiled(example(), 3.0), names["f"](example(), 3.0))


@pytest.mark.parametrize(("expression", "error"), [("1 / t", ZeroDivisionError), ("math.log(t)", ValueError)])
def test_changing_number_raises_eagers_error(expression, error):
    with namespace(f"def f(x, t): return x * ({expression})") as names:
        compiled = firesteel.compile(names["f"], strict=True)
        for t in (1.0, 2.0, 3.0):
            compiled(example(), t)
        with pytest.raises(error):
            compiled(example(), 0.0)
        assert_same(compiled(example(), 4.0), names["f"](example(), 4.0))


# Keywords and reports


def test_order_of_keywords_makes_no_variant():
    compiled = firesteel.compile(lambda **given: given["a"] - given["b"], strict=True)
    a, b = example(), example(3)
    assert_same([compiled(a=a, b=b), compiled(b=b, a=a)], [a - b, a - b])
    assert compiled.report().variants == 1


@pytest.mark.parametrize(
    "expression",
    ["[*kw]", "list(kw.values())", "kw", "kw.popitem()", "[*{**kw}]", "[*vars(NS(**kw))]", "f'{kw}'", "'%s' % (kw,)"],
)
def test_program_sees_the_order_of_keywords(expression):
    with namespace(f"def f(x, **kw): return x * 2, {expression}") as names:
        compiled = firesteel.compile(names["f"], strict=True)
        for given in ({"a": "p", "b": "q"}, {"b": "q", "a": "p"}):
            assert repr(compiled(example(), **given)) == repr(names["f"](example(), **given))


@cases(
    {
        "global": ("gain = 2", "gain", "gain = 3", "gain is 3, not 2"),
        "attribute": ("o.config = NS(gain=2)", "o.config.gain", "o.config.gain = 3", "o.config.gain is 3, not 2"),
        "item": ("d = {'a': [2]}", "d['a'][0]", "d['a'][0] = 3", "d['a'][0] is 3, not 2"),
        "added": ("", "getattr(o, 'gain', 2)", "o.gain = 3", "o.gain is 3, not absent"),
        "environment": ("", "int(os.getenv('GAIN', 2))", "os.environ['GAIN'] = '3'", "GAIN"),
    }
)
def test_report_names_the_value_and_its_line(case):
    setup, factor, edit, text = case
    with namespace(setup, f"def f(x): return x * ({factor})") as names:
        compiled = firesteel.compile(names["f"], strict=True)
        compiled(example())
        exec(edit, names)
        compiled(example())
        (reason,) = compiled.report().recompiles
        assert text in reason and f"program.py:{names['f'].__code__.co_firstlineno}" in reason


def test_value_that_uses_up_the_variants_is_named():
    state = types.SimpleNamespace(label="")
    compiled = firesteel.compile(lambda x: (x * 2, state.label))
    with pytest.warns(firesteel.FallbackWarning, match="label keeps changing") as caught:
        for state.label in "abcdefghijklmnopqrst":
            assert_same(compiled(example()), (example() * 2, state.label))
    assert len(caught) == 1


@pytest.mark.parametrize("indices", [range(7), (0, 1, 3, 4, 5), (1, -5), (-2, -1)], ids=str)
def test_each_item_of_a_list_is_watched_wherever_it_lies(indices):
    def program(x):
        return x + sum(len(words[at]) for at in indices)

    for change in (*range(7), "append", "insert"):
        words = ["a" * size for size in range(7)]
        fast = firesteel.compile(program, (torch.zeros(2),), strict=True)
        for _ in range(2):
            words[:] = [*words, "", "", "", "", "", "", "", ""]  # this moves the items
            del words[7:]
            assert torch.equal(fast(torch.zeros(2)), program(torch.zeros(2)))
        if isinstance(change, int):
            words[change] = "b" * 20
        else:
            words.insert(0 if change == "insert" else 7, "b" * 20)
        assert torch.equal(fast(torch.zeros(2)), program(torch.zeros(2)))

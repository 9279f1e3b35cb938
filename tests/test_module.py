"""A compiled module can stand wherever the original can."""

import abc
import copy
import gc
import inspect
import io
import pickle
import warnings
import weakref

import pytest
import torch
from support import assert_same
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import firesteel

may_step_down = pytest.mark.filterwarnings("ignore::firesteel.FallbackWarning")
X = torch.linspace(-1, 1, 12).reshape(3, 4)

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture(autouse=True)
def compiled_whole(request):
    if may_step_down.mark not in request.node.own_markers:
        warnings.simplefilter("error", firesteel.FallbackWarning)


class Net(nn.Module):
    """Its docstring."""

    def __init__(self):
        super().__init__()
        self.layer, self.norm, self.scale = nn.Linear(4, 4), nn.BatchNorm1d(4), 2.0

    def forward(self, x):
        return self.norm(self.layer(x)) * self.scale

    def predict(self, x):
        return self(x).tolist()

    def through_forward(self, x):
        return self.forward(x).tolist()

    def embed(self, x):
        return self.layer(x).tolist()

    def stream(self, x):
        yield self(x).tolist()

    def rescaled(self, scale):
        self.scale = scale
        return self

    @property
    def width(self):
        return self.layer.in_features

    @classmethod
    def make(cls):
        return cls()


def test_it_looks_like_the_original():
    model = Net()
    fast = firesteel.compile(model)
    assert isinstance(fast, Net) and fast.__wrapped__ is model and fast.width == 4
    assert (repr(fast), fast.__doc__) == (repr(model), model.__doc__)
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)
    assert list(fast.state_dict()) == list(model.state_dict()) and set(dir(model)) <= set(dir(fast))
    assert all(ours is theirs for ours, theirs in zip(fast.parameters(), model.parameters(), strict=True))
    assert type(fast.make()) is Net and type(type(fast)()) is Net


def doubled(model):
    return {name: x * 2 + 1 for name, x in model.state_dict().items()}


CHANGES = {
    "train": lambda m: m.train(),
    "to": lambda m: m.to(torch.float64),
    "half": lambda m: m.half(),
    "load_state_dict": lambda m: m.load_state_dict(doubled(m)),
    "assign": lambda m: m.load_state_dict(doubled(m), assign=True),
    "apply": lambda m: m.apply(lambda part: setattr(part, "scale", 3.0)),
    "an attribute": lambda m: setattr(m, "scale", 3.0),
    "a method": lambda m: m.rescaled(3.0),
    "a child": lambda m: setattr(m, "norm", nn.Identity()),
    "a hook": lambda m: m.register_forward_hook(lambda module, args, y: y + module.scale),
    "a pre-hook": lambda m: m.register_forward_pre_hook(lambda module, args: args[0] * 2),
    "a patched forward": lambda m: setattr(m, "forward", lambda x, old=m.forward: old(x) + 1),
    "a parametrized child": lambda m: parametrize.register_parametrization(m.layer, "weight", nn.Tanh()),
    "a pruned child": lambda m: prune.l1_unstructured(m.layer, "weight", 0.5),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_through_it_reaches_both(name):
    model = Net().eval()
    twin, fast = copy.deepcopy(model), firesteel.compile(model, (X,))
    assert (CHANGES[name](fast) is fast) == (CHANGES[name](twin) is twin)
    x = X.to(twin.layer.weight.dtype)
    for ours in (fast, model, fast):
        assert_same(ours(x), twin(x), rtol=1e-2, atol=1e-2)
    assert_same(dict(model.state_dict()), dict(twin.state_dict()), rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("method", ["predict", "through_forward", "embed", "stream"])
def test_methods_reach_compiled_code(method):
    model = Net().eval()
    fast = firesteel.compile(model, strict=True)
    for x in (X, -X):
        assert_same(list(getattr(fast, method)(x)), list(getattr(model, method)(x)))
    assert (fast.report().variants, fast.report().eager_calls) == (1, 0)


def test_forward_runs_no_hooks_and_can_be_saved(tmp_path):
    model = Net().eval()
    model.register_forward_hook(lambda module, args, y: y + 1)
    fast = firesteel.compile(model)
    assert_same(fast.forward(X), model.forward(X))
    fast.save(tmp_path / "program")
    assert_same(firesteel.load(tmp_path / "program")(X), model.forward(X))


def test_generate_reaches_compiled_code():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=32, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=None)
    model = GPT2LMHeadModel(config).eval()
    fast, prompt = firesteel.compile(model, dynamic=True), torch.tensor([[3, 1, 4]])
    settings = {"max_new_tokens": 6, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    got, want = fast.generate(prompt, **settings), model.generate(prompt, **settings)
    assert_same((got.sequences, got.logits), (want.sequences, want.logits))
    assert fast.config is model.config and 0 < fast.report().variants <= 4 and not fast.report().eager_calls


def test_a_sequential_is_indexed_sliced_and_extended():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    fast = firesteel.compile(model, (X,))
    assert len(fast) == 3 and fast[0] is model[0] and list(fast) == list(model)
    assert_same(fast[:2](X), model[:2](X))
    assert fast.append(nn.ReLU()) is fast
    del fast[1]
    assert len(model) == 3
    assert_same(fast(X), model(X))


def test_a_program_can_make_a_module_after_dynamo_has_run():
    torch.compile(lambda x: x + 1, backend="eager")(X)  # it patches `nn.Module.__init__` for good
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    fast = firesteel.compile(lambda x: model[:1](x), strict=True)
    for _ in range(3):
        assert_same(fast(X), model[0](X))
        torch.compile(lambda x: x + 1, backend="eager")(X)
    assert fast.report().variants == 1


class Residual(nn.Module):
    def __init__(self, child):
        super().__init__()
        self.child = child

    def forward(self, x):
        return x + self.child(x)


PARENTS = {
    "eager": lambda parent: parent,
    "firesteel": lambda parent: firesteel.compile(parent, strict=True),
    "dynamo": lambda parent: torch.compile(parent, backend="eager"),
    "a whole graph": lambda parent: torch.compile(parent, backend="eager", fullgraph=True),
    "export": lambda parent: torch.export.export(parent, (X,)).module(),
    "fx": torch.fx.symbolic_trace,
    "jit.trace": lambda parent: torch.jit.trace(parent, X, check_trace=False),
    "DataParallel": nn.DataParallel,
}


@may_step_down
@pytest.mark.parametrize("alone", [False, True], ids=["as a child", "itself"])
@pytest.mark.parametrize("name", PARENTS)
def test_it_can_be_handed_to(name, alone):
    model = Net().eval()
    fast = firesteel.compile(model, (X,))
    outer, twin = PARENTS[name](fast if alone else Residual(fast)), model if alone else Residual(model)
    assert_same([outer(X), outer(-X)], [twin(X), twin(-X)])
    torch.compiler.reset()


@pytest.mark.parametrize("name", ["firesteel", "dynamo", "a whole graph", "fx"])
def test_a_traced_parent_reads_its_attributes_and_calls_its_methods(name):
    class Reading(Residual):
        def forward(self, x):
            return self.child.forward(x) + self.child.layer(x) * self.child.width + self.child(x) * self.child.scale

    model = Net().eval()
    assert_same(PARENTS[name](Reading(firesteel.compile(model, (X,), strict=True)))(X), Reading(model)(X))
    torch.compiler.reset()


def test_a_compiled_parent_follows_what_it_reads_and_writes_through_it():
    class Own(Slotted):
        pass

    def program(child, x):
        child.calls += 1
        return child.forward(x) + child.layer(x) + child.shift

    model = Own().eval()
    model.calls, fast = 0, firesteel.compile(model)
    outer = firesteel.compile(lambda x: program(fast, x), strict=True)
    changes = [(model, "shift", 1.0), (model, "shift", 2.0), (model, "layer", nn.Tanh()), (fast, "shift", 3.0)]
    changes += [(Own, "forward", lambda self, x: x), (model, "__class__", Slotted)]
    for done, change in enumerate(changes):
        setattr(*change)
        assert_same([outer(X), outer(X)], [program(model, X), program(model, X)])
        assert model.calls == 4 * (done + 1)


def test_jit_trace_is_named_as_the_obstacle():
    fast = firesteel.compile(Net().eval(), (X,), strict=True)
    with pytest.raises(firesteel.UnsupportedError, match=r"torch\.jit\.trace is running"):
        torch.jit.trace(Residual(fast), X)


def test_a_parent_reaches_its_state():
    model = Net()
    parent, twin = nn.Sequential(firesteel.compile(model)), nn.Sequential(Net())
    parent(X)
    parent.load_state_dict(twin.state_dict())
    assert_same(parent.eval().double()(X.double()), twin.eval().double()(X.double()))
    assert not model.training


@pytest.mark.parametrize("when", ["before", "on the original", "on the compiled"])
def test_a_parametrization_of_the_module_itself(when):
    model = nn.Linear(4, 4)
    twin = parametrize.register_parametrization(copy.deepcopy(model), "weight", nn.Tanh())
    if when == "before":
        parametrize.register_parametrization(model, "weight", nn.Tanh())
    fast = firesteel.compile(model, (X,))
    if when != "before":
        parametrize.register_parametrization(model if "original" in when else fast, "weight", nn.Tanh())
    assert_same((fast(X), fast.weight), (twin(X), twin.weight))


def test_a_write_reaches_a_parametrization_of_the_original():
    model = nn.Linear(4, 4)
    fast, rotation = firesteel.compile(model, (X,)), torch.eye(4).flip(0)
    parametrizations.orthogonal(model)
    fast.weight = rotation
    assert_same((model.weight, fast(X)), (rotation, X @ rotation + model.bias))


@pytest.mark.parametrize("through", ["the original", "the compiled"])
def test_it_follows_a_new_class(through):
    class Other(nn.Module):
        width = 7

        def forward(self, x):
            return -x

        def negated(self, x):
            return self(x).tolist()

    model = Net().eval()
    fast = firesteel.compile(model, (X,))
    (model if "original" in through else fast).__class__ = Other
    assert_same((fast(X), fast.negated(X), fast.width), (-X, (-X).tolist(), 7))
    assert type(model) is Other and not isinstance(fast, Net) and not hasattr(fast, "predict")


def test_a_method_that_edits_its_class_edits_the_original_one():
    class Counting(nn.Identity, abc.ABC):
        count = 0

        def tick(self):
            type(self).count += 1

    model = Counting()
    fast = firesteel.compile(model)
    for ours in (fast, model, fast):
        ours.tick()
    assert fast.count == Counting.count == 3


def test_a_parametrization_can_be_removed():
    model = parametrizations.weight_norm(nn.Linear(4, 4))
    fast, want = firesteel.compile(model, (X,)), model(X)
    parametrize.remove_parametrizations(fast, "weight")
    assert_same(fast(X), want)


@may_step_down
def test_a_lazy_module_is_set_up_by_its_first_call():
    model = nn.LazyLinear(4)
    fast = firesteel.compile(model)
    assert_same([fast(X) for _ in range(4)], [model(X) for _ in range(4)])
    assert fast.report().variants == 1 and fast.weight.shape == (4, 4)


def through_a_file(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


COPIES = {"deepcopy": copy.deepcopy, "pickle": lambda x: pickle.loads(pickle.dumps(x)), "torch.save": through_a_file}
KINDS = {
    "plain": lambda: Net().eval(),
    "lstm": lambda: nn.LSTM(4, 4),
    "fx": lambda: torch.fx.symbolic_trace(Net().eval()),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("how", COPIES)
def test_a_copy_is_compiled_and_has_its_own_state(how, kind):
    model = KINDS[kind]()
    fast, want = firesteel.compile(model, (X,)), model(X)
    other = COPIES[how](fast)
    next(model.parameters()).zero_()
    assert_same(other(X), want)
    assert_same(fast(X), model(X))
    assert other.report().variants == 1


def test_a_deep_copy_of_a_parametrized_module_works():
    model = parametrizations.weight_norm(nn.Linear(4, 4))
    assert_same(copy.deepcopy(firesteel.compile(model))(X), model(X))


def test_a_shallow_copy_has_its_own_attributes():
    fast = firesteel.compile(Net().eval())
    other = copy.copy(fast)
    other.scale = 4.0
    assert fast.scale == 2.0 and other.layer is fast.layer


def test_a_module_that_holds_its_compiled_self_can_be_copied():
    model = Net().eval()
    model.helpers = [firesteel.compile(model)]
    other = copy.deepcopy(model)
    assert_same(other.helpers[0](X), model(X))


def test_an_edited_graph_module_is_followed():
    model = torch.fx.symbolic_trace(Net().eval())
    fast, want = firesteel.compile(model, (X,)), model(X) * 2
    next(x for x in fast.graph.nodes if x.op == "call_function").update_arg(1, 4.0)
    fast.recompile()
    assert_same(fast(X), want)


@may_step_down
@pytest.mark.parametrize("script", [torch.jit.script, lambda m: torch.jit.trace(m, X)], ids=["script", "trace"])
def test_torchscript_gives_its_own_answers(script):
    model = script(nn.Sequential(nn.Linear(4, 4), nn.Tanh()))
    fast = firesteel.compile(model).eval()
    for _ in range(2):
        assert_same((fast(X), fast.forward(X)), (model(X), model(X)))
        next(fast.parameters()).mul_(2)
    assert list(fast.state_dict()) == list(model.state_dict())


class Reporting(Net):
    def report(self):
        return "its own"

    def save(self, path):
        return path

    def checkpoint(self):
        return self.report(), self.save("here")

    def _hook(self):
        return self.report()


def test_its_methods_find_their_own_save_and_report():
    fast = firesteel.compile(Reporting().eval(), (X,))
    assert fast.checkpoint() == ("its own", "here") and fast.__wrapped__.report() == "its own"
    assert fast.report().variants == 1


def test_an_attribute_named_save_is_read_by_the_program():
    model = Net()
    model.save = [1, 2]
    model.register_forward_hook(lambda module, args, y: y * len(module.save))
    assert_same(firesteel.compile(model.eval())(X), model(X))


class Calling(Net):
    def __call__(self, x, shift=1.0):
        return super().__call__(x) + shift


class Slotted(Net):
    __slots__ = ("shift",)

    def __init__(self):
        super().__init__()
        self.shift = 1.0

    def predict(self, x):
        return (self(x) + self.shift).tolist()


class Delegating(Net):
    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(self.layer, name)


class Derived(Net):
    def forward(self, x):
        return super().forward(x) + 1

    def predict(self, x):
        return super().predict(x)[1:]


class Static(Net):
    forward = staticmethod(lambda x: x * 2)


@pytest.mark.parametrize("kind", [Calling, Slotted, Delegating, Derived, Static])
def test_unusual_classes(kind):
    model = kind().eval()
    fast = firesteel.compile(model, strict=True)
    assert_same((fast(X), fast.predict(X), fast.forward(X)), (model(X), model.predict(X), model.forward(X)))
    assert fast.report().variants


def test_a_registry_of_subclasses_is_not_told():
    registry = []

    class Base(nn.Linear):
        def __init_subclass__(cls, *, name):
            registry.append(name)

    class Named(Base, name="named"):
        pass

    model = Named(4, 4)
    assert_same(firesteel.compile(model)(X), model(X))
    assert registry == ["named"]


def test_dropping_it_does_not_finalize_the_original():
    class Closing(nn.Identity):
        closed = False

        def __del__(self):
            self.closed = True

    model = Closing()
    firesteel.compile(model)
    gc.collect()
    assert not model.closed


USES = {
    "unused": lambda fast: None,
    "called": lambda fast: fast(X),
    "forward": lambda fast: fast.forward(X),
    "a method": lambda fast: fast.predict(X),
    "with gradients": torch.enable_grad()(lambda fast: fast(X).sum().backward()),
    "as python": lambda fast: (fast.register_forward_hook(lambda module, args, y: y.nonzero()), fast(X)),
}


@may_step_down
@pytest.mark.parametrize("name", USES)
def test_it_is_freed_without_the_cycle_collector(name):
    fast = firesteel.compile(Net().eval())
    gc.disable()
    try:
        USES[name](fast)
        parts = [weakref.ref(x) for x in (fast, fast.__wrapped__, fast.layer, fast.layer.weight)]
        del fast
        assert [part() is None for part in parts] == [True] * 4
    finally:
        gc.enable()

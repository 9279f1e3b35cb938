"""Saving programs that read and write Python state, take objects, or branch on tensors."""

import dataclasses
import math
import types
from pathlib import Path

import pytest
import torch
from support import assert_same
from torch import nn

import firesteel

X = torch.linspace(-1, 1, 12).reshape(3, 4)

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def reloaded(tmp_path):
    def reload(fast):
        fast.save(tmp_path / "program")
        return firesteel.load(tmp_path / "program")

    return reload


class Stateful(nn.Module):
    def __init__(self, function, state=None):
        super().__init__()
        self.function, self.state, self.layer = function, state, nn.Linear(4, 4)

    def forward(self, x):
        return self.function(self, self.layer(x))


@pytest.mark.parametrize("as_object", [False, True], ids=["keywords", "BatchEncoding"])
@pytest.mark.parametrize("padded_first", [False, True], ids=["unpadded", "padded"])
def test_an_encoder_answers_padded_and_unpadded_batches(padded_first, as_object, reloaded):
    from transformers import BatchEncoding, BertConfig, BertModel

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = BertModel(BertConfig(vocab_size=32, **sizes)).eval()

    def batch(rows, length, padded):
        mask = torch.ones(rows, length, dtype=torch.int64)
        mask[0, -2:] = not padded
        return BatchEncoding({"input_ids": torch.randint(32, (rows, length)), "attention_mask": mask})

    def call(program, batch):
        return program(batch) if as_object else program(**batch)

    program = (lambda batch: model(**batch)) if as_object else model
    fast = firesteel.compile(program, dynamic=True)
    call(fast, batch(2, 5, padded_first))
    loaded = reloaded(fast)
    for given in (batch(3, 7, False), batch(4, 6, True)):
        assert_same(call(loaded, given), call(program, given))


def test_every_side_of_nested_branches_is_saved_and_nothing_is_disturbed(reloaded):
    def branching(model, y):
        model.state += 1
        if y[0, 0] > 0:
            return y * 2 if y[1, 0] > 0 else y * 3
        return y * 4 if y[2, 0] > 0 else y * 5

    model = Stateful(branching, 0)
    fast = firesteel.compile(model)
    fast(X)
    loaded = reloaded(fast)
    assert model.state == 1 and fast.report().variants == 1
    for x in torch.randn(24, 3, 4) * 9:
        assert_same(loaded(x), model(x))


def test_a_side_that_raises_is_refused(reloaded):
    def checked(x):
        if x.isnan().any():
            raise ValueError("not a number")
        return x * 2

    loaded = reloaded(firesteel.compile(checked, (X,)))
    assert_same(loaded(X), X * 2)
    with pytest.raises(firesteel.UnsupportedError):
        loaded(X / 0 * 0)


NUMBERS = {
    "a factor": lambda x, t: x / t,
    "arithmetic": lambda x, t: (x * math.exp(-t) + max(t, 0.1) ** 2, t + 1),
    "a branch": lambda x, t: x * t if t > 0 else x,
}


@pytest.mark.parametrize("rebuilt", [False, True], ids=["with its code", "rebuilt"])
@pytest.mark.parametrize("name", NUMBERS)
def test_a_float_that_has_changed_takes_any_value(name, rebuilt, reloaded, monkeypatch):
    fast = firesteel.compile(NUMBERS[name])
    fast(X, 0.5), fast(X, 0.7), fast(X, 0.9)
    if rebuilt:
        monkeypatch.setattr("firesteel.api.loaded.stamp", lambda options: "another machine")
    loaded = reloaded(fast)
    for t in (0.5, 0.25, 3.0):
        assert_same(loaded(X, t), NUMBERS[name](X, t))


@pytest.mark.parametrize("seen", [[0.5], [0.5, 0.7, 0.9]], ids=["fixed", "changing"])
def test_a_float_that_no_variant_takes_is_refused(seen, reloaded):
    fast = firesteel.compile(NUMBERS["a branch"])
    for t in seen:
        fast(X, t)
    with pytest.raises(firesteel.UnsupportedError, match="No saved variant"):
        reloaded(fast)(X, -1.0)


@pytest.mark.parametrize("states", [[2.0], [2.0, 3.0], [2.0, 3.0, 4.0], [2, 3, 4], [2.0, 3.0, 2.0]], ids=str)
def test_a_number_in_the_state_is_saved_as_it_is_now(states, reloaded):
    model = Stateful(lambda m, y: y * m.state + 1 / m.state)
    fast = firesteel.compile(model)
    for model.state in states:
        want = fast(X)
    loaded, model.state = reloaded(fast), 9.0
    assert_same(loaded(X), want)


def test_state_that_no_variant_has_seen_is_not_saved_stale(reloaded):
    model = Stateful(lambda m, y: y * m.state["scale"], {"scale": 2.0})
    fast = firesteel.compile(model, (X,))
    model.state["scale"] = 3.0
    with pytest.raises(firesteel.FiresteelError, match="Call it once more"):
        reloaded(fast)


def counting(model, y):
    model.state += 1
    return y


def collecting(model, y):
    model.state.append(y)
    return y * 2


def remembering(model, y):
    model.state = y.mean()
    return y


def caching(model, y):
    if model.state is None:
        model.state = model.layer.bias.exp()
    return y + model.state


def caching_by_size(model, y):
    if len(y) not in model.state:
        model.state[len(y)] = torch.arange(len(y))[:, None].cos()
    return y + model.state[len(y)]


def calibrating(model, y):
    if model.state is None:
        model.state = y.abs().amax()
    return y / model.state


def accumulating(model, y):
    model.state["total"] += y
    return model.state["total"] * 2


HARMLESS = {counting: int, collecting: list, remembering: type(None), caching: type(None), caching_by_size: dict}
HARMLESS |= {calibrating: type(None)}


@pytest.mark.parametrize("calls", [1, 3])
@pytest.mark.parametrize("function", HARMLESS)
def test_counters_and_caches_do_not_stand_in_the_way(function, calls, reloaded):
    model = Stateful(function, HARMLESS[function]())
    fast = firesteel.compile(model)
    for _ in range(calls):
        fast(X)
    loaded = reloaded(fast)
    for x in (X * 2, -X):
        assert_same(loaded(x), model(x))


def stepping(model, y):
    model.state += 1
    return y * model.state


def carrying(model, y):
    model.state = model.state + y
    return model.state * 2


def toggling(model, y):
    model.state = not model.state
    return y * 2 if model.state else y * 3


def queueing(model, y):
    model.state.append(y)
    return y * len(model.state)


def delaying(model, y):
    previous, model.state = model.state, y
    return y if previous is None else y - previous


def warming_up(model, y):
    model.state += 1
    return y * 2 if model.state < 5 else y * 3


CARRIED = {stepping: int, carrying: X.clone, toggling: bool, queueing: list, delaying: type(None), warming_up: int}
CARRIED |= {accumulating: lambda: {"total": X.clone()}}


@pytest.mark.parametrize("calls", [0, 1, 3])
@pytest.mark.parametrize("function", CARRIED)
def test_carried_state_goes_on_or_is_refused(function, calls, reloaded):
    model = Stateful(function, CARRIED[function]())
    fast = firesteel.compile(model, (X,))
    for _ in range(calls):
        fast(X)
    try:
        loaded = reloaded(fast)
    except firesteel.FiresteelError as error:
        assert "carries" in str(error) and function is not accumulating
    else:
        for scale in range(6):
            assert_same(loaded(X * scale), model(X * scale))


@dataclasses.dataclass
class Request:
    x: torch.Tensor
    scale: float = 2.0
    history: list = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True, slots=True)
class Answer:
    y: torch.Tensor
    label: str


@pytest.mark.parametrize("kind", [Request, types.SimpleNamespace])
def test_objects_are_arguments_and_results(kind, reloaded):
    def serve(request):
        request.history.append(request.x.sum())
        request.x = request.x + 1
        return Answer(request.x * request.scale, "done"), request

    loaded = reloaded(firesteel.compile(serve, (kind(x=X, scale=2.0, history=[]),)))
    answer, same = loaded(request := kind(x=-X, scale=2.0, history=[]))
    assert type(answer) is Answer and same is request
    assert_same((answer.y, answer.label, request.x, request.history), ((1 - X) * 2, "done", 1 - X, [-X.sum()]))
    with pytest.raises(firesteel.UnsupportedError, match="scale"):
        loaded(kind(x=X, scale=3.0, history=[]))


def test_an_argument_with_a_method_and_a_class_attribute(reloaded):
    loaded = reloaded(firesteel.compile(lambda item: item.scaled(), (Item(X),)))
    assert_same(loaded(Item(-X)), -X * 2)
    shadowed = Item(X)
    shadowed.scale = 3.0
    with pytest.raises(firesteel.UnsupportedError, match="scale"):
        loaded(shadowed)


class Item:
    scale = 2.0

    def __init__(self, x):
        self.x = x

    def scaled(self):
        return self.x * self.scale


def test_a_result_whose_class_is_gone_is_a_namespace(reloaded):
    @dataclasses.dataclass
    class Local:
        y: torch.Tensor

    result = reloaded(firesteel.compile(lambda x: Local(x * 2), (X,)))(X)
    assert_same(vars(result), {"y": X * 2})


def test_a_decoder_takes_and_returns_its_cache(reloaded):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=32, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=None)
    model = GPT2LMHeadModel(config).eval()

    def decode(program, steps):
        results = [program(torch.tensor([[3, 1, 4]]))]
        for token in range(steps):
            results.append(program(torch.tensor([[token]]), past_key_values=results[-1].past_key_values))
        return [x.logits for x in results]

    fast = firesteel.compile(model, dynamic=True)
    decode(fast, 3)
    assert_same(decode(reloaded(fast), 6), decode(model, 6))


def test_a_program_that_was_called_in_grad_mode_serves_in_either(reloaded):
    model = nn.Linear(4, 4)
    fast = firesteel.compile(model)
    with torch.enable_grad():
        fast(X)
        loaded = reloaded(fast)
        got = loaded(X)
    assert_same([got, loaded(X)], [model(X), model(X)])


def test_a_program_that_runs_as_python_says_why_it_cannot_be_saved(reloaded):
    fast = firesteel.compile(Stateful(lambda m, y: y.nonzero()))
    with pytest.warns(firesteel.FallbackWarning):
        fast(X)
    with pytest.raises(firesteel.FiresteelError, match="nonzero"):
        reloaded(fast)


def with_an_object(batch, t):
    """The fixture was saved from it."""
    batch.log.append(t)
    batch.total = batch.x.sum(0) * math.exp(-t)
    return types.SimpleNamespace(y=batch.x / t, rows=batch.x.shape[0])


def test_guards_and_effects_of_format_2_keep_their_meaning():
    loaded = firesteel.load(Path(__file__).with_name("format_2_state.firesteel"))
    got, want = (types.SimpleNamespace(x=torch.linspace(-1, 1, 20).reshape(5, 4), log=[1.0]) for _ in range(2))
    assert_same(vars(loaded(got, 0.3)), vars(with_an_object(want, 0.3)))
    assert_same(vars(got), vars(want))

"""State that a compiled module's method keeps appending to grows in place, and nobody can tell."""

import copy
import pickle
import threading

import pytest
import torch
from torch import nn

import firesteel
from firesteel.pytorch import roomy

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def copies(monkeypatch):
    """The length of each tensor that a call has copied because it had no room."""
    lengths, moved = [], roomy.moved

    def counted(old, shape, strides, axis, *rest):
        lengths.append(old.shape[axis])
        return moved(old, shape, strides, axis, *rest)

    monkeypatch.setattr(roomy, "moved", counted)
    return lengths


class Memory(nn.Module):
    def __init__(self, axis=1, window=None):
        super().__init__()
        self.axis, self.window, self.table = axis, window, torch.arange(5.0)
        self.state = torch.arange(27.0).view(3, 3, 3)

    def forward(self, x, at):
        whole = torch.cat([self.state, x * 2, x + 1], self.axis)
        self.state = whole if self.window is None else whole[(slice(None),) * self.axis + (slice(-self.window, None),)]
        total = whole.sum(self.axis) + self.table[at]
        return total if x.sum() >= 0 else -total

    def step(self, value, at=0):
        return self(torch.arange(9.0).view(3, 3).unsqueeze(self.axis) + value, torch.tensor([at]))

    def run(self, count, then=lambda _: None):
        return [self.step(value) for value in range(count)], then(self)


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, check_stride=True)


def assert_same_state(got, want):
    assert_same(got, want)
    facts = [(type(x), vars(x), x.storage_offset(), x.is_inference(), x.untyped_storage().size()) for x in (got, want)]
    assert facts[0] == facts[1]


def assert_runs_as_eager(count, then=lambda _: 0, **options):
    plain, fast = Memory(**options), firesteel.compile(Memory(**options), strict=True)
    assert_same(fast.run(count, then), plain.run(count, then))
    assert_same_state(fast.state, plain.state)
    return plain, fast


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_state_is_copied_once_in_hundreds_of_rows(copies, axis):
    _, fast = assert_runs_as_eager(300, axis=axis)
    assert len(copies) == 3 and fast.report().variants == 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_window_slides_through_its_room(copies, mode):
    with mode():
        assert_runs_as_eager(600, window=20)
    assert 3 <= len(copies) <= 8


def test_direct_calls_share_the_variant_and_leave_plain_tensors():
    plain, fast = assert_runs_as_eager(5)
    for _ in range(2):
        arguments = torch.ones(3, 1, 3), torch.tensor([1])
        assert_same(fast(*arguments), plain(*arguments))
        assert_same_state(fast.state, plain.state)
    assert fast.report().variants == 2


@pytest.mark.parametrize("window", [None, 20])
def test_the_method_sees_eager_tensors(window):
    uses = [
        lambda x: x,
        lambda x: x[:, 1:],
        lambda x: x.view(-1) if x.is_contiguous() else x.detach(),
        lambda x: torch.from_numpy(x.numpy()),
        lambda x: torch.tensor([*x.stride(), x.storage_offset(), x._version]),
        lambda x: torch.stack([x, x]),
        lambda x: x.mul_(2),
        lambda x: x.index_select(0, torch.tensor([2, 0])),
        lambda x: pickle.loads(pickle.dumps(x)),
        copy.copy,
        copy.deepcopy,
    ]

    def use_and_write(module):
        kept = []
        for use in uses:
            for written in ("old", "kept", "new"):
                module.run(4)
                kept += [old := module.state, made := use(old)]
                module.run(4)
                {"old": old, "kept": made, "new": module.state}[written].add_(1)
        return kept

    assert_runs_as_eager(15, use_and_write, window=window)


def test_calls_stop_leaving_room_while_it_goes_unused(copies):
    fast = firesteel.compile(Memory(), strict=True)
    kinds = [fast.run(1, lambda module: type(module.state))[1] for _ in range(100)]
    assert 0 < kinds.count(roomy.Roomy) < 10
    copies.clear()
    fast.run(100)
    assert len(copies) < 50


def test_two_continuations_of_one_state_stay_apart():
    def fork(module):
        start, ends = module.state, []
        for value in (10, 20, 30):
            module.state = start
            ends += [module.step(value), module.step(value), module.state]
        return ends, start

    assert_runs_as_eager(5, fork)


def test_a_call_that_fails_or_takes_another_branch_leaves_the_state(copies):
    def stumble(module):
        with pytest.raises(IndexError):
            module.step(1, at=7)
        results = [module.step(value) for value in (-50, 1, -50, 1)]
        copies.clear()
        results += [module.step(value) for value in (-50, 1, -60, 2)]
        assert not copies
        return results

    assert_runs_as_eager(5, stumble)


def test_a_method_that_raises_leaves_eager_tensors():
    plain, fast = Memory(), firesteel.compile(Memory(), strict=True)
    for module in (plain, fast):
        with pytest.raises(ZeroDivisionError):
            module.run(5, lambda _: 1 / 0)
    assert_same_state(fast.state, plain.state)


@pytest.mark.parametrize("threaded", [False, True])
def test_another_program_reads_the_state(threaded):
    def read(module):
        results, doubled = [], lambda: results.append(module.state * 2)
        if hasattr(module, "report"):
            program = firesteel.compile(lambda: module.state * 2, strict=True, dynamic=True)
            doubled = lambda: results.append(program())  # noqa: E731
        for _ in range(5):
            module.run(4)
            (thread := threading.Thread(target=doubled)).start() if threaded else doubled()
            if threaded:
                thread.join()
        assert not hasattr(module, "report") or program.report().variants <= 3
        return results

    assert_runs_as_eager(5, read)


def test_gradients_and_modes_may_change_within_the_method():
    def differentiate(module):
        with torch.inference_mode():
            module.run(4)
            inferred = module.state
        module.run(4)
        x = torch.ones(3, 1, 3, requires_grad=True)
        with torch.enable_grad():
            (module(x, torch.tensor([0])).sum() + module.state.sum()).backward()
        return x.grad, inferred.is_inference(), module.run(2)[0]

    assert_runs_as_eager(5, differentiate)


def test_a_saved_program_copies(tmp_path):
    class Joined(nn.Module):
        def forward(self, state, x):
            return torch.cat([state, x + 1], 1)

        def run(self, state):
            for _ in range(4):
                state = self(state, torch.ones(2, 1))
            return state

    fast, state = firesteel.compile(Joined(), strict=True), torch.zeros(2, 3)
    assert_same_state(fast.run(state), Joined().run(state))
    fast.save(tmp_path / "joined")
    arguments = torch.zeros(2, 9), torch.ones(2, 1)
    assert_same_state(firesteel.load(tmp_path / "joined")(*arguments), Joined()(*arguments))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(("family", "options"), [("Llama", {}), ("Mistral", {"sliding_window": 12})])
def test_generation_appends_to_its_cache(copies, family, options):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(
        vocab_size=50, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=4,
        num_key_value_heads=2, eos_token_id=None, pad_token_id=0, **options,
    )  # fmt: skip
    model = getattr(transformers, f"{family}ForCausalLM")(config).eval()
    fast, prompt = firesteel.compile(model, strict=True), torch.randint(1, 50, (1, 5))

    def chat(module):
        settings = {"max_new_tokens": 40, "do_sample": False, "return_dict_in_generate": True}
        first = module.generate(prompt, **settings)
        second = module.generate(first.sequences, past_key_values=first.past_key_values, **settings)
        return second.sequences, [(x.keys, x.values) for x in second.past_key_values.layers]

    got = chat(fast)
    torch.testing.assert_close(got, chat(model), check_stride=True)
    assert type(got[1][0][0]) is torch.Tensor
    assert 0 < len(copies) <= 2 * 5  # of 2 * 79 concatenations
    if not options:
        settings = {"max_new_tokens": 6, "do_sample": False, "num_beams": 2}
        assert_same(fast.generate(prompt, **settings), model.generate(prompt, **settings))

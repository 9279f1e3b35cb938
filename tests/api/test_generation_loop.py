"""The steps of `generate()` between two calls of the model are compiled too, and change nothing."""

import copy
import gc
import random
import weakref

import pytest
import torch

import firesteel
from firesteel.api import hot

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error::firesteel.FallbackWarning")


@pytest.fixture
def model():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=96, pad_token_id=0, initializer_range=0.3, **sizes)
    return transformers.LlamaForCausalLM(config).eval()


@pytest.fixture
def fast(model):
    return firesteel.compile(model, strict=True)


def generate(model, count, prompt=5, batch=1, **settings):
    ids = torch.arange(3, 3 + batch * prompt).view(batch, prompt)
    mask = torch.ones_like(ids)
    mask[1:, :2] = 0
    torch.manual_seed(1)
    return model.generate(ids, attention_mask=mask, **{"min_new_tokens": count, "max_new_tokens": count, **settings})


def compiled_steps(fast):
    return [note.removesuffix(" has been compiled too.") for note in fast.report().notes if "compiled too" in note]


def compiles(fast):
    return hot.MOST_IN_ALL - fast._firesteel._loop._hot.compiles_left


def test_the_first_answer_compiles_no_step_and_the_second_compiles_all(model, fast):
    assert torch.equal(generate(fast, 16), generate(model, 16))
    variants = fast.report().variants
    assert not compiles(fast)
    want = generate(model, 33)
    assert torch.equal(generate(fast, 33), want)
    report = fast.report()
    assert len(compiled_steps(fast)) == len(report.notes) == 4
    assert report.variants == variants and not report.fallbacks and not report.eager_calls
    for _ in range(3):
        generate(fast, 1)
        assert torch.equal(generate(fast, 33), want)
    assert fast.report() == report


@pytest.mark.parametrize(
    "settings",
    [
        {"do_sample": True, "top_k": 20, "top_p": 0.9, "temperature": 0.7, "repetition_penalty": 1.3, "batch": 2},
        {"num_beams": 3, "suppress_tokens": [7, 9], "forced_eos_token_id": 2},
        {"min_new_tokens": 30, "eos_token_id": list(range(2, 20)), "batch": 3},
    ],
    ids=["sampling", "beams", "early-ends"],
)
def test_tokens_are_eagers(model, fast, settings):
    for count, prompt in ((40, 5), (36, 7)):
        assert torch.equal(generate(fast, count, prompt, **settings), generate(model, count, prompt, **settings))
    assert len(compiled_steps(fast)) == 4, fast.report().notes


def test_scores_that_are_collected_are_eagers(model, fast):
    settings = {"output_scores": True, "return_dict_in_generate": True, "do_sample": True, "top_k": 9}
    got, want = generate(fast, 60, **settings), generate(model, 60, **settings)
    torch.testing.assert_close(got.scores, want.scores, rtol=1e-4, atol=1e-4)
    assert compiles(fast) == 3  # the criteria are given a longer tuple each time


def test_the_users_own_steps_run_as_in_eager(model, fast, capsys):
    class Noisy(transformers.TemperatureLogitsWarper):
        def __call__(self, input_ids, scores):
            print("length", input_ids.shape[1])
            return scores + torch.rand_like(scores) * random.random()

    class Counting(transformers.StoppingCriteria):
        calls = 0

        def __call__(self, input_ids, scores, **kwargs):
            self.calls += 1
            print("asked")
            return torch.tensor([self.calls == 35])

    class Streamer:
        put = end = print

    def allowed(row, ids):
        print("allowing")
        return list(range(3, 90))

    def run(model):
        random.seed(0)
        own = {"logits_processor": [Noisy(1.0)], "stopping_criteria": [Counting()], "streamer": Streamer()}
        tokens = generate(model, 40, do_sample=True, top_k=9, prefix_allowed_tokens_fn=allowed, **own)
        return tokens.tolist(), capsys.readouterr().out

    assert run(fast) == run(model)
    assert {"TopKLogitsWarper", "MaxLengthCriteria + EosTokenCriteria"} < set(compiled_steps(fast))


def test_a_step_that_cannot_be_compiled_is_only_noted(model, fast):
    settings = {"max_time": 1e6, "no_repeat_ngram_size": 2}
    assert torch.equal(generate(fast, 60, **settings), generate(model, 60, **settings))
    assert any("MaxTimeCriteria" in note and "stays in Python" in note for note in fast.report().notes)
    assert not fast.report().fallbacks and not fast.report().eager_calls


def test_other_lengths_and_settings_soon_compile_nothing(model, fast):
    counts = []
    for turn in range(8):
        settings = {"do_sample": True, "temperature": 0.5 + turn / 20, "top_k": 10 + turn, "top_p": 0.8 + turn / 100}
        want = generate(model, 30 + turn, 4 + turn, **settings)
        assert torch.equal(generate(fast, 30 + turn, 4 + turn, **settings), want)
        counts.append(compiles(fast))
    assert counts[2] == counts[-1] <= 8, counts


def test_compiles_are_limited(model, fast):
    settings = {"exponential_decay_length_penalty": (1, 1.01)}
    assert torch.equal(generate(fast, 220, **settings), generate(model, 220, **settings))
    assert compiles(fast) <= 3 + hot.MOST_COMPILES


def test_steps_are_not_quantised(model):
    fast = firesteel.compile(model, quantize="int8", strict=True)
    first = generate(fast, 30)
    assert torch.equal(generate(fast, 30), first)
    assert all(step._options.quantize is None for step in fast._firesteel._loop._hot._known.values())


def test_a_list_can_be_changed_and_copied(fast):
    config = transformers.GenerationConfig(do_sample=True, temperature=0.5)
    config._eos_token_tensor = None
    steps = fast._get_logits_processor(config, logits_processor=transformers.LogitsProcessorList())
    ids, scores = torch.zeros(1, 1, dtype=torch.long), torch.ones(1, 4)
    assert isinstance(steps, transformers.LogitsProcessorList) and steps(ids, scores).tolist() == [[2] * 4]
    steps.append(lambda input_ids, scores: scores + 1)
    assert type(copy.deepcopy(steps)) is transformers.LogitsProcessorList
    steps[-1] = transformers.TemperatureLogitsWarper(0.25)
    assert steps(ids, scores).tolist() == [[8] * 4]


def test_methods_that_only_share_the_names_run_as_python():
    class Other(torch.nn.Linear):
        def _get_logits_processor(self):
            return [len]

        def _update_model_kwargs_for_generation(self):
            return random.random()

    fast = firesteel.compile(Other(2, 2), strict=True)
    assert type(fast._get_logits_processor()) is list
    assert len({fast._update_model_kwargs_for_generation() for _ in range(40)}) == 40


def test_compiled_steps_go_with_the_compiled_model(model):
    fast = firesteel.compile(model)
    generate(fast, 30)
    steps = weakref.ref(fast._firesteel._loop._hot)
    del fast
    gc.collect()
    assert steps() is None

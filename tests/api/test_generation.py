"""Hugging Face's own `generate()` on compiled models of many architectures, small and random."""

import copy

import pytest
import torch
import transformers

import firesteel

pytestmark = pytest.mark.usefixtures("no_grad")

WORDS, WINDOW = 96, 12
# With large weights the tokens depend on the context, and the best two are seldom close.
TOKENS = {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
DECODER = TOKENS | {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.3,
}
GEMMA = DECODER | {"head_dim": 8, "sliding_window": WINDOW, "tie_word_embeddings": False}
EXPERTS = DECODER | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
WHISPER_SIDE = {"layers": 2, "attention_heads": 4, "ffn_dim": 48}
CONFIGURATIONS = {
    "llama": DECODER,
    "qwen2": DECODER,
    "qwen3": DECODER | {"head_dim": 8},
    "gemma2": GEMMA,
    "gemma3_text": GEMMA | {"layer_types": ["sliding_attention", "full_attention"]},
    "phi": DECODER,
    "phi3": DECODER,
    "mistral": DECODER | {"sliding_window": WINDOW},
    "gpt2": TOKENS | {"n_embd": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.3},
    "mixtral": DECODER | {"num_local_experts": 4},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 16},
    "qwen3_moe": EXPERTS,
    "t5": TOKENS
    | {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
    | {"decoder_start_token_id": 0, "initializer_factor": 3.0},
    "whisper": TOKENS
    | {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in WHISPER_SIDE.items()}
    | {"d_model": 32, "num_mel_bins": 8, "max_source_positions": 20, "max_target_positions": 64, "init_std": 0.3}
    | {"eos_token_id": 2, "decoder_start_token_id": 1, "begin_suppress_tokens": None},
}
KINDS = {"t5": transformers.AutoModelForSeq2SeqLM, "whisper": transformers.AutoModelForSpeechSeq2Seq}


def build(name, dtype=torch.float32, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **CONFIGURATIONS[name] | changes)
    model = KINDS.get(name, transformers.AutoModelForCausalLM).from_config(config, dtype=dtype).eval()
    model.generation_config.suppress_tokens = [0]  # the padding's embedding is zero, and leads only to itself
    return firesteel.compile(model, strict=True)


@pytest.fixture(scope="module")
def llama():
    return build("llama")


def prompt(fast, length, padding=(0,)):
    """A row for each of `padding`, which counts the tokens that are masked on its left."""
    if fast.main_input_name == "input_features":
        return {"input_features": torch.randn(len(padding), 8, 40)}
    mask = (torch.arange(length) >= torch.tensor(padding)[:, None]).long()
    return {"input_ids": torch.randint(3, WORDS, mask.shape) * mask, "attention_mask": mask}


def both(fast, inputs, **options):
    """The compiled model's answer and eager's, once their tokens and logits are seen to agree."""
    options = {"max_new_tokens": 10, "return_dict_in_generate": True, "output_logits": True} | options
    answers = []
    for model in (fast, fast.__wrapped__):
        with torch.random.fork_rng(devices=()):
            answers.append(model.generate(**copy.deepcopy(inputs), **options))
    got, want = answers
    assert got.sequences.tolist() == want.sequences.tolist()
    torch.testing.assert_close(got.logits, want.logits, rtol=1e-3, atol=1e-3)
    assert fast.report().variants and not fast.report().eager_calls
    return got, want


def next_turn(answer, length):
    ids = torch.cat([answer.sequences, torch.randint(3, WORDS, (1, length))], 1)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "past_key_values": answer.past_key_values}


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_greedy_tokens_are_eagers(name):
    fast = build(name)
    got, _ = both(fast, prompt(fast, 9))
    assert len(set(got.sequences[0, -10:].tolist())) > 2
    # A window has a step that fills it and steps beyond it. A decoder after an encoder meets a cache of one token.
    has_more = name in KINDS or "sliding_window" in CONFIGURATIONS[name]
    assert fast.report().variants <= (4 if has_more else 2)


@pytest.mark.parametrize("name", ["llama", "mistral", "gpt2", "mixtral", "t5", "whisper"])
def test_padded_batches_of_any_size_share_variants(name):
    fast = build(name)
    both(fast, prompt(fast, 14, (0, 3, 5)))
    both(fast, prompt(fast, 19, (4, 0)))
    variants = fast.report().variants
    both(fast, prompt(fast, 23, (1, 0, 7, 2, 20)))
    assert fast.report().variants == variants <= (8 if name in KINDS else 5 if name == "mistral" else 4)


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@pytest.mark.parametrize(("name", "most"), [("llama", 4), ("gemma3_text", 7)])
def test_a_chat_passes_its_cache_on_and_needs_a_handful_of_variants(name, most):
    fast = build(name)
    for first in (7, 4, 30):
        got, _ = both(fast, prompt(fast, first))
        for length in (3, 17):
            inputs = next_turn(got, length)
            got, _ = both(fast, inputs)
            without_cache = fast.__wrapped__.generate(inputs["input_ids"], max_new_tokens=10)
            assert torch.equal(got.sequences, without_cache)
    assert fast.report().variants <= most and not fast.report().replans


@pytest.mark.parametrize("length", [2, 8], ids=["as the heads", "as a head's width"])
def test_a_prompt_as_long_as_another_axis_of_the_cache_costs_no_variant(length):
    fast = build("llama")
    both(fast, prompt(fast, length))
    assert fast.report().variants == 2
    assert fast.report().recompiles[0].startswith(f"argument 'input_ids' has shape [1, 1], not [1, {length}]")


def test_prompts_that_are_longer_than_the_window_share_variants():
    """The cache is then a slice of fixed shape, whose strides follow the prompt's length."""
    fast = build("mistral")
    for length in (20, 31, 14, 50):
        both(fast, prompt(fast, length), max_new_tokens=3)
    assert fast.report().variants == 3


def test_seeded_sampling(llama):
    both(llama, prompt(llama, 7), do_sample=True, temperature=1.5, top_k=20, top_p=0.9, repetition_penalty=1.2)


# With its usual weights, eager's own logits for T5's beams are up to 6e-3 from float64's.
@pytest.mark.parametrize(("name", "changes"), [("llama", {}), ("t5", {"initializer_factor": 2.0})])
def test_beams(name, changes):
    fast = build(name, **changes)
    both(fast, prompt(fast, 7), num_beams=3, num_return_sequences=2)


def test_a_streamer_gets_each_token(llama):
    class Collector(list):
        def put(self, tokens):
            self.extend(tokens.flatten().tolist())

        def end(self):
            self.append("end")

    inputs, streamed = prompt(llama, 7), Collector()
    llama.generate(**inputs, max_new_tokens=10, streamer=streamed)
    assert streamed == [*llama.__wrapped__.generate(**inputs, max_new_tokens=10)[0].tolist(), "end"]


def test_stopping_rules(llama):
    inputs = prompt(llama, 7)
    fourth = int(both(llama, inputs)[0].sequences[0, 10])
    assert both(llama, inputs, eos_token_id=fourth)[0].sequences.shape[1] <= 11
    rules = transformers.StoppingCriteriaList([lambda ids, scores, **_: ids[:, -1] == fourth])
    assert both(llama, inputs, stopping_criteria=rules)[0].sequences.shape[1] <= 11


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_a_16_bit_checkpoint_is_as_near_to_float32_as_eager(name, dtype):
    fast = build(name, dtype)
    got = fast.generate(**prompt(fast, 9), max_new_tokens=10, return_dict_in_generate=True, output_logits=True)
    assert got.past_key_values.layers[0].keys.dtype == dtype
    ours, seen = torch.cat(got.logits), got.sequences[:, :-1]
    eagers, exact = (x(seen).logits[0, 8:] for x in (fast.__wrapped__, copy.deepcopy(fast.__wrapped__).float()))
    assert (ours - exact).abs().median() < 2 * (eagers - exact).abs().median()

"""llama.cpp on the weights of a transformers model."""

import ctypes
import tempfile
from pathlib import Path
from typing import Any

import numpy
import torch

from firesteel.bench.models import ModelError

_GGUF_NAMES = {
    "model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output", "model.layers": "blk",
    "input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm", "self_attn.o_proj": "attn_output",
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"},
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
}  # fmt: skip


class LlamaCpp:
    """`kind` is f32, or a format to quantise to. `context` is the most tokens that it will hold."""

    def __init__(self, model: Any, kind: str, context: int, scratch: Path) -> None:
        if model.config.model_type != "llama":
            raise ModelError(f"llama.cpp is measured on Llama models, and this one is {model.config.model_type}.")
        import llama_cpp as api

        self._api, self._vocabulary = api, model.config.vocab_size
        api.llama_backend_init()
        scratch.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=scratch) as folder:  # the mapping outlives the file
            unquantized, path = (Path(folder, f"{x}.gguf") for x in ("f32", kind))
            _write_gguf(model, unquantized)
            if kind != "f32":
                wanted = api.llama_model_quantize_default_params()
                wanted.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{kind.upper()}")
                _require(
                    not api.llama_model_quantize(bytes(unquantized), bytes(path), ctypes.byref(wanted)), "quantise"
                )
            loaded = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
        _require(loaded, "load")
        settings = api.llama_context_default_params()
        settings.n_ctx = settings.n_batch = context
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        self._context = api.llama_init_from_model(loaded, settings)
        _require(self._context, "start")

    def generate(self, prompt: torch.Tensor, count: int) -> torch.Tensor:
        if len(prompt) != 1:
            raise ModelError("llama.cpp is measured at batch 1.")
        self._forget()
        tokens = [int(self._feed(prompt[0].tolist()).argmax())]
        while len(tokens) < count:
            tokens.append(int(self._feed(tokens[-1:]).argmax()))
        return torch.tensor([tokens])

    def logits(self, text: torch.Tensor) -> torch.Tensor:
        self._forget()
        return torch.stack([torch.tensor(self._feed([token])) for token in text[0].tolist()])[None]

    def _feed(self, tokens: list[int]) -> numpy.ndarray:
        array = (self._api.llama_token * len(tokens))(*tokens)
        _require(not self._api.llama_decode(self._context, self._api.llama_batch_get_one(array, len(tokens))), "run")
        return numpy.ctypeslib.as_array(self._api.llama_get_logits_ith(self._context, -1), (self._vocabulary,))

    def _forget(self) -> None:
        self._api.llama_memory_clear(self._api.llama_get_memory(self._context), False)


def _require(worked: object, step: str) -> None:
    if not worked:
        raise ModelError(f"llama.cpp could not {step} the model.")


def _write_gguf(model: Any, path: Path) -> None:
    """In float32, with no vocabulary."""
    import gguf

    config, file = model.config, gguf.GGUFWriter(path, "llama")
    file.add_block_count(config.num_hidden_layers)
    file.add_context_length(config.max_position_embeddings)
    file.add_embedding_length(config.hidden_size)
    file.add_feed_forward_length(config.intermediate_size)
    file.add_head_count(config.num_attention_heads)
    file.add_head_count_kv(config.num_key_value_heads)
    file.add_layer_norm_rms_eps(config.rms_norm_eps)
    file.add_rope_freq_base(config.rope_parameters["rope_theta"])
    file.add_vocab_size(config.vocab_size)
    file.add_tokenizer_model("none")
    for name, weight in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, and transformers halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        for theirs, ours in _GGUF_NAMES.items():
            name = name.replace(theirs, ours)
        file.add_tensor(name, weight.detach().float().contiguous().numpy())
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()

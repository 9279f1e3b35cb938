"""What an engine's process does to measure `generate()`. It answers the same requests as `worker.py` does."""

import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch

import firesteel
from firesteel.bench.engines import why_not_installed
from firesteel.bench.llama import LlamaCpp
from firesteel.bench.models import ModelError, load_language_model

PROMPT_TOKENS = 128
_FIRST_TOKENS, _SCORED_TOKENS = 16, 256
# Each of firesteel's own engines, with what it quantises to.
DIRECT = {"firesteel_direct": None, "firesteel_int8": "int8", "firesteel_int4": "int4"}
# Likewise for llama.cpp, which keeps keys and values in float16 whatever the weights are.
_LLAMA = {"llama_f32": "float16", "llama_q8_0": "int8", "llama_q4_0": "int4"}
# The divergence that passes, in nats.
_TOLERANCES = {"float32": 1e-6, "float64": 1e-6, "float16": 1e-2, "bfloat16": 1e-1, "int8": 1e-1, "int4": 1.0}


class _Transformers(NamedTuple):
    model: Any

    def generate(self, prompt: torch.Tensor, count: int) -> torch.Tensor:
        limits = {"min_new_tokens": count, "max_new_tokens": count}
        tokens = self.model.generate(prompt, attention_mask=torch.ones_like(prompt), do_sample=False, **limits)
        return tokens[:, prompt.shape[1] :]

    def logits(self, text: torch.Tensor) -> torch.Tensor:
        return self.model(text, use_cache=False).logits


def why_unavailable(engine: str) -> str | None:
    if engine in _LLAMA:
        return why_not_installed(engine, "llama_cpp", "gguf")
    if engine in DIRECT or engine.removeprefix("backend:") in torch.compiler.list_backends(()):
        return None
    return f"{engine!r} cannot generate. Choose from {', '.join(DIRECT | _LLAMA)}, or a torch.compile backend."


def serve(pipe: Connection, job: dict[str, Any]) -> None:
    dtype, length, count = job["dtype"] or "float32", job["length"] or PROMPT_TOKENS, job["generate"]
    model, tokenizer = load_language_model(job["model"], getattr(torch, dtype))
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", 0)
    needed = length + max(count + 1, _FIRST_TOKENS)
    if 0 < limit < needed:
        raise ModelError(f"{job['model']} takes {limit} tokens, and this needs {needed}. Lower --length or --generate.")
    words = " ".join(topics[name] for name in sorted(topics)).split()[: 2 * (length + _SCORED_TOKENS)]
    text = tokenizer(" ".join(words), return_tensors="pt", verbose=False).input_ids
    prompt = text[:, :length].repeat(job["batch"] or 1, 1)
    scored = text[:, -min(_SCORED_TOKENS, limit if limit > 0 else _SCORED_TOKENS) :]

    def log_odds(model: Any) -> torch.Tensor:
        return model.logits(scored).double().log_softmax(-1)

    eager = _Transformers(model)
    want_tokens, want_odds = eager.generate(prompt, _FIRST_TOKENS), log_odds(eager)
    pipe.send({"threads": torch.get_num_threads(), "dev": "cpu"})

    pipe.recv()
    start = time.perf_counter()
    fast = _prepared(job["engine"], model, max(needed, _SCORED_TOKENS), Path(job["cache"]))
    tokens = fast.generate(prompt, _FIRST_TOKENS)
    pipe.send({"seconds": time.perf_counter() - start, "peak_bytes": 0})

    pipe.recv()
    facts = {"error": float((want_odds.exp() * (want_odds - log_odds(fast))).sum(-1).mean())}
    tolerance = job["tolerance"] or max(_TOLERANCES[x or dtype] for x in (dtype, (DIRECT | _LLAMA).get(job["engine"])))
    fast.generate(prompt, 1 + count)
    fallbacks = list(fast.model.report().fallbacks) if job["engine"] in DIRECT else []
    pipe.send(facts | {"tolerance": tolerance, "same": torch.equal(tokens, want_tokens), "fallbacks": fallbacks})

    while pipe.recv():
        short, long = _seconds(fast.generate, prompt, 1), _seconds(fast.generate, prompt, 1 + count)
        pipe.send({"seconds": long, "prompt_seconds": short, "prompt_tokens": prompt.numel(), "rows": len(prompt)})


def _prepared(engine: str, model: Any, context: int, scratch: Path) -> Any:
    if engine in _LLAMA:
        return LlamaCpp(model, engine.removeprefix("llama_"), context, scratch)
    if engine in DIRECT:
        return _Transformers(firesteel.compile(model, quantize=DIRECT[engine]))
    if engine != "eager":
        model.forward = torch.compile(model.forward, backend=engine.removeprefix("backend:"))
    return _Transformers(model)


def _seconds(function: Callable[..., object], *args: Any) -> float:
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start

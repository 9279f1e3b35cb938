"""What an engine's process does to measure `generate()`. It answers the same requests as `worker.py` does."""

import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pydoc_data.topics import topics
from typing import Any

import torch

import firesteel
from firesteel.bench.models import ModelError, load_language_model

PROMPT_TOKENS = 128
_FIRST_TOKENS, _SCORED_TOKENS = 16, 256
# Each of firesteel's own engines, with what it quantises to.
DIRECT = {"firesteel_direct": None, "firesteel_int8": "int8", "firesteel_int4": "int4"}
# The divergence that passes, in nats.
_TOLERANCES = {"float32": 1e-6, "float64": 1e-6, "float16": 1e-2, "bfloat16": 1e-1, "int8": 1e-1, "int4": 1.0}


def serve(pipe: Connection, job: dict[str, Any]) -> None:
    dtype, length, count = job["dtype"] or "float32", job["length"] or PROMPT_TOKENS, job["generate"]
    model, tokenizer = load_language_model(job["model"], getattr(torch, dtype))
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", 0)
    if 0 < limit < (needed := length + max(count + 1, _FIRST_TOKENS)):
        raise ModelError(f"{job['model']} takes {limit} tokens, and this needs {needed}. Lower --length or --generate.")
    words = " ".join(topics[name] for name in sorted(topics)).split()[: 2 * (length + _SCORED_TOKENS)]
    text = tokenizer(" ".join(words), return_tensors="pt", verbose=False).input_ids
    prompt = text[:, :length].repeat(job["batch"] or 1, 1)
    scored = text[:, -min(_SCORED_TOKENS, limit if limit > 0 else _SCORED_TOKENS) :]

    def generate(model: Any, tokens: int) -> torch.Tensor:
        limits = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        return model.generate(prompt, attention_mask=torch.ones_like(prompt), do_sample=False, **limits)

    def log_odds(model: Any) -> torch.Tensor:
        return model(scored, use_cache=False).logits.double().log_softmax(-1)

    want_tokens, want_odds = generate(model, _FIRST_TOKENS), log_odds(model)
    pipe.send({"threads": torch.get_num_threads(), "dev": "cpu"})

    pipe.recv()
    start = time.perf_counter()
    fast = _prepared(job["engine"], model)
    tokens = generate(fast, _FIRST_TOKENS)
    pipe.send({"seconds": time.perf_counter() - start, "peak_bytes": 0})

    pipe.recv()
    facts = {"error": float((want_odds.exp() * (want_odds - log_odds(fast))).sum(-1).mean())}
    tolerance = job["tolerance"] or max(_TOLERANCES[x or dtype] for x in (dtype, DIRECT.get(job["engine"])))
    generate(fast, 1 + count)
    fallbacks = list(fast.report().fallbacks) if job["engine"] in DIRECT else []
    pipe.send(facts | {"tolerance": tolerance, "same": torch.equal(tokens, want_tokens), "fallbacks": fallbacks})

    while pipe.recv():
        short, long = _seconds(generate, fast, 1), _seconds(generate, fast, 1 + count)
        pipe.send({"seconds": long, "prompt_seconds": short, "prompt_tokens": prompt.numel(), "rows": len(prompt)})


def _prepared(engine: str, model: Any) -> Any:
    if engine in DIRECT:
        return firesteel.compile(model, quantize=DIRECT[engine])
    if engine != "eager":
        model.forward = torch.compile(model.forward, backend=engine.removeprefix("backend:"))
    return model


def _seconds(function: Callable[..., object], *args: Any) -> float:
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start

"""Measures one model on several engines, as rows in the columns of PyTorch's dynamo benchmarks."""

import os
import platform
import re
import shutil
import statistics
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path

import torch

import firesteel
from firesteel.bench.export import FROM_C
from firesteel.bench.measure import median_interval
from firesteel.bench.result_file import COLUMNS, TRAINING, Row
from firesteel.bench.runner import EngineRunner, Settings, take_turns
from firesteel.bench.twins import TWINS


def benchmark(
    model: str, engines: Sequence[str], settings: Settings, warm: bool, progress: Callable[[str], None]
) -> list[Row]:
    """A row for each engine, even one that fails. JAX has one only where the model has a twin."""
    engines = [engine for engine in engines if engine != "jax" or model in TWINS]
    eager, runners = _measured(model, engines, settings, warm, progress)
    return [_row(model, engine, settings, runners.get(engine, eager), eager) for engine in engines]


def benchmark_generation(
    model: str, engines: Sequence[str], settings: Settings, warm: bool, progress: Callable[[str], None]
) -> list[Row]:
    """A row for eager, and for each engine if eager works."""
    eager, runners = _measured(model, engines, settings, warm, progress)
    named = {"eager": eager, **runners}.items()
    return [{"name": model, "engine": engine} | _rates(runner, settings.generate or 0) for engine, runner in named]


def _rates(runner: EngineRunner, tokens: int) -> Row:
    if runner.failure:
        return {"accuracy": ": ".join(runner.failure)}
    facts, first = runner.facts, runner.turns[0]
    prompt = statistics.median(turn["prompt_seconds"] for turn in runner.turns)
    rates = [first["rows"] * tokens / max(seconds - prompt, 1e-9) for seconds in runner.latencies]
    row = {"accuracy": "pass", "prompt": first["prompt_tokens"] / prompt, "decode": statistics.median(rates)}
    row["decode_low"], row["decode_high"] = median_interval(rates)
    row |= {"divergence": facts["error"], "warm_seconds": facts.get("warm_latency")}
    return row | {name: facts[name] for name in ("same", "first_seconds", "fallbacks", "threads")}


def _measured(
    model: str, engines: Sequence[str], settings: Settings, warm: bool, progress: Callable[[str], None]
) -> tuple[EngineRunner, dict[str, EngineRunner]]:
    """Eager's finished runner, and unless that has failed, each engine's."""
    with tempfile.TemporaryDirectory(prefix="firesteel-bench-") as caches, ExitStack() as stack:

        def cache_of(engine: str) -> str:
            return os.path.join(caches, re.sub(r"\W", "-", engine))

        def started(engine: str) -> EngineRunner:
            return stack.enter_context(closing(EngineRunner(model, engine, settings, cache_of(engine))))

        progress(f"{model}: loading")
        # The processes import PyTorch side by side. All are loaded and suspended before anything is timed.
        eager, runners = started("eager"), {engine: started(engine) for engine in engines}
        for runner in (eager, *runners.values()):
            runner.load()
            if eager.failure:
                return eager, {}
        eager.first_call(counting=True)
        if eager.failure:
            return eager, {}
        for engine, runner in runners.items():
            progress(f"{model}: {engine}")
            if "inductor" in engine:
                primed = _primed_cache(engine, settings.device, settings.timeout).name
                shutil.copytree(primed, cache_of(engine), dirs_exist_ok=True)
            runner.first_call(counting=True)
        progress(f"{model}: timing")
        take_turns([eager, *runners.values()], settings)
        for engine, runner in runners.items():
            if warm and not runner.failure:
                progress(f"{model}: {engine}, warm")
                runner.finish()
                again = started(engine)
                again.load()
                again.first_call()
                again.close()
                if again.failure:
                    runner.failure = again.failure._replace(reason=f"on a warm cache, {again.failure.reason}")
                else:
                    runner.facts["warm_latency"] = again.facts["first_seconds"]
        return eager, runners


@cache
def _primed_cache(engine: str, device: str | None, timeout: float) -> tempfile.TemporaryDirectory[str]:
    """Inductor probes the toolchain once for each cache, which is no cost of any model."""
    folder = tempfile.TemporaryDirectory(prefix="firesteel-bench-")
    with closing(EngineRunner(None, engine, Settings(device=device, timeout=timeout), folder.name)) as runner:
        runner.load()
        runner.first_call()
        runner.finish()
    return folder


def _row(model: str, engine: str, settings: Settings, runner: EngineRunner, eager: EngineRunner) -> Row:
    facts: Row = {**eager.facts, "error": None, **runner.facts}
    row: Row = {column: facts.get(column, getattr(settings, column, None)) for column in COLUMNS}
    row["dynamic"] = settings.dynamic or engine == "firesteel_dynamic"
    row["dev"] = row["dev"] or settings.device or "cpu"
    row |= {"drift": facts.get("drift") if runner is not eager else None} if settings.train else {}
    row |= {"name": model + TRAINING * settings.train, "engine": engine, "accuracy": "pass", "speedup": 0.0}
    row |= {"firesteel_version": version(), "torch_version": str(torch.__version__), "cpu": row["cpu"] or cpu_name()}
    row["fallbacks"], row["eager_calls"] = facts.get("fallbacks", []), facts.get("eager_calls")
    if not eager.failure:
        row["eager_latency"], row["eager_latency_low"], row["eager_latency_high"] = _milliseconds(eager)
        row["eager_peak_mem"] = eager.facts["peak_bytes"] / 1e9
    if failure := runner.failure or eager.failure:
        return row | {"accuracy": ": ".join(failure)}
    row["abs_latency"], row["latency_low"], row["latency_high"] = _milliseconds(runner)
    row["compilation_latency"], row["dynamo_peak_mem"] = facts["first_seconds"], facts["peak_bytes"] / 1e9
    row["speedup"] = row["eager_latency"] / row["abs_latency"]
    row["compression_ratio"] = row["eager_peak_mem"] / row["dynamo_peak_mem"]
    if engine in FROM_C:
        row |= {key: facts[key] for key in ("library_bytes", "weights_bytes")}
        for key in ("first_answer_seconds", "process_bytes"):
            row[key] = statistics.median(turn[key] for turn in runner.turns)
    return row


def _milliseconds(runner: EngineRunner) -> list[float]:
    return [1e3 * x for x in (statistics.median(runner.latencies), *median_interval(runner.latencies))]


def version() -> str:
    try:
        return firesteel.__version__
    except ModuleNotFoundError:  # it runs from a checkout
        return "unknown"


def cpu_name() -> str:
    named = re.search(r"^model name\s*: (?!unknown)(.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return named[1] if named else str(torch.cpu.get_capabilities().get("cpu_name") or platform.machine())

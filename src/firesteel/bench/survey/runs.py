"""Makes one run of a section, and keeps it in the survey's folder as SECTION-N.json."""

import importlib.metadata
import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch

from firesteel.bench import export, generation, results, training
from firesteel.bench.result_file import Row
from firesteel.bench.survey.sections import SECTIONS, Job, Section
from firesteel.errors import FiresteelError

MISSING = "missing"  # starts the `accuracy` of an engine that is not installed
_PEER_PACKAGES = ("onnxruntime", "openvino", "nncf", "llama-cpp-python", "jax")

Setting = dict[str, Any]  # the CPU, the threads, and each package's version


class SurveyError(FiresteelError):
    """A folder's runs cannot be read or joined. The message is one line."""


class Run(NamedTuple):
    path: Path
    setting: Setting
    rows: list[Row]


def this_setting(threads: int | None) -> Setting:
    setting = {"CPU": results.cpu_name(), "threads": threads or torch.get_num_threads()}
    setting |= {"firesteel": results.version(), "torch": str(torch.__version__)}
    for package in _PEER_PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            setting[package] = importlib.metadata.version(package)
    return setting


def common_setting(runs: Iterable[Run], start: Setting) -> Setting:
    """What `start` and all the runs agree on. A peer may be installed between runs, but not changed."""
    common = dict(start)
    for run in runs:
        for key, value in run.setting.items():
            if common.setdefault(key, value) != value:
                raise SurveyError(
                    f"{run.path} was measured with {key} {value}, which cannot be mixed with {common[key]}. "
                    "Give each setting a folder of its own."
                )
    return common


def measure(section: Section, threads: int, progress: Callable[[str], None]) -> list[Row]:
    rows: list[Row] = []
    for job in section.jobs:
        reasons = {engine: _why_unavailable(job, engine) for engine in chain(job.engines, *job.engines.values())}
        absent = {engine: reason for engine, reason in reasons.items() if reason}
        settings = job.settings._replace(threads=job.settings.threads or threads)
        benchmark = results.benchmark_generation if settings.generate else results.benchmark
        made = benchmark(job.model, [x for x in reasons if x not in absent], settings, job.warm, progress)
        made += [{"engine": engine, "accuracy": f"{MISSING}: {reason}"} for engine, reason in absent.items()]
        rows += [row | {"name": job.model} for row in made]
    return rows


def _why_unavailable(job: Job, engine: str) -> str | None:
    if job.settings.train:
        return training.why_unavailable(engine, None)
    return (generation if job.settings.generate else export).why_unavailable(engine)


def path_of(folder: Path, section: str, number: int) -> Path:
    return folder / f"{section}-{number}.json"


def write_run(run: Run) -> None:
    """Whole or not at all, since a file that exists is not measured again."""
    draft = run.path.with_suffix(".part")
    draft.write_text(json.dumps({"setting": run.setting, "rows": run.rows}, indent=1), encoding="utf-8")
    draft.replace(run.path)


def read_runs(folder: Path) -> dict[str, list[Run]]:
    """By section, for those that have any."""
    paths = sorted(folder.glob("*.json"))
    found = {name: [_read(x) for x in paths if re.fullmatch(rf"{name}-\d+", x.stem)] for name in SECTIONS}
    return {name: runs for name, runs in found.items() if runs}


def _read(path: Path) -> Run:
    with suppress(OSError, ValueError, KeyError, TypeError):
        run = Run(path, **json.loads(path.read_text(encoding="utf-8")))
        labels = [row[key] for row in run.rows for key in ("name", "engine", "accuracy")]
        if isinstance(run.setting, dict) and {"CPU", "threads"} <= set(run.setting) and set(map(type, labels)) == {str}:
            return run
    raise SurveyError(f"{path} cannot be read as a run of the survey. Delete it to measure it again.")

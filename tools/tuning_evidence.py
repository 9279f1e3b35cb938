"""Evidence for docs/tuning.md: that memory stays flat over many candidates, and that guided search beats random."""

import json
import os
import time
from collections import Counter
from contextlib import closing
from dataclasses import replace
from random import Random
from statistics import geometric_mean, median

import click
import psutil
import torch
from torch import nn

from firesteel.backends import backend_of
from firesteel.capture.trace import capture
from firesteel.driver.host import resolve_target
from firesteel.tune import search
from firesteel.tune.cost_model import CostModel
from firesteel.tune.runner import LocalExecutor
from firesteel.tune.scheduler import BATCH, Task
from firesteel.tune.session import tasks_of

RESNET_WEIGHT_BYTES = 100 << 20
LAYERS = {  # of ResNet-50: input channels, output channels, the filter's side and the image's
    "1x1": (1024, 256, 1, 14),
    "3x3": (128, 128, 3, 28),
}


def task_for(name: str) -> Task:
    before, after, side, size = LAYERS[name]
    layer = nn.Sequential(nn.Conv2d(before, after, side, padding=side // 2), nn.ReLU())
    x = torch.randn(1, before, size, size).contiguous(memory_format=torch.channels_last)
    target = resolve_target(None, torch.get_num_threads())
    with torch.no_grad():
        graph = capture(layer, (x,), {}, symbolic=lambda *_: False).lower()
    (task,) = [
        task for task in tasks_of(graph, backend_of(target).plan(graph), target) if task.space.default.anchor == "dot"
    ]
    task.baseline = replace(task.baseline, weight_bytes=RESNET_WEIGHT_BYTES)
    return task


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.option("--candidates", default=5000)
def memory(candidates: int) -> None:
    """Build, check and time distinct candidates, and print each process's resident memory ten times on the way."""
    tasks, random, statuses = [task_for(name) for name in LAYERS], Random(0), Counter[str]()
    us, started, due = psutil.Process(), time.monotonic(), 0
    click.echo("candidates  seconds  tuner MB  runner MB  workers MB")
    with closing(LocalExecutor()) as executor:
        while statuses.total() < candidates:
            picks = [(task, search.random_picks(task.space, task.ratios, 2 * BATCH, random)) for task in tasks]
            for task, schedules in picks:
                task.ratios.update(dict.fromkeys(schedules, 1.0))
            trials = [task.trial(schedule) for task, schedules in picks for schedule in schedules]
            statuses.update(outcome.status for _, outcome in executor.measure(trials[: candidates - statuses.total()]))
            if statuses.total() >= due or statuses.total() == candidates:
                due += candidates // 10
                others = {child.pid: child.memory_info().rss >> 20 for child in us.children(recursive=True)}
                runner, seconds = others.pop(executor.runner.pid, 0), time.monotonic() - started
                sizes = f"{us.memory_info().rss >> 20:8}  {runner:9}  {sum(others.values()):10}"
                click.echo(f"{statuses.total():10}  {seconds:7.0f}  {sizes}")
    click.echo(dict(statuses))


@main.command("search")
@click.option("--trials", default=96, help="For each search.")
@click.option("--seeds", default=5)
@click.option("--table", type=click.Path(dir_okay=False), help="Keeps measurements, which a later run replays.")
def compare_searches(trials: int, seeds: int, table: str | None) -> None:
    """Print the time of each search's winner over the default's, from a fresh and careful timing of all the winners."""
    known: dict[str, float] = {}
    if table and os.path.exists(table):
        with open(table) as file:
            known = json.load(file)
    with closing(LocalExecutor()) as executor:
        for name in LAYERS:
            task, guides = task_for(name), (True, False)
            winners = [_winner(task, name, known, executor, trials, seed, g) for seed in range(seeds) for g in guides]
            repeats = [executor.compare([task.trial(winner) for winner in winners]) for _ in range(5)]
            ratios = [median(map(task.ratio_of, outcomes)) for outcomes in zip(*repeats, strict=True)]
            for label, found in (("guided", ratios[::2]), ("random", ratios[1::2])):
                each = " ".join(f"{ratio:.3f}" for ratio in found)
                click.echo(f"{name} {label}, {trials} trials: mean {geometric_mean(found):.3f}; by seed {each}")
            if table:
                with open(table, "w") as file:
                    json.dump(known, file)


def _winner(task, name, known, executor, trials, seed, guided):
    """The default does not compete, since a search that found nothing would otherwise tie with it."""
    ratios, random, model = {}, Random(seed), CostModel(seed)
    while len(ratios) < trials:
        count = min(BATCH, trials - len(ratios))
        if guided:
            picks = search.evolved(task.space, ratios, count, random, model)
        else:
            picks = search.random_picks(task.space, ratios, count, random)
        for trial, outcome in executor.measure([task.trial(pick) for pick in picks if f"{name} {pick}" not in known]):
            known[f"{name} {trial.schedule}"] = task.ratio_of(outcome)
        for pick in picks:
            ratios[pick] = known[f"{name} {pick}"]
            model.add(task.space, pick, ratios[pick])
    return min(ratios, key=ratios.__getitem__)


if __name__ == "__main__":
    main()

import json
from multiprocessing import Pipe

import pytest
import torch
from click.testing import CliRunner
from torch import nn

from firesteel.bench import engines, results, training
from firesteel.bench.models import InputSizes, ModelError, Workload, load_model
from firesteel.bench.result_file import COLUMNS
from firesteel.bench.suite import GROUPS
from firesteel.bench.twins import TWINS
from firesteel.cli import main


def bench(line):
    return CliRunner().invoke(main, ["bench", *line.split()], catch_exceptions=False)


def checked(load, engine="eager"):
    """What an engine's process says of its accuracy."""
    ours, theirs = Pipe()
    with ours, theirs, torch.enable_grad():
        for request in (True, True, None):
            ours.send(request)
        training.serve(theirs, {"engine": engine, "batch": None, "dynamic": False, "tolerance": None}, load)
        return [ours.recv() for _ in range(3)][-1]


def seeded(build):
    def load():
        torch.manual_seed(0)
        return Workload("mine", build(), (torch.randn(4, 3),), {})

    return load


def own_step():
    weight = torch.ones(3, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.01)

    def step(x):
        optimizer.zero_grad()
        (loss := (x @ weight).square().mean()).backward()
        optimizer.step()
        return loss.item()

    return step


def test_steps_are_timed_and_saved_in_the_usual_columns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    line = "pair_potential --train --engines firesteel_direct --threads 1 --turns 6 --seconds 0.01"
    (row,) = json.loads(bench(f"{line} --csv out.csv --json").stdout)["rows"]
    assert (row["name"], row["accuracy"], row["fallbacks"]) == ("pair_potential (training)", "pass", [])
    assert row["drift"] < 1e-3 and 0 < row["abs_latency"] < 1e3 * row["compilation_latency"]
    assert (tmp_path / "out.csv").read_text().splitlines()[0] == ",".join(COLUMNS)
    assert "first 3 steps" in bench("--from out.csv").stdout
    monkeypatch.setattr(results, "benchmark", lambda *_: [row])
    assert "drift" in bench(line).stdout


@pytest.mark.parametrize("name", GROUPS["training"])
def test_a_workload_gives_every_parameter_a_gradient(name):
    workload = load_model(name, InputSizes(batch=2))
    workload.model(*workload.args).backward()
    assert len(workload.args[0]) == 2 and all(x.grad is not None for x in workload.model.parameters())


@pytest.mark.parametrize("name", TWINS)
def test_a_twin_has_eagers_losses(name):
    pytest.importorskip("jax")
    facts = checked(lambda: load_model(name), "jax")
    assert facts["error"] < 1e-4 and facts["drift"] < 1e-2


@pytest.mark.parametrize("build", [own_step, lambda: nn.Sequential(nn.Linear(3, 8), nn.Dropout()).eval()])
def test_an_engine_that_does_not_update_the_weights_fails(build, monkeypatch):
    def stuck(workload, dynamic):
        loss = workload.model(*workload.args)
        return lambda: loss

    facts = checked(seeded(build))
    assert (facts["error"], facts["drift"]) == (0, 0)
    monkeypatch.setitem(engines._ENGINES, "eager", stuck)
    assert checked(seeded(build))["error"] > facts["tolerance"]


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (nn.ReLU(), "nothing to train"),
        (torch.sin, "neither a module nor a training step"),
        (lambda x: x.sum() / 0, "not finite"),
    ],
)
def test_a_model_that_cannot_be_trained_is_named(model, cause):
    with pytest.raises(ModelError, match=cause):
        checked(seeded(lambda: model))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("training", "Add --train"),
        ("training --train --engines openvino", "openvino cannot train"),
        ("small_convnet --train --engines jax,firesteel_direct", "only on pair_potential"),
        ("pair_potential --engines jax", "measured with --train"),
        ("gpt2 --train --generate 4", "--train does not apply with --generate"),
    ],
)
def test_a_wrong_request_names_its_cause(line, cause):
    done = bench(line)
    assert done.exit_code == 2 and cause in done.output

"""The C interface: its errors, its threads and its stored formats."""

import ctypes
import os
import re
import shutil
import struct
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import pytest
import torch
from exports import (
    STRICT,
    answers_of,
    assert_answers,
    assert_close,
    build_driver,
    exported,
    loaded,
    loader_of,
    needs,
    run_driver,
)
from torch import nn

from firesteel.export.abi import Status

pytestmark = pytest.mark.usefixtures("no_grad")


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.layers = torch.randn(10, 256), nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 8))

    def forward(self, ids):
        return self.layers(self.table[ids])


@pytest.fixture(scope="module")
def program():
    torch.manual_seed(0)
    return Lookup().eval()


@pytest.fixture(scope="module")
def paths(program, tmp_path_factory):
    return exported(program, tmp_path_factory.mktemp("lookup"), (torch.randint(10, (300,)),), dynamic=True)


class Call:
    """A correct call of the C functions, for a test to spoil."""

    def __init__(self, paths):
        self.model = model = loader_of(paths).load()
        self.ids, self.memory = numpy.arange(4), numpy.zeros((4, 8), "float32")
        self.input, self.output = type(model._inputs[0])(), type(model._outputs[0])()
        model._c["inputs"](ctypes.byref(self.input), 1)
        self.input.data, self.input.bytes, self.input.shape[0] = self.ids.ctypes.data, self.ids.nbytes, 4
        self.output.data, self.output.bytes = self.memory.ctypes.data, self.memory.nbytes
        self.operands = [model._handle, ctypes.byref(self.input), 1, ctypes.byref(self.output), 1]

    def run(self):
        return self.model._c["run"](*self.operands), self.model._c["error"]().decode()


@pytest.mark.parametrize(
    ("spoil", "status", "message"),
    [
        (lambda x: x.operands.__setitem__(0, None), Status.BAD_ARGUMENT, "The model is a null pointer."),
        (lambda x: x.operands.__setitem__(1, None), Status.BAD_ARGUMENT, "The array of inputs is a null pointer."),
        (lambda x: x.operands.__setitem__(3, None), Status.BAD_ARGUMENT, "The array of outputs is a null pointer."),
        (lambda x: x.operands.__setitem__(2, 2), Status.BAD_ARGUMENT, "The model has 1 inputs, not 2."),
        (lambda x: x.operands.__setitem__(4, 0), Status.BAD_ARGUMENT, "The model has 1 outputs, not 0."),
        (lambda x: setattr(x.input, "data", None), Status.BAD_ARGUMENT, "input 'ids' is a null pointer."),
        (lambda x: setattr(x.output, "data", None), Status.BAD_ARGUMENT, "output 'output' is a null pointer."),
        (lambda x: setattr(x.input, "dtype", 1), Status.BAD_ARGUMENT, "'ids' must have the dtype int64."),
        (lambda x: setattr(x.input, "bytes", 31), Status.BAD_ARGUMENT, "'ids' has 31 bytes, and needs 32."),
        (lambda x: setattr(x.output, "bytes", 127), Status.BAD_ARGUMENT, "'output' has 127 bytes, and needs 128."),
        (lambda x: setattr(x.input, "data", x.input.data + 4), Status.BAD_ARGUMENT, "not aligned to 8 bytes."),
        (lambda x: setattr(x.input, "data", x.output.data + 96), Status.BAD_ARGUMENT, "overlaps that of 'ids'."),
        (lambda x: x.input.shape.__setitem__(0, 1 << 62), Status.BAD_ARGUMENT, "'ids' has 32 bytes, and needs"),
        (lambda x: setattr(x.input, "rank", 1000), Status.BAD_SHAPE, "'ids' must have 1 axes, not 1000."),
        (lambda x: x.input.shape.__setitem__(0, -1), Status.BAD_SHAPE, "'ids' has the size -1."),
        (lambda x: x.input.shape.__setitem__(0, 1), Status.BAD_SHAPE, "for ids[1]. It takes ids[s0] with s0 >= 2."),
        (lambda x: x.ids.put(2, 10), Status.BAD_VALUE, "index 10 is out of bounds for dimension 0 with size 10"),
        (lambda x: x.ids.put(2, -(1 << 60)), Status.BAD_VALUE, f"index {-(1 << 60)} is out of bounds"),
    ],
)
def test_a_bad_call_gets_a_status_and_a_message(spoil, status, message, paths, program):
    spoil(call := Call(paths))
    outcome, text = call.run()
    assert outcome == status and message in text
    assert_answers(call.model, program, torch.arange(4))


def test_the_unspoilt_call_succeeds_and_each_thread_has_its_own_error(paths, program):
    call = Call(paths)
    assert call.run()[0] == Status.OK and (call.output.rank, call.output.shape[:2]) == (2, [4, 8])
    assert_close(call.memory, program(torch.arange(4)))
    call.ids[0] = 99
    assert "index 99" in call.run()[1]
    with ThreadPoolExecutor(1) as other:
        assert other.submit(call.model._c["error"]).result() == b""


def test_bad_arguments_of_load(paths, tmp_path):
    model, handle, path = loader_of(paths).load(), ctypes.c_void_p(1), os.fsencode(paths["weights"])
    place, c = ctypes.byref(handle), model._c
    for operands, message in {
        (None, 1, place): b"The path of the weights is a null pointer.",
        (path, 1, None): b"The place for the model is a null pointer.",
        (path, -1, place): b"The count of threads is -1, and must be from 0 to 1024.",
    }.items():
        assert (c["load"](*operands), c["error"](), handle.value) == (Status.BAD_ARGUMENT, message, None)
    c["free"](None)
    other = loaded(torch.relu, tmp_path, (torch.ones(2),))
    assert c["run"](other._handle, None, 1, None, 1) == Status.BAD_ARGUMENT
    assert c["error"]() == b"The model was not loaded by this library."


def test_bad_weights(paths, tmp_path):
    loader, whole = loader_of(paths), paths["weights"].read_bytes()
    torch.manual_seed(1)
    retrained = exported(Lookup().eval(), tmp_path, (torch.randint(10, (300,)),), dynamic=True)["weights"].read_bytes()
    assert len(retrained) == len(whole)
    cases = [
        (b"", "truncated"),
        (whole[:20], "truncated"),
        (whole[:-1], f"truncated or damaged: the file has {len(whole) - 1} bytes, and should have {len(whole)}"),
        (whole + b"\0", "truncated or damaged"),
        (b"x" * 100, "is not a file of firesteel weights"),
        (whole[:8] + struct.pack("<q", 2) + whole[16:], "have format 2, and this library reads format 1"),
        (retrained, "do not match this library"),
        (tmp_path / "absent%s", "Cannot open the weights .*absent%s: No such file"),
        (tmp_path, "Cannot read the weights .*: Is a directory"),
    ]
    files = len(os.listdir("/proc/self/fd"))
    for content, message in cases:
        if isinstance(content, bytes):
            (tmp_path / "bad").write_bytes(content)
        with pytest.raises(loader.Error, match=message) as caught:
            loader.load(tmp_path / "bad" if isinstance(content, bytes) else content)
        assert caught.value.code == loader.BAD_WEIGHTS == Status.BAD_WEIGHTS
    assert len(os.listdir("/proc/self/fd")) == files


def test_a_call_that_needs_too_much_memory(tmp_path):
    def program(x, count):
        return x.expand(count, count).cumsum(0).flip(0).cumsum(1)[-1, -1]

    model = loaded(program, tmp_path, (torch.ones(1), 5), dynamic=True)
    with pytest.raises(RuntimeError, match="no memory for a call") as caught:
        model(numpy.ones(1, "float32"), (1 << 31) - 1)
    assert caught.value.code == Status.OUT_OF_MEMORY
    assert_answers(model, program, torch.ones(1), 7)


def test_threads_and_mappings_come_and_go_with_the_model(paths, program, tmp_path):
    def tasks():
        return set(os.listdir("/proc/self/task"))

    def mappings():
        return [line.split()[1] for line in Path("/proc/self/maps").read_text().splitlines() if str(weights) in line]

    weights, ids = shutil.copy(paths["weights"], tmp_path), torch.randint(10, (500,))
    want = program(ids)
    for threads in (1, 2, 5):
        before, model = tasks(), loader_of(paths).load(weights, threads)
        assert_close(model(ids.numpy()), want)
        assert len(started := tasks() - before) == threads - 1 and mappings() == ["r--p"]
        del model
        assert mappings() == [] and all(map(is_ending, started))


def is_ending(task):
    """`pthread_join` returns a moment before Linux forgets the thread."""
    for _ in range(1000):
        if not Path(f"/proc/self/task/{task}").exists():
            return True
        time.sleep(0.01)
    return False


def test_calls_from_several_threads(paths, program):
    model, calls = loader_of(paths).load(threads=3), [torch.randint(10, (2 + 37 * at % 400,)) for at in range(300)]

    def answer(at):
        if at % 7 == 0:
            with pytest.raises(RuntimeError, match=f"index {10 + at} is"):
                model(numpy.full(300, 10 + at))
        return model(calls[at].numpy())

    with ThreadPoolExecutor(4) as callers:
        assert_close(list(callers.map(answer, range(len(calls)))), [*map(program, calls)])


def test_calls_take_turns_with_the_state(tmp_path):
    counts = torch.zeros(50_000)
    model = loaded(lambda x: counts.add_(x).mean(), tmp_path, (torch.ones(1),))
    with ThreadPoolExecutor(4) as callers:
        assert sorted(callers.map(model, numpy.ones((200, 1), "float32"))) == list(range(1, 201))


TWO_MODELS = """
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>
#include "twice.h"
#include "total.h"

enum { COUNT = 1 << 20 };
static float x[COUNT], y[COUNT], sum;

static int both(twice_model *twice, total_model *total) {
    firesteel_tensor input, middle, output = {.data = &sum, .bytes = sizeof sum};
    twice_inputs(&input, 1), twice_outputs(&middle, 1);
    input.data = x, middle.data = y, x[7] += 1;
    return twice_run(twice, &input, 1, &middle, 1) || total_run(total, &middle, 1, &output, 1);
}

int main(void) {
    twice_model *twice;
    total_model *total;
    int status;
    if (twice_load("twice.weights", 2, &twice) || total_load("total.weights", 0, &total)) return 1;
    if (both(twice, total)) return 2;
    if (fork()) wait(&status);
    else status = both(twice, total);
    printf("%d %g\\n", status, sum);
    twice_free(twice), total_free(total);
}
"""


@needs("gcc")
def test_two_models_share_a_c_program_and_work_after_a_fork(tmp_path):
    exported(lambda x: x * 2, tmp_path, (torch.ones(1 << 20),), name="twice")
    exported(torch.sum, tmp_path, (torch.ones(1 << 20),), name="total")
    (tmp_path / "main.c").write_text(TWO_MODELS)
    subprocess.run(["gcc", *STRICT, "main.c", "-L.", "-ltwice", "-ltotal", "-Wl,-rpath,."], cwd=tmp_path, check=True)
    done = subprocess.run(["./a.out"], cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (0, "0 4\n0 2\n")


@needs("gcc")
def test_a_program_that_was_built_with_the_first_header_runs_with_a_new_library(program, tmp_path):
    """`interface_1/model.h` is never regenerated."""
    paths = exported(program, tmp_path, (torch.arange(5),))
    shutil.copy(Path(__file__).parent / "interface_1" / "model.h", paths["header"])
    build_driver(paths)
    assert_close(answers_of(run_driver(paths, [torch.arange(5)]))[1], program(torch.arange(5)))


@needs("gcc")
def test_the_manuals_c_program(tmp_path):
    manual = (Path(__file__).parents[2] / "docs" / "export.md").read_text()
    (tmp_path / "main.c").write_text(re.search(r"(?m)^(#include.*?)```", manual, re.S)[1])
    program = nn.Linear(64, 10).eval()
    exported(program, tmp_path / "out", (torch.randn(8, 64),), name="classifier", dynamic=True)
    subprocess.run([*re.search(r"`(gcc .*?)`", manual)[1].split(), *STRICT], cwd=tmp_path, check=True)
    done = subprocess.run(["./a.out"], cwd=tmp_path, capture_output=True, check=True)
    assert float(done.stdout) == pytest.approx(program.bias[0].item(), abs=1e-5)

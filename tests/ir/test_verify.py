import json
import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from jobs import scaling
from quantizing import Tied, words

import firesteel
from firesteel import build
from firesteel.backends import schedule_named
from firesteel.cpu.algorithms import ALGORITHMS, Matmul
from firesteel.driver import host
from firesteel.ir import serial, verify
from firesteel.ir.image import Job
from firesteel.ir.verify import InvalidJob, verified_job

JOB = scaling(2)
TEXT = serial.dumps(JOB)


def mixed(x, at):
    whole = (at * 3 - 1) % 5 ^ (at << 2) // 3
    picked = x[at] + F.pad(x, (1, 1))[:4, 2:].half().float()
    return picked.sin().pow(x[:4]).nan_to_num(), x.index_add(0, at, picked), whole, x.argmax(1), (x > 0).any()


def branching(x):
    return x.softmax(-1).t().contiguous() if x.sum() > 0 else x.flatten()[1::3].bfloat16() * float("-inf")


def vision():
    nn = torch.nn
    layers = nn.Conv2d(3, 64, 3, 2, 1), nn.BatchNorm2d(64), nn.GELU(), nn.Conv2d(64, 64, 3, 1, 1), nn.MaxPool2d(3, 2)
    return nn.Sequential(*layers, nn.Conv2d(64, 64, 3, groups=64), nn.Upsample(scale_factor=2, mode="bilinear")).eval()


PROGRAMS = {
    "convolutions": lambda: (vision(), torch.randn(2, 3, 56, 56)),
    "attention": lambda: (lambda q: F.scaled_dot_product_attention(q, q, q, is_causal=True), torch.randn(2, 4, 40, 32)),
    "encoder": lambda: (torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval(), torch.randn(3, 9, 32)),
    "scans and sorts": lambda: (lambda x: (x.cumsum(1), x.sort(1), x.topk(3)), torch.randn(5, 70)),
    "indexing": lambda: (mixed, torch.randn(6, 20), torch.tensor([0, 3, 3, 5])),
    "branches": lambda: (branching, torch.randn(70, 90)),
    "quantised": lambda: (Tied(), words(2, 5)),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_every_job_of_a_real_program_passes(name, dynamic, monkeypatch, tmp_path):
    class Planned(BaseException):
        pass

    def submit(jobs, names, begun=None):
        if not any(job.kernel for job in jobs):
            return real_submit(jobs, names)
        for job in jobs:
            assert verified_job(serial.dumps(job), ALGORITHMS) == job
        raise Planned

    real_submit = build.submit
    monkeypatch.setattr(build, "submit", submit)
    monkeypatch.setenv("FIRESTEEL_CACHE_DIR", str(tmp_path))
    program, *args = PROGRAMS[name]()
    with torch.no_grad(), pytest.raises(Planned):
        firesteel.compile(program, dynamic=dynamic, quantize="int4" if name == "quantised" else None)(*args)


def test_the_target_of_any_cpu_passes(monkeypatch):
    class Cpu(dict):
        def get(self, feature):
            return None if feature.endswith("size") else self.setdefault(feature, chance.random() < 0.7)

    chance, tunings = random.Random(0), set()
    monkeypatch.setattr(host, "request_tiles", lambda: True)
    try:
        for _ in range(2000):
            cpu = Cpu(neon=True)
            monkeypatch.setattr(torch.cpu, "get_capabilities", lambda cpu=cpu: cpu)
            host._x86_tuning.cache_clear()
            job = Job(host.resolve_target(None, 4))
            tunings.add(job.target.tune)
            assert verified_job(serial.dumps(job), ALGORITHMS) == job
    finally:
        host._x86_tuning.cache_clear()
    assert len(tunings) > 5


def changed(part, **fields):
    return serial.dumps(replace(JOB, **{part: replace(getattr(JOB, part), **fields)}))


def with_nodes(*rows):
    """`rows` after the job's own nodes, of which 0 is a loop variable and 1 a float32."""
    table, body = json.loads(TEXT)
    return json.dumps([table + list(rows), body])


def chain(op, dtype, first, count, operands):
    start = len(json.loads(TEXT)[0])
    return with_nodes(*([op, dtype, *[{"#": start + at - 1 if at else first}] * operands] for at in range(count)))


BAD = {
    "not JSON": "import os",
    "nested too deeply": "[" * 500_000,
    "longer than": TEXT + " " * verify.MOST_CHARACTERS,
    "more than 20000 nodes": with_nodes(*[["symbol", "index", "s"]] * verify.MOST_NODES),
    "nested more than": chain("neg", "float32", 1, verify.MOST_DEPTH, 1),
    "range is too wide": chain("product", "index", 0, 40, 2),
    "operation is unknown": with_nodes(["libm", "float32", "cosf", {"#": 1}, {"#": 1}]),
    "'name'": TEXT.replace('"i0"', '"i0\\n"'),
    "'literal'": TEXT.replace('"2.5"', '"2.5 ; x"'),
    "'integer'": with_nodes(["load", "float32", True, 0]),
    "'same'": with_nodes(["neg", "float64", {"#": 1}]),
    "'divisor'": with_nodes(["mod", "index", {"#": 0}, 0]),
    "cannot have that dtype": with_nodes(["xor", "float32", {"#": 1}, {"#": 1}]),
    "number of operands": with_nodes(["add", "float32", {"#": 1}]),
    "no earlier node": with_nodes(["neg", "float32", {"#": -1}]),
    "Target.name": changed("target", name="z80"),
    "Target.triple": changed("target", triple="wasm32"),
    "Target.cpu": changed("target", cpu="help"),
    "Target.features": changed("target", features="+sse"),
    "Target.tune": changed("target", tune='skylake" "x'),
    "Target.threads": changed("target", threads=1 << 50),
    "Job.schedule has the wrong type": serial.dumps(JOB).replace('"loops"', '"magic"'),
    "Matmul.instruction": serial.dumps(replace(JOB, schedule=Matmul(instruction="magic"))),
    "Loops.lanes": changed("schedule", lanes=1 << 20),
    "Loops.vector_axis": changed("schedule", vector_axis=1),
    "Loops.lanes has the wrong type": changed("schedule", lanes="1"),
    "go together": serial.dumps(replace(JOB, schedule=None)),
    "load has no buffer": changed("kernel", buffers=("int8", "float32")),
    "store has no buffer": changed("kernel", buffers=("float32",)),
    "outside its loop": changed("kernel", axes=()),
    "the job has the wrong type": serial.dumps(JOB.kernel),
}


@pytest.mark.parametrize("complaint", BAD)
def test_a_bad_job_is_refused_with_its_cause(complaint):
    with pytest.raises(InvalidJob, match=complaint):
        verified_job(BAD[complaint], ALGORITHMS)


def places(x):
    for key in x if isinstance(x, dict) else range(len(x)) if isinstance(x, list) else ():
        yield x, key
        yield from places(x[key])


def test_any_one_change_is_refused_or_decodes_as_a_worker_would():
    marked = 'a"\n%'
    data = json.loads(TEXT)
    for holder, key in list(places(data)):
        original = holder[key]
        for value in (None, True, -1, 3, 1.0, 1 << 70, marked, "index", [], [[]], {}, {"#": 0}, {"#": 1}, {"#": []}):
            holder[key] = value
            text = json.dumps(data)
            try:
                job = verified_job(text, ALGORITHMS)
            except InvalidJob:
                continue
            assert job == serial.loads(text, schedule_named) and value not in (marked, 1 << 70)
        holder[key] = original

import json
import shutil
import sys
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from firesteel.cli import main
from firesteel.cli.explain import STAGES

MODELS = """\
import torch

def forward(layer, x):
    y = layer(x)
    y = y.relu()
    return torch.linalg.qr(y).R * 2

def mixed(batch=8):
    print("chatter")
    layer = torch.nn.Linear(32, 16)
    return (lambda x: forward(layer, x)), torch.randn(batch, 32)

def opaque():
    return (lambda x: torch.from_numpy(x.numpy()) + 1), torch.randn(4)

def misshapen():
    return torch.nn.Linear(8, 4), torch.randn(3, 7)
"""


@pytest.fixture
def firesteel(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "nets.py").write_text(MODELS)
    return lambda line, *more: CliRunner().invoke(main, [*line.split(), *more], catch_exceptions=False)


def test_run_profile_and_explain_take_quantize(firesteel):
    facts = json.loads(firesteel("run nets.py:mixed --quantize int8 --seconds 0 --json").stdout)
    assert [(x["name"], x["bits"]) for x in facts["report"]["quantized"]] == [("layer.weight", 8)]
    assert 0 <= facts["float_error"] < 1e-5 < facts["error"] < 0.05 and facts["float_seconds"] > 0
    table = firesteel("run nets.py:mixed --quantize int8 --seconds 0 --backend").stdout
    assert "speed-up from int8" in table and "relative RMS (in float" in table
    facts = json.loads(firesteel("profile nets.py:mixed --quantize int4 --seconds 0 --json").stdout)
    assert facts["steps"][0]["algorithm"] == "quantized"
    assert "0: quantized" in firesteel("explain nets.py:mixed --quantize int4 --graph fused.dot").stdout
    assert "dequantized(" in firesteel("explain nets.py:mixed --quantize int4 --ir schedules").stdout


def test_profile_gives_each_step_its_time_work_and_line(firesteel):
    facts = json.loads(firesteel("profile nets.py:mixed --seconds 0 --json").stdout)
    linear, factoring, doubling = facts["steps"]
    assert "nets.py:4" in linear["origin"] and linear["flops"] == 2 * 8 * 32 * 16
    assert factoring["algorithm"] == "PyTorch" and "linalg_qr" in factoring["origin"]
    assert doubling["bytes"] == 2 * 8 * 16 * 4 and doubling["bound"] == "memory"
    assert all(0 < step["seconds"] < facts["call_seconds"] for step in facts["steps"])
    assert min(facts["peak_gflops"], facts["memory_gb_per_second"], facts["roofline_share"]) > 0


def test_the_trace_has_the_stages_and_the_parts_of_a_call_properly_nested(firesteel, tmp_path):
    table = firesteel("profile nets.py:mixed --seconds 0 --top 2 --trace trace.json").stdout
    assert table.count("nets.py:") == 3 and "GFLOPS" in table and "of the roofline" in table  # two rows and the model
    events = [x for x in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if x["ph"] == "X"]
    assert {"capture", "optimize", "build", "call", "argument checks", "allocation"} <= {x["name"] for x in events}
    assert [x["name"][0] for x in events if x["cat"] in ("kernel", "PyTorch")] == ["0", "1", "2"]
    ends = []
    for event in events:
        begin, length = round(event["ts"] * 1000), round(event["dur"] * 1000)
        ends = [end for end in ends if end > begin]
        assert begin >= 0 and length >= 0 and all(begin + length <= end for end in ends)
        ends.append(begin + length)


def test_explain_lists_what_was_fused_and_what_fell_back(firesteel):
    text = firesteel("explain nets.py:mixed").stdout
    first = text.split("\n\n")[0]
    assert "aten.linear (nets.py:4" in first and "aten.relu (nets.py:5" in first and "schedule:" in first
    assert "(nets.py:6, in forward): it has no kernel" in text and "chatter" not in text


def test_explain_says_why_a_further_call_recompiles(firesteel):
    facts = json.loads(firesteel("explain nets.py:mixed --then batch=8 --then batch=20 --json").stdout)
    assert [call["outcome"] for call in facts["calls"]] == ["reuses a variant", "recompiles"]
    assert facts["calls"][1]["reason"] == "argument 'x' has shape [20, 32], not [8, 32]"


def test_explain_says_why_a_whole_call_runs_in_pytorch(firesteel):
    assert "NumPy (nets.py:14" in json.loads(firesteel("explain nets.py:opaque --json").stdout)["untraceable"]


@pytest.mark.parametrize("stage", STAGES)
def test_each_stage_can_be_printed(firesteel, stage):
    text = firesteel(f"explain nets.py:mixed --ir {stage}").stdout
    assert ("strides (16, 1)" if stage == "layout" else "linalg_qr") in text


def test_the_assembly_of_a_product_multiplies_and_adds(firesteel):
    text = firesteel("explain nets.py:mixed --assembly 0").stdout
    assert "kernel:" in text and ("vfmadd" in text or "fmla" in text)


def test_the_picture_joins_the_steps_that_share_memory(firesteel, tmp_path):
    firesteel("explain nets.py:mixed --graph fused.dot")
    edges = [line.split(" [")[0] for line in (tmp_path / "fused.dot").read_text().splitlines() if " -> " in line]
    assert edges == ["input0 -> step0", "step0 -> step1", "step1 -> step2", "step2 -> result"]


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_a_file_name_stays_text_in_the_picture(firesteel, tmp_path):
    name = 'a"<b>&lt;\\N.py'
    (tmp_path / name).write_text(MODELS)
    assert firesteel("explain --graph fused.svg", f"{name}:mixed").exit_code == 0
    assert f"aten.relu ({name}:5, in forward)" in set(ElementTree.parse(tmp_path / "fused.svg").getroot().itertext())


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("profile nets.py:misshapen", 2, "fails in eager"),
        ("profile nets.py:opaque", 1, "has no kernels"),
        ("profile nets.py:mixed --trace missing/trace.json", 2, "no folder"),
        ("profile nets.py:mixed --target z80", 2, "z80"),
        ("explain nets.py:mixed --then 4", 2, "batch=4"),
        ("explain nets.py:mixed --graph fused.png", 2, ".svg"),
        ("explain nets.py:mixed --assembly 1", 2, "PyTorch runs"),
        ("explain nets.py:mixed --assembly 3", 2, "no step 3"),
    ],
)
def test_what_cannot_be_done_is_named(firesteel, line, status, message):
    result = firesteel(line)
    assert result.exit_code == status and message in result.stderr and not result.stdout

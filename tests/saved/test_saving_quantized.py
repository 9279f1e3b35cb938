import tempfile
from pathlib import Path

import pytest
import safetensors
import torch
import torch.nn.functional as F
from quantizing import BOUNDS, Tied, error, parameter, words
from torch import nn

import firesteel
from firesteel.driver.quantization import quantized
from firesteel.ir.quantized import Calibration
from firesteel.saved import file

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "program.firesteel")


def loaded_both_ways(path):
    """With its own code, and as on a machine that must rebuild it."""
    own = firesteel.load(path, strict=True)
    assert own.report().cached_variants == own.report().variants and "capture" not in own.report().stage_seconds
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("firesteel.api.loaded.stamp", lambda _: "another machine")
        patch.setenv("FIRESTEEL_CACHE_DIR", tempfile.mkdtemp(dir=Path(path).parent))
        rebuilt = firesteel.load(path, strict=True)
    assert rebuilt.report().cached_variants == 0
    return own, rebuilt


def held_matrices(path):
    return [tuple(x.shape) for x in file.read(path).weights.values() if x.dim() > 1 and x.is_floating_point()]


def version_of(path):
    with safetensors.safe_open(path, "pt") as opened:
        return opened.metadata()["firesteel_format"]


@pytest.mark.parametrize(("quantize", "dtype"), [("int8", torch.float32), ("int4", torch.bfloat16)])
def test_a_file_holds_each_weights_codes_once_and_gives_the_same_bits(path, quantize, dtype):
    fast = firesteel.compile(Tied().to(dtype), quantize=quantize, dynamic=True)
    calls = [(ids, fast(ids)) for ids in (words(5), words(1), words(9))]
    fast.save(path)
    biases = (96 + 64) * dtype.itemsize
    held = sum(x.nbytes for x in file.read(path).weights.values())
    assert held == sum(x.bytes_after for x in fast.report().quantized) + biases
    for loaded in loaded_both_ways(path):
        assert all(torch.equal(loaded(ids), want) for ids, want in calls)
        assert loaded.report().quantized == fast.report().quantized and not loaded.report().unquantized
        assert not any(x.variant._weights.buffers for x in loaded._variants)  # it makes no second copy
    loaded.save(path)
    assert torch.equal(firesteel.load(path)(calls[0][0]), calls[0][1]) and version_of(path) == "3"


def test_weights_that_are_computed_sliced_or_stacked_leave_no_floats(path):
    q, k, turned, stack = parameter(20, 64), parameter(20, 64), parameter(40, 40), parameter(3, 40, 24)

    def program(pair, *, picks):
        x = F.linear(pair[0], torch.cat([q, k.t().t() * 2])) @ turned
        pair[1].add_(1)
        return (x[:, None] @ stack[picks]).sum(1) + (x @ turned[:, 5:29]) * pair[1]

    x, picks = torch.randn(2, 64), torch.tensor([2, 0])
    fast = firesteel.compile(program, quantize="int4", strict=True)
    want = fast([x, torch.ones(24)], picks=picks)
    fast.save(path)
    assert not held_matrices(path)
    for loaded in loaded_both_ways(path):
        assert torch.equal(loaded([x, written := torch.ones(24)], picks=picks), want) and written.eq(2).all()


def test_a_weight_that_is_also_read_as_floats_is_kept(path):
    shared, only, x = parameter(32, 32), parameter(48, 32), torch.randn(32, 32)
    fast = firesteel.compile(lambda x: F.linear(x @ shared + shared * x, only), (x,), quantize="int4")
    fast.save(path)
    assert held_matrices(path) == [(32, 32)]
    assert all(torch.equal(loaded(x), fast(x)) for loaded in loaded_both_ways(path))


def test_both_sides_of_a_branch_share_the_weights_as_they_are_now(path):
    w, x = parameter(32, 32), torch.rand(2, 32)

    def program(x):
        return x @ w if x.sum() > 0 else -x @ w

    fast = firesteel.compile(program, (x,), quantize="int8")
    w.normal_()
    fast.save(path)
    loaded = firesteel.load(path)
    assert len(file.read(path).weights) == 3  # codes, scales and offsets
    assert max(error(loaded(y), program(y)) for y in (x, -x)) < BOUNDS["int8"]


class Encoder(nn.Module):
    """Its attention reads one weight in two parts."""

    def __init__(self):
        super().__init__()
        self.embed, self.attention, self.out = nn.Embedding(80, 32), nn.MultiheadAttention(32, 2), nn.Linear(32, 18)
        self.last = nn.Linear(18, 16)

    def forward(self, ids):
        x = self.embed(ids)
        return self.last(self.out(x + self.attention(x, y := x.tanh(), y, need_weights=False)[0]).relu())


def convnet():
    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3, padding=1), nn.ReLU()
    return nn.Sequential(*layers, nn.Conv2d(16, 16, 3, groups=16), nn.Conv2d(16, 24, 1))


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize(
    ("make", "example"), [(Encoder, lambda n: words(n, 3)), (convnet, lambda n: torch.randn(n, 3, 12, 12))]
)
def test_a_file_holds_codes_by_output_and_needs_no_calibration_data(path, make, example, calibrated):
    options = {"calibration": [(example(6),) for _ in range(3)]} if calibrated else {}
    fast = firesteel.compile(make().eval(), quantize="int8", dynamic=True, strict=True, **options)
    calls = [(x, fast(x)) for x in (example(4), example(7))]
    fast.save(path)
    floats = [x.shape for x in file.read(path).weights.values() if x.is_floating_point() and x.numel() > 144]
    assert not floats and len(fast.report().quantized) >= 3
    for loaded in loaded_both_ways(path):
        assert all(torch.equal(loaded(x), want) for x, want in calls)
        assert loaded.report().quantized == fast.report().quantized
    loaded.save(path)
    assert all(torch.equal(again(calls[0][0]), calls[0][1]) for again in loaded_both_ways(path))


def test_a_layer_that_calibration_keeps_in_float_is_loaded_so(path, monkeypatch):
    def keeping_the_last(capture, options, names, calibration):
        return quantized(capture, options, names, Calibration(in_float=((len(names) - 1, 0),)))

    monkeypatch.setattr("firesteel.driver.pipeline.quantized", keeping_the_last)
    a, b, x = parameter(48, 32), parameter(40, 48), torch.randn(9, 32)
    fast = firesteel.compile(lambda x: F.linear(F.linear(x, a), b), (x,), quantize="int8")
    fast.save(path)
    assert held_matrices(path) == [(40, 48)]
    assert all(torch.equal(loaded(x), fast(x)) for loaded in loaded_both_ways(path))


def test_a_file_gives_floats_to_a_release_that_wants_other_codes(path, monkeypatch):
    model, x = convnet().eval(), torch.randn(2, 3, 12, 12)
    firesteel.compile(model, (x,), quantize="int8", calibration=[(x,)]).save(path)
    monkeypatch.setattr("firesteel.passes.integer_products.HEADROOM", 1.5)
    _, rebuilt = loaded_both_ways(path)
    assert error(rebuilt(x), model(x)) < 2 * BOUNDS["int8"]


def test_other_programs_keep_the_earlier_format(path):
    firesteel.compile(lambda x: x + 1, (torch.ones(2),)).save(path)
    assert version_of(path) == "2"


def test_a_file_of_format_3_opens_and_gives_its_numbers():
    model, ids = Tied(), torch.tensor([3, 79, 0, 41])
    for at, weight in enumerate(model.parameters()):
        weight.copy_(torch.arange(weight.numel()).mul(7919 + at).remainder(101).view_as(weight) / 500 - 0.1)
    loaded = firesteel.load(Path(__file__).with_name("format_3.firesteel"))
    assert error(loaded(ids), model(ids)) < BOUNDS["int4"]
    assert sorted(x.bits for x in loaded.report().quantized) == [4, 4, 8]

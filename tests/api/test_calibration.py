import copy
import pickle
from collections import UserDict

import pytest
import torch
from quantizing import error
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import firesteel
from firesteel.driver.observation import Observation

pytestmark = pytest.mark.usefixtures("no_grad")


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(80, 32), nn.LayerNorm(32)
        self.mix, self.up, self.down = nn.Linear(32, 96), nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, ids, scale=None):
        x = self.embed(ids)
        x = self.norm(x + nn.functional.scaled_dot_product_attention(*self.mix(x).chunk(3, -1)))
        x = x + self.down(nn.functional.gelu(self.up(x)))
        return x if scale is None else x * scale


def convnet():
    first = nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()
    return nn.Sequential(*first, nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.ReLU(), nn.Conv2d(16, 16, 1)).eval()


def images(count=4, size=12):
    return [torch.randn(2, 3, size, size) for _ in range(count)]


def sentences(count=4, length=12):
    return [torch.randint(80, (2, length)) for _ in range(count)]


def report_of(fast):
    return fast.report() if hasattr(fast, "report") else firesteel.backend_report()


@pytest.fixture
def passes(monkeypatch):
    """It grows by one for each pass over the examples."""
    made, run = [], Observation.run
    monkeypatch.setattr(Observation, "run", lambda *args: made.append(None) or run(*args))
    return made


@pytest.mark.parametrize(("make", "data", "weights"), [(Encoder, sentences, 4), (convnet, images, 3)])
def test_results_are_near_eager_and_the_report_has_their_error(compile_with, make, data, weights):
    model, (x, *examples) = make(), data(4)
    fast = compile_with(model, quantize="int8", calibration=examples, strict=True)
    assert 0 < error(fast(x), model(x)) < 0.03
    report = report_of(fast)
    assert report.error == pytest.approx(max(error(fast(x), model(x)) for x in examples), rel=0.01)
    assert (len(report.quantized), report.kept_in_float, report.variants) == (weights, (), 1)
    assert f"error         {report.error:.2%}" in repr(report)


def test_without_examples_no_error_is_claimed():
    report = firesteel.compile(Encoder(), (*sentences(1),), quantize="int8").report()
    assert report.error is None and "error" not in repr(report)


@pytest.mark.parametrize(
    "given",
    [
        lambda xs: ((x,) for x in xs),
        lambda xs: [UserDict(input=x) for x in xs],
        lambda xs: DataLoader(TensorDataset(torch.cat(xs)), batch_size=2),
    ],
)
def test_each_form_of_example_gives_the_same_program(given):
    model, examples = convnet(), images()
    want = firesteel.compile(model, quantize="int8", calibration=examples)(examples[0])
    assert torch.equal(firesteel.compile(model, quantize="int8", calibration=given(examples))(examples[0]), want)


def test_examples_run_once_for_all_sizes(compile_with, passes):
    model = convnet()
    fast = compile_with(model, quantize="int8", calibration=iter(images()))
    for size in (9, 14, 20):
        (x,) = images(1, size)
        assert error(fast(x), model(x)) < 0.03
    assert len(passes) == 1 and report_of(fast).variants == 2 and 0 < report_of(fast).error < 0.03


def test_inference_mode_finds_the_same_ranges():
    model, examples = convnet(), images()
    want = firesteel.compile(model, quantize="int8", calibration=examples)(examples[0])
    with torch.inference_mode():
        fast = firesteel.compile(copy.deepcopy(model), quantize="int8", calibration=examples)
        assert torch.equal(fast(examples[0]), want)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model[0].weight.mul_(20),
        lambda model: model[3].bias.data.add_(30),
        lambda model: model[1].running_var.mul_(0.001),
        lambda model: setattr(model[0], "weight", nn.Parameter(model[0].weight * 20)),
    ],
)
def test_changed_weights_are_calibrated_again(compile_with, passes, change):
    model, (x, *examples) = convnet(), images(5)
    fast = compile_with(model, quantize="int8", calibration=iter(examples))
    fast(x)
    change(model)
    for _ in range(2):
        assert 0 < error(fast(x), model(x)) < 0.03
    assert len(passes) == 2


def test_a_weight_that_was_only_open_to_writing_is_not_calibrated_again(passes):
    model, (x, *examples) = convnet(), images()
    fast = firesteel.compile(model, quantize="int8", calibration=examples)
    want = fast(x)
    model.load_state_dict(copy.deepcopy(model.state_dict()))
    assert torch.equal(fast(x), want) and len(passes) == 1 and not fast.report().recompiles


def test_frozen_weights_are_calibrated_again_on_request():
    model, (x, *examples) = convnet(), images()
    fast = firesteel.compile(model, (x,), quantize="int8", calibration=examples, freeze=True)
    model[0].weight.mul_(20)
    fast.refresh()
    assert error(fast(x), model(x)) < 0.03


def test_a_background_build_is_calibrated():
    model, (x, *examples) = convnet(), images()
    fast = firesteel.compile(model, quantize="int8", calibration=examples, background=True)
    assert torch.equal(fast(x), model(x))
    fast.wait()
    assert 0 < error(fast(x), model(x)) < 0.03 and len(fast.report().quantized) == 3 and fast.report().error


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.calls = convnet().train(), 0

    def forward(self, x):
        self.calls += 1
        return nn.functional.dropout(self.net(x.mul_(2)), 0.01)


def test_calibrating_leaves_the_model_the_examples_and_the_generator_alone():
    model, examples = Stateful(), images()
    before, random = copy.deepcopy((model.state_dict(), examples)), torch.get_rng_state()
    loader = DataLoader(examples, batch_size=None, shuffle=True)
    fast = firesteel.compile(model, (examples[0],), quantize="int8", calibration=loader)
    torch.testing.assert_close((model.state_dict(), examples), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random) and model.calls == 0 and fast.report().error < 0.03
    for x in examples:
        fast(x)
    assert model.calls == model.net[1].num_batches_tracked == len(examples) and not fast.report().recompiles


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_calibrates_for_itself(duplicate):
    model, (x, *examples) = convnet(), images()
    fast = firesteel.compile(model, (x,), quantize="int8", calibration=iter(examples))
    other = duplicate(fast)
    assert torch.equal(other(x), fast(x)) and other.report().error == fast.report().error


def test_the_parts_of_a_program_share_one_calibration(compile_with, passes):
    first, second = convnet(), nn.Conv2d(16, 16, 3, groups=16)

    def program(x):
        y = first(x)
        torch._dynamo.graph_break()
        return second(y)

    x, *examples = images()
    fast = compile_with(program, quantize="int8", calibration=iter(examples))
    assert 0 < error(fast(x), program(x)) < 0.03 and len(report_of(fast).quantized) == 4 and len(passes) == 1
    first[5].bias.add_(50)
    assert error(fast(x), program(x)) < 0.03 and len(passes) == 2


def test_two_models_of_one_class_have_their_own_examples(compile_with):
    for scale in (1, 50):
        model, (x, *examples) = convnet(), [x * scale for x in images()]
        assert error(compile_with(model, quantize="int8", calibration=examples)(x), model(x)) < 0.03


def test_the_layer_that_causes_the_error_stays_in_float(compile_with):
    model = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(4)))
    model[0].weight[:, :2] = 0  # it ignores two huge inputs, which leave the others few codes
    x, *examples = torch.randn(4, 40, 32) * torch.tensor([3e4] * 2 + [1.0] * 30)
    assert error(firesteel.compile(model, quantize="int8")(x), model(x)) > 0.5
    fast = compile_with(model, quantize="int8", calibration=examples)
    assert error(fast(x), model(x)) < 0.03
    report = report_of(fast)
    (name,) = report.kept_in_float
    assert name.endswith("0.weight") and [x.name for x in report.unquantized] == [name] and len(report.quantized) == 3
    assert report.error < 0.03 and report.variants == 1 and f"kept in float {name}" in repr(report)


def test_results_that_are_not_floats_are_not_measured():
    model, (x, *examples) = convnet(), images()
    report = firesteel.compile(lambda x: model(x).argmax(1), (x,), quantize="int8", calibration=examples).report()
    assert report.error is None and "no floating-point result" in report.notes[0]


def test_a_calibrated_program_can_be_tuned(monkeypatch, tmp_path):
    monkeypatch.setenv("FIRESTEEL_TUNING_SECONDS", "1")
    monkeypatch.setenv("FIRESTEEL_CACHE_DIR", str(tmp_path))
    model, (x, *examples) = convnet(), images()
    fast = firesteel.compile(model, quantize="int8", calibration=examples, search_space=1)
    want = firesteel.compile(model, quantize="int8", calibration=examples)(x)
    assert error(fast(x), want) < 1e-3 and error(want, model(x)) < 0.03 and "tune" in fast.report().stage_seconds


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": []}, "calibration is empty"),
        ({"calibration": [torch.ones(3), torch.tensor([torch.nan])]}, "example 1 holds NaN or infinity"),
        ({"calibration": [{"input": torch.tensor([-torch.inf])}]}, "example 0 holds NaN or infinity"),
        ({"calibration": torch.ones(2, 3, 8, 8)}, "iterable of example calls"),
        ({"calibration": ["a sentence"]}, "example 0 is a str"),
        ({"calibration": [torch.ones(1, 3, 8, 8), torch.ones(1, 4, 8, 8)]}, r"example 1 \(float32\[1, 4, 8, 8\]\)"),
        ({"calibration": [torch.full((1, 3, 8, 8), 3e38)]}, "example 0 leads to NaN or infinity"),
        ({"calibration": [torch.ones(1, 3, 8, 8)], "quantize": None}, 'only for quantize="int8"'),
        ({"calibration": [torch.ones(1, 3, 8, 8)], "quantize": "int4"}, 'only for quantize="int8"'),
    ],
)
def test_bad_examples_get_a_clear_error(compile_with, options, message):
    model = convnet()
    model[0].weight.fill_(1)
    with pytest.raises((TypeError, ValueError, RuntimeError, firesteel.FiresteelError), match=message):
        compile_with(model, **{"quantize": "int8"} | options)(*images(1))

import collections
import enum
import json
import os
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import safetensors.torch
import torch
from support import assert_calls_match, assert_same
from torch import nn

import firesteel
from firesteel.saved import file

Pair = collections.namedtuple("Pair", "low high")


class Mode(enum.Enum):
    FAST = 1


class Awkward(nn.Module):
    """Tied, strided and written weights, a branch, a fallback and a keyword. The fixtures were saved from it."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.arange(16.0).reshape(4, 4).sin())
        self.register_buffer("column", self.weight.detach()[:, 1])
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, x, *, scale=1.0):
        self.calls += 1
        y = (x @ self.weight.t()).relu() + self.column
        y = y * scale if x.sum() > 0 else y.masked_fill(y < 0.2, -torch.inf)
        spectrum = torch.fft.rfft(y[-1].clamp(min=0)).abs()
        return {"y": y[1:].double(), "spectrum": spectrum, "calls": self.calls.clone(), "rows": x.shape[0] // 2}


@pytest.fixture(params=["with its code", "rebuilt"])
def reloaded(request, tmp_path, monkeypatch):
    def reload(fast, **options):
        fast.save(tmp_path / "program")
        if request.param == "rebuilt":
            monkeypatch.setattr("firesteel.api.loaded.stamp", lambda options: "another machine")
        loaded = firesteel.load(tmp_path / "program", **options)
        assert ("capture" in loaded.report().stage_seconds) == (request.param == "rebuilt")
        return loaded

    return reload


@pytest.fixture
def saved(tmp_path):
    firesteel.compile(nn.Linear(4, 3), (torch.randn(2, 4),)).save(tmp_path / "linear")
    return tmp_path / "linear"


def assert_answers_like(loaded, model):
    with torch.no_grad():
        for x in (torch.rand(5, 4), -torch.rand(9, 4), torch.rand(12, 4)):
            assert_same(loaded(x, scale=0.5), model(x, scale=0.5))


def test_a_recurrent_layer_over_a_spectrogram_comes_back_for_any_length(reloaded):
    layer, window = nn.LSTM(9, 5, batch_first=True), torch.hann_window(16)

    def program(x):
        spectrum = torch.stft(x, 16, window=window, return_complex=True)
        return layer(spectrum.abs().mT), torch.istft(spectrum, 16, window=window, length=x.shape[1])

    loaded = reloaded(firesteel.compile(program, (torch.randn(3, 50),), dynamic=True))
    for shape in ((2, 31), (5, 200)):
        assert_calls_match(loaded, program, torch.randn(shape))


@pytest.mark.parametrize("name", ["format_1.firesteel", "format_2.firesteel"])
def test_a_file_of_each_released_format_opens_and_gives_its_numbers(name):
    model = Awkward()
    model.calls += 2
    assert_answers_like(firesteel.load(Path(__file__).with_name(name)), model)


def test_every_variant_comes_back_with_its_own_copy_of_the_state(reloaded):
    model = Awkward()
    fast = firesteel.compile(model, dynamic=True)
    fast(torch.ones(6, 4), scale=0.5), fast(-torch.ones(6, 4), scale=0.5)
    loaded = reloaded(fast)
    assert_answers_like(loaded, model)
    assert loaded.report().variants == 2 and loaded.report().fallbacks == fast.report().fallbacks
    assert reloaded(fast, strict=True).report().fallbacks == fast.report().fallbacks  # only a Fourier transform


def test_strict_refuses_to_load_an_operator_with_no_kernel(reloaded):
    fast = firesteel.compile(lambda x: torch.fft.fft(torch.linalg.qr(x).R), (torch.randn(3, 3),))
    with pytest.raises(firesteel.UnsupportedError, match=r"linalg_qr .* has no kernel"):
        reloaded(fast, strict=True)


def test_a_write_reaches_tied_buffers_and_overlapping_arguments(reloaded):
    total = torch.zeros(6)
    tail = total[2:]

    def program(a, b):
        total.add_(1)
        a.mul_(2)
        return tail + b

    x = torch.randn(5)
    loaded = reloaded(firesteel.compile(program, (x[:4], x[1:])))
    for _ in range(2):
        assert_calls_match(loaded, program, x[:4], x[1:])


def test_plain_values_and_containers_come_back(reloaded):
    def program(pair, extras, *, a, b):
        return Pair(pair.low * 2, [extras, {"a": a, "b": b}]), pair.high.max(0), pair.low.shape, pair.low.sum().item()

    extras = {1: (Mode.FAST, torch.bfloat16, -0.0, torch.inf, 2j, b"\0", slice(1, None), ..., range(3), torch.relu)}
    pair = Pair(torch.randn(3), torch.randn(2, 2))
    fast = firesteel.compile(program)
    fast(pair, extras, a=None, b="text")
    assert_same(reloaded(fast)(pair, extras, b="text", a=None), program(pair, extras, a=None, b="text"))


def test_a_class_that_is_not_imported_comes_back_plain(tmp_path):
    outputs = pytest.importorskip("transformers.modeling_outputs")
    x = torch.randn(3)
    firesteel.compile(lambda x: Pair(outputs.BaseModelOutput(x + 1), Mode.FAST), (x,)).save(tmp_path / "program")
    assert type(firesteel.load(tmp_path / "program")(x).low) is outputs.BaseModelOutput
    with pytest.MonkeyPatch.context() as patch:
        for name in (outputs.__name__, __name__):
            patch.delitem(sys.modules, name)
        assert_same(firesteel.load(tmp_path / "program")(x), ({"last_hidden_state": x + 1}, "FAST"))
        assert outputs.__name__ not in sys.modules


def test_variants_keep_their_autocast_and_default_dtype(reloaded):
    def program(x):
        return x @ x + torch.ones(1, 1)

    fast, x = firesteel.compile(program), torch.eye(4)

    def call_in_each_mode(function):
        assert_calls_match(function, program, x)
        with torch.autocast("cpu"):
            assert_calls_match(function, program, x / 3)
        torch.set_default_dtype(torch.float64)
        try:
            assert_calls_match(function, program, x)
        finally:
            torch.set_default_dtype(torch.float32)

    call_in_each_mode(fast)
    call_in_each_mode(reloaded(fast))


def test_the_file_answers_as_the_modules_are_now(tmp_path):
    model, x = nn.Sequential(nn.BatchNorm1d(4)), torch.randn(8, 4)
    fast = firesteel.compile(model, (x,))
    model.eval()
    with pytest.raises(firesteel.FiresteelError, match="changed since it was compiled"):
        fast.save(tmp_path / "program")
    fast(x)
    model[0].weight.data.mul_(3)
    fast.save(tmp_path / "program")
    firesteel.load(tmp_path / "program").save(tmp_path / "program")
    assert_calls_match(firesteel.load(tmp_path / "program"), model, x)


def test_loading_needs_no_source_no_cache_and_no_worker(saved, tmp_path):
    script = (
        "import json, sys, torch, firesteel\n"
        "y = firesteel.load(sys.argv[1])(torch.ones(2, 4))\n"
        "print(json.dumps([y.tolist(), [name for name in sys.modules if name.startswith('firesteel.')]]))"
    )
    settings = os.environ | {"FIRESTEEL_CACHE_DIR": str(tmp_path / "empty")}
    values, modules = json.loads(subprocess.check_output([sys.executable, "-c", script, saved], env=settings))
    assert values == firesteel.load(saved)(torch.ones(2, 4)).tolist()
    assert not {"firesteel.build.workers", "firesteel.ops.library"} & set(modules)


def test_a_savable_program_holds_no_example():
    x = torch.randn(8)
    fast, example = firesteel.compile(torch.sin, (x,)), weakref.ref(x.untyped_storage())
    del x
    assert example() is None and fast.report().variants == 1


@pytest.mark.parametrize(
    ("args", "reason"),
    [
        ((torch.ones(3, 4),), r"argument 0 has shape \[3, 4\], not \[2, 4\]"),
        ((torch.ones(2, 4).double(),), "dtype float64, not float32"),
        ((torch.ones(4, 2).t(),), "stride 0 of argument 0 is 1, not 4"),
        ((torch.ones(2, 4, requires_grad=True),), "requires grad"),
        (([1],), "is a list, not a Tensor"),
        ((), "takes 1 positional"),
    ],
)
def test_a_call_that_no_variant_answers_says_what_differs(saved, args, reason):
    with pytest.raises(firesteel.UnsupportedError, match=reason):
        firesteel.load(saved)(*args)


def test_a_branch_or_a_size_that_was_not_saved_is_named(reloaded):
    def program(x):
        return x + 1 if x.shape[0] > 3 and int(x[0]) else x

    loaded = reloaded(firesteel.compile(program, (torch.ones(5),), dynamic=True))
    for x, reason in ((-torch.ones(6), "test_saving.py"), (torch.ones(2), "condition"), (torch.ones(1), "at least 2")):
        with pytest.raises(firesteel.UnsupportedError, match=reason):
            loaded(x)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda data: data[:-9], "truncated"),
        (lambda data: data[:100], "truncated|damaged"),
        (lambda data: b"", "not a saved"),
        (lambda data: b"PK\3\4" * 50, "not a saved"),
        (lambda data: safetensors.torch.save({"a": torch.ones(1)}), "not a saved"),
        (lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], "checksum"),
        (lambda data: data.replace(b'_format":"2"', b'_format":"7"'), "format 7.*Upgrade"),
    ],
)
def test_a_bad_file_gets_a_clear_error(saved, change, reason):
    saved.write_bytes(change(saved.read_bytes()))
    with pytest.raises(firesteel.FormatError, match=reason):
        firesteel.load(saved)


def test_a_flipped_bit_in_any_weight_is_found(saved):
    data = saved.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    weights = {name: x for name, x in json.loads(data[8:start]).items() if name.startswith("weights.")}
    assert len(weights) == 2
    for name, entry in weights.items():
        for at in range(start + entry["data_offsets"][0], start + entry["data_offsets"][1], 5):
            saved.write_bytes(data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :])
            with pytest.raises(firesteel.FormatError, match=f"checksum of {name}"):
                firesteel.load(saved)


def test_weights_that_change_while_they_are_saved_leave_the_old_file(saved, monkeypatch):
    layer, before, save_file = nn.Linear(4, 3), saved.read_bytes(), safetensors.torch.save_file
    monkeypatch.setattr(safetensors.torch, "save_file", lambda *args: (layer.bias.data.add_(1), save_file(*args)))
    with pytest.raises(firesteel.FiresteelError, match="wrote to the weights"):
        firesteel.compile(layer, (torch.randn(2, 4),)).save(saved)
    assert saved.read_bytes() == before


def test_a_loaded_program_outlives_its_file(saved):
    loaded, x = firesteel.load(saved), torch.randn(2, 4)
    before = loaded(x)
    saved.write_bytes(b"")
    assert_same(loaded(x), before)


def test_a_failed_save_leaves_the_old_file_whole(saved, monkeypatch):
    def fill_the_disk(tensors, path, metadata):
        Path(path).write_bytes(b"half")
        raise OSError(28, "No space left on device")

    before = saved.read_bytes()
    with pytest.raises(firesteel.FiresteelError, match="nothing has been compiled"):
        firesteel.compile(torch.sin).save(saved)
    with pytest.raises(firesteel.UnsupportedError, match="a file cannot hold"):
        firesteel.compile(lambda f, x: f(x), (lambda x: x + 1, torch.ones(2))).save(saved)
    monkeypatch.setattr(file.safetensors.torch, "save_file", fill_the_disk)
    with pytest.raises(OSError, match=r"No space.*linear"):
        firesteel.compile(torch.sin, (torch.ones(2),)).save(saved)
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]

"""What can be exported, and what is refused."""

import collections
import dataclasses
import inspect
import subprocess

import numpy
import pytest
import torch
from exports import STRICT, arrays, assert_answers, assert_close, exported, loaded, loader_of, needs
from support import fenced
from torch import nn

import firesteel
from firesteel.export.abi import Status

pytestmark = pytest.mark.usefixtures("no_grad")


def test_sizes_vary_and_a_size_of_one_has_its_own_variant(tmp_path):
    program = nn.Sequential(nn.Linear(24, 40), nn.GELU(), nn.LayerNorm(40)).eval()
    model = loaded(program, tmp_path, (torch.randn(1, 24),), (torch.randn(6, 24),), dynamic=True)
    assert (model.inputs, model.outputs) == ([("input", "float32", (-1, 24))], [("output", "float32", (-1, 40))])
    for rows in (1, 2, 3000, 17, 1):
        assert_answers(model, program, fenced(torch.randn(rows, 24)))


def test_outputs_that_are_views_inputs_or_constants_get_memory_of_their_own(tmp_path):
    weight = torch.randn(3, 4)

    def program(x):
        y = x * 2
        return y, y, y.t(), y[1:, ::2], x, x.t() + 1, weight, weight.exp(), y[:1].expand(5, -1), y[:0], y.view(-1)

    model = loaded(program, tmp_path, (torch.randn(6, 7),), dynamic=True)
    assert_answers(model, program, torch.randn(9, 5))


def test_a_container_that_is_handed_back(tmp_path):
    def program(x, batch):
        return x + 1, x * 2, batch["b"].neg_().sum(), batch

    def call():
        return torch.randn(3), {"a": torch.randn(3), "b": torch.randn(3)}

    model, (x, batch) = loaded(program, tmp_path, call()), call()
    assert_close(model(x.numpy(), {key: x.numpy().copy() for key, x in batch.items()}), program(x, batch))


def test_a_program_with_no_kernels_or_no_inputs(tmp_path):
    assert loaded(lambda x: None, tmp_path / "a", (torch.ones(2),))(numpy.ones(2, "float32")) is None
    assert loaded(lambda: torch.arange(3), tmp_path / "b", ())().tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "example",
    [lambda x: x.contiguous(memory_format=torch.channels_last), lambda x: torch.cat([x, x], -1)[..., :9], nn.Parameter],
)
def test_the_layout_and_class_of_the_example_do_not_matter(example, tmp_path):
    program, x = nn.Conv2d(4, 8, 3).eval(), torch.randn(2, 4, 8, 9)
    model = loaded(program, tmp_path, (example(x),), dynamic=True)
    assert_answers(model, program, torch.randn(3, 4, 10, 6))
    assert_answers(model, program, torch.randn(3, 4, 10, 6).mT)


def test_containers_numbers_and_fixed_values(tmp_path):
    Pair = collections.namedtuple("Pair", "low high")

    def program(batch, count, negate, mode):
        x = batch["x"][:count] + batch["more"][1]
        x = -x if negate else x
        return {"pair": Pair(x.amin(0), x.amax(0)), "rest": [x.shape[0], x.sum().item(), mode, None]}

    def batch():
        return {"x": torch.randn(9, 4), "more": (None, torch.randn(4))}

    model = loaded(program, tmp_path, *[(batch(), n, flag, "fast") for n in (3, 4) for flag in (False, True)])
    assert [name for name, _, _ in model.inputs] == ["batch.x", "batch.more.1", "count", "negate"]
    for count, negate in ((3, False), (7, True), (5, False)):
        got = assert_answers(model, program, batch(), count, mode="fast", negate=negate)
    assert (type(got["pair"]), type(got["rest"])) == (tuple, list)
    assert model(arrays(batch()), 2, False)["rest"][2] == "fast"
    with pytest.raises(ValueError, match="'mode' was 'fast' at export"):
        model(arrays(batch()), 3, False, "slow")
    with pytest.raises(TypeError, match="needs the argument 'negate'"):
        model(arrays(batch()), 3)
    with pytest.raises(TypeError, match="must be a dict with the keys"):
        model({"x": 1}, 3, False)


@pytest.mark.parametrize("examples", [(-7, -6), (0, 1), (4, 5), (30, 31)])
def test_an_int_gets_eagers_answer_or_an_error(examples, tmp_path):
    def program(x, n):
        if n == 9 or not n - 11:
            return x
        if abs(n) >= 20:
            return x * (n % 7) - n // 3
        return x + max(n, -9) * 2 if n < 2 else x[: min(n - 1, 5)] * -n

    x = torch.randn(8)
    model, answered = loaded(program, tmp_path, *[(x, n) for n in examples]), []
    for n in (*range(-40, 40), -(1 << 63), (1 << 63) - 1):
        try:
            assert_answers(model, program, x, n)
            answered.append(n)
        except RuntimeError as error:
            assert error.code == Status.BAD_SHAPE and f"n={n}." in str(error)
    assert {*examples} <= {*answered} and (len(answered) > 2 or examples == (0, 1))


@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16", "int32", "int16", "int8", "uint8", "bool"])
def test_dtypes(dtype, tmp_path):
    def program(x):
        return (x.double() * 3 + 1).to(x.dtype), x.flip(0)

    x = (torch.rand(37) * 20).to(getattr(torch, dtype))
    assert_close(loaded(program, tmp_path, (x,))(arrays(x)), program(x), rtol=0, atol=0)


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(8, 8)
        self.register_buffer("state", torch.randn(2, 8))
        self.newest = self.state[1]

    def forward(self, x):
        self.state[0] = self.newest
        self.newest.add_(self.mix(x).mean(0)).tanh_()
        return (self.state * 2 if x.sum() > 0 else self.state[:1] - 1), self.state


def test_state_carries_between_calls_and_variants_and_each_model_has_its_own(tmp_path):
    program = Accumulator().eval()
    paths = exported(program, tmp_path, (torch.ones(1, 8),), (torch.ones(3, 8),), dynamic=True)
    first, second = loader_of(paths).load(), loader_of(paths).load()
    start, stored = program.state.clone(), paths["weights"].read_bytes()
    for model in (first, second):
        program.state.copy_(start)
        for rows, sign in ((1, 1), (4, -1), (1, -1), (2, 1)):
            assert_answers(model, program, sign * torch.rand(rows, 8))
    assert paths["weights"].read_bytes() == stored


def test_a_written_argument_is_written(tmp_path):
    def program(cache, x):
        return cache.mul_(0.5).add_(x).sum(0)

    model = loaded(program, tmp_path, (torch.randn(4, 4), torch.randn(4)))
    for view in (lambda x: x, lambda x: x.T):
        cache, x = torch.randn(4, 4), torch.randn(4)
        ours = cache.numpy().copy()
        assert_close((model(view(ours), x.numpy()), ours), (program(view(cache), x), cache))
    with pytest.raises(RuntimeError, match="'cache' is written, and its memory overlaps that of 'x'"):
        model(ours, ours[2])
    ours.flags.writeable = False
    with pytest.raises(TypeError, match="must be a writable array"):
        model(ours, x.numpy())


@pytest.mark.parametrize("rows", [1, 2])
def test_small_weights_are_packed(rows, tmp_path):
    program = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 21), nn.Tanh(), nn.Linear(21, 1)).eval()
    paths = exported(program, tmp_path, (torch.randn(rows, 3),))
    assert program[2].weight.numpy().tobytes() not in paths["weights"].read_bytes()
    assert_answers(loader_of(paths).load(), program, torch.randn(rows, 3))


def test_a_recurrent_layer(tmp_path):
    program = nn.LSTM(12, 20).eval()
    assert_answers(loaded(program, tmp_path, (torch.randn(5, 3, 12),), dynamic=True), program, torch.randn(11, 2, 12))


@pytest.mark.parametrize(
    ("quantize", "calibrated", "most"), [("int8", False, 0.35), ("int4", False, 0.25), ("int8", True, 0.35)]
)
def test_quantised_weights_stay_small_and_give_the_compiled_answer(quantize, calibrated, most, tmp_path):
    program, x = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 256)).eval(), torch.randn(9, 256)
    fast = firesteel.compile(program, (x,), quantize=quantize, calibration=[(x,)] if calibrated else None)
    fast.save(tmp_path / "saved")
    for at, source in enumerate((fast, firesteel.load(tmp_path / "saved"))):
        paths = source.export(tmp_path / str(at))
        assert paths["weights"].stat().st_size < most * sum(x.nbytes for x in program.parameters())
        assert_close(loader_of(paths).load()(x.numpy()), fast(x))
    assert 0 < (fast(x) - program(x)).norm() / program(x).norm() < 0.2


def test_exporting_again_leaves_a_loaded_model_as_it_was(tmp_path):
    programs, x = [nn.Linear(4, 4).eval(), nn.Linear(4, 6).eval()], torch.randn(2, 4)
    models = [loaded(program, tmp_path, (x,)) for program in programs]
    for model, program in zip(models, programs, strict=True):
        assert_answers(model, program, x)
    assert sorted(path.name for path in tmp_path.glob("*.*")) == ["libmodel.so", "model.h", "model.py", "model.weights"]


HOSTILE = ["*/ #error no /*", "a\\\n#error no", '"""); raise SystemExit #', "%s%n", "??/", "é\0\ud800", "$name"]


def test_names_stay_text(tmp_path):
    def program(batch):
        return {key: x + 1 for key, x in batch.items()}

    batch = {key: torch.randn(2) for key in HOSTILE}
    paths = exported(program, tmp_path, (batch,))
    model = loader_of(paths).load()
    assert list(assert_answers(model, program, batch)) == HOSTILE
    with pytest.raises(RuntimeError, match=r"(?s)batch\.%s%n\[3\].* It takes .*batch\.%s%n\[2\]"):
        model({key: numpy.ones(3, "float32") for key in HOSTILE})
    plain = exported(torch.relu, tmp_path / "plain", (torch.ones(2),))
    assert paths["loader"].read_text() == plain["loader"].read_text()
    assert '"batch.\\x2a\\x2f \\x23error no \\x2f\\x2a"' in paths["header"].read_text(encoding="ascii")


@needs("gcc")
def test_a_header_with_such_names_compiles(tmp_path):
    paths = exported(lambda batch: batch, tmp_path, ({key: torch.randn(2) for key in HOSTILE},))
    subprocess.run(["gcc", *STRICT, "-fsyntax-only", paths["header"]], check=True)


def test_an_operator_that_needs_pytorch_is_refused_with_its_line(tmp_path):
    def program(x):
        return torch.linalg.qr(x + 1).Q

    line = inspect.getsourcelines(program)[1] + 1
    with pytest.raises(firesteel.UnsupportedError, match=rf"cannot be exported.*linalg_qr.*test_programs.py:{line}"):
        exported(program, tmp_path / "out", (torch.randn(4, 4),))
    assert not (tmp_path / "out").exists()


@dataclasses.dataclass
class Box:
    x: torch.Tensor


class Rebinding(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = torch.zeros(2)

    def forward(self, x):
        self.total = self.total + x
        return self.total


X, Y = torch.ones(2), torch.zeros(2)


@pytest.mark.parametrize(
    ("program", "calls", "message"),
    [
        (lambda box: box.x + 1, [(Box(X),)], "'box' is an object that C cannot take"),
        (lambda x: Box(x + 1), [(X,)], "its result holds an object"),
        (lambda x, y: x + y, [(X, X)], "one tensor as both 'x' and 'y'"),
        (lambda x: x + 1, [(X,), (X.double(),)], "one dtype and rank"),
        (lambda x, y=None: x + 1, [(X,), (X, Y)], "one call has had the arguments"),
        (lambda x, mode: x + len(mode), [(X, "a"), (X, "bc")], "'mode' differs between its calls"),
        (lambda x, scale: x * scale, [(X, 0.5), (X, 0.25)], "'scale' (differs|is a float)"),
        (lambda x, n: x * (n**0.5 > 2), [(X, 3), (X, 5)], "a library cannot follow .*test_programs.py"),
        (lambda x: x + 1, [(torch.ones([1] * 9),)], "9 axes"),
        (lambda items: items.append(items[0] + 1), [([X],)], "changes a list|is an object"),
        (Rebinding(), [(X,), (Y,)], "carries .*total"),
    ],
)
def test_what_c_cannot_express_is_refused(program, calls, message, tmp_path):
    with pytest.raises(firesteel.UnsupportedError, match=f"cannot be exported: .*({message})"):
        exported(program, tmp_path, *calls)
    assert list(tmp_path.iterdir()) == []


def test_a_program_that_has_not_been_called_is_refused(tmp_path):
    with pytest.raises(firesteel.FiresteelError, match="cannot be exported: nothing has been compiled"):
        firesteel.compile(nn.ReLU()).export(tmp_path)

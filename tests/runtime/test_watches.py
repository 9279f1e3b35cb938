"""Every way of writing to a prepared weight is seen, and the ordinary ways of holding one cost nothing."""

import copy
import gc
import io
import os
import pickle
import subprocess
import sys
import weakref

import numpy as np
import pytest
import safetensors.torch
import torch
from support import assert_same
from torch import nn
from torch.utils.dlpack import to_dlpack
from variants import variant_of

import firesteel
from firesteel.runtime import holders, watches, weights, wires

SHAPE = (96, 64)
needs_wires = pytest.mark.skipif(wires.fields() is None, reason="this PyTorch has no materializers")


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setattr(watches, "_budget", holders.Budget())
    with torch.no_grad():
        yield


@pytest.fixture
def packings(monkeypatch):
    """It grows by one for each preparation."""
    done, prepare = [], weights.prepare
    monkeypatch.setattr(weights, "prepare", lambda *args: done.append(1) or prepare(*args))
    return done


def layer_with(weight):
    layer = nn.Linear(*reversed(SHAPE), bias=False)
    layer.weight = nn.Parameter(weight)
    return layer


def saved(path, dump):
    dump({"weight": torch.randn(SHAPE)}, path)
    return path


def inference_tensor(_):
    with torch.inference_mode():
        return torch.randn(SHAPE)


def mapped_privately(path):
    np.random.default_rng(0).normal(size=SHAPE).astype(np.float32).tofile(path)
    return torch.from_file(str(path), shared=False, size=SHAPE[0] * SHAPE[1]).view(SHAPE)


ORIGINS = {
    "allocated": lambda _: torch.randn(SHAPE),
    "inference": inference_tensor,
    "loaded": lambda path: torch.load(saved(path, torch.save))["weight"],
    "mapped": lambda path: torch.load(saved(path, torch.save), mmap=True)["weight"],
    "safetensors": lambda path: safetensors.torch.load_file(saved(path, safetensors.torch.save_file))["weight"],
    "from_file": mapped_privately,
}


each_origin = pytest.mark.parametrize(
    ("compile_with", "layer"),
    [*(("direct", origin) for origin in ORIGINS), ("backend", "allocated"), ("backend", "safetensors")],
    indirect=True,
)


@pytest.fixture
def layer(request, tmp_path):
    with torch.inference_mode() if request.param == "inference" else torch.no_grad():
        yield layer_with(ORIGINS[request.param](tmp_path / "weights"))


def assert_writes_are_seen(fast, layer, write):
    """`write` changes the row that it is given."""
    x = torch.randn(32, SHAPE[1])
    before = fast(x)
    for row in (7, 9, 11, 13):  # a storage that trips often is treated in another way
        assert_same(fast(x), before)
        write(row)
        after = fast(x)
        assert_same(after, layer(x))
        assert not torch.equal(after, before)
        before = after


def zero_bytes(storage, row):
    storage[row * 256 : row * 256 + 8].fill_(0)


def fused_step(weight, row):
    weight.grad = torch.zeros(SHAPE)
    weight.grad[row] = 1
    torch.optim.Adam([weight], 0.5, fused=True).step()


WRITES = {
    "data": lambda weight, row: weight.data[row, 5:7].zero_(),
    "numpy": lambda weight, row: weight.detach().numpy()[row, 5:7].fill(0),
    "dlpack": lambda weight, row: torch.from_dlpack(weight.detach())[row, 5:7].zero_(),
    "storage": lambda weight, row: zero_bytes(weight.untyped_storage(), row),
    "storage item": lambda weight, row: weight.untyped_storage().__setitem__(row * 256 + 3, 65),
    "out": lambda weight, row: torch.neg(weight[row], out=weight.data[row]),
    "foreach": lambda weight, row: torch._foreach_zero_([weight.data[row]]),
    "fused optimizer": fused_step,
}


@pytest.mark.parametrize("write", WRITES)
@each_origin
def test_a_write_is_seen(compile_with, layer, write):
    fast = compile_with(layer, strict=True)
    assert_writes_are_seen(fast, layer, lambda row: WRITES[write](layer.weight, row))


def storage_slice(weight):
    return torch.empty(0).set_(weight.untyped_storage()[:], 0, SHAPE)


def array_with_its_base(weight):
    array = weight.detach().numpy()
    return type("Kept", (), {"bases": [array.base], "__setitem__": staticmethod(array.__setitem__)})()


VIEWS = {
    "tensor": lambda weight: weight.data.view(SHAPE),
    "numpy": lambda weight: weight.detach().numpy(),
    "numpy with its base in a list": array_with_its_base,
    "dlpack to numpy": lambda weight: np.from_dlpack(weight.detach()),
    "dlpack of the weight itself": lambda weight: np.from_dlpack(weight.requires_grad_(False)),
    "dlpack of a view": lambda weight: np.from_dlpack(weight.data[:50]),
    "dlpack to torch": lambda weight: torch.from_dlpack(to_dlpack(weight)),
    "storage slice": storage_slice,
}


@pytest.mark.parametrize("early", [True, False], ids=["before", "after"])
@pytest.mark.parametrize("kind", VIEWS)
@each_origin
def test_a_write_through_a_view_that_is_kept_is_seen(compile_with, layer, kind, early):
    fast = compile_with(layer, strict=True)
    if not early:
        fast(torch.randn(32, SHAPE[1]))
    view = VIEWS[kind](layer.weight)
    assert_writes_are_seen(fast, layer, lambda row: view.__setitem__((row, 5), 3.0))


def test_a_capsule_that_is_opened_later_is_seen(compile_with):
    layer, x = layer_with(torch.randn(SHAPE)), torch.randn(32, SHAPE[1])
    capsule, fast = to_dlpack(layer.weight), compile_with(layer, strict=True)
    fast(x)
    view = torch.from_dlpack(capsule)
    assert_writes_are_seen(fast, layer, lambda row: view[row].zero_())


BORROWERS = {
    "from_numpy": torch.from_numpy,
    "from_dlpack": torch.from_dlpack,
    "frombuffer": lambda array: torch.frombuffer(array, dtype=torch.float32).view(SHAPE),
}


@pytest.mark.parametrize("borrow", BORROWERS)
def test_a_write_to_borrowed_memory_is_seen(compile_with, borrow):
    array = torch.randn(SHAPE).numpy().copy()
    layer = layer_with(BORROWERS[borrow](array))
    assert_writes_are_seen(compile_with(layer, strict=True), layer, lambda row: array[row].fill(0))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("early", [True, False], ids=["before", "after"])
def test_a_write_by_another_process_is_seen(compile_with, early):
    layer = layer_with(torch.randn(SHAPE))
    fast = compile_with(layer, strict=True)
    if not early:
        fast(torch.randn(32, SHAPE[1]))
    layer.share_memory()

    def write(row):
        if not (child := os.fork()):
            layer.weight.data[row].zero_()
            os._exit(0)
        os.waitpid(child, 0)

    assert_writes_are_seen(fast, layer, write)


@pytest.mark.parametrize("shared", [True, False])
def test_a_write_to_a_mapped_file_is_seen(compile_with, tmp_path, shared):
    torch.randn(SHAPE).numpy().tofile(path := tmp_path / "weights")
    layer = layer_with(torch.from_file(str(path), shared=shared, size=SHAPE[0] * SHAPE[1]).view(SHAPE))

    def write(row):
        with open(path, "r+b") as file:
            file.seek(row * 256)
            file.write(bytes(8))

    assert_writes_are_seen(compile_with(layer, strict=True), layer, write)


def test_a_write_through_a_shared_mapping_of_a_privately_mapped_file_is_seen(compile_with, tmp_path):
    layer = layer_with(mapped_privately(tmp_path / "weights"))
    array = np.memmap(tmp_path / "weights", np.float32, "r+", shape=SHAPE)
    assert_writes_are_seen(compile_with(layer, strict=True), layer, lambda row: array[row].fill(0))


def test_a_write_through_a_file_that_is_still_open_is_seen(compile_with, tmp_path):
    with safetensors.safe_open(saved(tmp_path / "weights", safetensors.torch.save_file), "pt") as file:
        layer = layer_with(file.get_tensor("weight"))
        fast = compile_with(layer, strict=True)
        assert_writes_are_seen(fast, layer, lambda row: file.get_tensor("weight")[row].zero_())


@each_origin
def test_a_write_by_another_compiled_program_is_seen(compile_with, layer):
    rows, negate = layer.weight.data.unbind(), compile_with(lambda row: row.neg_(), strict=True)
    assert_writes_are_seen(compile_with(layer, strict=True), layer, lambda row: negate(rows[row]))


def test_a_write_by_a_compiled_program_that_then_raises_is_seen():
    def negate_and_factor(row, matrix):
        return torch.linalg.cholesky(matrix * row.neg_().abs().sum())

    layer, failing = layer_with(torch.randn(SHAPE)), firesteel.compile(negate_and_factor)
    failing(torch.randn(SHAPE[1]), torch.eye(2))

    def write(row):
        with pytest.raises(torch.linalg.LinAlgError):
            failing(layer.weight.data[row], -torch.eye(2))

    assert_writes_are_seen(firesteel.compile(layer, strict=True), layer, write)


@each_origin
def test_every_program_sees_a_write_that_another_saw_first(compile_with, layer):
    first, x = firesteel.compile(layer, strict=True), torch.randn(32, SHAPE[1])

    def write(row):
        layer.weight.data[row].zero_()
        assert_same(first(x), layer(x))

    assert_writes_are_seen(compile_with(layer, strict=True), layer, write)


@pytest.mark.parametrize("memory", ["mapped", "viewed"])
def test_a_write_to_a_few_small_weights_is_seen(compile_with, tmp_path, memory):
    norm, x = nn.BatchNorm1d(8).eval(), torch.randn(4, 8)
    if memory == "mapped":
        safetensors.torch.save_file(norm.state_dict(), tmp_path / "weights")
        norm.load_state_dict(safetensors.torch.load_file(tmp_path / "weights"), assign=True)
    fast, view = compile_with(norm, strict=True), norm.running_var.numpy()
    for channel in range(3):
        view[channel] += 5
        assert_same(fast(x), norm(x))


@needs_wires
def test_a_weight_is_sealed_again_once_its_export_has_gone():
    layer = layer_with(torch.randn(SHAPE))
    view = layer.weight.detach().numpy()
    (exposed,), _ = watches.look_at([layer.weight])
    del view
    (sealed,), _ = watches.look_at([layer.weight])
    assert exposed.shadow is not None and sealed.shadow is None and sealed.stamp == exposed.stamp


def test_a_write_beyond_a_weight_that_as_strided_reaches_is_seen():
    whole = torch.randn(SHAPE)
    first_rows = whole[:2]

    def layer(x):
        return x @ (first_rows.as_strided(SHAPE, (SHAPE[1], 1)) * 2).t()

    assert_writes_are_seen(firesteel.compile(layer), layer, lambda row: whole.data[row].zero_())


def test_a_write_that_is_undone_is_seen():
    array = torch.randn(SHAPE).numpy()
    layer = layer_with(torch.from_numpy(array))
    first, second, x = firesteel.compile(layer), firesteel.compile(layer), torch.randn(32, SHAPE[1])
    for programs in ([first, second], [first], [second, first], [second], [first, second]):
        array[7] *= -1
        for fast in programs:
            assert_same(fast(x), layer(x))


@pytest.mark.parametrize("lack", ["wires", "time to search", "a visible heap"])
def test_writes_are_seen_without(lack, monkeypatch, request):
    layer = layer_with(torch.randn(SHAPE))
    view = layer.weight.data if lack == "wires" else layer.weight.detach().numpy()
    if lack == "wires":
        monkeypatch.setattr(wires, "arm", lambda _: False)
    elif lack == "time to search":
        monkeypatch.setattr(holders.Budget, "allows", lambda _: False)
    else:
        gc.freeze()
        request.addfinalizer(gc.unfreeze)
    assert_writes_are_seen(firesteel.compile(layer, strict=True), layer, lambda row: view.__setitem__(row, 3.0))


def autograd_graph(layer):
    with torch.enable_grad():
        return layer(torch.randn(2, SHAPE[1], requires_grad=True))


HOLDERS = {
    "nothing": lambda _: None,
    "state dict": nn.Module.state_dict,
    "views": lambda layer: [layer.weight.t(), layer.weight.data[3:]],
    "tied weight": lambda layer: layer_with(layer.weight.data),
    "optimizer": lambda layer: torch.optim.SGD(layer.parameters()),
    "autograd graph": autograd_graph,
    "a NumPy view that has gone": lambda layer: layer.weight.detach().numpy().shape,
}


@needs_wires
@pytest.mark.parametrize("holder", HOLDERS)
@each_origin
def test_ordinary_holders_leave_a_weight_sealed(compile_with, layer, holder, packings):
    _kept, x = HOLDERS[holder](layer), torch.randn(32, SHAPE[1])
    fast = compile_with(layer, strict=True)
    for _ in range(3):
        assert_same(fast(x), layer(x))
    assert wires.is_armed(layer.weight.untyped_storage()._cdata) and len(packings) == 1


@needs_wires
@each_origin
def test_trips_that_recur_and_change_nothing_prepare_nothing(compile_with, layer, packings):
    fast, x = compile_with(layer, strict=True), torch.randn(32, SHAPE[1])
    for _ in range(8):
        assert_same(fast(x), layer(x))
        layer.weight.data_ptr()
    assert len(packings) == 3


def test_only_what_depends_on_a_changed_weight_is_prepared_again():
    model, x = nn.Sequential(nn.Linear(64, 96), nn.Linear(96, 96)), torch.randn(32, 64)
    variant = variant_of(model, x)
    variant.function(x)
    first, second = variant._weights.sets[0].pieces
    model[1].weight.data[3].zero_()
    assert_same(variant.function(x), model(x))
    assert [piece in (first, second) for piece in variant._weights.sets[0].pieces] == [True, False]


def test_a_shadow_goes_with_its_program():
    layer, x = layer_with(torch.randn(SHAPE).share_memory_()), torch.randn(32, SHAPE[1])
    variant = variant_of(layer, x)
    variant.function(x)
    shadow = weakref.ref(variant._weights.sets[0].seen[0].shadow)
    del variant
    assert shadow() is None


def reloaded(weight):
    torch.save(weight, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def grown(weight):
    weight.untyped_storage().resize_(2 * weight.nbytes)
    return weight


USES = {
    "lazy clone": torch._lazy_clone,
    "deepcopy": copy.deepcopy,
    "pickle": lambda weight: pickle.loads(pickle.dumps(weight)),
    "save": reloaded,
    "share": torch.Tensor.share_memory_,
    "resize": grown,
    "convert": lambda weight: weight.double().float(),
}


@pytest.mark.parametrize("use", USES)
def test_a_watched_weight_is_still_an_ordinary_tensor(use):
    layer = layer_with(torch.randn(SHAPE))
    fast, before = firesteel.compile(layer, strict=True), layer.weight.clone()
    fast(torch.randn(32, SHAPE[1]))
    result = USES[use](layer.weight)
    assert torch.equal(result, before)
    assert_writes_are_seen(fast, layer, lambda row: layer.weight.data[row].zero_())
    assert result is layer.weight or torch.equal(result, before)


SCRIPT = """
import os, torch, firesteel

torch.set_num_threads(1)
torch.set_grad_enabled(False)
layer, x = torch.nn.Linear(64, 96), torch.randn(32, 64)
fast = firesteel.compile(layer, strict=True)
fast(x)
if child := os.fork():
    assert os.waitpid(child, 0)[1] == 0
layer.weight.data[3:9].zero_()
assert torch.allclose(fast(x), layer(x), atol=1e-4)


class Late:
    def __del__(self, weight=layer.weight.data):
        weight.zero_()


late = Late()
"""


def test_a_watched_weight_survives_a_fork_and_the_interpreters_exit():
    quiet = "-Wignore:This process:DeprecationWarning"  # from 3.12, Python warns of any fork beside a thread
    done = subprocess.run([sys.executable, quiet, "-c", SCRIPT], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, "")

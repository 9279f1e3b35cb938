"""Capturing programs on CUDA tensors, which `test_devices.py` runs on a simulated GPU."""

from dataclasses import replace

import pytest
import simulated_gpu
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only
from tracing import seen_by, traced

import firesteel
from firesteel.capture.result import Untraceable
from firesteel.driver import dispatch, pipeline
from firesteel.driver.compilation import Source, fits, stand_in
from firesteel.driver.host import target_for
from firesteel.driver.options import Options
from firesteel.driver.report import Ledger
from firesteel.ir.graph import Call as CallNode
from firesteel.ir.target import gpu_target
from firesteel.pytorch import eager
from firesteel.runtime.matching import Matcher, current_modes
from firesteel.saved.saving import save
from firesteel.tune.source import tuned_schedules

GPU = torch.device("cuda:0")


@pytest.fixture(scope="module", autouse=True)
def simulation():
    simulated_gpu.install()


def gpu(*shape, dtype=torch.float32):
    return torch.randn(shape).to(GPU, dtype)


def on_cpu(tree):
    return tree_map_only(torch.Tensor, lambda x: eager.copy_to(x, eager.CPU), tree)


def run_graph(capture, *args):
    """The graph holds no device, so the CPU's kernels can show what it computes."""
    specs = tuple(replace(spec, device="cpu") for spec in capture.signature.inputs)
    signature = replace(capture.signature, inputs=specs)
    moved = replace(capture, signature=signature, inputs=on_cpu(capture.inputs), device=eager.CPU)
    options = Options()
    job = pipeline.TracedVariant(moved, current_modes(), target_for(options), tuned_schedules)
    return pipeline.build_variant(job, options, Ledger()).variant.function(*on_cpu(args))


def assert_captures(function, *args, tolerance=1e-4, **options):
    capture = traced(function, *args, **{"strict": True} | options)
    assert capture.device == GPU
    with torch.no_grad():
        want = function(*args)
    torch.testing.assert_close(run_graph(capture, *args), on_cpu(want), rtol=tolerance, atol=tolerance)
    return capture


def layouts_of(function, *args):
    """The dtype, shape and strides that the program sees in each of its results."""
    return seen_by(lambda *xs: [(x.dtype, x.shape, x.stride()) for x in tree_leaves(function(*xs))], *args, strict=True)


def test_traced_tensors_are_where_eager_has_them():
    def program(x, host):
        made = [x, x.t()[0], x + 1, x.cpu(), x.cpu().cuda(), host, host.to(x), host.type_as(x), host.to("cuda")]
        made += [x.new_zeros(2), x.new_tensor([1, 2]), x.new_tensor([x.sum()]), torch.tensor([x.sum(), 1.0])]
        made += [torch.zeros(2), torch.ones(2, device=x.device), torch.ones_like(x, device="cpu"), x * host.sum()]
        made += [torch.tensor(2.0, device="cuda"), torch.randn(2), torch.rand_like(x), host.expand_as(x[:, :2])]
        made += [torch.empty(0, device="cuda").resize_(3), host.clone().copy_(x[0, :2]), torch.lgamma(host)]
        return [(y.device, y.is_cuda) for y in made]

    args = gpu(2, 3), torch.randn(2)
    assert seen_by(program, *args) == program(*args)


def write_scalars(x):
    y = x.clone()
    y[0], y[y > 1], y[[1, 2], 0] = 2, 0, 5
    return y


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    "program",
    [
        lambda x: x * torch.tensor(3.0) + torch.tensor(2) / x // torch.tensor(1e9),
        lambda x: x + torch.arange(x.shape[1]).to(x.device),
        lambda x: x[torch.tensor([2, 0])] + x[[0, 1]],
        lambda x: torch.where(x > 0, x, torch.tensor(1.0)).masked_fill(x < -1, torch.tensor(7.0)),
        lambda x: (x.cpu() * 2).cuda() + torch.tensor([1.0, 2, 3, 4], device="cuda"),
        lambda x: x * x.sum().item() + x.shape[0] ** 0.5,
        lambda x: x.sin() if x.sum() > 0 else x.cos(),
        lambda x: x.view(3, 4) @ torch.eye(4, device=x.device),
        write_scalars,
    ],
)
def test_cpu_tensors_that_eager_accepts_are_compiled(program, symbolic):
    assert_captures(program, gpu(3, 4), symbolic=symbolic)


def test_inputs_and_weights_may_be_read_from_the_cpu():
    table = torch.randn(4)
    capture = assert_captures(lambda x, scale: x * scale + table.exp().cuda(), gpu(3, 4), torch.tensor(2.0))
    assert [spec.device for spec in capture.signature.inputs] == ["cuda:0", "cpu", "cpu"]
    assert_captures(lambda x: x.exp().cuda() + 1, torch.randn(3))


def test_a_network_is_compiled_and_its_recipes_run_on_the_gpu():
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(), nn.Flatten(), nn.Linear(16, 2)
    )
    capture = assert_captures(model.eval().cuda(), gpu(2, 3, 4, 4))
    graph = capture.lower()
    known = {node.result.number: capture.inputs[node.position] for node in graph.nodes if hasattr(node, "position")}
    with torch.no_grad():
        eager.run_recipes(graph.recipes, known, {}, device=GPU)
    assert graph.recipes and all(x.device == GPU for x in known.values())


def test_layers_that_hold_their_own_loops_are_compiled():
    lstm, layer = nn.LSTM(4, 4).eval().cuda(), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 1).eval().cuda()
    x = gpu(3, 2, 4)
    capture = traced(lstm, x, strict=True)
    torch.testing.assert_close(run_graph(capture, x), lstm.cpu()(x.cpu()))
    padding = torch.tensor([[False] * 3, [False, False, True]]).cuda()
    assert not traced(lambda x, mask: encoder(x, src_key_padding_mask=mask), gpu(2, 3, 8), padding).fallbacks


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
@pytest.mark.parametrize(
    "program",
    [
        torch.add,
        torch.matmul,
        F.linear,
        lambda x, y: torch.cat([x, y]),
        lambda x, y: y.sum().add_(x.sum()),
        lambda x, y: y[x.argmax(0)] + x,
        lambda x, y: torch.exp(x, out=y.clone()),
        lambda x, y: F.conv1d(x, y.unsqueeze(-1)),
    ],
)
def test_mixed_devices_raise_what_eager_raises(program, other):
    x, y = gpu(3, 3), torch.randn(3, 3).to(other)
    with pytest.raises(RuntimeError) as want:
        program(x, y)
    with pytest.raises(RuntimeError) as got:
        traced(program, x, y, strict=True)
    assert (type(got.value), str(got.value)) == (type(want.value), str(want.value))


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        (lambda x, host: x.cpu(), "returns a tensor on the CPU"),
        (lambda x, host: (x, host + 1), "returns a tensor on the CPU"),
        (lambda x, host: host.copy_(x).cuda(), "writes to a tensor on the CPU"),
        (lambda x, host: x.repeat(2, 1).t().view(6), "does not fit the strides"),
        (lambda x, host: x.to("cuda:1") + 1, "both cuda:0 and cuda:1"),
        (lambda x, host: [torch.cuda.manual_seed(5), x][1], "seeds the random generator"),
    ],
)
def test_what_cannot_be_compiled_right_is_left_to_pytorch(program, reason):
    with pytest.raises(Untraceable, match=reason):
        traced(program, gpu(3), torch.randn(3))


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    "draw",
    [
        lambda x: torch.randn(x.view(3).shape, device="cuda"),
        lambda x: torch.randn(3).cuda(),
        lambda x: torch.rand_like(x, device="cpu").cuda(),
        lambda x: x.cpu().clone().uniform_().cuda(),
        lambda x: F.dropout(x.cuda()),
    ],
)
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_random_operators_draw_from_the_generator_that_eager_uses(draw, device, symbolic):
    x = torch.ones(3, device=device)
    torch.manual_seed(1)
    want = draw(x)
    torch.manual_seed(1)
    (node,) = [node for node in traced(draw, x, symbolic=symbolic).lower().nodes if isinstance(node, CallNode)]
    known = {value.number: x.cuda() for value in node.operands}
    eager.run_recipes(
        [node.call], known, dict.fromkeys(node.call.results[0].shape, 3) if node.results else {}, device=GPU
    )
    got = known[(node.results or node.written[0][1:])[0].number]
    assert got.device == GPU
    assert torch.equal(got.cpu(), want.cpu())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_gives_the_dtypes_that_eager_gives(dtype):
    def program(x, w):
        y = F.linear(x, w)
        return y, F.layer_norm(y, (4,)), torch.einsum("ij,kj->ik", x, w), y.exp(), (x.cpu() @ w.cpu()).cuda()

    with torch.autocast("cuda", dtype):
        assert_captures(program, gpu(3, 4), gpu(4, 4), tolerance=5e-2)
    assert_captures(torch.autocast("cuda", dtype)(program), gpu(3, 4), gpu(4, 4), tolerance=5e-2)


def test_a_recurrent_layer_under_autocast_is_left_to_pytorch():
    with torch.autocast("cuda"), pytest.raises(Untraceable, match="autocast acts inside"):
        traced(nn.GRU(4, 4).cuda(), gpu(3, 2, 4))


def test_half_to_float_softmax():
    x = gpu(3, 5, dtype=torch.float16)
    capture = traced(lambda x: (x.softmax(1, torch.float32), x.log_softmax(1, torch.float32)), x, strict=True)
    torch.testing.assert_close(run_graph(capture, x), (x.cpu().float().softmax(1), x.cpu().float().log_softmax(1)))


def test_the_fused_gelu_is_the_approximate_one():
    args = gpu(3), gpu(2, 4), gpu(4, 3)
    capture = traced(lambda *xs: torch._addmm_activation(*xs, use_gelu=True), *args, strict=True)
    torch.testing.assert_close(run_graph(capture, *args), F.gelu(torch.addmm(*on_cpu(args)), approximate="tanh"))


def test_norms_save_their_statistics_in_float32():
    x, vector = gpu(2, 4, dtype=torch.float16), gpu(4, dtype=torch.float16).abs()
    half, full = torch.float16, torch.float32
    layer = layouts_of(lambda x: torch.native_layer_norm(x, (4,), vector, vector, 1e-5), x)
    assert [dtype for dtype, *_ in layer] == [half, full, full]
    batch = layouts_of(lambda x: torch.native_batch_norm(x, vector, vector, vector, vector, False, 0.1, 1e-5), x)
    assert batch[1:] == [(full, (4,), (1,))] * 2


@pytest.mark.parametrize(
    "program",
    [
        lambda x: F.group_norm(x, 2),
        lambda x: F.pixel_shuffle(x, 2),
        lambda x: F.pad(x, (1, 1, 1, 1), "reflect"),
        lambda x: F.conv2d(x.double(), x.double()[..., :2, :2]),
    ],
)
def test_some_cuda_kernels_do_not_keep_channels_last(program):
    ((_, shape, strides),) = layouts_of(program, gpu(2, 8, 4, 4).to(memory_format=torch.channels_last))
    assert strides == torch.empty(shape).stride()


@pytest.mark.parametrize(
    ("dtype", "strides"),
    [(torch.float16, (48, 24, 8, 1)), (torch.float32, (48, 8, 16, 1)), (torch.float64, (48, 24, 8, 1))],
)
def test_attention_has_the_layout_of_the_kernel_that_eager_picks(dtype, strides):
    found = layouts_of(lambda x: F.scaled_dot_product_attention(x, x, x), gpu(2, 2, 3, 8, dtype=dtype))
    assert found == [(dtype, (2, 2, 3, 8), strides)]


@pytest.mark.parametrize("program", [lambda x: x.sort()[0], lambda x: x.topk(2)[0], lambda x: x.cpu().median().cuda()])
def test_long_rows_are_sorted_by_pytorch(program):
    (fallback,) = traced(program, gpu(2049)).fallbacks
    assert "2048" in fallback.reason
    short = traced(program, gpu(2048), symbolic=True)
    assert not short.fallbacks and any("2048" in repr(x) for x in short.signature.conditions)


def test_a_kept_tensor_stays_on_its_device():
    with pytest.raises(KeyError) as raised:
        traced(lambda x: {}[x + 1, x.cpu() + 1], torch.ones(2).cuda())
    assert [(x.device.type, x.tolist()) for x in raised.value.args[0]] == [("cuda", [2, 2]), ("cpu", [2, 2])]


def test_the_device_is_part_of_what_a_variant_takes():
    xs = [torch.ones(2, device=device) for device in ("cpu", "cuda:0", "cuda:1")]
    captures = [traced(torch.sin, x) for x in xs]
    assert len({capture.fingerprint for capture in captures}) == 3
    for x, capture in zip(xs, captures, strict=True):
        (spec,) = capture.signature.inputs
        assert capture.device == stand_in(spec, {}, False).device == x.device
        assert [fits(y, spec) for y in xs] == [y is x for y in xs]
    (difference,) = Matcher(captures[1].signature, captures[1].inputs, (), None).differences((xs[2],), {})
    assert str(difference) == "argument 0 is on cuda:1, not cuda:0"


@pytest.mark.parametrize(
    ("device", "moved", "target"), [("cuda", "cuda", None), ("cpu", "cuda", None), ("cpu", "cpu", "cuda")]
)
def test_saving_is_refused(device, moved, target, tmp_path):
    capture = traced(lambda x: x.to(moved).sin(), torch.ones(2, device=device))
    source = Source(capture.signature, capture.record, capture.inputs, current_modes(), (), None)
    with pytest.raises(firesteel.FiresteelError, match="compiled for a GPU"):
        save(tmp_path / "program", "wave", [source], Options(target=target))
    assert not list(tmp_path.iterdir())


@pytest.fixture
def graphs(monkeypatch):
    """What the entry points capture. Nothing is built, so PyTorch then runs each call."""
    found = []

    def build_variant(job, *_):
        found.append(job.capture)
        raise Untraceable("nothing is built")

    monkeypatch.setattr(dispatch, "build_variant", build_variant)
    monkeypatch.setattr(pipeline, "target_for", lambda *_: gpu_target(80))
    monkeypatch.setattr(pipeline, "_start_workers_if_new", lambda *_: None)
    return found


@pytest.mark.filterwarnings("ignore::firesteel.FallbackWarning")
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_backend_captures_graphs_of_cuda_tensors(graphs, compile_with_backend, dynamic, monkeypatch):
    for name in ("is_available", "is_initialized"):  # or Dynamo would ask the driver about streams
        monkeypatch.setattr(torch.cuda, name, lambda: False)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.LayerNorm(4), nn.GELU()).cuda().eval()
    with torch.no_grad():
        compile_with_backend(lambda x, scale: model(x) * scale, dynamic=dynamic)(gpu(3, 4), 0.5)
    assert [(capture.device, capture.fallbacks) for capture in graphs] == [(GPU, ())]

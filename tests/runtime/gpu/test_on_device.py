"""Programs on CUDA tensors. With no GPU, `test_mocked.py` runs these on a mock of one."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import firesteel
from firesteel.errors import FallbackWarning, UnsupportedError
from firesteel.runtime.gpu import execution, launcher

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU"),
    pytest.mark.filterwarnings("error::firesteel.errors.FallbackWarning"),
]


@pytest.fixture(autouse=True)
def on_the_gpu(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with torch.no_grad():
        yield


@pytest.fixture
def launches(monkeypatch):
    """The stream of each kernel that is launched or captured."""
    streams, launch = [], launcher.Function.launch
    monkeypatch.setattr(launcher.Function, "launch", lambda *args: streams.append(args[-1]) or launch(*args))
    return streams


def randn(*shape, dtype=torch.float32):
    return torch.randn(*shape).to(dtype).cuda()


def assert_close(got, want, tolerance=1e-4):
    assert (got.device, got.stride()) == (want.device, want.stride())
    torch.testing.assert_close(got.cpu(), want.cpu(), rtol=tolerance, atol=tolerance)


def rows(x):
    return (x * 2).softmax(1) + x.amax(0)


def accumulate(total, x):
    return total.add_(x).sum()


def layers():
    model = nn.Sequential(nn.Linear(32, 48), nn.BatchNorm1d(48), nn.ReLU(), nn.Linear(48, 16)).eval()
    model[1].running_mean.normal_()
    return model.cuda()


def test_a_static_program_replays_as_a_graph_and_its_outputs_last(compile_with, launches):
    fast, xs = compile_with(rows), [randn(8, 32) for _ in range(4)]
    results = [fast(xs[0])]
    assert launches
    launches.clear()
    results += map(fast, xs[1:])
    assert launches == []
    for x, result in zip(xs, results, strict=True):
        assert_close(result, rows(x))


def test_outputs_of_a_graph_share_memory_as_eagers_do():
    def program(x):
        y = x + 1
        return y, y[1:].t(), x[2], x

    fast = firesteel.compile(program)
    for x in (randn(8, 32) for _ in range(3)):
        whole, part, row, same = fast(x)
        assert_close(part, (x + 1)[1:].t())
        assert (part.data_ptr(), row.data_ptr()) == (whole[1].data_ptr(), x[2].data_ptr()) and same is x


def test_an_argument_is_written_once_in_each_call(compile_with):
    fast, total, x = compile_with(accumulate), randn(64) * 0, randn(64)
    for count in range(1, 5):
        assert_close(fast(total, x), (x * count).sum())
        assert_close(total, x * count)


def test_a_modules_buffer_is_written_once_in_each_call():
    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(64))

        def forward(self, x):
            return accumulate(self.total, x)

    model, x = Total().cuda(), randn(64)
    fast = firesteel.compile(model)
    for count in range(1, 5):
        fast(x)
        assert_close(model.total, x * count)


@pytest.mark.parametrize("dynamic", [False, True])
def test_misaligned_arguments_are_read_and_written(dynamic):
    fast, memory, x = firesteel.compile(accumulate, dynamic=dynamic), randn(66), randn(67)[3:]
    expected = memory.clone()
    for _ in range(4):
        assert_close(fast(memory[1:65], x), accumulate(expected[1:65], x))
        assert_close(memory, expected)


def test_overlapping_arguments_are_copied_as_one():
    def program(a, b):
        a.mul_(2)
        return b + 1

    fast = firesteel.compile(program)
    for ours in (randn(24) for _ in range(4)):
        theirs = ours.clone()
        assert_close(fast(ours[1:9], ours[4:12]), program(theirs[1:9], theirs[4:12]))
        assert_close(ours, theirs)


def test_a_program_may_reach_the_gpu_by_itself():
    fast = firesteel.compile(lambda x: x.cuda() + torch.arange(9, device="cuda"))
    for x in (torch.randn(9) for _ in range(3)):
        assert_close(fast(x), (x + torch.arange(9)).cuda())


def test_weights_with_no_version_counter_are_watched():
    with torch.inference_mode():
        model, x = layers(), randn(16, 32)
        fast = firesteel.compile(model)
        for _ in range(3):
            model[1].running_mean.add_(1)
            assert_close(fast(x), model(x))


def test_a_write_by_the_callers_cuda_graph_is_seen():
    model, x, graph = layers(), randn(16, 32), torch.cuda.CUDAGraph()
    element = model[1].running_var.data[5:6]
    with torch.cuda.graph(graph):
        element.add_(3)
    fast = firesteel.compile(model)
    for _ in range(4):
        graph.replay()
        assert_close(fast(x), model(x))


def test_a_scalar_on_the_cpu_is_read_at_each_call():
    fast, x = firesteel.compile(lambda x, scale: x * scale), randn(64)
    for scale in (2.0, 3.0, 4.0):
        assert_close(fast(x, torch.tensor(scale)), x * scale)
    assert fast.report().variants == 1


def test_symbolic_sizes_are_arguments_of_the_kernels():
    fast = firesteel.compile(rows, dynamic=True)
    for x in (randn(5, 33), randn(9, 70), randn(5, 33), randn(5, 33)):
        assert_close(fast(x), rows(x))
    assert fast.report().variants == 1


@pytest.mark.parametrize("strict", [True, False])
def test_changed_weights_reach_a_graph(strict):
    model, x = layers(), randn(16, 32)
    fast = firesteel.compile(model, strict=strict)
    changes = [
        lambda: None,
        lambda: model[0].weight.mul_(2),
        lambda: model[1].running_var.data.add_(1),
        lambda: model[3].weight.data.neg_(),
        lambda: setattr(model[3].bias, "data", randn(16)),
    ]
    for change in changes:
        change()
        for _ in range(3):
            assert_close(fast(x), model(x))
    assert fast.report().variants == 1 and not (strict and fast.report().library_calls)


@pytest.mark.parametrize("strict", [True, False])
def test_a_float16_convolution_matches_eager(strict):
    model = nn.Sequential(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()).eval().half().cuda()
    fast = firesteel.compile(model, strict=strict)
    for x in (randn(2, 16, 8, 8, dtype=torch.float16) for _ in range(3)):
        assert_close(fast(x), model(x), 1e-2)
    assert fast.report().fallbacks == fast.report().notes == ()


def test_a_library_call_is_captured_and_reported(launches):
    fast = firesteel.compile(lambda a, b: (a @ b).relu())
    for _ in range(3):
        launches.clear()
        a, b = randn(256, 256), randn(256, 256)
        assert_close(fast(a, b), (a @ b).relu(), 1e-3)
    report = fast.report()
    assert launches == [] and report.fallbacks == ()
    assert len(report.library_calls) == 1 and report.library_calls[0] in repr(report)


def test_a_convolution_in_exact_float32_is_a_library_call():
    model = nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()).eval().cuda()
    fast = firesteel.compile(model)
    torch.backends.cudnn.allow_tf32 = False
    try:
        for x in (randn(2, 64, 16, 16) for _ in range(3)):
            assert_close(fast(x), model(x), 1e-3)
    finally:
        torch.backends.cudnn.allow_tf32 = True
    assert "convolution" in fast.report().library_calls[0] and fast.report().notes == ()


def test_what_eager_leaves_in_a_module_in_the_first_use_costs_no_variant():
    class Busy(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls, self.linear = 0, nn.utils.spectral_norm(nn.Linear(32, 16))

        def forward(self, x):
            self.calls += 1
            self.scale = self.linear.bias.abs()
            return self.linear(x) * self.scale

    model, x = Busy().eval().cuda(), randn(16, 32)
    fast = firesteel.compile(model)
    for result in [fast(x) for _ in range(4)]:
        assert_close(result, model(x))
    assert fast.report().variants == 1


def test_kernels_go_on_the_callers_stream(launches):
    fast, x, stream = firesteel.compile(rows, dynamic=True), randn(5, 33), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        assert_close(fast(x), rows(x))
    assert set(launches) == {stream.cuda_stream}


def test_threads_with_their_own_streams_get_their_own_results():
    model, xs = layers(), [randn(16, 32) for _ in range(12)]
    fast = firesteel.compile(model)
    fast(xs[0])
    torch.cuda.synchronize()

    def work(part):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [y.cpu() for y in [fast(x) for x in part]]

    with ThreadPoolExecutor(3) as pool:
        results = [y for part in pool.map(work, (xs[:4], xs[4:8], xs[8:])) for y in part]
    for x, y in zip(xs, results, strict=True):
        assert_close(y, model(x).cpu())


def test_a_call_can_be_part_of_the_callers_graph():
    model, x, graph = layers(), randn(16, 32), torch.cuda.CUDAGraph()
    fast = firesteel.compile(model, strict=True)
    fast(x)
    with torch.cuda.graph(graph):
        y = fast(x) + 1
    x.copy_(randn(16, 32))
    graph.replay()
    assert_close(y, model(x) + 1)


def test_an_index_check_can_be_part_of_the_callers_graph():
    fast, table = firesteel.compile(lambda table, at: table[at] * 2, strict=True), randn(10, 16)
    at, graph = torch.tensor([1, 9]).cuda(), torch.cuda.CUDAGraph()
    fast(table, at)
    with torch.cuda.graph(graph):
        y = fast(table, at)
    at.copy_(torch.tensor([3, 4]))
    graph.replay()
    assert_close(y, table[3:5] * 2)


def test_a_first_call_inside_the_callers_graph_runs_in_pytorch():
    fast, x, graph = firesteel.compile(rows), randn(8, 32), torch.cuda.CUDAGraph()
    rows(x)
    with pytest.warns(FallbackWarning, match="a CUDA graph is being captured"), torch.cuda.graph(graph):
        y = fast(x)
    graph.replay()
    assert_close(y, rows(x))
    assert_close(fast(x), rows(x))
    assert (fast.report().variants, fast.report().eager_calls) == (1, 1)


def test_a_capture_leaves_other_threads_their_streams_and_random_numbers(monkeypatch):
    run, captures = execution.Execution.run, []

    def draw():
        with torch.cuda.stream(torch.cuda.Stream()):
            return torch.cuda.is_current_stream_capturing(), torch.rand(4, device="cuda").cpu().max().item() < 1

    def run_beside_a_thread(*args):
        if torch.cuda.is_current_stream_capturing():
            with ThreadPoolExecutor(1) as pool:
                captures.append({pool.submit(draw).result() for _ in range(40)})
        return run(*args)

    monkeypatch.setattr(execution.Execution, "run", run_beside_a_thread)
    fast, x = firesteel.compile(rows), randn(8, 32)
    assert_close(fast(x), rows(x))
    assert captures == [{(False, True)}] and fast.report().notes == ()


def test_a_graph_outlives_other_graphs_and_cublas_workspaces():
    a, b = randn(64, 1 << 13) / 90, randn(1 << 13, 64)  # cuBLAS splits so long a sum, in its workspace
    first, second = (firesteel.compile(lambda a, b: (a @ b).relu()) for _ in range(2))
    for fast in (first, second):
        fast(a, b)
        assert fast.report().library_calls
    del first, fast
    torch._C._cuda_clearCublasWorkspaces()  # as Inductor does around each of its captures
    torch.cuda.empty_cache()
    assert_close(second(a, b), (a @ b).relu(), 1e-3)


def test_the_first_use_allows_for_tf32_only_where_it_is_used():
    x = randn(1, 16, 8, 8)
    programs = firesteel.compile(lambda x: x * 2), firesteel.compile(nn.Conv2d(16, 16, 3).cuda())
    for fast in programs:
        fast(x)
    assert [getattr(x, "_firesteel", x)._variants[0].variant._tolerance for x in programs] == [1e-3, 2e-2]


def test_a_graph_from_inference_mode_works_outside_it():
    fast, x = firesteel.compile(rows), randn(8, 32)
    with torch.inference_mode():
        fast(x)
    assert not fast(x).is_inference()
    assert_close(fast(x), rows(x))


def test_the_first_use_draws_random_numbers_once():
    def program(x):
        return x + torch.rand_like(x)

    fast, x = firesteel.compile(program), randn(64)
    torch.cuda.manual_seed(1)
    got = [fast(x), fast(x), torch.rand_like(x)]
    torch.cuda.manual_seed(1)
    for ours, theirs in zip(got, [program(x), program(x), torch.rand_like(x)], strict=True):
        assert_close(ours, theirs)


def test_a_bad_index_raises_and_leaves_the_gpu_usable():
    fast, table = firesteel.compile(lambda table, at: table[at] * 2), randn(10, 16)
    for _ in range(2):
        with pytest.raises(IndexError, match="10"):
            fast(table, torch.tensor([1, 10]).cuda())
        assert_close(fast(table, torch.tensor([1, 9]).cuda()), table[[1, 9]] * 2)


def test_checks_are_part_of_the_graph_and_the_first_that_fails_is_raised(launches):
    fast, table = firesteel.compile(lambda table, a, b: table[a] + table[:5][b]), randn(10, 16)
    good, beyond_five, beyond_ten = (torch.tensor([1, last]).cuda() for last in (2, 7, 12))
    for _ in range(2):
        fast(table, good, good.clone())
    launches.clear()
    with pytest.raises(IndexError, match="index 7"):
        fast(table, good, beyond_five)
    with pytest.raises(IndexError, match="index 12"):
        fast(table, beyond_ten, beyond_five)
    assert_close(fast(table, beyond_five, good), table[[1, 7]] + table[[1, 2]])
    assert not launches


def test_a_branch_on_a_value_picks_its_variant():
    def program(x):
        return x + 1 if x.sum() > 0 else x - 1

    fast, x = firesteel.compile(program), randn(64).abs()
    for given in (x, -x, x, -x):
        assert_close(fast(given), program(given))
    assert fast.report().variants == 2


def test_autocast_on_the_gpu_gets_another_variant():
    model, x = nn.Linear(32, 48).cuda(), randn(16, 32)
    fast = firesteel.compile(model, strict=True)
    assert fast(x).dtype == torch.float32
    with torch.autocast("cuda", torch.float16):
        assert_close(fast(x), model(x), 1e-2)


def test_autocast_on_the_cpu_reaches_the_work_done_there():
    def program(a, b):
        return (a @ b).float().cuda()

    fast, a, b = firesteel.compile(program), torch.full((4, 4), 1 + 2**-13), torch.eye(4)
    fast(a, b)
    with torch.autocast("cpu", torch.float16):
        assert fast(a, b).tolist() == program(a, b).tolist() == torch.ones(4, 4).tolist()


def test_another_gpu_gets_another_variant():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    fast, x = firesteel.compile(rows), randn(8, 32)
    for given in (x, x.to("cuda:1"), x):
        assert_close(fast(given), rows(given))
    assert fast.report().variants == 2


def test_a_cpu_target_leaves_the_call_to_pytorch():
    with pytest.warns(firesteel.FallbackWarning, match="is a CPU, and the tensors are on cuda"):
        assert_close(firesteel.compile(rows, target="avx2")(x := randn(8, 32)), rows(x))
    with pytest.raises(UnsupportedError, match="is a CPU, and the tensors are on cuda"):
        firesteel.compile(rows, target="avx2", strict=True)(x)


def spoil(monkeypatch):
    run = execution.Execution.run

    def spoiled(*args):
        tensors = run(*args)
        for x in tensors.values():
            if x.dim():
                x[0] += 100
        return tensors

    monkeypatch.setattr(execution.Execution, "run", spoiled)


def test_a_wrong_write_in_the_first_use_falls_back(monkeypatch):
    spoil(monkeypatch)
    fast, total = firesteel.compile(lambda total: total.add_(1).sum()), randn(64) * 0
    with pytest.warns(FallbackWarning, match="first use on the GPU, written input 0 differs from eager's by 100"):
        fast(total)
    assert fast(total).item() == 128 and total.tolist() == [2] * 64
    assert fast.report().eager_calls == 2 and len(fast.report().fallbacks) == 1


def test_a_wrong_result_in_the_first_use_falls_back_or_is_an_error_if_strict(monkeypatch):
    monkeypatch.setattr(launcher.Function, "launch", lambda *args: None)
    x = randn(8, 32) + 1000
    with pytest.warns(FallbackWarning, match="first use on the GPU, output 0"):
        assert_close(firesteel.compile(rows)(x), rows(x))
    with pytest.raises(UnsupportedError, match="first use on the GPU, output 0"):
        firesteel.compile(rows, strict=True)(x + 1000)


def test_a_dropped_program_frees_its_graphs_with_no_collection():
    model, x = layers(), randn(16, 32)
    fast = firesteel.compile(model)
    fast(x)
    variant = fast._firesteel._variants[0].variant
    kept = [*variant._replays._graphs.values(), *variant._replays._copies.values()]
    watched = [weakref.ref(x) for x in (variant, kept[0], kept[1], *variant.weights.sets)]
    gc.disable()
    try:
        del fast, variant, kept
        assert [alive() for alive in watched] == [None] * 4
    finally:
        gc.enable()

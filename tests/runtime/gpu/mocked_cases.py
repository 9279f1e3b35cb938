"""What only a mock of a GPU can be made to do, or show. `test_mocked.py` runs these."""

import gc

import mock_cuda
import pytest
import torch

import firesteel
from firesteel.driver import host, pipeline
from firesteel.driver.options import Options
from firesteel.errors import BuildError, FallbackWarning, UnsupportedError
from firesteel.ir.target import LIBRARIES, TF32_CONV
from firesteel.runtime.gpu import execution


@pytest.fixture
def x(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    return torch.randn(64).cuda()


def double(x):
    return x * 2


def assert_falls_back(x, reason):
    fast = firesteel.compile(double)
    with pytest.warns(FallbackWarning, match=reason):
        assert fast(x).tolist() == double(x).tolist()
    assert fast(x).tolist() == double(x).tolist() and fast.report().eager_calls == 2
    with pytest.raises(UnsupportedError, match=reason):
        firesteel.compile(double, strict=True)(x)


def test_the_target_describes_the_device(x):
    target = pipeline.target_for(Options(), x.device)
    assert (target.cpu, target.l1_bytes, target.threads, target.tune) == ("sm_80", 163 << 10, 108, "Mock A100")
    assert target.has(LIBRARIES) and target.has(TF32_CONV) and target.has(f"+triton-{host._triton_version()}")
    assert not pipeline.target_for(Options(strict=True), x.device).has(LIBRARIES)


def test_replays_on_two_streams_are_ordered(x):
    fast = firesteel.compile(double)
    fast(x)
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    for stream in streams:
        with torch.cuda.stream(stream):
            fast(x)
    first, second = mock_cuda.replays[-2:]
    assert [first.stream, second.stream] == streams and len(mock_cuda.replays) - 2 in second.after


def test_a_failed_capture_leaves_direct_launches_and_a_note(x, monkeypatch):
    run = execution.Execution.run

    def fail(*args):
        if mock_cuda.is_capturing():
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        return run(*args)

    monkeypatch.setattr(execution.Execution, "run", fail)
    fast = firesteel.compile(double)
    assert [fast(x).tolist() for _ in range(3)] == [double(x).tolist()] * 3
    assert "launched one by one" in fast.report().notes[0] and not fast.report().eager_calls


def test_a_graph_that_replays_wrongly_falls_back(x, monkeypatch):
    monkeypatch.setattr(mock_cuda.Graph, "launch", lambda *_: 0)
    assert_falls_back(x + 1000, "first use on the GPU, output 0")


def test_a_bad_index_in_the_callers_graph_ends_its_replay(x):
    fast, at, graph = firesteel.compile(lambda x, at: x[at]), torch.tensor([1, 2]).cuda(), torch.cuda.CUDAGraph()
    fast(x, at)
    with torch.cuda.graph(graph):
        fast(x, at)
    at.fill_(64)
    with pytest.raises(RuntimeError, match="A check failed"):
        graph.replay()


def test_a_dropped_program_releases_its_graph_and_its_pool(x):
    gc.collect()
    before = len(mock_cuda.driver.graphs), mock_cuda.pools.total()
    fast = firesteel.compile(double)
    fast(x)
    assert (len(mock_cuda.driver.graphs), mock_cuda.pools.total()) == (before[0] + 1, before[1] + 1)
    del fast
    assert (len(mock_cuda.driver.graphs), mock_cuda.pools.total()) == before


def test_a_failed_launch_falls_back(x, monkeypatch):
    monkeypatch.setattr(mock_cuda.driver, "run", lambda launch: mock_cuda.INVALID_VALUE)
    assert_falls_back(x, "cuLaunchKernel failed with CUDA_ERROR_INVALID_VALUE")


def test_a_cubin_that_does_not_load_falls_back(x, monkeypatch):
    monkeypatch.setattr(mock_cuda.driver, "know", lambda cubin: cubin)
    assert_falls_back(x.to(torch.int16), "cuModuleLoadData failed with CUDA_ERROR_INVALID_IMAGE")


def test_a_failed_build_falls_back(x, monkeypatch):
    def fail(*_):
        raise BuildError("ptxas died")

    monkeypatch.setattr(pipeline, "building", fail)
    assert_falls_back(x[:7], "building it for the GPU raised BuildError: ptxas died")


def test_an_old_gpu_falls_back(x, monkeypatch):
    monkeypatch.setattr(mock_cuda.properties, "major", 7)
    assert_falls_back(x, "sm_70 GPU, and firesteel needs sm_80")


def test_an_amd_gpu_falls_back(x, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert_falls_back(x, "AMD GPU")


def test_the_interpreter_takes_no_cuda_tensors(x, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert_falls_back(x, "interpreter takes only tensors on the CPU")


def test_a_background_build_is_checked_too(x):
    fast = firesteel.compile(double, background=True)
    fast(x)
    fast.wait()
    variant, before = fast._variants[0].variant, len(mock_cuda.replays)
    assert variant.referee is not None
    assert fast(x).tolist() == double(x).tolist()
    assert variant.referee is None and len(mock_cuda.replays) > before


def test_another_current_device_gets_another_variant(x, monkeypatch):
    fast = firesteel.compile(double)
    fast(x)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    fast(x)
    assert [x.partition(" (")[0] for x in fast.report().recompiles] == ["the current GPU is 1, not 0"]

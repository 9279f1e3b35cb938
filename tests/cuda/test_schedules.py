"""Whichever schedule the tuner picks, a kernel means the same."""

from dataclasses import replace
from itertools import count

import pytest
import torch
import torch.nn.functional as F
from gpu_programs import program_named, tolerance
from plans import algorithms, graph_of
from support import assert_matches_eager

from firesteel.backends import backend_of
from firesteel.backends.gpu import GpuBackend
from firesteel.ir.target import LIBRARIES, TF32_CONV, TF32_MATMUL, gpu_target

WITH_LIBRARY = ["matmul", "linear", "batched_matmul", "matrix_vector"]
WITH_LIBRARY += ["conv_3x3", "conv_stem", "conv_strided", "conv_dilated"]


@pytest.fixture
def choose(monkeypatch, tmp_path):
    """Makes each kernel take `pick(its candidates)`, and returns a list that collects the choices."""
    folders = count()

    def use(pick):
        def schedule(_, problem):
            backend = GpuBackend(replace(problem.target, features=f"{problem.target.features},{LIBRARIES}"))
            chosen.append(pick(list(dict.fromkeys(backend.candidates(problem._replace(target=backend.target))))))
            assert backend.accepts(problem.kernel, chosen[-1])
            return chosen[-1]

        chosen = []
        monkeypatch.setenv("FIRESTEEL_CACHE_DIR", str(tmp_path / str(next(folders))))
        monkeypatch.setattr(GpuBackend, "default", schedule)
        return chosen

    return use


@pytest.mark.parametrize("name", ["map", "layer_norm", "column_sums", "linear", "conv_3x3", "causal_attention"])
def test_other_candidates_match_eager(name, device, choose):
    function, args = program_named(name, torch.float16, device)
    for at in range(1, 15, 1 if device.type == "cuda" else 4):
        chosen = choose(lambda options, at=at: options[at % len(options)])
        assert_matches_eager(function, *args, strict=False, **tolerance(torch.float16))
        assert chosen


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("name", WITH_LIBRARY)
def test_a_library_call_matches_eager_and_is_reported(name, dtype, device, choose):
    function, args = program_named(name, dtype, device)
    chosen = choose(lambda options: next((x for x in options if x.algorithm == "library"), options[0]))
    report = assert_matches_eager(function, *args, strict=False, **tolerance(dtype)).report()
    assert "library" in [schedule.algorithm for schedule in chosen]
    assert report.library_calls and not report.fallbacks


def test_a_filter_is_packed_only_if_its_channels_lie_apart(device):
    x = torch.randn(2, 16, 6, 6, device=device)
    for layout, packed in ((torch.contiguous_format, True), (torch.channels_last, False)):
        conv = torch.nn.Conv2d(16, 20, 3, padding=1).to(device, memory_format=layout)
        assert_matches_eager(conv, x)
        plan = backend_of(gpu_target(80)).plan(graph_of(conv.cpu(), x.cpu()))
        assert [schedule.packed for _, schedule in plan.kernels if schedule.algorithm == "products"] == [packed]


@pytest.mark.parametrize(
    ("dtype", "features", "expected"),
    [
        (torch.float16, [LIBRARIES], "products"),
        (torch.float32, [LIBRARIES, TF32_MATMUL], "library"),
        (torch.float32, [TF32_MATMUL], "products"),
        (torch.float32, [LIBRARIES, TF32_CONV], "library"),
        (torch.float32, [], "products"),
        (torch.float64, [LIBRARIES], "library"),
    ],
)
def test_a_library_is_the_default_only_where_the_template_has_no_tensor_cores(dtype, features, expected):
    x = torch.empty(1024, 1024, dtype=dtype)
    assert algorithms(backend_of(gpu_target(80, features)).plan(graph_of(F.linear, x, x.clone()))) == [expected]

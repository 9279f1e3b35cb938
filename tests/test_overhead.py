"""What a steady call may do, counted without a clock, and how it shows under `torch.profiler`."""

import sys

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import firesteel


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = torch.nn.Linear(16, 32), torch.nn.BatchNorm1d(32), torch.nn.Linear(32, 8)

    def forward(self, x):
        y = self.last(self.norm(self.first(x)).relu())
        return y, y.softmax(-1)


pytestmark = pytest.mark.usefixtures("no_grad")


def profiled(call):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        results = call()
    return recording.profiler.kineto_results.events(), results


@pytest.fixture(scope="module", params=[False, True], ids=["static", "dynamic"])
def steady(request):
    """A compiled model, and an input that it has a variant for. With symbolic sizes, its size is new."""
    fast = firesteel.compile(Net().eval(), dynamic=request.param, strict=True)
    fast(torch.randn(6, 16))
    return fast, torch.randn(5 if request.param else 6, 16)


def test_a_steady_call_runs_no_python_frame(steady):
    fast, x = steady
    frames = []
    sys.setprofile(lambda frame, event, _: frames.append(frame.f_code.co_name) if event == "call" else None)
    try:
        fast(x)
    finally:
        sys.setprofile(None)
    assert frames == []


def test_a_steady_call_runs_no_operator_and_allocates_only_its_outputs(steady):
    fast, x = steady
    events, results = profiled(lambda: fast(x))
    assert [event.name() for event in events if event.name() != "[memory]"] == ["firesteel: Net"]
    assert [event.nbytes() for event in events if event.name() == "[memory]"] == [y.nbytes for y in results]


def test_torch_compile_shows_as_a_range_too():
    torch.compiler.reset()
    fast, x = torch.compile(lambda x: x.sin() + 1, backend="firesteel"), torch.randn(8)
    fast(x)
    names = [event.name() for event in profiled(lambda: fast(x))[0]]
    assert sum(name.startswith("firesteel: ") for name in names) == 1


def test_the_range_holds_fallbacks_and_ends_when_a_call_raises():
    fast, x = firesteel.compile(lambda x, at: torch.linalg.qr(x).R[at]), torch.randn(4, 4)
    fast(x, torch.tensor([1]))

    def calls():
        with pytest.raises(IndexError):
            fast(x, torch.tensor([9]))
        x.cos()

    events = {event.name().partition(": ")[0]: event for event in profiled(calls)[0]}
    call, inside, after = events["firesteel"], events["aten::linalg_qr"], events["aten::cos"]
    assert call.start_ns() <= inside.start_ns() <= inside.end_ns() <= call.end_ns() <= after.start_ns()

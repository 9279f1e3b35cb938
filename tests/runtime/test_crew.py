import threading
from functools import partial

import pytest
import torch
from support import assert_matches_eager, threads

from firesteel.runtime.threads import run_jobs


def test_each_job_runs_once_with_pytorch_on_one_thread():
    seen = []
    with threads(2):
        run_jobs((partial(lambda at: seen.append((at, torch.get_num_threads())), at) for at in range(50)), 3)
        later = threading.Thread(target=lambda: seen.append((50, torch.get_num_threads())))
        later.start()
        later.join()
        assert torch.get_num_threads() == 2
    assert sorted(seen) == [*((at, 1) for at in range(50)), (50, 2)]


def test_an_error_is_raised_once_every_thread_has_ended():
    before = threading.active_count()
    with pytest.raises(ZeroDivisionError):
        run_jobs([lambda: 1 / 0] * 10, 2)
    assert threading.active_count() <= before


def test_the_caller_does_the_jobs_if_no_thread_starts(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    seen = []
    run_jobs([lambda: seen.append(threading.current_thread())], 2)
    assert seen == [threading.current_thread()]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_weights_that_are_packed_in_several_parts_match_eager(dtype):
    layers = torch.nn.Conv2d(130, 333, 3, padding=1), torch.nn.Flatten(), torch.nn.Linear(333 * 64, 203)
    tolerance = 1e-3 if dtype == torch.float32 else 5e-2
    model, x = torch.nn.Sequential(*layers).to(dtype), torch.randn(2, 130, 8, 8, dtype=dtype)
    assert_matches_eager(model, x, rtol=tolerance, atol=tolerance)

"""What a server does to a program: small stacks, many threads, forks, signals, and weights that are swapped under load.

Each case has a process of its own, since it would crash or hang one.
"""

import subprocess
import sys

import pytest

PRELUDE = """
import os, signal, sys, threading, time, torch, firesteel
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
torch.manual_seed(0)
torch.set_grad_enabled(False)
torch.set_num_threads(2)

def in_threads(*jobs):
    errors = []
    threading.excepthook = errors.append
    threads = [threading.Thread(target=torch.no_grad()(job)) for job in jobs]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    if errors:
        raise errors[0].exc_value

def thread_count():
    return len(os.listdir("/proc/self/task"))

def close(got, want):
    return torch.allclose(got, want, rtol=1e-3, atol=1e-3)
"""


def run(script, *arguments):
    command = [sys.executable, "-X", "faulthandler", "-c", PRELUDE + script, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]


def test_a_thread_with_a_small_stack_compiles_and_calls():
    run("""
def polynomial(x):
    y = x
    for at in range(300):
        y = (y * x + at / 300).sin()
    return y

cases = [
    (nn.Conv2d(64, 64, 3), torch.randn(1, 64, 56, 56)),
    (lambda x: scaled_dot_product_attention(x, x, x), torch.randn(1, 4, 512, 64)),
    (lambda x: x @ x.sin(), torch.randn(600, 600)),
    (polynomial, torch.rand(100)),
]

def work():
    for program, x in cases:
        assert close(firesteel.compile(program, strict=True)(x), program(x))

threading.stack_size(128 << 10)
in_threads(work)
""")


@pytest.mark.parametrize("rows", [40_000, 400], ids=["without the GIL", "with the GIL"])
def test_weights_may_be_swapped_while_other_threads_call(rows):
    run(
        """
rows = int(sys.argv[1])
model = nn.Sequential(nn.Embedding(rows, 256), nn.Linear(256, 4, bias=False))
model[0].weight.fill_(1), model[1].weight.fill_(1)
x = torch.randint(rows, (rows // 5,))
fast, swapping = firesteel.compile(model, (x,), strict=True), [True]
sys.setswitchinterval(1e-5)

def call():
    while swapping:
        assert fast(x).unique().tolist() in ([256], [512])

def swap():
    for step in range(60):
        model[0].weight.data = torch.full((rows, 256), 1.0 + step % 2)
        model[1].weight.data = torch.ones(4, 256)
        time.sleep(0.002)
    swapping.clear()

in_threads(call, call, swap)
""",
        rows,
    )


FORKING = """
if sys.argv[1] == "save":
    firesteel.compile(nn.Linear(1024, 1024), (torch.ones(64, 1024),)).save(sys.argv[2])
    sys.exit()
x, before = torch.zeros(1, 1024).repeat(16, 1), thread_count()
fast = firesteel.load(sys.argv[2])
time.sleep(0.1)  # a thread that has been joined may still be listed
assert thread_count() == before
for parent_calls in (False, True):
    x = x.new_ones(16, 1024).numpy().repeat(4, 0)
    x = torch.from_numpy(x)
    if parent_calls:
        want = fast(x)
    if not (child := os.fork()):
        signal.alarm(60)
        y = fast(x)
        used_threads = thread_count() == torch.get_num_threads() == 2
        os._exit(not (used_threads and torch.ones(1 << 22).sin().sum() > 0 and (not parent_calls or close(y, want))))
    assert os.waitpid(child, 0)[1] == 0
assert close(fast(x), want) and torch.get_num_threads() == 2
"""


def test_loading_starts_no_thread_and_a_forked_child_has_its_own(tmp_path):
    run(FORKING, "save", tmp_path / "program")
    run(FORKING, "load", tmp_path / "program")


@pytest.mark.parametrize("count", [1, 2])
def test_signals_are_answered_between_kernels(count):
    run(
        """
torch.set_num_threads(int(sys.argv[1]))
weight, calls = torch.eye(1024), []

def program(progress, x):
    calls.append(None)
    for _ in range(60):
        x = (x @ weight).clamp(-1, 1)
        progress.add_(x[0, 0])
    return x

progress, x = torch.zeros(()), torch.ones(1024, 1024)
fast = firesteel.compile(program, (progress, x), strict=True)

def under(handler):
    signal.signal(signal.SIGALRM, lambda *_: 0 < progress < 60 and handler())
    signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
    try:
        return fast(progress.zero_(), x)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)

for error in (KeyboardInterrupt, TimeoutError):
    def interrupt():
        signal.setitimer(signal.ITIMER_REAL, 0)
        raise error
    try:
        under(interrupt)
    except error:
        assert 0 < progress < 60 and not fast.report().eager_calls
    else:
        raise AssertionError("the call was not interrupted")
seen = []
assert torch.equal(under(lambda: seen.append(progress.item())), x) and progress == 60 and seen
""",
        count,
    )


def test_many_more_threads_than_cores_give_eagers_answers():
    run("""
model = nn.Sequential(nn.Conv2d(16, 32, 3), nn.GELU(), nn.Flatten(2), nn.LayerNorm(900), nn.Linear(900, 300))
x = torch.randn(4, 16, 32, 32)
want = model(x)
for count in (16, 64):
    torch.set_num_threads(count)
    fast = firesteel.compile(model, strict=True)
    assert all(close(fast(x), want) for _ in range(5))
""")


def test_a_recurrent_layer_gives_the_same_bits_on_any_number_of_threads():
    run("""
model, x = nn.LSTM(64, 256, 2), torch.randn(50, 8, 64)
fast = firesteel.compile(model, strict=True)
want = fast(x)[0]
assert close(want, model(x)[0])
for count in (1, 2, 3, 16, 64):
    torch.set_num_threads(count)
    assert all(torch.equal(fast(x)[0], want) for _ in range(5))
""")

"""Runs each engine in a process of its own, and has the processes take turns."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any, NamedTuple

from firesteel.bench.engines import SEARCHING
from firesteel.tune.database import Database

try:
    import psutil
except ImportError:  # a GPU's memory is measured without it
    psutil = None

_WORKER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "worker.py")
_SAMPLE_SECONDS = 0.025
_EXIT_SECONDS = 30


class Settings(NamedTuple):
    batch: int | None = None
    shape: tuple[int, ...] | None = None
    length: int | None = None
    dtype: str | None = None
    threads: int | None = None
    dynamic: bool = False
    tolerance: float | None = None
    turns: int = 15
    seconds: float = 1.5  # of timing, for each engine
    timeout: float = 900.0  # for any one step
    device: str | None = None  # None leaves the model where it is made
    generate: int | None = None  # to time `generate()` for this many tokens, instead of one call
    train: bool = False  # to time whole training steps


class EngineFailure(NamedTuple):
    status: str  # in the words of PyTorch's benchmarks
    reason: str


class EngineRunner:
    """One engine on one model. Between steps it is suspended, so its spinning threads cannot slow another.

    A step that fails sets `failure`, and later steps do nothing.
    """

    def __init__(
        self,
        model: str | None,
        engine: str,
        settings: Settings,
        cache: str,
        folder: str | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self.facts: dict[str, Any] = {}
        self.turns: list[dict[str, Any]] = []
        self.failure: EngineFailure | None = None
        self._job = settings._asdict() | {"model": model, "engine": engine, "cache": cache}
        self._timeout = settings.timeout
        self._peak = 0
        self._killed = False
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._pipe, theirs = Pipe()
        # The cache starts empty but the tuning database is kept, unless the engine is one that measures tuning.
        database = Database(os.path.join(cache, "tuning.sqlite") if engine in SEARCHING else None)
        private = {
            "FIRESTEEL_DATABASE": database.path,
            "TRITON_CACHE_DIR": os.path.join(cache, "triton"),
            "FIRESTEEL_CACHE_DIR": os.path.join(cache, "firesteel"),
            "TORCHINDUCTOR_CACHE_DIR": os.path.join(cache, "inductor"),
            "ORT_DISABLE_TELEMETRY": "1",
        }
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", _WORKER, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                cwd=folder,
                env={**os.environ, **(environment or {}), **private},
                process_group=0,
            )

    @property
    def latencies(self) -> list[float]:
        return [turn["seconds"] for turn in self.turns]

    def load(self) -> None:
        self.facts |= self._ask(self._job, "model_fail_to_load")

    def first_call(self, counting: bool = False) -> None:
        """Compile, run, and check the answer."""
        if first := self._ask(True, "fail_to_run", watching=self.facts.get("dev") == "cpu"):
            self.facts |= {"first_seconds": first["seconds"], "peak_bytes": self._peak or first["peak_bytes"]}
        self.facts |= self._ask(counting, "fail_to_run")
        if not self.failure and not self.facts["error"] <= self.facts["tolerance"]:
            reason = "differs from eager by {error:.1e}, and {tolerance:g} is allowed".format(**self.facts)
            self.failure = EngineFailure("fail_accuracy", reason)
            self._kill()

    def take_turn(self, seconds: float) -> None:
        if answer := self._ask(seconds, "fail_to_run"):
            self.turns.append(answer)

    def finish(self) -> None:
        """Let the process exit by itself, so that its cache is complete."""
        with suppress(OSError, subprocess.TimeoutExpired):
            self._signal(signal.SIGCONT)
            self._pipe.send(None)
            self._process.wait(_EXIT_SECONDS)
        self._kill()

    def close(self) -> None:
        self._kill()
        self._pipe.close()
        self._log.close()

    def _ask(self, request: object, status: str, watching: bool = False) -> dict[str, Any]:
        if self.failure:
            return {}
        self._signal(signal.SIGCONT)
        try:
            self._pipe.send(request)
            answer = self._receive(watching)
        except TimeoutError:
            status, answer = "timeout", {"failure": f"no answer in {self._timeout:g} s"}
        except (EOFError, OSError):
            answer = {"failure": self._death()}
        if "failure" in answer:
            self.failure = EngineFailure(status, answer["failure"][:300])
            self._kill()
            return {}
        self._signal(signal.SIGSTOP)
        return answer

    def _receive(self, watching: bool) -> dict[str, Any]:
        deadline = time.monotonic() + self._timeout
        while True:
            ready = self._pipe.poll(_SAMPLE_SECONDS if watching else 0.5)
            if watching:
                self._peak = max(self._peak, self._resident_bytes())
            if ready:
                return self._pipe.recv()
            if self._process.poll() is not None and not self._pipe.poll():
                raise EOFError
            if time.monotonic() > deadline:
                raise TimeoutError

    def _death(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        code = self._process.returncode or 0
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 1000))
        last = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        return ": ".join([f"the process died ({how})", *last])

    def _family(self) -> list["psutil.Process"]:
        if psutil and self._process.returncode is None:
            with suppress(psutil.Error):
                parent = psutil.Process(self._process.pid)
                return [parent, *parent.children(recursive=True)]
        return []

    def _resident_bytes(self) -> int:
        total = 0
        for member in self._family():
            with suppress(psutil.Error):
                total += member.memory_info().rss
        return total

    def _signal(self, number: int) -> None:
        if not self._killed:  # afterwards the pid may be reused
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)

    def _kill(self) -> None:
        family = self._family()  # some children lead groups of their own
        self._signal(signal.SIGKILL)
        for member in family:
            with suppress(psutil.Error):
                member.kill()
        self._killed = True
        self._process.wait()


def take_turns(runners: Sequence[EngineRunner], settings: Settings) -> None:
    """Every other round runs backwards, so that a drift in the machine's speed favours nobody."""
    for turn in range(settings.turns):
        for runner in runners[:: -1 if turn % 2 else 1]:
            runner.take_turn(settings.seconds / settings.turns)

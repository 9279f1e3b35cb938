"""Measures trials in a process of its own, which is kept until a candidate ends it."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, Pipe

from firesteel.build import cache
from firesteel.errors import FiresteelError
from firesteel.tune.builder import Built, build
from firesteel.tune.trials import Outcome, Trial

ROUNDS, CAREFUL_ROUNDS = 5, 15
_BOOT = "import sys; sys.path[:] = sys.argv[2:]; from firesteel.tune.{} import main; main(int(sys.argv[1]), {})"
_SILENCE_SECONDS = 600  # a kernel that spins ends its process far sooner; this is for one that sleeps


class Runner:
    """`hang_seconds` is the CPU time that each thread may spend in one run of a kernel.

    With a `device`, it times a GPU's kernels there: "cuda:0", say, or "cpu" for Triton's interpreter.
    """

    def __init__(self, hang_seconds: float = 20.0, device: str | None = None) -> None:
        self._boot = _BOOT.format("gpu_timing", repr(device)) if device else _BOOT.format("timing", "")
        self._hang_seconds = hang_seconds
        self._process: subprocess.Popen[bytes] | None = None
        self._channel: Connection
        self._ready = False

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def start(self) -> None:
        """Return at once, so that the process can load PyTorch beside a build."""
        if self._process is not None and self._process.poll() is None:
            return
        self.close()
        self._channel, theirs = Pipe()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        home = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
        with theirs:
            command = [sys.executable, "-c", self._boot, str(theirs.fileno()), *filter(None, sys.path), home]
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stderr=self._errors, pass_fds=[theirs.fileno()]
            )

    def run(self, trials: Sequence[Trial], images: Sequence[Built]) -> list[Outcome]:
        return list(self.each(trials, images))

    def each(self, trials: Sequence[Trial], images: Sequence[Built]) -> Iterator[Outcome]:
        for trial, built in zip(trials, images, strict=True):
            yield _unbuildable(built) or self._ask([trial], [built], ROUNDS)[0]

    def compare(self, trials: Sequence[Trial], images: Sequence[Built]) -> list[Outcome]:
        """Time trials of one kernel and one reference in turn with each other."""
        outcomes = [_unbuildable(built) for built in images]
        usable = [at for at, outcome in enumerate(outcomes) if outcome is None]
        timed = (
            self._ask([trials[at] for at in usable], [images[at] for at in usable], CAREFUL_ROUNDS) if usable else []
        )
        if len(usable) > 1 and self._process is None:  # rerun singly to find which one killed the process
            timed = [self._ask([trials[at]], [images[at]], CAREFUL_ROUNDS)[0] for at in usable]
        return [outcome or timed.pop(0) for outcome in outcomes]

    def close(self) -> None:
        process, self._process, self._ready = self._process, None, False
        if process is not None:
            process.kill()
            process.wait()
            self._channel.close()
            self._errors.close()

    def _ask(self, trials: Sequence[Trial], images: Sequence[Built], rounds: int) -> list[Outcome]:
        self.start()
        request = {"trials": [trial.to_json() for trial in trials], "rounds": rounds, "limit": self._hang_seconds}
        code = [image for image in (images[0].reference, *(built.candidate for built in images)) if image]
        try:
            if not self._ready:
                self._receive()
                self._ready = True
            self._channel.send_bytes(json.dumps(request).encode() + b"\n" + cache.pack(code))
            return [Outcome.from_json(text) for text in json.loads(self._receive())]
        except (EOFError, OSError) as error:
            started, outcome = self._ready, self._cause_of_death(isinstance(error, TimeoutError))
            self.close()
            if not started:
                raise FiresteelError(f"The process that times kernels did not start: {outcome.message}") from None
            return [outcome] * len(trials)
        except BaseException:
            self.close()  # its answer would be taken for that of the next question
            raise

    def _receive(self) -> bytes:
        if not self._channel.poll(_SILENCE_SECONDS):
            raise TimeoutError
        return self._channel.recv_bytes()

    def _cause_of_death(self, silent: bool) -> Outcome:
        assert self._process is not None
        if silent or (status := self._process.wait()) == -signal.SIGPROF:
            return Outcome(
                None, "hung", f"it ran for more than {_SILENCE_SECONDS if silent else self._hang_seconds:g} s"
            )
        self._errors.seek(0)
        cause = f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exit status {status}"
        return Outcome(None, "crashed", f"{cause}\n{self._errors.read()[-2000:].decode(errors='replace')}".strip())


class LocalExecutor:
    """Builds a whole batch and only then times it, so that no build shares the cores with a measurement."""

    def __init__(self, device: str | None = None) -> None:
        self.runner = Runner(device=device)

    def measure(self, trials: Sequence[Trial]) -> Iterator[tuple[Trial, Outcome]]:
        if trials:
            self.runner.start()
            yield from zip(trials, self.runner.each(trials, build(trials)), strict=True)

    def compare(self, trials: Sequence[Trial]) -> list[Outcome]:
        return self.runner.compare(trials, build(trials))

    def close(self) -> None:
        self.runner.close()


def _unbuildable(built: Built) -> Outcome | None:
    return Outcome(None, "unbuildable", built.error[-2000:]) if built.candidate is None else None

"""One worker process, as its parent sees it."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from typing import Any

_PACKAGE_HOME = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_BOOT = "import gc, sys; gc.disable(); sys.path += sys.argv[2:]\n{}\n"
_BOOT += "from firesteel.backends.worker import main; main(int(sys.argv[1]))"


class WorkerLost(Exception):
    """The worker gave no answer. The message completes "the worker ..."."""


class Worker:
    """A fresh interpreter that knows nothing of the user's script. `setup` is Python for it to run first."""

    def __init__(self, setup: str = "") -> None:
        self.jobs_done = 0
        self.resident_bytes = 0
        # With -S and -P, start-up runs no site hooks and the working directory shadows no module.
        flags = ["-S", "-P", *(["-B"] if sys.dont_write_bytecode else [])]
        path = [_PACKAGE_HOME, *_search_path()]
        self._channel, theirs = socket.socketpair()
        self._errors, their_errors = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        try:
            theirs.setblocking(True)
            self._process = subprocess.Popen(
                [sys.executable or "python3", *flags, "-c", _BOOT.format(setup), str(os.getpid()), *path],
                stdin=theirs.fileno(),
                stderr=their_errors,
                env=_environment(),
            )
        except BaseException:
            self._close_files()
            raise
        finally:
            theirs.close()
            os.close(their_errors)
        self.pid = self._process.pid

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, job: str, seconds: float) -> dict[str, Any]:
        received = bytearray()
        try:
            self._channel.settimeout(seconds)
            self._channel.sendall(job.encode() + b"\n", socket.MSG_NOSIGNAL)
            while not received.endswith(b"\n"):
                if not (part := self._channel.recv(1 << 18)):
                    raise ConnectionResetError
                received += part
        except TimeoutError:
            raise WorkerLost(f"gave no answer in {seconds:g} s") from None
        except OSError:
            raise WorkerLost(self._cause_of_death()) from None
        answer: dict[str, Any] = json.loads(received)
        self.jobs_done += 1
        self.resident_bytes = answer["resident"]
        return answer

    def signal(self, number: int) -> None:
        self._process.send_signal(number)

    def kill(self) -> None:
        """End the process. Any thread may call this, and a waiting `ask` then fails."""
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        self.kill()
        self._close_files()

    def disown(self) -> None:
        """In a forked child: let go of the parent's worker without disturbing it."""
        self._process.returncode = 0
        self._close_files()

    def _close_files(self) -> None:
        self._channel.close()
        errors, self._errors = self._errors, -1
        if errors >= 0:
            os.close(errors)

    def _cause_of_death(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self.kill()
        status, output = self._process.returncode, b""
        with suppress(OSError):
            output = os.read(self._errors, 1 << 16)
        cause = f"exited with status {status}"
        if status < 0:
            cause = f"was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"{cause}, and wrote:\n{output[-2000:].decode(errors='replace').strip()}" if output else cause


def _environment() -> dict[str, str]:
    """Of Python's own variables, only those that locate it. The fixed hash seed makes builds repeatable."""
    kept = ("PYTHONHOME", "PYTHONPLATLIBDIR", "PYTHONPYCACHEPREFIX")
    inherited = {name: value for name, value in os.environ.items() if name in kept or not name.startswith("PYTHON")}
    inherited.pop("TRITON_INTERPRET", None)  # a job's target says whether to compile
    return inherited | {"PYTHONHASHSEED": "0"}


def _search_path() -> list[str]:
    """Where a worker finds llvmlite and Triton. The rest of the user's path stays out, and can shadow nothing."""
    from importlib.util import find_spec

    specs = [find_spec(name) for name in ("llvmlite", "triton")]
    return list(dict.fromkeys(os.path.dirname(os.path.dirname(spec.origin)) for spec in specs if spec and spec.origin))

"""The client of a compile server. Whatever goes wrong here only means that the jobs are built locally."""

import http.client
import json
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing
from urllib.parse import urlsplit

from firesteel.build import protocol
from firesteel.ir.image import Image

DEFAULT_SECONDS = 30.0
CONNECT_SECONDS = 2.0
REST_SECONDS = 60.0  # how long to avoid a server after it fails

_TICK_SECONDS = 0.1
_ANSWER_BYTES = 256 << 20
_failed_at: dict[str, float] = {}
_warned: set[str] = set()


class _Refused(Exception):
    pass


def ask(server: str, jobs: list[str]) -> "Request | None":
    """Start to fetch the images of `jobs`, unless `server` has just failed."""
    resting = server in _failed_at and time.monotonic() < _failed_at[server] + REST_SECONDS
    return None if resting else Request(server, jobs)


class Request:
    """Jobs on their way to a server and back, on a thread of their own."""

    def __init__(self, server: str, jobs: list[str]) -> None:
        self._server, self._jobs, self._seconds = server, jobs, _patience()
        self._deadline = time.monotonic() + self._seconds
        self._results: dict[str, Image | str] = {}
        self._failure = ""
        self._wanted = True
        self._thread = threading.Thread(target=self._run, name="firesteel-remote", daemon=True)
        self._thread.start()

    def images(self, progress: Callable[[int, int], None]) -> dict[str, Image]:
        """Wait for the server, and return what it has built."""
        try:
            self._thread.join(_TICK_SECONDS)
            while self._thread.is_alive() and time.monotonic() < self._deadline:
                progress(len(self._results), len(self._jobs))
                self._thread.join(_TICK_SECONDS)
        finally:
            self.cancel()
        results = dict(self._results)
        if len(results) < len(self._jobs):
            _failed_at[self._server] = time.monotonic()
            self._warn(self._failure or f"gave no answer in {self._seconds:g} s")
        elif errors := [result for result in results.values() if isinstance(result, str)]:
            self._warn(f"did not build a kernel ({errors[0]:.300})")
        return {job: result for job, result in results.items() if isinstance(result, Image)}

    def cancel(self) -> None:
        """Send nothing more."""
        self._wanted = False

    def _warn(self, cause: str) -> None:
        if self._server not in _warned:
            _warned.add(self._server)
            message = f"The compile server at {self._server} {cause}, so firesteel builds locally."
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _run(self) -> None:
        try:
            for jobs in _portions(self._jobs):
                if self._wanted:
                    self._results.update(zip(jobs, _post(self._server, jobs, self._seconds), strict=True))
        except _Refused as refusal:
            self._failure = str(refusal)
        except (OSError, http.client.HTTPException) as error:
            self._failure = f"gave no answer ({error})"
        except Exception as error:  # anything may be listening there
            self._failure = f"gave an answer that makes no sense ({error!r:.200})"


def _patience() -> float:
    text = os.environ.get("FIRESTEEL_SERVER_SECONDS") or str(DEFAULT_SECONDS)
    if not text.replace(".", "", 1).isdecimal() or not float(text):
        raise ValueError(f"FIRESTEEL_SERVER_SECONDS={text} is not valid. Give a positive number of seconds.")
    return float(text)


def _portions(jobs: list[str]) -> Iterator[list[str]]:
    """As few requests as the server's limits allow."""
    portion: list[str] = []
    size = 0
    for job in jobs:
        if portion and (len(portion) == protocol.REQUEST_JOBS or size + len(job) > protocol.REQUEST_BYTES):
            yield portion
            portion, size = [], 0
        portion.append(job)
        size += len(job) + 1
    yield portion


def _post(server: str, jobs: list[str], seconds: float) -> list[Image | str]:
    """`http.client` follows no redirect and no proxy setting, so the token goes to `server` alone."""
    kinds = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}
    address = urlsplit(server if "://" in server else f"http://{server}")
    if address.scheme not in kinds or not address.hostname:
        raise _Refused("is no http or https address")
    headers = {"Content-Type": "application/x-ndjson", protocol.VERSION_HEADER: protocol.version()}
    if token := os.environ.get("FIRESTEEL_SERVER_TOKEN", "").strip():
        if not (token.isascii() and token.isprintable()):  # http.client's own error would show the token
            raise _Refused("cannot be sent a token that is not printable ASCII")
        headers["Authorization"] = f"Bearer {token}"
    with closing(kinds[address.scheme](address.netloc, timeout=min(CONNECT_SECONDS, seconds))) as connection:
        connection.connect()
        connection.sock.settimeout(seconds)
        connection.request("POST", address.path.rstrip("/") + protocol.BUILD_PATH, "\n".join(jobs).encode(), headers)
        with connection.getresponse() as response:
            body = response.read(_ANSWER_BYTES if response.length is None else min(response.length, _ANSWER_BYTES))
    if response.status != 200:
        is_ours = response.headers.get_content_type() == "application/json"
        reason = str(json.loads(body).get("error")) if is_ours else response.reason
        raise _Refused(f"refused ({response.status}: {reason:.300})")
    if response.getheader(protocol.VERSION_HEADER) != protocol.version():
        raise _Refused("is not this version of firesteel")
    results = [protocol.decode_result(result) for result in json.loads(body)["results"]]
    if len(results) != len(jobs):
        raise ValueError(f"{len(results)} results for {len(jobs)} jobs")
    return results

"""A server's limits, and the error with which it refuses a request."""

from typing import NamedTuple


class ServerLimits(NamedTuple):
    workers: int
    queue: int = 2048  # distinct jobs, waiting or running
    seconds: float = 60.0  # to answer a request
    upload_seconds: float = 10.0
    requests: int = 64  # at once
    worker_bytes: int = 4 << 30  # of address space


class HttpRefusal(Exception):
    """A whole request is turned down. `reason` labels it in the metrics."""

    def __init__(self, status: int, reason: str, message: str) -> None:
        super().__init__(message)
        self.status, self.reason = status, reason

"""The server's routes. A request meets the cheapest checks first."""

import asyncio
import hmac
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from firesteel.build import protocol
from firesteel.build.server.builds import Builds
from firesteel.build.server.limits import HttpRefusal, ServerLimits
from firesteel.build.server.listening import is_loopback

_QUIET_SECONDS = 1.0  # with no request, before memory is given back


def application(limits: ServerLimits, token: str = "") -> Starlette:
    service = _Service(limits, token)
    routes = [
        Route(protocol.BUILD_PATH, service.build, methods=["POST"]),
        Route("/health", service.health),
        Route("/metrics", service.metrics),
    ]
    return Starlette(routes=routes, exception_handlers={HttpRefusal: service.refuse}, lifespan=service.lifespan)


class _Service:
    def __init__(self, limits: ServerLimits, token: str) -> None:
        self._limits, self._token, self._version = limits, token, protocol.version()
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._refusals = Counter("firesteel_refusals", "Requests turned down.", ["reason"], registry=registry)
        self._seconds = Histogram("firesteel_request_seconds", "Time to answer a build request.", registry=registry)
        self._builds = Builds(limits, registry)
        self._requests = 0
        self._tidying: asyncio.TimerHandle | None = None

    @asynccontextmanager
    async def lifespan(self, app: Starlette) -> AsyncIterator[None]:
        try:
            yield
        finally:
            self._builds.stop()

    async def health(self, request: Request) -> Response:
        return JSONResponse({"status": "ok", "version": self._version})

    async def metrics(self, request: Request) -> Response:
        self._authorize(request)
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)

    async def build(self, request: Request) -> Response:
        self._authorize(request)
        if request.headers.get(protocol.VERSION_HEADER) != self._version:
            raise HttpRefusal(
                409, "version", f"the server runs another version of firesteel or llvmlite, {self._version}"
            )
        async with self._turn():
            jobs = await self._jobs(request)
            try:
                async with asyncio.timeout(self._limits.seconds):
                    results = await self._builds.results(jobs, request.is_disconnected)
            except TimeoutError:
                raise HttpRefusal(504, "time", f"a request may take at most {self._limits.seconds:g} s") from None
            answer = {"results": [protocol.encode_result(result) for result in results]}
            return JSONResponse(answer, headers={protocol.VERSION_HEADER: self._version})

    async def refuse(self, request: Request, refusal: Exception) -> Response:
        assert isinstance(refusal, HttpRefusal)
        self._refusals.labels(refusal.reason).inc()
        headers = {"WWW-Authenticate": "Bearer"} if refusal.status == 401 else None
        return JSONResponse({"error": str(refusal)}, refusal.status, headers)

    def _authorize(self, request: Request) -> None:
        if self._token:
            given = request.headers.get("Authorization", "")
            if not hmac.compare_digest(given.encode(), f"Bearer {self._token}".encode()):
                raise HttpRefusal(401, "token", "the token is missing or wrong; set FIRESTEEL_SERVER_TOKEN")
        elif not is_loopback(request.url.hostname or ""):  # a web page can point its own name at this machine
            raise HttpRefusal(403, "host", "a server with no token answers only to localhost or a loopback address")

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        if self._requests >= self._limits.requests:
            raise HttpRefusal(503, "requests", f"at most {self._limits.requests} requests are served at once")
        self._requests += 1
        if self._tidying:
            self._tidying.cancel()
        try:
            with self._seconds.time():
                yield
        finally:
            self._requests -= 1
            if not self._requests:
                self._tidying = asyncio.get_running_loop().call_later(_QUIET_SECONDS, self._builds.give_memory_back)

    async def _jobs(self, request: Request) -> list[str]:
        body = bytearray()
        _check_size(int(request.headers.get("Content-Length", 0)))
        try:
            async with asyncio.timeout(self._limits.upload_seconds):
                async for part in request.stream():
                    _check_size(len(body) + len(part))
                    body += part
        except (TimeoutError, ClientDisconnect):
            raise HttpRefusal(
                408, "upload", f"a request must arrive within {self._limits.upload_seconds:g} s"
            ) from None
        if not body or not body.isascii():
            raise HttpRefusal(400, "format", "a request is ASCII text, with one job a line")
        jobs = body.decode().removesuffix("\n").split("\n", protocol.REQUEST_JOBS)
        if len(jobs) > protocol.REQUEST_JOBS:
            raise HttpRefusal(413, "size", f"a request holds at most {protocol.REQUEST_JOBS} jobs")
        return jobs


def _check_size(size: int) -> None:
    if size > protocol.REQUEST_BYTES:
        raise HttpRefusal(413, "size", f"a request holds at most {protocol.REQUEST_BYTES} bytes")

"""HTTP on uvicorn, with the limits that uvicorn lacks: on bodies, headers and slow clients."""

import asyncio
import contextlib
import socket
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

import cramjam
import httptools
import uvicorn
from uvicorn.protocols.http.flow_control import HIGH_WATER_LIMIT
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from unflow.errors import Error
from unflow.serving import access
from unflow.serving.core import Core
from unflow.serving.settings import Settings

Headers: TypeAlias = tuple[tuple[bytes, bytes], ...]
Reply: TypeAlias = tuple[int, Headers, bytes]

TEXT: Headers = ((b"content-type", b"text/plain; charset=utf-8"), (b"x-content-type-options", b"nosniff"))
JSON: Headers = ((b"content-type", b"application/json"),)

BACKLOG = 2048
_MAX_HEAD_BYTES = 64 << 10
_MAX_PIPELINED = 256
_SMALL_BODY_DIGITS = 4
_MIN_BYTES_PER_SECOND = 16 << 10
_IDLE_SECONDS = 900  # Longer than load balancers keep an idle connection, so that they close it first.


class TooLarge(Error):
    """HTTP 413."""

    code = "RESOURCE_EXHAUSTED"

    def __init__(self, what: str, limit: int) -> None:
        super().__init__(f"{what} is over the limit of {limit:,} bytes")


def unpack(decompress: Any, body: bytes, limit: int) -> bytes:
    """Raises cramjam.DecompressionError if the body is not of that kind."""
    try:
        return bytes(decompress(body, max_output_size=limit))
    except cramjam.OutputLimitExceededError:
        raise TooLarge("the unpacked request", limit) from None


class Request:
    __slots__ = ("_core", "_receive", "held", "scope")

    def __init__(self, core: Core, scope: dict[str, Any], receive: Callable[[], Awaitable[Any]]) -> None:
        self._core, self.scope, self._receive = core, scope, receive
        self.held = 0

    def header(self, name: bytes) -> bytes:
        for key, value in self.scope["headers"]:
            if key == name:
                return value
        return b""

    def check_token(self) -> None:
        if token := self._core.settings.token:
            access.check_token(token, self.header(b"authorization"))

    async def read(self, model: str, choice: int | str | None = None) -> bytes:
        """The body of a request for a model. A large one is not read if it would only be refused."""
        core, chunks = self._core, []
        limit, declared = core.settings.max_request_bytes, self.header(b"content-length")
        if not 0 < len(declared) <= _SMALL_BODY_DIGITS:
            if int(declared or 0) > limit:
                raise TooLarge("the request", limit)
            core.admit(core.catalog.find(model, choice))
        while True:
            message = await self._receive()
            if "body" not in message:
                raise Error("the client left", code="CANCELLED")
            chunk = message["body"]
            chunks.append(chunk)
            self.held += len(chunk)
            core.hold(len(chunk))
            if self.held > limit:
                raise TooLarge("the request", limit)
            if not message["more_body"]:
                return b"".join(chunks)


class _Connection(HttpToolsProtocol):
    """Leaves all time limits to `check_pace`, which costs a request nothing.

    This builds on uvicorn's inner workings, so pyproject.toml pins its minor version.
    """

    _task: asyncio.Task[None] | None = None
    _head_bytes = 0
    _received = 0
    _unread = 0
    _seconds_behind = 0.0
    _seconds_idle = 0.0

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        try:
            try:
                self.parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                self._restart_without_upgrade(data[upgrade.args[0] :])
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.send_400_response("The request is not valid HTTP.")
            return
        if self.flow.read_paused and not self.pipeline and not self.cycle.more_body:
            self.flow.resume_reading()  # Or we would not hear of it if the client leaves.
        if len(self.pipeline) > _MAX_PIPELINED:
            self.transport.abort()
        elif self.cycle is None or self.cycle.scope is not self.scope:
            # Data in which a head begins may be mostly the body before it, so count no more than half.
            self._head_bytes += min(len(data), _MAX_HEAD_BYTES // 2)
            if self._head_bytes > _MAX_HEAD_BYTES:
                self.send_400_response("The request's headers are too large.")

    def on_body(self, body: bytes) -> None:
        """Uvicorn would copy a large piece into its bytearray, and out again."""
        cycle: Any = self.cycle
        if len(body) > HIGH_WATER_LIMIT and not cycle.body:
            cycle.body = b""
        elif type(cycle.body) is bytes:
            cycle.body = bytearray(cycle.body)
        HttpToolsProtocol.on_body(self, body)

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._task = self.loop.create_task(cycle.run_asgi(app))

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._task:
            self._task.cancel()  # Frees its place in the queue.

    def _should_upgrade(self) -> bool:
        return True  # So that uvicorn starts nothing for a request that offers to.

    def _restart_without_upgrade(self, rest: bytes) -> None:
        """Java's HttpClient offers HTTP/2 with each request, and the parser would drop the body."""
        lines = [b"%s %s HTTP/1.1" % (self.parser.get_method(), self.url)]
        lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.parser.feed_data(b"\r\n".join([*lines, b"", rest]))

    def on_response_complete(self) -> None:
        self._head_bytes, self._seconds_behind, self._seconds_idle = 0, 0.0, 0.0
        if self.pipeline or self.flow.read_paused:
            super().on_response_complete()
            self._unset_keepalive_if_required()

    def check_pace(self, seconds: float, limit: float) -> None:
        """Drop a client that is `limit` seconds behind the least pace, in sending or in reading."""
        unread, cycle = self.transport.get_write_buffer_size(), self.cycle
        moved = self._received + abs(self._unread - unread)
        self._received, self._unread = 0, unread
        answering = cycle is not None and not cycle.response_complete
        if answering:
            sending = cycle.more_body and not self.pipeline
        else:
            sending = cycle is None or cycle.scope is not self.scope
        if unread or sending:
            self._seconds_behind = max(0.0, self._seconds_behind + seconds - moved / _MIN_BYTES_PER_SECOND)
            if self._seconds_behind > limit:
                self.transport.abort()
        elif not answering:
            self._seconds_idle += seconds
            if self._seconds_idle > _IDLE_SECONDS:
                self.transport.close()


class Server(uvicorn.Server):
    def __init__(self, app: Any, settings: Settings) -> None:
        tls = settings.http_tls
        config = uvicorn.Config(
            app,
            http=_Connection,
            interface="asgi3",
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=BACKLOG,
            ssl_context_factory=(lambda *_: access.ssl_context(tls)) if tls else None,
        )
        super().__init__(config)
        self._client_timeout = settings.client_timeout
        self._last_check = time.monotonic()

    def capture_signals(self) -> Any:
        return contextlib.nullcontext()

    async def on_tick(self, counter: int) -> bool:
        if counter % 5 == 0:
            now = time.monotonic()
            for connection in list(self.server_state.connections):
                assert isinstance(connection, _Connection)
                connection.check_pace(now - self._last_check, self._client_timeout)
            self._last_check = now
        return await super().on_tick(counter)


def bind(host: str, port: int) -> socket.socket:
    """A socket that refuses connections until it is told to listen."""
    bound = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        bound.bind((host, port))
    except OSError as error:
        bound.close()
        raise Error(f"cannot listen on {address(host, port)}: {error.strerror}", code="UNAVAILABLE") from None
    return bound


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

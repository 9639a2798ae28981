"""HTTP/1.1 connections on httptools' parser, with limits on headers and on slow clients."""

import asyncio
import contextlib
import socket
from collections import deque
from typing import Any

import httptools

from unflow._process import giving_way
from unflow.serving.logs import as_error
from unflow.serving.protocols import access, asgi
from unflow.serving.protocols.asgi import RequestCycle
from unflow.serving.settings import Settings

BACKLOG = 2048
_CLOSE = (b"connection", b"close")
_MAX_HEAD_BYTES = 64 << 10
_LARGE_HEAD = 431, "The request's headers are too large."
_MAX_BUFFERED_BYTES = 256 << 10
_MAX_PIPELINED = 256
_MIN_BYTES_PER_SECOND = 16 << 10
_COPIED_BYTES = 16 << 10
_PACE_SECONDS = 0.5
_IDLE_SECONDS = 900  # Longer than load balancers keep an idle connection, so that they close it first.
_LAST_REQUEST_SECONDS = 1
_PROMPT_END_SECONDS, _HALF_CLOSED_SECONDS = 0.1, 1


class _Connection(asyncio.Protocol):
    """One HTTP connection. Its time limits are all in `check_pace`, so that a request sets no timer.

    The parser calls the methods whose names start with `on_`.
    """

    transport: asyncio.Transport

    def __init__(self, server: "Server") -> None:
        self._server, self._loop = server, asyncio.get_running_loop()
        self._parser: Any = httptools.HttpRequestParser(self)
        self._url, self._expects = b"", False
        self._headers: list[tuple[bytes, bytes]] = []
        self._arriving: RequestCycle | None = None
        self._unanswered: deque[RequestCycle] = deque()
        self._task: asyncio.Task[None] | None = None
        """The application at work on the first unanswered request."""
        self._has_begun = self._is_mid_request = self._is_read_paused = self._is_write_paused = False
        self.has_pipelined = self.is_retiring = self._is_lingering = False
        self._refusal: tuple[int, str] | None = None
        """The reply to a faulty request, which waits for the replies to those before it."""
        self.received_at = 0.0
        self._head_bytes = 0
        """The bytes since the last piece of a body: headers, trailers or a chunk's extensions."""
        self._received = self._unread = 0
        self._seconds_behind = self._seconds_idle = 0.0

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        self._client = (transport.get_extra_info("peername") or ())[:2] or None
        self._server.connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.connections.discard(self)
        if self._task:
            self._task.cancel()  # Frees its place in the queue.
        # Each refers back to this connection, so their bodies would wait for a garbage collection.
        self._task = self._arriving = self._parser = None
        self._unanswered.clear()

    def data_received(self, data: bytes) -> None:
        giving_way.note_arrival()
        size = len(data)
        self._received += size
        self.received_at = self._loop.time()
        # Data in which a head begins may be mostly the requests before it, so count no more than half.
        self._head_bytes += size if size < _MAX_HEAD_BYTES // 2 else _MAX_HEAD_BYTES // 2
        try:
            while True:
                try:
                    self._parser.feed_data(data)
                    break
                except httptools.HttpParserUpgrade as upgrade:
                    data = self._without_upgrade() + data[upgrade.args[0] :]
        except httptools.HttpParserError:
            self._refuse_latest(400, "The request is not valid HTTP.")
            return
        if self._head_bytes > _MAX_HEAD_BYTES:
            self._refuse_latest(*_LARGE_HEAD)
        elif len(self._unanswered) > 1 or (self._arriving and self._arriving.buffered > _MAX_BUFFERED_BYTES):
            self._pause_reading()
        elif self._is_read_paused:
            self.resume_reading()

    def _without_upgrade(self) -> bytes:
        """The head again, without the Upgrade that Java sends: httptools would drop the body."""
        lines = [
            b"%s %s HTTP/%s"
            % (self._parser.get_method(), self._url, self._parser.get_http_version().encode())
        ]
        lines += [b"%s: %s" % header for header in self._headers if header[0] != b"upgrade"]
        if len(lines) > len(self._headers):  # It is CONNECT, or HTTP/2's preface.
            raise httptools.HttpParserError
        self._parser = httptools.HttpRequestParser(self)
        return b"\r\n".join([*lines, b"\r\n"])

    def on_message_begin(self) -> None:
        if len(self._unanswered) >= _MAX_PIPELINED:
            self._refusal = 429, "Too many requests were sent without waiting for a reply."
            raise httptools.HttpParserError
        self._url, self._headers, self._expects = b"", [], False
        self._has_begun = self._is_mid_request = True

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._arriving is None:  # Otherwise it is a trailer.
            self._headers.append((name := name.lower(), value := value.rstrip()))
            if name == b"expect":
                self._expects = value.lower() == b"100-continue"

    def on_headers_complete(self) -> None:
        parser = self._parser
        if parser.should_upgrade():
            return
        if self._head_bytes >= _MAX_HEAD_BYTES // 2 and self._head_size() > _MAX_HEAD_BYTES:
            self._refusal = _LARGE_HEAD
            raise httptools.HttpParserError
        path, raw_path, query = asgi.target(self._url)
        version = parser.get_http_version()
        scope = {
            "type": "http",
            "http_version": version,
            "scheme": self._server.scheme,
            "client": self._client,
            "method": parser.get_method().decode(),
            "path": path,
            "raw_path": raw_path,
            "query_string": query,
            "headers": self._headers,
        }
        is_current = version == "1.1"
        self._arriving = RequestCycle(
            self, scope, is_current and parser.should_keep_alive(), is_current and self._expects
        )
        self._unanswered.append(self._arriving)
        if self._task:
            self.has_pipelined = True
        else:
            self._start_next()

    def _head_size(self) -> int:
        return len(self._url) + sum(len(name) + len(value) for name, value in self._headers)

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        if self._arriving:
            self._arriving.add(body)

    def on_message_complete(self) -> None:
        if self._arriving:
            self._arriving.end()
        self._arriving, self._is_mid_request = None, False
        if self._is_lingering:
            self.transport.close()

    def _start_next(self) -> None:
        if self._unanswered and not (self._task or self._is_write_paused or self.transport.is_closing()):
            self._task = self._loop.create_task(self._answer(self._unanswered[0]))

    async def _answer(self, cycle: RequestCycle) -> None:
        try:
            await self._server.application(cycle.scope, cycle.receive, cycle.send)
        except Exception as exception:
            self._refuse(500, f"The server failed: {as_error(exception).code}.")

    def reply(self, cycle: RequestCycle, body: bytes) -> None:
        transport, headers = self.transport, cycle.headers
        if transport.is_closing():
            return
        # If the body was not asked for, nothing tells whether it or the next request will come.
        is_unasked = cycle.more_body and cycle.expects_continue
        if is_last := self.is_retiring or is_unasked or not cycle.keep_alive:
            headers = (*headers, _CLOSE)
        head = asgi.head(cycle.status, headers)
        if len(body) < _COPIED_BYTES:
            transport.write(head + body)
        else:
            transport.writelines((head, body))
        self._unanswered.popleft()
        self._task, self._head_bytes, self._seconds_behind, self._seconds_idle = None, 0, 0.0, 0.0
        if is_last:
            self._unanswered.clear()
            if cycle.more_body and not is_unasked:
                self._linger()
            else:
                transport.close()
        elif self._refusal and not self._unanswered:
            self._refuse(*self._refusal)
        elif self._unanswered or self._is_read_paused:
            self._start_next()
            self.resume_reading()

    def _linger(self) -> None:
        """Close after the rest of a refused body. Sooner, a reset would keep the client from the reply."""
        self._is_lingering = True
        self._loop.call_later(self._server.patience, self.transport.close)
        self.resume_reading()

    def _pause_reading(self) -> None:
        if not self._is_read_paused and not self.transport.is_closing():
            self._is_read_paused = True
            self.transport.pause_reading()

    def resume_reading(self) -> None:
        if (
            self._is_read_paused
            and len(self._unanswered) <= 1
            and not (self._refusal or self.transport.is_closing())
        ):
            # A half-close that comes now may have been sent right after the request.
            self._is_read_paused, self.received_at = False, self._loop.time()
            self.transport.resume_reading()

    def pause_writing(self) -> None:
        self._is_write_paused = True

    def resume_writing(self) -> None:
        self._is_write_paused = False
        self._start_next()

    def eof_received(self) -> Any:
        """Tell a client that has left from one that half-closes, which it does right after its request."""
        if self._is_sending():
            if self._has_begun:
                self._refuse(400, "The request ended before it was complete.")
        elif self._unanswered:
            reason = "The client closed its side of the connection before the reply was ready."
            # asyncio's TLS has no half-closed connections.
            if self._loop.time() - self.received_at < _PROMPT_END_SECONDS and self._server.scheme == "http":
                self._unanswered[-1].keep_alive = False
                self._loop.call_later(_HALF_CLOSED_SECONDS, self._refuse, 400, reason)
                return True
            self._refuse(400, reason)
        return None

    def _refuse_latest(self, status: int, reason: str) -> None:
        """Refuse the request that is arriving. Earlier ones are answered first, or they would get this."""
        if arriving := self._arriving:
            if arriving.is_answered:
                self.transport.close()
                return
            if arriving in self._unanswered:
                self._unanswered.pop()
        self._refusal = self._refusal or (status, reason)
        if self._unanswered:
            self._pause_reading()
        else:
            self._refuse(*self._refusal)

    def _refuse(self, status: int, reason: str) -> None:
        if self.transport.is_closing():
            return
        body = f"{reason}\n".encode()
        headers = ((b"content-type", b"text/plain"), (b"content-length", b"%d" % len(body)), _CLOSE)
        self.transport.write(asgi.head(status, headers) + body)
        self.transport.close()
        if self._task:
            self._task.cancel()

    def _is_sending(self) -> bool:
        """Whether we are waiting for the client to send its first request, or the rest of one."""
        if self._unanswered:
            return self._unanswered[0].more_body
        return not self._has_begun or (self._is_mid_request and not self._arriving)

    def close_if_silent(self, since: float) -> None:
        """Close the connection if no request is being answered and nothing has arrived since this time."""
        if not self._unanswered and self.received_at < since:
            self.transport.close()

    def check_pace(self, seconds: float, limit: float) -> None:
        """Drop a client that is `limit` seconds behind the minimum rate, in sending or in reading."""
        unread = self.transport.get_write_buffer_size()
        moved = self._received + abs(self._unread - unread)
        self._received, self._unread = 0, unread
        if unread or self._is_sending():
            self._seconds_behind = max(0.0, self._seconds_behind + seconds - moved / _MIN_BYTES_PER_SECOND)
            if self._seconds_behind <= limit:
                return
            if unread or not self._has_begun:  # A reply to no request would be taken for that to the next.
                self.transport.abort()
            else:
                self._refuse(408, "The request came too slowly.")
        elif not self._unanswered:
            self._seconds_idle += seconds
            if self._seconds_idle > _IDLE_SECONDS:
                self.transport.close()


class Server:
    """Serves an ASGI application on a listening socket, with a drain that loses no request."""

    def __init__(self, application: Any, settings: Settings, listener: socket.socket) -> None:
        self.application, self._listener, self.patience = application, listener, settings.client_timeout
        self._tls = access.ssl_context(settings.http_tls) if settings.http_tls else None
        self.scheme = "https" if self._tls else "http"
        self.connections: set[_Connection] = set()
        self._loop = asyncio.get_running_loop()

    def _connect(self) -> _Connection:
        return _Connection(self)

    async def start(self) -> None:
        handshake = self.patience if self._tls else None
        self._accepting = await self._loop.create_server(
            self._connect,
            sock=self._listener,
            ssl=self._tls,
            ssl_handshake_timeout=handshake,
            backlog=BACKLOG,
        )
        self._check_paces(self._loop.time())

    def _check_paces(self, last_check: float) -> None:
        now = self._loop.time()
        self._loop.call_later(_PACE_SECONDS, self._check_paces, now)
        for connection in list(self.connections):
            connection.check_pace(now - last_check, self.patience)

    def busy_connections(self, seconds: float) -> list[_Connection]:
        """Those that have sent something so recently, and can be closed after any reply without a loss."""
        since = self._loop.time() - seconds
        return [
            each for each in list(self.connections) if each.received_at > since and not each.has_pipelined
        ]

    async def stop(self) -> None:
        """Stop listening, and end each connection with a reply that says `Connection: close`.

        A connection that is between two requests is not closed at once, since the next may be on its way.
        """
        loop = self._loop
        late = [
            loop.create_task(loop.connect_accepted_socket(self._connect, accepted, ssl=self._tls))
            for accepted in self._stop_listening()
        ]
        started = loop.time()
        # A client that is told to close connects again at once. By then no other worker may be listening.
        await asyncio.sleep(0.2 if self.connections or late else 0.02)
        while self.connections or not all(task.done() for task in late):
            since = loop.time() - _LAST_REQUEST_SECONDS
            for connection in list(self.connections):
                connection.is_retiring = True
                if since > started:
                    connection.close_if_silent(since)
            await asyncio.sleep(0.02)

    def _stop_listening(self) -> list[socket.socket]:
        """Close the listening socket. Returns the connections in its backlog, which would be reset."""
        listener, accepted = self._listener.dup(), []
        self._accepting.close()
        self._listener.close()
        listener.setblocking(False)
        with listener, contextlib.suppress(OSError):
            while True:
                accepted.append(listener.accept()[0])
        return accepted

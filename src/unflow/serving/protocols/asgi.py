"""One HTTP request and its reply, in the form that an ASGI application takes them."""

import asyncio
import email.utils
import functools
import time
from collections.abc import Iterable
from http import HTTPStatus
from typing import Any, Protocol
from urllib.parse import unquote

import httptools

_PHRASES = {status.value: status.phrase for status in HTTPStatus}


class Carrier(Protocol):
    """What a request needs of its connection."""

    transport: asyncio.Transport

    def resume_reading(self) -> None: ...

    def reply(self, cycle: "RequestCycle", body: bytes) -> None: ...


class RequestCycle:
    """A request whose headers have arrived. The application sends its reply in one piece, with a length."""

    __slots__ = (
        "_carrier",
        "_chunks",
        "_waiter",
        "buffered",
        "expects_continue",
        "headers",
        "is_answered",
        "keep_alive",
        "more_body",
        "scope",
        "status",
    )

    def __init__(self, carrier: Carrier, scope: dict[str, Any], keep_alive: bool, expects: bool) -> None:
        self._carrier, self.scope = carrier, scope
        self.keep_alive, self.expects_continue = keep_alive, expects
        self._chunks: list[bytes] = []
        self._waiter: asyncio.Future[None] | None = None
        self.buffered = 0
        """The bytes of the body that the application has not taken yet."""
        self.more_body, self.is_answered = True, False

    def add(self, chunk: bytes) -> None:
        if not self.is_answered:  # The rest of a refused body is read and dropped.
            self._chunks.append(chunk)
            self.buffered += len(chunk)
            if self._waiter and not self._waiter.done():
                self._waiter.set_result(None)

    def end(self) -> None:
        self.more_body = False
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def receive(self) -> dict[str, Any]:
        if self.expects_continue:
            self.expects_continue = False
            if self.more_body:
                self._carrier.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        if self.more_body and not self._chunks:
            self._carrier.resume_reading()
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        body, self._chunks, self.buffered = b"".join(self._chunks), [], 0
        return {"type": "http.request", "body": body, "more_body": self.more_body}

    async def send(self, message: dict[str, Any]) -> None:
        if "status" in message:
            self.status, self.headers = message["status"], message["headers"]
        else:
            self.is_answered, self._chunks, self.buffered = True, [], 0
            self._carrier.reply(self, b"" if self.scope["method"] == "HEAD" else message["body"])


@functools.lru_cache(maxsize=256)
def target(url: bytes) -> tuple[str, bytes, bytes]:
    """A request's path, decoded and as it was sent, and its query."""
    parsed = httptools.parse_url(url)
    path = parsed.path or b"/"
    return unquote(path.decode("ascii")), path, parsed.query or b""


def head(status: int, headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    """The status line and the headers of a reply."""
    lines = [_first_lines(status, int(time.time())), *map(b": ".join, headers), b"\r\n"]
    written = b"\r\n".join(lines)
    if not written.count(b"\n") == written.count(b"\r") == len(lines) + 1:
        raise ValueError("a header holds a line break")
    return written


@functools.lru_cache(maxsize=16)
def _first_lines(status: int, second: int) -> bytes:
    date = email.utils.formatdate(second, usegmt=True)
    return f"HTTP/1.1 {status} {_PHRASES.get(status, '')}\r\ndate: {date}".encode()

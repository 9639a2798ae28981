"""An HTTP request and its reply, as every protocol sees them, with the limits on a body."""

import functools
import json
import re
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

import cramjam

from unflow.errors import Error
from unflow.serving.core import Core
from unflow.serving.protocols import access, reports

Headers: TypeAlias = tuple[tuple[bytes, bytes], ...]
Reply: TypeAlias = tuple[int, Headers, bytes]

TEXT: Headers = ((b"content-type", b"text/plain; charset=utf-8"), (b"x-content-type-options", b"nosniff"))
JSON: Headers = ((b"content-type", b"application/json"),)

STATUS = {
    "INVALID_ARGUMENT": 400,
    "FAILED_PRECONDITION": 400,
    "OUT_OF_RANGE": 400,
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "ALREADY_EXISTS": 409,
    "ABORTED": 409,
    "RESOURCE_EXHAUSTED": 429,
    "CANCELLED": 499,
    "UNIMPLEMENTED": 501,
    "UNAVAILABLE": 503,
    "DEADLINE_EXCEEDED": 504,
}

_SMALL_BODY_DIGITS, _MOST_DIGITS = 4, 20


class TooLarge(Error):
    """The request is over the size limit, which HTTP reports as 413."""

    code, http_status = "RESOURCE_EXHAUSTED", 413

    def __init__(self, what: str, limit: int) -> None:
        super().__init__(f"{what} is over the limit of {limit:,} bytes")


class WrongMethod(Error):
    """The path is known, but not for this HTTP method."""

    http_status = 405

    def __init__(self, allowed: str) -> None:
        super().__init__(f"this path takes only {allowed}")
        self.allowed = allowed


def json_failure(error: Error) -> tuple[str, Reply]:
    """An error's code, and the reply that reports it as `{"error": ...}`."""
    status = getattr(error, "http_status", None) or STATUS.get(error.code, 500)
    headers = (*JSON, (b"allow", error.allowed.encode())) if isinstance(error, WrongMethod) else JSON
    return error.code, (
        status,
        headers,
        json.dumps({"error": reports.printable(str(error))}).encode() + b"\n",
    )


@functools.cache
def _cors_headers(with_token: bool) -> Headers:
    return (
        (b"access-control-allow-origin", b"*"),
        (b"access-control-allow-methods", b"POST, GET"),
        (b"access-control-allow-headers", b"Content-Type, Authorization" if with_token else b"Content-Type"),
    )


def unpack(decompress: Any, body: bytes, limit: int) -> bytes:
    """Decompress a body up to a limit. Raises cramjam.DecompressionError if it is not in that format."""
    try:
        return bytes(decompress(body, max_output_size=limit))
    except cramjam.OutputLimitExceededError:
        raise TooLarge("the unpacked request", limit) from None


class Request:
    """An HTTP request. `held` counts the bytes of its body that it has taken from the core's budget."""

    __slots__ = ("_core", "_headers", "_receive", "held", "scope")

    def __init__(self, core: Core, scope: dict[str, Any], receive: Callable[[], Awaitable[Any]]) -> None:
        self._core, self.scope, self._receive = core, scope, receive
        self._headers: dict[bytes, bytes] = dict(scope["headers"])
        self.held = 0

    def header(self, name: bytes) -> bytes:
        return self._headers.get(name, b"")

    def check_token(self) -> None:
        if token := self._core.settings.token:
            access.check_token(token, self.header(b"authorization"))

    def with_cors(self, reply: Reply) -> Reply:
        """A reply with the headers that let a web page read it, if the server was told to allow that."""
        settings = self._core.settings
        return (
            (reply[0], reply[1] + _cors_headers(bool(settings.token)), reply[2]) if settings.cors else reply
        )

    def preflight(self) -> Reply:
        """The reply to OPTIONS, which a browser sends without a token."""
        return self.with_cors((200 if re.search(b"https?://", self.header(b"origin")) else 400, JSON, b""))

    async def read(self, model: str, choice: int | str | None = None) -> bytes:
        """The body of a request for a model. A large one is not read if it would only be refused."""
        core = self._core
        if self._check_head(limit := core.settings.max_request_bytes):
            core.admit(core.catalog.find(model, choice))
        return await self._body(limit)

    async def read_up_to(self, limit: int) -> bytes:
        """The body of a request that runs no model."""
        self._check_head(limit)
        return await self._body(limit)

    def _check_head(self, limit: int) -> bool:
        """Refuse what the headers show to be wrong. Returns whether the body may be large."""
        if b"origin" in self._headers:
            access.check_origin(self._core.settings, self._headers[b"origin"])
        declared = self._headers.get(b"content-length", b"")
        if 0 < len(declared) <= _SMALL_BODY_DIGITS:
            return False
        if int(declared[-_MOST_DIGITS:] or 0) > limit:  # It fits 64 bits, but for leading zeros.
            raise TooLarge("the request", limit)
        return True

    async def _body(self, limit: int) -> bytes:
        chunks = []
        while True:
            message = await self._receive()
            if "body" not in message:
                raise Error("the client left", code="CANCELLED")
            chunk = message["body"]
            self.held += len(chunk)
            self._core.hold(len(chunk), self.held)
            if self.held > limit:
                raise TooLarge("the request", limit)
            chunks.append(chunk)
            if not message.get("more_body"):
                return b"".join(chunks)

    def unpacked(self, body: bytes) -> bytes:
        """A body without its Content-Encoding. This may take long, so it is not for the event loop."""
        if encoding := self._headers.get(b"content-encoding", b"").lower():
            for name, codec in (("gzip", cramjam.gzip), ("deflate", cramjam.zlib)):
                if name.encode() in encoding:
                    try:
                        return unpack(codec.decompress, body, self._core.settings.max_request_bytes)
                    except cramjam.DecompressionError as error:
                        raise Error(
                            f"the body is not the {name} that Content-Encoding says: {error}"
                        ) from None
        return body

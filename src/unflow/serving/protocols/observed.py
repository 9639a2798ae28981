"""Request ids, and the `Exchange` of each request, for whatever is served by HTTP or by gRPC."""

import re
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias
from urllib.parse import unquote

from unflow.serving.observing import exchanges
from unflow.serving.observing.exchanges import Exchange
from unflow.serving.observing.observer import Observer

Application: TypeAlias = Callable[[dict[str, Any], Any, Any], Awaitable[None]]
GrpcHandler: TypeAlias = Callable[[Any, Any], Awaitable[bytes]]

REQUEST_ID = b"x-request-id"
_GRPC_REQUEST_ID = REQUEST_ID.decode()
_LONGEST_TRACE_HEADER = 512  # What W3C's Trace Context asks that a `tracestate` be carried up to.
_CLIENT_LEFT = 499
_PEER = re.compile(r"ipv[46]:\[?(.*?)\]?:\d+")


def echoed(given: bytes) -> tuple[tuple[bytes, bytes], ...]:
    """The header that gives an HTTP request's id back, unless the id is not fit for that."""
    return ((REQUEST_ID, given),) if exchanges.is_request_id(given.decode("latin-1")) else ()


def _begin(observer: Observer, method: str, client: str, headers: dict[str, Any]) -> Exchange:
    carried = {name: headers[name] for name in observer.trace_headers if name in headers}
    context = {name: value for name, value in carried.items() if len(value) <= _LONGEST_TRACE_HEADER}
    return Exchange(exchanges.request_id(headers.get(_GRPC_REQUEST_ID, "")), method, client, context)


def http(observer: Observer, application: Application) -> Application:
    """An ASGI application that records each request of another, and gives it an id if it has none."""
    wanted = {REQUEST_ID, *(name.encode() for name in observer.trace_headers)}

    async def answer(scope: dict[str, Any], receive: Any, send: Any) -> None:
        headers = {
            name.decode(): value.decode("latin-1") for name, value in scope["headers"] if name in wanted
        }
        exchange = _begin(observer, scope["method"], (scope.get("client") or [""])[0], headers)
        scope["headers"] = [*scope["headers"], (REQUEST_ID, exchange.request_id.encode())]

        async def send_noted(message: dict[str, Any]) -> None:
            exchange.http_status = message.get("status", exchange.http_status)
            exchange.response_bytes += len(message.get("body", b""))
            await send(message)

        token = exchanges.current.set(exchange)
        try:
            await application(scope, receive, send_noted)
        finally:
            exchanges.current.reset(token)
            if exchange.http_status is None:
                exchange.http_status, exchange.code = _CLIENT_LEFT, "CANCELLED"
            elif not exchange.entrypoint and (exchange.method, exchange.http_status) == ("GET", 200):
                exchange.path = scope["path"]  # Any other path is the client's own text.
            observer.finish(exchange)

    return answer


def grpc(observer: Observer | None, method: str, handle: GrpcHandler) -> GrpcHandler:
    """A gRPC handler that gives the call's id back in its trailing metadata, and records the call."""

    async def echo(requests: Any, context: Any) -> bytes:
        for name, value in context.invocation_metadata():
            if name == _GRPC_REQUEST_ID and exchanges.is_request_id(value):
                context.set_trailing_metadata(((name, value),))
        return await handle(requests, context)

    if observer is None:
        return echo

    async def record(requests: Any, context: Any) -> bytes:
        peer = _PEER.fullmatch(unquote(context.peer()))
        exchange = _begin(observer, method, peer[1] if peer else "", dict(context.invocation_metadata()))
        context.set_trailing_metadata(((_GRPC_REQUEST_ID, exchange.request_id),))
        token = exchanges.current.set(exchange)
        try:
            reply = await handle(requests, context)
            exchange.response_bytes = len(reply)
            return reply
        finally:
            exchanges.current.reset(token)
            observer.finish(exchange)

    return record

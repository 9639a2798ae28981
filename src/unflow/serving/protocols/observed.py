"""Request ids, and the `Exchange` of each request, for whatever is served by HTTP or by gRPC."""

import re
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias
from urllib.parse import unquote

from unflow.serving.observing import exchanges
from unflow.serving.observing.exchanges import Exchange
from unflow.serving.observing.observer import Observer

Application: TypeAlias = Callable[[dict[str, Any], Any, Any], Awaitable[None]]
GrpcHandler: TypeAlias = Callable[..., Awaitable[bytes]]

REQUEST_ID = b"x-request-id"
_GRPC_REQUEST_ID = REQUEST_ID.decode()
_LONGEST_TRACE_HEADER = 512  # What W3C's Trace Context asks that a `tracestate` be carried up to.
_CLIENT_LEFT = 499
_PEER = re.compile(r"ipv[46]:\[?(.*?)\]?:\d+")


def echoed(given: bytes) -> tuple[tuple[bytes, bytes], ...]:
    """The header that gives an HTTP request's id back, unless the id is not fit for that."""
    return ((REQUEST_ID, given),) if exchanges.is_request_id(given.decode("latin-1")) else ()


def _identity(observer: Observer, headers: dict[str, Any]) -> tuple[str, dict[str, str]]:
    """A request's id, and the context of its trace."""
    carried = {name: headers[name] for name in observer.trace_headers if name in headers}
    context = {name: value for name, value in carried.items() if len(value) <= _LONGEST_TRACE_HEADER}
    return exchanges.request_id(headers.get(_GRPC_REQUEST_ID, "")), context


def http(observer: Observer, application: Application) -> Application:
    """An ASGI application that records each request of another, and gives it an id if it has none."""
    wanted = {REQUEST_ID, *(name.encode() for name in observer.trace_headers)}

    async def answer(scope: dict[str, Any], receive: Any, send: Any) -> None:
        headers = {
            name.decode(): value.decode("latin-1") for name, value in scope["headers"] if name in wanted
        }
        request_id, trace_context = _identity(observer, headers)
        exchange = Exchange(request_id, scope["method"], (scope.get("client") or [""])[0], trace_context)
        scope["headers"] = [*scope["headers"], (REQUEST_ID, request_id.encode())]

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
            elif not exchange.entrypoint and exchange.method == "GET" and exchange.http_status != 404:
                exchange.path = scope["path"]  # Any other path is the client's own text.
            observer.finish(exchange)

    return answer


def grpc(observer: Observer | None, method: str, handle: GrpcHandler) -> GrpcHandler:
    """A gRPC handler that gives the call's id back in its trailing metadata, and records the call."""

    async def answer(requests: Any, context: Any) -> bytes:
        return await grpc_messages(observer, method, context, handle)(requests, context)

    return answer


def grpc_messages(observer: Observer | None, method: str, context: Any, handle: GrpcHandler) -> GrpcHandler:
    """Give a gRPC call's id back. Returns `handle`, made to record each message of the call under that id."""
    if observer is None:
        for name, value in context.invocation_metadata():
            if name == _GRPC_REQUEST_ID and exchanges.is_request_id(value):
                context.set_trailing_metadata(((name, value),))
        return handle
    peer = _PEER.fullmatch(unquote(context.peer()))
    request_id, trace_context = _identity(observer, dict(context.invocation_metadata()))
    context.set_trailing_metadata(((_GRPC_REQUEST_ID, request_id),))

    async def record(*arguments: Any) -> bytes:
        exchange = Exchange(request_id, method, peer[1] if peer else "", trace_context)
        token = exchanges.current.set(exchange)
        try:
            reply = await handle(*arguments)
            exchange.response_bytes = len(reply)
            return reply
        finally:
            exchanges.current.reset(token)
            observer.finish(exchange)

    return record

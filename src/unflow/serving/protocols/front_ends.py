"""One process's HTTP and gRPC servers, from their start until they have drained."""

import asyncio
import contextlib
import signal
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

import uvloop

from unflow._process import cpus
from unflow.errors import Error
from unflow.serving.core import Control, Core
from unflow.serving.logs import log
from unflow.serving.ports import Ports, listen
from unflow.serving.protocols import connections, eas, observed, rest, sagemaker, web
from unflow.serving.protocols.open_inference import http_routes as open_inference
from unflow.serving.versions.catalog import Catalog

OnOpen: TypeAlias = Callable[[connections.Server | None], None]

_PROMETHEUS: web.Headers = ((b"content-type", b"text/plain; version=0.0.4; charset=utf-8"),)


def application(core: Core) -> Any:
    """The ASGI application for all HTTP routes."""

    async def answer(scope: dict[str, Any], receive: Any, send: Callable[[Any], Awaitable[None]]) -> None:
        path, request = scope["path"], web.Request(core, scope, receive)
        try:
            if path.startswith(eas.PREFIX):
                status, headers, body = await eas.handle(core, request)
            elif path.startswith(rest.PREFIXES):
                status, headers, body = await rest.handle(core, request)
            elif path.startswith("/v2/") or path == "/v2":
                status, headers, body = await open_inference.handle(core, request)
            elif path == "/invocations":
                status, headers, body = await sagemaker.invoke(core, request)
            else:
                status, headers, body = await _other(core, request)
            headers += ((b"content-length", b"%d" % len(body)),)
            if request_id := request.header(observed.REQUEST_ID):
                headers += observed.echoed(request_id)
            await send({"type": "http.response.start", "status": status, "headers": headers})
            await send({"type": "http.response.body", "body": body})
        except asyncio.CancelledError:
            pass  # The client has left. Ray Serve would log this as a fault.
        finally:
            core.free_bytes += request.held

    return observed.http(core.observer, answer) if core.observer else answer


async def _other(core: Core, request: web.Request) -> web.Reply:
    path = request.scope["path"]
    if core.settings.metrics_path and path in (core.settings.metrics_path, "/metrics"):
        try:
            request.check_token()
            text = await asyncio.to_thread(core.metrics_page)
        except Error as error:
            return web.STATUS.get(error.code, 500), web.TEXT, f"{error}\n".encode()
        return 200, _PROMETHEUS, text.encode(errors="replace")
    if path in ("/readyz", "/ping") and (core.draining or not core.catalog.ready):
        return 503, web.TEXT, b"stopping\n" if core.draining else b"a model has no version yet\n"
    if path in ("/healthz", "/readyz", "/ping"):
        return 200, web.TEXT, b"ok\n"
    return (
        404,
        web.TEXT,
        b"The paths are /api/predict/NAME, /v1/models, /v2, /invocations, /healthz and /readyz.\n",
    )


def run(catalog: Catalog, control: Control, ports: Ports, on_open: OnOpen) -> None:
    """Serve until SIGTERM or SIGINT, and then finish the requests that were accepted."""
    uvloop.new_event_loop().run_until_complete(_serve(Core(catalog, control), ports, on_open))


async def _serve(core: Core, ports: Ports, on_open: OnOpen) -> None:
    settings, stop = core.settings, asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    http = grpc = None
    endings: list[Awaitable[None]] = []
    if ports.grpc is not None or ports.grpc_socket:
        from unflow.serving.protocols import grpc_api

        with cpus.starting_patient_threads():
            grpc = grpc_api.Server(core, ports.grpc, ports.grpc_socket)
            await grpc.start()
    if ports.http:
        http = connections.Server(application(core), settings, ports.http)
        listen(ports.http, connections.BACKLOG)
        await http.start()
    on_open(http)
    await stop.wait()
    if settings.workers == 1:
        log.info("stopping")
    core.draining = True
    if http:
        endings.append(http.stop())
    if grpc:
        endings.append(grpc.stop(settings.drain_timeout))
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(asyncio.gather(*endings), settings.drain_timeout + 1)
    core.close_logs()

"""Starts the server, and stops it."""

import contextlib
import json
import os
import shlex
import signal
import threading
from dataclasses import dataclass, replace
from typing import Any, NoReturn
from urllib.parse import quote

from unflow._process.terminal import shown
from unflow.serving import device, ignored, logs, metrics, process
from unflow.serving.logs import log
from unflow.serving.metrics import Snapshot
from unflow.serving.ports import Ports, address, reserve
from unflow.serving.protocols import access, front_ends
from unflow.serving.settings import ModelConfig, Settings
from unflow.serving.versions.catalog import Catalog, Host
from unflow.serving.versions.copies import Scratch
from unflow.serving.versions.lifecycle import Lifecycle
from unflow.serving.workers import placement
from unflow.serving.workers.supervisor import Supervisor


class _Stopped(BaseException):
    """A signal arrived while no event loop was there to take it."""


def _stop(*_: Any) -> None:
    _on_signals(signal.SIG_IGN)
    raise _Stopped


def _on_signals(handler: Any) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, handler)


def serve(settings: Settings) -> NoReturn:
    """Take over this process until SIGTERM or SIGINT. Raises an Error if the server cannot start."""
    settings = device.take(settings)
    _on_signals(_stop)
    scratch = Scratch()
    if not settings.workers and placement.most_workers(settings) == 1:
        settings = replace(settings, workers=1)
    try:
        with contextlib.suppress(_Stopped):
            process.prepare(settings)
            for tls in filter(None, {settings.http_tls, settings.grpc_tls}):
                access.ssl_context(tls)
            (_serve_alone if settings.workers == 1 else _supervise)(settings, reserve(settings), scratch)
    finally:
        scratch.remove()
    process.leave(0)


@dataclass(frozen=True)
class LocalControl:
    """The `Control` of a server that is one process."""

    lifecycle: Lifecycle

    def reload(self, models: tuple[ModelConfig, ...]) -> None:
        self.lifecycle.reload(models)

    def metrics(self) -> Snapshot:
        return metrics.snapshot()


def _serve_alone(settings: Settings, ports: Ports, scratch: Scratch) -> None:
    process.import_engine()
    catalog = Catalog(settings)
    lifecycle = Lifecycle(settings, catalog, scratch)
    banner = _start(settings, lifecycle, catalog, ports)
    ports.hand_over_grpc()
    front_ends.run(catalog, LocalControl(lifecycle), ports, lambda _: print(banner, flush=True))


def _supervise(settings: Settings, ports: Ports, scratch: Scratch) -> None:
    supervisor = Supervisor(settings, scratch, ports)
    lifecycle = Lifecycle(settings, supervisor, scratch)
    supervisor.reload = lifecycle.reload
    try:
        process.import_engine()
        if settings.workers:
            supervisor.start(settings.workers)
        banner = _start(settings, lifecycle, supervisor, ports)
        ports.hand_over_grpc()
        if not supervisor.open_ports():
            front_ends.run(supervisor.own, supervisor, ports, lambda _: print(banner, flush=True))
            return
        print(banner, flush=True)
        while True:
            threading.Event().wait(1)
    except _Stopped:
        log.info("stopping")
    finally:
        supervisor.stop()


def _start(settings: Settings, lifecycle: Lifecycle, host: Host, ports: Ports) -> str:
    """Load the first versions. Returns what to print: the addresses, and a request to paste."""
    with contextlib.nullcontext() if settings.wait_for_models else logs.held_back():
        lifecycle.start()
    ignored.note_environment()
    if not settings.on_loopback and not settings.token:
        log.warning(
            "listening on %s without a token: whoever can reach it can call the models", settings.host
        )
    names = lifecycle.available()
    name = quote(names[0], safe="") if names else "NAME"
    local = "127.0.0.1" if settings.host in ("", "0.0.0.0", "::") else settings.host
    lines = [f"Serving {shown(', '.join(names)) or 'no model yet'}"]
    if ports.grpc is not None:
        lines.append(f"  gRPC  {address(local, ports.grpc)}")
    if ports.grpc_socket:
        lines.append(f"  gRPC  unix:{ports.grpc_socket}")
    if ports.http:
        url = f"http{'s' if settings.http_tls else ''}://{address(local, ports.http.getsockname()[1])}"
        lines += [f"  EAS   {url}/api/predict/{name}", f"  REST  {url}/v1/models/{name}"]
        lines.append(f"  OIP   {url}/v2/models/{name}")
        sample = {"inputs": settings.sample} if settings.sample else host.sample(names[0]) if names else None
        request = [f"{url}/api/predict/{name}"] if names else [f"{url}/v1/models"]
        if sample:
            request = [f"{url}/v1/models/{name}:predict", "-d", json.dumps(sample)]
        secret = "$UNFLOW_TOKEN" if os.environ.get("UNFLOW_TOKEN") == settings.token else "YOUR_TOKEN"
        token = f' -H "Authorization: {secret}"' if settings.token else ""
        lines += ["Try:", f"  curl{token} {shlex.join(request)}"]
    return "\n".join(lines)

"""One of several serving processes. The supervisor starts it, and tells it what to load."""

import contextlib
import os
import pickle
import shutil
import signal
import socket
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from time import monotonic, process_time
from typing import Any

from unflow._process import giving_way
from unflow.errors import Error
from unflow.serving import ignored, metrics, process
from unflow.serving.logs import log
from unflow.serving.metrics import Snapshot
from unflow.serving.ports import Ports
from unflow.serving.protocols import connections, front_ends
from unflow.serving.servable import Servable, Source
from unflow.serving.settings import ModelConfig, Settings
from unflow.serving.versions.catalog import Catalog, release_memory
from unflow.serving.workers import balancing, rpc, sharing
from unflow.serving.workers.balancing import Crowd


@dataclass(frozen=True)
class WorkerOptions:
    """What the supervisor gives a new worker on its standard input."""

    settings: Settings
    folder: str
    http_descriptor: int | None
    grpc_port: int | None
    grpc_socket: str | None


class Worker(Catalog):
    """A worker's catalog. The supervisor calls its methods remotely."""

    def __init__(self, options: WorkerOptions, channel: socket.socket) -> None:
        super().__init__(options.settings)
        self._folder = options.folder
        self.supervisor = rpc.Remote(channel)
        self.told_to_open, self.opened = threading.Event(), threading.Event()
        self.failure: Error | None = None
        self.http: connections.Server | None = None
        self._clocks = monotonic(), process_time()

    @giving_way.to_requests()
    def load(self, source: Source, private_copy: object = None) -> None:
        allocate = partial(sharing.mapped, sharing.weights_folder(self._folder, source))
        self.add(self.open(source, self.settings.op_threads or self.settings.cores, allocate))
        self.switch_off(source, self.supervisor.call("switched_off", source))
        release_memory()

    def found_fault(self, source: Source, names: Sequence[str]) -> None:
        with contextlib.suppress(rpc.Gone):
            self.supervisor.call("switch_off", source, names)

    def switch_off(self, source: Source, names: Sequence[str]) -> None:
        if servable := self.servables.get(source):
            servable.model.compilation.switch_off(names)

    def link(self, source: Source, description: sharing.Description) -> None:
        """Serve a version that the supervisor runs."""
        model: Any = sharing.RemoteModel(self.supervisor, source, description)
        self.servables[source] = servable = Servable(source, model, self.settings)
        servable.batching, servable.guessed_signature = description.batching, description.guessed_signature

    def open_ports(self) -> None:
        self.told_to_open.set()
        self.opened.wait()
        if self.failure:
            raise self.failure

    def on_open(self, http: connections.Server | None) -> None:
        self.http = http
        self.opened.set()

    def crowd(self) -> Crowd:
        """Its load since it was last asked."""
        (then, used), self._clocks = self._clocks, (monotonic(), process_time())
        seconds = self._clocks[0] - then
        busy = len(self.http.busy_connections(seconds)) if self.http else 0
        return Crowd(busy, (self._clocks[1] - used) / seconds)

    def shed(self, count: int) -> None:
        """End so many busy connections with their next reply, so that their clients connect anew."""
        for connection in self.http.busy_connections(balancing.SECONDS)[:count] if self.http else ():
            connection.is_retiring = True

    def snapshot(self) -> Snapshot:
        return metrics.snapshot()

    def reload(self, models: tuple[ModelConfig, ...]) -> None:
        self.supervisor.call("reload", models)

    def metrics(self) -> Snapshot:
        return self.supervisor.call("metrics")


def _follow_supervisor(folder: str) -> None:
    """Stop this worker when the supervisor ends, which closes its standard input."""
    while os.read(0, 1):
        pass
    shutil.rmtree(folder, ignore_errors=True)
    os.kill(os.getpid(), signal.SIGTERM)


def main(channel_descriptor: int, ready_descriptor: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    options: WorkerOptions = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_follow_supervisor, args=(options.folder,), daemon=True).start()
    try:
        process.prepare(options.settings)
        process.import_engine()
    except Error as error:
        log.error("%s", error)
        process.leave(1)
    channel = socket.socket(fileno=channel_descriptor)
    worker = Worker(options, channel)
    ignored.forward = partial(worker.supervisor.call, "warn_once")
    rpc.expose(worker, channel)
    os.close(ready_descriptor)
    worker.told_to_open.wait()
    http = None if options.http_descriptor is None else socket.socket(fileno=options.http_descriptor)
    try:
        ports = Ports(http, options.grpc_port, options.grpc_socket)
        front_ends.run(worker, worker, ports, worker.on_open)
    except Error as error:
        worker.failure = error
        worker.opened.set()
        signal.pause()
    process.leave(0)

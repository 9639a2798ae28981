"""One of several serving processes. The supervisor starts it, and tells it what to load."""

import hashlib
import os
import pickle
import shutil
import signal
import socket
import sys
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from unflow import deadlines
from unflow.dtypes import Array
from unflow.errors import Error
from unflow.serving import front_ends, metrics, process, rpc
from unflow.serving.catalog import Catalog, release_memory
from unflow.serving.logs import log
from unflow.serving.metrics import Snapshot
from unflow.serving.servable import Source
from unflow.serving.settings import ModelConfig, Settings

_MIN_SHARED_BYTES = 256 << 10


@dataclass(frozen=True)
class Orders:
    settings: Settings
    folder: str
    address: str
    http_descriptor: int | None
    grpc_port: int | None
    grpc_socket: str | None


def supervisor_address(folder: str) -> str:
    return os.path.join(folder, "s")


def weights_folder(folder: str, source: Source) -> Path:
    return Path(folder, f"weights-{source.serial}")


class Worker(Catalog):
    """A catalog that shares its weights, and leaves models with state to the supervisor."""

    def __init__(self, orders: Orders) -> None:
        super().__init__(orders.settings)
        self._folder = orders.folder
        self.supervisor = rpc.Remote(supervisor_address(orders.folder))
        self.told_to_open, self.opened = threading.Event(), threading.Event()
        self.failure: Error | None = None

    def load(self, source: Source) -> bool:
        """Returns whether the model has state."""
        servable = self.open(source, partial(_share, weights_folder(self._folder, source)))
        if servable.model.stateful:
            servable.predict = partial(self._forward, source)
            self.servables[source] = servable
        else:
            self.add(servable)
        release_memory()
        return servable.model.stateful

    def _forward(
        self, source: Source, inputs: Mapping[str, Array], signature: str, outputs: Sequence[str] | None
    ) -> dict[str, Any]:
        return self.supervisor.call("predict", source, inputs, signature, outputs, deadlines.expiry.get())

    def open_ports(self) -> None:
        self.told_to_open.set()
        self.opened.wait()
        if self.failure:
            raise self.failure

    def snapshot(self) -> Snapshot:
        return metrics.snapshot()

    def reload(self, models: tuple[ModelConfig, ...]) -> None:
        self.supervisor.call("reload", models)

    def metrics(self) -> Snapshot:
        return self.supervisor.call("metrics")


def _share(folder: Path, name: str, array: Array) -> Array:
    """The weight, mapped from the file that the first worker to load it wrote."""
    if array.nbytes < _MIN_SHARED_BYTES or array.dtype.hasobject:
        return array
    file = folder / hashlib.sha256(f"{name!r} {array.dtype} {array.shape}".encode()).hexdigest()
    if not file.exists():
        folder.mkdir(exist_ok=True)
        partly = file.with_suffix(f".{os.getpid()}")
        try:
            array.tofile(partly)
        except OSError as error:
            raise Error(f"cannot write the shared weights; set TMPDIR: {error}", code="UNKNOWN") from None
        partly.replace(file)
    return np.asarray(np.memmap(file, array.dtype, "r", shape=array.shape))


def _follow_supervisor(folder: str) -> None:
    """The supervisor holds the other end of standard input for as long as it lives."""
    while os.read(0, 1):
        pass
    shutil.rmtree(folder, ignore_errors=True)
    os.kill(os.getpid(), signal.SIGTERM)


def main(ready_descriptor: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    orders: Orders = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_follow_supervisor, args=(orders.folder,), daemon=True).start()
    try:
        process.prepare(orders.settings)
        process.import_engine()
    except Error as error:
        log.error("%s", error)
        process.leave(1)
    worker = Worker(orders)
    rpc.expose(worker, orders.address)
    os.close(ready_descriptor)
    worker.told_to_open.wait()
    http = None if orders.http_descriptor is None else socket.socket(fileno=orders.http_descriptor)
    try:
        ports = front_ends.Ports(http, orders.grpc_port, orders.grpc_socket)
        front_ends.run(worker, worker, ports, worker.opened.set)
    except Error as error:
        worker.failure = error
        worker.opened.set()
        signal.pause()
    process.leave(0)

"""Keeps several workers alive, each with the same versions loaded."""

import contextlib
import shutil
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from unflow import deadlines
from unflow._process import memory
from unflow.errors import Error
from unflow.serving import ignored, metrics
from unflow.serving.logs import log
from unflow.serving.metrics import Snapshot
from unflow.serving.ports import Ports
from unflow.serving.servable import Source
from unflow.serving.settings import ModelConfig, Settings
from unflow.serving.versions.catalog import Catalog, Routes, Statuses, release_memory
from unflow.serving.versions.copies import Scratch
from unflow.serving.workers import balancing, placement, rpc, sharing, worker
from unflow.serving.workers.member import Member
from unflow.serving.workers.placement import Need

_MAX_RESTART_PAUSE = 10


class Supervisor:
    """The `Host` of a server with workers. It compiles each version first, and runs those that they do not.

    Unless the settings give their number, workers start with the first version that gains by them. If none
    of the first config's does, the supervisor serves alone.
    """

    def __init__(self, settings: Settings, scratch: Scratch, ports: Ports) -> None:
        self._settings, self._scratch, self._ports = settings, scratch, ports
        self.reload: Callable[[tuple[ModelConfig, ...]], None]
        self.own = Catalog(replace(settings, workers=settings.workers or 1))
        self._chooses, self._is_alone = not settings.workers, False
        self._folder = ""
        self._needs: dict[Source, Need] = {}
        """Of the versions that the workers run."""
        self._placing = threading.Lock()
        self._lock = threading.Condition()
        self._members: list[Member] = []
        self._started: list[Member] = []
        self._sources: set[Source] = set()
        self._switched_off: dict[Source, list[str]] = {}
        self._routes: Routes = {}
        self._announcement: tuple[Statuses, bool] = ({}, False)
        self._past_counts: Snapshot = {}
        self._open = self._stopping = False
        self._failure: Error | None = None

    def start(self, count: int) -> None:
        self._settings, self._folder = replace(self._settings, workers=count), self._scratch.folder()
        for place in range(count):
            threading.Thread(target=self._keep_alive, args=(place,), daemon=True).start()
        with self._lock:
            self._lock.wait_for(lambda: self._failure or len(self._members) == count)
        if self._failure:
            raise self._failure

    def open_ports(self) -> bool:
        """Have the workers serve. Returns False if the caller must serve `own`, since they would not help."""
        if self._chooses and not self._routes:  # Nothing is known of the models that will come.
            with contextlib.suppress(Error):
                self._reserve(None, Need())
        with self._placing, self._lock:
            if self._chooses and not self._needs and (self._routes or not self._members):
                self._is_alone = True
                self.own.route(self._routes)
                self.own.announce(*self._announcement)
            else:
                self._open = True
                for member in self._members:
                    member.tell("open_ports")
        if self._is_alone:
            self._dismiss()
        else:
            threading.Thread(target=self._keep_balanced, daemon=True).start()
        return self._open

    def _keep_balanced(self) -> None:
        while not self._stopping:
            time.sleep(balancing.SECONDS)
            crowds = {each: crowd for each in list(self._members) if (crowd := self._ask(each, "crowd"))}
            for member, surplus in zip(crowds, balancing.surpluses(list(crowds.values()))):
                if surplus:
                    self._ask(member, "shed", surplus)

    def _ask(self, member: Member, method: str, *arguments: Any) -> Any:
        return None if self._stopping else member.tell(method, *arguments)

    def stop(self) -> None:
        self._stopping = True
        if self._ports.http:
            self._ports.http.close()
        self._dismiss()

    def _dismiss(self) -> None:
        with self._lock:
            self._stopping = True
        children = [each.child for each in self._started]
        for child in children:
            child.terminate()
        limit = time.monotonic() + self._settings.drain_timeout + 3
        for child in children:
            try:
                child.wait(max(0, limit - time.monotonic()))
            except subprocess.TimeoutExpired:
                child.kill()

    def _keep_alive(self, place: int) -> None:
        """Keep one worker running, and pause for longer each time that it fails to start."""
        pause, ports = 0.0, self._ports
        while not self._stopping:
            descriptor = ports.http.fileno() if ports.http else None
            grpc_socket = None if place else ports.grpc_socket  # Only one process can listen on it.
            options = worker.WorkerOptions(self._settings, self._folder, descriptor, ports.grpc, grpc_socket)
            try:
                channel, workers_end = socket.socketpair()
                with channel, workers_end:
                    rpc.expose(self, channel)
                    self._live(Member(options, channel, workers_end))
                pause = 0.0
            except (Error, OSError) as error:
                if self._stopping:
                    return
                with self._lock:
                    self._failure = Error(f"a worker did not start: {error}", code="UNAVAILABLE")
                    self._lock.notify_all()
                log.error("%s", self._failure)
                pause = min(2 * pause + 0.5, _MAX_RESTART_PAUSE)
            time.sleep(pause)

    def _live(self, process: Member) -> None:
        """Bring a worker into service, and collect its metrics until it ends."""
        self._started.append(process)
        try:
            self._join(process)
            if self._open:
                log.info("worker %d is serving", process.child.pid)
            while not self._stopping:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    status = process.child.wait(1)
                    if not self._stopping:
                        log.error(
                            "worker %d ended with status %d; starting another", process.child.pid, status
                        )
                    return
                self._collect(process)
            process.child.wait()
        finally:
            process.child.kill()
            process.child.communicate()
            self._started.remove(process)
            with self._lock:
                if process in self._members:
                    self._members.remove(process)
                    self._past_counts = metrics.merge([self._past_counts, process.counts])
                    self._lock.notify_all()

    def _join(self, process: Member) -> None:
        """Bring a new worker up to date, while versions may come and go."""
        while True:
            with self._lock:
                if self._stopping:
                    raise rpc.Gone("the workers are stopping")
                missing, stale = self._sources - process.loaded, process.loaded - self._sources
                if not missing and not stale:
                    process.remote.call("route", self._routes)
                    process.remote.call("announce", *self._announcement)
                    if self._open:
                        process.remote.call("open_ports")
                    self._members.append(process)
                    self._lock.notify_all()
                    return
            for source in stale:
                process.unload(source)
            for source in missing:
                try:
                    self._scratch.restore()
                    process.load(source, self._describe(source))
                except Error:
                    if source in self._sources:
                        raise

    def load(self, source: Source, private_copy: Callable[[], Source] | None = None) -> None:
        try:
            if self._is_alone:
                self.own.load(source)
            elif (need := self._examine(source)) is None:
                self._spread(source)
            else:
                self._give_to_workers(source, private_copy or (lambda: source), need)
        except Exception:
            self.unload(source)
            raise

    def _examine(self, source: Source) -> Need | None:
        """Compile a version. Returns what the workers would need for it, or None if it stays here."""
        before = memory.used_memory() if self._chooses else 0
        servable, need = self.own.open(source, self._settings.op_threads), None
        if placement.belongs_to_supervisor(servable) or (
            self._chooses and placement.gains_by_threads(servable)
        ):
            self.own.add(servable)
        else:
            need = placement.need_of(source.path, memory.used_memory() - before) if self._chooses else Need()
        del servable
        release_memory()
        return need

    def _give_to_workers(self, source: Source, private_copy: Callable[[], Source], need: Need) -> None:
        try:
            if self._chooses:
                self._reserve(source, need)
            # A worker that starts later must find the same files.
            self._spread(private_copy(), placement.loads_at_once(need) if self._chooses else None)
        except Error as error:
            if not self._chooses:
                raise
            self.unload(source)
            self.own.load(source)  # If the fault is the version's, this raises it too.
            self._spread(source)
            log.warning("%s runs in one process: %s", source, error)

    def _reserve(self, source: Source | None, need: Need) -> None:
        """Set memory aside for a version, and start the workers if it is the first. Raises if it is short."""
        with self._placing:
            if self._is_alone or self._stopping:
                raise self._failure or Error("the server has no workers")
            count = self._settings.workers
            # The first version must leave room for the one that will replace it.
            affordable = placement.affordable_workers(
                sum(self._needs.values(), need) if count else need + need
            )
            if affordable < max(count, 2):
                raise Error("there is too little memory for it in each worker", code="RESOURCE_EXHAUSTED")
            if not count:
                count = min(affordable, placement.most_workers(self._settings))
                try:
                    self.start(count)
                except Error:
                    self._dismiss()
                    with self._lock:
                        self._lock.wait_for(lambda: not self._members)
                    raise
                log.info("started %d workers", count)
            if source:
                self._needs[source] = need

    def _spread(self, source: Source, most: int | None = None) -> None:
        """Have each worker load a version, or link to it. While they serve, at most half do so at once."""
        description, workers = self._describe(source), self._settings.workers
        at_once = max(1, min(most or workers, workers // 2 if self._open else workers))
        while True:
            with self._lock:
                self._lock.wait_for(lambda: self._members or description)
                behind = [each for each in self._members if source not in each.loaded]
                if not behind:
                    self._sources.add(source)
                    return
            with ThreadPoolExecutor(at_once) as pool:
                list(pool.map(lambda member: member.load(source, description), behind))

    def _describe(self, source: Source) -> sharing.Description | None:
        if servable := self.own.servables.get(source):
            model = servable.model
            return sharing.Description(
                model.signatures,
                model.signature_defs,
                servable.batching,
                servable.guessed_signature,
                model.path,
                model.stateful,
            )
        return None

    def unload(self, source: Source) -> None:
        with self._lock:
            self._sources.discard(source)
            self._switched_off.pop(source, None)
            self._needs.pop(source, None)
            members = [member for member in self._members if source in member.loaded]
        for member in members:
            member.unload(source)
        if source in self.own.servables:
            self.own.unload(source)
        if self._folder:
            shutil.rmtree(sharing.weights_folder(self._folder, source), ignore_errors=True)

    def route(self, routes: Routes) -> None:
        with self._lock:
            self._routes = routes
            if self._is_alone:
                self.own.route(routes)
            for member in self._members:
                member.tell("route", routes)

    def announce(self, statuses: Statuses, ready: bool) -> None:
        with self._lock:
            self._announcement = statuses, ready
            if self._is_alone:
                self.own.announce(statuses, ready)
            for member in self._members:
                member.tell("announce", statuses, ready)

    def sample(self, name: str) -> dict[str, Any] | None:
        versions = self._routes[name].versions
        if servable := self.own.servables.get(versions[max(versions)]):
            return servable.sample_request()
        return next((member.tell("sample", name) for member in self._members), None)

    def _collect(self, process: Member) -> None:
        with process.collecting:  # An older count must not replace a newer one.
            process.counts = self._ask(process, "snapshot") or process.counts

    # Workers call these methods, and `reload`.

    def metrics(self) -> Snapshot:
        for member in list(self._members):
            self._collect(member)
        with self._lock:
            counts = [member.counts for member in self._members]
            return metrics.merge([metrics.snapshot(), self._past_counts, *counts])

    def warn_once(self, text: str) -> None:
        ignored.warn_once(text)

    def switch_off(self, source: Source, names: Sequence[str]) -> None:
        """Pass on what one worker's self-check has found. A worker that loads the version later asks."""
        self._switched_off.setdefault(source, []).extend(names)
        for process in list(self._started):
            with contextlib.suppress(rpc.Gone):
                process.remote.call("switch_off", source, names)

    def switched_off(self, source: Source) -> list[str]:
        return self._switched_off.get(source, [])

    def call_model(self, source: Source, expiry: float | None, method: str, arguments: Sequence[Any]) -> Any:
        servable = self.own.servables.get(source)
        if servable is None:
            raise Error(f"{source} has been unloaded", code="UNAVAILABLE")
        deadlines.expiry.set(expiry)
        return getattr(servable.model, method)(*arguments)

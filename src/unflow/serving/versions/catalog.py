"""The versions that this process has loaded, and which of them answers a request."""

import gc
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

import unflow
from unflow._process import reclaiming
from unflow.dtypes import Array
from unflow.errors import Error
from unflow.serving import metrics
from unflow.serving.logs import log
from unflow.serving.servable import Servable, Source
from unflow.serving.settings import Sampling, Settings
from unflow.serving.versions.checking import Checker
from unflow.serving.versions.warm_up import calibration_for, warm_up

_UNLOAD_PATIENCE = 30


class NotServed(Error):
    """The model or version is not served. The message has TensorFlow Serving's words, which clients match."""

    code = "NOT_FOUND"

    def __init__(self, name: str, choice: int | str | None) -> None:
        wanted = f"Latest({name})" if choice is None else f"Specific({name}, {choice})"
        super().__init__(f"Servable not found for request: {wanted}")


@dataclass(frozen=True)
class Route:
    """The versions of one model that take traffic, and the labels that point at them."""

    versions: Mapping[int, Source] = field(default_factory=dict)
    labels: Mapping[str, int] = field(default_factory=dict)
    sampling: Sampling | None = None


@dataclass(frozen=True)
class Status:
    """A version's state in TensorFlow Serving's terms, such as AVAILABLE, and its error if it failed."""

    state: str
    code: str = "OK"
    message: str = ""


Routes: TypeAlias = Mapping[str, Route]
Statuses: TypeAlias = Mapping[str, Mapping[int, Status]]


class Host(Protocol):
    """The place where versions are loaded: one process's catalog, or the supervisor of several."""

    def load(self, source: Source, private_copy: Callable[[], Source] | None = None) -> None:
        """Make a version ready, without giving it traffic. `private_copy` gives files that stay."""

    def unload(self, source: Source) -> None: ...

    def route(self, routes: Routes) -> None:
        """Switch every model's traffic to these versions and labels, in one step."""

    def announce(self, statuses: Statuses, ready: bool) -> None:
        """Publish statuses. It follows `route`, so no worker reports a version that another lacks."""

    def sample(self, name: str) -> dict[str, Any] | None:
        """A small REST request that the model is known to answer."""


class Catalog:
    """The `Host` of the versions that this process runs."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.servables: dict[Source, Servable] = {}
        self.statuses: Statuses = {}
        self.ready = False
        self._checkers: dict[Source, Checker] = {}
        self._routes: dict[str, dict[int | str | None, Servable | int]] = {}

    def load(self, source: Source, private_copy: object = None) -> None:
        self.add(self.open(source, self.settings.op_threads))
        release_memory()

    def open(
        self, source: Source, threads: int | None, allocate: Callable[[str, Array], Array] | None = None
    ) -> Servable:
        settings = self.settings
        ops = [plugin for name, plugin in settings.model_plugins if name == source.name]
        model = unflow.load(
            source.path,
            tags=settings.tags,
            device=settings.device,
            precision=settings.precision,
            calibration=calibration_for(source, settings),
            tolerance=settings.tolerance,
            threads=threads,
            allocate=allocate,
            ops=ops,
        )
        model.confine_files()
        if model.calibration:
            log.info("%s: %s", source, model.calibration.summary)
        model.fallbacks.listener = lambda fallback: metrics.fallbacks.add((source.name, *fallback))
        servable = Servable(source, model, settings)
        servable.compile()
        return servable

    def add(self, servable: Servable) -> None:
        """Warm up a compiled version, and keep it. It gets no traffic until it is routed to."""
        checker = Checker(servable.source, self.found_fault)
        if self.settings.self_check:
            servable.model.compilation.sampler = checker
        if not servable.model.stateful:
            servable.pack_strings()
            servable.rehearse()
        checker.takes_samples = True
        warm_up(servable)
        servable.model.loaded.evaluator.shared.is_serving = True
        self.servables[servable.source], self._checkers[servable.source] = servable, checker
        checker.start()

    def found_fault(self, source: Source, names: Sequence[str]) -> None:
        """Is told what a self-check has switched off in this process."""

    def unload(self, source: Source) -> None:
        """Drop a version, once its requests have finished."""
        servable = self.servables.pop(source, None)
        if checker := self._checkers.pop(source, None):
            checker.stop()
        limit = time.monotonic() + _UNLOAD_PATIENCE
        while servable and servable.requests and time.monotonic() < limit:
            time.sleep(0.01)
        del servable
        release_memory()

    def route(self, routes: Routes) -> None:
        table = {}
        for name, route in routes.items():
            choices: dict[int | str | None, Servable | int] = {
                version: self.servables[source] for version, source in route.versions.items()
            }
            for source in route.versions.values():
                self.servables[source].sampling = route.sampling
            if route.versions:
                choices[None] = choices[max(route.versions)]
            for label, version in route.labels.items():
                choices[label] = choices.get(version, version)
            table[name] = choices
        self._routes = table

    def announce(self, statuses: Statuses, ready: bool) -> None:
        self.statuses, self.ready = statuses, ready

    @property
    def names(self) -> list[str]:
        return list(self._routes)

    def __contains__(self, name: str) -> bool:
        return name in self._routes

    def find(self, name: str, choice: int | str | None = None) -> Servable:
        """The version that answers a request. `choice` is a number, a label, or None for the highest."""
        choices = self._routes.get(name)
        found = choice if choices is None else choices.get(choice, choice)
        if isinstance(found, Servable):
            return found
        if isinstance(found, str) and choices is not None:
            raise Error(f"Unrecognized servable version label: {found}")
        raise NotServed(name, found)

    def status(self, name: str, choice: int | str | None = None) -> dict[int, Status]:
        """The status of one version, or of all that have been seen, highest first."""
        known = self.statuses.get(name, {})
        if isinstance(choice, str):
            choice = self.find(name, choice).version
        found = {version: known[version] for version in sorted(known)[::-1] if choice in (None, version)}
        if not found:
            raise NotServed(name, choice)
        return found

    def sample(self, name: str) -> dict[str, Any] | None:
        return self.find(name).sample_request()


def release_memory() -> None:
    """Give an unloaded model's memory back: it is full of cycles, and glibc keeps what has been freed."""
    gc.collect()
    reclaiming.release()

"""Keeps one model's loaded versions in step with its storage and its version policy."""

import itertools
import math
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from unflow._process import giving_way
from unflow.errors import Error, FileError
from unflow.formats.models import is_packed
from unflow.serving import metrics
from unflow.serving.logs import as_error, log
from unflow.serving.servable import Source
from unflow.serving.settings import ModelConfig, Settings
from unflow.serving.versions.catalog import Host, Route, Status, release_memory
from unflow.serving.versions.copies import Scratch
from unflow.serving.versions.storage import Assets, Storage, located, open_storage

_QUIET_SECONDS = 0.5
_MAX_ENDED = 100
_serials = itertools.count()
_loading = threading.Semaphore(4)


@dataclass(frozen=True)
class _Failure:
    """A failed load: the state of the files, the number of attempts on them, and the time of the next."""

    fingerprint: object
    attempts: int
    retry_at: float


@dataclass(frozen=True)
class _Loaded:
    """The files that a version was loaded from."""

    assets: Assets
    copy: Path | None


def _detached(error: Error) -> Error:
    """The error without its traceback, which would keep everything that the failed load had read."""
    return Error(str(error), code=error.code)


class Watcher:
    """Loads and unloads one model's versions. Its own thread polls, so slow storage delays no other model.

    A new config takes effect in two steps, so that one edit can change several models together. `propose`
    loads its versions, which get no traffic yet. `commit` then routes to them, or `withdraw` drops them.
    """

    def __init__(
        self, name: str, settings: Settings, host: Host, scratch: Scratch, publish: Callable[[], None]
    ) -> None:
        self.name, self._settings, self._host, self._scratch = name, settings, host, scratch
        self._publish = publish
        self.lock = threading.RLock()
        """Held while versions are loaded, switched or unloaded."""
        # Other threads read these without the lock, so each is replaced and never edited.
        self.route = Route()
        self.proposed_route = Route()
        self.statuses: dict[int, Status] = {}
        self.last_error: Error | None = None
        """The latest reason for which a version is not served."""
        self.given_up = False
        """Whether every version has failed all its attempts."""
        self._config: ModelConfig | None = None
        self._proposal: ModelConfig | None = None
        self._loaded: dict[Source, _Loaded] = {}
        self._failures: dict[tuple[str, str], _Failure] = {}
        """By base path, and the path of the version."""
        self._first_look = True
        self._storages: dict[str, Storage] = {}
        self._logged: dict[str, str] = {}
        """What was last logged of each config, by its `repr`."""
        self._closed = threading.Event()
        threading.Thread(target=self._poll, name="unflow-watcher", daemon=True).start()

    def propose(self, config: ModelConfig) -> None:
        """Load the versions that a config needs, and list them in `proposed_route`."""
        self._proposal = config  # Before the lock: a poll that is under way must not unload what it names.
        with self.lock:
            self.proposed_route = self._load_for(config)
            self._first_look = False

    def commit(self) -> None:
        """Make the proposal the config. The caller holds the lock, publishes, and then calls `tidy`."""
        self._config, self._proposal = self._proposal, None
        self._logged = {key: each for key, each in self._logged.items() if key == repr(self._config)}
        self._set_route(self.proposed_route)
        self.proposed_route = Route()

    def withdraw(self) -> None:
        """Drop the proposal, and unload the versions that only it needed."""
        with self.lock:
            self._proposal, self.proposed_route = None, Route()
            self.tidy()

    def close(self) -> None:
        """Stop watching, and unload every version. The caller has already stopped publishing the route."""
        with self.lock:
            self._closed.set()
            self._config, self.route = None, Route()
            self.withdraw()

    def tidy(self) -> None:
        """Unload the versions that neither the config nor the proposal needs."""
        with self.lock:
            needed = {*self.route.versions.values(), *self.proposed_route.versions.values()}
            for source in [each for each in self._loaded if each not in needed]:
                self._host.unload(source)
                if copy := self._loaded.pop(source).copy:
                    self._scratch.discard(copy)
                log.info("%s: unloaded", source)
                self._report(source.version, Status("END"))
            bases = {config.base_path for config in (self._config, self._proposal) if config}
            self._storages = {base: each for base, each in self._storages.items() if base in bases}
            self._failures = {key: each for key, each in self._failures.items() if key[0] in bases}

    def _poll(self) -> None:
        while not self._closed.wait(self._settings.version_poll or 1):
            try:
                with self.lock:
                    self._refresh()
                    for copy in filter(None, (each.copy for each in self._loaded.values())):
                        self._scratch.restore(copy)  # A model may read an asset long after it has loaded.
            except Exception as exception:
                self._log_once(None, as_error(exception))

    def _refresh(self) -> None:
        # Without polling, there is still a first version to wait for, or a load to try again.
        retrying = any(failure.retry_at < math.inf for failure in self._failures.values())
        if not self._config or not (self._settings.version_poll or retrying or not self.route.versions):
            return
        route = self._load_for(self._config)
        if proposal := self._proposal:
            if proposal == self._config:
                self.proposed_route = route
            named = {*(proposal.specific or ()), *proposal.labels.values()}
            kept = {version: each for version, each in self.route.versions.items() if version in named}
            route = Route({**kept, **route.versions}, route.labels, route.sampling)
        if route != self.route:
            self._set_route(route)
            self._publish()
            self.tidy()

    def _load_for(self, config: ModelConfig) -> Route:
        """The route for a config, with its versions loaded. What is serving stays if nothing else loads."""
        chosen: dict[int, Source] = {}
        try:
            self._choose(config, chosen)
            self._logged.pop(repr(config), None)
        except Exception as exception:
            self._log_once(config, as_error(exception))
        return Route(chosen or self.route.versions, config.labels, config.sampling)

    def _choose(self, config: ModelConfig, chosen: dict[int, Source]) -> None:
        """Fill `chosen` with the versions that the policy wants and that load. Raises if some are missing."""
        base = config.base_path
        if base not in self._storages:
            self._storages[base] = open_storage(base)
        found = self._storages[base].versions()
        wanted = sorted(found.keys() if config.specific is None else found.keys() & config.specific)[::-1]
        self._failures = {
            key: each for key, each in self._failures.items() if key[0] != base or key[1] in found.values()
        }
        loaded = {source.origin: source for source in self._loaded}
        storage_error = None
        for version in wanted:
            if len(chosen) == config.latest:
                break
            source = loaded.get(found[version])
            if source is None or self._loaded[source].assets.grew():
                try:
                    source = self._try(base, version, found[version]) or source
                except Error as error:  # The other versions may still be readable.
                    storage_error = _detached(error)
            if source:
                chosen[version] = source
        failures = [self._failures.get((base, found[version])) for version in wanted]
        self.given_up = bool(wanted) and all(each and each.retry_at == math.inf for each in failures)
        if storage_error:
            raise storage_error
        if missing := sorted((config.specific or set()) - found.keys()):
            raise FileError(f"{base} lacks the versions {missing}", code="NOT_FOUND")
        if not found:
            raise FileError(f"{base} has no model and no numbered versions", code="NOT_FOUND")

    def _log_once(self, config: ModelConfig | None, error: Error) -> None:
        """Log a problem, unless the last poll had the same one."""
        self.last_error = _detached(error)
        if str(error) != self._logged.get(repr(config)):
            log.warning("model %r: %s", self.name, error)
        self._logged[repr(config)] = str(error)

    def _try(self, base: str, version: int, origin: str) -> Source | None:
        """Load a version, unless it is still being copied, or has failed and is not due again."""
        storage, key = self._storages[base], (base, origin)
        fingerprint, failure = storage.fingerprint(origin), self._failures.get(key)
        if failure and failure.fingerprint != fingerprint:
            failure = None
        if failure and time.monotonic() < failure.retry_at:
            return None
        if not self._first_look and not failure:
            time.sleep(_QUIET_SECONDS)
            if storage.fingerprint(origin) != fingerprint:
                self._failures[key] = _Failure(None, 0, 0)
                return None
        self._report(version, Status("LOADING"))
        started = time.monotonic()
        try:
            with _loading, giving_way.to_requests():
                source = self._load(storage, version, origin, fingerprint)
        except Exception as exception:
            source = None
            self._fail(version, key, as_error(exception), fingerprint, failure.attempts if failure else 0)
        if source is None:
            release_memory()
            return None
        self._failures.pop(key, None)
        seconds = time.monotonic() - started
        metrics.load_attempts.add((origin, "success"))
        metrics.load_latency.add((origin,), seconds * 1e6)
        log.info("%s: loaded from %s in %.1f s", source, origin, seconds)
        return source

    def _load(self, storage: Storage, version: int, origin: str, fingerprint: object) -> Source:
        path = origin if storage.remote else located(origin)
        source = Source(self.name, version, path, origin, next(_serials))
        copy: Path | None = None

        def private_copy() -> Source:
            nonlocal source, copy
            if copy is None:
                folder = self._scratch.new_copy()
                try:
                    source = replace(source, path=str(storage.copy(origin, folder)))
                    self._scratch.keep(folder)
                except BaseException:
                    self._scratch.discard(folder)
                    raise
                copy = folder
            return source

        try:
            self._host.load(
                private_copy() if storage.remote or is_packed(Path(path)) else source, private_copy
            )
            assets = Assets(path)
            if storage.fingerprint(origin) != fingerprint:
                self._host.unload(source)
                raise FileError(f"{origin} changed while it was being read")
        except Exception as exception:
            if copy:
                self._scratch.discard(copy)
            error = as_error(exception)
            raise Error(str(error).replace(source.path, path), code=error.code) from None
        self._loaded[source] = _Loaded(assets, copy)
        return source

    def _fail(
        self, version: int, key: tuple[str, str], error: Error, fingerprint: object, earlier: int
    ) -> None:
        settings = self._settings
        exhausted = 0 <= settings.load_retries <= earlier
        retry_at = math.inf if exhausted else time.monotonic() + settings.load_retry_pause
        self._failures[key] = _Failure(fingerprint, earlier + 1, retry_at)
        self.last_error = _detached(error)
        metrics.load_attempts.add((key[1], "fail"))
        log.error("model %r version %d did not load: %s", self.name, version, self.last_error)
        self._report(version, Status("END", error.code, str(error)))

    def _report(self, version: int, status: Status) -> None:
        if version not in self.route.versions:  # It may be served from an earlier base path.
            self._set_statuses({version: status})
            self._publish()

    def _set_route(self, route: Route) -> None:
        leaving = dict.fromkeys(self.route.versions, Status("UNLOADING"))
        self.route = route
        self._set_statuses(leaving | dict.fromkeys(route.versions, Status("AVAILABLE")))

    def _set_statuses(self, news: Mapping[int, Status]) -> None:
        statuses = {**self.statuses, **news}
        ended = sorted(version for version, status in statuses.items() if status.state == "END")
        for version in ended[:-_MAX_ENDED]:
            del statuses[version]
        self.statuses = statuses

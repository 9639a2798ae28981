"""The list of served models, as it is given at the start, by a config file or by a reload request."""

import contextlib
import threading
import time
from collections.abc import Iterable

from unflow.errors import Error
from unflow.serving import config_files
from unflow.serving.logs import log
from unflow.serving.settings import ModelConfig, Settings
from unflow.serving.versions.catalog import Host
from unflow.serving.versions.copies import Scratch
from unflow.serving.versions.watcher import Watcher


class _NotReady(Error):
    """A config cannot take effect, because a version that one of its labels needs is not loaded."""

    code = "FAILED_PRECONDITION"


class Lifecycle:
    """Gives each model a watcher, and applies each new config whole, once its versions have loaded."""

    def __init__(self, settings: Settings, host: Host, scratch: Scratch) -> None:
        self._settings, self._host, self._scratch = settings, host, scratch
        self._watchers: dict[str, Watcher] = {}
        """Replaced and never edited. It includes the new models of a config that is not in effect yet."""
        self._in_effect: tuple[ModelConfig, ...] = ()
        self._in_file: tuple[ModelConfig, ...] = ()
        """The models of the config file, as it was last applied."""
        self._ready = False
        self._reloading, self._publishing = threading.Lock(), threading.Lock()

    def start(self) -> None:
        """Apply the first config. Returns when each model has been tried, and one is available."""
        settings = self._settings
        models = config_files.read_models(settings.config_file) if settings.config_file else settings.models
        self._apply(models or ())
        self._in_file = models or ()
        if settings.config_file and settings.config_poll > 0:
            threading.Thread(target=self._poll, args=(settings.config_file, models), daemon=True).start()
        while (watchers := list(self._watchers.values())) and not self.available():
            if not settings.wait_for_models or all(watcher.given_up for watcher in watchers):
                raise _first_error(watchers)
            time.sleep(0.05)

    def available(self) -> list[str]:
        return [name for name, watcher in self._watchers.items() if watcher.route.versions]

    def reload(self, models: tuple[ModelConfig, ...]) -> None:
        """Replace the whole list. A model that cannot be loaded is an error, but stays on the list."""
        with self._reloading:
            config_files.check_prefixes(models, self._in_file, self._settings.prediction_log_dir)
            try:
                self._apply(models)
            except _NotReady:
                self._withdraw()
                raise
            for watcher, model in zip(self._watchers.values(), models):
                origins = [source.origin for source in watcher.route.versions.values()]
                if not any(f"{origin}/".startswith(f"{model.base_path}/") for origin in origins):
                    raise _first_error([watcher])

    def _apply(self, models: tuple[ModelConfig, ...]) -> None:
        """Load what the models need, and then switch all their versions and labels in one step.

        After `_NotReady`, the old config is still in effect, and what has loaded is kept for the next try.
        """
        old = self._watchers
        new = {
            model.name: old.get(model.name)
            or Watcher(model.name, self._settings, self._host, self._scratch, self._publish)
            for model in models
        }
        self._watchers = old | new
        loads = [threading.Thread(target=new[each.name].propose, args=[each], daemon=True) for each in models]
        for load in loads:
            load.start()
        for load in loads:
            load.join()
        with contextlib.ExitStack() as locks:
            for watcher in new.values():
                locks.enter_context(watcher.lock)
            for model in models:
                self._check_labels(model, new[model.name])
            with self._publishing:
                for watcher in new.values():
                    watcher.commit()
                self._watchers, self._in_effect = new, models
            self._publish()
        for name, watcher in (old | new).items():
            watcher.tidy() if name in new else watcher.close()

    def _withdraw(self) -> None:
        """Drop a config that did not take effect, with the versions and the models that only it had."""
        watchers = self._watchers
        self._watchers = {model.name: watchers[model.name] for model in self._in_effect}
        self._publish()
        for name, watcher in watchers.items():
            watcher.withdraw() if name in self._watchers else watcher.close()

    def _check_labels(self, model: ModelConfig, watcher: Watcher) -> None:
        """A label of a model that is serving may be added or moved only to a version that has loaded."""
        for label, version in model.labels.items() if watcher.route.versions else ():
            earlier = watcher.route.labels.get(label)
            if earlier == version or version in watcher.proposed_route.versions:
                continue
            if earlier is not None or not self._settings.allow_early_labels:
                problem = f"label {label!r} of model {model.name!r} cannot point at version {version}"
                failure = watcher.statuses[version].message if version in watcher.statuses else ""
                reason = failure or "it is missing, is still being copied, or is left out by the policy"
                raise _NotReady(f"{problem}, which is not available: {reason}")

    def _publish(self) -> None:
        """Tell the host every model's route and statuses."""
        with self._publishing:
            watchers = self._watchers
            # Statuses first: a watcher changes its route before them.
            statuses = {name: watcher.statuses for name, watcher in watchers.items()}
            routes = {name: watcher.route for name, watcher in watchers.items()}
            # Once ready, always: a broken model that is added later must not take every replica out.
            self._ready = self._ready or all(route.versions for route in routes.values())
            self._host.route(routes)
            self._host.announce(statuses, self._ready)

    def _poll(self, path: str, applied: tuple[ModelConfig, ...] | None) -> None:
        """Apply the config file whenever it differs from the last one that was applied."""
        logged, waiting = "", False
        while True:
            time.sleep(self._settings.config_poll)
            was_waiting, waiting = waiting, False
            try:
                models = config_files.read_models(path)
                if models != applied:
                    if models is None:  # An editor empties a file before it writes it.
                        raise Error(f"{path} is empty. To serve no model, write `model_config_list {{}}`")
                    with self._reloading:
                        self._apply(models)
                        self._in_file = models
                    log.info("%s has changed, and is in effect", path)
                    applied, was_waiting = models, False
                logged = ""
            except Error as error:
                waiting = isinstance(error, _NotReady)
                if str(error) != logged:
                    log.error("the config stays as it was%s: %s", " for now" * waiting, error)
                logged = str(error)
            if was_waiting and not waiting:
                with self._reloading:
                    self._withdraw()


def _first_error(watchers: Iterable[Watcher]) -> Error:
    watcher = next(iter(watchers))
    last_error = watcher.last_error or Error("its files are still being written", code="UNAVAILABLE")
    return Error(f"model {watcher.name!r}: {last_error}", code=last_error.code)

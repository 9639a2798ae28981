"""What all protocols share: admitting a request, running it, counting it and logging it."""

import asyncio
import functools
import weakref
from collections.abc import Callable
from time import monotonic
from typing import Protocol, TypeVar

from unflow._process import giving_way, reclaiming
from unflow._process.cpus import available_cpus
from unflow.errors import Error
from unflow.serving import metrics
from unflow.serving.batching import Batcher
from unflow.serving.calls import Call
from unflow.serving.joining import Inference, Joiner
from unflow.serving.observing import exchanges
from unflow.serving.observing.observer import Observer
from unflow.serving.observing.prediction_log import PredictionLog
from unflow.serving.scheduler import Lane
from unflow.serving.servable import Servable
from unflow.serving.settings import MIB, Batching, ModelConfig
from unflow.serving.versions.catalog import Catalog

T = TypeVar("T")

_SMALL_BODY = 128 << 10
_ENDED_VERSIONS_IN_METRICS = 3
_SECONDS_TO_CLOSE_LOGS = 1.5


class Control(Protocol):
    """The operations that concern the whole server, and not one worker. Both may block."""

    def reload(self, models: tuple[ModelConfig, ...]) -> None: ...

    def metrics(self) -> metrics.Snapshot: ...


class Core:
    """The state that a process's requests share. It is used on the event loop only."""

    def __init__(self, catalog: Catalog, control: Control) -> None:
        self.settings, self.catalog, self.control = catalog.settings, catalog, control
        self.draining = False
        largest = self.settings.max_request_bytes
        self.free_bytes = max(4 * largest // self.settings.workers, largest, 256 * MIB)
        """The budget that is left for the bodies of requests that are being read, waiting or running."""
        self._lanes: dict[str, Lane] = {}
        giving_way.has_requests = self._has_requests
        self._batchers = weakref.WeakKeyDictionary[Servable, Batcher]()
        self._joiners = weakref.WeakKeyDictionary[Servable, Joiner]()
        self.observer = (
            Observer(self.settings) if self.settings.access_log or self.settings.collector else None
        )
        self._prediction_log: PredictionLog | None = None

    def _has_requests(self) -> bool:
        """Any thread may ask."""
        return any(lane.requests for lane in list(self._lanes.values()))

    def hold(self, size: int, whole: int) -> None:
        """Take `size` from `free_bytes` for a body of `whole` bytes so far. The caller always gives it back.

        A small body always passes, so that a few large ones that arrive slowly cannot shut everyone out.
        """
        self.free_bytes -= size
        if self.observer and (exchange := exchanges.current.get()):
            exchange.request_bytes = whole
        if whole > reclaiming.NOTABLE_BYTES:  # It takes memory even if it never reaches a model.
            reclaiming.note(whole)
        if self.free_bytes < 0 and whole > _SMALL_BODY:
            raise Error(
                "the server holds too many large requests; try again later", code="RESOURCE_EXHAUSTED"
            )

    def is_quick(self, name: str) -> bool:
        """Whether a model's requests cost little beside their way to a thread and back."""
        return (lane := self._lanes.get(name)) is not None and lane.is_quick

    def admit(self, servable: Servable) -> Lane:
        """Return the model's queue, or refuse the request if that is full."""
        lane = self._lanes.get(servable.name)
        if lane is None:
            # Any free core may be used, since one gRPC channel brings all its requests to one worker.
            threads = self.settings.request_threads or 4 * self.settings.cores
            # A thread that waits for a device leaves its core to one that decodes.
            cores = available_cpus() + self.settings.device_runs
            lane = self._lanes[servable.name] = Lane(cores, threads, self.settings.max_queue)
        batcher = servable.batching and self._batchers.get(servable)
        lane.check_room(batcher.requests if batcher else 0)
        return lane

    async def infer(
        self,
        servable: Servable,
        api: str,
        decode: Callable[[], Call[T]],
        expiry: float,
        *,
        again: bool = False,
    ) -> T:
        """Decode, run and encode a request, all off the event loop.

        Every call of a model passes here. With `again`, an earlier call had the same request's examples.
        """
        started = monotonic()
        if api in ("Classify", "Regress") and not again:
            decode = functools.partial(_counting_examples, servable.name, decode)
        if self.observer or servable.sampling:
            decode = self._observed(servable, api, decode)
        lane = self.admit(servable)
        lane.requests += 1
        servable.requests += 1
        try:
            if servable.batching is None:
                answer = await lane.run(Inference(servable, api, decode, self._joiner(servable)), expiry)
            else:
                answer = await self._infer_batched(servable, servable.batching, lane, api, decode, expiry)
        except BaseException as exception:
            if metrics.version_requests.add((servable.name, servable.version, _code(exception, expiry))):
                metrics.forget_versions(self._is_in_metrics)
            raise
        finally:
            lane.requests -= 1
            servable.requests -= 1
        if metrics.version_latency.add((servable.name, servable.version), (monotonic() - started) * 1e6):
            metrics.forget_versions(self._is_in_metrics)
        return answer

    def _joiner(self, servable: Servable) -> Joiner | None:
        if not servable.joins:
            return None
        return self._joiners.get(servable) or self._joiners.setdefault(servable, Joiner())

    async def _infer_batched(
        self,
        servable: Servable,
        batching: Batching,
        lane: Lane,
        api: str,
        decode: Callable[[], Call[T]],
        expiry: float,
    ) -> T:
        if (batcher := self._batchers.get(servable)) is None:
            # With a strong reference, the batcher would keep an unloaded version in memory.
            batcher = self._batchers[servable] = Batcher(weakref.proxy(servable), batching, lane)
        call = await lane.run(decode, expiry)
        outputs = await batcher.run(api, call, expiry)
        return await lane.run(lambda: call.reply(outputs), expiry)

    def _observed(self, servable: Servable, api: str, decode: Callable[[], Call[T]]) -> Callable[[], Call[T]]:
        """As `decode`, with the call sampled for the prediction log and timed for its exchange."""
        if sampling := servable.sampling:
            self._prediction_log = self._prediction_log or PredictionLog(self.settings)
            decode = self._prediction_log.sampled(sampling, servable, api, decode)
        if self.observer and (exchange := exchanges.current.get()):
            exchange.model, exchange.version = servable.name, servable.version
            decode = exchange.timed(decode)
        return decode

    def count(self, name: str, api: str, entrypoint: str, started: float, code: str = "OK") -> None:
        """Add a finished request to the metrics, and say in its exchange how it ended."""
        if code != "OK":
            # Without the name of an unknown model, or any client could add series without end.
            metrics.request_count.add((name if name in self.catalog else "", code))
        else:
            metrics.request_latency.add((name, api, entrypoint), (monotonic() - started) * 1e6)
        if self.observer and (exchange := exchanges.current.get()):
            exchange.entrypoint, exchange.api, exchange.code = entrypoint, api, code
            exchange.model = name if name in self.catalog else exchange.model

    def metrics_page(self) -> str:
        """The whole server's metrics, in Prometheus's text format. It blocks, so a thread calls it."""
        return metrics.render(metrics.only_versions(self.control.metrics(), self._is_in_metrics))

    def _is_in_metrics(self, name: str, version: int) -> bool:
        """Whether a version keeps its series: it is loaded, or is among the highest few that have ended."""
        statuses = self.catalog.statuses.get(name, {})
        ended = sorted(each for each, status in statuses.items() if status.state == "END")
        return version in statuses and version not in ended[:-_ENDED_VERSIONS_IN_METRICS]

    def close_logs(self) -> None:
        """Write what the logs still hold. A disk or a collector that hangs does not keep the server."""
        deadline = monotonic() + _SECONDS_TO_CLOSE_LOGS
        if self._prediction_log:
            self._prediction_log.spool.close(deadline)
        if self.observer:
            self.observer.close(deadline)


def _counting_examples(name: str, decode: Callable[[], Call[T]]) -> Call[T]:
    call = decode()
    metrics.example_counts.add((name,), len(call.inputs["inputs"]))
    return call


def _code(exception: BaseException, expiry: float) -> str:
    """The status of a request that ends with this exception."""
    if isinstance(exception, asyncio.CancelledError):
        return "DEADLINE_EXCEEDED" if monotonic() >= expiry else "CANCELLED"
    return exception.code if isinstance(exception, Error) else "INTERNAL"

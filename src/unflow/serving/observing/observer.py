"""Passes each finished request to the traces and the access log."""

from time import monotonic
from typing import TYPE_CHECKING

from unflow.serving import ignored
from unflow.serving.observing.access_log import AccessLog
from unflow.serving.observing.exchanges import Exchange
from unflow.serving.settings import Collector, Settings

if TYPE_CHECKING:
    from unflow.serving.observing.tracing import Tracing

_PROBES = ("ServerLive", "ServerReady")


class Observer:
    """One process's access log and traces, of which at least one is on."""

    def __init__(self, settings: Settings) -> None:
        self._access_log = AccessLog(settings.access_log) if settings.access_log else None
        self._tracing = settings.collector and self._start_tracing(settings.collector)
        self.trace_headers = self._tracing.headers if self._tracing else frozenset[str]()

    def _start_tracing(self, collector: Collector) -> "Tracing | None":
        try:
            from unflow.serving.observing.tracing import Tracing

            return Tracing(collector, self._log)
        except Exception as error:  # The SDK raises many kinds for a variable that it cannot use.
            ignored.say("the collector of traces", f"OpenTelemetry did not start: {error}")
            return None

    def finish(self, exchange: Exchange) -> None:
        """Record an exchange. Health checks and other requests that are for no API get no span."""
        exchange.ended = monotonic()
        is_traced = exchange.entrypoint and exchange.api not in _PROBES
        if not (self._tracing and is_traced and self._tracing.spool.put(exchange)):
            self._log(exchange)

    def _log(self, exchange: Exchange) -> None:
        if self._access_log:
            self._access_log.spool.put(exchange)

    def close(self, deadline: float) -> None:
        if self._tracing:
            self._tracing.spool.close(deadline)
        if self._access_log:
            self._access_log.spool.close(deadline)
        if self._tracing:
            self._tracing.export(deadline)

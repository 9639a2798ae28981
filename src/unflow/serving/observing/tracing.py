"""OpenTelemetry traces, by its own SDK. This module needs the extra `otel`.

The server calls nobody while it answers, so no span has to be open meanwhile. Spans are made afterwards, on
a background thread, from the times in an `Exchange`.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from importlib import import_module

from opentelemetry import propagate, trace
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter, SpanExporter

from unflow.serving.observing.exchanges import Exchange
from unflow.serving.observing.spool import Spool
from unflow.serving.settings import Collector

_MOST_WAITING = 2048
_SHARE_OF_A_CORE = 0.25
# The codes that OpenTelemetry's conventions count as a gRPC server's own failure.
_SERVER_FAULTS = ("UNKNOWN", "DEADLINE_EXCEEDED", "UNIMPLEMENTED", "INTERNAL", "UNAVAILABLE", "DATA_LOSS")


def _exporter(collector: Collector) -> SpanExporter:
    if collector.protocol == "console":
        return ConsoleSpanExporter()
    transport = "grpc" if collector.protocol == "grpc" else "http"
    module = import_module(f"opentelemetry.exporter.otlp.proto.{transport}.trace_exporter")
    return module.OTLPSpanExporter(endpoint=collector.endpoint)


class Tracing:
    """Turns exchanges into spans, and then passes each exchange on, with its trace's id."""

    def __init__(self, collector: Collector, pass_on: Callable[[Exchange], object]) -> None:
        resource = Resource.create()
        if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
            resource = resource.merge(Resource({SERVICE_NAME: "unflow"}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(collector)))
        self._tracer, self._pass_on = self._provider.get_tracer("unflow"), pass_on
        # These quote a malformed header, which would let any client write to the server's log.
        for name in ("trace", "baggage", "propagators", "util.re"):
            logging.getLogger(f"opentelemetry.{name}").setLevel(logging.CRITICAL)
        self.headers = frozenset(name.lower() for name in propagate.get_global_textmap().fields) - {"baggage"}
        """The headers that carry a trace's context."""
        self.spool = Spool("trace", self._write, _MOST_WAITING, _SHARE_OF_A_CORE)

    def export(self, deadline: float) -> None:
        """Send the last spans, but do not wait past the deadline for a collector that is down."""
        (closing := threading.Thread(target=self._provider.shutdown, daemon=True)).start()
        closing.join(max(0, deadline - time.monotonic()))

    def _write(self, exchanges: Iterator[Exchange]) -> None:
        for exchange in exchanges:
            try:
                self._trace(exchange)
            finally:
                self._pass_on(exchange)

    def _trace(self, exchange: Exchange) -> None:
        def nanoseconds(moment: float) -> int:
            return round(exchange.arrival * 1e9) + round((moment - exchange.started) * 1e9)

        is_http = exchange.http_status is not None
        span = self._tracer.start_span(
            f"{exchange.method} {exchange.api}".rstrip() if is_http else exchange.method,
            propagate.extract(exchange.trace_context),
            trace.SpanKind.SERVER,
            _attributes(exchange),
            start_time=nanoseconds(exchange.started),
        )
        if span.is_recording():
            inside = trace.set_span_in_context(span)
            for name, start, end in exchange.stages():
                self._tracer.start_span(name, inside, start_time=nanoseconds(start)).end(nanoseconds(end))
            if exchange.code in _SERVER_FAULTS or (exchange.http_status or 0) >= 500:
                span.set_status(
                    trace.StatusCode.ERROR
                )  # Without the error's text, which may quote the request.
                span.set_attribute("error.type", exchange.code)
            exchange.trace_id = trace.format_trace_id(span.get_span_context().trace_id)
            self.spool.count("written")
        span.end(nanoseconds(exchange.ended))


def _attributes(exchange: Exchange) -> dict[str, str | int]:
    attributes: dict[str, str | int | None] = {
        "client.address": exchange.client,
        "unflow.request_id": exchange.request_id,
        "unflow.entrypoint": exchange.entrypoint,
        "unflow.api": exchange.api,
        "unflow.model.name": exchange.model,
        "unflow.model.version": exchange.version,
        "unflow.status": exchange.code,
    }
    if exchange.http_status is None:
        attributes |= {"rpc.system.name": "grpc", "rpc.method": exchange.method}
    else:
        attributes |= {
            "http.request.method": exchange.method,
            "http.response.status_code": exchange.http_status,
        }
    return {name: value for name, value in attributes.items() if value is not None and value != ""}

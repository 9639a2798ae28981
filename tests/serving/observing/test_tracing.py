"""Traces, as a collector on loopback gets them."""

import concurrent.futures
import os
import time

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from serving import harness
from serving.harness import floats, grpc_request

from unflow.serving import ignored
from unflow.serving.observing import collector
from unflow.serving.observing.exchanges import Exchange
from unflow.serving.observing.observer import Observer
from unflow.serving.settings import Collector, Settings

PARENT = "00f067aa0ba902b7"
ENDPOINT, URL = "OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:9"


def attributes(holder):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in holder.attributes}


def server_span(watched, trace_id):
    found = harness.until(
        lambda: [s for s in watched.collector.spans(trace_id) if s.kind == s.SPAN_KIND_SERVER]
    )
    return found[0]


@pytest.mark.parametrize("entrypoint", ["REST", "GRPC"])
def test_a_request_is_a_span_of_its_callers_trace(watched, entrypoint):
    trace_id = entrypoint.encode().hex() * 4
    headers = {"traceparent": f"00-{trace_id}-{PARENT}-01", "tracestate": "a=1", "x-request-id": trace_id[:9]}
    if entrypoint == "REST":
        watched.rest("plus:predict", {"instances": [0]}, headers)
    else:
        watched.grpc("Predict", grpc_request("plus", {"x": floats(1)}), metadata=list(headers.items()))
    span = server_span(watched, trace_id)
    assert (
        span.name
        == {"REST": "POST predict", "GRPC": "tensorflow.serving.PredictionService/Predict"}[entrypoint]
    )
    assert (span.parent_span_id.hex(), span.trace_state, span.status.code) == (PARENT, "a=1", 0)
    own = {"unflow.model.name": "plus", "unflow.model.version": 2, "unflow.request_id": trace_id[:9]}
    assert attributes(span).items() >= own.items()
    stages = [each for each in watched.collector.spans(trace_id) if each.parent_span_id == span.span_id]
    assert [each.name for each in stages] == ["queue", "decode", "run", "encode"]
    moments = [moment for each in stages for moment in (each.start_time_unix_nano, each.end_time_unix_nano)]
    moments = [span.start_time_unix_nano, *moments, span.end_time_unix_nano]
    assert moments == sorted(moments) and abs(moments[0] / 1e9 - time.time()) < 2 * harness.PATIENCE
    assert watched.line(trace_id[:9])["trace_id"] == trace_id
    resource = attributes(watched.collector.batches()[0].resource)
    assert (resource["service.name"], resource["team"]) == ("unflow", "ranking")


def test_the_callers_choice_not_to_sample_holds_and_a_bad_context_starts_a_trace(watched):
    watched.rest("plus", headers={"traceparent": f"00-{'7' * 32}-{PARENT}-00", "x-request-id": "unsampled"})
    watched.rest("plus", headers={"traceparent": "\xff", "x-request-id": "malformed"})
    assert "trace_id" not in watched.line("unsampled")
    assert not server_span(watched, watched.line("malformed")["trace_id"]).parent_span_id


@pytest.fixture
def environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(ignored, "_said", set())

    def read(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return collector.from_environment()

    return read


def test_spans_go_by_grpc_too_and_only_the_servers_faults_are_errors(environment):
    spans = []

    class Service(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, context):
            spans.extend(request.resource_spans[0].scope_spans[0].spans)
            return trace_service_pb2.ExportTraceServiceResponse()

    server = grpc.server(concurrent.futures.ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Service(), server)
    url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    variables = {ENDPOINT: url, "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc", "no_grpc_proxy": "127.0.0.1"}
    observer = Observer(Settings(collector=environment(variables)))
    for code in ("INVALID_ARGUMENT", "DEADLINE_EXCEEDED"):
        observer.finish(Exchange("id", "a/b", "", {}, entrypoint="GRPC", code=code))
    observer.close(time.monotonic() + harness.PATIENCE)
    server.stop(0).wait()
    assert [span.status.code for span in spans] == [0, spans[0].status.STATUS_CODE_ERROR]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, None),
        ({ENDPOINT: URL, "OTEL_SDK_DISABLED": "True"}, None),
        ({ENDPOINT: URL, "OTEL_TRACES_EXPORTER": "none"}, None),
        ({ENDPOINT: f"{URL}/base/\n"}, Collector("http/protobuf", f"{URL}/base/v1/traces")),
        (
            {ENDPOINT: URL, "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{URL}/own"},
            Collector("http/protobuf", f"{URL}/own"),
        ),
        ({ENDPOINT: "http://127.0.0.1:4317"}, Collector("grpc", "http://127.0.0.1:4317")),
    ],
)
def test_the_standard_variables_choose_the_collector(environment, caplog, variables, expected):
    assert environment(variables) == expected and not caplog.text


@pytest.mark.parametrize(
    "variables",
    [
        {"OTEL_SERVICE_NAME": "ranker"},
        {"OTEL_TRACES_EXPORTER": "otlp", ENDPOINT: " "},
        {"OTEL_EXPORTER_OTLP_METRICS_ENDPOINT": URL},
        {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc", ENDPOINT: "http://"},
        {ENDPOINT: "127.0.0.1:4318"},
        {ENDPOINT: "http://[:x"},
        {"OTEL_TRACES_EXPORTER": "zipkin", ENDPOINT: URL},
        {"OTEL_EXPORTER_OTLP_PROTOCOL": "http/json", ENDPOINT: URL},
    ],
)
def test_no_default_endpoint_stands_in_for_one_that_cannot_be_used(environment, caplog, variables):
    assert environment(variables) is None
    assert next(iter(variables)) in caplog.text and "ignoring" in caplog.text


def test_without_the_extra_the_server_says_what_to_install(environment, caplog, monkeypatch):
    monkeypatch.setitem(collector._PACKAGES, "http/protobuf", "a-package-that-is-not-installed")
    assert environment({ENDPOINT: URL}) is None and "extra `otel`" in caplog.text

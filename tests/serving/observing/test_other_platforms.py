"""The Open Inference Protocol and SageMaker's routes pass the same logs, traces and metrics as the rest."""

import json

from serving import harness, models
from serving.observing.logged import logged

import unflow
from unflow.proto import open_inference as pb

SERVICE = "inference.GRPCInferenceService"
TRACE = "0a" * 16
TENSOR = {"name": "x", "datatype": "FP32", "shape": [1]}


def message(model, x):
    tensor = TENSOR | {"contents": {"fp32_contents": [x]}}
    return pb.ModelInferRequest(model_name=model, inputs=[tensor]).SerializeToString()


def stream(server, messages, metadata):
    method = server.channel.stream_stream(f"/{SERVICE}/ModelStreamInfer")
    return method(iter(messages), harness.PATIENCE, list(metadata.items()))


def test_each_route_has_its_id_its_line_its_span_its_record_and_its_count(watched):
    def headers(request_id):
        return {"x-request-id": request_id, "traceparent": f"00-{TRACE}-{'1' * 16}-01"}

    body = json.dumps({"inputs": [TENSOR | {"data": [2]}]})
    assert watched.http("/v2/models/platforms/infer", body, headers("v2")).getheader("x-request-id") == "v2"
    chosen = {"content-type": "text/csv", "x-amzn-sagemaker-custom-attributes": "tfs-model-name=platforms"}
    assert watched.http("/invocations", "4", headers("sm") | chosen).getheader("x-request-id") == "sm"
    infer = watched.channel.unary_unary(f"/{SERVICE}/ModelInfer")
    _, call = infer.with_call(message("platforms", 6), harness.PATIENCE, list(headers("unary").items()))
    assert dict(call.trailing_metadata())["x-request-id"] == "unary"
    messages = [message("platforms", 8), message("unknown", 0), message("platforms", 10)]
    assert len(list(call := stream(watched, messages, headers("stream")))) == 3
    assert dict(call.trailing_metadata())["x-request-id"] == "stream"

    lines = [*map(watched.line, ["v2", "sm", "unary"]), *watched.lines("stream", 3)]
    answered = [line for line in lines if line["status"] == "OK"]
    assert [(line["entrypoint"], line["api"]) for line in answered] == [
        ("REST", "ModelInfer"),
        ("SageMaker", "Predict"),
        ("GRPC", "ModelInfer"),
        *[("GRPC", "ModelStreamInfer")] * 2,
    ]
    for line in answered:
        assert (line["model"], line["version"], line["trace_id"]) == ("platforms", 1, TRACE)
        assert line["request_bytes"] and line["response_bytes"] and "run_us" in line
    assert [line["status"] for line in lines if "model" not in line] == ["NOT_FOUND"]
    harness.until(lambda: sum(s.kind == s.SPAN_KIND_SERVER for s in watched.collector.spans(TRACE)) == 6)

    series = b'unflow_version_requests_total{model_name="platforms",version="1",status="OK"} 5\n'
    harness.until(lambda: series in watched.http("/metrics").data)
    logged(prefix := watched.folder / "logs" / "platforms", 5)
    assert unflow.verify(models.plus(1), log=prefix).passed


def test_probes_get_a_line_and_no_span(watched):
    for path in ("/ping", "/v2/health/ready"):
        line = watched.line(watched.http(path).getheader("x-request-id"))
        assert line["path"] == path and "trace_id" not in line
    watched.channel.unary_unary(f"/{SERVICE}/ServerLive")(b"", harness.PATIENCE, [("x-request-id", "live")])
    assert "trace_id" not in watched.line("live")

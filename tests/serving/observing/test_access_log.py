"""The access log, and the ids by which a request is found in it."""

import concurrent.futures
import errno
import json
import os
import re
import stat
import time
from datetime import datetime

import grpc
import pytest
from serving import harness, models
from serving.harness import floats, grpc_request

from unflow import proto
from unflow.errors import Error
from unflow.proto import serving as pb
from unflow.serving.observing.access_log import AccessLog
from unflow.serving.observing.exchanges import Exchange

UNFIT = ["x" * 129, "caf\xe9", "a\tb", ""]


def grpc_id(server, request, *metadata):
    """The id in the trailing metadata of a reply or an error."""
    predict = server.channel.unary_unary("/tensorflow.serving.PredictionService/Predict")
    try:
        _, call = predict.with_call(request.SerializeToString(), harness.PATIENCE, metadata)
    except grpc.RpcError as error:
        call = error
    return dict(call.trailing_metadata()).get("x-request-id")


def test_an_id_is_given_back_even_with_no_log_and_none_is_made_up(server):
    for path in ("/healthz", "/v1/models/plus", "/nowhere"):
        assert server.http(path, headers={"X-Request-Id": 'a "b"'}).getheader("X-Request-Id") == 'a "b"'
    for unfit in UNFIT:
        assert server.http("/healthz", headers={"X-Request-Id": unfit}).getheader("X-Request-Id") is None
    for model in ("plus", "unknown"):
        request = grpc_request(model, {"x": floats(1)})
        assert grpc_id(server, request, ("x-request-id", "mine")) == "mine"
        assert grpc_id(server, request) is grpc_id(server, request, ("x-request-id", UNFIT[0])) is None


def test_a_request_without_a_fit_id_gets_a_new_one(watched):
    ids = [
        watched.http("/healthz", headers={"X-Request-Id": each}).getheader("X-Request-Id") for each in UNFIT
    ]
    ids += [watched.http("/healthz").getheader("X-Request-Id"), grpc_id(watched, grpc_request("unknown", {}))]
    assert len(set(ids)) == 6 and all(re.fullmatch("[0-9a-f]{32}", each) for each in ids)
    assert [watched.line(each).get("path") for each in ids] == ["/healthz"] * 5 + [None]


def test_a_line_says_what_was_called_and_how_it_ended(watched):
    started, forged = time.time(), '", "status": "forged\\n'
    body, request = harness.eas_request({"x": floats(1)}), grpc_request("plus", {"x": floats(1)})
    reply = watched.http("/api/predict/plus", body, {"X-Request-Id": forged})
    line = watched.line(forged)
    assert started - 1 < datetime.fromisoformat(line.pop("time")).timestamp() < time.time() + 1
    stages = [line.pop(f"{name}_us") for name in ("queue", "decode", "run", "encode")]
    assert min(stages) >= 0 and sum(stages) <= line.pop("duration_us")
    assert line.pop("worker") in watched.workers() and len(line.pop("trace_id")) == 32
    common = {"client": "127.0.0.1", "api": "Predict", "model": "plus", "version": 2, "status": "OK"}
    assert line == common | {
        "request_id": forged,
        "method": "POST",
        "entrypoint": "EAS",
        "http_status": 200,
        "request_bytes": len(body),
        "response_bytes": len(reply.data),
    }
    line = watched.line(grpc_id(watched, request))
    own = {"method": "tensorflow.serving.PredictionService/Predict", "request_bytes": request.ByteSize()}
    assert line.items() >= (common | own).items() and line["response_bytes"] and "http_status" not in line
    assert stat.S_IMODE((watched.folder / "access").stat().st_mode) == 0o600


def test_requests_at_the_same_time_each_get_their_own_line(watched):
    def call(number):
        headers = {"X-Request-Id": f"together-{number}"}
        watched.rest(f"plus/versions/{1 + number % 2}:predict", {"instances": [0] * number}, headers)

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(call, range(1, 41)))
    for number in range(1, 41):
        line = watched.line(f"together-{number}")
        assert (line["version"], line["request_bytes"]) == (1 + number % 2, 15 + 3 * number)


def test_nothing_that_a_client_sent_is_logged_or_traced(watched):
    headers = {
        "Authorization": "private",
        "User-Agent": "private",
        "baggage": "private",
        "tracestate": "private",
    }
    headers["traceparent"] = f"00-{'5' * 32}-{'6' * 16}-01"
    calls = {
        "/v1/models/private:predict": ("{}", 404),
        "/v1/models/plus/labels/private:predict": ("{}", 400),
        "/v1/models/plus:predict?private": ('{"inputs": ["private"]}', 400),
        "/api/predict/plus/private": (None, 200),
        "/private": (None, 404),
        "/healthz?private": (None, 200),
    }
    for path, (body, status) in calls.items():
        assert (
            watched.line(watched.http(path, body, headers).getheader("X-Request-Id"))["http_status"] == status
        )
    harness.until(
        lambda: sum(span.kind == span.SPAN_KIND_SERVER for span in watched.collector.spans("5" * 32)) == 4
    )
    assert "private" not in (watched.folder / "access").read_text() + watched.log
    assert not any(b"private" in body for _, body in watched.collector.received)


def test_a_client_that_leaves_is_logged(watched):
    with watched.connect() as connection:
        head = b"POST /api/predict/plus HTTP/1.1\r\nx-request-id: left\r\n"
        connection.sendall(head + b"expect: 100-continue\r\ncontent-length: 9\r\n\r\n")
        assert b" 100 " in connection.recv(99)
    assert watched.line("left")["status"] == "CANCELLED"


def test_the_last_records_are_written_when_the_server_stops(tmp_path):
    (tmp_path / "config").write_text(
        models.config(m=(models.plus(1), models.logging_config(f"{tmp_path}/p/")))
    )
    flags = ["--config", tmp_path / "config", "--access-log=-", "--max-batch=8"]
    with harness.serve(*flags, env={"OTEL_TRACES_EXPORTER": "console", "UNFLOW_TOKEN": "a-secret"}) as server:
        stream = server.channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")
        refused = stream(iter([]), harness.PATIENCE, [("x-request-id", "refused")])
        assert dict(refused.trailing_metadata())["x-request-id"] == "refused"
        server.rest("m:predict", {"instances": [0]}, {"X-Request-Id": "last", "Authorization": "a-secret"})
        server.process.terminate()
        assert server.process.wait(harness.PATIENCE) == 0
        assert '"request_id":"last"' in server.log and '"encode_us"' in server.log
        assert '"unflow.request_id": "last"' in server.log and "a-secret" not in server.log
        assert re.search('"request_id":"refused".*"status":"UNAUTHENTICATED"', server.log)
    [file] = (tmp_path / "p").iterdir()
    assert file.name.startswith("predictions.m.1.") and file.stat().st_size


def write(log, request_id, file):
    log.spool.put(Exchange(request_id, "GET", "", {}))
    harness.until(lambda: file.exists() and request_id in file.read_text())


def test_the_log_follows_a_rotation_and_outlasts_a_full_disk(tmp_path, monkeypatch, caplog):
    log, room, real = AccessLog(str(file := tmp_path / "access")), [5], os.write
    write(log, "first", file)
    file.rename(tmp_path / "access.1")
    write(log, "second", file)

    def limited(descriptor, data):
        if b"third" not in data:
            return real(descriptor, data)
        if room:
            return real(descriptor, data[: room.pop()])
        raise OSError(errno.ENOSPC, "No space")

    monkeypatch.setattr(os, "write", limited)
    log.spool.put(Exchange("third", "GET", "", {}))
    harness.until(lambda: "No space" in caplog.text)
    write(log, "fourth", file)
    log.spool.close(time.monotonic() + harness.PATIENCE)
    second, torn, fourth = file.read_text().splitlines()
    assert [json.loads(each)["request_id"] for each in (second, fourth)] == ["second", "fourth"] and len(
        torn
    ) == 5


def test_a_file_that_cannot_be_opened_is_named(tmp_path):
    with pytest.raises(Error, match=r"cannot write .*missing/access"):
        AccessLog(f"{tmp_path}/missing/access")


def test_a_server_with_workers_names_an_ignored_setting_once(watched):
    request = {"config": proto.parse_text(models.config(**watched.listed), pb.ModelServerConfig)}
    for _ in range(8):  # Each channel is a connection, which any worker may get.
        with grpc.insecure_channel(
            watched.grpc_address, [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        ) as channel:
            reload = channel.unary_unary("/tensorflow.serving.ModelService/HandleReloadConfigRequest")
            reload(
                pb.ReloadConfigRequest(**request, metric_names=["x"]).SerializeToString(), harness.PATIENCE
            )
    assert watched.log.count("ignoring metric_names") == watched.log.count("UNFLOW_WORKER") == 1
    assert "a-secret" not in watched.log

import contextlib
import gzip
import http.client
import itertools
import json
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed

import numpy as np
import pytest
from serving import harness, models
from serving.harness import eas_request, floats, grpc_request, until

ENDLESS = {"ids": np.int32([0])}
ENDLESS_JSON = {"signature_name": "collatz", "inputs": [0]}


@pytest.fixture(scope="module")
def tight(tmp_path_factory):
    file = tmp_path_factory.mktemp("tight") / "models.config"
    file.write_text(models.config(toolbox=models.toolbox(), plus=models.plus(1)))
    limits = ["--rest_api_timeout_in_ms=500", "--grpc_max_threads=2", "--max-queue=1", "--client-timeout=1"]
    with harness.tf_serving(f"--model_config_file={file}", "--grpc_timeout_in_ms=4000", *limits) as running:
        yield running


def test_a_deadline_stops_a_runaway_loop_and_frees_its_thread(tight):
    assert tight.rest("toolbox:predict", ENDLESS_JSON)[0] == 504
    assert tight.eas("toolbox", ENDLESS, "collatz")[0] == 408
    assert (
        tight.grpc("Predict", grpc_request("toolbox", ENDLESS, "collatz"), timeout=0.3)[0]
        == "DEADLINE_EXCEEDED"
    )
    assert until(lambda: tight.eas("toolbox", {"ids": np.int32([6])}, "collatz") == {"turns": [8]})


def test_a_full_queue_refuses_while_health_and_other_models_answer(tight):
    request = grpc_request("toolbox", ENDLESS, "collatz")
    with ThreadPoolExecutor(5) as pool:
        calls = [pool.submit(tight.grpc, "Predict", request, timeout=3) for _ in range(5)]
        assert next(as_completed(calls)).result()[0] == "RESOURCE_EXHAUSTED"
        assert tight.offset("toolbox") == tight.eas("toolbox", {"x": floats(0)})[0] == 429
        assert tight.http("/healthz").status == 200 and tight.offset("plus") == 1
    assert (
        sorted(call.result()[0] for call in calls) == ["DEADLINE_EXCEEDED"] * 3 + ["RESOURCE_EXHAUSTED"] * 2
    )
    assert until(lambda: tight.offset("toolbox") == 2)


def test_a_quick_request_overtakes_a_long_one_of_the_same_model(tight):
    with ThreadPoolExecutor(1) as pool:
        long = pool.submit(tight.grpc, "Predict", grpc_request("toolbox", ENDLESS, "collatz"), timeout=2)
        while not long.done():
            assert not isinstance(
                tight.grpc("Predict", grpc_request("toolbox", {"x": floats(0)}), timeout=1), tuple
            )


def test_a_request_whose_client_left_is_not_run():
    body = b'{"inputs": 100}'.ljust(100_000)
    head = b"POST /v1/models/m:predict HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 100000\r\n\r\n"
    flags = ["--model_name=m", f"--model_base_path={models.counter()}", "--grpc_max_threads=1"]
    with harness.tf_serving(*flags) as server:
        endless = grpc_request("m", ENDLESS, "collatz")
        call = server.channel.unary_unary("/tensorflow.serving.PredictionService/Predict")
        running = call.future(endless.SerializeToString(), timeout=3)
        behind = grpc_request("m", {"delta": np.float32(0)})
        until(lambda: isinstance(server.grpc("Predict", behind, timeout=0.2), tuple))
        with server.connect() as connection:
            connection.sendall(head)
            connection.recv(100)
            connection.sendall(body)
        assert running.exception().code().name == "DEADLINE_EXCEEDED"
        assert server.rest("m:predict", {"inputs": 1}) == (200, {"outputs": 1})


def _is_dropped(connection):
    try:
        return connection.recv(1) == b""
    except ConnectionError:
        return True


def test_slow_clients_are_dropped_and_idle_ones_are_not(tight):
    idle = http.client.HTTPConnection("127.0.0.1", tight.port)
    idle.request("GET", "/healthz")
    idle.getresponse().read()
    starts = [b"", b"GET /hea", b"POST /v1/models/plus:predict HTTP/1.1\r\nContent-Length: 99\r\n\r\n{"]
    slow = [tight.connect() for _ in starts]
    for connection, start in zip(slow, starts):
        connection.sendall(start)
    assert _is_dropped(slow[0])
    assert [connection.makefile("rb").read()[:12] for connection in slow[1:]] == [b"HTTP/1.1 408"] * 2
    idle.request("GET", "/healthz")
    assert idle.getresponse().status == 200


def test_a_half_closed_client_whose_request_takes_long_is_told_why_it_gets_no_answer():
    body = json.dumps(ENDLESS_JSON).encode()
    with harness.serve(models.toolbox(), "--name=m") as server, server.connect() as connection:
        connection.sendall(
            b"POST /v1/models/m:predict HTTP/1.1\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
        )
        connection.shutdown(socket.SHUT_WR)
        assert b"closed its side" in connection.makefile("rb").read()


def test_a_grpc_call_whose_message_never_comes_is_ended(tight):
    done = threading.Event()
    call = tight.channel.stream_unary("/tensorflow.serving.PredictionService/Predict")
    stalled = call.future(iter(done.wait, True), timeout=harness.PATIENCE)
    assert "did not arrive in time" in stalled.exception().details()
    done.set()


def test_clients_that_leave_with_replies_unread_leave_nothing_in_the_log(tight):
    for size in (1, 2_000_000):
        body = eas_request({"x": np.zeros(size, np.float32)})
        request = b"POST /api/predict/plus HTTP/1.1\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
        with tight.connect() as connection, contextlib.suppress(ConnectionError):
            connection.sendall(request * (200 if size == 1 else 2))
            connection.recv(1)
    assert until(lambda: tight.offset("plus") == 1)
    assert "ERROR" not in tight.log


def test_a_client_that_does_not_read_its_reply_is_dropped(tight):
    body = eas_request({"x": np.zeros(4_000_000, np.float32)})
    with tight.connect() as connection:
        connection.sendall(
            b"POST /api/predict/plus HTTP/1.1\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
        )
        with tight.connect() as first:
            assert _is_dropped(first)
        with tight.connect() as second:  # By now, twice the time-out has passed.
            assert _is_dropped(second)
        received = 0
        try:
            while chunk := connection.recv(1 << 20):
                received += len(chunk)
        except ConnectionError:
            pass
    assert received < len(body)


def test_a_body_over_the_limit_is_refused_before_it_is_sent(server):
    with server.connect() as connection:
        connection.sendall(b"POST /api/predict/plus HTTP/1.1\r\nContent-Length: 9000000\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_limits_on_chunked_unpacked_and_grpc_bodies(server):
    assert server.http("/v1/models/plus:predict", iter([b" " * 100_000] * 90)).status == 413
    bomb = gzip.compress(b"\n" * 9_000_000)
    assert server.http("/v1/models/plus:predict", bomb, {"Content-Encoding": "gzip"}).status == 413
    assert server.http("/api/predict/plus", bomb).status == 413
    assert (
        server.grpc("Predict", grpc_request("plus", {"x": np.zeros(2_250_000, np.float32)}))[0]
        == "RESOURCE_EXHAUSTED"
    )
    assert server.offset("plus") == 2


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_finishes_what_was_accepted(workers):
    body = json.dumps({"inputs": 2}).encode()
    head = b"POST /v1/models/m:predict HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: %d\r\n\r\n" % len(
        body
    )

    def refusing():
        with socket.socket() as trial:
            return trial.connect_ex(("127.0.0.1", server.port)) != 0

    with harness.serve(models.toolbox(), "--name=m", f"--workers={workers}", "--timeout=2") as server:
        assert not isinstance(server.grpc("GetModelStatus", {"model_spec": {"name": "m"}}), tuple)
        call = server.channel.unary_unary("/tensorflow.serving.PredictionService/Predict")
        running = call.future(grpc_request("m", ENDLESS, "collatz").SerializeToString())
        server.grpc("Predict", grpc_request("m", {"x": floats(0)}))  # Follows it on the same connection.
        with server.connect() as connection:
            connection.sendall(head)
            assert b"100 Continue" in connection.recv(100)
            server.process.send_signal(signal.SIGTERM)
            until(refusing)
            connection.sendall(body)
            assert connection.makefile("rb").read().endswith(b'{"outputs": 3.0}\n')
        assert "past its deadline" in running.exception().details()
        assert server.process.wait(harness.PATIENCE) == 0


@pytest.mark.parametrize("workers", [1, 2])
def test_under_steady_load_sigterm_ends_each_connection_with_a_reply_that_says_so(workers):
    busy = threading.Barrier(33)

    def keep_asking(pause):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
            for number in itertools.count():
                connection.request("POST", "/v1/models/m:predict", '{"inputs": 2}')
                response = connection.getresponse()
                assert response.read() == b'{"outputs": 2.0}\n'
                if number == 0:
                    busy.wait(harness.PATIENCE)
                if response.will_close:
                    return
                time.sleep(pause)

    with harness.serve(models.plus(1), "--name=m", f"--workers={workers}") as server:
        with server.connect() as idle, ThreadPoolExecutor(32) as pool:
            asking = pool.map(keep_asking, [0, 0.02] * 16)
            busy.wait(harness.PATIENCE)
            server.process.send_signal(signal.SIGTERM)
            list(asking)
            assert idle.recv(1) == b""
        assert server.process.wait(harness.PATIENCE) == 0

"""Requests that lie, never end or ask for too much. Each gets a clear error, and the server goes on."""

import contextlib
import gzip
import json
import re
import socket
import zlib

import cramjam
import grpc
import pytest
from serving import harness, models
from serving.harness import eas_request, floats, grpc_request

from unflow import proto
from unflow.proto import serving as pb
from unflow.proto.wire import field_header

PREDICT = "/tensorflow.serving.PredictionService/Predict"
POST = b"POST /v1/models/plus:predict HTTP/1.1\r\n"
CHUNKED = POST + b"Transfer-Encoding: chunked\r\n\r\n"
ODD = 'a"b\\\n2027-01-01 00:00:00,000 ERROR [1] forged\r\x1b[2J<i>'
TOO_MANY = 10_500_000


@pytest.fixture(scope="module")
def roomy():
    """With the default limits."""
    with harness.serve(models.toolbox(), "--name=m") as running:
        yield running
        assert running.offset("m") == 2 and "unexpected" not in running.log


def field(number, data):
    return field_header(number, len(data)) + data


def exchange(server, data):
    """Send, stop sending, and read to the end."""
    with server.connect() as connection:
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
        return connection.makefile("rb").read()


def test_a_client_that_stops_sending_after_its_request_gets_the_answer(server):
    request = POST + b'Content-Length: 12\r\n\r\n{"inputs":2}'
    assert exchange(server, request * 2).count(b'{"outputs": 3.0}') == 2


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (POST + b"Content-Length: 99\r\n\r\n{", b"ended before it was complete"),
        (POST + b"Content-", b"ended before it was complete"),
        (CHUNKED + b"ff\r\n{", b"ended before it was complete"),
        (POST + b'Content-Length: 5\r\n\r\n{"inputs":2}', b"not valid HTTP"),
        (POST + b"Content-Length: -1\r\n\r\n", b"not valid HTTP"),
        (POST + b"Content-Length: 1\r\nContent-Length: 2\r\n\r\n{}", b"not valid HTTP"),
        (POST + b"Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n", b"not valid HTTP"),
        (POST + b"Content-Length: %s\r\n\r\n" % (b"9" * 30), b"not valid HTTP"),
        (CHUNKED + b"f" * 20 + b"\r\n", b"not valid HTTP"),
        (b"GET /\xff HTTP/1.1\r\n\r\n", b"not valid HTTP"),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", b"not valid HTTP"),
        (b"\x16\x03\x01\x02\x00\x01", b"not valid HTTP"),
    ],
)
def test_a_request_that_is_cut_short_or_misframed_gets_400(server, data, words):
    reply = exchange(server, data)
    assert reply.startswith(b"HTTP/1.1 400") and words in reply


def test_a_length_may_have_any_number_of_leading_zeros(server):
    request = POST + b'Connection: close\r\nContent-Length: %s12\r\n\r\n{"inputs":2}' % (b"0" * 5000)
    assert exchange(server, request).endswith(b'{"outputs": 3.0}\n')


def test_a_refusal_before_the_body_was_asked_for_closes_the_connection(server):
    with server.connect() as connection:
        connection.sendall(POST + b"Expect: 100-continue\r\nContent-Length: %d\r\n\r\n" % 2**40)
        assert connection.makefile("rb").read().startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize(
    ("start", "piece"),
    [
        (b"GET /", b"a"),
        (b"GET /healthz HTTP/1.1\r\nEndless: ", b"a"),
        (b"GET /healthz HTTP/1.1\r\n", b"a: b\r\n"),
        (CHUNKED + b"1\r\n{\r\n0\r\nEndless: ", b"a"),
        (CHUNKED + b"1\r\n{\r\n0\r\n", b"a: b\r\n"),
        (CHUNKED + b"1;", b"a"),
    ],
)
def test_endless_headers_trailers_and_extensions_are_refused(server, start, piece):
    with server.connect() as connection, pytest.raises(ConnectionError):
        connection.sendall(start)
        for _ in range(1000):
            connection.sendall(piece * (50_000 // len(piece)))


def test_a_grpc_call_without_a_message_is_told_so(server):
    call = server.channel.stream_unary(PREDICT).future(iter([]), harness.PATIENCE)
    assert call.code().name == "INVALID_ARGUMENT" and "message" in call.details()


@pytest.mark.parametrize("shape", [[2**38], [2**20, 2**20], [2**62, 2**62], [2**40, 0], [1] * 1000, [-1]])
@pytest.mark.parametrize(
    ("signature", "dtype", "values"),
    [("float32", "DT_FLOAT", {"float_val": [1]}), ("string", "DT_STRING", {"string_val": [b"a", b"b"]})],
)
def test_a_shape_that_asks_for_too_much_is_refused(server, shape, signature, dtype, values):
    array = proto.ArrayProto(dtype=dtype, array_shape={"dim": shape}, **values)
    tensor = proto.TensorProto(dtype=dtype, tensor_shape={"dim": [{"size": n} for n in shape]}, **values)
    status, by_eas = server.eas("echo", {"x": array}, signature)
    code, by_grpc = server.grpc("Predict", grpc_request("echo", {"x": tensor}, signature))
    assert (status, code) == (400, "INVALID_ARGUMENT") and "'x'" in by_eas and "'x'" in by_grpc


def test_a_value_that_makes_the_model_ask_for_terabytes_is_refused(server):
    assert server.rest("toolbox:predict", {"signature_name": "ones", "inputs": [2**20, 2**20]})[0] == 429
    assert server.offset("toolbox") == 2


def test_a_field_that_claims_more_than_there_is_is_refused(server):
    lying = field_header(2, 2**31 - 1) + b"\x0a\x01x"
    assert server.http("/api/predict/plus", lying).status == 400
    assert server.grpc("Predict", lying)[0] == server.grpc("Classify", lying)[0] == "INVALID_ARGUMENT"


@pytest.mark.parametrize("compress", [zlib.compress, cramjam.zstd.compress, cramjam.lz4.compress])
def test_every_compression_stops_at_the_limit(server, compress):
    response = server.http("/api/predict/plus", bytes(compress(b"\n" * 9_000_000)))
    assert response.status == 413 and b"unpacked" in response.data


def test_grpcs_compression_stops_at_the_limit(server):
    request = grpc_request("plus", {"x": floats(0).repeat(3_000_000)})
    assert server.grpc("Predict", request, compression=grpc.Compression.Gzip)[0] == "RESOURCE_EXHAUSTED"


@pytest.mark.parametrize("opening", ["[", '{"a":'])
@pytest.mark.parametrize("verb", ["predict", "regress"])
def test_deep_json_is_refused(server, verb, opening):
    status, reply = server.rest(f"toolbox:{verb}", '{"inputs":' + opening * 300_000)
    assert status == 400 and "nested too deeply" in reply["error"]


@pytest.mark.parametrize(
    ("verb", "key", "item"), [("predict", "inputs", "[],"), ("regress", "examples", '"",')]
)
def test_json_of_too_many_values_is_refused_before_it_is_parsed(roomy, verb, key, item):
    body = gzip.compress(f'{{"{key}": [{item * TOO_MANY}0]}}'.encode(), 1)
    status, reply = roomy.rest(f"m:{verb}", body, {"Content-Encoding": "gzip"})
    assert status == 400 and "separate values" in reply["error"]


def test_numbers_in_a_grid_and_commas_in_a_string_do_not_count_as_values(roomy):
    body = json.dumps({"signature_name": "total", "note": '"' + "," * TOO_MANY, "inputs": "@"})
    assert roomy.rest("m:predict", body.replace('"@"', f"[{'0,' * TOO_MANY}1]")) == (200, {"outputs": 1})
    assert roomy.rest("m:predict", {"inputs": 2, "note": '"' + "," * 2 * TOO_MANY})[0] == 200


def test_a_message_of_too_many_values_is_refused_before_it_is_parsed(roomy):
    spec = field(1, pb.ModelSpec(name="m").SerializeToString())
    strings = field(2, field(1, b"x") + field(2, field(6, b"") * TOO_MANY))
    assert b"separate values" in roomy.http("/api/predict/m", zlib.compress(strings, 1)).data
    axes = field(2, field(1, b"x") + field(2, field(2, field(2, b"") * TOO_MANY)))
    examples = field(2, field(1, field(1, b"") * TOO_MANY))
    for method, data in [("Predict", axes), ("Regress", examples), ("MultiInference", examples)]:
        assert "separate values" in roomy.grpc(method, spec + data)[1]


def test_a_large_message_of_a_type_that_nests_none_is_counted_too(roomy):
    assert "separate values" in roomy.grpc("ModelReady", field(1, b"") * TOO_MANY)[1]


def test_a_large_tensor_whose_bytes_look_like_fields_is_one_value(roomy):
    content = field(1, b"") * TOO_MANY
    tensor = proto.TensorProto(
        dtype=1, tensor_shape={"dim": [{"size": TOO_MANY // 2}]}, tensor_content=content
    )
    assert harness.lists(roomy.grpc("Predict", grpc_request("m", {"x": tensor}, "total")))["sum"] < 1e-30


def test_a_request_that_names_inputs_without_end_is_refused(server):
    response = server.http("/api/predict/plus", eas_request({"x": floats(1)}) * 200_000)
    assert response.status == 400 and b"more than 100,000" in response.data


def test_large_bodies_that_fill_the_server_leave_room_for_small_ones(server):
    size = 8 << 20

    def is_full_after(more):
        for _ in range(more):
            connection = stack.enter_context(server.connect())
            connection.sendall(POST + b"Content-Length: %d\r\n\r\n" % size + bytes(size - 1))
        return server.rest("plus:predict", '{"inputs": 2}'.ljust(200_000))[0] == 429

    with contextlib.ExitStack() as stack:
        # Of 256 MiB. One that is still arriving may be refused in place of the small one.
        assert is_full_after(32) or harness.until(lambda: is_full_after(0) or is_full_after(1))
        assert server.rest("plus:predict", '{"inputs": 2}'.ljust(1000))[0] == 200
    harness.until(lambda: server.rest("plus:predict", '{"inputs": 2}'.ljust(size))[0] == 200)


def test_names_from_a_request_stay_text(server):
    response = server.http("/api/predict/%3Cb%3E%0D%0Aa:%20b")
    assert response.getheader("content-type").startswith("text/plain") and response.getheader("a") is None
    assert response.getheader("x-content-type-options") == "nosniff"
    assert ODD in server.rest("plus:predict", {"signature_name": ODD, "inputs": 1})[1]["error"]
    assert ODD in server.grpc("Predict", grpc_request(ODD, {}))[1]
    assert "forged" not in server.log + server.http("/monitoring/prometheus/metrics").data.decode()


def test_names_and_paths_of_models_stay_text(tmp_path):
    models.install(models.plus(1), tmp_path / ODD / "1")
    with harness.serve(tmp_path / ODD) as server:
        assert not isinstance(server.grpc("Predict", grpc_request(ODD, {"x": floats(1)})), tuple)
        assert json.loads(server.http("/v1/models").data)["models"][0]["name"] == ODD
        sample = r'[:\w]+\{(\w+="([^"\\]|\\[\\"n])*",?)*\} \d+'
        lines = server.http("/monitoring/prometheus/metrics").data.decode().split("\n")[:-1]
        assert all(re.fullmatch(rf"# TYPE [:\w]+ \w+|{sample}", line) for line in lines)
        assert "forged" in server.log and "\x1b" not in server.log
        assert not re.search(r"^\S+ \S+ ERROR", server.log, re.MULTILINE)

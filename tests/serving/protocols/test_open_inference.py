"""The Open Inference Protocol. .ci/serving also calls it with Triton's and KServe's own clients."""

import gzip
import json
import zlib
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from oracle import strings, tf
from serving import harness, models
from serving.harness import floats
from serving.open_inference import (
    DTYPES,
    FORMS,
    JSON_SIZE,
    arrays_of_message,
    arrays_of_reply,
    as_binary,
    as_json,
    as_message,
    head,
    infer,
    stream,
)

from unflow.proto import open_inference as pb
from unflow.wire.open_inference import proto_messages

X, INFER = {"x": floats(2, 4)}, "/v2/models/toolbox/infer"


def lists(arrays):
    assert isinstance(arrays, dict), arrays
    return {name: x.tolist() for name, x in arrays.items()}


def get(server, path, body=None):
    response = server.http(f"/v2/{path}", body)
    return response.status, json.loads(response.data)


def extremes_of(dtype):
    if dtype.kind in "iu":
        return np.array([[np.iinfo(dtype).min, 0, np.iinfo(dtype).max]], dtype)
    if dtype.hasobject:
        return strings([[b"", "é\0".encode(), b'"\\']])
    return np.array([[0, -1 / 3, np.inf]]).astype(dtype)


@pytest.mark.parametrize("form", FORMS)
class TestEveryForm:
    def test_the_answers_are_tensorflows(self, server, form):
        loaded = tf.saved_model.load(str(models.toolbox()))
        for name, inputs in [
            ("pair", {"x": floats(0.1, -7), "text": strings([b"a", "杭州".encode()])}),
            ("product", {"matrix": np.float32([[0.3, 2], [5, -1e9]])}),
            ("width", {"lines": strings([b"a,b,c", b"", b"d"] * 100)}),
            ("total", X),
        ]:
            wanted = loaded.signatures[name](**{key: tf.constant(x) for key, x in inputs.items()})
            got = infer(server, form, "toolbox", inputs, name)
            assert got.keys() == wanted.keys()
            for key, y in wanted.items():
                np.testing.assert_array_equal(got[key], y.numpy(), strict=True)

    def test_every_datatype_comes_back_as_it_was_sent(self, server, form):
        for datatype, dtype in DTYPES.items():
            if form == "contents" and datatype in ("FP16", "BF16"):
                continue  # The protocol has no field for them.
            signature, full = "string" if dtype.hasobject else dtype.name, extremes_of(dtype)
            for x in (full, full[:0], full[0, 1, ...]):
                y = infer(server, form, "echo", {"x": x}, signature)["y"]
                np.testing.assert_array_equal(y, x, strict=True)

    def test_outputs_come_in_the_order_that_was_asked_for(self, server, form):
        inputs = {"x": floats(1), "text": strings([b"a"])}
        assert list(infer(server, form, "toolbox", inputs, "pair", ["y", "text"])) == ["y", "text"]

    def test_a_frozen_graph_goes_by_its_tensors_names(self, server, form):
        assert lists(infer(server, form, "frozen", X)) == {"y:0": [7, 13]}
        assert lists(infer(server, form, "frozen", X, outputs=["tripled"])) == {"tripled": [6, 12]}

    def test_a_column_stands_for_a_vector_as_in_triton(self, server, form):
        assert lists(infer(server, form, "toolbox", {"x": np.float32([[2], [4]])})) == {"y": [[3], [4]]}

    @pytest.mark.parametrize(
        ("model", "inputs", "options", "words"),
        [
            ("absent", X, {}, "absent"),
            ("toolbox", {}, {}, "'x' (float32 [?]) is missing"),
            ("toolbox", {"z": floats(1)}, {}, "'z'"),
            ("toolbox", {"x": np.float64([1])}, {}, "'x' must be FP32"),
            ("toolbox", X, {"signature": "absent"}, "not found in signature def"),
            ("toolbox", X, {"outputs": ["z"]}, "no output 'z'"),
            ("toolbox", X, {"outputs": ["y", "y"]}, "twice"),
            ("toolbox", {"ids": np.int32([7])}, {"signature": "by_rows"}, "7 is not in [0, 3)"),
            ("echo", X, {"signature": "complex64"}, "no datatype"),
        ],
    )
    def test_an_error_names_its_cause(self, server, form, model, inputs, options, words):
        assert words in infer(server, form, model, inputs, **options)


def test_bytes_that_are_not_text_need_a_binary_output(server):
    x, parameters = {"x": strings([b"\xff\0"])}, {"signature_name": "string"}
    assert lists(infer(server, "binary", "echo", x, "string")) == {"y": [b"\xff\0"]}
    response = server.http("/v2/models/echo/infer", *as_binary(x, parameters=parameters))
    assert response.status == 400 and b"binary_data" in response.data


def test_a_reply_names_the_request_the_model_and_the_version(server):
    for place, version, y in [
        ("plus", "2", 3),
        ("plus/versions/1", "1", 2),
        ("plus/versions/stable", "1", 2),
    ]:
        status, reply = get(server, f"models/{place}/infer", as_json({"x": floats(2)}, id='"é'))
        output = {"name": "y", "datatype": "FP32", "shape": [1], "data": [y]}
        assert (status, reply) == (
            200,
            {"id": '"é', "model_name": "plus", "model_version": version, "outputs": [output]},
        )
    request = as_message("plus", X)
    request.id, request.model_version = "seven", "1"
    reply = server.grpc("ModelInfer", request)
    assert (reply.id, reply.model_name, reply.model_version) == ("seven", "plus", "1")


def test_nested_json_and_binary_tensors_mix_in_one_request_and_reply(server):
    inputs = [
        {"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [[1, 2]]},
        {"name": "text", "datatype": "BYTES", "shape": [1], "parameters": {"binary_data_size": 6}},
    ]
    outputs = [{"name": "text", "parameters": {"binary_data": True}}, {"name": "y"}]
    text = json.dumps({"inputs": inputs, "outputs": outputs, "parameters": {"signature_name": "pair"}})
    response = server.http(INFER, text.encode() + b"\2\0\0\0hi", {JSON_SIZE: len(text)})
    assert lists(arrays_of_reply(response)) == {"text": [b"hi"], "y": [[2, 4]]}
    assert response.data.endswith(b"}\2\0\0\0hi")


def test_a_body_without_json_is_the_only_input(server):
    response = server.http(INFER, floats(2, 4).tobytes(), {JSON_SIZE: 0})
    assert lists(arrays_of_reply(response)) == {"y": [3, 4]}


@pytest.mark.parametrize(("encoding", "codec"), [("gzip", gzip), ("deflate", zlib)])
def test_requests_and_replies_may_be_compressed(server, encoding, codec):
    body, headers = as_binary(X)
    headers |= {"Content-Encoding": encoding, "Accept-Encoding": encoding}
    response = server.http(INFER, codec.compress(body), headers)
    response.data = codec.decompress(response.data)
    assert lists(arrays_of_reply(response)) == {"y": [3, 4]}


def test_classification_gives_each_rows_highest_values_with_their_indices(server):
    outputs = [{"name": "y", "parameters": {"classification": 2}}]
    body = as_json(
        {"x": np.float32([[1, 5, 3], [9, 9, 0]])}, outputs=outputs, parameters={"signature_name": "float32"}
    )
    wanted = [[b"5.000000:1", b"3.000000:2"], [b"9.000000:0", b"9.000000:1"]]
    assert lists(arrays_of_reply(server.http("/v2/models/echo/infer", body))) == {"y": wanted}


@pytest.mark.parametrize(
    ("change", "raw", "words"),
    [
        ({"data": [1]}, b"", "takes 2 values, but it has 1"),
        ({"data": ["1", "2"]}, b"", "has a string"),
        ({}, b"", "needs 'data'"),
        ({"data": [], "shape": [-1]}, b"", "'x'"),
        ({"data": [], "shape": [2**40, 0]}, b"", "too large"),
        ({"data": [1], "shape": [1.0]}, b"", "list of integers"),
        ({"data": [1, 2], "datatype": "FLOAT"}, b"", "none of BOOL"),
        ({"parameters": {"binary_data_size": 8}}, b"1234", "add up to 8 bytes, but 4 follow"),
        ({"parameters": {"binary_data_size": 4}}, b"1234", "take 8 bytes, but it has 4"),
        ({"parameters": {"binary_data_size": -4}}, b"1234", "must be a number of bytes"),
    ],
)
def test_a_tensor_that_is_not_as_its_head_says_gets_400(server, change, raw, words):
    text = json.dumps({"inputs": [head("x", X["x"]) | change]}).encode()
    response = server.http(INFER, text + raw, {JSON_SIZE: len(text)})
    assert response.status == 400 and words in json.loads(response.data)["error"]


@pytest.mark.parametrize("count", [2, 200])
@pytest.mark.parametrize("end", [b"", b"\2\0\0\0a", b"\0\0\0\0a", b"\xff\xff\xff\xffa"])
def test_strings_whose_lengths_do_not_fit_are_refused(server, count, end):
    request = as_message("echo", {"x": strings([b"abcde"] * count)}, "string")
    request.raw_input_contents[0] = request.raw_input_contents[0][:-9] + end
    code, message = server.grpc("ModelInfer", request)
    assert code == "INVALID_ARGUMENT" and f"not the {count} strings" in message


def test_a_number_that_does_not_fit_a_narrow_type_is_refused(server):
    request = as_message("echo", {"x": np.int8([1])}, "int8", raw=False)
    request.inputs[0].contents.int_contents[0] = 128
    assert "out of range" in server.grpc("ModelInfer", request)[1]
    body = as_json({"x": np.int8([1])}, parameters={"signature_name": "int8"}).replace(
        '"data": [1]', '"data": [128]'
    )
    assert "out of range" in get(server, "models/echo/infer", body)[1]["error"]


@pytest.mark.parametrize("raws", [0, 10_000])
def test_the_heads_of_very_many_inputs_are_not_kept(raws):
    data = pb.ModelInferRequest(inputs=[{}] * 10_000, raw_input_contents=[b""] * raws).SerializeToString()
    first, second = (proto_messages.read(pb.ModelInferView.FromString(data)) for _ in range(2))
    assert first.heads is not second.heads


def test_both_transports_describe_the_server_and_its_models(server):
    tensors = {
        key: [{"name": name, "datatype": "FP32", "shape": [-1]}]
        for key, name in [("inputs", "x"), ("outputs", "y")]
    }
    metadata = {"name": "plus", "versions": ["1", "2"], "platform": "tensorflow_savedmodel", **tensors}
    assert get(server, "models/plus") == (200, metadata)
    assert server.grpc("ModelMetadata", {"name": "plus"}) == pb.ModelMetadataResponse(**metadata)
    config = get(server, "models/plus/versions/1/config")[1]
    assert config["max_batch_size"] > 0 and config["input"][0]["dims"] == [1]
    assert server.grpc("ModelConfig", {"name": "plus"}) == pb.ModelConfigResponse(config=config)
    assert "binary_tensor_data" in get(server, "")[1]["extensions"]
    index = get(server, "repository/index", "")[1]
    assert {"name": "plus", "version": "1", "state": "READY"} in index
    assert server.grpc("RepositoryIndex", {}) == pb.RepositoryIndexResponse(models=index)


@pytest.mark.parametrize(
    ("name", "version", "ready"), [("plus", "1", True), ("plus", "3", False), ("no", "1", False)]
)
def test_a_model_is_ready_if_it_would_answer(server, name, version, ready):
    assert get(server, f"models/{name}/versions/{version}/ready")[0] == (200 if ready else 400)
    assert server.grpc("ModelReady", {"name": name, "version": version}).ready is ready


def test_requests_are_counted_in_the_statistics_and_the_metrics(server):
    def counts():
        [found] = get(server, "models/frozen/stats")[1]["model_stats"]
        counted = server.metric('serving:request_count{model_name="frozen",status="INVALID_ARGUMENT"}')
        return np.array([*(found["inference_stats"][key]["count"] for key in ("success", "fail")), counted])

    before = counts()
    for form in FORMS:
        infer(server, form, "frozen", X)
    infer(server, "json", "frozen", {"absent": floats(1)})
    assert (counts() - before).tolist() == [len(FORMS), 1, 1]
    assert b':tensorflow:serving:request_count{model_name="frozen"' in server.http("/metrics").data


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("models/absent/infer", "{}", 404),
        ("models/plus/infer", None, 405),
        ("models/plus/infer", "[]", 400),
        ("models/plus/explain", "{}", 404),
        ("repository/models/plus/unload", "", 501),
        ("repository/models/absent/load", "", 501),
        ("systemsharedmemory/region/a/register", "{}", 501),
        ("logging", None, 501),
    ],
)
def test_what_cannot_be_done_has_its_status_and_a_json_error(server, path, body, status):
    got, reply = get(server, path, body)
    assert got == status and reply["error"]


def test_a_stream_answers_in_order_and_goes_on_after_an_error(server):
    requests = [as_message("absent" if n % 5 == 1 else "toolbox", {"x": floats(2 * n)}) for n in range(40)]
    for number, request in enumerate(requests):
        request.id = str(number)
    replies = stream(server, requests)
    assert [reply.infer_response.id for reply in replies] == [request.id for request in requests]
    for n, reply in enumerate(replies):
        assert (
            "absent" in reply.error_message
            if n % 5 == 1
            else arrays_of_message(reply.infer_response)["y"] == n + 2
        )


def test_the_size_limit_covers_every_route(server):
    too_much, as_text = (
        9 << 20,
        {"Content-Type": "text/csv", "X-Amzn-SageMaker-Custom-Attributes": "tfs-model-name=plus"},
    )
    for path in (INFER, "/invocations", "/v2/repository/index"):
        assert server.http(path, b"", as_text | {"Content-Length": too_much}).status == 413
    for path in (INFER, "/invocations"):
        assert (
            server.http(
                path, gzip.compress(bytes(too_much), 1), as_text | {"Content-Encoding": "gzip"}
            ).status
            == 413
        )
    request = as_message("toolbox", {"x": np.zeros(too_much // 4, np.float32)})
    assert server.grpc("ModelInfer", request)[0] == "RESOURCE_EXHAUSTED"
    with pytest.raises(grpc.RpcError):
        stream(server, [request])


def test_the_deadline_covers_every_route():
    endless = {"ids": np.int32([0])}
    with harness.serve(models.counter(), "--name=m", "--timeout=0.2") as server, ThreadPoolExecutor() as pool:
        errors = pool.map(lambda form: infer(server, form, "m", endless, "collatz"), FORMS)
        body = '{"signature_name": "collatz", "instances": [0]}'
        assert server.http("/invocations", body, {"Content-Type": "application/json"}).status == 504
        assert all("deadline" in error for error in errors)

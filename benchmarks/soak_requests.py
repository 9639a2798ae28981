"""What soak.py sends: random good requests with their answers, and bad ones with their errors."""

import functools
import gzip
import json
import socket
import zlib

import numpy as np
import serving_models as models
import serving_requests as requests
from serving_requests import SERVICE, Request

from unflow import proto
from unflow.proto import serving as pb

_FORMS = ("EAS", "gRPC", "REST rows", "REST columns", "SageMaker", "OIP JSON", "OIP binary", "OIP gRPC")
_GZIP = (("Content-Encoding", "gzip"),)
_EAS, _REST, _GRPC = "/api/predict/m", "/v1/models/m:predict", f"{SERVICE}Predict"
_POST = b"POST /v1/models/m:predict HTTP/1.1\r\n"
# A changed byte may also be harmless, or hit the name of a model, a signature or a method.
_OF_DAMAGE = (200, 400, "INVALID_ARGUMENT", "NOT_FOUND", "FAILED_PRECONDITION", "UNIMPLEMENTED")


def _pick(rng, choices):
    return choices[rng.integers(len(choices))]


def _rows(rng, most):
    """Mostly few."""
    return int(most ** (rng.random() ** 2))


def _close(actual, expected):
    return np.shape(actual) == np.shape(expected) and np.allclose(actual, expected, rtol=1e-5, atol=0)


def _score(columns):
    return sum(np.vectorize(len)(x) if x.dtype == object else x for x in columns.values())


def good(rng):
    """A request, and a function that says whether a reply is that of the model with a given offset."""
    return _pick(rng, (_columns, _columns, _embeddings, _echo, _examples, _tasks))(rng)


def _columns(rng):
    columns = models.columns(rng, _rows(rng, 300))
    request, output = _predict(rng, "serving_default", columns)
    return request, lambda reply, offset: _close(output(reply), _score(columns) + offset)


def _embeddings(rng):
    ids = rng.integers(models.TABLE_ROWS, size=_rows(rng, 1000))
    request, output = _predict(rng, "embed", {"ids": ids})
    rows = ids[:, None].repeat(models.TABLE_WIDTH, 1)
    return request, lambda reply, offset: np.array_equal(output(reply), rows + offset)


def _echo(rng):
    dtype, shape = _pick(rng, models.ECHOED), (_rows(rng, 400), 64)
    if dtype == "string":
        x = models.words(rng, shape[0])
    else:
        x = (rng.random(shape) * 200 * (rng.random(shape) < 0.7)).astype(dtype)
    request, output = _predict(rng, dtype, {"x": x})
    same = "S" if dtype == "string" else dtype
    return request, lambda reply, _: np.array_equal(np.array(output(reply), same), x.astype(same))


def _predict(rng, signature, inputs):
    """A request in any form, and a function that takes the only output from its reply."""
    request = requests.predict("m", form := _pick(rng, _FORMS), inputs, signature)
    if not request.is_grpc and rng.random() < 0.2:
        headers = request.headers + (() if form == "EAS" else _GZIP)
        request = Request(request.path, gzip.compress(request.body, 1), headers)
    return request, functools.partial(requests.only_output, form)


def _examples(rng):
    columns = models.columns(rng, _rows(rng, 30))
    form, verb = _pick(rng, ("gRPC", "REST")), _pick(rng, ("classify", "regress"))

    def is_right(reply, offset):
        if form == "REST":
            results = json.loads(reply)["results"]
        elif verb == "classify":
            results = _classes(pb.ClassificationResponse.FromString(reply).result)
        else:
            results = _values(pb.RegressionResponse.FromString(reply).result)
        return (_are_classes if verb == "classify" else _close)(results, _score(columns) + offset)

    return requests.on_examples("m", form, verb, columns, verb), is_right


def _tasks(rng):
    columns = models.columns(rng, _rows(rng, 30))

    def is_right(reply, offset):
        (first, second), scores = (
            pb.MultiInferenceResponse.FromString(reply).results,
            _score(columns) + offset,
        )
        classes, values = _classes(first.classification_result), _values(second.regression_result)
        return _are_classes(classes, scores) and _close(values, scores)

    return requests.multi_inference("m", columns), is_right


def _classes(result):
    return [[(each.label, each.score) for each in row.classes] for row in result.classifications]


def _values(result):
    return [each.value for each in result.regressions]


def _are_classes(rows, scores):
    labels, actual = ([[pair[part] for pair in row] for row in rows] for part in (0, 1))
    return labels == [["class 0", "class 1", "class 2"]] * len(scores) and _close(
        actual, np.outer(scores, [1, 2, 3])
    )


def bad(rng, caller, port):
    """Send one, and return what was wrong with the server's response, if anything."""
    choice = rng.random()
    if choice < 0.2:
        data, ending, start = _pick(rng, _broken_exchanges()[: None if rng.random() < 0.05 else -1])
        reply = _exchange(port, data, ending)
        return None if reply.startswith(start) else f"{data[:80]!r} gave {reply[:200]!r}"
    if choice < 0.5:
        request, allowed = _damaged(rng), _OF_DAMAGE
    elif choice < 0.6:
        request, allowed = requests.metadata(f"made-up-{rng.integers(1 << 60)}", "REST"), (404,)
    else:
        request, *allowed = _pick(rng, _refused())
    status, reply = caller.send(request)
    return None if status in allowed and reply else f"{request.path} gave {status}: {reply[:200]!r}"


def _damaged(rng):
    request = good(rng)[0]
    body = bytearray(request.body)
    for place in rng.integers(len(body), size=3):
        body[place] = rng.integers(256)
    return request._replace(body=bytes(body[: _pick(rng, (None, rng.integers(len(body))))]))


@functools.cache
def _refused():
    huge, bomb = {"dim": [{"size": 2**38}]}, gzip.compress(b"\n" * 50_000_000)
    terabyte = pb.PredictRequest(
        model_spec={"name": "m", "signature_name": "float32"},
        inputs={"x": {"dtype": proto.DT_FLOAT, "tensor_shape": huge, "float_val": [1]}},
    )
    lying = proto.PredictRequest(
        signature_name="float32", inputs={"x": {"dtype": proto.DT_FLOAT, "array_shape": {"dim": [2**38]}}}
    )
    outside, large = {"ids": np.int64([1, models.TABLE_ROWS])}, {"x": np.zeros(2_200_000, np.float32)}
    return [
        (Request(_GRPC, terabyte.SerializeToString()), "INVALID_ARGUMENT"),
        (Request(_EAS, lying.SerializeToString()), 400),
        (Request(_EAS, bomb), 413),
        (Request(_EAS, zlib.compress(b"not a request")), 400),
        (Request(_REST, bomb, _GZIP), 413),
        (Request(_REST, b'{"inputs":' + b"[" * 100_000), 400),
        (Request(_REST, b'{"signature_name": "a\\nb\\u001b[2J", "inputs": 1}'), 400),
        (Request(_REST, b'{"signature_name": "float32", "inputs": [[1], [2, 3]]}'), 400),
        (Request("/v1/models/m:regress", b'{"signature_name": "regress", "examples": [{"f0": 1}]}'), 400),
        (requests.predict("m", "EAS", outside, "embed"), 400),
        (requests.predict("m", "REST rows", outside, "embed"), 400),
        (requests.predict("m", "gRPC", outside, "embed"), "INVALID_ARGUMENT"),
        (requests.predict("m", "gRPC", outside, "float32"), "INVALID_ARGUMENT"),
        (requests.predict("m", "OIP JSON", outside, "embed"), 400),
        (requests.predict("m", "OIP binary", outside, "embed"), 400),
        (requests.predict("m", "OIP gRPC", outside, "embed"), "INVALID_ARGUMENT"),
        (requests.predict("m", "SageMaker", outside, "embed"), 400),
        (Request("/invocations", b"1", (("Content-Type", "image/png"),)), 415),
        (Request("/v2/models/m/infer", b"{}", (("Inference-Header-Content-Length", "99"),)), 400),
        (Request("/v2/models/m/infer", bomb, _GZIP), 413),
        (requests.predict("m", "OIP binary", large, "float32"), 413),
        (requests.predict("m", "OIP gRPC", large, "float32"), "RESOURCE_EXHAUSTED"),
        (requests.predict("m", "EAS", large, "float32"), 413),
        (requests.predict("m", "gRPC", large, "float32"), "RESOURCE_EXHAUSTED"),
    ]


@functools.cache
def _broken_exchanges():
    """What is sent, what the client does then, and how the reply starts. The last takes seconds."""
    body = requests.predict("m", "REST rows", {"ids": np.arange(300)}, "embed").body
    whole = _POST + b"Content-Length: %d\r\n\r\n%s" % (len(body), body)
    return [
        (whole, "leaves", b""),
        (whole * 5, "leaves", b""),
        (whole[:-9], "leaves", b""),
        (whole[:-9], "stops sending", b"HTTP/1.1 400"),
        (b"\x16\x03\x01 no HTTP", "waits", b"HTTP/1.1 400"),
        (_POST + b"Expect: 100-continue\r\nContent-Length: %d\r\n\r\n" % 2**40, "waits", b"HTTP/1.1 413"),
        (whole[:-9], "waits", b"HTTP/1.1 408"),
    ]


def _exchange(port, data, ending):
    try:
        with socket.create_connection(("127.0.0.1", port), 60) as connection:
            connection.sendall(data)
            if ending == "stops sending":
                connection.shutdown(socket.SHUT_WR)
            return b"" if ending == "leaves" else connection.makefile("rb").read()
    except OSError as error:
        return repr(error).encode()

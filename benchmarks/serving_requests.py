"""Requests as the bytes that clients send, and a connection to send them over."""

import base64
import contextlib
import http.client
import json
from typing import NamedTuple

import grpc

from unflow import proto
from unflow.proto import serving as pb

SERVICE = "/tensorflow.serving.PredictionService/"


class Request(NamedTuple):
    path: str
    body: bytes | None
    headers: tuple = ()


def predict(model, form, inputs, signature=""):
    """The forms are EAS, gRPC, REST rows and REST columns."""
    if form.startswith("REST"):
        columns = {name: array.tolist() for name, array in inputs.items()}
        given = {"inputs": columns} if form == "REST columns" else {"instances": _rows(columns)}
        return _rest(model, "predict", signature, given)
    if form == "EAS":
        request, path = proto.PredictRequest(signature_name=signature), f"/api/predict/{model}"
    else:
        request, path = pb.PredictRequest(model_spec=_spec(model, signature)), f"{SERVICE}Predict"
    for name, array in inputs.items():
        # As TensorFlow's make_tensor_proto does.
        proto.from_array(array, request.inputs[name], typed_fields=array.size == 1)
    return Request(path, request.SerializeToString())


def on_examples(model, form, verb, columns, signature):
    if form != "gRPC":
        rows = _rows({name: array.tolist() for name, array in columns.items()})
        return _rest(model, verb, signature, {"examples": rows})
    request = pb.ClassificationRequest(model_spec=_spec(model, signature), input=_input(columns))
    return Request(SERVICE + verb.title(), request.SerializeToString())  # Both verbs have these fields.


def multi_inference(model, columns):
    tasks = [
        {"model_spec": _spec(model, verb), "method_name": f"tensorflow/serving/{verb}"}
        for verb in ("classify", "regress")
    ]
    request = pb.MultiInferenceRequest(tasks=tasks, input=_input(columns))
    return Request(f"{SERVICE}MultiInference", request.SerializeToString())


def metadata(model, form):
    if form != "gRPC":
        return Request(f"/api/predict/{model}" if form == "EAS" else f"/v1/models/{model}/metadata", None)
    request = pb.GetModelMetadataRequest(model_spec=_spec(model, ""), metadata_field=["signature_def"])
    return Request(f"{SERVICE}GetModelMetadata", request.SerializeToString())


def examples(columns):
    lists = {float: "float_list", int: "int64_list", bytes: "bytes_list"}
    return [
        proto.Example(features={"feature": {key: {lists[type(x)]: {"value": [x]}} for key, x in row.items()}})
        for row in _rows({name: array.tolist() for name, array in columns.items()})
    ]


def _input(columns):
    return {"example_list": {"examples": examples(columns)}}


def _spec(model, signature):
    return {"name": model, "signature_name": signature}


def _rows(columns):
    return [dict(zip(columns, row)) for row in zip(*columns.values())]


def _rest(model, verb, signature, given):
    def text(value):
        return value.decode() if value.isascii() else {"b64": base64.b64encode(value).decode()}

    document = {"signature_name": signature, **given} if signature else given
    return Request(f"/v1/models/{model}:{verb}", json.dumps(document, default=text).encode())


class Caller(contextlib.AbstractContextManager):
    """One connection to each port of a server on loopback."""

    def __init__(self, http_port, grpc_port, timeout=60):
        self._timeout = timeout
        self._http = http.client.HTTPConnection("127.0.0.1", http_port, timeout)
        options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
        self._channel = grpc.insecure_channel(f"127.0.0.1:{grpc_port}", options)

    def send(self, request):
        """The status, which is 200 for gRPC's OK too, and the reply or the error."""
        if request.path.startswith(SERVICE):
            try:
                return 200, self._channel.unary_unary(request.path)(request.body, self._timeout)
            except grpc.RpcError as error:
                return error.code().name, error.details().encode()
        method = "GET" if request.body is None else "POST"
        try:
            self._http.request(method, request.path, request.body, dict(request.headers))
            response = self._http.getresponse()
            return response.status, response.read()
        except (OSError, http.client.HTTPException) as error:
            self._http.close()
            return "UNAVAILABLE", repr(error).encode()

    def answer(self, request):
        status, reply = self.send(request)
        if status != 200:
            raise RuntimeError(f"{request.path} gave {status}: {reply.decode()}")
        return reply

    def __exit__(self, *_):
        self._http.close()
        self._channel.close()

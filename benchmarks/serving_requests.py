"""Requests as the bytes that clients send, and a connection to send them over."""

import base64
import contextlib
import http.client
import io
import json
from typing import NamedTuple

import grpc
import numpy as np

from unflow import proto
from unflow.proto import open_inference as oip
from unflow.proto import serving as pb

SERVICE = "/tensorflow.serving.PredictionService/"
OPEN_INFERENCE = "/inference.GRPCInferenceService/ModelInfer"
_JSON = (("Content-Type", "application/json"),)
_DATATYPES = {"float16": "FP16", "float32": "FP32", "float64": "FP64", "object": "BYTES"}
_DATATYPES |= {name: name.upper() for name in ("bool", "uint8", "int32", "int64")}


class Request(NamedTuple):
    path: str
    body: bytes | None
    headers: tuple = ()

    @property
    def is_grpc(self):
        return self.path.startswith((SERVICE, OPEN_INFERENCE))


def predict(model, form, inputs, signature=""):
    """The forms are EAS, gRPC, REST rows, REST columns, SageMaker, OIP JSON, OIP binary and OIP gRPC."""
    if form.startswith("OIP"):
        return _open_inference(model, form, inputs, signature)
    if form == "SageMaker":
        return Request("/invocations", predict(model, "REST rows", inputs, signature).body, _JSON)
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


def _open_inference(model, form, inputs, signature):
    heads = [
        {"name": name, "datatype": _DATATYPES[x.dtype.name], "shape": x.shape} for name, x in inputs.items()
    ]
    raws = [
        b"".join(len(each).to_bytes(4, "little") + each for each in x.flat)
        if x.dtype == object
        else x.tobytes()
        for x in inputs.values()
    ]
    chosen = {"signature_name": signature} if signature else {}
    if form == "OIP gRPC":
        parameters = {key: {"string_param": value} for key, value in chosen.items()}
        request = oip.ModelInferRequest(
            model_name=model, parameters=parameters, inputs=heads, raw_input_contents=raws
        )
        return Request(OPEN_INFERENCE, request.SerializeToString())
    path = f"/v2/models/{model}/infer"
    if form == "OIP JSON":
        tensors = [head | {"data": x.ravel().tolist()} for head, x in zip(heads, inputs.values())]
        return Request(
            path, json.dumps({"inputs": tensors, "parameters": chosen}, default=bytes.decode).encode()
        )
    tensors = [head | {"parameters": {"binary_data_size": len(raw)}} for head, raw in zip(heads, raws)]
    text = json.dumps({"inputs": tensors, "parameters": chosen | {"binary_data_output": True}}).encode()
    return Request(path, b"".join([text, *raws]), (("Inference-Header-Content-Length", str(len(text))),))


def only_output(form, reply):
    """The one tensor of a reply to `predict`, as an array or as nested lists."""
    if form in ("EAS", "gRPC"):
        [tensor] = (proto if form == "EAS" else pb).PredictResponse.FromString(reply).outputs.values()
        return proto.to_array(tensor)
    if form == "OIP gRPC":
        response = oip.ModelInferResponse.FromString(reply)
        [tensor], [raw] = response.outputs, response.raw_output_contents
        return _from_raw(raw, tensor.datatype).reshape(tensor.shape)
    document, end = json.JSONDecoder().raw_decode(reply.decode("latin-1"))
    if not form.startswith("OIP"):
        return document["outputs" if form == "REST columns" else "predictions"]
    [tensor] = document["outputs"]
    if form == "OIP JSON":
        return np.reshape(tensor["data"], tensor["shape"])
    raw = reply[end:][-tensor["parameters"]["binary_data_size"] :]
    return _from_raw(raw, tensor["datatype"]).reshape(tensor["shape"])


def _from_raw(raw, datatype):
    if datatype != "BYTES":
        return np.frombuffer(raw, next(name for name, each in _DATATYPES.items() if each == datatype))
    stream, items = io.BytesIO(raw), []
    while length := stream.read(4):
        items.append(stream.read(int.from_bytes(length, "little")))
    return np.array(items, object)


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
        if request.is_grpc:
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

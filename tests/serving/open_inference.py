"""A client of the Open Inference Protocol, written from its specification and Triton's extensions."""

import json
import math
import struct

import ml_dtypes
import numpy as np
from serving.harness import PATIENCE

from unflow.proto import open_inference as pb

DTYPES = {
    "BOOL": np.dtype(bool),
    **{
        f"{sign}INT{bits}": np.dtype(f"{sign.lower()}int{bits}")
        for sign in ("", "U")
        for bits in (8, 16, 32, 64)
    },
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "BYTES": np.dtype(object),
}
FORMS = ["json", "binary", "contents", "raw", "stream"]
JSON_SIZE = "Inference-Header-Content-Length"
_CONTENTS = {"b": "bool", "i": "int", "u": "uint", "O": "bytes"}


def head(name, array):
    datatype = next(key for key, dtype in DTYPES.items() if dtype == array.dtype)
    return {"name": name, "datatype": datatype, "shape": list(array.shape)}


def to_raw(array):
    if array.dtype != object:
        return array.tobytes()
    return b"".join(struct.pack("<I", len(item)) + item for item in array.flat)


def from_raw(raw, datatype, shape):
    if datatype != "BYTES":
        return np.frombuffer(raw, DTYPES[datatype]).reshape(shape)
    items = []
    for _ in range(math.prod(shape)):
        end = 4 + struct.unpack_from("<I", raw)[0]
        items.append(raw[4:end])
        raw = raw[end:]
    assert not raw
    return np.array(items, object).reshape(shape)


def as_json(inputs, **fields):
    listed = [head(name, x) | {"data": x.ravel().tolist()} for name, x in inputs.items()]
    return json.dumps({"inputs": listed, **fields}, default=bytes.decode)


def as_binary(inputs, **fields):
    """The body and its headers."""
    raws = list(map(to_raw, inputs.values()))
    listed = [
        head(name, x) | {"parameters": {"binary_data_size": len(raw)}}
        for (name, x), raw in zip(inputs.items(), raws)
    ]
    text = json.dumps({"inputs": listed, **fields}).encode()
    return b"".join([text, *raws]), {JSON_SIZE: len(text)}


def as_message(model, inputs, signature="", outputs=(), raw=True):
    request = pb.ModelInferRequest(model_name=model, outputs=[{"name": name} for name in outputs])
    if signature:
        request.parameters["signature_name"].string_param = signature
    for name, x in inputs.items():
        tensor = request.inputs.add(**head(name, x))
        if raw:
            request.raw_input_contents.append(to_raw(x))
        else:
            kind = _CONTENTS.get(x.dtype.kind, f"fp{8 * x.itemsize}")
            field = kind + "64" * (x.dtype.kind in "iu" and x.itemsize == 8)
            getattr(tensor.contents, f"{field}_contents").extend(x.ravel().tolist())
    return request


def arrays_of_reply(response):
    size = int(response.headers.get(JSON_SIZE, len(response.data)))
    rest, arrays = response.data[size:], {}
    for output in json.loads(response.data[:size])["outputs"]:
        name, datatype, shape = output["name"], output["datatype"], output["shape"]
        if "data" in output:
            values = [each.encode() if type(each) is str else each for each in output["data"]]
            arrays[name] = np.array(values, DTYPES[datatype]).reshape(shape)
        else:
            end = output["parameters"]["binary_data_size"]
            arrays[name], rest = from_raw(rest[:end], datatype, shape), rest[end:]
    assert not rest
    return arrays


def arrays_of_message(response):
    pairs = zip(response.outputs, response.raw_output_contents, strict=True)
    return {output.name: from_raw(raw, output.datatype, list(output.shape)) for output, raw in pairs}


def stream(server, requests):
    call = server.channel.stream_stream(f"/{pb.GRPCInferenceService.full_name}/ModelStreamInfer")
    replies = call((request.SerializeToString() for request in requests), PATIENCE)
    return list(map(pb.ModelStreamInferResponse.FromString, replies))


def infer(server, form, model, inputs, signature="", outputs=()):
    """The outputs, or else the error's text."""
    if form in ("json", "binary"):
        parameters = {"signature_name": signature, "binary_data_output": form == "binary"}
        fields = {"parameters": parameters, "outputs": [{"name": name} for name in outputs]}
        body, headers = as_binary(inputs, **fields) if form == "binary" else (as_json(inputs, **fields), {})
        response = server.http(f"/v2/models/{model}/infer", body, headers)
        return arrays_of_reply(response) if response.status == 200 else json.loads(response.data)["error"]
    request = as_message(model, inputs, signature, outputs, raw=form != "contents")
    if form == "stream":
        [reply] = stream(server, [request])
        return reply.error_message or arrays_of_message(reply.infer_response)
    reply = server.grpc("ModelInfer", request)
    return reply[1] if isinstance(reply, tuple) else arrays_of_message(reply)

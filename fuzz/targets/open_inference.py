"""Requests of the Open Inference Protocol, from the body to the reply. The first byte picks the form."""

import json
from random import Random

import numpy as np
from google.protobuf.message import DecodeError

import unflow
from fuzz.echo import echo_servable
from fuzz.kernels import interpret_kernels
from fuzz.mutation import mutate_json, mutate_message
from unflow.proto import open_inference as pb
from unflow.serving.protocols.open_inference import calls
from unflow.wire.open_inference import json_messages, proto_messages, strings
from unflow.wire.open_inference.outputs import Request

interpret_kernels()
strings._FEW = 1  # So that its kernel sees these small tensors.

_SERVABLE = echo_servable()
_END_OF_JSON = b"\n"


def _answer_by_http(request: Request) -> None:
    body, json_size = calls.infer(_SERVABLE, request, json_messages.write).run(_SERVABLE, "Predict")
    outputs = json.loads(body[:json_size])["outputs"]
    sizes = [output["parameters"]["binary_data_size"] for output in outputs if "data" not in output]
    assert sum(sizes) == len(body) - (json_size or len(body))


def _http(body: bytes) -> None:
    text, end, raws = body.partition(_END_OF_JSON)
    _answer_by_http(json_messages.read(text + raws, len(text) if end else None))


def _bare(body: bytes) -> None:
    signatures = list(_SERVABLE.signatures.values())
    _answer_by_http(json_messages.read_bare(body[1:], signatures[sum(body[:1]) % len(signatures)]))


def _grpc(body: bytes) -> None:
    """The reply holds the raw tensors that protobuf's own parser finds in the request."""
    try:
        view = pb.ModelInferView.FromString(body)
    except DecodeError as error:  # As the gRPC handler does.
        raise unflow.InputError(str(error)) from None
    call = calls.infer(_SERVABLE, proto_messages.read(view), proto_messages.write)
    reply = pb.ModelInferResponse.FromString(call.run(_SERVABLE, "Predict"))
    request = pb.ModelInferRequest.FromString(body)
    sent = {tensor.name: raw for tensor, raw in zip(request.inputs, request.raw_input_contents)}
    classified = {output.name for output in request.outputs if output.parameters}
    for output, raw in zip(reply.outputs, reply.raw_output_contents, strict=True):
        if output.name in sent.keys() - classified and output.datatype != "BOOL":
            assert raw == sent[output.name]


_FORMS = [_grpc, _http, _bare]


def run(data: bytes) -> None:
    with np.errstate(all="ignore"):
        _FORMS[sum(data[:1]) % len(_FORMS)](data[1:])


def mutate(data: bytes, rng: Random) -> bytes:
    if _FORMS[sum(data[:1]) % len(_FORMS)] is _grpc:
        return data[:1] + mutate_message(pb.ModelInferRequest, data[1:], rng)
    return mutate_json(data, rng)

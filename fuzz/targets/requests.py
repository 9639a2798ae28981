"""Requests to PAI-EAS, REST and gRPC, from the body to the reply. The first byte picks the call."""

import contextlib
import json
from collections.abc import Callable
from random import Random
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

import unflow
from fuzz.echo import echo_servable
from fuzz.kernels import interpret_kernels
from fuzz.mutation import mutate_json, mutate_message
from unflow import proto
from unflow.proto import serving as pb
from unflow.proto.request_views import ExamplesRequest, ServingRequest
from unflow.serving import calls, proto_calls
from unflow.serving.protocols import eas, json_calls
from unflow.serving.servable import Servable
from unflow.wire import json_numbers, json_tensors, proto_tensors, request_limits
from unflow.wire.scanned_requests import Reader

interpret_kernels()
request_limits.HARMLESS_BYTES = 0  # So that its kernels see these small bodies.

_SERVABLE = echo_servable()
_LIMIT = _SERVABLE.settings.max_request_bytes
_READERS = {name: Reader(each.inputs) for name, each in _SERVABLE.signatures.items() if name != "classify"}


def _scanned(request: Any, kind: Any) -> None:
    """What the one-pass reader accepts is what the usual way reads."""

    def read() -> Any:
        return proto_tensors.read(request.inputs, specs, kind, _LIMIT)

    for name, reader in _READERS.items():
        specs, scanned = (
            _SERVABLE.signatures[name].inputs,
            reader.scan(request.SerializeToString(), kind, read),
        )
        if scanned is None or (values := reader.fill([scanned])) is None:
            continue
        try:
            wanted = read()
        except unflow.Error as error:
            raise AssertionError("only the one-pass reader accepts this") from error
        for key, got in zip(specs, values):
            if wanted[key].dtype.hasobject:
                texts = [values[-1][0, x >> 32 :][: x & 0xFFFFFFFF].tobytes() for x in got.flat]
                got = np.array(texts, object).reshape(got.shape)
            np.testing.assert_array_equal(got, wanted[key], strict=True)


def _eas(body: bytes) -> None:
    _scanned(eas.parse(body, _LIMIT), proto.ArrayProto)
    reply = proto_calls.eas_predict(_SERVABLE, eas.parse(body, _LIMIT)).run(_SERVABLE, "Predict")
    _check_echo(proto.PredictRequest, body, proto.PredictResponse.FromString(reply))


def _grpc(body: bytes) -> None:
    _scanned(_parsed(ServingRequest, body), proto.TensorProto)
    reply = proto_calls.predict(_SERVABLE, _parsed(ServingRequest, body)).run(_SERVABLE, "Predict")
    _check_echo(pb.PredictRequest, body, pb.PredictResponse.FromString(reply))


def _classify(body: bytes) -> None:
    reply = proto_calls.classify(_SERVABLE, _parsed(ExamplesRequest, body)).run(_SERVABLE, "Classify")
    pb.ClassificationResponse.FromString(reply)


def _parsed(kind: Any, body: bytes) -> Any:
    request_limits.check_message(
        body, (pb.PredictRequest if kind is ServingRequest else pb.ClassificationRequest).DESCRIPTOR
    )
    try:
        return kind.FromString(body)
    except DecodeError as error:  # As the gRPC handler does.
        raise unflow.InputError(str(error)) from None


def _check_echo(kind: Any, body: bytes, response: Any) -> None:
    """The reply holds what protobuf's own parser finds in the request."""
    try:
        request = kind.FromString(body)
    except DecodeError:  # It was compressed.
        return
    for name in set(response.outputs) & set(request.inputs):
        got, sent = (proto.to_array(tensors[name]) for tensors in (response.outputs, request.inputs))
        np.testing.assert_array_equal(got, sent, strict=True)


def _rest(method: Callable[[Servable, bytes], calls.Call[bytes]]) -> Callable[[bytes], None]:
    return lambda body: json.loads(method(_SERVABLE, body).run(_SERVABLE, "REST"))


def _numbers(body: bytes) -> None:
    """The kernel for large bodies reads what the library does."""
    with contextlib.suppress(ValueError, OverflowError, RecursionError):
        if type(document := json_numbers.parse(body)) is dict:
            for key, value in document.items():
                if type(value) is json_tensors.Block:
                    want = np.array(json_tensors.parse(body)[key], np.float64)
                    if value.whole:
                        np.testing.assert_array_equal(value.values, want, strict=True)
                    np.testing.assert_allclose(np.float32(value.values), np.float32(want), rtol=2e-7)


_CALLS = [_eas, _grpc, _classify, *map(_rest, [json_calls.predict, json_calls.classify]), _numbers]
_MESSAGES = [proto.PredictRequest, pb.PredictRequest, pb.ClassificationRequest]


def run(data: bytes) -> None:
    with np.errstate(all="ignore"):
        _CALLS[sum(data[:1]) % len(_CALLS)](data[1:])


def mutate(data: bytes, rng: Random) -> bytes:
    choice = sum(data[:1]) % len(_CALLS)
    if choice < len(_MESSAGES):
        return data[:1] + mutate_message(_MESSAGES[choice], data[1:], rng)
    return mutate_json(data, rng)

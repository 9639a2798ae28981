"""SageMaker's JSON, JSON Lines and CSV, and ragged tensors in JSON. The first byte picks the parser."""

import json
from random import Random

import numpy as np

from fuzz.echo import echo_servable
from fuzz.kernels import interpret_kernels
from fuzz.mutation import mutate_json
from unflow import proto
from unflow.serving.protocols import json_calls
from unflow.signatures import Signature, TensorSpec
from unflow.wire import invocations, json_predict, json_tensors

interpret_kernels()

_SERVABLE = echo_servable()
_SPLITS = TensorSpec("", proto.DT_INT64, (None,))
_VALUES = TensorSpec("", proto.DT_INT64, (None, 2))
_RAGGED = TensorSpec("", proto.DT_INT64, (None, None, None, 2), "ragged", (_VALUES, _SPLITS, _SPLITS))
_WHOLE = Signature("", {"x": _RAGGED}, {"x": _RAGGED})
_IN_PARTS = Signature(
    "", {"x": _VALUES, "x_1": _SPLITS, "x_2": _SPLITS}, {}, row_splits={"x": ("x_1", "x_2")}
)


def _json(body: bytes) -> None:
    json.loads(json_calls.predict_parsed(_SERVABLE, invocations.as_request(body)).run(_SERVABLE, "Predict"))


def _csv(body: bytes) -> None:
    names = ("floats", "ids", "words", "flags", "pixels")
    name = names[sum(body[:1]) % len(names)]
    [array] = invocations.read_csv(body[1:], signature := _SERVABLE.signatures[name]).values()
    assert array.dtype == signature.inputs[name].dtype and array.size


def _ragged(body: bytes) -> None:
    """The lists come back as they were sent, and both kinds of signature get the same parts."""
    lists = json_tensors.parse(body)
    inputs, write = json_predict.read({"inputs": {"x": lists}}, _WHOLE)
    assert json.loads(write(inputs))["outputs"] == lists
    parts, _ = json_predict.read({"inputs": {"x": lists}}, _IN_PARTS)
    whole = inputs["x"]
    for name, part in {
        "x": whole.values.values,
        "x_1": whole.row_splits,
        "x_2": whole.values.row_splits,
    }.items():
        np.testing.assert_array_equal(parts[name], part, strict=True)


_PARSERS = [_json, _csv, _ragged]


def run(data: bytes) -> None:
    with np.errstate(all="ignore"):
        _PARSERS[sum(data[:1]) % len(_PARSERS)](data[1:])


def mutate(data: bytes, rng: Random) -> bytes:
    return mutate_json(data, rng)

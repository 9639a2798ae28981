import json
from collections.abc import Iterator
from pathlib import Path

import cramjam

from fuzz.echo import INPUTS
from unflow import proto
from unflow.proto import serving as pb

_EAS, _GRPC, _CLASSIFY, _REST, _REST_CLASSIFY, _NUMBERS = (bytes([choice]) for choice in range(6))


def make(folder: Path) -> Iterator[bytes]:
    for signature, names in {"serving_default": list(INPUTS), **{name: [name] for name in INPUTS}}.items():
        arrays = {name: proto.from_array(INPUTS[name], proto.ArrayProto) for name in names}
        plain = proto.PredictRequest(signature_name=signature, inputs=arrays, output_filter=names[:2])
        yield _EAS + plain.SerializeToString(deterministic=True)
        for typed in (False, True):
            tensors = {name: proto.from_array(INPUTS[name], typed_fields=typed) for name in names}
            request = pb.PredictRequest(model_spec={"signature_name": signature}, inputs=tensors)
            yield _GRPC + request.SerializeToString(deterministic=True)
        columns = {name: INPUTS[name].tolist() for name in names}
        rows = [{name: column[0] for name, column in columns.items()}] * 2
        for body in ({"inputs": columns}, {"instances": rows}):
            yield _REST + json.dumps({"signature_name": signature, **body}, default=bytes.decode).encode()
    for codec in (cramjam.gzip, cramjam.zlib, cramjam.zstd, cramjam.lz4):
        yield _EAS + bytes(codec.compress(plain.SerializeToString()))
    yield _EAS + bytes(cramjam.snappy.compress_raw(plain.SerializeToString()))

    example = {"features": {"feature": {"a": {"int64_list": {"value": [1]}}}}}
    given = {"example_list_with_context": {"examples": [example], "context": example}}
    yield (
        _CLASSIFY
        + pb.ClassificationRequest(model_spec={"signature_name": "classify"}, input=given).SerializeToString()
    )
    examples = {"context": {"a": [1.5]}, "examples": [{"b": 1, "c": ["word", {"b64": "YQ=="}]}]}
    yield _REST_CLASSIFY + json.dumps({"signature_name": "classify", **examples}).encode()
    yield _NUMBERS + json.dumps({"a": '[\\"', "inputs": [[1, -2.5e-7, 123456789.125, 1e22]] * 16}).encode()

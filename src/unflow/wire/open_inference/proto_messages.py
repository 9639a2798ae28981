"""Inference requests and responses by gRPC, whose tensors are raw or in typed contents."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from unflow.dtypes import Array, DType
from unflow.errors import InputError
from unflow.proto import open_inference as pb
from unflow.proto.arrays import few_axes
from unflow.proto.wire import field_header
from unflow.wire.open_inference import tensors
from unflow.wire.open_inference.outputs import Output, Request, Wanted, check_classes, checked_datatype
from unflow.wire.open_inference.tensors import Head, Heads

# The field of InferTensorContents for each datatype, and the dtype of that field.
_CONTENTS = {
    "BOOL": ("bool_contents", "bool"),
    **dict.fromkeys(("INT8", "INT16", "INT32"), ("int_contents", "int32")),
    "INT64": ("int64_contents", "int64"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), ("uint_contents", "uint32")),
    "UINT64": ("uint64_contents", "uint64"),
    "FP32": ("fp32_contents", "float32"),
    "FP64": ("fp64_contents", "float64"),
    "BYTES": ("bytes_contents", "object"),
}
_BYTES_A_HEAD = 32
_Response = pb.ModelInferResponse
_FINAL = _Response(
    parameters={"triton_final_response": pb.InferParameter(bool_param=True)}
).SerializeToString()


def read(request: pb.ModelInferView) -> Request:
    inputs, outputs, raws = request.inputs, request.outputs, request.raw_input_contents
    if len(inputs) + len(outputs) > tensors.MOST_TENSORS:
        raise InputError(f"the request names more than {tensors.MOST_TENSORS:,} inputs and outputs")
    parameters = request.parameters
    signature = parameters["signature_name"].string_param if "signature_name" in parameters else ""
    wanted = list(map(_wanted, outputs[:])) if outputs else ()
    if len(raws) == len(inputs):
        key = tuple(inputs[:])
        heads = (_remembered_heads if _is_short(map(len, key), len(key)) else _raw_heads)(key)
        return Request(request.id, signature, heads, raws[:], None, wanted, True)
    parsed = [_parse(pb.InferTensor, data) for data in inputs[:]]
    if raws:
        raise InputError(f"the request has {len(inputs)} inputs, but {len(raws)} raw_input_contents")
    described = tuple(map(_head, parsed))
    sizes = (len(head.name) + len(head.datatype) + len(head.shape) for head in described)
    heads = _same_heads(described) if _is_short(sizes, len(described)) else Heads(described)
    return Request(request.id, signature, heads, [each.contents for each in parsed], _to_array, wanted, True)


def _is_short(sizes: Iterable[int], count: int) -> bool:
    """Whether heads may be cached. Even an empty one takes memory."""
    return sum(sizes) + _BYTES_A_HEAD * count <= tensors.MOST_REMEMBERED_BYTES


def _parse(kind: Any, data: bytes) -> Any:
    try:
        message = kind.FromString(data)
    except DecodeError:
        raise InputError("the message is not a ModelInferRequest") from None
    if "shared_memory_region" in message.parameters:
        raise tensors.no_shared_memory()
    return message


def _wanted(data: bytes) -> Wanted:
    output = _parse(pb.InferRequestedOutput, data)
    if "classification" not in output.parameters:
        return Wanted(output.name, True)
    given = output.parameters["classification"]
    count = getattr(given, given.WhichOneof("parameter_choice") or "int64_param")
    return Wanted(output.name, True, check_classes(output.name, count))


def _head(tensor: pb.InferTensor) -> Head:
    return Head(tensor.name, tensor.datatype, tuple(few_axes(tensor.shape)))


def _raw_heads(inputs: Iterable[bytes]) -> Heads:
    parsed = [_parse(pb.InferTensor, data) for data in inputs]
    for tensor in parsed:
        if tensor.contents.ByteSize():
            raise InputError(f"input {tensor.name!r} has contents, though the request has raw_input_contents")
    return Heads(tuple(map(_head, parsed)))


_remembered_heads = functools.lru_cache(256)(_raw_heads)
_same_heads = functools.lru_cache(256)(Heads)


def _to_array(contents: pb.InferTensorContents, dtype: DType) -> Array:
    datatype = tensors.datatype_of(dtype)
    if datatype not in _CONTENTS:
        raise InputError(f"{datatype} has no typed contents, so send it in raw_input_contents")
    field, wide = _CONTENTS[datatype]
    values = getattr(contents, field)
    array = np.fromiter(values[:], wide, len(values))
    return array if array.dtype == dtype else tensors.narrowed(array, dtype)


def write(model: str, version: int, identifier: str, outputs: Sequence[Output]) -> bytes:
    """A serialized ModelInferResponse. Its outputs are always raw, as Triton's are."""
    parts = [_model_fields(model, version)]
    if identifier:
        parts.append(_Response(id=identifier).SerializeToString())
    for name, array, _ in outputs:
        head, raw = _output_field(name, checked_datatype(name, array), array.shape), tensors.to_raw(array)
        parts += (head, field_header(_Response.RAW_OUTPUT_CONTENTS_FIELD_NUMBER, len(raw)), raw)
    return b"".join(parts)


@functools.lru_cache(1024)
def _model_fields(model: str, version: int) -> bytes:
    return _Response(model_name=model, model_version=str(version)).SerializeToString()


@functools.lru_cache(1024)
def _output_field(name: str, datatype: str, shape: tuple[int, ...]) -> bytes:
    return _Response(outputs=[{"name": name, "datatype": datatype, "shape": shape}]).SerializeToString()


def in_stream(response: bytes) -> bytes:
    """A serialized response as a ModelStreamInferResponse, marked as the last one for its request."""
    number = pb.ModelStreamInferResponse.INFER_RESPONSE_FIELD_NUMBER
    return b"".join([field_header(number, len(response) + len(_FINAL)), response, _FINAL])


def stream_error(identifier: str, message: str) -> bytes:
    failure = pb.ModelStreamInferResponse(error_message=message).SerializeToString()
    return failure + in_stream(_Response(id=identifier).SerializeToString())

"""The tensors of a PredictRequest and a PredictResponse, in PAI-EAS's form and TensorFlow Serving's.

`unflow.proto` converts any tensor. A ranking request has dozens of tiny ones, so the usual kinds have a
shorter way here.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from unflow import dtypes, proto
from unflow.dtypes import Array
from unflow.errors import Error, InputError, UnsupportedError
from unflow.proto import wire
from unflow.serving.servable import Tensors
from unflow.signatures import TensorSpec

_FIELDS = {
    proto.DT_FLOAT: ("float_val", dtypes.float32),
    proto.DT_DOUBLE: ("double_val", dtypes.float64),
    proto.DT_INT32: ("int_val", dtypes.int32),
    proto.DT_INT64: ("int64_val", dtypes.int64),
    proto.DT_STRING: ("string_val", dtypes.string),
}
_FEW = 64
_QUANTIZED = (proto.DT_QINT8, proto.DT_QUINT8, proto.DT_QINT16, proto.DT_QUINT16, proto.DT_QINT32)
# The field numbers of PredictResponse.outputs, in both protocols, and of any map's entry.
_OUTPUTS, _KEY, _VALUE = 1, 1, 2


def read(tensors: Mapping[str, Any], specs: Mapping[str, TensorSpec], kind: type, limit: int) -> Tensors:
    """`limit` is for the bytes that tensors declare without sending them."""
    arrays, is_eas, new_array = {}, kind is proto.ArrayProto, np.array
    for name in tensors:
        tensor, spec = tensors[name], specs.get(name)
        if spec is None:
            raise InputError(f"unknown input {name!r}; the inputs are {', '.join(map(repr, sorted(specs)))}")
        datatype = tensor.dtype
        if datatype != spec.datatype or spec.components:
            _check_type(name, spec, datatype)
        if datatype in _FIELDS:
            field, dtype = _FIELDS[datatype]
            values = getattr(tensor, field)
            count = len(values)
            if count and (count <= _FEW or dtype is dtypes.string) and (is_eas or not tensor.tensor_content):
                shape = _shape(
                    (tensor.array_shape if is_eas else tensor.tensor_shape).SerializeToString(), kind, count
                )
                if shape is not None:
                    array = new_array(values[:], dtype)
                    arrays[name] = array if len(shape) == 1 else array.reshape(shape)
                    continue
        arrays[name], size = _read_any(name, tensor, limit)
        limit -= size
    return arrays


def _shape(serialized: bytes, kind: type, count: int) -> tuple[int, ...] | None:
    """If it has room for exactly so many values."""
    return _parse_shape(serialized, kind, count) if len(serialized) < _FEW else None


@functools.lru_cache(maxsize=1024)
def _parse_shape(serialized: bytes, kind: type, count: int) -> tuple[int, ...] | None:
    if kind is proto.ArrayProto:
        shape = tuple(proto.ArrayShape.FromString(serialized).dim)
    else:
        declared = proto.TensorShapeProto.FromString(serialized)
        shape = (-1,) if declared.unknown_rank else tuple(dim.size for dim in declared.dim)
    return shape if math.prod(shape) == count and min(shape, default=1) > 0 else None


def _read_any(name: str, tensor: Any, limit: int) -> tuple[Array, int]:
    try:
        array = proto.to_array(tensor, max_filled_bytes=limit)
    except Error as error:
        raise InputError(f"input {name!r}: {error}") from None
    unsent = 0
    if array.size == 0:  # A model's outputs would have as many rows.
        unsent = math.prod(filter(None, array.shape)) * array.itemsize
    elif tensor.dtype == proto.DT_STRING and 0 < len(tensor.string_val) < array.size:
        unsent = len(array.item(-1)) * (array.size - len(tensor.string_val))
    if unsent and unsent + array.nbytes > limit:
        raise InputError(f"input {name!r}: its shape {list(array.shape)} is too large for a request")
    return array, unsent + array.nbytes


def _check_type(name: str, spec: TensorSpec, sent: int) -> None:
    if spec.layout != "dense":
        raise not_dense("input", name, spec)
    wanted = dtypes.without_ref(spec.datatype)
    if wanted not in (sent, proto.DT_INVALID):
        raise InputError(f"input {name!r} must be {type_name(wanted)} ({spec}), not {type_name(sent)}")


def type_name(datatype: int) -> str:
    return proto.DataType.Name(datatype) if datatype in proto.DataType.values() else f"type {datatype}"


def not_dense(role: str, name: str, spec: TensorSpec) -> Error:
    message = f"{role} {name!r} is {spec.layout}, and the protocol carries dense tensors only"
    return UnsupportedError(message, code="INVALID_ARGUMENT")


def write(
    specs: Mapping[str, TensorSpec], kind: Any, typed_fields: bool, rest: bytes, outputs: Tensors
) -> bytes:
    """A serialized PredictResponse, with the fields in `rest` after its outputs."""
    parts: list[bytes] = []
    for name, array in outputs.items():
        if type(array) is not np.ndarray:
            raise not_dense("output", name, specs[name])
        if array.dtype is dtypes.float32 and typed_fields:
            parts += (_before_floats(name, kind, array.shape), array.tobytes())
            continue
        datatype = specs[name].datatype if specs[name].datatype in _QUANTIZED else None
        try:
            tensor = proto.from_array(
                array, kind, typed_fields=typed_fields, datatype=datatype
            ).SerializeToString()
        except Error as error:
            raise Error(f"output {name!r}: {error}") from None
        parts += (_before_tensor(name, len(tensor)), tensor)
    parts.append(rest)
    return b"".join(parts)


def _before_tensor(name: str, size: int) -> bytes:
    key = name.encode()
    entry = wire.field_header(_KEY, len(key)) + key + wire.field_header(_VALUE, size)
    return wire.field_header(_OUTPUTS, len(entry) + size) + entry


@functools.lru_cache(maxsize=1024)
def _before_floats(name: str, kind: Any, shape: tuple[int, ...]) -> bytes:
    """A packed field of floats is their bytes as they lie in memory."""
    size = 4 * math.prod(shape)
    if kind is proto.ArrayProto:
        tensor = kind(dtype=proto.DT_FLOAT, array_shape={"dim": shape})
    else:
        tensor = kind(dtype=proto.DT_FLOAT, tensor_shape={"dim": [{"size": each} for each in shape]})
    start = tensor.SerializeToString() + wire.field_header(kind.FLOAT_VAL_FIELD_NUMBER, size)
    return _before_tensor(name, len(start) + size) + start

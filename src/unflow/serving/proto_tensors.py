"""The tensors of a PredictRequest and a PredictResponse, in PAI-EAS's form and TensorFlow Serving's.

`unflow.proto` converts any tensor. But a ranking request has dozens of one row each, which every protobuf
library writes alike, so those are known by their first bytes.
"""

import functools
import math
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from unflow import dtypes, proto
from unflow.dtypes import Array, DType
from unflow.errors import Error, InputError, UnsupportedError
from unflow.proto import wire
from unflow.proto.request_views import NamedTensor
from unflow.serving.servable import Tensors
from unflow.signatures import Signature, TensorSpec

_FIELDS: dict[int, str] = {
    proto.DT_FLOAT: "float_val",
    proto.DT_DOUBLE: "double_val",
    proto.DT_INT32: "int_val",
    proto.DT_INT64: "int64_val",
    proto.DT_STRING: "string_val",
}
_QUANTIZED = (proto.DT_QINT8, proto.DT_QUINT8, proto.DT_QINT16, proto.DT_QUINT16, proto.DT_QINT32)
# The field numbers of PredictResponse.outputs, in both protocols, and of any map's entry.
_OUTPUTS, _KEY, _VALUE = 1, 1, 2


class _Row(NamedTuple):
    """An input of one row, serialized: `head`, and then its values from the offset `start`."""

    head: bytes
    start: int
    size: int
    """Of all of it, if its values are floats. If 0, it has one value, and the byte before gives its size."""
    dtype: DType
    shape: tuple[int, ...]


_rows: dict[type, weakref.WeakKeyDictionary[Signature, dict[str, _Row]]] = {
    proto.ArrayProto: weakref.WeakKeyDictionary(),
    proto.TensorProto: weakref.WeakKeyDictionary(),
}


@functools.lru_cache(maxsize=1024)
def _row(spec: TensorSpec, kind: Any) -> _Row | None:
    if spec.datatype not in _FIELDS or spec.shape is None or spec.components:
        return None
    shape, dtype = (
        tuple(1 if size is None else size for size in spec.shape),
        dtypes.from_datatype(spec.datatype),
    )
    if dtype.kind == "f":
        size = math.prod(shape) * dtype.itemsize
        head = _before_values(kind, spec.datatype, shape, size)
        return _Row(head, len(head), len(head) + size, dtype, shape) if size else None
    head = _before_values(kind, spec.datatype, shape, 0)
    return _Row(head[:-1], len(head), 0, dtype, shape) if math.prod(shape) == 1 else None


def _before_values(kind: Any, datatype: int, shape: tuple[int, ...], size: int) -> bytes:
    """A serialized tensor up to its values, which take `size` bytes."""
    if kind is proto.ArrayProto:
        tensor = kind(dtype=datatype, array_shape={"dim": shape})
    else:
        tensor = kind(dtype=datatype, tensor_shape={"dim": [{"size": each} for each in shape]})
    number = kind.DESCRIPTOR.fields_by_name[_FIELDS[datatype]].number
    return tensor.SerializeToString() + wire.field_header(number, size)


def read(entries: Sequence[NamedTensor], signature: Signature, kind: Any, limit: int) -> Tensors:
    """`limit` is for the bytes that tensors declare without sending them."""
    specs, rows = signature.inputs, _rows[kind].get(signature)
    if rows is None:
        rows = _rows[kind][signature] = {
            name: row for name, spec in specs.items() if (row := _row(spec, kind))
        }
    arrays, string, frombuffer, empty = {}, dtypes.string, np.frombuffer, np.empty
    for entry in entries[:]:
        name, data = entry.name, entry.tensor
        if name in rows:
            head, start, size, dtype, shape = rows[name]
            if data.startswith(head):
                array = None
                if size:
                    if len(data) == size:
                        array = frombuffer(data[start:], dtype)
                elif 0 <= (length := len(data) - start) < 0x80 and data[start - 1] == length:
                    if dtype is string:
                        array = empty(1, string)
                        array[0] = data[start:]
                    else:
                        array = _one_integer(_parse(name, data, kind), dtype)
                if array is not None:
                    arrays[name] = array if len(shape) == 1 else array.reshape(shape)
                    continue
        arrays[name], declared = _read_any(name, data, specs, kind, limit)
        limit -= declared
    return arrays


def _one_integer(tensor: Any, dtype: DType) -> Array | None:
    values = tensor.int64_val if dtype is dtypes.int64 else tensor.int_val
    return np.array(values[:], dtype) if len(values) == 1 else None


def _parse(name: str, data: bytes, kind: Any) -> Any:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise InputError(f"input {name!r} is not a valid {kind.__name__}") from None


def _read_any(
    name: str, data: bytes, specs: Mapping[str, TensorSpec], kind: Any, limit: int
) -> tuple[Array, int]:
    """The array, and the bytes that it stands for."""
    spec = specs.get(name)
    if spec is None:
        raise InputError(f"unknown input {name!r}; the inputs are {', '.join(map(repr, sorted(specs)))}")
    tensor = _parse(name, data, kind)
    if tensor.dtype != spec.datatype or spec.components:
        _check_type(name, spec, tensor.dtype)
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
    head = _before_values(kind, proto.DT_FLOAT, shape, size)
    return _before_tensor(name, len(head) + size) + head

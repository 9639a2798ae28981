"""The tensors of a PredictRequest and a PredictResponse, in PAI-EAS's form and TensorFlow Serving's.

`proto.to_array` decodes any tensor, and defines the result. A ranking request has dozens of small tensors,
so there is one fast path. Every protobuf library writes a tensor as a head, with its dtype and shape, and
then its values. Each distinct head is parsed once, and the values are taken from the bytes that follow it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from unflow import dtypes, proto
from unflow.dtypes import Array, DType, Tensors
from unflow.errors import Error, InputError, UnsupportedError
from unflow.kernels.strings.spans import LARGEST_BUFFER
from unflow.proto import wire
from unflow.proto.arrays import serialized_head
from unflow.proto.request_views import NamedTensor
from unflow.signatures import TensorSpec

# A packed field of these holds their bytes as they lie in memory.
_RAW_FIELDS = {dtypes.float32: "float_val", dtypes.float64: "double_val"}
_ITEM_FIELDS = {dtypes.int32: "int_val", dtypes.int64: "int64_val", dtypes.string: "string_val"}
_QUANTIZED = (proto.DT_QINT8, proto.DT_QUINT8, proto.DT_QINT16, proto.DT_QUINT16, proto.DT_QINT32)
# The field numbers of PredictResponse.outputs, in both protocols, and of any map's entry.
_OUTPUTS, _KEY, _VALUE = 1, 1, 2
# A head is the dtype's tag and value, the shape's tag and size, the shape, and the tag of the values.
_SHAPE_SIZE, _HEAD_BESIDE_SHAPE = 3, 5
_MAX_RANK = 8


@dataclass(frozen=True, slots=True, eq=False)
class _Head:
    """What the first bytes of a serialized tensor say."""

    datatype: int
    dtype: DType
    shape: tuple[int, ...]
    count: int
    size: int
    field: str
    """The field that the values are in."""
    before_raw: bytes | None
    """If the values are raw bytes: all that precedes them, which is the head and their length."""
    raw_end: int


def read(entries: Sequence[NamedTensor], specs: Mapping[str, TensorSpec], kind: Any, limit: int) -> Tensors:
    """Decode a request's inputs, which are serialized messages of this `kind`.

    `limit` bounds the bytes that tensors declare without sending them.
    """
    tensors = {entry.name: entry.tensor for entry in entries[:]}
    arrays: Tensors = {}
    for name, data in tensors.items():
        spec = specs.get(name)
        if spec is None:
            raise unknown_input(name, specs)
        if spec.components:
            raise not_dense("input", name, spec)
        array, size = None, len(data)
        head = size > _SHAPE_SIZE and _head(kind, data[: data[_SHAPE_SIZE] + _HEAD_BESIDE_SHAPE])
        if head and head.datatype == spec.datatype:
            if before := head.before_raw:
                if size == head.raw_end and data.startswith(before):
                    array = np.frombuffer(data[len(before) :], head.dtype)  # The copy is aligned.
            elif size > (at := head.size) and data[at] == size - at - 1 < 0x80:  # One short field ends it.
                if head.field != "string_val":
                    array = np.array(getattr(_parse(name, data, kind), head.field)[:], head.dtype)
                else:
                    array = np.empty(1, head.dtype)
                    array[0] = data[at + 1 :]
            if array is not None and len(array) == head.count:
                arrays[name] = array if len(head.shape) == 1 else array.reshape(head.shape)
                continue
        arrays[name], declared = _read_any(name, data, spec, kind, limit)
        limit -= declared
    return arrays


@functools.lru_cache(maxsize=4096)
def _head(kind: Any, data: bytes) -> _Head | None:
    """Parse a head. Returns None unless it is written in the usual way, and its tensor has values."""
    try:
        tensor = kind.FromString(data[:-1])
        dtype = dtypes.from_datatype(tensor.dtype)
    except (DecodeError, Error):
        return None
    is_eas = kind is proto.ArrayProto
    shape = tuple(tensor.array_shape.dim if is_eas else (dim.size for dim in tensor.tensor_shape.dim))
    count = math.prod(shape)
    if len(shape) > _MAX_RANK or min(shape, default=1) < 1 or count > LARGEST_BUFFER:
        return None
    content = "tensor_content" if not is_eas and dtype.kind in "fiuc" else None
    for field in filter(None, (_RAW_FIELDS.get(dtype), _ITEM_FIELDS.get(dtype), content)):
        before = _before_values(kind, tensor.dtype, shape, field, size := count * dtype.itemsize)
        if before.startswith(data) and len(data) == len(serialized_head(is_eas, tensor.dtype, shape)) + 1:
            raw = None if field in _ITEM_FIELDS.values() else before
            return _Head(tensor.dtype, dtype, shape, count, len(data), field, raw, len(before) + size)
    return None


def _before_values(kind: Any, datatype: int, shape: tuple[int, ...], field: str, size: int) -> bytes:
    """A serialized tensor up to its values, which take `size` bytes."""
    number = kind.DESCRIPTOR.fields_by_name[field].number
    return serialized_head(kind is proto.ArrayProto, datatype, shape) + wire.field_header(number, size)


def _parse(name: str, data: bytes, kind: Any) -> Any:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise InputError(f"input {name!r} is not a valid {kind.__name__}") from None


def _read_any(name: str, data: bytes, spec: TensorSpec, kind: Any, limit: int) -> tuple[Array, int]:
    """Decode a tensor however it is written. Returns the array, and the bytes that it stands for."""
    tensor = _parse(name, data, kind)
    if tensor.dtype != spec.datatype:
        wanted = dtypes.without_ref(spec.datatype)
        if wanted not in (tensor.dtype, proto.DT_INVALID):
            raise InputError(
                f"input {name!r} must be {type_name(wanted)} ({spec}), not {type_name(tensor.dtype)}"
            )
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


def type_name(datatype: int) -> str:
    return proto.DataType.Name(datatype) if datatype in proto.DataType.values() else f"type {datatype}"


def unknown_input(name: str, specs: Mapping[str, TensorSpec]) -> Error:
    return InputError(f"unknown input {name!r}; the inputs are {', '.join(map(repr, sorted(specs)))}")


def not_dense(role: str, name: str, spec: TensorSpec) -> Error:
    """The error for a sparse or ragged input or output."""
    message = f"{role} {name!r} is {spec.layout}, and the protocol carries dense tensors only"
    if spec.layout == "ragged":
        message += ". The REST API, under /v1/models, has it as nested lists"
    return UnsupportedError(message, code="INVALID_ARGUMENT")


def write(
    specs: Mapping[str, TensorSpec], kind: Any, typed_fields: bool, rest: bytes, outputs: Tensors
) -> bytes:
    """A serialized PredictResponse, with the fields in `rest` after its outputs."""
    parts: list[Any] = []
    for name, array in outputs.items():
        if type(array) is not np.ndarray:
            raise not_dense("output", name, specs[name])
        if typed_fields and array.dtype in _RAW_FIELDS:
            parts += (_before_floats(name, kind, array.dtype, array.shape), array.ravel())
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
def _before_floats(name: str, kind: Any, dtype: DType, shape: tuple[int, ...]) -> bytes:
    size = dtype.itemsize * math.prod(shape)
    head = _before_values(kind, dtypes.to_datatype(dtype), shape, _RAW_FIELDS[dtype], size)
    return _before_tensor(name, len(head) + size) + head

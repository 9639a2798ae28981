"""Fields of any protobuf message, as tensors."""

from __future__ import annotations

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.message import DecodeError

from unflow import dtypes
from unflow.dtypes import Array, DType, bool_, float32, float64, int32, int64, name_of, string, uint32, uint64
from unflow.errors import Error, UnsupportedError
from unflow.ir.values import Tensor, Type
from unflow.ops.decoding import check_decoded_size
from unflow.ops.framework.registry import Site, op
from unflow.prims.host import host

_DTYPES = {  # The field's own first, and then the others that it may be read as.
    Field.CPPTYPE_BOOL: (bool_,),
    Field.CPPTYPE_FLOAT: (float32, float64),
    Field.CPPTYPE_DOUBLE: (float64,),
    Field.CPPTYPE_INT32: (int32, int64),
    Field.CPPTYPE_ENUM: (int32,),
    Field.CPPTYPE_INT64: (int64,),
    Field.CPPTYPE_UINT32: (uint32, uint64),
    Field.CPPTYPE_UINT64: (uint64,),
    Field.CPPTYPE_STRING: (string,),
    Field.CPPTYPE_MESSAGE: (string,),
}
_READ_AS = {
    Field.TYPE_STRING: Field.TYPE_BYTES,
    Field.TYPE_MESSAGE: Field.TYPE_BYTES,
    Field.TYPE_ENUM: Field.TYPE_INT32,
}


class _Reader(NamedTuple):
    view: Any
    """A message class with the wanted fields alone. All are repeated, and inner messages stay bytes."""
    fields: tuple[Any, ...]


@functools.lru_cache(64)
def _reader(descriptors: bytes, message_type: str, names: tuple[str, ...]) -> _Reader:
    pool = descriptor_pool.DescriptorPool()
    try:
        for file in descriptor_pb2.FileDescriptorSet.FromString(descriptors).file:
            pool.Add(file)
        message = pool.FindMessageTypeByName(message_type)
        fields = tuple(message.fields_by_name.get(name) or pool.FindExtensionByName(name) for name in names)
    except (DecodeError, TypeError, KeyError) as error:
        raise Error(f"the fields {list(names)} of {message_type!r} are not described: {error}") from None
    if any(field.type == Field.TYPE_GROUP for field in fields):
        raise UnsupportedError("a field that is a group cannot be decoded")
    file = descriptor_pb2.FileDescriptorProto(name="view")
    view: Any = file.message_type.add(name="View")
    for number, kind in {field.number: _READ_AS.get(field.type, field.type) for field in fields}.items():
        view.field.add(name=f"f{number}", number=number, type=kind, label=Field.LABEL_REPEATED)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return _Reader(message_factory.GetMessageClass(pool.FindMessageTypeByName("View")), fields)


def _column(field: Any, rows: list[Any], dtype: DType) -> tuple[Array, Array]:
    """How many values each row has, and those, padded with the field's default."""
    is_repeated = field.default_value == []  # Protobuf 5 has no `is_repeated`, and 7 no `label`.
    if not is_repeated:  # The last one counts.
        rows = [row[-1:] for row in rows]
    sizes = np.fromiter(map(len, rows), int32, len(rows))
    width = int(sizes.max(initial=1))
    check_decoded_size(len(rows) * width * dtype.itemsize)
    out = dtypes.zeros((len(rows), width), dtype)
    if not is_repeated and field.cpp_type != Field.CPPTYPE_MESSAGE:
        default = field.default_value
        out[...] = dtypes.boxed(default.encode() if isinstance(default, str) else default)
    elif field.enum_type:
        out[...] = field.enum_type.values[0].number
    out[np.arange(width) < sizes[:, None]] = np.fromiter(itertools.chain.from_iterable(rows), dtype)
    return sizes, out


def _decoded_types(x: Tensor, *, types: tuple[DType, ...]) -> list[Type]:
    return [Type(int32, (*x.shape, len(types))), *(Type(dtype, (*x.shape, None)) for dtype in types)]


@host(_decoded_types)
def decode_fields(x: Array, *, reader: _Reader, types: tuple[DType, ...]) -> list[Array]:
    try:
        messages = list(map(reader.view.FromString, x.ravel().tolist()))
    except DecodeError:
        raise Error("a string is not a serialized message", code="DATA_LOSS") from None
    sizes, columns = np.empty((x.size, len(types)), int32), []
    for at, (field, dtype) in enumerate(zip(reader.fields, types, strict=True)):
        rows = [getattr(message, f"f{field.number}") for message in messages]
        sizes[:, at], column = _column(field, rows, dtype)
        columns.append(column.reshape(*x.shape, column.shape[1]))
    return [sizes.reshape(*x.shape, len(types)), *columns]


@op(outputs="sizes values", ignore="sanitize")
def DecodeProtoV2(
    x: Tensor,
    *,
    message_type: str,
    field_names: tuple[str, ...],
    output_types: tuple[DType, ...],
    descriptor_source: bytes = b"local://",
    message_format: str = "binary",
    site: Site,
) -> tuple[Tensor, list[Tensor]]:
    if message_format != "binary":
        raise UnsupportedError(f"the message format {message_format!r} is not supported")
    if descriptor_source in (b"", b"local://"):
        raise UnsupportedError(
            "the message's descriptors are not in the model: give them as descriptor_source"
        )
    if descriptor_source.startswith(b"bytes://"):
        descriptors = descriptor_source.removeprefix(b"bytes://")
    else:
        site.store.files.allow([descriptor_source])
        descriptors = site.store.files.read(descriptor_source)
    reader = _reader(descriptors, message_type, tuple(field_names))
    for field, dtype in zip(reader.fields, output_types, strict=True):
        if dtype not in _DTYPES[field.cpp_type]:
            raise Error(f"the field {field.name!r} cannot be read as {name_of(dtype)}")
    sizes, *values = decode_fields(x, reader=reader, types=output_types)
    return sizes, values

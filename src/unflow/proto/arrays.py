"""NumPy arrays to and from TensorFlow's `TensorProto` and PAI-EAS's `ArrayProto`."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence, Sized
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, overload

import numpy as np

from unflow import dtypes
from unflow.dtypes import Array, DType
from unflow.errors import Error, UnsupportedError
from unflow.proto import messages as pb
from unflow.proto import wire

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

Tensor: TypeAlias = pb.TensorProto | pb.ArrayProto
T = TypeVar("T", pb.TensorProto, pb.ArrayProto)

MAX_FILLED_BYTES = 64 << 30
MAX_MESSAGE_BYTES = (2 << 30) - 1
_MAX_RANK = 64  # NumPy's.
# Up to this many values, a Python list is the quickest way into and out of a repeated field.
_FEW = 64
_MANY_TO_EXTEND = 256

_INTS = "INT8 INT16 INT32 UINT8 UINT16 QINT8 QUINT8 QINT16 QUINT16 QINT32"
_FLOAT8S = "FLOAT8_E5M2 FLOAT8_E4M3FN FLOAT8_E4M3FNUZ FLOAT8_E4M3B11FNUZ FLOAT8_E5M2FNUZ FLOAT4_E2M1FN"
# Each value field, the dtype of its items, and the data types that it carries.
_FIELDS: dict[type, list[tuple[str, DType, str]]] = {
    pb.TensorProto: [
        ("float_val", dtypes.float32, "FLOAT"),
        ("double_val", dtypes.float64, "DOUBLE"),
        ("int_val", dtypes.int32, f"{_INTS} INT4 UINT4 INT2 UINT2"),
        ("string_val", dtypes.string, "STRING"),
        ("scomplex_val", dtypes.float32, "COMPLEX64"),
        ("int64_val", dtypes.int64, "INT64"),
        ("bool_val", dtypes.bool_, "BOOL"),
        ("dcomplex_val", dtypes.float64, "COMPLEX128"),
        ("half_val", dtypes.int32, "HALF BFLOAT16"),
        ("resource_handle_val", dtypes.opaque, "RESOURCE"),
        ("variant_val", dtypes.opaque, "VARIANT"),
        ("uint32_val", dtypes.uint32, "UINT32"),
        ("uint64_val", dtypes.uint64, "UINT64"),
        ("float8_val", dtypes.uint8, _FLOAT8S),
    ],
    pb.ArrayProto: [
        ("float_val", dtypes.float32, "FLOAT HALF BFLOAT16 COMPLEX64"),
        ("double_val", dtypes.float64, "DOUBLE COMPLEX128"),
        ("int_val", dtypes.int32, _INTS),
        ("string_val", dtypes.string, "STRING"),
        ("int64_val", dtypes.int64, "INT64"),
        ("bool_val", dtypes.bool_, "BOOL"),
    ],
}
_BIT_PATTERNS = {"half_val": dtypes.uint16, "float8_val": dtypes.uint8}
_BLANKS: dict[str, type] = {
    "string_val": bytes,
    "resource_handle_val": pb.ResourceHandleProto,
    "variant_val": pb.VariantTensorDataProto,
}


@dataclass(frozen=True, slots=True)
class _Codec:
    """How one kind of message holds the values of one data type."""

    field: str
    number: int
    item: DType  # Of the field's items.
    stored: DType  # Items are cast to this, and then viewed as `dtype`.
    dtype: DType

    def read(self, message: Tensor) -> Array:
        items = getattr(message, self.field)
        if self.item.hasobject:
            return np.fromiter(items[:], self.item, len(items))
        if len(items) <= _FEW:
            if self.item is self.dtype:
                return np.array(items[:], self.item)
            items = items[:]
        elif self.field in ("float_val", "double_val") and not hasattr(items, "__array__"):
            # Before version 7.34, protobuf gives NumPy one item at a time, which is 200 times slower.
            items = wire.first_field(message.SerializeToString(), self.number)
        values = np.frombuffer(items, self.item) if isinstance(items, bytes) else np.asarray(items, self.item)
        if self.dtype.kind == "c" and len(values) % 2:
            raise Error(f"{self.field} has {len(values)} numbers, but a complex value takes two")
        if self.item is self.stored:
            return values.view(self.dtype)
        with np.errstate(over="ignore", invalid="ignore"):  # Integers wrap round; floats become infinite.
            return values.astype(self.stored).view(self.dtype)

    def write(self, message: Tensor, values: Array) -> None:
        if self.item.hasobject:
            self._write_objects(getattr(message, self.field), values.tolist())
            return
        if self.item is not self.dtype:
            values = values.view(self.stored).astype(self.item, copy=False)
        if self.field == "float8_val":
            setattr(message, self.field, values.tobytes())
        elif len(values) <= (_MANY_TO_EXTEND if self.item.kind in "iu" else 8):
            getattr(message, self.field).extend(values.tolist())
        else:
            if self.item.kind in "iu":
                values = wire.encode_varints(values, 8 * self.item.itemsize)
                _check_size(values.nbytes)
            message.MergeFromString(b"".join((wire.field_header(self.number, values.nbytes), values.data)))

    def _write_objects(self, field: Any, items: list[Any]) -> None:
        try:
            has_text = any(issubclass(kind, str) for kind in set(map(type, items)))
            field.extend(
                [item.encode() if isinstance(item, str) else item for item in items] if has_text else items
            )
        except (TypeError, UnicodeEncodeError) as error:
            raise Error(f"an item does not fit into {self.field}: {error}") from None


@functools.cache
def _codec(is_eas: bool, datatype: int) -> _Codec:
    kind = pb.ArrayProto if is_eas else pb.TensorProto
    name = pb.DataType.Name(datatype) if datatype in pb.DataType.values() else f"number {datatype}"
    for field, item, carried in _FIELDS[kind]:
        if name.removeprefix("DT_").removesuffix("_REF") in carried.split():
            dtype = dtypes.from_datatype(datatype)
            stored = item if dtype.kind == "c" else _BIT_PATTERNS.get(field, dtype)
            return _Codec(field, kind.DESCRIPTOR.fields_by_name[field].number, item, stored, dtype)
    if datatype == pb.DT_INVALID:
        raise Error("the tensor has no dtype")
    raise UnsupportedError(f"{kind.__name__} cannot hold the data type {name}", code="INVALID_ARGUMENT")


def to_array(message: Tensor, *, max_filled_bytes: int = MAX_FILLED_BYTES) -> Array:
    """The array that a message holds. It may be read-only.

    Strings are object arrays of `bytes`; resources and variants, of their messages.

    A `TensorProto` with too few values repeats its last one, so a tiny message can declare a huge
    tensor. One that would be larger than `max_filled_bytes` is refused. Below that, a single value
    is broadcast and takes no memory, and several are filled up to at most 2 GiB.
    """
    if isinstance(message, pb.ArrayProto):
        codec = _codec(True, message.dtype)
        shape = few_axes(message.array_shape.dim)
        count = count_elements(shape)
        values = codec.read(message)
        if len(values) != count:
            raise Error(f"shape {shape} takes {count} values, but {codec.field} has {len(values)}")
    else:
        codec = _codec(False, message.dtype)
        declared = message.tensor_shape
        if declared.unknown_rank:
            raise Error("the tensor's shape is unknown")
        shape = [dim.size for dim in few_axes(declared.dim)]
        count = count_elements(shape)
        content = message.tensor_content
        values = _from_content(content, codec, shape) if content and count else codec.read(message)
        if len(values) > count:
            values = values[:count]
        elif len(values) < count:
            values = _fill(values, codec, shape, max_filled_bytes)
    return values if len(shape) == 1 else values.reshape(shape)


def count_elements(shape: Sequence[int]) -> int:
    """The size of a shape that came from outside, which NumPy is then sure to accept."""
    if len(shape) > _MAX_RANK:
        raise _too_many_axes(shape)
    if shape and min(shape) <= 0:
        if min(shape) < 0:
            raise Error(f"shape {shape} has a negative size")
        if math.prod(filter(None, shape)) >= 1 << 59:  # NumPy multiplies an empty array's other sizes.
            raise Error(f"shape {shape} is too large")
    return math.prod(shape)


def few_axes(axes: Any) -> list[Any]:
    """A repeated field of axes as a list. They are counted first, as two bytes can make an axis."""
    if len(axes) > _MAX_RANK:
        raise _too_many_axes(axes)
    return axes[:]


def _too_many_axes(axes: Sized) -> Error:
    return Error(f"the tensor has {len(axes)} axes; the limit is {_MAX_RANK}")


def canonical_bools(array: Array) -> Array:
    """For an array of bytes from outside. NumPy and ONNX Runtime assume that a bool's byte is 0 or 1."""
    if array.dtype.kind == "b" and array.view(np.uint8).max(initial=0) > 1:
        return array.view(np.uint8).astype(bool)
    return array


def _from_content(content: bytes, codec: _Codec, shape: list[int]) -> Array:
    count = math.prod(shape)
    if codec.field == "string_val":
        lengths, start = wire.decode_varints(content, count)
        return wire.split_strings(content, start, lengths)
    if codec.dtype.hasobject:
        raise UnsupportedError("resources and variants cannot be read from tensor_content")
    size = count * codec.dtype.itemsize
    if len(content) != size:
        raise Error(f"{codec.dtype} of shape {shape} takes {size} bytes; tensor_content has {len(content)}")
    return canonical_bools(np.frombuffer(content, codec.dtype))


def _fill(values: Array, codec: _Codec, shape: list[int], limit: int) -> Array:
    count = math.prod(shape)
    if len(values) > 1:
        limit = min(limit, MAX_MESSAGE_BYTES)
    size = count * codec.dtype.itemsize
    if codec.field == "string_val" and len(values):  # Shared here, but copied by the first op.
        size += (count - len(values)) * len(values[-1])
    if size > limit:
        raise Error(
            f"filling shape {shape} from {len(values)} values would take {size:,} bytes; "
            f"the limit is {limit:,}"
        )
    if len(values) == 0:
        values = np.array([_BLANKS[codec.field]() if codec.dtype.hasobject else 0], codec.dtype)
    if len(values) == 1:
        return values.repeat(count) if count <= _FEW else np.broadcast_to(values, count)
    try:
        return np.concatenate((values, np.broadcast_to(values[-1:], count - len(values))))
    except MemoryError:
        raise Error(f"filling shape {shape} does not fit in memory", code="RESOURCE_EXHAUSTED") from None


@overload
def from_array(
    array: ArrayLike, *, typed_fields: bool = False, datatype: int | None = None
) -> pb.TensorProto: ...
@overload
def from_array(
    array: ArrayLike, kind: type[T] | T, *, typed_fields: bool = False, datatype: int | None = None
) -> T: ...
def from_array(
    array: ArrayLike, kind: Any = pb.TensorProto, *, typed_fields: bool = False, datatype: int | None = None
) -> Tensor:
    """A message that holds an array.

    `kind` is `TensorProto`, `ArrayProto`, or a message to overwrite, such as a map's entry. A
    `TensorProto` gets its numbers in `tensor_content`, or with `typed_fields` in `float_val` and
    the like. `datatype` names a type that NumPy does not tell apart, such as `DT_QINT8` for int8.
    """
    if not isinstance(array, np.ndarray):
        array = _convert(array)
    natural = dtypes.to_datatype(array.dtype)
    if datatype is None:
        datatype = natural
    elif dtypes.from_datatype(datatype) != dtypes.from_datatype(natural):
        raise Error(f"an array of {array.dtype} cannot be written as {pb.DataType.Name(datatype)}")

    message = kind() if isinstance(kind, type) else kind
    is_eas = isinstance(message, pb.ArrayProto)
    codec = _codec(is_eas, datatype)
    typed_fields = typed_fields or is_eas or codec.dtype.hasobject
    _check_size(array.size * max(codec.dtype.itemsize, codec.item.itemsize if typed_fields else 0))
    message.ParseFromString(serialized_head(is_eas, datatype, array.shape))
    values = array.astype(codec.dtype, copy=False).ravel()
    if typed_fields:
        codec.write(message, values)
    else:
        message.tensor_content = values.tobytes()
    return message


def _convert(values: ArrayLike) -> Array:
    try:
        array = np.asarray(values)
    except UnicodeError:  # Bytes among text.
        return np.array(values, object)
    except ValueError:
        raise Error("the value is not an array: its rows differ in length or in depth") from None
    # NumPy's own string dtypes drop trailing zero bytes.
    return np.array(values, object) if array.dtype.kind in "SU" else array


def _check_size(size: int) -> None:
    if size > MAX_MESSAGE_BYTES:
        raise Error(f"the array takes {size:,} bytes, and a message holds less than 2 GiB")


@functools.lru_cache(maxsize=1024)
def serialized_head(is_eas: bool, datatype: int, shape: tuple[int, ...]) -> bytes:
    """A serialized tensor without its values. A scalar has a shape too: PAI-EAS's Go client needs it."""
    if is_eas:
        return pb.ArrayProto(dtype=datatype, array_shape={"dim": shape}).SerializeToString()
    dims = [{"size": size} for size in shape]
    return pb.TensorProto(dtype=datatype, tensor_shape={"dim": dims}).SerializeToString()

"""Varints and packed fields, for whole arrays at once."""

from itertools import pairwise

import numpy as np

from unflow.dtypes import Array
from unflow.errors import Error
from unflow.proto.messages import TensorProto

_MAX_VARINT_BYTES = 10
_LENGTH_DELIMITED = 2


def encode_varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def decode_varint(data: bytes, offset: int) -> tuple[int, int]:
    """The varint at `offset`, and the offset after it."""
    value = 0
    for index, byte in enumerate(data[offset : offset + _MAX_VARINT_BYTES]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, offset + index + 1
    raise Error("a number is cut short")


def field_header(number: int, size: int) -> bytes:
    """What precedes the `size` bytes of a packed or bytes field."""
    return encode_varint(number << 3 | _LENGTH_DELIMITED) + encode_varint(size)


def first_field(serialized: bytes, number: int) -> bytes:
    """The bytes of a packed field, in a message that has it and only varints and bytes before it."""
    at = 0
    while True:
        tag, at = decode_varint(serialized, at)
        size, at = decode_varint(serialized, at)
        if tag & 7 == _LENGTH_DELIMITED:
            if tag >> 3 == number:
                return serialized[at : at + size]
            at += size


def encode_varints(values: Array, bits: int) -> Array:
    """Integers as the bytes of a packed field whose type has `bits` bits.

    Every varint is padded to the width of the largest, which parsers accept and do not write back.
    """
    unsigned = values.astype(f"i{bits // 8}", copy=False).view(f"u{bits // 8}")
    width = max(1, -(-int(unsigned.max()).bit_length() // 7))
    encoded = np.empty((len(values), width), np.uint8)
    for index in range(width):
        np.right_shift(unsigned, 7 * index, out=encoded[:, index], casting="unsafe")
    encoded |= 0x80
    encoded[:, -1] &= 0x7F
    return encoded.reshape(-1)


def decode_varints(data: bytes, count: int) -> tuple[Array, int]:
    """The first `count` varints as uint64, and the offset after them."""
    if count == 0:
        return np.empty(0, np.uint64), 0
    last_bytes = np.flatnonzero(np.frombuffer(data, np.uint8)[: count * _MAX_VARINT_BYTES] < 0x80)[:count]
    if len(last_bytes) < count or np.diff(last_bytes, prepend=-1).max() > _MAX_VARINT_BYTES:
        raise Error(f"the data does not start with the lengths of {count} strings")
    end = int(last_bytes[-1]) + 1
    packed = field_header(TensorProto.UINT64_VAL_FIELD_NUMBER, end) + data[:end]
    return np.asarray(TensorProto.FromString(packed).uint64_val, np.uint64), end


def split_strings(data: bytes, start: int, lengths: Array) -> Array:
    """Cut all of `data[start:]` into strings of the given lengths."""
    if lengths.max(initial=0) > len(data) or start + int(lengths.sum()) != len(data):
        raise Error(f"the strings' lengths do not add up to the {len(data) - start} bytes that are there")
    edges = [start, *(start + np.cumsum(lengths)).tolist()]
    return np.fromiter([data[begin:end] for begin, end in pairwise(edges)], object, len(lengths))

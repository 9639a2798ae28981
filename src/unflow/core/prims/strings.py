"""Between object arrays of bytes, which every primitive takes, and packed strings, which kernels take.

An op packs, calls its kernel and unpacks. Where two such ops meet, the conversions cancel.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from unflow.core.host import host, like_first
from unflow.core.tracing import Primitive
from unflow.core.values import Tensor, Type, producer, type_of
from unflow.dtypes import Array, int64, string, uint8
from unflow.errors import Error, InputError
from unflow.kernels.spans import LARGEST_BUFFER, length_of, span, start_of


def check_room(size: int) -> None:
    if size > LARGEST_BUFFER:
        raise Error("the strings of one tensor must take less than 2 GiB", code="RESOURCE_EXHAUSTED")


def _encoded(item: Any) -> bytes:
    if isinstance(item, str):
        return item.encode()
    if isinstance(item, bytes | bytearray | memoryview):
        return bytes(item)
    raise InputError(f"expected str or bytes, not {type(item).__name__}")


@host(like_first)
def as_bytes(x: Array) -> Array:
    """A caller's object array, with any str in it as UTF-8."""
    items = x.ravel().tolist()
    if {bytes}.issuperset(map(type, items)):
        return x
    return np.fromiter(map(_encoded, items), object, len(items)).reshape(x.shape)


class Pack(Primitive):
    """The buffer, and spans in the shape of the strings."""

    def numpy(self, x: Array) -> tuple[Array, Array]:
        items = x.ravel().tolist()
        data = np.frombuffer(b"".join(items), uint8)
        check_room(data.size)
        lengths = np.fromiter(map(len, items), int64, len(items))
        return data, span(lengths.cumsum() - lengths, lengths).reshape(x.shape)

    def result(self, x: Tensor) -> list[Type]:
        return [Type(uint8, (None,)), Type(int64, type_of(x).shape)]

    def simplify(self, x: Tensor) -> Any:
        source = producer(x)
        return source.operands if source and source.primitive is unpack else None


@host(lambda data, spans: Type(string, type_of(spans).shape))
def unpack(data: Array, spans: Array) -> Array:
    flat = spans.ravel()
    starts = start_of(flat)
    pieces = map(slice, starts.tolist(), (starts + length_of(flat)).tolist())
    if len(data) > 4096 * flat.size:  # A few words of a large vocabulary are not worth a copy of it.
        items = map(bytes, map(data.data.__getitem__, pieces))
    else:
        items = map(data.tobytes().__getitem__, pieces)
    return np.fromiter(items, object, flat.size).reshape(spans.shape)


pack = Pack("pack")

"""Decodes the attributes and types of an artifact into Python values."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from unflow.dtypes import Array, bool_, complex64, complex128, float32, float64, from_numpy_name
from unflow.errors import UnsupportedError
from unflow.ops.stablehlo.program import TOKEN, Opaque, TensorType, TupleType
from unflow.ops.stablehlo.reader.cursor import Cursor, damaged, entry

Encoded = tuple[str, Cursor | None]
"""An attribute's or a type's dialect, and its bytes unless it is stored as text."""

_DEEPEST = 32
_MOST_AXES = 64
_DYNAMIC = -(2**63)
_ELEMENT_TYPES = {
    0: "bool", 2: "bfloat16", 3: "float16", 4: "float32", 5: "float64", 6: "float8_e4m3fn", 7: "float8_e5m2",
    9: "int64", 10: "int4", 11: "int8", 12: "int16", 13: "int32", 14: "int64",
    15: "uint4", 16: "uint8", 17: "uint16", 18: "uint32", 19: "uint64",
    27: "float8_e4m3fnuz", 28: "float8_e5m2fnuz", 29: "float8_e4m3b11fnuz", 31: "int2", 32: "uint2",
    35: "float8_e4m3", 36: "float8_e3m4", 37: "float4_e2m1fn", 40: "float8_e8m0fnu",
}  # fmt: skip
_OPAQUE_TYPES = {22: TOKEN, 24: Opaque("a quantised type"), 30: Opaque("a quantised type")}
_ENUMS = {
    3: ("EQ", "NE", "GE", "GT", "LE", "LT"),
    4: ("NOTYPE", "FLOAT", "TOTALORDER", "SIGNED", "UNSIGNED"),
    7: ("FFT", "IFFT", "RFFT", "IRFFT"),
    12: ("DEFAULT", "THREE_FRY", "PHILOX"),
    13: ("", "UNIFORM", "NORMAL"),
    16: ("", "NO_TRANSPOSE", "TRANSPOSE", "ADJOINT"),
}


class Tables:
    """An artifact's attributes and types. Each is decoded on first use, so its locations never are."""

    def __init__(
        self, strings: Sequence[str], attributes: Sequence[Encoded], types: Sequence[Encoded]
    ) -> None:
        self._strings, self._encoded = strings, {"attribute": attributes, "type": types}
        self._decoded: dict[tuple[str, int], Any] = {}
        self._depth = 0

    def attribute(self, cursor: Cursor) -> Any:
        """The attribute whose number comes next."""
        return self._look_up("attribute", cursor.unsigned(), self._attribute)

    def type(self, cursor: Cursor) -> Any:
        return self.type_at(cursor.unsigned())

    def type_at(self, index: int) -> Any:
        return self._look_up("type", index, self._type)

    def _look_up(self, kind: str, index: int, decode: Callable[[str, int, Cursor], Any]) -> Any:
        if (kind, index) not in self._decoded:
            dialect, cursor = entry(self._encoded[kind], index, kind)
            if self._depth == _DEEPEST:  # So is one that holds itself.
                raise damaged(f"its attributes and types are nested more than {_DEEPEST} deep")
            self._depth += 1
            decoded = None if cursor is None else decode(dialect, (own := cursor.copy()).unsigned(), own)
            self._depth -= 1
            unread = Opaque(f"an unknown {kind} of the dialect {dialect!r}")
            self._decoded[kind, index] = unread if decoded is None else decoded
        return self._decoded[kind, index]

    def _attribute(self, dialect: str, code: int, cursor: Cursor) -> Any:
        match dialect, code:
            case ("vhlo", 1) | ("builtin", 0):
                return tuple(cursor.several(lambda: self.attribute(cursor)))
            case ("vhlo", 6) | ("builtin", 1):
                pairs = cursor.several(lambda: (self.attribute(cursor), self.attribute(cursor)))
                if any(type(name) is not str for name, _ in pairs):
                    raise damaged("an attribute's name is not a string")
                return dict(pairs)
            case ("vhlo", 14) | ("builtin", 2):
                return entry(self._strings, cursor.unsigned(), "string")
            case "vhlo", 2:
                return bool(cursor.unsigned())
            case "vhlo", 8 | 9:
                return _number(self.type(cursor), cursor)
            case "vhlo", 15:
                return _tensor(self.type(cursor), cursor.view(cursor.unsigned()))
            case "vhlo", _ if code in _ENUMS:
                return entry(_ENUMS[code], cursor.unsigned(), "choice")
        return None

    def _type(self, dialect: str, code: int, cursor: Cursor) -> Any:
        if dialect != "vhlo":
            return None
        match code:
            case 1:
                part = self.type(cursor)
                return {float32: complex64, float64: complex128}.get(part) if _is_dtype(part) else None
            case 20 | 21 | 25:
                if code == 21:  # Upper bounds for the sizes.
                    cursor.unsigned()
                shape = None if code == 25 else _shape(cursor)
                element = self.type(cursor)
                if not _is_dtype(element) and type(element) is not Opaque:
                    raise damaged("a tensor's elements are not numbers")
                return TensorType(element, shape) if _is_dtype(element) else element
            case 23:
                return TupleType(cursor.several(lambda: self.type(cursor)))
        return from_numpy_name(_ELEMENT_TYPES[code]) if code in _ELEMENT_TYPES else _OPAQUE_TYPES.get(code)


def _is_dtype(decoded: Any) -> bool:
    return isinstance(decoded, np.dtype)


def _shape(cursor: Cursor) -> tuple[int | None, ...]:
    sizes = cursor.several(cursor.signed)
    if len(sizes) > _MOST_AXES:
        raise UnsupportedError(f"a tensor has {len(sizes)} axes, and NumPy's limit is {_MOST_AXES}")
    if any(_DYNAMIC < size < 0 for size in sizes):
        raise damaged(f"a tensor has the shape {sizes}")
    return tuple(None if size == _DYNAMIC else size for size in sizes)


def _number(dtype: Any, cursor: Cursor) -> Any:
    """An integer or a float, which is stored as its bits."""
    if not _is_dtype(dtype) or dtype.kind == "c":
        return None
    bits = cursor.byte() if dtype.itemsize == 1 else cursor.signed() % 256**dtype.itemsize
    return np.frombuffer(bits.to_bytes(dtype.itemsize, "little"), dtype).item()


def _tensor(declared: Any, data: memoryview) -> Array | None:
    """A constant. One whose elements are all equal is stored as one, and stays a broadcast of that."""
    if type(declared) is not TensorType:
        return None
    dtype, shape = declared.dtype, tuple(size for size in declared.shape or () if size is not None)
    if shape != declared.shape or math.prod(filter(None, shape)) * dtype.itemsize >= 2**63:
        raise damaged(f"a constant has the shape {declared.shape}")
    count = math.prod(shape)
    if dtype == bool_:
        octets = np.frombuffer(data, np.uint8)
        is_packed = count > 1 and len(data) == -(-count // 8)
        elements = (np.unpackbits(octets, count=count, bitorder="little") if is_packed else octets) != 0
    else:
        elements = np.frombuffer(data, dtype, len(data) // dtype.itemsize)
    if len(data) % dtype.itemsize or len(elements) not in (1, count):
        raise damaged(f"a constant of {count} elements of {dtype} has {len(data)} bytes")
    elements = np.require(elements, requirements="A")
    elements.flags.writeable = False
    return elements.reshape(shape) if len(elements) == count else np.broadcast_to(elements.reshape(()), shape)

"""Arrays to and from JSON, by the rules of TensorFlow Serving's REST API."""

import base64
import functools
import json
import math
import struct
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import orjson

from unflow import dtypes
from unflow.dtypes import Array, DType
from unflow.errors import InputError

MAX_RANK = 32
_FEW = 512
_FLOAT32 = struct.Struct("f")
_NON_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}
_KINDS = {
    type(None): "null",
    bool: "true or false",
    int: "an integer",
    float: "a number with a point or an exponent",
    str: "a string",
    dict: "an object",
}


@dataclass(frozen=True, slots=True)
class Block:
    """An array of numbers that has been read already, as float64 that is exact only if `whole`."""

    values: Array
    whole: bool
    text: memoryview

    def tolist(self) -> list[Any]:
        return parse(bytes(self.text))


def parse(body: bytes) -> Any:
    """Takes NaN and Infinity as numbers, and ignores what follows the document."""
    try:
        return orjson.loads(body)
    except orjson.JSONDecodeError:
        pass
    try:
        return json.JSONDecoder().raw_decode(body.decode("utf-8-sig", "surrogateescape").lstrip())[0]
    except RecursionError:
        raise InputError("the JSON is nested too deeply") from None
    except ValueError as error:
        raise InputError(f"the body is not JSON: {error}") from None


def is_b64(value: Any) -> bool:
    return type(value) is dict and len(value) == 1 and type(value.get("b64")) is str


def to_bytes(value: Any) -> bytes:
    """Of a string or a b64 object."""
    try:
        if type(value) is str:
            return value.encode(errors="surrogateescape")  # Gives back bytes that were not UTF-8.
        if is_b64(value):
            text = value["b64"]
            return base64.b64decode(text if "=" in text else text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        raise InputError(f"not valid {'Unicode' if type(value) is str else 'base64'}") from None
    raise InputError('an object among its values must be {"b64": "..."}')


def to_array(value: Any, dtype: DType) -> Array:
    """The shape is that of the nesting. Nothing is converted but a number to a float."""
    shape: list[int] = []
    items, kinds = [value], {type(value)}
    while list in kinds or Block in kinds:
        if Block in kinds:
            if kinds == {Block} and (stacked := _stack(items, dtype)) is not None:
                return stacked.reshape(*shape, *stacked.shape[1:])
            items = [item.tolist() if type(item) is Block else item for item in items]
            kinds = set(map(type, items))
        if len(kinds) > 1 or (len(items) > 1 and len(set(map(len, items))) > 1):
            raise InputError(f"its lists differ in size or depth, at axis {len(shape)}")
        if len(shape) == MAX_RANK:
            raise InputError(f"its lists are nested more than {MAX_RANK} deep")
        shape.append(len(items[0]))
        items = items[0] if len(items) == 1 else list(chain.from_iterable(items))
        kinds = {type(items[0])} if len(items) == 1 else set(map(type, items))
    array = _convert(items, kinds, dtype)
    return array if len(shape) == 1 else array.reshape(shape)


def _stack(blocks: list[Block], dtype: DType) -> Array | None:
    if len({block.values.shape for block in blocks}) > 1:
        return None
    if dtype == dtypes.float32:
        return np.array([block.values for block in blocks], dtype)
    if dtype.kind not in "iuf" or not all(block.whole for block in blocks):
        return None
    integers = np.array([block.values for block in blocks], np.int64)
    if dtype.kind != "f":
        limits = np.iinfo(_literal_type(dtype))
        if int(integers.min()) < limits.min or int(integers.max()) > limits.max:
            return None
    return integers.astype(dtype, copy=False)


def _literal_type(dtype: DType) -> DType:
    """The narrow integers take any int32, and wrap round."""
    return dtypes.int32 if dtype.itemsize < 4 else dtype


_ALLOWED: dict[str, set[type]] = {
    "f": {int, float},
    "V": {int, float},
    "i": {int},
    "u": {int},
    "b": {bool},
    "O": {str, dict},
}


def _convert(items: list[Any], kinds: set[type], dtype: DType) -> Array:
    kind = dtype.kind
    if kind not in _ALLOWED:
        raise InputError(f"JSON cannot hold {dtype}", code="UNIMPLEMENTED")
    if not kinds <= _ALLOWED[kind]:
        wrong = " and ".join(sorted(_KINDS[each] for each in kinds - _ALLOWED[kind]))
        raise InputError(f"it takes {dtypes.name_of(dtype)}, but has {wrong}")
    try:
        if kind == "O":
            return np.array(_encode_all(items, kinds), dtype)
        if kind in "iu":
            return np.array(items, _literal_type(dtype)).astype(dtype, copy=False)
        return np.array(items, dtype) if kind != "V" else np.array(items, float).astype(dtype)
    except OverflowError:
        raise InputError(f"a number is out of range for {dtype}") from None


def _encode_all(items: list[Any], kinds: set[type]) -> list[bytes]:
    if dict not in kinds:
        try:
            return list(map(str.encode, items))
        except UnicodeEncodeError:
            pass
    return list(map(to_bytes, items))


def dump(array: Array, as_b64: bool = False) -> bytes:
    kind, size = array.dtype.kind, array.size
    if size > _FEW and (kind in "biu" or _is_plain(array)):
        return orjson.dumps(np.ascontiguousarray(array), option=orjson.OPT_SERIALIZE_NUMPY)
    if kind in "biu" or not size:
        return orjson.dumps(array.tolist())
    template = (_template if size > _FEW else _small_template)(array.shape)
    return (template % tuple(_texts(array, as_b64))).encode()


def dump_rows(array: Array, as_b64: bool = False) -> list[bytes]:
    """The JSON of each item along the first axis."""
    if array.size == 0 or (array.size > _FEW * len(array) and not array.dtype.hasobject):
        return [dump(row, as_b64) for row in array]
    rows = zip(*[iter(_texts(array, as_b64))] * (array.size // len(array)))
    return list(map(str.encode, map(_template(array.shape[1:]).__mod__, rows)))


def _is_plain(array: Array) -> bool:
    """Whether orjson can write it. Its digits differ from `float_text`'s, but read back the same."""
    return array.dtype in (dtypes.float32, dtypes.float64) and bool(np.isfinite(array).all())


def _template(shape: tuple[int, ...]) -> str:
    text = "%s"
    for size in reversed(shape):
        text = f"[{', '.join([text] * size)}]"
    return text


_small_template = functools.lru_cache(1024)(_template)


def _texts(array: Array, as_b64: bool) -> list[str]:
    flat = array.ravel()
    if flat.dtype is dtypes.float32:
        return list(map(float_text, flat.tolist()))
    if flat.dtype.hasobject:
        return [_string_text(item, as_b64) for item in flat.tolist()]
    if flat.dtype.kind in "biu":
        return orjson.dumps(flat.tolist())[1:-1].decode().split(",")
    if flat.dtype == dtypes.float64:
        return list(map(_double_text, flat.tolist()))
    if not dtypes.is_float(flat.dtype):
        raise InputError(f"JSON cannot hold {flat.dtype}")
    return list(map(float_text, flat.astype(dtypes.float32).tolist()))


def _string_text(item: bytes, as_b64: bool) -> str:
    if not as_b64:
        try:
            return orjson.dumps(item.decode()).decode()
        except UnicodeDecodeError:  # Written as it is, the reply would not be JSON.
            pass
    return f'{{"b64": "{base64.b64encode(item).decode()}"}}'


def float_text(value: float) -> str:
    """A float32 in six digits if they read back as it, or else in nine."""
    text = f"{value:g}"
    if (back := float(text)) != value and _FLOAT32.unpack(_FLOAT32.pack(back))[0] != value:
        text = f"{value:.9g}"
    return text if "." in text else _marked(text, value)


def _double_text(value: float) -> str:
    text = f"{value:g}"
    return _marked(text if float(text) == value else f"{value:.17g}", value)


def _marked(text: str, value: float) -> str:
    if "." in text or "e" in text:
        return text
    return f"{text}.0" if math.isfinite(value) else _NON_FINITE[text]

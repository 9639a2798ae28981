"""Arrays from JSON, by the rules of TensorFlow Serving's REST API."""

import json
import re
from dataclasses import dataclass
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np
import orjson

from unflow import dtypes
from unflow.dtypes import Array, DType
from unflow.errors import InputError
from unflow.formats.json_strings import from_base64, to_bytes
from unflow.wire import request_limits

MAX_RANK = 32
# RapidJSON also takes these spellings. The first branch steps over a string.
_SHORT_NON_FINITE = re.compile(r'("[^"\\]*+(?:\\.[^"\\]*+)*+"?)|(Inf)\b|-NaN', re.DOTALL)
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
    """A JSON array of numbers that `json_numbers` has read as float64. They are exact only if `whole`."""

    values: Array
    whole: bool
    text: memoryview

    def tolist(self) -> list[Any]:
        return parse_request(bytes(self.text))


def parse_request(body: bytes) -> Any:
    """Parse JSON from a client, unless it has more values than a request may."""
    request_limits.check_json(body)
    return parse(body)


def parse(body: bytes) -> Any:
    """Parse JSON in which NaN, Infinity and Inf are numbers. Text after the document is ignored."""
    try:
        return orjson.loads(body)
    except orjson.JSONDecodeError:
        pass
    text, decode = body.decode("utf-8-sig", "surrogateescape").lstrip(), json.JSONDecoder().raw_decode
    try:
        try:
            return decode(text)[0]
        except json.JSONDecodeError as error:
            if not text.startswith(("Inf", "-Inf", "-NaN"), error.pos):
                raise
        return decode(
            _SHORT_NON_FINITE.sub(lambda word: word[1] or ("Infinity" if word[2] else "NaN"), text)
        )[0]
    except RecursionError:
        raise InputError("the JSON is nested too deeply") from None
    except ValueError as error:
        raise InputError(f"the body is not JSON: {error}") from None


def checked_request(document: Any) -> tuple[dict[str, Any], str]:
    """A parsed REST request, which must be an object, and the name of its signature."""
    if type(document) is not dict:
        raise InputError("the body must be a JSON object")
    name = document.get("signature_name", "")
    if type(name) is not str:
        raise InputError("'signature_name' must be a string")
    return document, name


def to_array(value: Any, dtype: DType) -> Array:
    """An array from nested lists. Its values must fit the dtype, except that any number may be a float."""
    shape: list[int] = []
    while type(value) is list and len(value) == 1 and len(shape) < MAX_RANK:  # As in a request of one row.
        value = value[0]
        shape.append(1)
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
        kinds = set(map(type, items))
    array = _convert(items, kinds, dtype)
    return array if len(shape) == 1 else array.reshape(shape)


def _stack(blocks: list[Block], dtype: DType) -> Array | None:
    if len({block.values.shape for block in blocks}) > 1:
        return None
    if dtypes.is_float(dtype) and dtype.itemsize <= 4:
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
    """The type whose range a literal must fit. The narrow integers take any int32, and wrap round."""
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
    kind, count = dtype.kind, len(items)
    if kind not in _ALLOWED:
        raise InputError(f"JSON cannot hold {dtype}", code="UNIMPLEMENTED")
    if not kinds <= _ALLOWED[kind]:
        wrong = " and ".join(sorted(_KINDS[each] for each in kinds - _ALLOWED[kind]))
        raise InputError(f"it takes {dtypes.name_of(dtype)}, but has {wrong}")
    try:
        if kind == "O":
            return np.fromiter(all_to_bytes(items, kinds), dtype, count)
        if kind in "iu":
            # Not `fromiter`, which wraps round in NumPy 2.1.
            return np.array(items, _literal_type(dtype)).astype(dtype, copy=False)
        return np.fromiter(items, dtype, count) if kind != "V" else np.array(items, float).astype(dtype)
    except OverflowError:
        raise InputError(f"a number is out of range for {dtype}") from None


def all_to_bytes(items: list[Any], kinds: set[type]) -> list[bytes]:
    """Apply `to_bytes` to items of these types, in bulk where they are all alike."""
    try:
        if dict not in kinds:
            return list(map(str.encode, items))
        if str not in kinds and set(map(len, items)) == {1}:
            return list(map(from_base64, map(itemgetter("b64"), items)))
    except (ValueError, TypeError, KeyError):
        pass  # One by one takes more spellings, and says what is wrong.
    return list(map(to_bytes, items))

"""The bodies that SageMaker's TensorFlow Serving container takes: JSON, JSON Lines and CSV."""

import codecs
import csv
import io
import json
import re
from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np
import orjson

from unflow import dtypes
from unflow.dtypes import Array, DType, Tensors
from unflow.errors import InputError
from unflow.formats.json_strings import is_b64
from unflow.signatures import Signature
from unflow.wire import json_predict, json_tensors, request_limits

_SERVING_KEYS = {"instances", "inputs", "examples"}
_SERVING_START = re.compile(rb'\s*\{\s*"(?:instances|inputs|signature_name)"\s*:')
_SECOND_OBJECT = re.compile(rb"\}\s*\{")
_SPACE = re.compile(r"\s*")
_LARGE_BODY = 256 << 10
_TRUTHS = {"true": True, "false": False, "1": True, "0": False}


def as_request(body: bytes) -> Any:
    """JSON or JSON Lines as a parsed request of TensorFlow Serving's REST API."""
    body = body.removeprefix(codecs.BOM_UTF8)
    if len(body) >= _LARGE_BODY and _SERVING_START.match(body) and not _SECOND_OBJECT.search(body):
        return json_predict.parse(body)
    request_limits.check_json(body)
    request_limits.check_count(body.count(b"\n"))
    values = _values(body)
    if not values:
        raise InputError("the body is empty")
    if len(values) > 1:
        return {"instances": values}
    [only] = values
    if type(only) is dict and not _SERVING_KEYS.isdisjoint(only):
        return only
    first = only[0] if type(only) is list and only else None
    is_batch = type(first) is list or (type(first) is dict and not is_b64(first))
    return {"instances": only if is_batch else [only]}


def _values(body: bytes) -> list[Any]:
    """Every JSON value in a body. Unlike the REST API, this leaves no text unread, as that may be a row."""
    try:
        return [orjson.loads(body)]
    except orjson.JSONDecodeError:
        pass
    try:
        return list(map(orjson.loads, filter(bytes.strip, body.splitlines())))
    except orjson.JSONDecodeError:
        pass  # It may have NaN, or values that are not one to a line.
    text, decode, values, at = body.decode(errors="surrogateescape"), json.JSONDecoder().raw_decode, [], 0
    try:
        while (at := _SPACE.match(text, at).end()) < len(text):  # type: ignore[union-attr]
            value, at = decode(text, at)
            values.append(value)
            request_limits.check_count(len(values))
    except RecursionError:
        raise InputError("the JSON is nested too deeply") from None
    except ValueError as error:
        raise InputError(f"the body is neither JSON nor JSON Lines: {error}") from None
    return values


def read_csv(body: bytes, signature: Signature) -> Tensors:
    """CSV without a header as the signature's only input. It has one axis if there is one column."""
    if len(signature.inputs) != 1:
        raise InputError(f"CSV is for a model with one input; send JSON with {sorted(signature.inputs)}")
    [(name, spec)] = signature.inputs.items()
    if spec.components or spec.dtype is None or spec.dtype.kind == "c":
        raise InputError(f"CSV cannot hold input {name!r} ({spec})")
    request_limits.check_count(body.count(b",") + body.count(b"\n") + body.count(b"\r"))
    text = body.decode("utf-8-sig", "surrogateescape")
    rows = _rows(text if spec.dtype.hasobject else text.strip())  # A string keeps its spaces, in any row.
    if not rows:
        raise InputError("the body is empty")
    width = len(rows[0])
    if len(set(map(len, rows))) > 1:
        number, odd = next((number, row) for number, row in enumerate(rows, 1) if len(row) != width)
        raise InputError(f"row {number} of the CSV has {len(odd)} columns, but the first has {width}")
    array = _from_fields(list(chain.from_iterable(rows)), width, spec.dtype)
    return {name: array if width == 1 else array.reshape(-1, width)}


def _rows(text: str) -> list[list[str]]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # The request's own limit bounds a field.
    reader = csv.reader(io.StringIO(text, newline=""), strict=True)
    try:
        return list(filter(None, reader))
    except csv.Error:
        raise InputError(f"line {reader.line_num} of the CSV has a quotation mark out of place") from None


def _truth(field: str) -> bool:
    return _TRUTHS[field.strip().lower()]


def _from_fields(fields: list[str], width: int, dtype: DType) -> Array:
    if dtype.hasobject:
        return np.fromiter(json_tensors.all_to_bytes(fields, {str}), dtype, len(fields))
    parse: Callable[[str], Any] = _truth if dtype.kind == "b" else float if dtypes.is_float(dtype) else int

    def converted(some: list[str]) -> Array | None:
        try:
            return np.array(list(map(parse, some)), dtype)
        except (ValueError, KeyError, OverflowError):
            return None

    if (array := converted(fields)) is not None:
        return array
    low, high = 0, len(fields)
    while high - low > 1:  # A binary search for the first bad field, which parses each about once more.
        middle = (low + high) // 2
        low, high = (low, middle) if converted(fields[low:middle]) is None else (middle, high)
    row, column = divmod(low, width)
    hint = "; the CSV must have no header" if row == 0 else ""
    place = f"row {row + 1}, column {column + 1} of the CSV"
    raise InputError(f"{place} is not {dtypes.name_of(dtype)}: {fields[low][:40]!r}{hint}")

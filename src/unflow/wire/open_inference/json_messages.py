"""Inference requests and responses by HTTP: JSON, which raw tensors may follow in the same body."""

import functools
import math
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise, starmap
from operator import itemgetter
from typing import Any

import numpy as np
import orjson

from unflow import dtypes
from unflow.dtypes import Array, DType
from unflow.errors import InputError
from unflow.signatures import Signature
from unflow.wire import json_predict, json_tensors, json_writing
from unflow.wire.open_inference import strings, tensors
from unflow.wire.open_inference.outputs import Output, Request, Wanted, check_classes, checked_datatype
from unflow.wire.open_inference.tensors import Head, Heads

_head_of = itemgetter("name", "datatype", "shape")
_parameters_of, _size_of, _data_of = map(itemgetter, ("parameters", "binary_data_size", "data"))


def read(body: bytes, json_size: int | None) -> Request:
    """Parse a request. `json_size` is its Inference-Header-Content-Length, if it has one."""
    if json_size is None:
        json_size = len(body)
    elif json_size > len(body):
        raise InputError(
            f"Inference-Header-Content-Length is {json_size}, but the body has {len(body)} bytes"
        )
    document = json_predict.parse(body[:json_size])
    if type(document) is not dict or type(inputs := document.get("inputs")) is not list:
        raise InputError("the body must be a JSON object with a list of 'inputs'")
    if len(inputs) > tensors.MOST_TENSORS:
        raise InputError(f"the request has more than {tensors.MOST_TENSORS:,} inputs")
    heads = _heads(inputs)
    values, are_raw = _values(inputs, body, json_size)
    parameters = _parameters(document)
    is_binary = _field(parameters, "binary_data_output", False)
    wanted = [_wanted(each, is_binary) for each in _field(document, "outputs", [])]
    identifier, signature = _field(document, "id", ""), _field(parameters, "signature_name", "")
    return Request(identifier, signature, heads, values, None if are_raw else _to_array, wanted, is_binary)


def read_bare(body: bytes, signature: Signature) -> Request:
    """Triton's raw request: the body is the one row of the model's only input, with no JSON before it."""
    if len(signature.inputs) != 1:
        raise InputError("a body without JSON is for a model with one input")
    [(name, spec)] = signature.inputs.items()
    if spec.shape is None or spec.dtype is None or spec.shape[1:].count(None) > 1:
        raise InputError(f"a body without JSON does not tell the shape of input {name!r} ({spec})")
    shape = [1 if size is None else size for size in spec.shape]
    if spec.dtype.hasobject:
        body = strings.to_raw(dtypes.boxed(body))
    elif None in spec.shape:
        open_axis = max(axis for axis, size in enumerate(spec.shape) if size is None)
        shape[open_axis] = len(body) // max(1, math.prod(shape) * spec.dtype.itemsize)
    heads = Heads([Head(name, tensors.datatype_of(spec.dtype), tuple(shape))])
    return Request("", signature.name, heads, [body], None, (), True)


def _field(holder: Mapping[str, Any], key: str, default: Any) -> Any:
    """An optional field, which must be of its default's type."""
    value = holder.get(key)
    if value is None:
        return default
    if type(value) is not type(default):
        kind = {str: "a string", bool: "true or false", list: "a list", dict: "an object"}[type(default)]
        raise InputError(f"{key!r} must be {kind}")
    return value


def _parameters(holder: Mapping[str, Any]) -> Mapping[str, Any]:
    parameters = _field(holder, "parameters", {})
    if "shared_memory_region" in parameters:
        raise tensors.no_shared_memory()
    return parameters


def _wanted(output: Any, is_binary: bool) -> Wanted:
    if type(output) is not dict or type(name := output.get("name")) is not str:
        raise InputError("each of 'outputs' must be an object with a 'name'")
    parameters = _parameters(output)
    classes = check_classes(name, parameters.get("classification", 0))
    return Wanted(name, _field(parameters, "binary_data", is_binary), classes)


def _heads(inputs: list[Any]) -> Heads:
    try:
        key = orjson.dumps(list(map(_head_of, inputs)))
    except (KeyError, TypeError):
        raise InputError(
            "each of 'inputs' must be an object with a 'name', a 'datatype' and a 'shape'"
        ) from None
    return (_remembered_heads if len(key) <= tensors.MOST_REMEMBERED_BYTES else _parse_heads)(key)


def _parse_heads(key: bytes) -> Heads:
    return Heads(list(starmap(_head, json_tensors.parse(key))))


_remembered_heads = functools.lru_cache(256)(_parse_heads)


def _head(name: Any, datatype: Any, shape: Any) -> Head:
    if type(name) is not str or type(datatype) is not str:
        raise InputError("an input's 'name' and 'datatype' must be strings")
    if type(shape) is not list or not set(map(type, shape)) <= {int}:
        raise InputError(f"input {name!r}: its 'shape' must be a list of integers")
    return Head(name, datatype, tuple(shape))


def _values(inputs: list[dict[str, Any]], body: bytes, start: int) -> tuple[list[Any], bool]:
    """Each input's raw bytes, which follow `start`, or else its JSON. Also whether all are raw."""
    try:
        if start == len(body):
            return list(map(_data_of, inputs)), False
        sizes = list(map(_size_of, map(_parameters_of, inputs)))
        if set(map(type, sizes)) == {int} and min(sizes) >= 0:
            return _cut(body, start, sizes), True
    except (KeyError, TypeError):
        pass
    sizes = list(map(_binary_size, inputs))
    raws = iter(_cut(body, start, [size for size in sizes if size is not None]))
    return [each["data"] if size is None else next(raws) for each, size in zip(inputs, sizes)], False


def _binary_size(tensor: dict[str, Any]) -> int | None:
    size = _parameters(tensor).get("binary_data_size")
    if size is None and "data" not in tensor:
        raise InputError(f"input {tensor['name']!r} needs 'data', or the parameter 'binary_data_size'")
    if size is not None and (type(size) is not int or size < 0):
        raise InputError(f"input {tensor['name']!r}: 'binary_data_size' must be a number of bytes")
    return size


def _cut(body: bytes, start: int, sizes: list[int]) -> list[bytes]:
    """Copies of the raw tensors, which unlike views of the body are aligned."""
    if start + sum(sizes) != len(body):
        raise InputError(
            f"the inputs' 'binary_data_size' add up to {sum(sizes)} bytes, but {len(body) - start} follow the"
            " JSON, whose size Inference-Header-Content-Length must give"
        )
    return list(map(body.__getitem__, starmap(slice, pairwise(accumulate(sizes, initial=start)))))


def _to_array(data: Any, dtype: DType) -> Array:
    if dtype.itemsize < 4 and dtype.kind in "iu":  # TensorFlow Serving's rules would wrap these round.
        return tensors.narrowed(json_tensors.to_array(data, dtypes.int64), dtype)
    return json_tensors.to_array(data, dtype)


def write(model: str, version: int, identifier: str, outputs: Sequence[Output]) -> tuple[bytes, int | None]:
    """A response's body, and the size of its JSON if raw tensors follow that."""
    described, raws = [], []
    for name, array, is_binary in outputs:
        head = _before_values(name, checked_datatype(name, array), array.shape)
        if is_binary:
            raws.append(tensors.to_raw(array))
            described.append(b'%s"parameters":{"binary_data_size":%d}}' % (head, len(raws[-1])))
        else:
            described.append(b'%s"data":%s}' % (head, _flat_json(name, array)))
    start = b'{"id":%s,' % _quoted(identifier) if identifier else b"{"
    text = b'%s%s"outputs":[%s]}' % (start, _model_fields(model, version), b",".join(described))
    return (b"".join([text, *raws]), len(text)) if raws else (text, None)


def _quoted(identifier: str) -> bytes:
    try:
        return orjson.dumps(identifier)
    except TypeError:
        raise InputError("'id' is not valid Unicode") from None


@functools.lru_cache(1024)
def _model_fields(model: str, version: int) -> bytes:
    return b'"model_name":%s,"model_version":"%d",' % (orjson.dumps(model), version)


@functools.lru_cache(1024)
def _before_values(name: str, datatype: str, shape: tuple[int, ...]) -> bytes:
    return orjson.dumps({"name": name, "datatype": datatype, "shape": shape})[:-1] + b","


def _flat_json(name: str, array: Array) -> bytes:
    if not array.dtype.hasobject:
        return json_writing.dump(np.ravel(array))
    try:
        return orjson.dumps(list(map(bytes.decode, array.ravel().tolist())))
    except UnicodeDecodeError:
        raise InputError(
            f"output {name!r} is not UTF-8, so JSON cannot hold it: ask for it with 'binary_data'"
        ) from None

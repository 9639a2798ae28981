"""The body of a REST predict request and its reply, by rows (`instances`) or by columns (`inputs`)."""

import contextlib
import functools
from collections.abc import Callable
from itertools import chain
from operator import itemgetter
from typing import Any

import orjson

from unflow.dtypes import DType, Tensors
from unflow.errors import InputError
from unflow.formats.json_strings import is_b64
from unflow.signatures import Signature
from unflow.wire import json_numbers, json_tensors
from unflow.wire.json_tensors import Block
from unflow.wire.json_writing import dump, dump_rows
from unflow.wire.proto_tensors import not_dense

_LARGE_BODY = 256 << 10


def parse(body: bytes) -> Any:
    """Parse a request. Numba is slow to start, so it gets only a large body that is mostly numbers."""
    if len(body) < _LARGE_BODY:
        return json_tensors.parse(body)
    middle = body[len(body) // 2 : len(body) // 2 + 4096]
    if middle.count(b'"') < 16 < middle.count(b",") and b"e," not in middle:  # Nor base64, true or false.
        with contextlib.suppress(
            ValueError, RecursionError
        ):  # The general parser says what is wrong, and where.
            if (document := json_numbers.parse(body)) is not None:
                return document
    return json_tensors.parse_request(body)


def read(request: dict[str, Any], signature: Signature) -> tuple[Tensors, Callable[[Tensors], bytes]]:
    """The inputs of a parsed request, and the function that writes a reply in the same form."""
    if ("instances" in request) == ("inputs" in request):
        raise InputError("the request needs exactly one of 'instances' and 'inputs'")
    wanted, by_rows = _dtypes(signature), "instances" in request
    values = _from_rows(request["instances"], signature) if by_rows else _from_columns(request, signature)
    inputs = {}
    for key, dtype in wanted:
        try:
            inputs[key] = json_tensors.to_array(values[key], dtype)
        except InputError as error:
            raise InputError(f"input {key!r}: {error}", code=None if by_rows else error.code) from None
    return inputs, _as_rows if by_rows else _as_columns


def row_writer(signature: Signature) -> Callable[[Tensors], bytes]:
    """The function that writes a reply by rows, if JSON can hold the signature's outputs."""
    _dtypes(signature)
    return _as_rows


@functools.lru_cache(maxsize=256)
def _dtypes(signature: Signature) -> list[tuple[str, DType]]:
    """The dtype of each input. Raises an error if JSON cannot call the signature."""
    if not signature.inputs:
        raise InputError(f"signature {signature.name!r} has no inputs; call it by gRPC")
    for role, specs in (("input", signature.inputs), ("output", signature.outputs)):
        for key, spec in specs.items():
            if spec.layout != "dense":
                raise not_dense(role, key, spec)
    found = []
    for key, spec in signature.inputs.items():
        if spec.dtype is None:
            raise InputError(f"the model does not say which type input {key!r} has")
        found.append((key, spec.dtype))
    return found


def _is_named(value: Any) -> bool:
    return type(value) is dict and not is_b64(value)


def _from_rows(instances: Any, signature: Signature) -> dict[str, Any]:
    names = signature.inputs.keys()
    if type(instances) not in (list, Block) or not instances:
        raise InputError("'instances' must be a list that is not empty")
    if type(instances) is Block or not _is_named(instances[0]):
        if len(names) > 1:
            raise InputError(f"each instance must be an object with the inputs {sorted(names)}")
        return dict.fromkeys(names, instances)
    if len(instances) == 1 and instances[0].keys() == names:
        return {name: [value] for name, value in instances[0].items()}
    if set(map(type, instances)) == {dict} and set(map(len, instances)) == {len(names)}:
        with contextlib.suppress(KeyError):
            rows = map(itemgetter(*names), instances)
            values = list(chain.from_iterable(rows) if len(names) > 1 else rows)
            return {name: values[column :: len(names)] for column, name in enumerate(names)}
    number, odd = next(
        (number, each)
        for number, each in enumerate(instances)
        if type(each) is not dict or each.keys() != names
    )
    if type(odd) is not dict:
        raise InputError(f"instance {number} must be an object, as the first is")
    raise InputError(f"instance {number}: {_mismatch(odd, signature)}")


def _from_columns(request: dict[str, Any], signature: Signature) -> dict[str, Any]:
    inputs, names = request["inputs"], signature.inputs.keys()
    if not _is_named(inputs):
        if len(names) > 1:
            raise InputError(f"'inputs' must be an object with the inputs {sorted(names)}")
        return dict.fromkeys(names, inputs)
    if not names <= inputs.keys():
        raise InputError(_mismatch(inputs, signature))
    return inputs


def _mismatch(given: dict[str, Any], signature: Signature) -> str:
    problems = [
        f"missing input {name!r} ({spec})" for name, spec in signature.inputs.items() if name not in given
    ]
    if unknown := [name for name in given if name not in signature.inputs]:
        problems.append(f"unknown input {', '.join(map(repr, unknown[:10]))}")
        problems.append(f"the inputs are {', '.join(map(repr, sorted(signature.inputs)))}")
    return "; ".join(problems)


def _as_columns(outputs: Tensors) -> bytes:
    texts = [dump(array, name.endswith("_bytes")) for name, array in outputs.items()]
    return b'{"outputs": %s}\n' % (texts[0] if len(texts) == 1 else _object_of(outputs) % tuple(texts))


def _as_rows(outputs: Tensors) -> bytes:
    if len(outputs) == 1:
        [(name, array)] = outputs.items()
        if array.ndim:
            return b'{"predictions": %s}\n' % dump(array, name.endswith("_bytes"))
    sizes = {array.shape[:1] for array in outputs.values()}
    if () in sizes or len(sizes) > 1:
        shapes = {name: list(array.shape) for name, array in outputs.items()}
        raise InputError(f"the outputs {shapes} cannot be split into rows; send 'inputs', not 'instances'")
    columns = [dump_rows(array, name.endswith("_bytes")) for name, array in outputs.items()]
    return b'{"predictions": [%s]}\n' % b", ".join(map(_object_of(outputs).__mod__, zip(*columns)))


def _object_of(outputs: Tensors) -> bytes:
    """The template of a JSON object, with a %s for the value of each output."""
    return b"{%s}" % b", ".join(orjson.dumps(name).replace(b"%", b"%%") + b": %s" for name in outputs)

"""The body of a REST predict request and its reply, by rows (`instances`) or by columns (`inputs`)."""

import contextlib
import functools
from collections.abc import Callable, Collection, Mapping
from itertools import chain
from operator import itemgetter
from typing import Any

import orjson

from unflow.composites import Ragged
from unflow.dtypes import DType, Tensors
from unflow.errors import InputError
from unflow.formats.json_strings import is_b64
from unflow.signatures import Signature, TensorSpec, format_shape
from unflow.wire import json_numbers, json_ragged, json_tensors
from unflow.wire.json_ragged import dump, dump_rows
from unflow.wire.json_tensors import Block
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


def read(
    request: dict[str, Any], signature: Signature, shared: Collection[str] = ()
) -> tuple[Tensors, Callable[[Tensors], bytes]]:
    """The inputs of a parsed request, and the function that writes a reply in the same form.

    The instances after the first may leave out `shared` inputs.
    """
    if ("instances" in request) == ("inputs" in request):
        raise InputError("the request needs exactly one of 'instances' and 'inputs'")
    by_rows = "instances" in request
    whole = _sent_whole(request, by_rows, signature) if signature.row_splits else None
    sent = json_ragged.with_whole_inputs(signature, whole) if whole else signature
    wanted = _readable(sent)
    values = _from_rows(request["instances"], sent, shared) if by_rows else _from_columns(request, sent)
    inputs: dict[str, Any] = {}
    for key, dtype, ragged in wanted:
        try:
            value = values[key]
            inputs[key] = (
                json_ragged.read(value, ragged, dtype) if ragged else json_tensors.to_array(value, dtype)
            )
        except InputError as error:
            raise InputError(f"input {key!r}: {error}", code=None if by_rows else error.code) from None
    if whole:
        json_ragged.take_apart(inputs, signature, whole)
    return inputs, _as_rows if by_rows else _as_columns


def _sent_whole(request: dict[str, Any], by_rows: bool, signature: Signature) -> frozenset[str]:
    """The ragged inputs that the signature takes in parts, and whose row splits the request leaves out."""
    named = request["instances" if by_rows else "inputs"]
    if by_rows and type(named) is list and named:
        named = named[0]
    given = named.keys() if _is_named(named) else set()
    return frozenset(name for name, others in signature.row_splits.items() if given.isdisjoint(others))


def row_writer(signature: Signature) -> Callable[[Tensors], bytes]:
    """The function that writes a reply by rows, if JSON can hold the signature's outputs."""
    _readable(signature)
    return _as_rows


@functools.lru_cache(maxsize=256)
def _readable(signature: Signature) -> list[tuple[str, DType, TensorSpec | None]]:
    """Each input's dtype, and its spec if it is ragged. Raises an error if JSON cannot call the signature."""
    if not signature.inputs:
        raise InputError(f"signature {signature.name!r} has no inputs; call it by gRPC")
    for role, specs in (("input", signature.inputs), ("output", signature.outputs)):
        for key, spec in specs.items():
            if spec.layout == "sparse":
                raise not_dense(role, key, spec)
    found = []
    for key, spec in signature.inputs.items():
        if spec.dtype is None:
            raise InputError(f"the model does not say which type input {key!r} has")
        found.append((key, spec.dtype, spec if spec.components else None))
    return found


def _is_named(value: Any) -> bool:
    return type(value) is dict and not is_b64(value)


def _from_rows(instances: Any, signature: Signature, shared: Collection[str]) -> dict[str, Any]:
    specs = signature.inputs
    if type(instances) not in (list, Block) or not instances:
        raise InputError("'instances' must be a list that is not empty")
    if type(instances) is Block or not _is_named(first := instances[0]):
        if len(specs) > 1:
            raise InputError(f"each instance must be an object with the inputs {sorted(specs)}")
        return dict.fromkeys(specs, instances)
    if first.keys() != specs.keys():
        raise InputError(f"instance 0: {_mismatch(first, specs)}")
    if len(instances) == 1:
        return {name: [value] for name, value in first.items()}
    once = {}
    if shared and type(second := instances[1]) is dict:
        once = {name: [first[name]] for name in shared if name in first and name not in second}
    if not 0 < len(once) < len(specs):  # With nothing beside them, there would be no number of rows.
        return _as_lists(instances, specs, ())
    specs = {name: spec for name, spec in specs.items() if name not in once}
    return once | _as_lists([{name: first[name] for name in specs}, *instances[1:]], specs, once)


def _as_lists(instances: list[Any], specs: Mapping[str, TensorSpec], once: Collection[str]) -> dict[str, Any]:
    """A list for each input, of its value in each instance."""
    names = specs.keys()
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
    if again := sorted(name for name in once if name in odd):
        rule = "must be in the first instance alone, or in all"
        raise InputError(f"instance {number}: the shared input {again[0]!r} {rule}")
    raise InputError(f"instance {number}: {_mismatch(odd, specs)}")


def _from_columns(request: dict[str, Any], signature: Signature) -> dict[str, Any]:
    inputs, names = request["inputs"], signature.inputs.keys()
    if not _is_named(inputs):
        if len(names) > 1:
            raise InputError(f"'inputs' must be an object with the inputs {sorted(names)}")
        return dict.fromkeys(names, inputs)
    if not names <= inputs.keys():
        raise InputError(_mismatch(inputs, signature.inputs))
    return inputs


def _mismatch(given: dict[str, Any], specs: Mapping[str, TensorSpec]) -> str:
    problems = [f"missing input {name!r} ({spec})" for name, spec in specs.items() if name not in given]
    if unknown := [name for name in given if name not in specs]:
        problems.append(f"unknown input {', '.join(map(repr, unknown[:10]))}")
        problems.append(f"the inputs are {', '.join(map(repr, sorted(specs)))}")
    return "; ".join(problems)


def _as_columns(outputs: Tensors) -> bytes:
    texts = [dump(array, name.endswith("_bytes")) for name, array in outputs.items()]
    return b'{"outputs": %s}\n' % (texts[0] if len(texts) == 1 else _object_of(outputs) % tuple(texts))


def _shape(value: Any) -> tuple[int | None, ...]:
    return (len(value.row_splits) - 1, None) if type(value) is Ragged else value.shape


def _as_rows(outputs: Tensors) -> bytes:
    if len(outputs) == 1:
        [(name, array)] = outputs.items()
        if _shape(array):
            return b'{"predictions": %s}\n' % dump(array, name.endswith("_bytes"))
    sizes = {_shape(array)[:1] for array in outputs.values()}
    if () in sizes or len(sizes) > 1:
        shapes = ", ".join(f"{name!r} {format_shape(_shape(array))}" for name, array in outputs.items())
        raise InputError(f"the outputs {shapes} cannot be split into rows; send 'inputs', not 'instances'")
    columns = [dump_rows(array, name.endswith("_bytes")) for name, array in outputs.items()]
    return b'{"predictions": [%s]}\n' % b", ".join(map(_object_of(outputs).__mod__, zip(*columns)))


def _object_of(outputs: Tensors) -> bytes:
    """The template of a JSON object, with a %s for the value of each output."""
    return b"{%s}" % b", ".join(orjson.dumps(name).replace(b"%", b"%%") + b": %s" for name in outputs)

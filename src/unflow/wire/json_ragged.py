"""Ragged tensors as JSON's nested lists."""

import dataclasses
import functools
from itertools import chain, pairwise
from typing import Any

import numpy as np

from unflow import dtypes
from unflow.composites import Ragged
from unflow.dtypes import Array, DType, Tensors
from unflow.errors import InputError
from unflow.signatures import Signature, TensorSpec
from unflow.wire import json_tensors, json_writing
from unflow.wire.json_tensors import Block


def read(value: Any, spec: TensorSpec, dtype: DType) -> Ragged:
    """A ragged tensor from a list of rows, which is nested once more for each ragged axis."""
    flat, *levels = spec.components
    items, all_splits = _as_list(value, spec), []
    for axis, level in enumerate(levels, 1):
        rows = items if set(map(type, items)) <= {list} else [_as_list(item, spec) for item in items]
        splits = np.zeros(len(rows) + 1, level.dtype or dtypes.int64)
        splits[1:] = np.fromiter(map(len, rows), splits.dtype, len(rows))
        size = spec.shape[axis] if spec.shape and axis < len(spec.shape) else None
        if size is not None and (splits[1:] != size).any():
            raise InputError(f"it is {spec}, so each of its lists at axis {axis} must have {size} items")
        all_splits.append(np.cumsum(splits, out=splits))
        items = list(chain.from_iterable(rows))
    values: Any = json_tensors.to_array(items, dtype)
    if flat.shape and not items:
        values = values.reshape(0, *(size or 0 for size in flat.shape[1:]))
    elif flat.shape and values.ndim != len(flat.shape):
        raise _wrong_depth(spec)
    for splits in reversed(all_splits):
        values = Ragged(values, splits)
    return values


def _as_list(value: Any, spec: TensorSpec) -> list[Any]:
    if type(value) is Block:
        return value.tolist()
    if type(value) is not list:
        raise _wrong_depth(spec)
    return value


def _wrong_depth(spec: TensorSpec) -> InputError:
    depth = len(spec.shape) if spec.shape else f"at least {len(spec.components)}"
    return InputError(f"it is {spec}, so it must be lists that are nested {depth} deep")


def dump(value: Array | Ragged, as_b64: bool = False) -> bytes:
    """As `json_writing.dump`, for a tensor that may be ragged."""
    if isinstance(value, Ragged):
        return b"[%s]" % b", ".join(dump_rows(value, as_b64))
    return json_writing.dump(value, as_b64)


def dump_rows(value: Array | Ragged, as_b64: bool = False) -> list[bytes]:
    """As `json_writing.dump_rows`, for a tensor that may be ragged."""
    if not isinstance(value, Ragged):
        return json_writing.dump_rows(value, as_b64)
    items = dump_rows(value.values, as_b64)
    return [b"[%s]" % b", ".join(items[start:end]) for start, end in pairwise(value.row_splits.tolist())]


@functools.lru_cache(maxsize=256)
def with_whole_inputs(signature: Signature, names: frozenset[str]) -> Signature:
    """The signature with one ragged input in place of the values and the row splits of each of `names`."""
    inputs = dict(signature.inputs)
    for name in names:
        flat, levels = inputs[name], [inputs.pop(each) for each in signature.row_splits[name]]
        shape = flat.shape and (None,) * len(levels) + flat.shape
        inputs[name] = TensorSpec("", flat.datatype, shape, "ragged", (flat, *levels))
    return dataclasses.replace(signature, inputs=inputs)


def take_apart(inputs: Tensors, signature: Signature, names: frozenset[str]) -> None:
    """Put values and row splits in the place of each of `names`, as the signature takes them."""
    for name in names:
        value: Any = inputs[name]
        for level in signature.row_splits[name]:
            inputs[level], value = value.row_splits, value.values
        inputs[name] = value

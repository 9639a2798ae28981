"""A decoded request, and the outputs that it wants."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from unflow import dtypes
from unflow.dtypes import Array
from unflow.errors import InputError
from unflow.wire.open_inference.tensors import Convert, Heads, datatype_of


class Wanted(NamedTuple):
    """An output that a request asks for."""

    name: str
    is_binary: bool
    classes: int = 0
    """If not 0, the reply has this many of the highest values, each with its index, in place of all."""


class Output(NamedTuple):
    """An output as a response carries it."""

    name: str
    array: Array
    is_binary: bool


@dataclass(slots=True)
class Request:
    """An inference request, whose values have yet to be made into arrays."""

    id: str
    signature: str
    heads: Heads
    values: Sequence[Any]
    convert: Convert | None
    """None if all the values are raw bytes."""
    wanted: Sequence[Wanted]
    """Empty for all the outputs."""
    is_binary: bool
    """Whether the outputs are sent raw, if none is named."""


def check_classes(name: str, count: Any) -> int:
    if type(count) is not int or count < 0:
        raise InputError(f"output {name!r}: 'classification' must be a number of classes")
    return count


def checked_datatype(name: str, array: Array) -> str:
    if (datatype := datatype_of(array.dtype)) == "INVALID":
        raise InputError(f"output {name!r} is {array.dtype}, for which the protocol has no datatype")
    return datatype


def top_classes(name: str, array: Array, count: int, has_batch: bool) -> Array:
    """Triton's classification: the highest values of each row, as strings of the form `value:index`."""
    is_float = dtypes.is_float(array.dtype)
    if not (is_float or dtypes.is_integer(array.dtype)):
        raise InputError(f"output {name!r} is {dtypes.name_of(array.dtype)}, so it cannot be classified")
    batch = array.shape[:1] if has_batch else ()
    rows = array.reshape(*batch, int(np.prod(array.shape[len(batch) :])))
    if is_float:
        rows = rows.astype(dtypes.float64)
    indices = np.argsort(-rows if is_float else ~rows, axis=-1, kind="stable")[..., :count]
    pairs = zip(np.take_along_axis(rows, indices, -1).ravel().tolist(), indices.ravel().tolist())
    texts = map((b"%f:%d" if is_float else b"%d:%d").__mod__, pairs)
    return np.fromiter(texts, object, indices.size).reshape(indices.shape)

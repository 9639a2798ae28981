"""The protocol's datatypes, and a request's inputs as arrays.

A client sends the same names, datatypes and shapes again and again. So each distinct list of those heads is
checked against the signature once, which gives a `Reader` that has little left to do for each request.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from unflow import dtypes
from unflow.dtypes import Array, DType, Tensors
from unflow.errors import Error, InputError, UnsupportedError
from unflow.proto.arrays import canonical_bools, count_elements
from unflow.signatures import TensorSpec
from unflow.wire import proto_tensors
from unflow.wire.open_inference import strings

# The protocol's name for each dtype, and TensorFlow's.
_DATATYPES = {
    "BOOL": "bool",
    **{f"{sign.upper()}INT{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "BYTES": "string",
}
_NAMES = {ours: theirs for theirs, ours in _DATATYPES.items()}

MOST_TENSORS = 100_000
MOST_REMEMBERED_BYTES = 32 << 10
"""Heads that take more than this in a request are not cached."""

Convert: TypeAlias = Callable[[Any, DType], Array]
"""Makes an array from values that are not raw: JSON's lists, or gRPC's typed contents."""


@functools.cache
def datatype_of(dtype: DType | None) -> str:
    """The protocol's name for a dtype, which is INVALID if it has none."""
    return "INVALID" if dtype is None else _NAMES.get(dtypes.name_of(dtype), "INVALID")


def no_shared_memory() -> Error:
    return UnsupportedError(
        "this server does not use shared memory: send and receive tensors in the messages"
    )


def to_raw(array: Array) -> bytes:
    return strings.to_raw(array) if array.dtype.hasobject else array.tobytes()


def narrowed(wide: Array, dtype: DType) -> Array:
    """Integers as a narrower dtype, which they must fit."""
    narrow = wide.astype(dtype)
    if (narrow != wide).any():
        raise InputError(f"a number is out of range for {datatype_of(dtype)}")
    return narrow


class Head(NamedTuple):
    """What a request says of an input, beside its values."""

    name: str
    datatype: str
    shape: tuple[int, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Heads:
    """The heads of a request's inputs. They compare by identity, so looking up their reader is quick."""

    each: Sequence[Head]


class _Slot(NamedTuple):
    """An input that has been checked, with the shape in which the model gets it."""

    name: str
    dtype: DType
    shape: tuple[int, ...]
    elements: int

    @property
    def size(self) -> int:
        return self.elements * self.dtype.itemsize


class Reader:
    """Makes arrays from the values of requests that have these heads.

    `limit` bounds the bytes that an empty tensor's shape may stand for.
    """

    def __init__(self, heads: Heads, specs: Mapping[str, TensorSpec], limit: int) -> None:
        self._slots = slots = [_checked(head, specs, limit) for head in heads.each]
        if len({slot.name for slot in slots}) < len(slots):
            [(name, _)] = Counter(slot.name for slot in slots).most_common(1)
            raise InputError(f"input {name!r} is given twice")
        self.has_every_input = len(slots) == len(specs)
        self.has_equal_rows = len({slot.shape[:1] for slot in slots}) == 1
        self.has_added_axis = any(
            len(head.shape) > len(slot.shape) == 1 for head, slot in zip(heads.each, slots)
        )
        """Whether an input of shape [batch] came as [batch, 1]."""
        self._is_text = [slot.dtype.hasobject for slot in slots]
        self._is_number = [not is_text for is_text in self._is_text]
        texts, numbers = list(compress(slots, self._is_text)), list(compress(slots, self._is_number))
        self._strings = _string_reader(texts) if texts else None
        self._names, self._dtypes, self._shapes = ([slot[at] for slot in numbers] for at in range(3))
        self._sizes = [slot.size for slot in numbers]
        self._flags = [slot.name for slot in numbers if slot.dtype.kind == "b"]

    def read_raw(self, raws: Sequence[bytes], may_pack: bool) -> Tensors:
        """The inputs of a request in which all are raw. With `may_pack`, they may be `PackedInputs`."""
        numbers: Sequence[bytes] = raws
        arrays: Tensors = {}
        if self._strings:
            arrays = self._strings.read(
                list(compress(raws, self._is_text)), may_pack and self.has_every_input
            )
            numbers = list(compress(raws, self._is_number))
        if list(map(len, numbers)) != self._sizes:
            for slot, raw in zip(compress(self._slots, self._is_number), numbers):
                _from_raw(slot, raw)
        arrays.update(zip(self._names, map(np.ndarray, self._shapes, self._dtypes, numbers)))  # type: ignore[arg-type]
        for name in self._flags:
            arrays[name] = canonical_bools(arrays[name])
        return arrays

    def read(self, values: Sequence[Any], convert: Convert) -> Tensors:
        """The inputs of a request in which only those that are `bytes` are raw."""
        arrays = {}
        for slot, value in zip(self._slots, values):
            name, dtype, shape, count = slot
            if type(value) is bytes:
                arrays[name] = _from_raw(slot, value)
                continue
            try:
                array = convert(value, dtype)
            except InputError as error:
                raise InputError(f"input {name!r}: {error}") from None
            if array.shape != shape:
                if array.size != count:
                    raise InputError(
                        f"input {name!r}: its shape takes {count} values, but it has {array.size}"
                    )
                array = array.reshape(shape)
            arrays[name] = array
        return arrays


def _string_reader(slots: Sequence[_Slot]) -> strings.StringReader:
    return strings.StringReader([slot.name for slot in slots], [slot.shape for slot in slots])


def _from_raw(slot: _Slot, raw: bytes) -> Array:
    if slot.dtype.hasobject:
        return _string_reader([slot]).read([raw])[slot.name]
    if len(raw) != slot.size:
        takes = f"{slot.elements} values of {datatype_of(slot.dtype)} take {slot.size} bytes"
        raise InputError(f"input {slot.name!r}: {takes}, but it has {len(raw)}")
    return canonical_bools(np.ndarray(slot.shape, slot.dtype, raw))


def _checked(head: Head, specs: Mapping[str, TensorSpec], limit: int) -> _Slot:
    name, datatype, shape = head
    spec = specs.get(name)
    if spec is None:
        raise proto_tensors.unknown_input(name, specs)
    if spec.components:
        raise proto_tensors.not_dense("input", name, spec)
    if datatype not in _DATATYPES:
        raise InputError(f"input {name!r}: the datatype {datatype!r} is none of {', '.join(_DATATYPES)}")
    dtype = dtypes.from_name(_DATATYPES[datatype])
    if spec.dtype is not None and spec.dtype != dtype:
        if (wanted := datatype_of(spec.dtype)) not in _DATATYPES:
            raise InputError(f"input {name!r} is {spec}, for which the protocol has no datatype")
        raise InputError(f"input {name!r} must be {wanted} ({spec}), not {datatype}")
    try:
        count = count_elements(list(shape))
    except Error as error:
        raise InputError(f"input {name!r}: {error}") from None
    # Each value takes a byte of the request at least. An empty tensor's other sizes would be the outputs'.
    if (count or math.prod(filter(None, shape)) * dtype.itemsize) > limit:
        raise InputError(f"input {name!r}: its shape {list(shape)} is too large for a request")
    # Triton has no tensor without an axis beside the batch's, so its clients add one of size 1.
    if spec.shape is not None and len(spec.shape) <= 1 and shape[len(spec.shape) :] == (1,):
        shape = shape[:-1]
    return _Slot(name, dtype, shape, count)

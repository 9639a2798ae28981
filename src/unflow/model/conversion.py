"""From what a caller passes to the arrays that a model takes, and back."""

from __future__ import annotations

import numbers
from collections.abc import Iterator
from typing import Any

import numpy as np

from unflow import dtypes
from unflow import prims as p
from unflow.composites import Ragged, Sparse
from unflow.dtypes import Array, DType
from unflow.errors import InputError
from unflow.signatures import TensorSpec

_EXACT_IN_FLOAT64 = 2**53


def convert(name: str, value: Any, dtype: DType | None) -> Array:
    """`value` as an array of `dtype`, if nothing but float precision is lost. None takes the value's own."""
    if type(value) is np.ndarray and dtype is not None and value.dtype.kind == dtype.kind == "i":
        converted = value.astype(dtype, copy=False)  # It is common, and needs no `errstate`.
        if not np.count_nonzero(converted != value):
            return converted
    try:
        with np.errstate(all="ignore"):
            return _convert(value, dtype)
    except (InputError, ValueError, TypeError, OverflowError) as error:
        wanted = "a tensor" if dtype is None else dtypes.name_of(dtype)
        reason = error if isinstance(error, InputError) else _why_not_an_array(value, error)
        raise InputError(f"input {name!r} must be {wanted}: {reason}") from None


def _why_not_an_array(value: Any, error: Exception) -> str:
    """NumPy's own words are about its arrays' insides."""
    if isinstance(error, UnicodeError):
        return "it holds text that is not valid Unicode"
    if isinstance(error, OverflowError):
        return "it holds a number that does not fit"
    try:
        items = np.asarray(value, object).ravel().tolist()
    except (ValueError, TypeError):
        items = [value]
    if any(isinstance(item, list | tuple | np.ndarray) for item in items):
        return "its rows differ in length"
    odd = next((item for item in items if not isinstance(item, numbers.Number)), None)
    return "it holds a number that does not fit" if odd is None else f"it holds a {type(odd).__name__}"


def _convert(value: Any, dtype: DType | None) -> Array:
    if dtype is not None and dtype.hasobject:
        return _strings(value)
    array = np.asarray(value)
    if dtype is None:
        return _strings(value) if array.dtype.kind in "OSUT" else array
    if array.dtype == dtype:
        return array
    if array.dtype.kind in "SUT" or (
        array.dtype.hasobject and any(isinstance(x, str | bytes) for x in array.flat)
    ):
        raise InputError("it holds strings")
    if array.dtype.kind in "mM" or array.dtype.names or (array.dtype.hasobject and None in array):
        raise InputError(f"it holds {'None' if array.dtype.hasobject else array.dtype}")
    if array.dtype.kind == "c" and dtype.kind != "c":
        raise InputError("it holds complex numbers")
    if dtypes.is_float(dtype) or dtype.kind == "c":
        source = (
            array.astype(np.complex128 if dtype.kind == "c" else np.float64)
            if array.dtype.hasobject
            else array
        )
        converted = source.astype(dtype)
        lost = np.isinf(converted)
        if np.count_nonzero(lost):
            lost &= ~np.isinf(source)
    else:
        if (
            array.dtype.kind == "f"
            and isinstance(value, list | tuple)
            and (abs(array) >= _EXACT_IN_FLOAT64).any()
        ):
            array = np.array(value, object)  # NumPy has rounded Python's integers.
        converted = array.astype(dtype)
        lost = converted != array
    if np.count_nonzero(lost):
        raise InputError(f"it holds {array[lost].flat[0]}, which does not fit")
    return converted


def _strings(value: Any) -> Array:
    # Not through an `S` array, which drops trailing zero bytes.
    array = dtypes.boxed(value) if isinstance(value, bytearray | memoryview) else np.asarray(value, object)
    if array.size and isinstance(array.flat[0], list | tuple | np.ndarray):
        raise InputError("its rows differ in length")
    return p.as_bytes.numpy(array)


def flatten(name: str, value: Any, spec: TensorSpec) -> list[Any]:
    """The components of a sparse or ragged input."""
    if spec.layout == "sparse":
        if not isinstance(value, Sparse):
            raise InputError(f"input {name!r} is sparse: pass unflow.Sparse(indices, values, dense_shape)")
        indices, shape = (convert(name, part, dtypes.int64) for part in (value.indices, value.dense_shape))
        return [indices if indices.size else np.zeros((0, shape.size), np.int64), value.values, shape]
    splits = []
    while isinstance(value, Ragged):
        splits.append(value.row_splits)
        value = value.values
    if len(splits) != len(spec.components) - 1:
        levels = len(spec.components) - 1
        raise InputError(
            f"input {name!r} is ragged: pass unflow.Ragged(values, row_splits), nested {levels} deep"
        )
    return [value, *splits]


def assemble(arrays: Iterator[Array], spec: TensorSpec) -> Any:
    """One output, from as many arrays as it has components."""
    if spec.layout == "sparse":
        return Sparse(next(arrays), next(arrays), next(arrays))
    value: Any = next(arrays)
    for splits in reversed([next(arrays) for _ in spec.components[1:]]):
        value = Ragged(value, splits)
    return value

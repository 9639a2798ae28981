"""Hands large arrays to kernels, for the NumPy rules that would be slow on them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np

from unflow.dtypes import Array, DType, bool_, float16, float32, float64, int16, int32, uint8
from unflow.ir.trace import active
from unflow.kernels import dense, grouping
from unflow.kernels.jit import Kernel

MANY = 2**15
"""From this many elements on, a kernel repays the time and the memory that Numba takes."""
_MANY_FOR_PYTHON = 2**12
_LONG_ROW = 128
"""NumPy is quick to combine rows of this length."""
_LONG_SUM = 2**12
"""Added in order, more float32 terms than this can lose the fourth digit."""
_STEPS: dict[np.ufunc, int] = {
    np.add: grouping.ADD,
    np.multiply: grouping.MULTIPLY,
    np.minimum: grouping.MINIMUM,
    np.maximum: grouping.MAXIMUM,
    np.logical_and: grouping.MINIMUM,
    np.logical_or: grouping.MAXIMUM,
}
_REDUCIBLE = {float32: float32, int32: int32, bool_: uint8}
"""The dtypes that kernels reduce, each with the one that they take it as."""
_REDUCERS = {
    (stored, ufunc): dense.reducer(stored, step)
    for stored in _REDUCIBLE.values()
    for ufunc, step in _STEPS.items()
}


_is_wanted = ContextVar("fast paths", default=True)


@contextlib.contextmanager
def avoided() -> Iterator[None]:
    """For work that is done only as a model loads, and does not repay Numba's 30 MB."""
    token = _is_wanted.set(False)
    try:
        yield
    finally:
        _is_wanted.reset(token)


def _worth_a_kernel(x: Array) -> bool:
    """Never while staging, when a constant is computed just once."""
    return x.size >= MANY and active.get() is None and _is_wanted.get()


def mapped(kernel: Kernel, *operands: Array) -> Array:
    """By a kernel that takes vectors of one dtype and length."""
    out = np.empty(operands[0].shape, operands[0].dtype)
    kernel(*(x.ravel() for x in operands), out.ravel())
    return out


def with_kernel(function: Callable[..., Array], kernel: Kernel) -> Callable[..., Array]:
    """`kernel` computes the same on float32."""

    def compute(x: Array, *others: Array) -> Array:
        if not _worth_a_kernel(x) or x.dtype != float32 or any(other.shape != x.shape for other in others):
            return function(x, *others)
        return mapped(kernel, x, *others)

    return compute


def from_c(function: Callable[[float], float], single: Kernel, double: Kernel) -> Callable[[Array], Array]:
    """A function of the math module that NumPy lacks, with its kernels in two precisions."""

    def compute(x: Array) -> Array:
        if x.size < _MANY_FOR_PYTHON:
            return np.fromiter(map(function, x.ravel().tolist()), float64, x.size).reshape(x.shape)
        return mapped(single if x.dtype == float32 else double, x)

    return compute


def converted(x: Array, dtype: DType) -> Array:
    """`x` itself, if it has the dtype."""
    if not _worth_a_kernel(x) or (x.dtype, dtype) not in ((float16, float32), (float32, float16)):
        return x.astype(dtype, copy=False)
    out = np.empty(x.shape, dtype)
    if dtype == float32:
        dense.from_halves(x.ravel().view(int16), out.ravel())
    else:
        dense.to_halves(x.ravel(), out.ravel().view(int16))
    return out


def selected(condition: Array, x: Array, y: Array) -> Array:
    """`np.where`, which branches for each element."""
    if not _worth_a_kernel(condition) or x.itemsize != 4 or x.dtype != y.dtype or x.dtype.hasobject:
        return np.where(condition, x, y)
    if condition.dtype != bool_ or not {x.shape, y.shape} <= {condition.shape, ()}:
        return np.where(condition, x, y)
    out = np.empty(condition.shape, x.dtype)
    dense.select(condition.ravel(), *(each.ravel().view(int32) for each in (x, y, out)))
    return out


def reduced(ufunc: np.ufunc, x: Array, axes: tuple[int, ...], **options: Any) -> Array:
    """`ufunc.reduce`, which makes a call for each row, in the dtype of `x`. The axes are sorted."""
    if (
        _worth_a_kernel(x)
        and x.dtype in _REDUCIBLE
        and x.flags.c_contiguous
        and axes[-1] - axes[0] < len(axes)
    ):
        length, inner = math.prod(x.shape[axes[0] : axes[-1] + 1]), math.prod(x.shape[axes[-1] + 1 :])
        if inner < _LONG_ROW and (inner > 1 or length < _LONG_ROW or (ufunc is np.add and length < MANY)):
            out = np.empty(x.shape[: axes[0]] + x.shape[axes[-1] + 1 :], x.dtype)
            stored = _REDUCIBLE[x.dtype]
            _REDUCERS[stored, ufunc](x.ravel().view(stored), length, inner, out.ravel().view(stored))
            return out
    if x.size > _LONG_SUM and ufunc is np.add and x.dtype == float32:
        is_pairwise = x.flags.c_contiguous and axes[0] == x.ndim - len(axes)
        if not is_pairwise and math.prod(x.shape[axis] for axis in axes) > _LONG_SUM:
            return np.add.reduce(x, axes, float64).astype(float32)
    return ufunc.reduce(x, axes, x.dtype, **options)


def mixed(x: Array, axis: int, size: int, targets: Array, sources: Array, weights: Array) -> Array:
    """The product of a sparse matrix of `size` rows with an axis of float32 or float64.

    The caller has checked the matrix's rows, `targets`, and its columns, `sources`.
    """
    out = np.zeros((*x.shape[:axis], size, *x.shape[axis + 1 :]), x.dtype)
    if x.size and out.size:
        sizes = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
        entries = targets.ravel(), sources.ravel(), weights.ravel()
        (dense.mix32 if x.dtype == float32 else dense.mix64)(x.ravel(), *sizes, *entries, out.ravel())
    return out

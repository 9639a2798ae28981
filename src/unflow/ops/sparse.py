"""Ops that rearrange sparse tensors, each of which is its indices, its values and its dense shape."""

from __future__ import annotations

import math

import numpy as np

from unflow.core.host import host
from unflow.core.values import Tensor, Type
from unflow.dtypes import Array, bool_, int64
from unflow.errors import Error
from unflow.ops.grouping import (
    as_shape,
    check_range,
    flat_positions,
    is_sorted,
    stated_shape,
)
from unflow.ops.registry import op


def check_increasing(indices: Array, positions: Array) -> None:
    """`positions` are the flat positions of `indices`."""
    wrong = positions[1:] <= positions[:-1]
    if np.count_nonzero(wrong):
        at = wrong.argmax() + 1
        fault = "repeated" if positions[at] == positions[at - 1] else "out of order"
        raise Error(f"indices[{at}] = {indices[at].tolist()} is {fault}")


@host(lambda indices, shape, values, default: Type(values.dtype, stated_shape(shape)))
def sparse_to_dense(indices: Array, shape: Array, values: Array, default: Array, *, validate: bool) -> Array:
    if indices.ndim < 2:
        indices = indices.reshape(-1, 1)
    if indices.ndim > 2 or default.ndim or (values.ndim and values.shape != indices.shape[:1]):
        raise Error(
            f"indices of shape {list(indices.shape)}, values of shape {list(values.shape)} "
            f"and a default of shape {list(default.shape)} do not fit together"
        )
    sizes = as_shape(shape)
    positions = flat_positions(indices, sizes)
    if validate:
        check_increasing(indices, positions)
    out = np.empty(math.prod(sizes), values.dtype)
    out[...] = default
    out[positions] = values
    return out.reshape(sizes)


@op
def SparseToDense(
    indices: Tensor, shape: Tensor, values: Tensor, default: Tensor, *, validate_indices: bool = True
) -> Tensor:
    return sparse_to_dense(indices, shape, values, default, validate=validate_indices)


@host(lambda indices, shape, new: [Type(int64, (indices.shape[0], new.shape[0])), Type(int64, new.shape)])
def sparse_reshape(indices: Array, shape: Array, new_shape: Array) -> tuple[Array, Array]:
    if indices.ndim != 2 or new_shape.ndim != 1 or indices.shape[1:] != shape.shape:
        raise Error(f"cannot reshape indices of shape {list(indices.shape)} from {shape} to {new_shape}")
    old, new = as_shape(shape), new_shape.tolist()
    total = math.prod(old)
    if new.count(-1) == 1 and 0 not in new:
        new[new.index(-1)] = total // -math.prod(new)
        new_shape = np.array(new, int64)
    if min(new, default=0) < 0 or math.prod(new) != total:
        raise Error(f"cannot reshape a sparse tensor of shape {list(old)} to {new_shape.tolist()}")
    if old == tuple(new):
        return indices, new_shape
    if len(indices) and not total:
        raise Error(f"a sparse tensor of shape {list(old)} cannot have {len(indices)} values")
    # Indices are not checked, so the first coordinate takes whatever is left.
    rest = indices.dot(np.array([math.prod(old[axis + 1 :]) for axis in range(len(old))], int64))
    out = np.empty((len(indices), len(new)), int64)
    for axis in range(len(new) - 1, 0, -1):
        out[:, axis] = remainder = np.fmod(rest, new[axis])
        rest = (rest - remainder) // new[axis]
    out[:, :1] = rest[:, None]
    return out, new_shape


@op(outputs="output_indices output_shape")
def SparseReshape(indices: Tensor, shape: Tensor, new_shape: Tensor) -> tuple[Tensor, Tensor]:
    return tuple(sparse_reshape(indices, shape, new_shape))


def fill_empty_rows(
    indices: Array, rows: Array, values: Array, count: int, default: Array
) -> tuple[Array, Array, Array, Array]:
    """Give each empty row one default entry. `rows` is the row of each of `indices`, a matrix."""
    if values.shape != rows.shape or default.ndim or count < 0:
        raise Error(
            f"values of shape {list(values.shape)} and a default of shape {list(default.shape)} "
            f"do not fit {len(rows)} indices in {count} rows"
        )
    check_range(rows, count, "rows")
    empty = np.bincount(rows, minlength=count) == 0
    [added] = empty.nonzero()
    places = np.arange(len(rows))
    if not is_sorted(rows):
        places[rows.argsort(kind="stable")] = places.copy()
    elif not len(added):
        return indices, values, empty, places
    places += empty.cumsum()[rows]
    out_values = np.empty(len(rows) + len(added), values.dtype)
    out_values[...] = default
    out_values[places] = values
    out_indices = np.zeros((len(out_values), indices.shape[1]), int64)
    out_indices[:, 0] = np.arange(count).repeat(np.bincount(rows, minlength=count) + empty)
    for axis in range(1, indices.shape[1]):
        out_indices[:, axis][places] = indices[:, axis]
    return out_indices, out_values, empty, places


def _filled_types(indices: Tensor, values: Tensor, shape: Tensor, default: Tensor) -> list[Type]:
    rows = (stated_shape(shape) or (None,))[:1]
    return [
        Type(int64, (None, indices.shape[1])),
        Type(values.dtype, (None,)),
        Type(bool_, rows),
        Type(int64, indices.shape[:1]),
    ]


@host(_filled_types)
def sparse_fill_empty_rows(indices: Array, values: Array, shape: Array, default: Array) -> tuple[Array, ...]:
    if indices.ndim != 2 or shape.ndim != 1 or not shape.size or not indices.shape[1]:
        raise Error(f"indices of shape {list(indices.shape)} do not fit the dense shape {shape}")
    return fill_empty_rows(indices, indices[:, 0], values, shape.item(0), default)


@op(outputs="output_indices output_values empty_row_indicator reverse_index_map")
def SparseFillEmptyRows(
    indices: Tensor, values: Tensor, shape: Tensor, default: Tensor
) -> tuple[Tensor, ...]:
    return tuple(sparse_fill_empty_rows(indices, values, shape, default))

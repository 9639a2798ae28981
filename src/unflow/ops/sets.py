"""Ops that compare the rows along the last axis of two tensors, as sets or as sequences."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from unflow.dtypes import Array, float32, int32, int64
from unflow.errors import Error
from unflow.ir.values import Tensor, Type
from unflow.kernels.sequences import edit_distances, merge
from unflow.ops.framework.registry import op
from unflow.ops.helpers.grouping import (
    flat_positions,
    is_sorted,
    number_distinct,
    row_keys,
    runs,
    sorting_order,
    splits_of,
    stated_shape,
)
from unflow.ops.sparse import (
    Sparse,
    check_increasing,
    check_inside,
    check_sparse,
    sparse_types,
    with_one_length,
)
from unflow.prims.host import host


class Rows(NamedTuple):
    """Values, each with the flat position of its row in the outer `shape`."""

    positions: Array
    values: Array
    shape: list[int]


def _outer(sizes: list[int]) -> list[int]:
    if len(sizes) < 2:
        raise Error(f"the tensor must have rank 2 or more, not the shape {sizes}")
    return sizes[:-1]


def _dense_rows(x: Array) -> Rows:
    shape = _outer(list(x.shape))
    return Rows(np.arange(x.size) // max(x.shape[-1], 1), x.ravel(), shape)


def _sparse_rows(indices: Array, values: Array, shape: Array, validate: bool) -> Rows:
    sizes = check_sparse(indices, values, shape)
    outer = _outer(sizes)
    check_inside(indices, sizes)
    if validate:
        check_increasing(indices, row_keys(indices))
    return Rows(flat_positions(indices[:, :-1], outer), values, outer)


def _walk(a: Array, b: Array) -> tuple[Array, Array, Array]:
    """Pair the rows of two operands as TensorFlow does, by a merge that assumes that they are in order.

    `a` and `b` hold each value's position. A row is a run of equal positions. Returns the step of the
    merge that takes each value of `a` and of `b`, and the position that each step visits.
    """
    (a_starts, a_rows), (b_starts, b_rows) = runs(a), runs(b)
    a_steps, b_steps = np.empty_like(a_starts), np.empty_like(b_starts)
    visited = np.empty(merge(a[a_starts, None], b[b_starts, None], a_steps, b_steps), int64)
    visited[a_steps], visited[b_steps] = a[a_starts], b[b_starts]
    return a_steps[a_rows], b_steps[b_rows], visited


def _ranks(values: Array) -> Array:
    """Integers that compare as the values do."""
    if not values.dtype.hasobject:
        return values.astype(int64, copy=False)
    firsts, numbers = number_distinct(values)
    return values[firsts].argsort().argsort()[numbers]


def _members(positions: Array, values: Array) -> tuple[Array, Array]:
    """The first and the last occurrence of each member of each row, with rows and members in order."""
    keys = row_keys(np.stack([positions, _ranks(values)], 1))
    order = sorting_order(keys)
    starts, _ = runs(keys[order])
    return order[starts], order[np.append(starts, len(keys))[1:] - 1]


def _operation_types(*inputs: Tensor) -> list[Type]:
    if len(inputs) == 6:
        return sparse_types(inputs[1], inputs[2].shape[0])
    return sparse_types(inputs[0], inputs[0].ndim)


def operands_of_sets(inputs: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """Each is one dense tensor or the three parts of a sparse one. A dense one comes first."""
    cut = 3 if len(inputs) == 6 else 1
    return inputs[:cut], inputs[cut:]


@host(_operation_types)
def combine_sets(*inputs: Array, operation: str, validate: bool) -> Sparse:
    """Apply a set operation to each pair of rows."""
    a, b = (
        _dense_rows(parts[0]) if len(parts) == 1 else _sparse_rows(parts[0], parts[1], parts[2], validate)
        for parts in operands_of_sets(inputs)
    )
    if a.shape != b.shape:
        raise Error(f"the sets are arranged in different shapes, {a.shape} and {b.shape}")
    positions, values = np.concatenate([a.positions, b.positions]), np.concatenate([a.values, b.values])
    steps = positions
    if len(inputs) == 4 and not is_sorted(b.positions):  # One pass over the dense rows never goes back.
        reached = len(a.values) + 1 + (np.diff(b.positions) < 0).argmax()
        steps, values = steps[:reached], values[:reached]
    elif not is_sorted(a.positions) or not is_sorted(b.positions):
        steps = np.concatenate(_walk(a.positions, b.positions)[:2])
    firsts, lasts = _members(steps, values)
    in_a, in_b = firsts < len(a.values), lasts >= len(a.values)
    wanted = {"a-b": ~in_b, "b-a": ~in_a, "intersection": in_a & in_b, "union": in_a | in_b}
    if operation not in wanted:
        raise Error(f"the set operation must be one of {list(wanted)}, not {operation!r}")
    kept = firsts[wanted[operation]]
    starts, rows = runs(steps[kept])
    columns = np.arange(len(kept)) - starts[rows]
    indices = np.stack([*np.unravel_index(positions[kept], a.shape), columns], 1)
    return indices, values[kept], np.array([*a.shape, columns.max(initial=-1) + 1], int64)


@op(
    "DenseToDenseSetOperation",
    "DenseToSparseSetOperation",
    "SparseToSparseSetOperation",
    outputs="result_indices result_values result_shape",
)
def SetOperation(*inputs: Tensor, set_operation: str, validate_indices: bool = True) -> tuple[Tensor, ...]:
    return with_one_length(combine_sets(*inputs, operation=set_operation.lower(), validate=validate_indices))


def _sizes_type(indices: Tensor, values: Tensor, shape: Tensor) -> Type:
    sizes = stated_shape(shape)
    return Type(int32, sizes and sizes[:-1])


@host(_sizes_type)
def set_size(indices: Array, values: Array, shape: Array, *, validate: bool) -> Array:
    rows = _sparse_rows(indices, values, shape, validate)
    starts, numbers = runs(rows.positions)
    firsts, _ = _members(numbers, values)
    sizes = np.zeros(math.prod(rows.shape), int32)
    sizes[rows.positions[starts]] = np.bincount(
        numbers[firsts]
    )  # Of a row that comes twice, the last counts.
    return sizes.reshape(rows.shape)


@op
def SetSize(indices: Tensor, values: Tensor, shape: Tensor, *, validate_indices: bool = True) -> Tensor:
    return set_size(indices, values, shape, validate=validate_indices)


def _distances_type(indices: Tensor, values: Tensor, shape: Tensor, *truth: Tensor) -> Type:
    sizes = stated_shape(shape)
    return Type(float32, sizes and (None,) * (len(sizes) - 1))


@host(_distances_type)
def edit_distance(*inputs: Array, normalize: bool) -> Array:
    """The Levenshtein distance of each pair of rows.

    The inputs are the three parts of the hypotheses, and then those of the truths.
    """
    shapes = [_outer(check_sparse(*parts)) for parts in (inputs[:3], inputs[3:])]
    shape = list(map(max, zip(*shapes)))
    count = math.prod(shape)
    if len(shapes[0]) != len(shapes[1]) or not count:
        raise Error(f"cannot compare sequences that are arranged in the shapes {shapes[0]} and {shapes[1]}")
    _, tokens = number_distinct(np.concatenate([inputs[1], inputs[4]]))
    *steps, visited = _walk(*(flat_positions(indices[:, :-1], shape) for indices in inputs[::3]))
    sides = []
    for own_steps, own in zip(steps, np.split(tokens, [len(inputs[1])])):
        sides += [own, splits_of(np.bincount(own_steps, minlength=len(visited)))]
    lengths, distances = np.diff(sides[-1]), np.empty(len(visited), int64)
    edit_distances(*sides, np.empty(lengths.max(initial=0) + 1, int64), distances)
    out = np.zeros(count, float32)
    out[visited] = distances / lengths if normalize else distances
    return out.reshape(shape)


@op
def EditDistance(*inputs: Tensor, normalize: bool = True) -> Tensor:
    return edit_distance(*inputs, normalize=normalize)

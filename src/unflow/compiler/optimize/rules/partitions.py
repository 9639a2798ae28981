"""Ragged tensors of the pieces of a split or of a parser, whose rows and columns are known from the start.

TensorFlow counts the rows' ids to make row splits, and works the ids out again from those.
"""

from __future__ import annotations

from typing import Any

from unflow import prims as p
from unflow.compiler.optimize.registry import (
    either_way,
    is_constant,
    is_uniformly,
    made_by,
    rewrite,
    unreshaped,
)
from unflow.compiler.optimize.rules.sparse import true_shape, uncast
from unflow.dtypes import bool_
from unflow.ir.sizes import Dim, same, same_shape
from unflow.ir.values import Tensor
from unflow.ops.counting import bincount
from unflow.ops.ragged import ragged_coordinates, ragged_fill_empty_rows
from unflow.ops.ragged_to_dense import ragged_to_dense
from unflow.ops.sparse import sparse_fill_empty_rows
from unflow.prims.columns import place


def pieces_with_rows(rows: Tensor, count: Tensor) -> Tensor | None:
    """The indices of pieces in `count` rows, where `rows` is their first column."""
    column = made_by(uncast(rows), p.gather_p)
    if not column or column.params["axis"] != 1 or count.ndim:
        return None
    indices, which = column.operands
    shape = None if made_by(indices, p.argwhere) or indices.ndim != 2 else true_shape(indices)
    is_first = not which.ndim and is_uniformly(which, 0)
    return indices if shape and is_first and same(shape[0], p.to_size(count)) else None


def _pieces_with_lengths(lengths: Tensor) -> Tensor | None:
    counts = made_by(uncast(lengths), bincount)
    is_plain = counts and lengths.dtype in p.INTEGERS and same(p.size_of(counts.operands[2]), 0)
    return pieces_with_rows(*counts.operands[:2]) if counts and is_plain else None


def _lengths_behind(splits: Tensor) -> Tensor | None:
    """The integers of which `splits` is `concat([0], cumsum(lengths))`."""
    joined = made_by(splits, p.concat_p)
    if not joined or len(joined.operands) != 2 or splits.dtype not in p.INTEGERS:
        return None
    first, sums = joined.operands[0], made_by(joined.operands[1], p.cumsum)
    return sums.operands[0] if sums and same_shape(first.shape, (1,)) and is_uniformly(first, 0) else None


def pieces_with_splits(splits: Tensor, values: Tensor) -> Tensor | None:
    """The indices of the pieces that have these row splits, if there is one of the values for each."""
    indices = None if (lengths := _lengths_behind(splits)) is None else _pieces_with_lengths(lengths)
    return indices if indices is not None and same_shape(values.shape, indices.shape[:1]) else None


def _sizes(pieces: Tensor) -> tuple[Dim, ...]:
    """The number of rows, and the length of the longest."""
    return true_shape(pieces) or ()


@rewrite(p.maximum)
def longest_row(a: Tensor, b: Tensor) -> Tensor | None:
    """`maximum(0, max(bincount(rows))) -> the length that the split has found`."""
    for zero, x in either_way(a, b):
        peak = made_by(x, p.reduce_max) if not (zero.ndim or x.ndim) and is_uniformly(zero, 0) else None
        if peak and (indices := _pieces_with_lengths(peak.operands[0])) is not None:
            return p.scalar(_sizes(indices)[1], x.dtype)
    return None


@rewrite(p.subtract)
def splits_back_to_lengths(ends: Tensor, starts: Tensor) -> Tensor | None:
    """`splits[1:] - splits[:-1] -> lengths`, where the splits were summed from those."""
    cuts: Any = [made_by(x, p.slice_p) for x in (ends, starts)]
    if not all(cuts) or cuts[0].operands[0] is not cuts[1].operands[0]:
        return None
    for cut, bounds in zip(cuts, [(1, p.END), (0, -1)]):
        if cut.params["step"] != 1 or not all(map(is_uniformly, cut.operands[1:], bounds)):
            return None
    return _lengths_behind(cuts[0].operands[0])


@rewrite(p.gather_p)
def repeat_by_rows(x: Tensor, places: Tensor, *, axis: int, natural: bool) -> Tensor | None:
    """`repeat(x, bincount(rows)) -> x[rows]`.

    TensorFlow repeats each element as often as the longest row needs, and masks what is too much.
    """
    listed = made_by(unreshaped(places), p.argwhere) if places.ndim == 1 and axis == 0 else None
    if not listed or listed.operands[0].ndim != 1 or listed.operands[0].dtype != bool_:
        return None
    mask, joined = made_by(unreshaped(listed.operands[0]), p.less), made_by(x, p.reshape_p, p.regroup_p)
    tiled = joined and made_by(joined.operands[0], p.broadcast_p)
    if not mask or not tiled or not made_by(mask.operands[0], p.iota):
        return None
    (steps, lengths), source, shape = mask.operands, tiled.operands[0], tiled.outputs[0].shape
    indices = _pieces_with_lengths(unreshaped(lengths))
    if indices is None or len(shape) != x.ndim + 1:
        return None
    rows, longest = _sizes(indices)
    shapes = [steps.shape, lengths.shape, source.shape, shape]
    wanted = [(longest,), (rows, 1), (rows, 1, *x.shape[1:]), (rows, longest, *x.shape[1:])]
    if not all(map(same_shape, shapes, wanted)):
        return None
    source = p.squeeze(source, 1)
    first = p.take(indices, 0, 1)
    return p.cast(first, x.dtype) if made_by(source, p.iota) else p.gather(source, first)


@rewrite(ragged_coordinates)
def coordinates_of_pieces(*inputs: Tensor) -> tuple[Tensor, Tensor] | None:
    """`ragged_coordinates(splits, values) -> indices`."""
    indices = pieces_with_splits(*inputs) if len(inputs) == 2 else None
    return None if indices is None else (indices, p.from_sizes(_sizes(indices)))


@rewrite(ragged_fill_empty_rows)
def fill_pieces(rows: Tensor, values: Tensor, count: Tensor, default: Tensor) -> Any:
    """`ragged_fill_empty_rows(indices[:, 0]) -> sparse_fill_empty_rows(indices)`, which bags replace."""
    indices = pieces_with_rows(rows, count)
    if indices is None or default.ndim or not same_shape(values.shape, rows.shape):
        return None
    filled, *others = sparse_fill_empty_rows(indices, values, p.from_sizes(_sizes(indices)), default)
    return p.take(filled, 0, 1), *others


@rewrite(ragged_to_dense)
def pad_pieces(
    shape: Tensor, values: Tensor, default: Tensor, *parts: Tensor, kinds: tuple[str, ...]
) -> Tensor | None:
    """`ragged_to_dense(values, the rows or the splits of indices) -> place(indices, values)`."""
    indices = None
    if kinds == ("ROW_SPLITS",):
        indices = pieces_with_splits(parts[0], values)
    elif kinds == ("FIRST_DIM_SIZE", "VALUE_ROWIDS"):
        indices = pieces_with_rows(parts[1], parts[0])
    if indices is None or not same_shape(values.shape, indices.shape[:1]):
        return None
    if default.ndim or values.dtype.hasobject:
        return None
    if not is_constant(shape) or shape.shape not in ((), (2,)) or shape.min() < -1 or shape.flat[0] != -1:
        return None
    (rows, longest), width = _sizes(indices), shape.item(-1)
    sizes = p.from_sizes([rows, longest if width < 0 else width])
    return place(indices, sizes, values, default, cuts=width >= 0)

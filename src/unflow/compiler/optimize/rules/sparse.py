"""Sparse tensors whose origin is known: their shapes, their rows, and the masks that made them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from unflow import prims as p
from unflow.compiler.optimize.registry import is_constant, is_uniformly, made_by, rewrite, unreshaped
from unflow.dtypes import Array, DType, float32
from unflow.ir.sizes import Dim, Size, exact_quotient, is_natural, same, same_shape
from unflow.ir.trace import current_trace
from unflow.ir.values import Primitive, Tensor, Type
from unflow.ops.math import Bucketize
from unflow.ops.searching import search_sorted
from unflow.ops.segments import unsorted_segment_reduce
from unflow.ops.sparse import sparse_reshape, sparse_to_dense
from unflow.ops.sparse_math import sparse_reduce
from unflow.prims import text
from unflow.prims.columns import place
from unflow.prims.crosses import hashed_cross, sparse_row_splits
from unflow.prims.examples import parse_examples
from unflow.prims.hashes import hash_bucket
from unflow.prims.host import host
from unflow.prims.numerals import format_integers
from unflow.prims.tables.lookups import look_up


def uncast(x: Tensor) -> Tensor:
    """The integers from which others were cast."""
    source = made_by(x, p.cast)
    is_of_integers = source and source.operands[0].dtype in p.INTEGERS and x.dtype in p.INTEGERS
    return source.operands[0] if source and is_of_integers else x


def true_shape(indices: Tensor) -> tuple[Dim, ...] | None:
    """The shape that these indices are certain to lie in, in order and each once."""
    if source := made_by(indices, p.argwhere):
        return source.operands[0].shape
    if source := made_by(indices, text.split_at, text.split_at_any, text.split_bytes):
        return p.size_of(source.operands[1]), p.to_size(source.outputs[2])
    if source := made_by(indices, parse_examples):
        layout = source.params["layout"]
        if indices.index < 2 + layout.fixed:  # A fixed feature holds whatever the example says.
            return None
        position = (indices.index - 3 + layout.fixed) // 2
        return source.operands[1].shape[0], p.to_sizes(source.outputs[1])[position]
    if source := made_by(indices, hashed_cross):
        return source.operands[-1].shape[0] - 1, p.to_size(source.outputs[2])
    return None


def holds_indices(indices: Tensor, shape: Tensor) -> bool:
    found = true_shape(indices) if indices.ndim == 2 else None
    return (
        found is not None
        and shape.ndim == 1
        and type(shape.shape[0]) is int
        and same_shape(found, p.to_sizes(shape))
    )


def masked_by(indices: Tensor) -> Tensor | None:
    """The mask whose true places `indices` lists."""
    source = made_by(unreshaped(indices), p.argwhere)
    return source.operands[0] if source and source.operands[0].dtype == bool else None


def selection(x: Tensor) -> tuple[Tensor, Tensor] | None:
    """`x` as the rows of a tensor that a mask keeps: that tensor, and the list of the places."""
    source = made_by(x, p.gather_p, p.gather_nd_p)
    if source is None or source.params.get("axis", 0) or (mask := masked_by(source.operands[1])) is None:
        return None
    whole, places = source.operands
    listed = (
        places.ndim == 1 and mask.ndim == 1 if source.primitive is p.gather_p else made_by(places, p.argwhere)
    )
    return (whole, places) if listed and same_shape(whole.shape[: mask.ndim], mask.shape) else None


@rewrite(p.Elementwise, hash_bucket, look_up, named=True)
def select_last(primitive: Primitive, *operands: Tensor, **params: Any) -> Tensor | None:
    """`f(x[mask]) -> f(x)[mask]`.

    Work on ids goes before the selection that made them sparse, which a bag can then do by itself.
    """
    if primitive.can_fail(*operands, **params):
        return None
    buffers = len(operands) - 1 if primitive in (hash_bucket, look_up) else 0
    varying = [x for x in operands[buffers:] if not (is_constant(x) and not x.ndim)]
    found: Any = [selection(x) if x.ndim == 1 else None for x in varying]
    if not found or not all(each and each[1] is found[0][1] for each in found):
        return None
    wholes = iter(found)
    result = primitive(
        *operands[:buffers], *(x if is_constant(x) else next(wholes)[0] for x in operands[buffers:]), **params
    )
    first = varying[0].producer
    return first.primitive(result, found[0][1], **first.params)


@rewrite(format_integers)
def format_before_selecting(x: Tensor) -> Any:
    """`as_string(x[mask]) -> as_string(x)[mask]`."""
    if (found := selection(x) if x.ndim == 1 else None) is None:
        return None
    data, spans = format_integers(found[0])
    return data, x.producer.primitive(spans, found[1], **x.producer.params)


@host(lambda x, mask: Type(x.dtype, (mask.shape[0], *x.shape[1:])))
def aligned(x: Array, mask: Array) -> Array:
    """`x` with a row for each element of the mask, and the same rows where that is true."""
    if len(x) == len(mask):
        return x
    rows = np.zeros((len(mask), *x.shape[1:]), x.dtype)
    rows[mask] = p.gather(x, np.flatnonzero(mask))
    return rows


@rewrite(p.gather_p)
def align_with_mask(x: Tensor, places: Tensor, *, axis: int, natural: bool) -> Tensor | None:
    """`x[places(mask)] -> aligned(x, mask)[places(mask)]`.

    Ids and their weights are pruned together, though only the run shows that they are as many.
    """
    mask: Tensor = masked_by(places) if places.ndim == 1 and axis == 0 and not x.dtype.hasobject else None
    if not made_by(mask, p.logical_and) or mask.ndim != 1 or same(mask.shape[0], x.shape[0]):
        return None
    return p.gather(aligned(x, mask), places)


@rewrite(p.argwhere)
def all_places(mask: Tensor) -> Tensor | None:
    """`argwhere(all true) -> arange(n)`."""
    return p.arange(mask.shape[0])[:, None] if mask.ndim == 1 and is_uniformly(mask, True) else None


@rewrite(p.argwhere)
def repeated_places(mask: Tensor) -> Tensor | None:
    """`argwhere(tile(mask)) -> arange(rows) * len(mask) + argwhere(mask)`.

    A recommender picks the triangle of its pairwise products with one constant mask for each row.
    """
    source = made_by(whole := unreshaped(mask), p.broadcast_p)
    if source is None or mask.ndim != 1 or not whole.ndim or not is_constant(row := source.operands[0]):
        return None
    if not row.size or not same_shape((1,) * (whole.ndim - row.ndim) + row.shape, (1, *whole.shape[1:])):
        return None
    places = p.add(p.multiply(p.arange(whole.shape[0])[:, None], row.size), np.flatnonzero(row))
    return p.reshape(places, [whole.shape[0] * places.shape[1], 1])


@rewrite(p.gather_p)
def gather_all(x: Tensor, indices: Tensor, *, axis: int, natural: bool) -> Tensor | None:
    """`x[arange(len(x))] -> x`."""
    if made_by(indices, p.iota) and same(indices.shape[0], x.shape[axis]):
        return x
    if is_constant(indices) and not indices.ndim and indices == 0 and same(x.shape[axis], 1):
        return p.squeeze(x, axis)
    return None


@rewrite(sparse_reshape)
def reshape_known_shape(indices: Tensor, shape: Tensor, new_shape: Tensor) -> Any:
    """`sparse_reshape(indices) -> arithmetic on indices`.

    It applies where the two shapes are known to fit.
    """
    if indices.ndim != 2 or any(x.ndim != 1 or isinstance(x.shape[0], Size) for x in (shape, new_shape)):
        return None
    old, new = p.to_sizes(shape), list(p.to_sizes(new_shape))
    total, gaps = math.prod(old), [axis for axis, size in enumerate(new) if same(size, -1)]
    if not same(indices.shape[1], len(old)) or len(gaps) > 1:
        return None
    rest = math.prod(size for size in new if not same(size, -1))
    for axis in gaps:
        if (inferred := exact_quotient(total, rest)) is None:
            return None
        new[axis] = inferred
    if not same_shape(old, tuple(new)) and not (
        same(total, math.prod(new)) and all(map(is_natural, [*old, *new]))
    ):
        return None
    if gaps:
        p.require_at_most(
            1, rest, "a size cannot be inferred unless the others hold {} element, and they hold {}"
        )
    if same_shape(old, tuple(new)):
        for size in old:
            p.require_at_most(0, size, "a dense shape's sizes must be at least {}, and one is {}")
        return indices, shape
    resolved = p.from_sizes(new)
    earlier = made_by(indices, sparse_reshape)
    if earlier and earlier.operands[2] is shape:
        source, first_shape, _ = earlier.operands
        # There and back again, an index that is past the end of its row moves to a later row.
        if holds_indices(source, first_shape) or not same_shape(p.to_sizes(first_shape), tuple(new)):
            return sparse_reshape(source, first_shape, resolved)
    return current_trace().record(sparse_reshape, (indices, shape, resolved), {})[0], resolved


@rewrite(sparse_to_dense)
def place_unchecked(
    indices: Tensor, shape: Tensor, values: Tensor, default: Tensor, *, validate: bool
) -> Tensor | None:
    """`sparse_to_dense(indices, values) -> place(indices, values)`.

    The indices of a split or of a parser need no check but that the longest row fits.
    """
    found = true_shape(indices) if indices.ndim == 2 else None
    if not found or default.ndim or values.dtype.hasobject or not same_shape(values.shape, indices.shape[:1]):
        return None
    sizes = p.to_sizes(shape) if same_shape(shape.shape, (len(found),)) else ()
    is_longest = not made_by(indices, p.argwhere) and same_shape(found[:1], sizes[:1])
    if not (same_shape(found, sizes) or is_longest):
        return None
    p.require_at_most(found[-1], sizes[-1], "a row has {} values, and the dense shape allows {}")
    return place(indices, p.from_sizes(sizes), values, default, cuts=False)


@rewrite(sparse_to_dense)
def sum_rows(
    indices: Tensor, shape: Tensor, sums: Tensor, default: Tensor, *, validate: bool
) -> Tensor | None:
    """`sparse_to_dense(sparse_sum(matrix, 1)) -> segment_sum(values, rows)`."""
    summed, flat = made_by(indices, sparse_reduce), made_by(sums, p.reshape_p)
    if not summed or not flat or summed.params["largest"] or not is_uniformly(default, 0):
        return None
    source, values, sizes, axes = summed.operands
    is_whole = shape is summed.outputs[2] and flat.operands[0] is summed.outputs[1]
    is_by_row = is_constant(axes) and axes.ndim <= 1 and axes.ravel().tolist() in ([1], [-1])
    fits = holds_indices(source, sizes) and same_shape(source.shape, (*values.shape, 2))
    # The rows of a dense matrix may be so long that a running sum loses digits.
    if not (is_whole and is_by_row and fits and values.dtype in p.FLOATS) or made_by(source, p.argwhere):
        return None
    rows = p.to_sizes(sizes)[0]
    totals = unsorted_segment_reduce(values, p.take(source, 0, 1), p.scalar(rows), combiner="sum")
    return totals[:, None] if summed.params["keep_dims"] else totals


def first_column(indices: Tensor) -> Tensor | None:
    """The rows of indices that were put together from their columns."""
    if (source := made_by(indices, p.cast)) and source.operands[0].dtype in p.INTEGERS:
        indices = source.operands[0]
    turned = made_by(indices, p.transpose_p)
    joined = made_by(turned.operands[0] if turned else indices, p.concat_p)
    axis = 0 if turned else 1
    if joined and joined.params["axis"] == axis and same(joined.operands[0].shape[axis], 1):
        return unreshaped(joined.operands[0])
    return None


def fills_rows_evenly(indices: Tensor, count: Dim) -> bool:
    """Whether the rows run from 0 to `count`, each equally often."""
    rows: Tensor = first_column(indices)
    if (
        (tiled := made_by(rows, p.broadcast_p))
        and same(rows.shape[0], count)
        and same(tiled.operands[0].shape[0], count)
    ):
        rows = unreshaped(tiled.operands[0]) if tiled.operands[0].ndim == rows.ndim else None
    return bool(made_by(rows, p.iota)) and same(rows.shape[0], count)


@rewrite(sparse_row_splits)
def one_entry_a_row(indices: Tensor, batch: Tensor) -> Tensor | None:
    """`row_splits(indices) -> arange(rows + 1)`. It applies where each row is known to have one entry."""
    count = p.to_size(batch)
    return (
        p.arange(count + 1) if fills_rows_evenly(indices, count) and same(indices.shape[0], count) else None
    )


@rewrite(search_sorted)
def search_as_bucketize(rows: Tensor, values: Tensor, *, side: str, dtype: DType) -> Tensor | None:
    """`searchsorted(constants, x) -> bucketize(x, constants)`.

    tf.Transform applies its quantiles in this way.
    """
    if (
        not is_constant(rows)
        or side != "right"
        or rows.dtype != float32
        or rows.ndim != 2
        or values.ndim != 2
    ):
        return None
    if len(rows) != 1 or not same(values.shape[0], 1) or np.isnan(rows).any() or (np.diff(rows) < 0).any():
        return None
    return p.cast(Bucketize(values, boundaries=tuple(rows[0].tolist())), dtype)

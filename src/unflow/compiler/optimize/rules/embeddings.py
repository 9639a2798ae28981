"""From the steps of an embedding look-up to one bag. Each rewrite is right on its own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from unflow import prims as p
from unflow.compiler.optimize.registry import (
    broadcasts_into,
    either_way,
    is_constant,
    is_uniformly,
    made_by,
    only_use_of,
    rewrite,
    unreshaped,
)
from unflow.compiler.optimize.rules.linear import one_hot_ids
from unflow.compiler.optimize.rules.partitions import pieces_with_rows, pieces_with_splits
from unflow.compiler.optimize.rules.ranges import range_given, value_range
from unflow.compiler.optimize.rules.sparse import (
    fills_rows_evenly,
    holds_indices,
    masked_by,
    selection,
    uncast,
)
from unflow.dtypes import Array, float32, int64
from unflow.errors import Origin
from unflow.ir.sizes import Dim, product, same, same_shape
from unflow.ir.trace import current_trace
from unflow.ir.values import Apply, Tensor, Type
from unflow.ops.counting import dense_bincount, ragged_bincount, unique
from unflow.ops.segments import (
    dynamic_partition,
    dynamic_stitch,
    segment_reduce,
    sparse_segment_reduce,
    unsorted_segment_reduce,
)
from unflow.ops.sparse import sparse_fill_empty_rows, sparse_reshape
from unflow.prims.bags import Column, EmbeddingTable, Entries, OneHot, bags
from unflow.prims.columns import place
from unflow.prims.host import host
from unflow.prims.tables.lookups import find_rows, key_operands, values_at

_ONE = EmbeddingTable([np.ones((1, 1), float32)])
or_default = p.Where("or_default", np.where)
"""A `where` that gives the rows of a bag that are empty, and so zero, the default entry's value."""


class LookUp(NamedTuple):
    table: EmbeddingTable
    ids: Tensor
    node: Origin


def is_table(x: Tensor) -> bool:
    return is_constant(x) and x.dtype == float32 and x.ndim == 2 and x.size > 0


def rows_at(found: LookUp) -> Tensor:
    """[ids, width]"""
    column = Column(found.table, found.node, strict=True)
    return _bag(p.size_of(found.ids), column, Entries(found.ids))


def _bag(count: Dim, column: Column, entries: Entries) -> Tensor:
    operands = [p.cast(unreshaped(entries.ids), int64), *(each for each in entries[1:] if each is not None)]
    column = column._replace(
        rank=0 if entries.indices is None else entries.indices.shape[1], weighted=entries.weights is not None
    )
    return bags(p.scalar(count), *operands, columns=(column,), width=column.table.width)


def _look_up_behind(rows: Tensor) -> LookUp | None:
    """`rows` as a table's rows at a vector of ids."""
    if rows.ndim != 2:
        return None
    if (source := made_by(rows, p.gather_p)) and is_table(source.operands[0]) and source.params["axis"] == 0:
        return LookUp(EmbeddingTable(source.operands[:1]), source.operands[1], source.node)
    if (source := made_by(rows, bags)) and len(source.operands) == 2:
        [column], ids = source.params["columns"], source.operands[1]
        if column.strict and column.combiner == "sum" and same(p.size_of(ids), rows.shape[0]):
            return LookUp(column.table, p.reshape(ids, rows.shape[:1]), column.node)
    return None


@rewrite(dynamic_stitch)
def gather_from_shards(*inputs: Tensor) -> Tensor | None:
    """`stitch(shard[i][partition(ids)[i]]) -> table[ids]`.

    Parting the ids, looking each part up in its shard, and stitching the rows back is one look-up.
    """
    count = len(inputs) // 2
    places = made_by(inputs[0], dynamic_partition)
    gathers: Any = [made_by(rows, p.gather_p) for rows in inputs[count:]]
    parts = all(gathers) and made_by(gathers[0].operands[1], dynamic_partition)
    if (
        not places
        or not parts
        or not made_by(places.operands[0], p.iota)
        or places.operands[1] is not parts.operands[1]
    ):
        return None
    shards = [each.operands[0] for each in gathers]
    given = [*inputs[:count], *(each.operands[1] for each in gathers)]
    in_order = len(places.outputs) == count and all(
        a is b for a, b in zip(given, places.outputs + parts.outputs)
    )
    if not in_order or not all(map(is_table, shards)) or any(each.params["axis"] for each in gathers):
        return None
    short, extra = divmod(sum(map(len, shards)), count)
    if [shard.shape for shard in shards] != [
        (short + (at < extra), shards[0].shape[1]) for at in range(count)
    ]:
        return None
    row, shard = parts.operands[0], uncast(parts.operands[1])
    first = made_by(shard, p.maximum)
    first = made_by(first.operands[0] if first else shard, p.floor_mod, p.floor_divide)
    if first is None or not same_shape((ids := first.operands[0]).shape, places.operands[0].shape):
        return None
    # Recording TensorFlow's formula again gives the very same values, if that is what these are.
    interleaved = shard is ids % count and row is ids // count
    wanted = p.maximum(ids // (short + 1), (ids - extra) // short)
    if not interleaved and not (
        shard is wanted and row is p.where(wanted < extra, ids % (short + 1), (ids - extra) % short)
    ):
        return None
    return rows_at(LookUp(EmbeddingTable(shards, interleaved=interleaved), ids, gathers[0].node))


@rewrite(p.gather_p)
def look_up_without_unique(rows: Tensor, indices: Tensor, *, axis: int, natural: bool) -> Tensor | None:
    """`table[unique(ids)][positions] -> table[ids]`.

    Finding the distinct ids costs more than reading a row twice.
    """
    distinct = made_by(uncast(indices), unique)
    found = (
        _look_up_behind(rows) if distinct and axis == 0 and uncast(indices) is distinct.outputs[1] else None
    )
    if (
        not distinct
        or not found
        or uncast(found.ids) is not distinct.outputs[0]
        or distinct.operands[0].ndim != 1
    ):
        return None
    ids = p.cast(distinct.operands[0], found.ids.dtype)
    if len(found.table.shards) > 1:
        return rows_at(found._replace(ids=ids))
    current_trace().node = found.node
    return p.gather(found.table.shards[0], ids)


@rewrite(p.gather_p)
def find_without_unique(values: Tensor, indices: Tensor, *, axis: int, natural: bool) -> Tensor | None:
    """`find(table, unique(keys))[positions] -> find(table, keys)`, as for a dynamic embedding."""
    distinct, found = made_by(uncast(indices), unique), only_use_of(values, values_at)
    rows = found and made_by(found.operands[0], find_rows)
    if not (distinct and found and rows) or axis or uncast(indices) is not distinct.outputs[1]:
        return None
    keys, default, table = rows.operands[-1], found.operands[1], rows.params["table"]
    if (packed := made_by(keys, p.pack)) and rows.operands[0] is packed.outputs[0]:
        keys = packed.operands[0]
    if keys is not distinct.outputs[0] or distinct.operands[0].ndim != 1 or default.ndim >= values.ndim:
        return None
    current_trace().node = found.node
    return values_at(find_rows(*key_operands(distinct.operands[0]), table=table), default, **found.params)


def _filling(segments: Tensor) -> Apply | None:
    """The filling of empty rows whose rows `segments` are."""
    column = made_by(uncast(segments), p.gather_p)
    if (
        column is None
        or column.params["axis"] != 1
        or column.operands[1].ndim
        or not is_uniformly(column.operands[1], 0)
    ):
        return None
    fill = made_by(column.operands[0], sparse_fill_empty_rows)
    return (
        fill
        if fill and type(fill.operands[0].shape[1]) is int and type(fill.operands[2].shape[0]) is int
        else None
    )


def _unfilled(x: Tensor, fill: Apply) -> tuple[Tensor, Any] | None:
    """The values from before the same filling, and the constant that was put in."""
    other = made_by(uncast(x), sparse_fill_empty_rows)
    if other is None or uncast(x) is not other.outputs[1]:
        return None
    indices, values, shape, default = other.operands
    alike = indices is fill.operands[0] and same_shape(p.to_sizes(shape), p.to_sizes(fill.operands[2]))
    fits = same_shape(values.shape, indices.shape[:1]) and is_constant(default) and not default.ndim
    return (p.cast(values, x.dtype), default.item()) if alike and fits else None


def _filled_bag(
    found: LookUp, weights: tuple[Tensor, float] | None, fill: Apply, combiner: str
) -> Tensor | None:
    ids = (None, 0) if found.table is _ONE else _unfilled(found.ids, fill)
    if ids is None or not 0 <= ids[1] < found.table.height:
        return None
    indices, _, shape, _ = fill.operands
    count = p.to_sizes(shape)[0]
    bag = sparse_bag(
        count, Column(found.table, found.node, combiner), Entries(ids[0], indices, weights and weights[0])
    )
    default = found.table.row(ids[1]) * np.float32(weights[1] if weights else 1)
    return or_default(p.expand_dims(fill.outputs[2], 1), default, bag)


@rewrite(sparse_segment_reduce)
def combine_filled_rows(
    data: Tensor, indices: Tensor, segments: Tensor, *count: Tensor, combiner: str
) -> Tensor | None:
    """`segment_reduce(table[fill_empty_rows(ids)]) -> bags(table, ids)`."""
    found = _look_up_behind(p.gather(data, indices)) if data.ndim == 2 and indices.ndim == 1 else None
    if found is None or not same_shape(indices.shape, segments.shape):
        return None
    if (
        not count
        and (fill := _filling(segments))
        and (bag := _filled_bag(found, None, fill, combiner)) is not None
    ):
        return bag
    if is_constant(data) or len(found.table.shards) > 1:
        return None
    return sparse_segment_reduce(found.table.shards[0], found.ids, segments, *count, combiner=combiner)


@rewrite(segment_reduce)
def combine_weighted_rows(data: Tensor, segments: Tensor, *, combiner: str) -> Tensor | None:
    """`segment_sum(table[ids] * weights) -> bags(table, ids, weights)`.

    It also takes a sum of the weights, or of their squares.
    """
    fill = _filling(segments) if combiner == "sum" and data.dtype == float32 and data.ndim == 2 else None
    if fill is None:
        return None

    def weights_in(x: Tensor) -> tuple[Tensor, Any] | None:
        return _unfilled(unreshaped(x), fill) if x.ndim == 2 and same(x.shape[1], 1) else None

    ones = LookUp(_ONE, None, fill.node)
    if weights := weights_in(data):
        return _filled_bag(ones, weights, fill, "sum")
    product = made_by(data, p.multiply)
    for rows, factor in either_way(*product.operands) if product else ():
        if (weights := weights_in(factor)) and rows is factor:
            return _filled_bag(ones, (weights[0] * weights[0], weights[1] ** 2), fill, "sum")
        if weights and (found := _look_up_behind(rows)):
            return _filled_bag(found, weights, fill, "sum")
    return None


@rewrite(unsorted_segment_reduce)
def combine_pieces(data: Tensor, rows: Tensor, count: Tensor, *, combiner: str) -> Tensor | None:
    """`segment_sum(table[ids] * weights, indices[:, 0]) -> bags(table, ids, weights)`.

    A ragged tensor is summed in this way. For its mean, it is divided by such a sum of ones.
    """
    is_sum = combiner == "sum" and data.dtype == float32 and data.ndim == 2
    indices = pieces_with_rows(rows, count) if is_sum else None
    if indices is None or not same(data.shape[0], rows.shape[0]):
        return None
    size = p.to_size(count)
    if is_uniformly(data, 1):
        tallies = sparse_bag(size, Column(_ONE, current_trace().node), Entries(None, indices))
        return p.broadcast_to(tallies, (size, data.shape[1]))
    product = made_by(data, p.multiply)
    for vectors, factor in either_way(*product.operands) if product else [(data, None)]:
        is_weight = factor is None or same_shape(factor.shape, (*rows.shape, 1))
        if is_weight and same_shape(vectors.shape, data.shape) and (found := _look_up_behind(vectors)):
            weights = None if factor is None else p.squeeze(factor, 1)
            return sparse_bag(size, Column(found.table, found.node), Entries(found.ids, indices, weights))
    return None


@host(lambda indices, shape: Type(int64, (indices.shape[0], 1)))
def flat_places(indices: Array, shape: Array) -> Array:
    sizes = shape.tolist()
    return indices.dot([product(sizes[axis + 1 :]) for axis in range(len(sizes))])[:, None]


def _before_selection(entries: Entries, keep: Tensor, places: Tensor) -> tuple[Entries, Tensor] | None:
    """The ids and weights from before they were cut down to `places`, and the mask of those that count."""
    given = [entries.ids, entries.weights, keep]
    parts: Any = [None if x is None else selection(x) for x in given]
    if any(x is not None and not (part and part[1] is places) for x, part in zip(given, parts)):
        return None
    ids, weights, keep = (part and part[0] for part in parts)
    mask = masked_by(places)
    return Entries(ids, None, weights), mask if keep is None else mask & keep


def _step_back(count: Dim, entries: Entries, keep: Tensor) -> tuple[Entries, Tensor] | None:
    """The same bags in terms of earlier values, where the origin of the indices allows."""
    indices = entries.indices
    kept = selection(indices)
    if kept and kept[0].ndim == 2 and (earlier := _before_selection(entries, keep, kept[1])):
        return earlier[0]._replace(indices=kept[0]), earlier[1]
    if entries.ids is not None and fills_rows_evenly(indices, count):
        return entries._replace(indices=None), keep
    reshaped = made_by(indices, sparse_reshape)
    source, shape, new_shape = reshaped.operands if reshaped else (indices, None, None)
    if reshaped and not (holds_indices(source, shape) and same(count, p.to_sizes(new_shape)[0])):
        return None
    mask = masked_by(source) if made_by(source, p.argwhere) else None
    evenly = mask is not None and mask.ndim and (reshaped or same(mask.shape[0], count))
    if evenly and (earlier := _before_selection(entries, keep, source)):
        return earlier
    if reshaped and same(count, p.to_sizes(shape)[0]):
        return entries._replace(indices=source), keep
    if reshaped and same(count, product(p.to_sizes(shape))):
        return entries._replace(indices=flat_places(source, shape)), keep
    return None


def sparse_bag(count: Dim, column: Column, entries: Entries) -> Tensor:
    """A bag of a sparse tensor's entries, reaching back past the selections that made it.

    A negative id is an error. Without ids, each entry counts as id zero.
    """
    keep = None
    while entries.indices is not None and (earlier := _step_back(count, entries, keep)):
        entries, keep = earlier
    ids, indices, weights = entries
    if ids is None:
        ids = p.zeros(indices.shape[:1] if keep is None else keep.shape, int64)
    if keep is None or is_uniformly(keep, True):
        return _bag(count, column._replace(strict=True), Entries(ids, indices, weights))
    if range_given(ids, keep, True)[0] < 0:
        p.require(~keep | (ids >= 0), "an id is negative")
    skipped_anyway = range_given(ids, keep, False)[1] < 0
    return _bag(count, column, Entries(ids if skipped_anyway else p.where(keep, ids, -1), indices, weights))


def _where_false(condition: Tensor, x: Tensor, depth: int = 4) -> Tensor:
    """What `x` is where the condition is false."""
    source = x.producer if depth and not is_constant(x) else None
    if source is None or not isinstance(source.primitive, p.Elementwise):
        return x
    if source.primitive is or_default and source.operands[0] is condition:
        return source.operands[2]
    operands = [_where_false(condition, each, depth - 1) for each in source.operands]
    changed = any(new is not old for new, old in zip(operands, source.operands))
    return source.primitive(*operands, **source.params) if changed else x


@rewrite(p.where)
def zero_empty_rows(empty: Tensor, zero: Tensor, x: Tensor) -> Tensor | None:
    """`where(empty, 0, bags(fill_empty_rows(ids))) -> bags(ids)`.

    Filling the empty rows and then zeroing them is a bag that allows empty rows.
    """
    fill = made_by(unreshaped(empty), sparse_fill_empty_rows)
    if (
        fill is None
        or not is_uniformly(zero, 0)
        or not broadcasts_into(x, zero)
        or (plain := _where_false(empty, x)) is x
    ):
        return None
    return plain if x.producer.primitive is or_default else p.where(empty, zero, plain)


@rewrite(sparse_fill_empty_rows)
def count_to_find_empty_rows(indices: Tensor, values: Tensor, shape: Tensor, default: Tensor) -> Any:
    """`fill_empty_rows(ids).empty -> bags(ones) == 0`.

    Where only the flags of the empty rows are still used, a bag of ones gives them.
    """
    trace = current_trace()
    if (
        trace.wanted != [2]
        or indices.ndim != 2
        or not all(type(size) is int for size in (indices.shape[1], *shape.shape))
    ):
        return None
    tallies = sparse_bag(p.to_sizes(shape)[0], Column(_ONE, trace.node), Entries(None, indices))
    unused = trace.record(sparse_fill_empty_rows, (indices, values, shape, default), {})
    return *unused[:2], p.equal(tallies[:, 0], 0), unused[3]


@rewrite(p.reduce_sum)
def count_one_hots(x: Tensor, *, axes: tuple[int, ...]) -> Tensor | None:
    """`sum(one_hot(to_dense(ids)), 1) -> bags(identity, ids)`. An indicator column is written in this way."""
    ids = one_hot_ids(x) if x.dtype == float32 and axes == (1,) and x.ndim == 3 else None
    scattered = made_by(unreshaped(ids), place)
    if not scattered or not is_uniformly(scattered.operands[3], -1):
        return None
    size = x.shape[2]
    indices, shape, values, _ = scattered.operands
    if not same(p.to_sizes(shape)[0], x.shape[0]) or scattered.params["cuts"]:
        return None
    kept = values if value_range(values)[1] < size else p.where(values < size, values, -1)
    column = Column(OneHot(size), current_trace().node)
    if value_range(kept)[0] >= 0:
        return sparse_bag(x.shape[0], column, Entries(kept, indices))
    return _bag(x.shape[0], column, Entries(kept, indices))


@rewrite(dense_bincount)
def count_in_bags(ids: Tensor, size: Tensor, weights: Tensor, *, binary: bool) -> Tensor | None:
    """`bincount(ids) -> bags(identity, ids)`. Keras encodes categories in this way."""
    if ids.ndim != 2:
        return None
    return _counts(ids.shape[0], Entries(ids), size, weights, binary and not same(ids.shape[1], 1))


@rewrite(ragged_bincount)
def count_pieces(
    splits: Tensor, ids: Tensor, size: Tensor, weights: Tensor, *, binary: bool
) -> Tensor | None:
    """`ragged_bincount(ids) -> bags(identity, ids)`."""
    if (indices := pieces_with_splits(splits, ids)) is None:
        return None
    return _counts(splits.shape[0] - 1, Entries(ids, indices), size, weights, binary)


def _counts(rows: Dim, entries: Entries, size: Tensor, weights: Tensor, binary: bool) -> Tensor | None:
    if not is_constant(size) or size.ndim or not same(p.size_of(weights), 0):
        return None
    if weights.dtype != float32 or not 0 <= value_range(entries.ids)[1] < size:
        return None
    counts = _bag(rows, Column(OneHot(size.item()), current_trace().node, strict=True), entries)
    return p.minimum(counts, 1) if binary else counts


def _merged(parts: Sequence[Apply], offsets: Sequence[int], width: int) -> Tensor:
    columns = tuple(
        column._replace(offset=column.offset + offset)
        for part, offset in zip(parts, offsets)
        for column in part.params["columns"]
    )
    return bags(
        parts[0].operands[0], *(x for part in parts for x in part.operands[1:]), columns=columns, width=width
    )


@rewrite(p.concat_p)
def concat_bags(*parts: Tensor, axis: int) -> Tensor | None:
    """`concat(bags(a), bags(b)) -> bags(a, b)`. Neighbouring bags then write straight into one matrix."""
    sources = [made_by(unreshaped(part), bags) for part in parts]
    if not any(sources) or axis == 0 or not all(same(size, 1) for size in parts[0].shape[1:axis]):
        return None
    runs: list[list[Any]] = []
    for part, source in zip(parts, sources):
        whole = source is not None and same(part.shape[0], source.outputs[0].shape[0])
        if whole and runs and runs[-1][-1][1] and same_shape(part.shape[:1], runs[-1][-1][0].shape[:1]):
            runs[-1].append((part, source))
        else:
            runs.append([(part, source if whole else None)])
    if len(runs) == len(parts):
        return None
    pieces = []
    for run in runs:
        shape: Any = p.concat_p.infer(*(part for part, _ in run), axis=axis).shape
        if len(run) > 1:
            *offsets, width = np.cumsum([0, *(source.params["width"] for _, source in run)]).tolist()
            pieces.append(p.reshape(_merged([source for _, source in run], offsets, width), shape))
        else:
            pieces.append(run[0][0])
    return p.concat(pieces, axis)


@rewrite(p.add)
def add_bags(a: Tensor, b: Tensor) -> Tensor | None:
    """`bags(a) + bags(b) -> bags(a, b)`. A linear model's columns add up in place."""
    first, second = only_use_of(a, bags), only_use_of(b, bags)
    if first is None or second is None or not same_shape(a.shape, b.shape):
        return None
    if any(column.combiner != "sum" for column in second.params["columns"] + first.params["columns"]):
        return None
    return _merged([first, second], [0, 0], a.shape[1])

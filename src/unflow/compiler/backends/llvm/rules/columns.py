"""Feature columns: parsing them, many as one vector, crosses and embedding bags."""

from __future__ import annotations

import itertools
import math
from typing import Any

from unflow.compiler.backends.llvm.ir import BYTE, FLOAT, INT32, Number, Value, lanes_of
from unflow.compiler.backends.llvm.machine import Machine
from unflow.compiler.backends.llvm.rules.arithmetic import cast
from unflow.compiler.backends.llvm.rules.movement import is_short
from unflow.compiler.backends.llvm.rules.registry import rule
from unflow.compiler.backends.llvm.rules.strings import cut, end_to_end, scalar, total_length
from unflow.compiler.backends.llvm.tensors import Buffer, Index, LazyTensor, item, items
from unflow.dtypes import float32, int32, int64
from unflow.kernels import crosses as cross_kernels
from unflow.kernels import examples as wire
from unflow.kernels.bags import AHEAD, fill_bags
from unflow.kernels.strings.spans import length_of, span
from unflow.prims import bags, columns, crosses, examples, narrow_rows

rule(columns.join)(end_to_end)


@rule(columns.separate, when=lambda joined, lengths: is_short(lengths))
def separate(m: Machine, joined: LazyTensor, lengths: LazyTensor) -> list[LazyTensor]:
    whole, sizes = m.stored(joined), items(lengths)
    m.require_equal(sum(sizes), whole.size)
    return [whole.part(start, [size]) for start, size in zip(itertools.accumulate(sizes, initial=0), sizes)]


@rule(columns.spread)
def spread(m: Machine, values: LazyTensor, lengths: LazyTensor) -> LazyTensor:
    out = m.empty(m.fold(lambda at, total: [total + lengths[at]], [0], lengths.size), values.dtype)

    def fill(column: Number, start: Value) -> list[Value]:
        for at in m.count(end := start + lengths[column], start):
            out[at] = values[column]
        return [end]

    m.fold(fill, [0], lengths.size)
    return out


def _fill(m: Machine, count: LazyTensor, *entries: LazyTensor, layout: bags.BagColumns) -> list[LazyTensor]:
    [rows] = items(count)
    m.bound([rows, layout.total + 1])
    out, sources = m.zeros([(layout.total + 1) * rows], float32), m.empty([entries[0].size + AHEAD], int64)
    fault, *_ = m.run(fill_bags, rows, *entries, layout.plan, layout.addresses, sources, out)
    m.require_equal(fault, 0)
    if len(layout.pieces) == 1:
        return [out.with_shape([rows, layout.total])]
    return [out.part(start * rows, [rows, width]) for start, _, width in layout.pieces]


rule(bags.joined_bags, when=lambda *operands, layout: not layout.is_paged, uses_kernel=True)(_fill)


@rule(narrow_rows.gather_rows, when=lambda table, ids, precision: precision != narrow_rows.PAGED)
def gather_rows(m: Machine, table: Buffer, ids: LazyTensor, *, precision: str) -> LazyTensor:
    ids, width = m.stored(ids), narrow_rows.width_of(table, precision)
    for at in m.count(ids.size):
        m.require(m.within(item(ids.flat(), at), table.shape[0]))

    def bfloat16_at(address: Number, index: Number) -> Value:
        return m.change("bitcast", m.change("zext", m.load(address, index, "i16"), INT32) << 16, FLOAT)

    def number(id_: Value, place: Number) -> Value:
        row = table.address_of((id_, 0))
        if precision == narrow_rows.BFLOAT16:
            return bfloat16_at(row, place)
        return m.change("sitofp", m.load(row, place, BYTE), FLOAT) * bfloat16_at(row + width, 0)

    def element(index: Index) -> Value:
        id_, place = item(ids, index[:-1]), index[-1]
        return m.lane_by_lane(number, id_, place) if lanes_of(id_) > 1 else number(id_, place)

    return LazyTensor(float32, [*ids.shape, width], element, cost=3)


@rule(crosses.sparse_row_splits, dtypes={int64}, uses_kernel=True)
def row_splits(m: Machine, indices: LazyTensor, batch: LazyTensor) -> LazyTensor:
    [rows] = items(batch)
    m.require(rows >= 0)
    m.run(cross_kernels.row_splits, indices, out := m.empty([rows + 1], int64))
    return out


@rule(crosses.hashed_cross, when=lambda buckets, *parts, key: len(parts) > 0, uses_kernel=True)
def hashed_cross(m: Machine, buckets: LazyTensor, *parts: LazyTensor, key: int | None) -> list[LazyTensor]:
    ids, splits = parts[: len(parts) // 2], parts[len(parts) // 2 :]
    for each in splits:
        m.require_equal(each.size, splits[0].size)
    firsts = m.listed([0, *itertools.accumulate(each.size for each in ids)], int64, [len(ids) + 1])
    joined, table = (end_to_end(m, *(cast(m, x, dtype=int64) for x in each)) for each in (ids, splits))
    [count] = items(buckets)
    how = key is not None, key or 0, m.select(count > 0, count, 2**63 - 1)
    operands = joined, table.with_shape([len(ids), splits[0].size]), firsts, *how
    room, _ = m.run(cross_kernels.hash_crosses, *operands, m.empty([0], int64), m.empty([0, 2], int64))
    out, indices = m.empty([room], int64), m.empty([room, 2], int64)
    return [out, indices, scalar(m, m.run(cross_kernels.hash_crosses, *operands, out, indices)[1])]


def _locate(m: Machine, keys: examples.Keys, data: LazyTensor, messages: LazyTensor, field: int) -> Buffer:
    found = m.empty([keys.count, messages.size], int64)
    [malformed] = m.run(wire.locate, data, messages, field, *keys.index, found)
    m.require(malformed < 0)
    return found


def _decode(
    m: Machine, layout: examples.FeatureSlots, data: LazyTensor, found: Buffer, length: Number
) -> list[LazyTensor]:
    """Decode features from messages of `length` bytes. A value takes at least one, and a float four."""
    count, batch = found.shape
    spare = length if layout.varying else 0
    words = m.empty([layout.sizes[0] * batch + spare], int64)
    bits = m.empty([layout.sizes[1] * batch + (spare >> 2)], int32)
    indices = m.empty([spare if any(sparse for _, sparse in layout.varying) else 0, 2], int64)
    splits, summary = m.empty([count, batch + 1], int64), m.empty([3, count], int64)
    fault, *used = m.run(
        wire.decode, data, found, layout.plan, layout.defaults, words, bits, indices, splits, summary
    )
    m.require_equal(fault, 0)
    buffers = cut(words, used[0]), cut(bits, used[1]).part(0, [used[1]], float32)
    indices, out = cut(indices, used[2]), [data, summary.part(2 * count, [count])]
    starts: list[Number] = [0, 0]
    index_start: Number = 0
    for position, feature in enumerate(layout.features):
        is_float = feature.dtype == float32
        start = starts[is_float]
        if feature.shape is not None:
            out.append(buffers[is_float].part(start, [batch, *feature.shape]))
            starts[is_float] += batch * math.prod(feature.shape)
            continue
        starts[is_float] = summary[0, position]
        out.append(buffers[is_float].part(start, [size := starts[is_float] - start]))
        if feature.sparse:
            out.append(indices.part(2 * index_start, [size, 2]))
            index_start += size
        else:
            out.append(splits.part(position * (batch + 1), [batch + 1]))
    return out


@rule(examples.parse_examples)
def parse_examples(
    m: Machine, data: LazyTensor, messages: LazyTensor, *, layout: examples.FeatureSlots
) -> list[LazyTensor]:
    if len(layout.prefix):
        data = end_to_end(m, m.constant(layout.prefix), data)
        messages = m.map(lambda each: each + span(len(layout.prefix), 0), int64, messages)
    messages = m.stored(messages)
    return _decode(
        m, layout, data, _locate(m, layout.keys, data, messages, wire.FIELD_1), total_length(m, messages)
    )


@rule(examples.locate_lists)
def locate_lists(
    m: Machine, data: LazyTensor, messages: LazyTensor, *, keys: examples.Keys
) -> list[LazyTensor]:
    found = _locate(m, keys, data, messages, wire.FIELD_2)
    return [found.part(key * messages.size, messages.shape) for key in range(keys.count)]


@rule(examples.parse_steps)
def parse_steps(
    m: Machine, data: LazyTensor, lists: LazyTensor, *, layout: examples.FeatureSlots, required: bool
) -> list[LazyTensor]:
    def measure(at: Number, total: Value) -> list[Any]:
        missing = m.equal(where := lists[at], wire.MISSING)
        m.require(not required or ~missing)
        return [total + m.select(missing, 0, length_of(where))]

    [length] = m.fold(measure, [0], lists.size)
    steps, splits = m.empty([length >> 1], int64), m.empty([lists.size + 1], int64)
    [malformed] = m.run(wire.list_steps, data, lists, steps, splits)
    m.require(malformed < 0)
    found = steps.part(0, [1, splits[lists.size]])
    return [splits, *_decode(m, layout, data, found, length)[2:]]

"""Attention. Each task takes a block of one head's queries, whose scores never leave the cache."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from unflow import prims as p
from unflow.compiler.backends.llvm.ir import BYTE, FLOAT, INT32, Number, Value
from unflow.compiler.backends.llvm.rules import products
from unflow.compiler.backends.llvm.rules.movement import transpose
from unflow.compiler.backends.llvm.tensors import Buffer, Index, LazyTensor
from unflow.compiler.backends.llvm.tiled import narrow, narrow_heads
from unflow.compiler.backends.llvm.tiled.kernels import LINE
from unflow.compiler.backends.llvm.tiled.machine import TiledMachine, Tiles, Visit
from unflow.compiler.backends.llvm.tiled.multiplying import multiply_block
from unflow.compiler.backends.llvm.tiled.narrow import Grid, NarrowMatrices
from unflow.compiler.backends.llvm.tiled.packing import Rows, pack
from unflow.compiler.backends.llvm.tiled.rules.rows import exponentials, filled
from unflow.compiler.backends.llvm.tiled.rules.table import rule
from unflow.compiler.backends.precision import INT8, STEPS
from unflow.dtypes import float32
from unflow.ir.values import Tensor
from unflow.kernels import formulas
from unflow.prims import fused
from unflow.prims.fused import Steps

_CACHED_SCORES = 96 << 10
_MOST_QUERIES = 48
_LEAST_NARROW_DEPTH = 24
_LINE_FLOATS = LINE // float32.itemsize


def can_be_narrow(
    query: Tensor, key: Tensor, value: Tensor, *others: Tensor, after: Steps, **params: Any
) -> bool:
    """The weights must stay between 0 and 1."""
    return not after and all(
        type(x.shape[3]) is int and x.shape[3] >= _LEAST_NARROW_DEPTH for x in (key, value)
    )


def _as_function(
    m: TiledMachine, steps: Steps, shape: Index, others: list[LazyTensor]
) -> Callable[[Value, Index], Value]:
    """An attention's elementwise steps, as a function of a vector of scores and its index."""
    given: list[Value] = []
    formula = products.with_steps(m, steps, LazyTensor(float32, shape, lambda index: given[0]), others)

    def result(scores: Value, index: Index) -> Value:
        given[:] = [scores]
        return formula[index]

    return result


@rule(fused.attention, dtypes=p.FLOAT32)
def attention(
    m: TiledMachine,
    query: LazyTensor,
    key: LazyTensor,
    value: LazyTensor,
    *others: LazyTensor,
    scale: float,
    before: Steps,
    after: Steps,
    precision: str = "",
) -> LazyTensor:
    steps, depth, width = key.shape[1], query.shape[3], value.shape[3]
    batch, heads, queries = m.common_shape(
        [query.shape[0], query.shape[2], query.shape[1]],
        *([x.shape[0], x.shape[2], 1] for x in (key, value)),
        *(x.shape[:3] for x in others),
    )
    m.require_equal(key.shape[3], depth)
    m.require_equal(value.shape[1], steps)
    query = m.stretched(query, [batch, queries, heads, depth])
    key, value = (m.stretched(x, [batch, x.shape[1], heads, x.shape[3]]) for x in (key, value))
    shape = [batch, heads, queries, steps]
    masks = [m.stretched(x, shape) for x in others]
    score, weight = (_as_function(m, each, shape, masks) for each in (before, after))
    if narrow_heads.suits(m, queries, steps, depth, width):
        operands = (m.stored(x) if x.cost else x for x in (query, key, value))
        query, key, value = operands
        return narrow_heads.attention(
            m, query, key, value, lambda x, at: score(x * scale, at), weight if after else None
        )
    stored_query = m.stored(query)
    keys, values = (
        narrow.narrow_matrices(m, precision, x) if precision else NarrowMatrices(pack(m, x), None)
        for x in (transpose(m, key, perm=(0, 2, 3, 1)), transpose(m, value, perm=(0, 2, 1, 3)))
    )
    step = math.lcm(keys.packed.tile.rows, values.packed.tile.rows)
    height = m.larger(m.quotient(m.smaller(m.quotient(_CACHED_SCORES, steps), _MOST_QUERIES), step), 1) * step
    strides = [x.packed.count * x.packed.tile.width + m.lanes for x in (keys, values)]
    words, weight_words = (m.ceiling(size, narrow.TERMS.get(precision, 1)) for size in (depth, steps))
    strides += [words + 2 if precision else 0, 1]

    def produce(visit: Visit) -> None:
        rooms = [m.for_each_thread(height * stride) for stride in strides]
        for thread, row, head, block in m.tasks(batch, heads, m.ceiling(queries, height)):
            scores, out, encoded, totals = (
                room(thread).with_shape([height, n]) for room, n in zip(rooms, strides)
            )
            top, matrix = block * height, row * heads + head
            count = m.smaller(queries - top, height)
            left = Rows(stored_query.address_of([row, top, head, 0]), heads * depth, count, depth)
            if precision:
                for at, channel in m.each([count, m.ceiling(depth, _LINE_FLOATS)]):  # The rows lie far apart.
                    m.prefetch(stored_query.address_of([row, top + at, head, channel * _LINE_FLOATS]))
                for at in m.count(count):
                    floats = m.at(stored_query.address_of([row, top + at, head, 0]), [depth])
                    narrow.encode_row(m, precision, encoded.part(at * strides[2], [strides[2]]), floats)
                left = Rows(encoded.address, strides[2], count, words)
            multiply_block(m, scores, left, keys.packed, matrix, (0, keys.packed.count))
            for at in m.count(count):
                line, index = scores.part(at * strides[0], [strides[0]]), [row, head, top + at]
                grid = Grid(encoded[at, words] * scale, encoded[at, words + 1]) if keys.columns else None

                def scaled(place: Number) -> Value:
                    x = keys.decoded(line[place], grid, matrix, place) if grid else line[place] * scale  # noqa: B023
                    return score(x, [*index, place])  # noqa: B023

                peak = filled(m, line, steps, scaled)
                total = (
                    _narrow_weights(m, precision, line, steps, peak)
                    if precision
                    else exponentials(m, line, steps, peak)
                )
                totals[at, 0] = 1 if after else total  # Otherwise the results are divided, which are fewer.
                for place in m.chunks(steps, m.lanes) if after else ():
                    line[place] = weight(line[place] * (1 / total), [*index, place])
            left = Rows(scores.address, strides[0], count, weight_words)
            multiply_block(m, out, left, values.packed, matrix, (0, values.packed.count))
            for at in m.count(count):
                share = m.select(m.value(steps) > 0, 1 / totals[at, 0], m.value(0, FLOAT))
                grid = Grid(share, m.value(narrow.lowest_byte(), FLOAT)) if values.columns else None
                for columns in m.chunks(width, m.lanes):
                    x = out[at, columns]
                    visit(
                        [row, top + at, head, columns],
                        values.decoded(x, grid, matrix, columns) if grid else x * share,
                    )

    return Tiles([batch, queries, heads, width], produce)


def _narrow_weights(m: TiledMachine, precision: str, line: Buffer, steps: Number, peak: Value) -> Value:
    """As `exponentials`, for weights that are encoded where their scores were. Their scale is arbitrary.

    Bytes are dithered: each lane rounds up from another fraction, so that many weights of less than a step
    keep their share.
    """
    fractions = m.vector([((lane * 7 % m.lanes) + 0.5) / m.lanes - 0.5 for lane in range(m.lanes)], FLOAT)
    rounder = formulas.ROUNDER + narrow.lowest_byte()

    def encode(at: Number, total: Value) -> list[Value]:
        place = m.ramp(at, m.lanes)
        weight = formulas.rough_exp_of_nonpositive(line[place] - peak)
        if precision != INT8:
            m.store(narrow.encoded(m, weight, None), line.address, place)
            return [total + weight]
        rounded = m.intrinsic("fmuladd", weight, float(STEPS), fractions) + rounder
        m.store(m.change("trunc", m.change("bitcast", rounded, INT32), BYTE), line.address, place)
        return [total + (rounded - rounder)]

    return m.across_lanes(m.fold(encode, [m.value(0, FLOAT, m.lanes)], steps, 0, m.lanes)[0])

"""Attention with heads of a few channels, as in rankers. Each lane of a vector takes one query.

Nothing is packed, and the softmax combines no lanes. With so little arithmetic, those would cost most.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from unflow.compiler.backends.llvm.ir import FLOAT, Number, Value
from unflow.compiler.backends.llvm.jit import vector_unit
from unflow.compiler.backends.llvm.tensors import Buffer, Index, LazyTensor
from unflow.compiler.backends.llvm.tiled.machine import TiledMachine, Tiles, Visit
from unflow.kernels import formulas

_MOST_CHANNELS = 16
"""A query, and then a result, stays in this many registers."""
_MOST_KEYS, _MOST_KEYS_WITH_SPILLS = 512, 48
"""The second holds where the channels take more than half of the registers."""
_SCORES_A_TASK = 2**13

Step = Callable[[Value, Index], Value]
"""Gives what becomes of a vector of scores, at an index in [batch, heads, queries, keys]."""


def suits(m: TiledMachine, queries: Number, keys: Number, *channels: Number) -> bool:
    if any(type(size) is not int for size in (queries, keys, *channels)):
        return False
    most_keys = _MOST_KEYS if 2 * max(channels) <= vector_unit().registers else _MOST_KEYS_WITH_SPILLS
    return 2 * queries > m.lanes and 0 < keys <= most_keys and all(0 < n <= _MOST_CHANNELS for n in channels)


def attention(
    m: TiledMachine, query: LazyTensor, key: LazyTensor, value: LazyTensor, score: Step, weight: Step | None
) -> Tiles:
    """The operands agree in batch and heads. `score` comes before the softmax, and `weight` after it."""
    (batch, queries, heads, depth), keys, width = query.shape, key.shape[1], value.shape[3]
    lanes, zeros = m.ramp(0, m.lanes), m.value(0, FLOAT, m.lanes)

    def attend(row: Number, head: Number, own: Value, scores: Buffer) -> list[Value]:
        """For each channel, a vector with the result of each of the queries `own`."""
        channels = [query[row, own, head, at] for at in range(depth)]

        def add_score(at: Number, peak: Value) -> list[Value]:
            total = zeros
            for channel, x in enumerate(channels):
                total = m.intrinsic("fmuladd", x, key[row, at, head, channel], total)
            scores[at, lanes] = found = score(total, [row, head, own, at])
            return [m.larger(found, peak)]

        def add_weight(at: Number, total: Value) -> list[Value]:
            scores[at, lanes] = found = formulas.exp_of_nonpositive(scores[at, lanes] - peak)
            return [total + found]

        def add_value(at: Number, *totals: Value) -> list[Value]:
            found = weight(scores[at, lanes] * share, [row, head, own, at]) if weight else scores[at, lanes]
            return [m.intrinsic("fmuladd", found, value[row, at, head, n], x) for n, x in enumerate(totals)]

        [peak] = m.fold(add_score, [m.value(-math.inf, FLOAT, m.lanes)], keys)
        share = 1 / m.fold(add_weight, [zeros], keys)[0]
        totals = m.fold(add_value, [zeros] * width, keys)
        return totals if weight else [x * share for x in totals]

    def produce(visit: Visit) -> None:
        rooms = [m.for_each_thread(size * m.lanes) for size in (keys, width)]
        blocks = [batch, heads, m.ceiling(queries, m.lanes)]
        count = math.prod(blocks)
        tasks = m.ceiling(count, max(_SCORES_A_TASK // (keys * m.lanes), 1))
        for thread, task in m.tasks(tasks):
            scores, out = (room(thread).with_shape([n, m.lanes]) for room, n in zip(rooms, (keys, width)))
            first, last = m.part_of(count, tasks, task)
            for position in m.count(last, first):
                row, head, block = m.unflattened(position, blocks)
                top = block * m.lanes
                own = m.smaller(m.ramp(top, m.lanes), queries - 1)  # Spare lanes repeat the last query.
                for channel, result in enumerate(attend(row, head, own, scores)):
                    out[channel, lanes] = result
                for at in m.count(m.smaller(queries - top, m.lanes)):
                    for columns in m.chunks(width, m.lanes):
                        visit([row, top + at, head, columns], out[columns, at])

    return Tiles([batch, queries, heads, width], produce)

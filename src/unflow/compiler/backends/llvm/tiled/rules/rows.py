"""Steps that make several passes over each row, which stays in the cache meanwhile."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator

from unflow import prims as p
from unflow.compiler.backends.llvm.elementary import log as logarithm
from unflow.compiler.backends.llvm.ir import FLOAT, Number, Value
from unflow.compiler.backends.llvm.rules.arithmetic import converted
from unflow.compiler.backends.llvm.tensors import Buffer, Index, LazyTensor
from unflow.compiler.backends.llvm.tiled.machine import TiledMachine, Tiles, Visit
from unflow.compiler.backends.llvm.tiled.rules.table import rule
from unflow.kernels import formulas
from unflow.prims import fused

_PASSES, _EXP_STEPS = 2, 4
"""The work of an element of a long row, and of a short one, in cheap steps."""
_BLOCK = 2**12
"""Elements are summed in blocks of this many, so that long sums stay accurate."""


def _sum(m: TiledMachine, width: Number, term: Callable[[Number], Value]) -> Value:
    """The sum of `term(ramp)` over whole vectors, to the end of the one that holds the last element."""
    zeros = m.value(0, FLOAT, m.lanes)

    def add_block(start: Number, total: Value) -> list[Value]:
        stop = m.smaller(start + _BLOCK, width)
        [block] = m.fold(lambda at, held: [held + term(m.ramp(at, m.lanes))], [zeros], stop, start, m.lanes)
        return [total + block]

    return m.across_lanes(m.fold(add_block, [zeros], width, 0, _BLOCK)[0])


def filled(m: TiledMachine, line: Buffer, width: Number, element: Callable[[Number], Value]) -> Value:
    """Fill a row, and one more vector with minus infinity. It gives the greatest element."""

    def fill(at: Number, peaks: Value) -> list[Value]:
        line[m.ramp(at, m.lanes)] = x = element(m.ramp(at, m.lanes))
        return [m.larger(x, peaks)]

    whole = width & -m.lanes
    [peaks] = m.fold(fill, [m.value(-math.inf, FLOAT, m.lanes)], whole, 0, m.lanes)
    for at in m.chunks(width - whole, m.lanes):
        line[at + whole] = element(at + whole)
    line[m.ramp(width, m.lanes)] = -math.inf
    return m.across_lanes(m.larger(line[m.ramp(whole, m.lanes)], peaks), m.larger)


def exponentials(m: TiledMachine, line: Buffer, width: Number, peak: Value) -> Value:
    """Replace a row that has been `filled` by `exp(row - peak)`, and give the sum."""

    def weight(at: Number) -> Value:
        line[at] = result = formulas.exp_of_nonpositive(line[at] - peak)
        return result

    return _sum(m, width, weight)


def _lines(m: TiledMachine, x: LazyTensor) -> Iterator[tuple[Index, Buffer]]:
    """Each row's index, and room for it and one more vector."""
    return m.each_with_room(x.shape[:-1], _PASSES * x.shape[-1], x.shape[-1] + m.lanes, x.dtype)


def _softmax_of_short_rows(m: TiledMachine, x: LazyTensor, log: bool) -> LazyTensor:
    """Each lane takes a row of its own."""
    rows = m.stored(x).with_shape([math.prod(x.shape[:-1]), width := x.shape[-1]])
    out = m.empty(rows.shape, x.dtype)
    for [row] in m.each_apart(rows.shape[:1], m.lanes, _EXP_STEPS * width):
        given = [rows[row, column] for column in range(width)]
        peak = functools.reduce(m.larger, given)
        weights = [formulas.exp_of_nonpositive(each - peak) for each in given]
        total = functools.reduce(operator.add, weights)
        for column, (each, weight) in enumerate(zip(given, weights)):
            result = each - peak - logarithm(m, total) if log else weight * (1 / total)
            for lane in range(result.lanes):
                place = row.first + lane if result.lanes > 1 else row
                out[place, column] = m.shuffle(result, [lane]) if result.lanes > 1 else result
    return out.with_shape(x.shape)


@rule(p.softmax, dtypes=p.FLOAT32, when=lambda x, *, log: x.ndim > 0)
def softmax(m: TiledMachine, x: LazyTensor, *, log: bool) -> LazyTensor:
    if type(width := x.shape[-1]) is int and 0 < width < m.lanes:
        return _softmax_of_short_rows(m, x, log)

    def produce(visit: Visit) -> None:
        for index, line in _lines(m, x):
            peak = filled(m, line, x.shape[-1], lambda at, index=index: x[*index, at])  # type: ignore[misc]
            total = exponentials(m, line, x.shape[-1], peak)
            for at in m.chunks(x.shape[-1], m.lanes):
                visit(
                    [*index, at],
                    x[*index, at] - peak - logarithm(m, total) if log else line[at] * (1 / total),
                )

    return Tiles(x.shape, produce)


@rule(fused.layer_norm, dtypes=p.FLOAT32)
def layer_norm(
    m: TiledMachine, x: LazyTensor, scale: LazyTensor, shift: LazyTensor, *, epsilon: float
) -> LazyTensor:
    width = x.shape[-1]
    scale, shift, count = (
        m.stretched(scale, [width]),
        m.stretched(shift, [width]),
        converted(m, m.value(width), FLOAT),
    )

    def produce(visit: Visit) -> None:
        for index, line in _lines(m, x):
            for at in m.chunks(width, m.lanes):
                line[at] = x[*index, at]
            line[m.ramp(width, m.lanes)] = 0
            mean = _sum(m, width, line.__getitem__) / count
            line[m.ramp(width, m.lanes)] = mean

            def square(at: Number, line: Buffer = line, mean: Value = mean) -> Value:
                return (centred := line[at] - mean) * centred

            factor = 1 / m.intrinsic("sqrt", _sum(m, width, square) / count + epsilon)
            for at in m.chunks(width, m.lanes):
                visit([*index, at], (line[at] - mean) * factor * scale[at] + shift[at])

    return Tiles(x.shape, produce)

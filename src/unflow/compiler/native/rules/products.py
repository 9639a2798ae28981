"""Matrix products, for sizes at which a call into ONNX Runtime would take longer than the work."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from unflow.compiler.native.grids import Buffer, Grid, Index, flat, is_one
from unflow.compiler.native.ir import FLOAT, Code, Number, Value
from unflow.compiler.native.jit import Library, register_lanes
from unflow.compiler.native.machine import Machine
from unflow.compiler.native.rules.movement import reshaped, transpose
from unflow.compiler.native.rules.reductions import of_rows, reduce_sum, softmax
from unflow.compiler.native.rules.registry import rule
from unflow.core import prims as p
from unflow.core.prims import fused
from unflow.dtypes import float32, int64

_ROWS, _SUMS = 4, 8
"""Eight sums of a vector each keep two multipliers busy, and fit the registers with their operands."""
_MOST_LANES = 64
"""LLVM splits a wider vector badly, unless its width is a power of two."""
_NARROW = 64
"""On narrower matrices, the runtime gains less."""


@functools.lru_cache(256)
def _multiplier(static_width: int | None) -> Library:
    """`multiply(out, a, b, bias, height, depth, width)`, which all products of one width share."""
    code = Code("multiply", 7)
    code.next_part()
    out, a, b, bias, height, depth, given_width = code.params
    width: Number = static_width or given_width

    def step(top: Number, columns: Number, at: Value, *totals: Value) -> list[Value]:
        weights = code.load(b, at * width + columns, FLOAT)
        factors = (code.load(a, (top + row) * depth + at, FLOAT) for row in range(len(totals)))
        return [code.intrinsic("fmuladd", factor, weights, total) for factor, total in zip(factors, totals)]

    blocked = height & -_ROWS
    for start, stop, count in ((0, blocked, _ROWS), (blocked, height, 1)):
        for top in code.count(stop, start, count):
            for columns in code.chunks(width, min(register_lanes() * _SUMS // count, _MOST_LANES)):
                first = [code.load(bias, columns, FLOAT)] * count
                for row, total in enumerate(code.fold(functools.partial(step, top, columns), first, depth)):
                    code.store(total, out, (top + row) * width + columns)
    code.give(0)
    return Library(code)


def multiply_into(m: Machine, out: Buffer, a: Buffer, b: Buffer, bias: Buffer) -> None:
    """Of matrices."""
    depth, width = b.shape
    m.kept.append(library := _multiplier(width if type(width) is int else None))
    m.call(library.address("multiply"), *(x.address for x in (out, a, b, bias)), a.shape[0], depth, width)


def _matrices(m: Machine, x: Buffer, leading: Index) -> Callable[[Index], Buffer]:
    """A function to the matrix at an index of the leading axes, broadcast."""
    size, order = (
        math.prod(x.shape[-2:]),
        Grid(int64, x.shape[:-2], lambda index: m.value(flat(index, x.shape[:-2]))),
    )
    places = m.stretched(order, leading)
    return lambda index: x.part(places[index] * size, x.shape[-2:])


@rule(p.matmul, p.affine, dtypes=p.FLOAT32, when=lambda a, b, *bias: b.ndim >= 2)
def product(m: Machine, a: Grid, b: Grid, bias: Grid | None = None) -> Grid:
    depth, width = b.shape[-2:]
    m.require_equal(a.shape[-1], depth)
    if is_one(width):
        row = reshaped(m, b, [*b.shape[:-2], 1, depth])
        dots = of_rows(m, reduce_sum, m.map(lambda x, y: x * y, float32, a, row))
        return dots if bias is None else m.map(lambda x, y: x + y, float32, dots, bias)
    a, b = m.stored(a), m.stored(b)
    bias = m.zeros([width], float32) if bias is None else m.stored(bias)
    leading = m.common_shape(a.shape[:-2], b.shape[:-2])
    out = m.empty([*leading, *a.shape[-2:-1], width], float32)
    is_narrow = any(type(size) is int and size < _NARROW for size in (depth, width))
    m.work.append(out.size * (depth >> 2 if is_narrow else depth))
    if b.ndim == 2:
        multiply_into(m, out, a.with_shape([math.prod(a.shape[:-1]), depth]), b, bias)
        return out
    pickers = [_matrices(m, x, leading) for x in (out, a, b)]
    for index in m.each(leading):
        target, left, right = (pick(index) for pick in pickers)
        multiply_into(m, target, left, right, bias)
    return out


@rule(fused.attention, dtypes=p.FLOAT32)
def attention(m: Machine, query: Grid, key: Grid, value: Grid, *bias: Grid, scale: float) -> Grid:
    by_head = 0, 2, 1, 3
    scores = product(m, transpose(m, query, perm=by_head), transpose(m, key, perm=(0, 2, 3, 1)))
    weights = softmax(m, m.map(lambda x, *shift: sum(shift, x * scale), float32, scores, *bias), log=False)
    return transpose(m, product(m, weights, transpose(m, value, perm=by_head)), perm=by_head)

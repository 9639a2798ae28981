"""Matrix products, for sizes at which a call into ONNX Runtime would take longer than the work."""

from __future__ import annotations

import math
from collections.abc import Sequence

from unflow.compiler.native import ir
from unflow.compiler.native.grids import Buffer, Grid, Index, is_one
from unflow.compiler.native.ir import Number, Value
from unflow.compiler.native.machine import LANES, Machine
from unflow.compiler.native.rules.movement import reshaped, transpose
from unflow.compiler.native.rules.reductions import reduce_sum, softmax
from unflow.compiler.native.rules.registry import rule
from unflow.core import prims as p
from unflow.core.prims import fused
from unflow.dtypes import float32

_ROWS, _SUMS = 4, 8
"""Eight sums of a vector each keep two multipliers busy, and fit the registers with their operands."""
_NARROW = 64
"""On narrower matrices, the runtime gains less."""


def multiply_into(m: Machine, out: Buffer, a: Grid, b: Grid, bias: Grid | None = None) -> None:
    """The operands have the result's leading axes."""
    *leading, height, width = out.shape
    blocked = height & -_ROWS
    for outer in m.each(leading):
        for start, stop, count in ((0, blocked, _ROWS), (blocked, height, 1)):
            for top in m.count(stop, start, count):
                for columns in m.chunks(width, LANES * _SUMS // count):
                    rows = [(*outer, top + row) for row in range(count)]
                    first = m.value(0 if bias is None else bias[columns], ir.FLOAT, ir.lanes_of(columns))
                    for row, total in zip(rows, _sums(m, a, rows, b, outer, columns, first)):
                        out[*row, columns] = total


def _sums(
    m: Machine, a: Grid, rows: Sequence[Index], b: Grid, outer: Index, columns: Number, first: Value
) -> list[Value]:
    def step(at: Number, *totals: Value) -> list[Value]:
        weights = b[*outer, at, columns]
        return [m.intrinsic("fmuladd", a[*row, at], weights, total) for row, total in zip(rows, totals)]

    return m.fold(step, [first] * len(rows), a.shape[-1])


@rule(p.matmul, p.affine, dtypes=p.FLOAT32, when=lambda a, b, *bias: b.ndim >= 2)
def product(m: Machine, a: Grid, b: Grid, bias: Grid | None = None) -> Grid:
    depth, width = b.shape[-2:]
    m.require_equal(a.shape[-1], depth)
    if b.ndim == 2 and is_one(width):
        dots = reduce_sum(
            m, m.map(lambda x, y: x * y, float32, a, reshaped(m, b, [depth])), axes=[a.ndim - 1]
        )
        dots = reshaped(m, dots, [*a.shape[:-1], 1])
        return dots if bias is None else m.map(lambda x, y: x + y, float32, dots, bias)
    a, b = m.stored(a), m.stored(b)
    leading = m.common_shape(a.shape[:-2], b.shape[:-2])
    out = m.empty([*leading, *a.shape[-2:-1], width], float32)
    is_narrow = any(type(size) is int and size < _NARROW for size in (depth, width))
    m.work.append(out.size * (depth >> 2 if is_narrow else depth))
    if b.ndim == 2:
        height = math.prod(a.shape[:-1])
        multiply_into(m, out.with_shape([height, width]), a.with_shape([height, depth]), b, bias)
    else:
        multiply_into(m, out, *(m.stretched(x, [*leading, *x.shape[-2:]]) for x in (a, b)))
    return out


@rule(fused.attention, dtypes=p.FLOAT32)
def attention(m: Machine, query: Grid, key: Grid, value: Grid, *bias: Grid, scale: float) -> Grid:
    by_head = 0, 2, 1, 3
    scores = product(m, transpose(m, query, perm=by_head), transpose(m, key, perm=(0, 2, 3, 1)))
    weights = softmax(m, m.map(lambda x, *shift: sum(shift, x * scale), float32, scores, *bias), log=False)
    return transpose(m, product(m, weights, transpose(m, value, perm=by_head)), perm=by_head)

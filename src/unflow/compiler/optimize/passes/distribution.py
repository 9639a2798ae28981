"""Distributes a dense layer over the concat that feeds it, where that saves arithmetic.

A part that is the same for many rows or positions is multiplied once, and an image before it is enlarged.
One-hot parts, and counts of ids, pick rows of the weights. It is a pass so that the layer has first taken in
its bias and its batch norm.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from unflow import prims as p
from unflow.compiler.optimize.folding import Affine
from unflow.compiler.optimize.registry import broadcasts_into, made_by
from unflow.compiler.optimize.retrace import Retracer
from unflow.compiler.optimize.rules.linear import one_hot_ids
from unflow.dtypes import Array
from unflow.ir.sizes import at_most, same, same_shape
from unflow.ir.trace import Rewrites
from unflow.ir.values import Apply, Block, Tensor, is_staged, is_typed
from unflow.prims.bags import Column, EmbeddingTable, OneHot, bags, entries_of
from unflow.prims.resize import resize

_LEAST_WIDTH = 12
"""Fewer inputs are multiplied as fast as their result is added to the others'."""
_LEAST_REUSE = 3


def distribute_products(block: Block, rewrites: Rewrites) -> Block:
    """`concat([a, b]) @ w -> a @ w[:n] + b @ w[n:]`, where `a` repeats rows, or is one-hot or counts."""
    gains = any(_gaining_layer(apply, apply.operands) for apply in block.walk())
    return _Distributor(block, rewrites).result() if gains else block


def _gaining_layer(apply: Apply, operands: Sequence[Tensor]) -> tuple[Tensor, Array, Array] | None:
    """The input, the matrix and the bias of a dense layer or a pointwise convolution that gains."""
    if apply.primitive not in (p.affine, p.conv) or any(map(is_staged, operands[1:])):
        return None
    x, w, *bias = operands
    if apply.primitive is p.conv:
        is_pointwise = {*w.shape[:-2], *apply.params["strides"]} == {1} and not np.any(apply.params["pads"])
        if not (is_pointwise and is_typed(x) and same(x.shape[-1], w.shape[-2])):
            return None
    layer = x, w.reshape(w.shape[-2:]), bias[0] if bias else np.zeros(w.shape[-1], w.dtype)
    return layer if _gains(*layer) else None


def _parts(x: Tensor) -> Sequence[Tensor]:
    """The parts of the last axis, if their sizes are known and are proven to agree."""
    joined = made_by(x, p.concat_p)
    parts = joined.operands if joined and joined.params["axis"] == x.ndim - 1 else [x]
    fit = all(type(part.shape[-1]) is int and same_shape(part.shape[:-1], x.shape[:-1]) for part in parts)
    return parts if fit else []


def _gains(x: Tensor, w: Array, bias: Array) -> bool:
    parts = _parts(x) if is_typed(x) and x.dtype in p.FLOATS and w.size else []
    return any(map(_is_cheaper_alone, parts)) and Affine(w, bias).can_be_split()


def _is_cheaper_alone(x: Tensor) -> bool:
    if x.shape[-1] < _LEAST_WIDTH:
        return False
    if counted := made_by(x, bags):
        return any(map(_is_wide_one_hot, counted.params["columns"]))
    return _repeated(x) is not None or one_hot_ids(x) is not None or _spread_from_few(x) is not None


def _repeated(x: Tensor) -> Tensor | None:
    """The rows of which `x` is a broadcast."""
    source = spread.operands[0] if (spread := made_by(x, p.broadcast_p)) else None
    if source is None or not source.ndim or not same(source.shape[-1], x.shape[-1]):
        return None
    return source if broadcasts_into(x, source) else None


def _spread_from_few(x: Tensor) -> Apply | None:
    """What makes the rows of `x` from fewer computed ones: a resize, or a gather as of nodes by edges."""
    if not (spread := made_by(x, p.gather_p, resize)):
        return None
    source = spread.operands[0]
    takes_rows = spread.primitive is resize or spread.params["axis"] < source.ndim - 1
    is_fewer = at_most(_LEAST_REUSE * math.prod(source.shape), math.prod(x.shape))
    return spread if is_staged(source) and source.dtype == x.dtype and takes_rows and is_fewer else None


def _is_wide_one_hot(column: Column) -> bool:
    return (
        isinstance(column.table, OneHot) and column.table.width >= _LEAST_WIDTH and column.combiner == "sum"
    )


class _Distributor(Retracer):
    def emit(self, apply: Apply, operands: list[Tensor]) -> Sequence[Tensor]:
        if not (layer := _gaining_layer(apply, operands)):
            return super().emit(apply, operands)
        x, w, bias = layer
        parts, zeros = _parts(x), np.zeros_like(bias)
        terms: list[Tensor] = []
        dense: list[tuple[Tensor, Array]] = []
        for part, rows in zip(
            parts, np.split(w, list(itertools.accumulate(each.shape[-1] for each in parts)))
        ):
            if not _is_cheaper_alone(part):
                dense.append((part, rows))
            elif counted := made_by(part, bags):
                terms.append(_picked_rows(counted, rows))
                dense += _other_bags(counted, rows)
            elif spread := _spread_from_few(part):
                source, how = spread.operands
                terms.append(spread.primitive(p.affine(source, rows, zeros), how, **spread.params))
            else:
                source = _repeated(part)
                terms.append(p.affine(part if source is None else source, rows, zeros))
        total = functools.reduce(p.add, terms)
        if not dense:
            return [p.broadcast_to(total + bias, (*x.shape[:-1], len(bias)))]
        rest = p.concat([part for part, _ in dense], -1)
        return [p.affine(rest, np.concatenate([rows for _, rows in dense]), bias) + total]


def _picked_rows(counted: Apply, w: Array) -> Tensor:
    """The product of the one-hot columns with `w`, as sums of its rows."""
    columns = {
        at: column._replace(table=EmbeddingTable([w[_span(column)]]), offset=0)
        for at, column in enumerate(counted.params["columns"])
        if _is_wide_one_hot(column)
    }
    return _with_columns(counted, columns, w.shape[1])


def _other_bags(counted: Apply, w: Array) -> list[tuple[Tensor, Array]]:
    """The bags of the other columns, if any, with the gaps closed, and their rows of `w`."""
    others = {
        at: column for at, column in enumerate(counted.params["columns"]) if not _is_wide_one_hot(column)
    }
    used = np.zeros(len(w), bool)
    for column in others.values():
        used[_span(column)] = True
    columns = {at: each._replace(offset=int(used[: each.offset].sum())) for at, each in others.items()}
    return [(_with_columns(counted, columns, int(used.sum())), w[used])] if columns else []


def _span(column: Column) -> slice:
    return slice(column.offset, column.offset + column.table.width)


def _with_columns(counted: Apply, columns: dict[int, Column], width: int) -> Tensor:
    """Bags of the entries of some of its columns, which `columns` replaces by position."""
    count, *operands = counted.operands
    entries = entries_of(counted.params["columns"], operands)
    kept = (x for at in columns for x in entries[at] if x is not None)
    return bags(count, *kept, columns=tuple(columns.values()), width=width)

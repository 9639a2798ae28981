"""XLA's rules for primitives that take indices. XLA clamps those, so each rule checks its own."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from unflow import prims as p
from unflow.compiler.backends.xla.lowering import Lowering
from unflow.compiler.backends.xla.table import NUMBERS, RESULT, Groups, Place, Value, masking, rule
from unflow.dtypes import Array, float32, int64
from unflow.ir.values import Apply, Tensor
from unflow.ops import scatter, segments
from unflow.prims.bags import Column, EmbeddingTable, OneHot, bags, entries_of


def _is_within(indices: Value, size: Any) -> Value:
    return (indices >= 0) & (indices.astype(int64) < size)


@rule(p.gather_p, pads=masking(lambda x, indices, *, axis, natural: [[(0, axis)]]), widens=False)
def gather(g: Lowering, x: Value, indices: Value, *, axis: int, natural: bool) -> Value:
    if p.gather_p.can_fail(*g.apply.operands, axis=axis, natural=natural):
        g.require(_is_within(indices, g.length(0, axis)), along=1)
    return jnp.take(x, indices, axis, mode="clip")


@rule(
    p.gather_nd_p,
    when=lambda x, indices: type(indices.shape[-1]) is int,
    pads=masking(lambda x, indices: [[(0, axis)] for axis in range(indices.shape[-1])]),
    widens=False,
)
def gather_nd(g: Lowering, x: Value, indices: Value) -> Value:
    depth = indices.shape[-1]
    g.require(_is_within(indices, jnp.array([g.length(0, axis) for axis in range(depth)], int64)), along=1)
    return x.at[tuple(indices[..., axis] for axis in range(depth))].get(mode="clip")


@rule(scatter.XlaDynamicUpdateSlice, widens=False)
def update_block(g: Lowering, x: Value, update: Value, indices: Value) -> Value:
    return lax.dynamic_update_slice(x, update, list(jnp.maximum(indices, 0)))


def _segment_axes(apply: Apply) -> Groups:
    data, ids, _ = apply.operands
    inner = [[(0, axis), (RESULT, axis - ids.ndim + 1)] for axis in range(ids.ndim, data.ndim)]
    return [*([(0, axis), (1, axis)] for axis in range(ids.ndim)), [(2, 0), (RESULT, 0)], *inner]


@rule(
    segments.unsorted_segment_reduce,
    dtypes=NUMBERS,
    when=lambda data, ids, count, *, combiner: (
        combiner == "sum" and ids.dtype in p.INTEGERS and not count.ndim
    ),
    static=[2],
    pads=_segment_axes,
)
def segment_sum(g: Lowering, data: Value, ids: Value, count: Array, *, combiner: str) -> Value:
    if data.shape[: ids.ndim] != ids.shape:
        raise ValueError("the ids do not fit the data")
    g.require(ids.astype(int64) < g.value(2), along=1)
    return _summed(data, g.masked(ids, 1, -1), count.item())


def _summed(data: Value, ids: Value, count: int) -> Value:
    """The sum of the data for each id. Those outside `[0, count)` are dropped."""
    zeros = jnp.zeros((count, *data.shape[ids.ndim :]), data.dtype)
    return zeros.at[ids].add(data, mode="drop", wrap_negative_indices=False)


def _positions(columns: Sequence[Column]) -> list[Any]:
    """For each column, where its tensors lie among the operands of `bags`."""
    return entries_of(columns, range(1, 1 + 3 * len(columns)))


def _bag_axes(apply: Apply) -> Groups:
    rows: list[Place] = [(0, 0), (RESULT, 0)]
    entries = []
    for column, positions in zip(apply.params["columns"], _positions(apply.params["columns"])):
        first_axes = [(at, 0) for at in positions if at is not None]
        if column.rank:
            entries.append(first_axes)
        else:
            rows += first_axes
    return [rows, *entries]


def _is_plain(count: Tensor, *operands: Tensor, columns: tuple[Column, ...], width: int) -> bool:
    return all(x.ndim for x in operands) and not any(column.table.precision for column in columns)


def _tables(*, columns: tuple[Column, ...], width: int) -> list[EmbeddingTable]:
    return [column.table for column in columns if not isinstance(column.table, OneHot)]


@rule(bags, when=_is_plain, static=[0], pads=_bag_axes, tables=_tables)
def embedding_bags(
    g: Lowering, count: Array, *operands: Value, columns: tuple[Column, ...], width: int
) -> Value:
    rows, given = count.item(), (count, *operands)
    pieces = [
        (each.offset, _bags(g, each, rows, given, *at)) for each, at in zip(columns, _positions(columns))
    ]
    # Columns that lie side by side are joined, which XLA fuses with their look-ups. Others overlap.
    edges = itertools.accumulate((piece.shape[1] for _, piece in pieces), initial=0)
    if list(edges) == [*(offset for offset, _ in pieces), width]:
        return lax.concatenate([piece for _, piece in pieces], 1)
    return sum(jnp.pad(piece, [(0, 0), (at, width - at - piece.shape[1])]) for at, piece in pieces)


def _bags(
    g: Lowering,
    column: Column,
    count: int,
    given: Sequence[Value],
    ids_at: int,
    rows_at: int,
    weights_at: int,
) -> Value:
    """One column's bags, as [count, width]."""
    table, ids = column.table, given[ids_at].astype(int64)
    g.require(_is_within(ids, table.height) if column.strict else ids < table.height, along=ids_at)
    ids = g.masked(ids, ids_at, -1).ravel()
    is_kept = ids >= 0
    weights = given[weights_at].ravel()[: ids.size] if column.weighted else jnp.ones(ids.size, float32)
    if column.rank:
        rows = given[rows_at].reshape(-1, column.rank)[: ids.size, 0]
        g.require(_is_within(rows, g.value(0)) | ~is_kept)
    else:
        rows = lax.broadcasted_iota(np.int32, (count, ids.size // count), 0).ravel()

    def by_row(x: Value) -> Value:
        return _summed(x, rows, count) if column.rank else x.reshape(count, -1, *x.shape[1:]).sum(1)

    if isinstance(table, OneHot):
        zeros = jnp.zeros((count, table.width), float32)
        totals = zeros.at[rows, ids].add(weights, mode="drop", wrap_negative_indices=False)
    else:
        found = jnp.take(g.table(table), ids, 0, mode="clip") * weights[:, None]
        totals = by_row(jnp.where(is_kept[:, None], found, 0))
    if column.combiner == "sum":
        return totals
    tallies = jnp.maximum(by_row(is_kept.astype(float32)), 1)[:, None]
    return totals / (tallies if column.combiner == "mean" else lax.sqrt(tallies))

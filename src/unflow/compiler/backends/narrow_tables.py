"""Has a program's look-ups read narrow copies of their embedding tables.

This follows every rewrite, and leaves the model's own tables as they are. So whatever else reads or writes
one, such as a gradient, an export, a pickle or another signature, finds its exact values.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from unflow import prims as p
from unflow._process import paging
from unflow.compiler.backends.precision import Narrowing
from unflow.compiler.backends.sharing import Shared
from unflow.compiler.optimize.retrace import Retracer
from unflow.dtypes import Array, float32
from unflow.errors import Origin
from unflow.ir.sizes import same
from unflow.ir.values import Apply, Block, Tensor, is_typed
from unflow.ops.segments import sparse_segment_reduce
from unflow.prims.bags import BagColumns, Column, EmbeddingTable, OneHot, bags, joined_bags
from unflow.prims.narrow_rows import PAGED, gather_rows, narrowed, widened

PAGED_TABLES = ((None, PAGED),)
"""As `Narrowing.tables`: every look-up is exact, and brings no table back into memory."""


class LookUp(NamedTuple):
    """A node that reads rows of a table, and the float32 matrices in which that table lies."""

    node: Origin
    shards: list[Array]


def look_ups(block: Block) -> Iterator[LookUp]:
    """The look-ups in tables that are large enough to be narrowed."""
    for apply in block.walk():
        if (table := _gathered(apply)) is not None:
            yield LookUp(apply.node, [table])
        for column in filter(_can_be_narrowed, _columns(apply)):
            yield LookUp(column.node, column.table.shards)


def narrow_copy(shard: Array, precision: str, shared: Shared) -> Array:
    """It is made once, and lasts as long as a plan or the caller holds it."""
    if precision == PAGED:
        return shard
    return shared.derived(shard, ("rows", precision), functools.partial(narrowed, shard, precision))


def with_narrow_tables(block: Block, narrowing: Narrowing | None, shared: Shared) -> Block:
    """The program in which the look-ups that `narrowing` names read their tables in its precisions."""
    precisions = dict(narrowing.tables if narrowing else ())
    if not precisions or not any(each.node in precisions or None in precisions for each in look_ups(block)):
        return block
    with np.errstate(all="ignore"):
        return _Narrower(block, precisions, shared).result()


def with_paged_tables(block: Block) -> Block:
    return with_narrow_tables(block, Narrowing(PAGED, frozenset(), PAGED_TABLES), Shared())


def nodes_of(apply: Apply) -> list[Origin]:
    """The operation's node, and those of the look-ups that it has joined."""
    return [apply.node, *(column.node for column in _columns(apply))]


def with_rounded_rows(apply: Apply, node: Origin, precision: str, results: Sequence[Array]) -> list[Array]:
    """The results of a node's PAGED look-ups, about as a narrow table gives them.

    A bag is rounded in place of its rows, which errs by as much.
    """

    def rounded(x: Array) -> Array:
        return widened(narrowed(x.reshape(-1, x.shape[-1]), precision), precision).reshape(x.shape)

    results = list(results)
    if apply.primitive is gather_rows:
        return list(map(rounded, results))
    places = apply.params["layout"].results if apply.primitive is joined_bags else itertools.repeat(0)
    for column, at in zip(_columns(apply), places):
        if column.node == node and column.table.precision == PAGED:
            results[at] = results[at].copy()
            own = results[at][:, column.offset : column.offset + column.table.width]
            own[...] = rounded(own)
    return results


def narrow_table_bytes(block: Block) -> int:
    """The size of the narrow copies that a program reads."""
    copies = [apply.operands[0] for apply in block.walk() if apply.primitive is gather_rows]
    tables = [column.table for apply in block.walk() for column in _columns(apply)]
    copies += [shard for table in tables if table.precision for shard in table.shards]
    return sum({id(x): x.nbytes for x in copies}.values())


def _gathered(apply: Apply) -> Array | None:
    """As a matrix, the constant of which the operation reads whole rows."""
    if apply.primitive not in (p.gather_p, p.gather_nd_p, sparse_segment_reduce):
        return None
    table, ids = apply.operands[:2]
    if type(table) is not np.ndarray or table.dtype != float32 or not is_typed(ids):
        return None
    if table.nbytes < paging.SMALLEST_BYTES or not table.flags.c_contiguous:
        return None
    if apply.primitive is p.gather_p:
        reads_rows = apply.params["axis"] == 0
    else:
        reads_rows = same(ids.shape[-1], 1) if apply.primitive is p.gather_nd_p else ids.ndim == 1
    return table.reshape(len(table), -1) if reads_rows else None


def _columns(apply: Apply) -> Sequence[Column]:
    if apply.primitive is joined_bags:
        return apply.params["layout"].columns
    return apply.params["columns"] if apply.primitive is bags else ()


def _can_be_narrowed(column: Column) -> bool:
    table = column.table
    is_exact = not isinstance(table, OneHot) and not table.precision
    return is_exact and 4 * table.height * table.width >= paging.SMALLEST_BYTES and table.width > 0


class _Narrower(Retracer):
    def __init__(self, block: Block, precisions: Mapping[Origin | None, str], shared: Shared) -> None:
        super().__init__(block, None)
        self._precisions, self._shared = precisions, shared

    def _precision_of(self, node: Origin) -> str | None:
        return self._precisions.get(node) or self._precisions.get(None)

    def emit(self, apply: Apply, operands: list[Tensor]) -> Sequence[Tensor]:
        if apply.primitive is bags:
            return self.bind(apply, operands, columns=tuple(map(self._column, _columns(apply))))
        if apply.primitive is joined_bags:
            layout = apply.params["layout"]
            columns = list(zip(map(self._column, layout.columns), layout.results))
            return self.bind(apply, operands, layout=BagColumns(columns, layout.widths))
        precision = self._precision_of(apply.node)
        if precision is None or (matrix := _gathered(apply)) is None:
            return super().emit(apply, operands)
        table, ids, *segments = operands
        ids = p.squeeze(ids, ids.ndim - 1) if apply.primitive is p.gather_nd_p else ids
        # Folded at once, a look-up with a bad id would fail even in a branch that no call takes.
        rows = self.trace.record(
            gather_rows, (narrow_copy(matrix, precision, self._shared), ids), {"precision": precision}
        )
        rows = p.reshape(rows, [*ids.shape, *table.shape[1:]])
        if apply.primitive is sparse_segment_reduce:
            return self.bind(apply, [rows, p.arange(ids.shape[0], ids.dtype), *segments])
        return [rows]

    def _column(self, column: Column) -> Column:
        precision, table = self._precision_of(column.node), column.table
        if precision is None or not _can_be_narrowed(column):
            return column
        shards = [narrow_copy(shard, precision, self._shared) for shard in table.shards]
        return column._replace(
            table=EmbeddingTable(shards, interleaved=table.interleaved, precision=precision)
        )

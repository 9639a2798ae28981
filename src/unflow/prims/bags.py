"""Embedding bags: what a feature column's look-up, pruning and combining come to."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from unflow.dtypes import Array, float32, int64
from unflow.errors import Error, Origin
from unflow.ir.values import Primitive, Tensor, Type
from unflow.kernels import bags as kernel
from unflow.prims.narrow_rows import BFLOAT16, INT8, PAGED, read_paged, row_bytes, width_of
from unflow.prims.shapes import to_size

_COMBINERS = {"sum": kernel.SUM, "mean": kernel.MEAN, "sqrtn": kernel.SQRTN}
_FORMATS = {INT8: kernel.INT8, BFLOAT16: kernel.BFLOAT16}
NO_ROWS, NO_WEIGHTS = np.empty(0, int64), np.empty(0, float32)


class EmbeddingTable:
    """A float32 matrix, read in place from its shards. If `interleaved`, row `i` is in shard `i % n`.

    With a `precision`, the shards are stored as `narrow_rows` describes.
    """

    precision = ""

    def __init__(self, shards: Sequence[Array], *, interleaved: bool = False, precision: str = "") -> None:
        self.shards, self.interleaved = list(map(np.ascontiguousarray, shards)), interleaved
        self.height, self.width = sum(map(len, shards)), width_of(shards[0], precision)
        self.precision = precision
        self._key: Any = (interleaved, precision, *((each.ctypes.data, each.shape) for each in self.shards))

    def addresses(self) -> list[int]:
        return [shard.ctypes.data for shard in self.shards]

    def row(self, index: int) -> Array:
        column = Column(self, Origin("", ""), strict=True)
        return bags.numpy(np.array(1), np.array([index]), columns=(column,), width=self.width)[0]

    def paged_rows(self, ids: Array) -> Array:
        """The rows of a PAGED table at valid ids."""
        if self.interleaved:
            places, owners = np.divmod(ids, len(self.shards))
        else:
            starts = np.cumsum([0, *map(len, self.shards)])
            owners = np.searchsorted(starts, ids, "right") - 1
            places = ids - starts[owners]
        rows = np.empty((len(ids), self.width), float32)
        for owner in np.unique(owners).tolist():
            rows[owners == owner] = read_paged(self.shards[owner], places[owners == owner])
        return rows

    def __eq__(self, other: object) -> bool:
        return isinstance(other, EmbeddingTable) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"{self.height}x{self.width} {self.precision}".strip()


class OneHot(EmbeddingTable):
    """The identity matrix, which takes no memory."""

    def __init__(self, size: int) -> None:
        self.height = self.width = self._key = size
        self.interleaved = False

    def addresses(self) -> list[int]:
        return [kernel.ONE_HOT]


class Column(NamedTuple):
    """One bag for each row of the batch. An empty bag is zeros."""

    table: EmbeddingTable
    node: Origin
    """The look-up to blame for an id outside the table."""
    combiner: str = "sum"
    strict: bool = False
    """Whether a negative id is an error. Otherwise it is skipped."""
    rank: int = 0
    """The width of its indices, whose first column has each id's row. With 0, all rows have as many ids."""
    weighted: bool = False
    offset: int = 0
    """Where its bags go in the result's rows. Sums that overlap add up."""

    def __repr__(self) -> str:
        return f"{self.combiner}({self.table})@{self.offset}"


class Entries(NamedTuple):
    """A column's tensors."""

    ids: Tensor
    indices: Tensor = None
    weights: Tensor = None


def entries_of(columns: Sequence[Column], operands: Sequence[Tensor]) -> list[Entries]:
    rest = iter(operands)
    return [
        Entries(next(rest), next(rest) if each.rank else None, next(rest) if each.weighted else None)
        for each in columns
    ]


class Bags(Primitive):
    """Operands: the number of rows, then each column's entries. The result is [rows, width]."""

    def numpy(self, count: Array, *operands: Array, columns: tuple[Column, ...], width: int) -> Array:
        ids, indices, weights = zip(*entries_of(columns, operands))
        joined = [
            np.concatenate([empty, *(part for part in parts if part is not None)], axis=None)
            for empty, parts in ((NO_ROWS, ids), (NO_ROWS, indices), (NO_WEIGHTS, weights))
        ]
        lengths = np.array([part.size for part in ids], int64)
        layout = BagColumns([(column, 0) for column in columns], [width])
        return layout.fill(count, joined[0], lengths, *joined[1:])[0]

    def infer(self, count: Tensor, *operands: Tensor, columns: tuple[Column, ...], width: int) -> Type:
        return Type(float32, (to_size(count), width))


class BagColumns:
    """Columns, each with the number of the result that it goes to, and those results' widths."""

    def __init__(self, columns: Sequence[tuple[Column, int]], widths: Sequence[int]) -> None:
        self.columns, self.widths = [column for column, _ in columns], widths
        self.results = [result for _, result in columns]
        self.is_paged = any(column.table.precision == PAGED for column in self.columns)
        starts = [0, *itertools.accumulate(widths)]
        self.pieces, self.total = list(zip(starts, starts[1:], widths)), starts[-1]
        plan: list[list[int]] = []
        addresses: list[int] = []
        for column, result in columns:
            table, shards = column.table, column.table.addresses()
            how = [column.rank, column.weighted, column.strict, _COMBINERS[column.combiner]]
            source = [len(addresses), len(shards), table.interleaved, table.height, table.width]
            form = [_FORMATS.get(table.precision, kernel.FLOAT32), row_bytes(table.width, table.precision)]
            plan.append([*how, *source, starts[result], column.offset, widths[result], *form])
            addresses += shards
        self.plan, self.addresses = np.array(plan, int64), np.array(addresses, int64)

    def __repr__(self) -> str:
        counts = collections.Counter(each.table.precision for each in self.columns if each.table.precision)
        return f"<{len(self.columns)} columns{''.join(f', {n} in {kind}' for kind, n in counts.items())}>"

    def _with_rows_read(self, ids: Array, lengths: Array) -> tuple[BagColumns, Array]:
        """The same columns with just the rows that are needed of each PAGED table, and the ids in those."""
        ids, columns = ids.flatten(), []
        for column, own in zip(self.columns, np.split(ids, np.cumsum(lengths))):
            table, is_read = column.table, own >= 0
            if table.precision == PAGED:
                # Where an id is too large, the kernel says so before it reads any row.
                shards, interleaved = table.shards, table.interleaved
                if is_read.any() and own.max() < table.height:
                    shards, interleaved = [table.paged_rows(own[is_read])], False
                    own[is_read] = np.arange(len(shards[0]))
                column = column._replace(table=EmbeddingTable(shards, interleaved=interleaved))
            columns.append(column)
        return BagColumns(list(zip(columns, self.results)), self.widths), ids

    def fill(self, count: Array, ids: Array, lengths: Array, rows: Array, weights: Array) -> list[Array]:
        if self.is_paged:
            layout, ids = self._with_rows_read(ids, lengths)
            return layout.fill(count, ids, lengths, rows, weights)
        n = count.item()
        out, sources = np.zeros((self.total + 1) * n, float32), np.empty(ids.size + kernel.AHEAD, int64)
        fault, at, value = kernel.fill_bags.compiled(
            n,
            ids.ravel(),
            lengths.ravel(),
            rows.ravel(),
            weights.ravel(),
            self.plan,
            self.addresses,
            sources,
            out,
        )
        if fault:
            column = self.columns[at]
            if fault == kernel.BAD_LENGTH:
                raise column.node.blame(Error(f"there are {value} ids, and fewer indices or weights"))
            what, limit = ("id", column.table.height) if fault == kernel.BAD_ID else ("row", n)
            raise column.node.blame(Error(f"{what} {value} is not in [0, {limit})"))
        return [out[start * n : end * n].reshape(n, width) for start, end, width in self.pieces]


class JoinedBags(Primitive):
    """Several `bags` in one. Operands: the number of rows, all ids, their lengths, indices and weights."""

    def numpy(self, *operands: Array, layout: BagColumns) -> list[Array]:
        return layout.fill(*operands)

    def specialize(self, *operands: Tensor, layout: BagColumns) -> Callable[..., list[Array]]:
        return layout.fill

    def infer(self, count: Tensor, *operands: Tensor, layout: BagColumns) -> list[Type]:
        return [Type(float32, (to_size(count), width)) for width in layout.widths]


bags = Bags("bags")
joined_bags = JoinedBags("joined_bags")

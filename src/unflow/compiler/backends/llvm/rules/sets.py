"""Short rows of integers as sets, by which rankers match a user's tags with an item's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from unflow.compiler.backends.llvm.ir import Number, Value
from unflow.compiler.backends.llvm.machine import Machine
from unflow.compiler.backends.llvm.rules.arithmetic import cast
from unflow.compiler.backends.llvm.rules.registry import rule
from unflow.compiler.backends.llvm.tensors import Buffer, LazyTensor, item, items
from unflow.dtypes import int32, int64
from unflow.ir.sizes import same, same_shape
from unflow.ir.values import Tensor
from unflow.ops.sets import combine_sets, operands_of_sets, set_size

_MOST_MEMBERS = 256
"""A row is sorted by insertion."""
_IN_A, _IN_B, _IN_BOTH = 1, 2, 3
_WANTED = {"a-b": [_IN_A], "b-a": [_IN_B], "intersection": [_IN_BOTH], "union": [_IN_A, _IN_B, _IN_BOTH]}


class _Rows(NamedTuple):
    splits: Buffer
    values: Buffer


def _is_matrix(parts: Sequence[Tensor]) -> bool:
    if len(parts) == 1:
        return parts[0].ndim == 2 and parts[0].dtype in (int32, int64)
    indices, values, shape = parts
    are_indices = indices.ndim == 2 and same(indices.shape[1], 2) and indices.dtype == shape.dtype == int64
    return (
        are_indices and values.ndim == 1 and values.dtype in (int32, int64) and same_shape(shape.shape, (2,))
    )


def _rows(m: Machine, parts: Sequence[LazyTensor]) -> _Rows:
    """Of a dense matrix, or of a sparse one whose indices are in order."""
    if len(parts) == 1:
        count, width = parts[0].shape
        m.bound([count + 1])
        splits = m.empty([count + 1], int64)
        for row in m.count(count + 1):
            splits[row] = row * width
        return _Rows(splits, m.stored(parts[0]).flat())
    indices, values, (count, width) = m.stored(parts[0]), m.stored(parts[1]), items(parts[2])
    m.require_equal(indices.shape[0], values.size)
    m.decline_unless(m.within(count, 2**31) & m.within(width, 2**31))
    splits = m.zeros([count + 1], int64)

    def note(at: Number, last: Value) -> list[Value]:
        row, column = (item(indices, (at, axis)) for axis in range(2))
        m.require(m.within(row, count) & m.within(column, width))
        m.decline_unless((position := row * width + column) > last)
        splits[row + 1] = splits[row + 1] + 1
        return [position]

    m.fold(note, [m.value(-1)], values.size)
    for row in m.count(count):
        splits[row + 1] = splits[row + 1] + splits[row]
    return _Rows(splits, values)


class _Members:
    """The distinct values of one row, in order, and for each the operands that have it."""

    def __init__(self, m: Machine) -> None:
        self._m = m
        self.values, self.owners = (m.zeros([_MOST_MEMBERS + 1], int64) for _ in range(2))

    def add(self, count: Number, rows: _Rows, row: Number, owner: int) -> Value:
        """Add to so many members those of a row. It gives the new number."""
        m = self._m

        def insert(at: Number, count: Value) -> list[Value]:
            m.decline_unless(count < _MOST_MEMBERS)
            x = item(rows.values, at)
            [place] = m.fold(lambda each, n: [m.select(self.values[each] < x, n + 1, n)], [m.value(0)], count)
            is_new = m.equal(place, count) | ~m.equal(self.values[place], x)
            with m.when(is_new):
                for step in m.count(count - place):
                    for column in (self.values, self.owners):
                        column[count - step] = column[count - step - 1]
                self.values[place], self.owners[place] = x, 0
            self.owners[place] = self.owners[place] | owner
            return [m.select(is_new, count + 1, count)]

        return m.fold(insert, [m.value(count)], rows.splits[row + 1], rows.splits[row])[0]


def _are_matrices(*inputs: Tensor, operation: str, validate: bool) -> bool:
    sides = operands_of_sets(inputs)
    dtypes = {parts[len(parts) // 2].dtype for parts in sides}
    return operation in _WANTED and all(map(_is_matrix, sides)) and len(dtypes) == 1


@rule(combine_sets, dtypes={int32, int64}, when=_are_matrices)
def combine(m: Machine, *inputs: LazyTensor, operation: str, validate: bool) -> list[LazyTensor]:
    a, b = (_rows(m, parts) for parts in operands_of_sets(inputs))
    m.require_equal(a.splits.size, b.splits.size)
    room, members = a.values.size + b.values.size, _Members(m)
    indices, values = m.empty([room, 2], int64), m.empty([room], int64)
    wanted = sum(1 << owners for owners in _WANTED[operation])

    def add_row(row: Number, first: Value, longest: Value) -> list[Any]:
        def keep(at: Number, end: Value) -> list[Value]:
            indices[end, 0], indices[end, 1], values[end] = row, end - first, members.values[at]
            return [end + (m.binary("lshr", "", wanted, members.owners[at]) & 1)]

        [end] = m.fold(keep, [first], members.add(members.add(0, a, row, _IN_A), b, row, _IN_B))
        return [end, m.larger(longest, end - first)]

    total, longest = m.fold(add_row, [m.value(0), m.value(0)], count := a.splits.size - 1)
    kept = cast(m, values.part(0, [total]), dtype=a.values.dtype)
    return [indices.part(0, [total, 2]), kept, m.listed([count, longest], int64, [2])]


@rule(set_size, dtypes={int64}, when=lambda *parts, validate: _is_matrix(parts))
def count_members(m: Machine, *parts: LazyTensor, validate: bool) -> LazyTensor:
    rows, members = _rows(m, parts), _Members(m)
    sizes = m.empty([rows.splits.size - 1], int64)
    for row in m.count(sizes.size):
        sizes[row] = members.add(0, rows, row, _IN_A)
    return cast(m, sizes, dtype=int32)

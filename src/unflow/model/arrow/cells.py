"""Reads a column as flat values, and the splits that cut them into rows."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from unflow.dtypes import Array
from unflow.errors import InputError
from unflow.model.arrow.arrays import as_utf8, is_list, is_text, plain, splits_of, to_numpy
from unflow.model.arrow.matching import BadRows, Want
from unflow.model.arrow.numbers import Dialect, read_numbers, refuse, shown


class Cells(NamedTuple):
    values: Any
    """An array of numbers, or Arrow's binary array without nulls."""
    splits: tuple[Array, ...]
    """The row splits of each level of lists, from the outermost."""

    def bounds(self) -> Array:
        """Where each row starts among the values, and where the last ends."""
        bounds = self.splits[0] if self.splits else np.arange(len(self.values) + 1)
        for inner in self.splits[1:]:
            bounds = inner[bounds]
        return bounds


@contextmanager
def by_row(splits: Sequence[Array]) -> Iterator[None]:
    """Makes the positions of bad values those of their rows."""
    try:
        yield
    except BadRows as error:
        for level in reversed(splits):
            rows = np.searchsorted(level, list(error.reasons), side="right") - 1
            error.reasons = dict(reversed([*zip(rows.tolist(), error.reasons.values())]))
        raise


def read_cells(column: pa.Array, want: Want, dialect: Dialect) -> Cells:
    several = want.shape is None or None in want.shape or math.prod(want.shape) != 1  # type: ignore[arg-type]
    filler = dialect.padding.get(want.name) if want.shape else None
    if is_text(column.type) and several and not (want.shape is None and want.dtype.hasobject):
        column, dialect = _lists_in_text(column, want, dialect)
    if filler is not None and not is_list(column.type):
        column = _as_lists(column)
    splits: list[Array] = []
    while is_list(column.type):
        if column.null_count and want.shape != (None,) and filler is None:
            with by_row(splits):
                refuse(to_numpy(column.is_null()), column, "the list is missing")
        lengths = pc.list_value_length(column)
        splits.append(splits_of(to_numpy(lengths.fill_null(0) if lengths.null_count else lengths)))
        column = plain(column.flatten())
    with by_row(splits):
        values = _strings(column) if want.dtype.hasobject else read_numbers(column, want.dtype, dialect)
    cells = Cells(values, tuple(splits))
    return cells if filler is None else _padded(cells, want.shape or (), filler, dialect.pads_start)


def _as_lists(column: pa.Array) -> pa.Array:
    """Each cell as a list of itself, or as an empty list if it is empty."""
    present = to_numpy(column.is_valid())
    if is_text(column.type):
        present = present & (to_numpy(pc.binary_length(column).fill_null(0)) > 0)
    return pa.LargeListArray.from_arrays(splits_of(present), column.filter(present))


def _padded(cells: Cells, shape: Sequence[int | None], filler: Array, at_start: bool) -> Cells:
    """The cells with each short list filled up to the size of its axis. A long one stays, to be refused."""
    sizes, levels = list(shape), list(cells.splits)
    while len(sizes) > len(levels) and not levels[-1][-1]:  # Empty lists do not show their depth.
        levels.append(np.zeros(1, np.int64))
    while len(sizes) > len(levels) and 1 in sizes:  # A flat list may stand for [n, 1].
        sizes.remove(1)
    if len(sizes) != len(levels):
        return cells
    # For each item of a level, its place among those that were read, or -1 if it is padding.
    sources, padded = np.arange(len(cells.splits[0]) - 1), []
    for splits, size in zip(levels, sizes):
        starts, lengths = splits[sources], np.append(np.diff(splits), 0)[sources]
        full = np.maximum(lengths, size or 0)
        padded.append(splits_of(full))
        first = padded[-1][:-1] + (full - lengths) * at_start
        within = np.arange(padded[-1][-1]) - first.repeat(full)
        sources = np.where((within >= 0) & (within < lengths.repeat(full)), starts.repeat(full) + within, -1)
    if filler.dtype.hasobject:
        values = pa.concat_arrays([cells.values, pa.array([filler.item()], pa.binary())])
    else:
        values = np.append(cells.values, filler)
    return Cells(values.take(sources % len(values)), tuple(padded))


def _strings(values: pa.Array) -> pa.Array:
    if pa.types.is_integer(values.type) or values.null_count == len(values):
        values = values.cast(pa.string())
    if not is_text(values.type):
        refuse(to_numpy(values.is_valid()), values, f"{{}} is a {values.type}, and the model takes a string")
    values = values.cast(pa.binary())
    return values.fill_null(b"") if values.null_count else values


def _lists_in_text(column: pa.Array, want: Want, dialect: Dialect) -> tuple[pa.Array, Dialect]:
    """Read text in which a cell may hold several values, between separators or as a JSON array."""
    if dialect.separator:
        column = pc.if_else(pc.equal(pc.binary_length(column), 0), None, column)
        return pc.split_pattern(column, dialect.separator), dialect
    opening = r'^\[\s*("|\[|\]$)' if want.dtype.hasobject else r"^\s*\["
    is_array = pc.match_substring_regex(column, opening)
    if not pc.any(is_array).as_py():
        return column, dialect
    rows, reasons = [], {}
    for row, (cell, bracketed) in enumerate(zip(as_utf8(column).to_pylist(), is_array.to_pylist())):
        try:
            # Numbers stay text, to be checked like any other.
            value = (
                json.loads(cell, parse_int=str, parse_float=str, parse_constant=str) if bracketed else None
            )
            rows.append(value if bracketed else [cell] if cell else None)
        except (ValueError, RecursionError):
            reasons[row] = f"{shown(cell)} is not a JSON array"
    if reasons:
        raise BadRows(reasons)
    try:
        return pa.array(rows), dialect._replace(decimal=".")
    except (pa.ArrowException, UnicodeError):
        raise BadRows(_misfits(rows)) from None


def _misfits(rows: list[Any]) -> dict[int, str]:
    """The rows that have no one type, or another than the first good row has."""
    first: list[Any] = []
    reasons = {}
    for row, value in enumerate(rows):
        try:
            pa.array([*first, value])
            first = first or [value] * bool(value)
        except (pa.ArrowException, UnicodeError):
            reasons[row] = "its values differ in kind or in depth, from each other or from the rows before"
    return reasons or dict.fromkeys(range(len(rows)), "the rows' values differ in kind or in depth")


def require_count(cells: Cells, shape: Sequence[int]) -> None:
    counts, size = np.diff(cells.bounds()), math.prod(shape)
    if wrong := np.flatnonzero(counts != size).tolist():
        raise BadRows({row: f"it has {counts[row]} values, and the model takes {size}" for row in wrong})


class Uneven(InputError):
    """The rows of a dense input differ in shape. Those with the same `groups` value agree."""

    def __init__(self, message: str, groups: Array | None = None) -> None:
        super().__init__(message)
        self.groups = groups


def dense_shape(cells: Cells, want: Want) -> tuple[int, ...]:
    """The shape of each row. A flat list may stand for any shape that its length settles."""
    shape: Any = want.shape
    known = shape is not None and None not in shape
    if known and not cells.splits and math.prod(shape) == 1:
        return shape
    if known:
        require_count(cells, shape)
        if len(cells.splits) <= 1:
            return shape
    found = []
    for level, splits in enumerate(cells.splits):
        lengths = np.diff(splits)
        if (lengths != lengths[:1]).any():
            bounds = Cells(None, cells.splits[:level]).bounds() if level else np.arange(len(splits))
            first = lengths[np.minimum(bounds[:-1], len(lengths) - 1)]
            with by_row(cells.splits[:level]):
                refuse(
                    lengths != first.repeat(np.diff(bounds)), pa.array(lengths), "its lists differ in length"
                )
            raise Uneven(f"the rows of column {want.name!r} differ in length", first)
        found.append(int(lengths[0]) if len(lengths) else 0)
    if shape is None:
        return tuple(found)
    if len(found) == len(shape) and all(size in (None, held) for size, held in zip(shape, found)):
        return tuple(found)
    if known and [size for size in shape if size != 1] == [size for size in found if size != 1]:
        return shape
    stride = math.prod(size for size in shape if size is not None)
    if len(found) <= 1 and shape.count(None) == 1 and stride and math.prod(found) % stride == 0:
        return tuple(math.prod(found) // stride if size is None else size for size in shape)
    wanted = ", ".join("?" if size is None else str(size) for size in shape)
    reason = f"it has shape {found}, and the model takes [{wanted}]"
    raise BadRows(dict.fromkeys(range(len(cells.bounds()) - 1), reason))

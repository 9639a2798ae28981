"""The inputs that `load(shared=...)` names, which a call may send as one row beside many of the others."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from unflow.dtypes import Array, bool_
from unflow.errors import Error, InputError
from unflow.model.conversion import convert
from unflow.model.entry import Entry
from unflow.model.ranking import Input, RankingEntry, in_full
from unflow.signatures import TensorSpec

MOST_ROWS = 2**24
"""A sparse input can state any number of rows at no cost, and each may get a copy of the shared ones."""


class SharedInputs:
    """Calls `entry`, whose signature takes `specs`, with the answer that repeated rows would give."""

    def __init__(self, entry: RankingEntry, specs: Mapping[str, TensorSpec], names: Collection[str]) -> None:
        self._entry = entry
        shared = {name for name in names if specs[name].has_rows}
        sizes = {None, *(specs[name].first_size for name in shared)}
        self._inputs: list[tuple[Input, bool]] = []
        """The inputs that may have the batch's rows, and whether each is shared."""
        start = 0
        for name, spec in specs.items():
            stop = start + (len(spec.components) or 1)
            if spec.first_size in sizes:
                self._inputs.append((Input(name, spec.layout, start, stop), name in shared))
            start = stop

    def usual_entry(self) -> Entry:
        """The entry for one row of every shared input."""
        shared = tuple(each for each, is_shared in self._inputs if is_shared)
        others = [each for each, is_shared in self._inputs if not is_shared]
        return (self._entry_for(shared, others) if shared and others else None) or self._entry

    def _entry_for(self, single: tuple[Input, ...], others: Sequence[Input]) -> Entry | None:
        batched = frozenset(each.start for each in others if each.layout == "dense")
        return self._entry.for_one_row(single, batched)

    def call(self, values: Sequence[Any]) -> list[Array]:
        entry, arrays = self.routed(values)
        return entry.call(arrays)

    def routed(self, values: Sequence[Any]) -> tuple[Entry, list[Array]]:
        """The entry that answers these values, and what it takes."""
        arrays, single, others, count = self._sorted(values)
        if count > 1 and (entry := self._entry_for(single, others)):
            return entry, [*arrays, np.zeros(count, bool_)]
        return self._entry, arrays if count == 1 else self.in_full(arrays)

    def in_full(self, values: Sequence[Any]) -> list[Array]:
        """The values, with the shared inputs' rows repeated."""
        arrays, single, _, count = self._sorted(values)
        return in_full(
            [convert(f.name, x, f.dtype) for f, x in zip(self._entry.feeds, arrays)], single, count
        )

    def _sorted(self, values: Sequence[Any]) -> tuple[list[Array], tuple[Input, ...], list[Input], int]:
        """The values as arrays, the shared inputs of one row, the other inputs with rows, and their number.

        The number is 1 if nothing is to be repeated.
        """
        arrays = [
            x if type(x) is np.ndarray else convert(feed.name, x, feed.dtype)
            for feed, x in zip(self._entry.feeds, values)
        ]
        single, others, counts = [], [], []
        for each, is_shared in self._inputs:
            if (count := self._row_count(each, arrays)) == 1 and is_shared:
                single.append(each)
            elif count is not None:
                others.append(each)
                counts.append(count)
        if not single or not counts:
            return arrays, (), others, 1
        if min(counts) != max(counts) or counts[0] < 0:
            found = {count: each.name for each, count in zip(others[::-1], counts[::-1])}
            listed = " and ".join(f"{name!r} has {count}" for count, name in sorted(found.items()))
            raise InputError(
                f"{self._entry.what}: the shared input {single[0].name!r} has one row, so the others must"
                f" agree on a number of rows, but {listed}"
            )
        if counts[0] > MOST_ROWS:
            reason = f"input {others[0].name!r} has {counts[0]:,} rows; the limit beside a shared row is"
            raise Error(f"{reason} {MOST_ROWS:,}", code="RESOURCE_EXHAUSTED")
        return arrays, tuple(single), others, counts[0]

    def _row_count(self, each: Input, arrays: Sequence[Array]) -> int | None:
        """None for a scalar, or for a value so malformed that the model must say what is wrong."""
        if each.layout == "dense":
            return len(x) if (x := arrays[each.start]).ndim else None
        if each.layout == "ragged":
            return len(x) - 1 if (x := arrays[each.start + 1]).ndim == 1 else None
        feed = self._entry.feeds[each.start + 2]
        shape = convert(feed.name, arrays[each.start + 2], feed.dtype)
        return int(shape[0]) if shape.ndim == 1 and shape.size else None

"""An entry whose strings come as spans of one buffer, so that they never become Python objects."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from unflow.core import prims as p
from unflow.core.host import host
from unflow.core.prims.strings import check_room
from unflow.core.values import Tensor, Type
from unflow.dtypes import Array, int64, uint8
from unflow.graph.nodes import Port
from unflow.kernels.spans import span
from unflow.model.entry import Entry, Feed
from unflow.model.tables.arrow import string_parts

# It comes as one row, so that its length is not taken for the batch size.
_BUFFER = Feed("strings", Port(""), uint8, (1, None))


@host(Type(uint8, (None,)))
def only_row(buffer: Array) -> Array:
    return buffer[0]


class PackedEntry(Entry):
    """Takes `entry`'s values with spans in place of strings, and last the buffer."""

    def __init__(self, entry: Entry) -> None:
        self._is_string = [feed.dtype is not None and feed.dtype.hasobject for feed in entry.feeds]
        feeds = [
            feed._replace(dtype=int64) if text else feed for feed, text in zip(entry.feeds, self._is_string)
        ]
        super().__init__(
            entry.what, [*feeds, _BUFFER], entry.schedule, entry.evaluator, entry.options, entry.blockers
        )

    def _evaluate(self, *values: Tensor) -> list[Tensor]:
        data = only_row(values[-1])
        unpacked = [p.unpack(data, value) if text else value for value, text in zip(values, self._is_string)]
        return super()._evaluate(*unpacked)


class Buffer:
    def __init__(self) -> None:
        self._parts: list[Array] = [np.empty(0, uint8)]
        self._size = 0

    def add(self, strings: pa.Array | Sequence[bytes]) -> Array:
        """Their spans."""
        data, offsets = string_parts(
            strings if isinstance(strings, pa.Array) else pa.array(strings, pa.binary())
        )
        spans = span(offsets[:-1] + self._size, offsets[1:] - offsets[:-1])
        self._parts.append(data)
        self._size += len(data)
        check_room(self._size)
        return spans

    def finish(self) -> Array:
        return np.concatenate(self._parts)[None]

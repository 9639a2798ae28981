"""An entry whose strings come as spans of one buffer, so that they never become Python objects."""

from __future__ import annotations

from unflow import prims as p
from unflow.dtypes import Array, int64, uint8
from unflow.graph.nodes import Port
from unflow.ir.values import Tensor, Type
from unflow.model.entry import Entry, Feed
from unflow.prims.host import host

# It comes as one row, so that its length is not taken for the batch size.
_BUFFER = Feed("strings", Port(""), uint8, (1, None), is_buffer=True)


@host(Type(uint8, (None,)))
def only_row(buffer: Array) -> Array:
    return buffer[0]


class PackedEntry(Entry):
    """Takes `entry`'s values with spans in place of strings, and last the buffer."""

    def __init__(self, entry: Entry) -> None:
        self.is_string = [feed.dtype is not None and feed.dtype.hasobject for feed in entry.feeds]
        feeds = [
            feed._replace(dtype=int64) if text else feed for feed, text in zip(entry.feeds, self.is_string)
        ]
        super().__init__(
            entry.what, [*feeds, _BUFFER], entry.schedule, entry.evaluator, entry.compilation, entry.blockers
        )

    def _evaluate(self, *values: Tensor) -> list[Tensor]:
        data = only_row(values[-1])
        unpacked = [p.unpack(data, value) if text else value for value, text in zip(values, self.is_string)]
        return super()._evaluate(*unpacked)

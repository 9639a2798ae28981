"""Splitting and rewriting packed strings.

These kernels write what fits in their outputs and return how much room they need.
"""

from __future__ import annotations

from numpy import uint64

from unflow.kernels.jit import Bools, Bytes, Int64s, OutBytes, OutInt64s, OutInt64s2, kernel
from unflow.kernels.spans import length_of, span, start_of
from unflow.kernels.tables import same_string


@kernel
def split(
    data: Bytes,
    spans: Int64s,
    marks: Bools,
    separator: Bytes,
    skip_empty: bool,
    keep_blank: bool,
    most: int,
    pieces: OutInt64s,
    indices: OutInt64s2,
) -> tuple[int, int]:
    """Cut at each marked byte; if there is a separator, only where all of it follows.

    After `most` cuts, the rest is one piece. An empty string has a piece only with `keep_blank`.
    Returns the number of pieces, and the most that one string has.
    """
    total = width = 0
    step = max(len(separator), 1)
    for row in range(len(spans)):
        at = start_of(spans[row])
        end, count = at + length_of(spans[row]), 0
        more = keep_blank or at < end
        while more:
            while skip_empty and at < end and marks[data[uint64(at)]]:
                at += 1
            stop = end if count == most else at
            while stop < end:
                if marks[data[uint64(stop)]] and (
                    step == 1 or (stop + step <= end and same_string(data, span(stop, step), separator, step))
                ):
                    break
                stop += 1
            if stop > at or not skip_empty or count == most:
                if total < len(pieces):
                    pieces[total] = span(at, stop - at)
                    indices[total, 0], indices[total, 1] = row, count
                total, count = total + 1, count + 1
            more = stop < end or (skip_empty and count == most and stop > at)
            at = min(stop + step, end)
        width = max(width, count)
    return total, width


@kernel
def replace_marked(
    data: Bytes, spans: Int64s, marks: Bools, rewrite: Bytes, out: OutBytes, out_spans: OutInt64s
) -> int:
    total = 0
    for index in range(len(spans)):
        first, start = total, start_of(spans[index])
        for at in range(start, start + length_of(spans[index])):
            byte = data[uint64(at)]
            if marks[byte]:
                for position in range(min(len(rewrite), len(out) - total)):
                    out[total + position] = rewrite[position]
                total += len(rewrite)
            else:
                if total < len(out):
                    out[uint64(total)] = byte
                total += 1
        out_spans[index] = span(first, total - first)
    return total

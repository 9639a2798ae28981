"""Counts a large request's values before it is parsed.

Two bytes of JSON or protobuf can become an object of a hundred, and a parser holds the GIL until it is
done. Arrays of numbers that are read in one piece are not counted.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from unflow.dtypes import Array
from unflow.errors import InputError
from unflow.kernels.jit import Bytes, Int64s2, allocating_kernel, kernel, subroutine

MOST_VALUES = 10_000_000
HARMLESS_BYTES = 2 * MOST_VALUES

_COMMA, _BRACKET, _BRACE, _QUOTE, _BACKSLASH = b',[{"\\'
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_MAX_DEPTH = 128  # Protobuf refuses more than 100.
_OPAQUE = -1


def check_json(text: bytes) -> None:
    if len(text) > HARMLESS_BYTES:
        check_count(_count_json(np.frombuffer(text, np.uint8)))


def check_message(data: bytes, kind: Any) -> None:
    """Refuse a message with too many values. `kind` is the descriptor that it will be parsed by."""
    if len(data) > HARMLESS_BYTES:
        check_count(_count_fields(np.frombuffer(data, np.uint8), _nesting(kind)))


def check_count(count: int) -> None:
    if count > MOST_VALUES:
        raise InputError(f"the request has {count:,} separate values; the limit is {MOST_VALUES:,}")


@functools.cache
def _nesting(root: Any) -> Array:
    """A table with a row for each message type, the root first, that maps a field's number to its row."""
    kinds, links = [root], []
    for row, kind in enumerate(kinds):
        for field in kind.fields:
            if field.message_type:
                if field.message_type not in kinds:
                    kinds.append(field.message_type)
                links.append((row, field.number, kinds.index(field.message_type)))
    rows, numbers, targets = np.array(links, np.int64).reshape(-1, 3).T
    table = np.full((len(kinds), numbers.max(initial=0) + 1), _OPAQUE, np.int64)
    table[rows, numbers] = targets
    return table


@kernel
def _count_json(text: Bytes) -> int:
    count, quoted, escaped = 0, False, False
    for byte in text:
        if escaped:
            escaped = False
        elif byte == _QUOTE:
            quoted = not quoted
        elif quoted:
            escaped = byte == _BACKSLASH
        elif byte == _COMMA or byte == _BRACKET or byte == _BRACE:  # noqa: SIM109  (Numba's `in` is slower)
            count += 1
    return count


@subroutine
def _varint(data: Bytes, at: int, end: int) -> tuple[int, Any]:
    """Read a varint. Returns where it ends, and its low 32 bits."""
    value, shift = 0, 0
    while at < end:
        byte: Any = np.int64(data[at])
        at += 1
        if shift < 32:
            value |= (byte & 0x7F) << shift
            shift += 7
        if byte < 0x80:
            break
    return at, value & 0xFFFFFFFF


@allocating_kernel
def _count_fields(data: Bytes, nesting: Int64s2) -> int:
    """Count the strings and the nested messages. Damage is left for the parser to refuse."""
    ends, kinds = np.full(_MAX_DEPTH, len(data)), np.zeros(_MAX_DEPTH, np.int64)
    at, depth, count = 0, 0, 0
    while depth >= 0:
        end = ends[depth]
        if at >= end:
            at = end
            depth -= 1
            continue
        at, tag = _varint(data, at, end)
        number, form = tag >> 3, tag & 7
        if form == _VARINT:
            at, _ = _varint(data, at, end)
        elif form == _FIXED64:
            at += 8
        elif form == _FIXED32:
            at += 4
        elif form == _DELIMITED:
            at, size = _varint(data, at, end)
            count += 1
            kind = nesting[kinds[depth], number] if number < nesting.shape[1] else _OPAQUE
            if kind == _OPAQUE or depth + 1 == _MAX_DEPTH:
                at += size
            else:
                depth += 1
                ends[depth], kinds[depth] = min(at + size, end), kind
    return count

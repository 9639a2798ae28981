"""Reads all the tensors of one or several PredictRequests in one pass, with no object for each string.

A ranking request has dozens of small tensors, and Python would spend more time on them than the model does.
So `Reader.scan` only notes where each tensor's values lie. `Reader.fill` then writes the values of any number
of requests into joined arrays. Strings stay where they are, and become int64 spans of one buffer.

Only tensors that are written in the usual way are read. Anything else, and so every error, is left to
`proto_tensors.read`, which defines the result.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
from numpy import uint64

from unflow import dtypes, proto
from unflow.dtypes import Array, DType, Tensors
from unflow.kernels.jit import Bytes, Int64s, Int64s2, OutBytes, OutInt64s, kernel, subroutine
from unflow.kernels.strings.spans import LARGEST_BUFFER, span
from unflow.signatures import TensorSpec
from unflow.wire.packed import padded_buffer

_RAW, _VARINTS, _BOOLS, _STRINGS = range(4)
_FIELDS = {
    dtypes.float32: ("float_val", _RAW),
    dtypes.float64: ("double_val", _RAW),
    dtypes.int32: ("int_val", _VARINTS),
    dtypes.int64: ("int64_val", _VARINTS),
    np.dtype(bool): ("bool_val", _BOOLS),
    dtypes.string: ("string_val", _STRINGS),
}
# The columns of the table that describes the inputs.
_NAME_START, _NAME_END, _DATATYPE, _ITEM_SIZE, _TAG, _ENCODING, _CONTENT_TAG = range(7)
# The words that a scan notes for each input. The shapes follow those of the last input.
_START, _END, _COUNT, _HOW, _WORDS = range(5)
_FIRST, _SECOND, _FIRST_NUMBER = 0x0A, 0x12, 0x08
"""The tags of fields 1 and 2 with a length, and of field 1 as a varint."""
_MAX_RANK = 8
_ALIGNMENT = 64

Shapes = tuple[tuple[int, ...], ...]


class ScannedRequest(Mapping[str, Array]):
    """A request whose tensors have been found but not read. Used as a mapping, it is decoded as usual."""

    __slots__ = ("_decode", "_decoded", "data", "layout", "places")

    def __init__(self, data: bytes, places: Array, layout: Layout, decode: Callable[[], Tensors]) -> None:
        self.data, self.places, self.layout, self._decode = data, places, layout, decode
        self._decoded: Tensors | None = None

    def decoded(self) -> Tensors:
        if self._decoded is None:
            self._decoded = self._decode()
        return self._decoded

    def __getitem__(self, name: str) -> Array:
        return self.decoded()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.decoded())

    def __len__(self) -> int:
        return len(self.layout.shapes)


class Layout:
    """The places of arrays in one block of memory. Alike ones lie together, which makes their views cheap."""

    def __init__(self, types: Sequence[DType], shapes: Shapes) -> None:
        self.shapes = shapes
        firsts = {shape[0] if shape else 0 for shape in shapes}
        self.rows = firsts.pop() if len(firsts) == 1 else 0
        """The first size, if all the arrays have the same one."""
        self.row_shapes = repr([shape[1:] for shape in shapes])
        """As text, which keeps its hash."""
        groups: dict[tuple[DType, tuple[int, ...], int], list[int]] = {}
        for index, (dtype, shape) in enumerate(zip(types, shapes)):
            groups.setdefault((dtype, shape, -1 if shape else index), []).append(index)
        self.offsets, self.size = np.zeros(len(shapes), np.int64), 0
        self._groups = []
        for (dtype, shape, _), members in groups.items():
            self._groups.append(((len(members), *shape) if shape else (), dtype, self.size))
            for index in members:
                self.offsets[index] = self.size
                self.size += math.prod(shape) * dtype.itemsize
            self.size += -self.size % _ALIGNMENT
        self._in_order = itemgetter(*np.argsort(np.argsort(self.offsets)).tolist(), len(shapes))

    def views(self, memory: Array, last: Array) -> tuple[Array, ...]:
        """Each array, and then `last`."""
        arrays: list[Array] = []
        for shape, dtype, offset in self._groups:
            stacked = np.ndarray(shape, dtype, memory, offset)
            arrays.extend(stacked if shape else [stacked])
        arrays.append(last)
        return self._in_order(arrays)


class Reader:
    """Reads requests that give exactly these inputs."""

    def __init__(self, specs: Mapping[str, TensorSpec]) -> None:
        names = [name.encode() for name in specs]
        self._names = np.frombuffer(b"".join(names) + b"\0", np.uint8)
        self._slots = np.full(1 << (4 * len(names)).bit_length(), -1, np.int64)
        for index, name in enumerate(names):
            slot = _hash(name, 0, len(name)) % len(self._slots)
            while self._slots[slot] >= 0:
                slot = (slot + 1) % len(self._slots)
            self._slots[slot] = index
        self._tables = {kind: _table(specs, kind) for kind in (proto.ArrayProto, proto.TensorProto)}
        self._sizes = np.array(self._tables[proto.ArrayProto][:, _ITEM_SIZE])
        self._noted = _WORDS * len(names)
        types = [dtypes.int64 if dtype.hasobject else dtype for dtype in map(_dtype_of, specs.values())]
        self._layout = functools.lru_cache(1024)(functools.partial(_layout, types))
        self._joined_layout = functools.lru_cache(1024)(functools.partial(_joined_layout, types))
        self._scan, self._fill = _scan.compiled, _fill.compiled

    def scan(self, data: bytes, kind: Any, decode: Callable[[], Tensors]) -> ScannedRequest | None:
        """Find the tensors of a serialized request, which are of this `kind`. `decode` is the usual way."""
        if len(data) > LARGEST_BUFFER // 2:
            return None
        noted = self._noted
        places = np.empty(noted + len(self._sizes) * (2 * _MAX_RANK + 2), np.int64)
        is_eas, table = kind is proto.ArrayProto, self._tables[kind]
        end = self._scan(np.frombuffer(data, np.uint8), is_eas, self._names, self._slots, table, places)
        if not end:
            return None
        return ScannedRequest(data, places[:noted], self._layout(places[noted:end].tobytes()), decode)

    def fill(self, requests: Sequence[ScannedRequest]) -> tuple[Array, ...] | None:
        """Each input, with the rows of all requests, and then the strings' buffer. None if one is damaged.

        Several requests must have the same `row_shapes`.
        """
        layout, places, parts = requests[0].layout, requests[0].places, [each.data for each in requests]
        if len(requests) > 1:
            layout = self._joined_layout(layout, sum([each.layout.rows for each in requests]))
            places = np.concatenate([each.places for each in requests])
        sizes = list(map(len, parts))
        if (total := sum(sizes)) > LARGEST_BUFFER // 2:
            return None
        buffer = padded_buffer(parts, total)
        words = np.empty(layout.size // 8, np.int64)
        cursors, memory = layout.offsets.copy(), words.view(np.uint8)
        if not self._fill(buffer, np.array(sizes), places, self._sizes, cursors, memory, words):
            return None
        return layout.views(memory, buffer[None])


def _dtype_of(spec: TensorSpec) -> DType:
    return dtypes.from_datatype(dtypes.without_ref(spec.datatype))


def _table(specs: Mapping[str, TensorSpec], kind: Any) -> Array:
    def tag(field: str | None) -> int:
        found = kind.DESCRIPTOR.fields_by_name.get(field or "")
        return found.number << 3 | 2 if found else -1

    rows, start = [], 0
    for name, spec in specs.items():
        dtype, end = _dtype_of(spec), start + len(name.encode())
        is_plain = dtypes.to_datatype(dtype) == spec.datatype  # Unlike a quantized type, or a reference.
        field, encoding = _FIELDS.get(dtype, (None, _RAW))
        content = tag("tensor_content" if dtype.kind in "fiuc" else None)
        rows.append(
            (start, end, spec.datatype if is_plain else -2, dtype.itemsize, tag(field), encoding, content)
        )
        start = end
    return np.array(rows, np.int64)


def _layout(types: Sequence[DType], noted: bytes) -> Layout:
    words = iter(np.frombuffer(noted, np.int64).tolist())
    return Layout(types, tuple(tuple(next(words) for _ in range(rank)) for rank in words))


def _joined_layout(types: Sequence[DType], first: Layout, rows: int) -> Layout:
    return Layout(types, tuple((rows, *shape[1:]) for shape in first.shapes))


@subroutine
def _hash(data: Any, start: int, end: int) -> int:
    value = 0
    for at in range(start, end):
        value = (value * 131 + int(data[at])) & 0xFFFFFF
    return value


@subroutine
def _varint(data: Bytes, at: int, end: int) -> tuple[int, Any]:
    """Where a varint ends, and its value. The place is beyond `end` if it is cut short or too long."""
    value, shift = np.int64(0), 0
    while at < end and shift < 64:
        byte = np.int64(data[uint64(at)])
        value |= (byte & 0x7F) << shift
        at, shift = at + 1, shift + 7
        if byte < 0x80:
            return at, value
    return end + 1, value


@subroutine
def _field(data: Bytes, at: int, end: int, tag: Any) -> tuple[Any, Any]:
    """Where the contents of a field with this tag start and end. Both are -1 unless it is there, whole."""
    if 0 <= at < end and data[at] == tag:
        start, size = _varint(data, at + 1, min(end, at + 6))
        if start <= min(end, at + 6) and 0 <= size <= end - start:
            return start, start + size
    return -1, -1


@subroutine
def _find(data: Bytes, start: int, end: int, names: Bytes, slots: Int64s, table: Int64s2) -> int:
    """The number of the input with this name, or -1."""
    slot = _hash(data, start, end) & (len(slots) - 1)
    while slots[slot] >= 0:
        index = slots[slot]
        first = table[index, _NAME_START]
        if table[index, _NAME_END] - first == end - start:
            same = 0
            while same < end - start and names[first + same] == data[start + same]:
                same += 1
            if same == end - start:
                return index
        slot = (slot + 1) & (len(slots) - 1)
    return -1


@subroutine
def _shape(data: Bytes, at: int, end: int, is_eas: bool, out: OutInt64s, place: int) -> int:
    """Write a shape's rank and sizes at `place`. Returns its number of values, or 0 to decline."""
    rank, count = 0, 1
    if is_eas and at < end:
        at, stop = _field(data, at, end, _FIRST)
        if stop != end:
            return 0
    while at < end:
        stop = end
        if not is_eas:
            at, stop = _field(data, at, end, _SECOND)
            if at == stop or data[at] != _FIRST_NUMBER:
                return 0
            at += 1
        at, size = _varint(data, at, stop)
        if at > stop or not (is_eas or at == stop) or rank == _MAX_RANK or not 0 < size <= len(data) // count:
            return 0
        rank, count = rank + 1, count * size
        out[place + rank] = size
    out[place] = rank
    return count


@kernel
def _scan(data: Bytes, is_eas: bool, names: Bytes, slots: Int64s, table: Int64s2, out: OutInt64s) -> int:
    """Note each input's words, and then all the shapes. Returns where those end in `out`, or 0 to decline."""
    inputs, found, at = len(table), 0, 0
    shapes = len(out) - inputs * (_MAX_RANK + 1)
    out[: _WORDS * inputs] = 0
    while at < len(data):
        tag = np.int64(data[at])
        start, at = _field(data, at, len(data), tag)
        if start < 0 or tag >= 0x80 or tag & 7 != 2:
            return 0
        if tag != _SECOND:
            continue
        name, name_end = _field(data, start, at, _FIRST)
        start, end = _field(data, name_end, at, _SECOND)
        if end != at or start == end or data[start] != _FIRST_NUMBER:
            return 0
        index = _find(data, name, name_end, names, slots, table)
        start, datatype = _varint(data, start + 1, end)
        if index < 0 or out[_WORDS * index + _COUNT] or datatype != table[index, _DATATYPE]:
            return 0
        start, values = _field(data, start, end, _SECOND)
        if start < 0 or values == end:
            return 0
        count = _shape(data, start, values, is_eas, out, shapes + index * (_MAX_RANK + 1))
        tag, how = np.int64(data[values]), table[index, _ENCODING]
        if tag == table[index, _CONTENT_TAG]:
            how = _RAW
        elif tag != table[index, _TAG]:
            return 0
        if how != _STRINGS:
            values, stop = _field(data, values, end, tag)
            if stop != end or (how == _RAW and end - values != count * table[index, _ITEM_SIZE]):
                return 0
        if not 0 < count <= end - values:
            return 0
        place, found = _WORDS * index, found + 1
        out[place + _START], out[place + _END], out[place + _COUNT], out[place + _HOW] = (
            values,
            end,
            count,
            how,
        )
    if found != inputs:
        return 0
    used = _WORDS * inputs
    for index in range(inputs):
        place = shapes + index * (_MAX_RANK + 1)
        for word in range(out[place] + 1):
            out[used] = out[place + word]
            used += 1
    return used


@kernel
def _fill(
    data: Bytes,
    sizes: Int64s,
    places: Int64s,
    item_sizes: Int64s,
    cursors: OutInt64s,
    out: OutBytes,
    words: OutInt64s,
) -> bool:
    """Write the values of the requests that lie in `data`. `out` and `words` are the same memory.

    Returns whether each tensor is exactly its count of values.
    """
    base = place = 0
    for size in sizes:
        for index in range(len(cursors)):
            at, end = base + places[place + _START], base + places[place + _END]
            count, how, to = places[place + _COUNT], places[place + _HOW], cursors[index]
            cursors[index], place = to + count * item_sizes[index], place + _WORDS
            if how == _RAW:
                for offset in range(end - at):
                    out[uint64(to + offset)] = data[uint64(at + offset)]
                continue
            if how == _STRINGS:
                tag = data[at]
                for word in range(to >> 3, (to >> 3) + count):
                    if at + 2 > end or data[uint64(at)] != tag:
                        return False
                    start, length = at + 2, np.int64(data[uint64(at + 1)])
                    if length >= 0x80:
                        start, stop = _field(data, at, end, np.int64(tag))
                        if start < 0:
                            return False
                        length = stop - start
                    words[uint64(word)], at = span(start, length), start + length
            else:
                for _ in range(count):
                    at, value = _varint(data, at, end)
                    if item_sizes[index] == 8:
                        words[uint64(to >> 3)] = value
                    elif how == _BOOLS:
                        out[uint64(to)] = value != 0
                    else:
                        for byte in range(4):
                            out[uint64(to + byte)] = (value >> 8 * byte) & 0xFF
                    to += item_sizes[index]
            if at != end:
                return False
        base += size
    return True

"""Primitives on packed strings. The loops over bytes are the kernels that the NumPy rules call."""

from __future__ import annotations

import math

import numpy as np

from unflow import prims as p
from unflow.compiler.backends.llvm import boundary
from unflow.compiler.backends.llvm.ir import INT32, Number, Value
from unflow.compiler.backends.llvm.machine import Machine
from unflow.compiler.backends.llvm.rules.arithmetic import cast
from unflow.compiler.backends.llvm.rules.reductions import cumsum
from unflow.compiler.backends.llvm.rules.registry import rule
from unflow.compiler.backends.llvm.tensors import Buffer, Index, LazyTensor
from unflow.compiler.optimize.rules.strings import with_string
from unflow.dtypes import DType, float32, float64, int32, int64, string, uint8, uint64
from unflow.ir.values import Tensor
from unflow.kernels.strings import numerals as numeral_kernels
from unflow.kernels.strings import text as text_kernels
from unflow.kernels.strings.farmhash import hash_runs
from unflow.kernels.strings.spans import length_of, span
from unflow.kernels.tables import FREE, probe
from unflow.ops.numerals import format_decimals
from unflow.ops.substrings import byte_lengths
from unflow.prims import hashes, numerals, text
from unflow.prims.columns import hash_columns, parse_columns
from unflow.prims.tables import lookups


def total_length(m: Machine, spans: Buffer) -> Value:
    return m.fold(lambda at, total: [total + length_of(spans.flat()[at])], [0], spans.size)[0]


def cut(x: Buffer, count: Number) -> Buffer:
    """The first `count` rows of a buffer, which are those that a kernel has used."""
    x.code.require(count <= x.shape[0])
    return x.part(0, [count, *x.shape[1:]])


def scalar(m: Machine, x: Number) -> LazyTensor:
    return m.listed([x], int64, ())


@rule(p.pack, dtypes={string}, uses_kernel=True)
def pack(m: Machine, x: LazyTensor) -> list[LazyTensor]:
    strings, spans = m.stored(x).flat(), m.empty([x.size], int64)
    sources, scratch = m.empty([x.size], int64), m.empty([2], int64)

    def measure(at: Number, used: Value) -> list[Value]:
        sources[at], length = boundary.text_of(m, strings[at], scratch.address)
        spans[at] = span(used, length)
        return [used + length]

    data = m.empty(m.fold(measure, [0], x.size), uint8)
    for at in m.count(x.size):
        m.copy(data.address + (spans[at] >> 32), sources[at], length_of(spans[at]))
    return [data, spans.with_shape(x.shape)]


@rule(with_string)
def append(m: Machine, data: LazyTensor, *, text: bytes) -> list[LazyTensor]:
    return [
        end_to_end(m, data, m.constant(np.frombuffer(text, uint8))),
        scalar(m, span(m.value(data.size), len(text))),
    ]


def end_to_end(m: Machine, *parts: LazyTensor) -> Buffer:
    out, start = m.empty([sum(part.size for part in parts)], parts[0].dtype), 0
    for part in parts:
        m.write(out.part(start, part.shape), part)
        start += part.size
    return out


def _change_case(m: Machine, data: LazyTensor, first: bytes) -> LazyTensor:
    out = m.empty(data.shape, uint8)
    for index in m.each(data.shape, 32):
        byte = data[index]
        out[index] = m.select(m.within(byte - ord(first), 26), m.binary("xor", "", byte, 32), byte)
    return out


rule(text.ascii_lower)(lambda m, data: _change_case(m, data, b"A"))
rule(text.ascii_upper)(lambda m, data: _change_case(m, data, b"a"))


def _hashed(
    m: Machine,
    data: LazyTensor,
    spans: LazyTensor,
    ends: LazyTensor | np.ndarray,
    buckets: LazyTensor | np.ndarray,
) -> Buffer:
    m.run(hash_runs, data, spans, ends, buckets, out := m.empty(spans.shape, int64))
    return out


@rule(hashes.fingerprint)
def fingerprint(m: Machine, data: LazyTensor, spans: LazyTensor) -> LazyTensor:
    return _hashed(m, data, spans, hashes.ONE_RUN, hashes.ALL_BITS).part(0, spans.shape, uint64)


@rule(hashes.hash_bucket)
def hash_bucket(m: Machine, data: LazyTensor, spans: LazyTensor, *, buckets: int) -> LazyTensor:
    return _hashed(m, data, spans, hashes.ONE_RUN, np.array([buckets], int64))


@rule(hash_columns)
def hash_each_column(
    m: Machine, data: LazyTensor, spans: LazyTensor, lengths: LazyTensor, buckets: LazyTensor
) -> LazyTensor:
    return _hashed(m, data, spans, cumsum(m, lengths, axis=0), buckets)


def _find(
    m: Machine, keys: tuple[LazyTensor, ...], table: lookups.FrozenTable, answers: np.ndarray, default: int
) -> LazyTensor:
    if packed := table.key_data is not None:
        data, wanted = keys[0], m.stored(keys[1])
        out = _hashed(m, data, wanted, hashes.ONE_RUN, hashes.ALL_BITS)
    else:
        data, wanted = m.constant(lookups.NO_BYTES), m.stored(cast(m, keys[0], dtype=int64))
        out = m.empty(wanted.shape, int64)
    m.run(probe, *table.index, answers, data, wanted, packed, False, default, out)
    return out


@rule(lookups.look_up, uses_kernel=True)
def look_up(m: Machine, *keys: LazyTensor, table: lookups.FrozenTable, default: int) -> LazyTensor:
    return _find(m, keys, table, table.values, default)


@rule(lookups.find_rows, uses_kernel=True)
def find_rows(m: Machine, *keys: LazyTensor, table: lookups.FrozenTable) -> LazyTensor:
    return _find(m, keys, table, lookups.NO_ANSWERS, FREE)


def _holds_numbers(rows: Tensor, default: Tensor, *, table: lookups.FrozenTable) -> bool:
    return table.value_data is None and len(table.values) > 0 and default.ndim < table.values.ndim


@rule(lookups.values_at, when=_holds_numbers)
def values_at(m: Machine, rows: LazyTensor, default: LazyTensor, *, table: lookups.FrozenTable) -> LazyTensor:
    rows, values = m.stored(rows), m.constant(table.values)
    shape = values.shape[1:]
    out, default = m.empty([*rows.shape, *shape], default.dtype), m.stored(m.stretched(default, shape))
    size = math.prod(shape) * default.dtype.itemsize
    for at in m.count(rows.size):
        row = rows.flat()[at]
        source = m.select(m.within(row, len(table.values)), row * size + values.address, default.address)
        m.copy(at * size + out.address, source, size)
    return out


def _split(m: Machine, data: LazyTensor, spans: LazyTensor, how: tuple[object, ...]) -> list[LazyTensor]:
    spans = m.stored(spans)
    room = total_length(m, spans) + spans.size
    pieces, indices = m.empty([room], int64), m.empty([room, 2], int64)
    count, width = m.run(text_kernels.split, data, spans, *how, pieces, indices)
    return [cut(pieces, count), cut(indices, count), scalar(m, width)]


rule(text.split_at_any)(lambda m, data, spans, **params: _split(m, data, spans, text.cuts_at_any(**params)))
rule(text.split_at)(lambda m, data, spans, **params: _split(m, data, spans, text.cuts_at(**params)))


@rule(text.replace_bytes)
def replace_bytes(
    m: Machine, data: LazyTensor, spans: LazyTensor, *, members: bytes, rewrite: bytes
) -> list[LazyTensor]:
    spans = m.stored(spans)
    out, out_spans = (
        m.empty([total_length(m, spans) * max(len(rewrite), 1)], uint8),
        m.empty(spans.shape, int64),
    )
    how = text.byte_set(members), np.frombuffer(rewrite, uint8)
    return [cut(out, *m.run(text_kernels.replace_marked, data, spans, *how, out, out_spans)), out_spans]


@rule(text.join_spans)
def join_spans(m: Machine, data: LazyTensor, spans: LazyTensor, *, separator: bytes) -> list[LazyTensor]:
    spans = m.stored(spans)
    out, out_spans = (
        m.empty([total_length(m, spans) + spans.size * len(separator)], uint8),
        m.empty(spans.shape[:1], int64),
    )
    m.run(text_kernels.join_rows, data, spans, np.frombuffer(separator, uint8), out, out_spans)
    return [out, out_spans]


def _room_for_numerals(m: Machine, shape: Index, count: Number) -> tuple[Buffer, Buffer]:
    return m.empty([count * numeral_kernels.LONGEST_INTEGER], uint8), m.empty(shape, int64)


@rule(numerals.format_integers, dtypes=p.INTEGERS, uses_kernel=True)
def format_integers(m: Machine, x: LazyTensor) -> list[LazyTensor]:
    data, spans = _room_for_numerals(m, x.shape, x.size)
    return [cut(data, *m.run(numeral_kernels.write_integers, cast(m, x, dtype=int64), data, spans)), spans]


@rule(format_decimals, dtypes=p.FLOAT32, uses_kernel=True)
def write_decimals(m: Machine, x: LazyTensor, *, decimals: int) -> list[LazyTensor]:
    data, spans = _room_for_numerals(m, x.shape, x.size)
    [used] = m.run(numeral_kernels.write_decimals, x, decimals, data, spans)
    m.decline_unless(used >= 0)
    return [cut(data, used), spans]


@rule(numerals.parse_numbers, parse_columns, when=lambda *operands, dtype, **params: dtype in p.NUMBERS)
def parse_numbers(
    m: Machine, data: LazyTensor, spans: LazyTensor, *lengths: LazyTensor, dtype: DType, **params: object
) -> LazyTensor:
    out = m.empty(spans.shape, int64 if dtype in (int32, int64) else float64)
    if dtype in p.INTEGERS:
        [left] = m.run(numeral_kernels.read_integers, data, spans, *p.limits(dtype), out)
    else:
        [left] = m.run(numeral_kernels.read_floats, data, spans, dtype == float32, out)
    m.decline_unless(m.equal(left, 0))
    return cast(m, out, dtype=dtype)


@rule(byte_lengths)
def lengths(m: Machine, spans: LazyTensor) -> LazyTensor:
    return m.map(lambda x: m.change("trunc", length_of(x), INT32), int32, spans)

"""Lengths and parts of strings, and tensors as text."""

from __future__ import annotations

import re

import numpy as np

from unflow import dtypes
from unflow import prims as p
from unflow.dtypes import Array, DType, int32, int64, string
from unflow.errors import Error
from unflow.ir.values import Tensor, Type, type_of
from unflow.kernels.jit import Kernel
from unflow.kernels.strings import substrings
from unflow.kernels.strings.spans import length_of, span, start_of
from unflow.ops.framework.registry import op
from unflow.ops.math import require_same_shape
from unflow.prims.axes import broadcast_axes, span_axes
from unflow.prims.host import host

_ESCAPES = {b"\n": rb"\n", b"\r": rb"\r", b"\t": rb"\t", b'"': rb"\"", b"'": rb"\'", b"\\": rb"\\"}


@host(lambda data, spans: Type(int64, type_of(spans).shape), source_axes=span_axes)
def _per_span(data: Array, spans: Array, *, kernel: Kernel) -> Array:
    out = np.empty(spans.size, int64)
    kernel(data, spans.ravel(), out)
    return out.reshape(spans.shape)


@host(lambda spans: Type(int32, type_of(spans).shape), source_axes=span_axes)
def byte_lengths(spans: Array) -> Array:
    return length_of(spans).astype(int32)


@op
def StringLength(x: Tensor, *, unit: str = "BYTE") -> Tensor:
    data, spans = p.pack(x)
    if unit == "BYTE":
        return byte_lengths(spans)
    return p.cast(_per_span(data, spans, kernel=substrings.count_characters), int32)


@op
def StringStrip(x: Tensor) -> Tensor:
    data, spans = p.pack(x)
    return p.unpack(data, _per_span(data, spans, kernel=substrings.strip))


@op
def Substr(x: Tensor, position: Tensor, length: Tensor, *, unit: str = "BYTE") -> Tensor:
    require_same_shape(position, length)
    data, spans = p.pack(x)
    return p.unpack(data, _cut(data, spans, p.cast(position, int64), p.cast(length, int64), unit=unit))


@host(
    lambda data, spans, position, length: Type(
        int64, p.broadcast_shapes(type_of(spans).shape, position.shape)
    ),
    source_axes=lambda axis, data, *others, unit: [None, *broadcast_axes(axis, *others)],
)
def _cut(data: Array, spans: Array, position: Array, length: Array, *, unit: str) -> Array:
    if position.ndim and position.shape != spans.shape and max(position.ndim, spans.ndim) > 2:
        raise Error("strings and positions broadcast over at most two axes")
    if unit == "BYTE":
        sizes = length_of(spans)
        first = position + sizes * (position < 0)
        rest = sizes - first
        outside = (first | rest) < 0
        if not outside.any():
            return span(start_of(spans) + first, np.where(length < 0, rest, np.minimum(length, rest)))
        shape, bad = outside.shape, int(outside.argmax())
    else:
        shape = np.broadcast_shapes(spans.shape, position.shape)
        out = np.empty(shape, int64)
        flat = [np.broadcast_to(x, shape).flatten() for x in (spans, position, length)]
        bad = substrings.cut_characters(data, *flat, out.reshape(-1))
        if bad < 0:
            return out
    raise Error(f"position {np.broadcast_to(position, shape).flat[bad]} is outside the string at index {bad}")


@op
@host(Type(string, ()))
def StringFormat(
    *inputs: Array, template: bytes = b"%s", placeholder: bytes = b"%s", summarize: int = 3
) -> Array:
    first, *pieces = template.split(placeholder)
    if len(pieces) != len(inputs):
        raise Error(f"the template has {len(pieces)} placeholders for {len(inputs)} tensors")
    summaries = (_summary(x, x.size if summarize < 0 else min(summarize, x.size)) for x in inputs)
    return dtypes.boxed(first + b"".join(summary + piece for summary, piece in zip(summaries, pieces)))


def _summary(x: Array, ends: int, depth: int = 0) -> bytes:
    """Format a tensor in nested brackets, with `ends` elements at each end of each axis."""
    if x.dtype.kind == "c":  # TensorFlow does not print these.
        return b"[%s%s]" % (b" ".join([b"?"] * ends), b"..." * (ends < x.size))
    if x.ndim == 0:
        return _element(x.item(), x.dtype) if ends else b"..."

    def show(part: Array) -> list[bytes]:
        if x.ndim == 1:
            return [_element(item, x.dtype) for item in part.tolist()]
        return [_summary(row, ends, depth + 1) for row in part]

    gap = b" " if x.ndim == 1 else b"\n" * (x.ndim - 1) + b" " * (depth + 1)
    rest = [b"..."] * (len(x) > 2 * ends) + show(x[max(ends, len(x) - ends) :])
    return b"[" + gap.join([gap.join(show(x[:ends])), *rest]) + b"]"


def _element(item: object, dtype: DType) -> bytes:
    if isinstance(item, bytes):
        escaped = re.sub(rb"[\0-\x1f\x7f\"'\\]", lambda m: _ESCAPES.get(m[0], b"\\%03o" % m[0][0]), item)
        return b'"%s"' % escaped
    if isinstance(item, float):
        kind, few, all_digits = (np.float64, 15, 17) if dtype.itemsize == 8 else (np.float32, 6, 9)
        short = b"%.*g" % (few, item)
        return short if kind(float(short)) == item else b"%.*g" % (all_digits, item)
    return b"%d" % item if isinstance(item, int) else b"?"

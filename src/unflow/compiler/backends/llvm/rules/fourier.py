"""Fourier transforms along one axis. Several lines are transformed at once, each in a lane."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from unflow import prims as p
from unflow.compiler.backends.llvm import butterflies
from unflow.compiler.backends.llvm.butterflies import Complex, Line
from unflow.compiler.backends.llvm.ir import Number, Value
from unflow.compiler.backends.llvm.machine import Machine
from unflow.compiler.backends.llvm.rules.movement import replaced, transpose
from unflow.compiler.backends.llvm.rules.registry import rule
from unflow.compiler.backends.llvm.rules.scatter import require_shape
from unflow.compiler.backends.llvm.tensors import Buffer, LazyTensor, is_one
from unflow.ir.sizes import Dim
from unflow.ir.values import Tensor
from unflow.ops.fourier import transform_parts

_VECTOR_BYTES = 32
_LONGEST = 4096
"""A longer line of vectors leaves the cache, and one such line alone is quicker on NumPy."""

Slot = Callable[[Number, int], Number]
"""The slot of a line for a part of the element at a position."""
Reader = Callable[[Number], Sequence[Value]]
"""The parts of the result's element at a position."""


def has_kernel(kind: str, length: int, given: Dim) -> bool:
    """Whether lines of `given` elements can be transformed. A real line counts as half as long."""
    is_real = kind.endswith("rfft")
    count = length // 2 if is_real else length
    fits = type(given) is int and 0 < given <= (count + 1 if kind == "irfft" else length)
    return fits and not (is_real and length % 2) and count <= _LONGEST and bool(butterflies.radices(count))


def _suits(*parts: Tensor, kind: str, axis: int, length: int) -> bool:
    return has_kernel(kind, length, parts[0].shape[axis])


@rule(transform_parts, dtypes=p.FLOATS, when=_suits, gains_alone=True)
def transform(m: Machine, *parts: LazyTensor, kind: str, axis: int, length: int) -> list[LazyTensor]:
    shape, dtype = parts[0].shape, parts[0].dtype
    lanes, inner = _VECTOR_BYTES // dtype.itemsize, math.prod(shape[axis + 1 :])
    if not (type(inner) is int and (inner == 1 or inner >= lanes)):
        last = len(shape) - 1
        swap = [{axis: last, last: axis}.get(at, at) for at in range(last + 1)]
        swapped = (transpose(m, x, perm=swap) for x in parts)
        return [
            transpose(m, x, perm=swap) for x in transform(m, *swapped, kind=kind, axis=last, length=length)
        ]
    for x in parts[1:]:
        require_shape(m, x, shape)
    outer, count = math.prod(shape[:axis]), length // 2 + 1 if kind == "rfft" else length
    inputs = [m.stored(x).with_shape([outer, shape[axis], inner]) for x in parts]
    outputs = [m.empty([outer, count, inner], dtype) for _ in range(1 if kind == "irfft" else 2)]
    work = 6 * length.bit_length() * count * len(outputs)
    m.work.append(outer * inner * work)
    groups = (
        [(m.value(outer) + (lanes - 1)) >> lanes.bit_length() - 1]
        if is_one(inner)
        else [outer, -(-inner // lanes)]
    )
    slots = 2 * length + 2
    for group, room in m.each_with_room(groups, work * lanes // 32, slots * lanes, dtype):
        line = Line(m, room, lanes)
        lines = _Rows(line, group[0] * lanes) if is_one(inner) else _Columns(line, *group)
        slot, needed = _input_layout(kind, length)
        for part, x in enumerate(inputs):
            lines.load(x, part, slot)
            for at in m.count(needed, shape[axis]):
                line.store(slot(at, part), 0)
        lines.store(outputs, _KINDS[kind](line, length))
    return [x.with_shape(replaced(shape, axis, count)) for x in outputs]


def _input_layout(kind: str, length: int) -> tuple[Slot, int]:
    """Where the elements go, and how many there are. Swapping the parts makes a transform its inverse."""
    if kind == "rfft":
        return lambda at, part: at, length
    if kind == "irfft":
        return lambda at, part: at * 2 + (length + part), length // 2 + 1
    return lambda at, part: at * 2 + (1 - part if kind == "ifft" else part), length


def _frequencies(line: Line, length: int) -> Callable[[Number], Complex]:
    butterflies.transform(line, length)
    places = line.m.constant(butterflies.places(length))
    return lambda at: line.get(places[at])


def _inverse(line: Line, length: int) -> Reader:
    swapped = _frequencies(line, length)
    return lambda at: [part * (1 / length) for part in reversed(swapped(at))]


def _mirrored(x: Complex, y: Complex) -> tuple[Complex, Complex]:
    """`x + conj(y)` and `x - conj(y)`."""
    return Complex(x.real + y.real, x.imag - y.imag), Complex(x.real - y.real, x.imag + y.imag)


def _from_real(line: Line, length: int) -> Reader:
    """The even samples are taken as real parts and the odd as imaginary. Their spectra are then parted."""
    m, half = line.m, length // 2
    packed = _frequencies(line, half)

    def element(at: Number) -> Sequence[Value]:
        own, mirror = (packed(m.select(each < half, each, 0)) for each in (at, half - at))
        even, odd = _mirrored(own, mirror)
        twice, _ = even.plus_and_minus_turned(odd.times(butterflies.root(line, length, at)))
        return [part * 0.5 for part in twice]

    return element


def _to_real(line: Line, length: int) -> Reader:
    """The reverse of `_from_real`. The spectrum lies after the room for the packed line."""
    m, half = line.m, length // 2
    for at in (0, half):  # A real signal has no imaginary part there.
        line.store((half + at) * 2 + 1, 0)
    for at in m.count(half):
        even, odd = _mirrored(line.get(half + at), line.get(length - at))
        cosine, sine = butterflies.root(line, length, at)
        _, packed = even.plus_and_minus_turned(odd.times(Complex(cosine, -sine)))
        line.put(at, Complex(packed.imag, packed.real))
    butterflies.transform(line, half)
    places = m.constant(butterflies.places(half))
    return lambda at: [line.load(places[at >> 1] * 2 + (1 - (at & 1))) * (1 / length)]


_KINDS: dict[str, Callable[[Line, int], Reader]] = {
    "fft": _frequencies,
    "ifft": _inverse,
    "rfft": _from_real,
    "irfft": _to_real,
}


class _Columns:
    """Neighbouring lines along the middle axis. The last group overlaps the one before it."""

    def __init__(self, line: Line, outer: Number, group: Number) -> None:
        self._line, self._outer, self._group = line, outer, group

    def _index(self, x: Buffer, at: Number) -> tuple[Number, ...]:
        m, _, lanes = self._line
        return self._outer, at, m.ramp(m.smaller(self._group * lanes, x.shape[2] - lanes), lanes)

    def load(self, x: Buffer, part: int, slot: Slot) -> None:
        for at in self._line.m.count(x.shape[1]):
            self._line.store(slot(at, part), x[self._index(x, at)])

    def store(self, outputs: Sequence[Buffer], read: Reader) -> None:
        for at in self._line.m.count(outputs[0].shape[1]):
            for out, value in zip(outputs, read(at)):
                out[self._index(out, at)] = value


class _Rows:
    """Lines along the last axis, which are transposed in squares. The last row fills any spare lanes."""

    def __init__(self, line: Line, first: Number) -> None:
        self._line, self._first = line, first

    def _rows(self, x: Buffer) -> list[Buffer]:
        m, _, lanes = self._line
        height, width, _ = x.shape
        return [x.part(m.smaller(self._first + lane, height - 1) * width, [width]) for lane in range(lanes)]

    def load(self, x: Buffer, part: int, slot: Slot) -> None:
        (m, _, lanes), rows = self._line, self._rows(x)
        for start in m.count(whole := x.shape[1] & -lanes, 0, lanes):
            for at, column in enumerate(m.transposed([row[m.ramp(start, lanes)] for row in rows])):
                self._line.store(slot(start + at, part), column)
        for at in m.count(x.shape[1], whole):
            values = [row[at] for row in rows]
            self._line.store(slot(at, part), m.vector(values, values[0].kind))

    def store(self, outputs: Sequence[Buffer], read: Reader) -> None:
        (m, _, lanes), width = self._line, outputs[0].shape[1]
        targets = list(map(self._rows, outputs))
        for start in m.count(whole := width & -lanes, 0, lanes):
            for rows, columns in zip(targets, zip(*(read(start + at) for at in range(lanes)))):
                for row, values in zip(rows, m.transposed(columns)):
                    row[m.ramp(start, lanes)] = values
        for at in m.count(width, whole):
            for rows, column in zip(targets, read(at)):
                for lane, row in enumerate(rows):
                    row[at] = m.shuffle(column, [lane])

"""The fast Fourier transform of one line in memory, each of whose elements is a vector of complex numbers.

Each lane is a transform of its own, so nothing is shuffled. It works in place, by decimation in frequency,
and leaves the frequencies in the order of `places`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from unflow.compiler.backends.llvm.ir import Number, Value
from unflow.compiler.backends.llvm.machine import Machine
from unflow.compiler.backends.llvm.tensors import Buffer
from unflow.dtypes import Array, DType

_RADICES = 4, 2, 3, 5, 7, 11, 13, 17, 19


class Complex(NamedTuple):
    real: Value
    imag: Value

    def plus(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def minus(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imag - other.imag)

    def times(self, other: Complex) -> Complex:
        fused = functools.partial(self.real.code.intrinsic, "fmuladd")
        return Complex(
            fused(self.real, other.real, self.imag * -other.imag),
            fused(self.real, other.imag, self.imag * other.real),
        )

    def plus_and_minus_turned(self, other: Complex) -> tuple[Complex, Complex]:
        """`self - i * other` and `self + i * other`."""
        return (
            Complex(self.real + other.imag, self.imag - other.real),
            Complex(self.real - other.imag, self.imag + other.real),
        )


class Line(NamedTuple):
    """Vectors in a buffer. Two neighbours are the real and the imaginary parts of one element."""

    m: Machine
    buffer: Buffer
    lanes: int

    def load(self, slot: Number) -> Value:
        return self.buffer[self.m.ramp(slot * self.lanes, self.lanes)]

    def store(self, slot: Number, x: Number) -> None:
        self.buffer[self.m.ramp(slot * self.lanes, self.lanes)] = x

    def get(self, at: Number) -> Complex:
        return Complex(self.load(at * 2), self.load(at * 2 + 1))

    def put(self, at: Number, x: Complex) -> None:
        self.store(at * 2, x.real)
        self.store(at * 2 + 1, x.imag)


def radices(length: int) -> list[int] | None:
    """The factors by which a transform is split. None if one would be too large."""
    found = []
    for radix in _RADICES:
        while length > 1 and not length % radix:
            found.append(radix)
            length //= radix
    return found if length == 1 else None


@functools.cache
def places(length: int) -> Array:
    """Where each frequency lies after a transform, which is at its digits reversed."""
    factors = radices(length) or [1]
    return np.arange(length).reshape(factors).T.ravel()


@functools.cache
def _roots(length: int, dtype: DType) -> Array:
    """The cosine and the sine of `-2 pi k / length` for each `k`. Those that are whole are exact."""
    turns = np.exp(np.arange(length) * (-2j * np.pi / length)).view(np.float64).reshape(length, 2)
    return np.where(np.abs(turns) < 1e-15, 0, turns).astype(dtype)


def root(line: Line, length: int, power: Number) -> Complex:
    table = line.m.constant(_roots(length, line.buffer.dtype))
    return Complex(table[power, 0], table[power, 1])


def _butterfly(x: Sequence[Complex]) -> list[Complex]:
    """The transform of two, four or an odd number of elements."""
    if (radix := len(x)) == 2:
        return [x[0].plus(x[1]), x[0].minus(x[1])]
    if radix == 4:
        (a, b), (c, d) = _butterfly(x[::2]), _butterfly(x[1::2])
        first, third = b.plus_and_minus_turned(d)
        return [a.plus(c), first, a.minus(c), third]
    half = range(1, radix // 2 + 1)
    sums, differences = [x[j].plus(x[-j]) for j in half], [x[j].minus(x[-j]) for j in half]
    results = [functools.reduce(Complex.plus, sums, x[0])] * radix
    for k in half:
        angles = [2 * math.pi * j * k / radix for j in half]
        even = _weighted(sums, list(map(math.cos, angles))).plus(x[0])
        results[k], results[-k] = even.plus_and_minus_turned(
            _weighted(differences, list(map(math.sin, angles)))
        )
    return results


def _weighted(terms: Sequence[Complex], weights: Sequence[float]) -> Complex:
    total = [part * weights[0] for part in terms[0]]
    for term, weight in zip(terms[1:], weights[1:]):
        total = [part.code.intrinsic("fmuladd", part, weight, held) for part, held in zip(term, total)]
    return Complex(*total)


def transform(line: Line, length: int) -> None:
    m, span = line.m, length
    for radix in radices(length) or ():
        step = span // radix
        for offset in m.count(step):
            powers = [offset * (k * length // span) for k in range(1, radix)] if step > 1 else []
            twiddles = [root(line, length, power) for power in powers]
            for start in m.count(length, 0, span):
                ats = [start + offset + k * step for k in range(radix)]
                results = _butterfly(list(map(line.get, ats)))
                results[1 : len(twiddles) + 1] = map(Complex.times, results[1:], twiddles)
                for at, result in zip(ats, results):
                    line.put(at, result)
        span = step

"""Tells a difference that rounding explains from one that it does not.

How far rounding can move an element depends on the program and its input: a tie in an argmax, or a
difference of nearly equal numbers, can change entirely. So the program is run several times with each
rounded result moved a little at random, and each element may be off by a few times what that moves it.
This is Monte Carlo arithmetic.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from unflow import dtypes
from unflow import prims as p
from unflow.dtypes import Array, DType
from unflow.ir.interpret import Interpreter
from unflow.ir.values import Apply, is_staged

MARGIN = 4
"""An element may be off by this many times its own rounding error."""
_PAIRS = 8
_LARGEST_JITTER = 2**-6
_SAMPLED, _LARGEST_SEARCHED = 16, 1 << 20


def is_inexact(dtype: DType) -> bool:
    return dtypes.is_float(dtype) or dtype.kind == "c"


def epsilon(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype).eps)  # type: ignore[no-untyped-call]


class Jitter:
    """Moves numbers by up to `ulps` units of rounding. A negative `ulps` moves each the opposite way."""

    def __init__(self, seed: int, ulps: float) -> None:
        self._random, self._ulps = np.random.default_rng(seed), ulps

    def __call__(self, x: Array) -> Array:
        if not is_inexact(x.dtype):
            return x
        most = np.clip(self._ulps * epsilon(x.dtype), -_LARGEST_JITTER, _LARGEST_JITTER)
        noise: Any = self._random.uniform(-1, 1, x.shape)
        if x.dtype.kind == "c":  # The error of each part follows the size of the whole.
            noise = noise + 1j * self._random.uniform(-1, 1, x.shape)
        return np.asarray(x * (1 + most * noise)).astype(x.dtype)


def jitters(ulps: float) -> Iterator[Jitter]:
    """They come in opposite pairs, since one of such a pair is certain to break a tie the other way."""
    return (Jitter(seed, sign * ulps) for seed in range(_PAIRS) for sign in (1, -1))


class JitteredInterpreter(Interpreter):
    """Runs a program as another implementation of its arithmetic might."""

    def __init__(self, jitter: Jitter | None) -> None:
        super().__init__()
        self._jitter = jitter

    def evaluate(self, apply: Apply, operands: Sequence[Array]) -> Sequence[Array]:
        jitter, results = self._jitter, None
        if jitter is None or apply.blocks or apply.effect:
            return super().evaluate(apply, operands)
        if not apply.primitive.heavy:
            results = super().evaluate(apply, operands)
            if all(_is_copied(result, operands) for result in results):
                return results
        if results is None or not isinstance(apply.primitive, p.Elementwise):
            # The error of a sum follows the size of its terms, and not that of the result.
            moved = [jitter(x) if is_staged(operand) else x for x, operand in zip(operands, apply.operands)]
            results = super().evaluate(apply, moved)
        return list(map(jitter, results))


def _is_copied(result: Array, operands: Sequence[Array]) -> bool:
    """Whether nothing was rounded: the result is discrete, or a sample of it is found among the operands."""
    if not is_inexact(result.dtype):
        return True
    numbers = result[np.isfinite(result) & (result != 0)]
    sources = [
        x for x in operands if is_inexact(x.dtype) and x.size <= max(_LARGEST_SEARCHED, 4 * result.size)
    ]
    sample = numbers[:: 1 + len(numbers) // _SAMPLED]
    return all(any((x == number).any() or (x == -number).any() for x in sources) for number in sample)


def gaps(a: Array, b: Array) -> Array:
    """How far apart each pair of elements is.

    The gap is infinite between discrete values that differ, and between a number and NaN or an infinity.
    Arrays of different shapes have one infinite gap.
    """
    if a.shape != b.shape:
        return np.array(np.inf)
    if not (is_inexact(a.dtype) and is_inexact(b.dtype)):
        return np.where(a == b, 0, np.inf)
    with np.errstate(all="ignore"):
        x, y = (each.astype(complex if each.dtype.kind == "c" else float) for each in (a, b))
        apart = np.nan_to_num(np.abs(x - y), nan=np.inf, posinf=np.inf)
    return np.where((x == y) | (np.isnan(x) & np.isnan(y)), 0, apart)


def unexplained(
    excesses: Sequence[Array], plain: Sequence[Array], jittered: Iterable[Sequence[Array | None]]
) -> list[Array]:
    """For each result, a mask of the elements whose excess is more than rounding explains.

    `excesses` are gaps, less what is allowed anyway. `plain` are the results of the program that is trusted,
    and `jittered` are those of its jittered runs, of which only as many are taken as are needed. There, None
    stands for a result that could not be computed, and so could be anything.
    """
    masks, runs = [np.asarray(excess > 0) for excess in excesses], iter(jittered)
    while any(mask.any() for mask in masks) and (run := next(runs, None)) is not None:
        for at, (excess, result, moved) in enumerate(zip(excesses, plain, run, strict=True)):
            if moved is None or moved.shape != result.shape:
                masks[at] = np.zeros_like(masks[at])
            elif masks[at].any() and excess.shape == result.shape:
                spread = gaps(moved, result)
                masks[at] = masks[at] & (excess > MARGIN * spread)
                if is_inexact(result.dtype):  # An element with no significant digit could be anything too.
                    masks[at] = masks[at] & ~(2 * spread > np.abs(result))
    return masks

"""The sine and the cosine as machine code, on whole vectors of either type of float."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from unflow.compiler.backends.llvm.doubles import series
from unflow.compiler.backends.llvm.elementary import from_c
from unflow.compiler.backends.llvm.ir import BITS, DOUBLE, FLOAT, Code, Value


class _Reduction(NamedTuple):
    """How an angle is brought within an eighth of a turn of zero, and how many terms the series then need."""

    most_angle: float
    half_pi: tuple[float, ...]
    """Its parts. All but the last have so few bits that their products with a count of turns are exact."""
    rounder: float
    """Adding it rounds a number to an integer, which then lies in the low bits."""
    terms: int


_REDUCTIONS = {
    FLOAT: _Reduction(
        6e3,
        (1.57080078125, -4.453584551811218e-06, -8.706138032721356e-10, 6.223371969669989e-14),
        1.5 * 2**23,
        5,
    ),
    DOUBLE: _Reduction(
        1e6,
        (1.5707963267341256, 6.077100506303966e-11, 2.0222662487111665e-21, 8.4784276603689e-32),
        1.5 * 2**52,
        9,
    ),
}


def _by_series(name: str, code: Code, given: Value) -> Value:
    _, half_pi, rounder, terms = _REDUCTIONS[given.kind]
    shifted, x = code.intrinsic("fmuladd", given, 2 / math.pi, rounder), given
    for part in half_pi:
        x = code.intrinsic("fmuladd", shifted - rounder, -part, x)
    quarters = code.change("bitcast", shifted, f"i{BITS[x.kind]}") + int(name == "cos")
    sine, cosine = (
        series(code, ((-1) ** n / math.factorial(2 * n + odd) for n in range(terms)), x * x) for odd in (1, 0)
    )
    y = code.select(code.equal(quarters & 1, 0), sine * x, cosine)
    return code.select(code.equal(quarters & 2, 0), y, -y)


def _wave(name: str, code: Code, x: Value) -> Value:
    """The lanes with large angles go to float64, and those with huge ones to the C library."""
    y, size = _by_series(name, code, x), code.intrinsic("fabs", x)
    with code.when(code.any_lane(is_large := size > _REDUCTIONS[x.kind].most_angle)):
        # What is loaded here is not worked on sooner, for all angles.
        code.store(x, room := code.scratch(8 * x.lanes), lanes := code.ramp(0, x.lanes))
        given, wide = code.load(room, lanes, x.kind), y
        if x.kind == FLOAT:
            precise = _by_series(name, code, code.change("fpext", given, DOUBLE))
            wide = code.select(is_large, code.change("fptrunc", precise, FLOAT), y)
        with code.when(
            code.any_lane(is_huge := code.intrinsic("fabs", given) > _REDUCTIONS[DOUBLE].most_angle)
        ):
            code.give(code.select(is_huge, from_c(code, name, given), wide))
        code.give(wide)
    return y


def sin(code: Code, x: Value) -> Value:
    return code.through(f"unflow.sin.{x.kind}", functools.partial(_wave, "sin"), x)


def cos(code: Code, x: Value) -> Value:
    return code.through(f"unflow.cos.{x.kind}", functools.partial(_wave, "cos"), x)

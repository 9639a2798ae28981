"""Functions of float32 without branches or calls, so that their loops are vectorised.

On most processors NumPy calls the C library for each element, which takes 5 to 20 times as long. These
are right to a few units in the last place. The polynomials are minimax fits, highest power first.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy import float32, int32

from unflow.kernels.jit import Float32s, Float64s, OutFloat32s, OutFloat64s, kernel, subroutine

_ZERO, _ONE, _TWO, _INF, _NAN, _PI, _HALF_PI = map(float32, (0, 1, 2, np.inf, np.nan, np.pi, np.pi / 2))
LOG_2_HIGH, LOG_2_LOW = float32(355 / 512), float32(math.log(2) - 355 / 512)
"""The first has so few bits that its product with an exponent is exact."""
_HALF_PI_HIGH = float(_HALF_PI)
ROOT_OF_HALF_BITS = 0x3F3504F3

EXP = (0.0013901311, 0.008363213, 0.041666854, 0.16666576, 0.5)
"""(exp(r) - 1 - r) / r^2, for |r| up to log(2) / 2."""
LOG = (0.2958064, 0.39988762, 0.66666687, 2.0)
"""2 atanh(s) / s in s^2, for |s| up to 0.172."""
ERF_ABOVE = (1.986783e-6, 2.8456692e-4, 0.003883371, 0.053101826, 0.19354562, 1.1283791)
ERF_BELOW = (3.7420235e-5, 0.0011855785, 0.015207303, 0.11535024, 0.5048579, 1.0)
"""Their quotient is erf(x) / x in x^2, for |x| up to 4."""
ERFC = (
    0.011684644, -0.120072335, 0.42163786, -0.6605922, 0.41370696, -0.09442309, 0.22426042, 0.23890398,
    0.28282788, 0.2820659, 0.0,
)  # fmt: skip
"""erfc(x) exp(x^2) in 2 / (2 + x), for x from 0 to 10.2."""
_ERFINV_MIDDLE = (
    -8.791057e-9, 2.3232644e-8, 4.6617066e-7, -3.4627049e-6, -4.9633477e-6, 2.1834444e-4, -0.0012527419,
    -0.004177387, 0.24664028, 1.5014094,
)  # fmt: skip
"""erfinv(x) / x in w - 2.5, for w = -log(1 - x^2) up to 5."""
_ERFINV_TAIL = (
    -2.0012743e-4, 1.0270183e-4, 0.0013491345, -0.0036756548, 0.0057394635, -0.007621669, 0.009438936,
    1.001674, 2.8329768,
)  # fmt: skip
"""The same in sqrt(w) - 3, for the rest."""
_ATAN = (
    -0.0024235062, 0.01365569, -0.036115516, 0.0627118, -0.086669385, 0.11036391, -0.14278908, 0.19999756,
    -0.3333333, 1.0,
)  # fmt: skip
"""atan(x) / x in x^2, for |x| up to 1."""
_SINE, _COSINE = (tuple((-1) ** n / math.factorial(2 * n + odd) for n in range(4, -1, -1)) for odd in (1, 0))
"""The series of sin(x) / x and cos(x) in x^2, which suffice for |x| up to pi / 4."""


@subroutine
def _polynomial(coefficients: Any, x: Any) -> Any:
    total = float32(coefficients[0])
    for at in range(1, len(coefficients)):
        total = total * x + float32(coefficients[at])
    return total


@subroutine
def _clamped(x: Any, low: Any, high: Any) -> Any:
    """NaN stays."""
    x = float32(low) if x < float32(low) else x
    return float32(high) if x > float32(high) else x


@subroutine
def _power_of_two(exponent: Any) -> Any:
    return int32(exponent + 127 << 23).view(float32)


@subroutine
def _exp_parts(x: Any) -> Any:
    """`n` and `rest`, such that exp(x) is 2^n (1 + rest)."""
    x = _clamped(x, -105, 89)
    n = np.rint(x * float32(1 / math.log(2)))
    r = x - n * LOG_2_HIGH - n * LOG_2_LOW
    # The sum leaves n in the low bits of the mantissa.
    whole = int32(float32(n + float32(1.5 * 2**23)).view(int32) - 0x4B400000)
    return whole, r + r * r * _polynomial(EXP, r)


@subroutine
def _exp(x: Any) -> Any:
    n, rest = _exp_parts(x)
    # In two steps, since 2^n alone may overflow or be subnormal.
    return (_ONE + rest) * _power_of_two(n >> 1) * _power_of_two(n - (n >> 1))


@subroutine
def _expm1(x: Any) -> Any:
    n, rest = _exp_parts(_clamped(x, -20, 89))
    half = _power_of_two(n - 1)
    return math.copysign(rest if n == 0 else (rest * half + (half - float32(0.5))) * _TWO, x)


@subroutine
def _log(x: Any) -> Any:
    subnormal = x < float32(2.0**-126)
    bits = float32(x * float32(2**23) if subnormal else x).view(int32)
    exponent = int32(bits - ROOT_OF_HALF_BITS) >> 23
    mantissa = int32(bits - (exponent << 23)).view(float32)
    s = (mantissa - _ONE) / (mantissa + _ONE)
    n = float32(int32(exponent)) - (float32(23) if subnormal else _ZERO)
    y = s * _polynomial(LOG, s * s) + n * LOG_2_LOW + n * LOG_2_HIGH
    y = y if x < _INF else x
    return _NAN if x < _ZERO else -_INF if x == _ZERO else y


@subroutine
def _log1p(x: Any) -> Any:
    rounded = _ONE + x
    y = _log(rounded) * (x / (rounded - _ONE))
    return x if (rounded == _ONE) | (x == _INF) else y


@subroutine
def _atan2(y: Any, x: Any) -> Any:
    up, across = abs(y), abs(x)
    steep = up > across
    ratio = (across if steep else up) / (up if steep else across)
    ratio = ratio if up != across else _ONE if up > _ZERO else _ZERO
    angle = ratio * _polynomial(_ATAN, ratio * ratio)
    angle = _HALF_PI - angle if steep else angle
    return math.copysign(_PI - angle if math.copysign(_ONE, x) < _ZERO else angle, y)


@kernel
def exp(x: Float32s, out: OutFloat32s) -> None:
    for at in range(len(out)):
        out[at] = _exp(x[at])


@kernel
def expm1(x: Float32s, out: OutFloat32s) -> None:
    for at in range(len(out)):
        out[at] = _expm1(x[at])


@kernel
def log(x: Float32s, out: OutFloat32s) -> None:
    for at in range(len(out)):
        out[at] = _log(x[at])


@kernel
def log1p(x: Float32s, out: OutFloat32s) -> None:
    for at in range(len(out)):
        out[at] = _log1p(x[at])


@kernel
def sigmoid(x: Float32s, out: OutFloat32s) -> None:
    for at in range(len(out)):
        out[at] = _ONE / (_ONE + _exp(-x[at]))


@kernel
def tanh(x: Float32s, out: OutFloat32s) -> None:
    for at in range(len(out)):
        less = _expm1(-_TWO * abs(x[at]))
        out[at] = math.copysign(less / (less + _TWO), x[at])


@kernel
def softplus(x: Float32s, out: OutFloat32s) -> None:
    for at in range(len(out)):
        out[at] = _log1p(_exp(-abs(x[at]))) + (x[at] if x[at] > _ZERO else _ZERO)


@kernel
def elu(x: Float32s, out: OutFloat32s) -> None:
    for at in range(len(out)):
        below = _expm1(x[at])
        out[at] = below if x[at] < _ZERO else x[at]


@kernel
def erf(x: Float32s, out: OutFloat32s) -> None:
    for at in range(len(out)):
        z = _clamped(x[at], -4, 4)
        y = _clamped(z * _polynomial(ERF_ABOVE, z * z) / _polynomial(ERF_BELOW, z * z), -1, 1)
        out[at] = math.copysign(_ONE, z) if abs(z) == float32(4) else y


@kernel
def erfc(x: Float32s, out: OutFloat32s) -> None:
    for at in range(len(out)):
        z = _clamped(abs(x[at]), 0, 10.2)
        high = int32(float32(z).view(int32) & ~0xFFF).view(float32)
        lost = high * high - z * z + (z - high) * (z + high)  # In rounding z * z, which exp would magnify.
        tail = _polynomial(ERFC, _TWO / (_TWO + z)) * (_ONE - lost) * _exp(-z * z)
        out[at] = _TWO - tail if x[at] < _ZERO else tail


@kernel
def erfinv(x: Float32s, out: OutFloat32s) -> None:
    for at in range(len(out)):
        w = -_log((_ONE - x[at]) * (_ONE + x[at]))
        middle = _polynomial(_ERFINV_MIDDLE, w - float32(2.5))
        tail = _polynomial(_ERFINV_TAIL, math.sqrt(w) - float32(3))
        out[at] = x[at] * (middle if w < float32(5) else w if w == _INF else tail) + _ZERO


@kernel
def atan(x: Float32s, out: OutFloat32s) -> None:
    for at in range(len(out)):
        out[at] = _atan2(x[at], _ONE)


@kernel
def atan2(y: Float32s, x: Float32s, out: OutFloat32s) -> None:
    for at in range(len(out)):
        out[at] = _atan2(y[at], x[at])


@kernel
def tan(x: Float32s, out: OutFloat32s) -> None:
    for at in range(len(out)):
        quarters = np.rint(x[at] * (2 / math.pi))
        r = float32(x[at] - quarters * _HALF_PI_HIGH - quarters * (math.pi / 2 - _HALF_PI_HIGH))
        sine, cosine = r * _polynomial(_SINE, r * r), _polynomial(_COSINE, r * r)
        even = np.rint(quarters / 2) == quarters / 2
        out[at] = x[at] if x[at] == _ZERO else (sine if even else -cosine) / (cosine if even else sine)
    for at in range(len(out)):
        if abs(x[at]) > float32(100):  # Here, a double is too short for pi.
            out[at] = math.tan(x[at])


@kernel
def asin(x: Float32s, out: OutFloat32s) -> None:
    for at in range(len(out)):
        out[at] = _atan2(x[at], math.sqrt((_ONE - x[at]) * (_ONE + x[at])))


@kernel
def acos(x: Float32s, out: OutFloat32s) -> None:
    for at in range(len(out)):
        out[at] = _atan2(math.sqrt((_ONE - x[at]) * (_ONE + x[at])), x[at])


# NumPy lacks these, so they are the C library's, an element at a time.


@kernel
def erf64(x: Float64s, out: OutFloat64s) -> None:
    for at in range(len(out)):
        out[at] = math.erf(x[at])


@kernel
def erfc64(x: Float64s, out: OutFloat64s) -> None:
    for at in range(len(out)):
        out[at] = math.erfc(x[at])


@kernel
def lgamma64(x: Float64s, out: OutFloat64s) -> None:
    for at in range(len(out)):
        out[at] = math.lgamma(x[at])

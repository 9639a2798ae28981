"""Primitives that work on each element alone, with broadcasting."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from unflow import dtypes
from unflow.dtypes import Array, DType, bool_, float32, float64, int32, int64
from unflow.errors import Error
from unflow.ir.sizes import CannotStage, Size, larger, same, smaller
from unflow.ir.values import Primitive, Range, Staged, Tensor, Type, is_staged, type_of
from unflow.kernels import elementary
from unflow.kernels.jit import Kernel
from unflow.prims.axes import broadcast_axes
from unflow.prims.checks import size_arithmetic
from unflow.prims.fast_paths import MANY, converted, from_c, selected, with_kernel
from unflow.prims.shapes import broadcast_shapes, from_sizes, is_shape_arithmetic, on_sizes, scalar, to_sizes

FLOAT32 = frozenset({float32})
FLOATS = FLOAT32 | {float64}
INTEGERS = frozenset({int32, int64})
NUMBERS = FLOATS | INTEGERS
BOOLS = frozenset({bool_})
_FEW_CHANNELS = 8


def alike(*operands: Any) -> tuple[Tensor, ...]:
    """Give Python numbers and sizes the dtype of the tensors among them."""
    tensors = [operand for operand in operands if isinstance(operand, Staged | np.ndarray | np.generic)]
    if len(tensors) == len(operands):
        return operands
    dtype = tensors[0].dtype
    return tuple(constant(operand, dtype) for operand in operands)


def constant(value: Any, dtype: DType) -> Tensor:
    """A number or a size as a scalar. A tensor stays as it is."""
    if isinstance(value, Staged | np.ndarray | np.generic):
        return value
    return cast(scalar(value), dtype) if isinstance(value, Size) else np.array(value, dtype)


_MANY_COMPLEX = 512


class Elementwise(Primitive):
    """A primitive that computes each element of its result from those at the same place in its operands.

    `function` is the NumPy rule. `dtype` is the result's, where that is not the last operand's. `on_sizes` is
    the same function on symbolic sizes.
    """

    oblivious = True
    any_rank = True
    source_axes = staticmethod(broadcast_axes)

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        *,
        dtype: DType | None = None,
        on_sizes: Callable[..., Any] | None = None,
        needs_floats: bool = False,
        keeps_finite: bool = False,
    ) -> None:
        super().__init__(name)
        self.numpy = function  # type: ignore[method-assign]
        self.dtype, self._on_sizes, self._needs_floats = dtype, on_sizes, needs_floats
        self.keeps_finite = keeps_finite

    def __call__(self, *operands: Any, **params: Any) -> Tensor:
        operands = alike(*operands)
        if len(operands) == 2 and operands[0].dtype != operands[1].dtype:
            raise Error(f"{self.name} needs one dtype, not {operands[0].dtype} and {operands[1].dtype}")
        if self._needs_floats and (dtype := type_of(operands[0]).dtype) is not None and dtype.kind in "biu":
            raise Error(
                f"{self.name} needs floats, not {dtype}"
            )  # NumPy would give floats, against the type.
        return super().__call__(*operands, **params)

    def infer(self, *operands: Tensor, **params: Any) -> Type:
        return Type(self.dtype or operands[-1].dtype, broadcast_shapes(*(type_of(x).shape for x in operands)))

    def simplify(self, *operands: Tensor, **params: Any) -> Tensor | None:
        if self._on_sizes is None or not is_shape_arithmetic(*operands):
            return None
        try:
            function = np.frompyfunc(self._on_sizes, len(operands), 1)
            return size_arithmetic(function, *operands, dtype=self.dtype or operands[0].dtype)
        except CannotStage:  # A comparison that only run time can decide.
            return None

    def can_fail(self, *operands: Tensor, **params: Any) -> bool:
        return False

    def value_range(
        self, range_of: Callable[[Tensor], Range], /, *operands: Tensor, **_: Any
    ) -> Range | None:
        if self._on_sizes is None:
            return None
        corners = list(itertools.starmap(self._on_sizes, itertools.product(*map(range_of, operands))))
        return min(corners), max(corners)


class Partial(Elementwise):
    """A division or a power, which fails for some integers as its second operand."""

    def can_fail(self, x: Tensor, y: Tensor) -> bool:
        return dtypes.is_integer(y.dtype) and not (isinstance(y, np.ndarray) and (y > 0).all())

    def value_range(self, range_of: Callable[[Tensor], Range], /, x: Tensor, y: Tensor) -> Range | None:
        least, greatest = range_of(y)
        if least <= 0:
            return None
        return (0, greatest - 1) if self is floor_mod else super().value_range(range_of, x, y)


class Arithmetic(Elementwise):
    """NumPy is slow to convert float16 on the way, and to broadcast over the few channels of a picture."""

    def specialize(self, x: Tensor, y: Tensor) -> Callable[..., Any] | None:
        if x.dtype == dtypes.float16:
            return through_float32(self.numpy)
        if x.ndim >= 3 and y.ndim and type(depth := y.shape[-1]) is int and 1 < depth <= _FEW_CHANNELS:
            by_channel = same(x.shape[-1], depth) and all(same(size, 1) for size in y.shape[-3:-1])
            return self._by_whole_rows if by_channel else None
        return None

    def _by_whole_rows(self, x: Array, y: Array) -> Array:
        return self.numpy(x, y if x.size < MANY else np.tile(y, (x.shape[-2], 1)))


class Where(Elementwise):
    def __call__(self, condition: Any, x: Any, y: Any) -> Tensor:
        x, y = alike(x, y)
        self.require_one_dtype(x, y)
        return Primitive.__call__(self, condition, x, y)

    def simplify(self, condition: Tensor, x: Tensor, y: Tensor) -> Tensor | None:
        if not is_staged(condition) and is_shape_arithmetic(x, y):
            return on_sizes(lambda x, y: np.where(condition, x, y), x, y)
        return None


class Cast(Elementwise):
    def __init__(self, name: str) -> None:
        super().__init__(name, _converted, keeps_finite=True)

    def __call__(self, x: Tensor, dtype: DType) -> Tensor:
        return x if x.dtype == dtype else Primitive.__call__(self, x, dtype=dtype)

    def infer(self, x: Tensor, *, dtype: DType) -> Type:
        return Type(dtype, type_of(x).shape)

    def simplify(self, x: Tensor, *, dtype: DType) -> Tensor | None:
        if dtype == int32 and is_shape_arithmetic(x):
            return size_arithmetic(lambda elements: elements, x, dtype=dtype)
        return from_sizes(to_sizes(x), dtype, x.shape) if dtype == int64 and x.known is not None else None

    def value_range(self, range_of: Callable[[Tensor], Range], /, x: Tensor, *, dtype: DType) -> Range | None:
        return range_of(x) if x.dtype.kind in "biu" else None


def _converted(x: Array, *, dtype: DType) -> Array:
    return converted(x.real if x.dtype.kind == "c" and dtype.kind != "c" else x, dtype)


def through_float32(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compute floats under 32 bits in float32, and keep the first operand's dtype."""

    def widened(*operands: Array, **params: Any) -> Array:
        dtype = operands[0].dtype
        if dtypes.is_narrow_float(dtype):
            operands = tuple(converted(x, float32) if x.dtype == dtype else x for x in operands)
        result = np.asarray(function(*operands, **params))
        return result if result.dtype == dtype else converted(result, dtype)

    return widened


def _nonzero(divisor: Array, x: Array) -> Array:
    if dtypes.is_integer(divisor.dtype) and x.size and not divisor.all():
        raise Error("integer division by zero")
    return divisor


def _floor_divide(x: Array, y: Array) -> Array:
    # TensorFlow floors the rounded quotient; NumPy's own floors the exact one.
    return x // _nonzero(y, x) if dtypes.is_integer(x.dtype) else np.floor(x / y)


def _truncate_divide(x: Array, y: Array) -> Array:
    return (x - np.fmod(x, _nonzero(y, x))) // y if dtypes.is_integer(x.dtype) else np.trunc(x / y)


def _power(x: Array, y: Array) -> Array:
    if y.dtype.kind == "i" and x.size and (y < 0).any():
        raise Error("integers to negative integer powers are not allowed")
    if y.size == 1 and y.dtype.kind == "f" and y.item() == 0.5:  # NumPy takes a root, which -inf and -0 lack.
        return np.where(x == -np.inf, -x, np.power(x, y) + 0)
    return np.power(x, y)


_real_exp = with_kernel(np.exp, elementary.exp)


def _exp(x: Array) -> Array:
    """NumPy takes complex numbers one at a time, and the sines of float32 a vector at a time."""
    if x.dtype != dtypes.complex64 or x.size < _MANY_COMPLEX:
        return _real_exp(x)
    size, angle, result = _real_exp(x.real), np.ascontiguousarray(x.imag), np.empty(x.shape, x.dtype)
    np.multiply(size, np.cos(angle), out=result.real)
    np.multiply(size, np.sin(angle), out=result.imag)
    return result if np.isfinite(result.view(dtypes.float32)).all() else np.exp(x)


def _leaky_relu(x: Array, *, alpha: float) -> Array:
    return selected(x > 0, x, x * np.array(alpha, x.dtype))


def _activation(name: str, formula: Callable[[Array], Array], kernel: Kernel) -> Elementwise:
    rule = through_float32(with_kernel(formula, kernel))
    return Elementwise(name, rule, needs_floats=True, keeps_finite=True)


def _clip(x: Array, *, low: float, high: float) -> Array:
    return np.minimum(np.maximum(x, np.array(low, x.dtype)), np.array(high, x.dtype))


add: Elementwise = Arithmetic("add", np.add, on_sizes=operator.add, keeps_finite=True)
subtract: Elementwise = Arithmetic("subtract", np.subtract, on_sizes=operator.sub, keeps_finite=True)
multiply: Elementwise = Arithmetic("multiply", np.multiply, on_sizes=operator.mul, keeps_finite=True)
divide: Elementwise = Arithmetic("divide", np.divide, needs_floats=True)
floor_divide = Partial("floor_divide", _floor_divide, on_sizes=operator.floordiv)
floor_mod = Partial("floor_mod", lambda x, y: np.mod(x, _nonzero(y, x)), on_sizes=operator.mod)
truncate_divide = Partial("truncate_divide", _truncate_divide)
truncate_mod = Partial("truncate_mod", lambda x, y: np.fmod(x, _nonzero(y, x)))
power = Partial("power", _power)
maximum: Elementwise = Arithmetic("maximum", np.maximum, on_sizes=larger, keeps_finite=True)
minimum: Elementwise = Arithmetic("minimum", np.minimum, on_sizes=smaller, keeps_finite=True)
negative = Elementwise("negative", np.negative, on_sizes=operator.neg, keeps_finite=True)
absolute = Elementwise("absolute", np.absolute, keeps_finite=True)
sign = Elementwise("sign", np.sign)
floor = Elementwise("floor", np.floor)
ceil = Elementwise("ceil", np.ceil)
rint = Elementwise("rint", np.rint)
relu = Elementwise("relu", lambda x: np.maximum(x, np.zeros((), x.dtype)), keeps_finite=True)
leaky_relu = Elementwise("leaky_relu", _leaky_relu, keeps_finite=True)
clip = Elementwise("clip", _clip, keeps_finite=True)

_of_floats = functools.partial(Elementwise, needs_floats=True)
sqrt = _of_floats("sqrt", np.sqrt)
exp = _of_floats("exp", _exp)
log = _of_floats("log", with_kernel(np.log, elementary.log))
log1p = _of_floats("log1p", through_float32(with_kernel(np.log1p, elementary.log1p)))
expm1 = _of_floats("expm1", through_float32(with_kernel(np.expm1, elementary.expm1)))
sin = _of_floats("sin", np.sin, keeps_finite=True)
cos = _of_floats("cos", np.cos, keeps_finite=True)
tanh = _of_floats("tanh", with_kernel(np.tanh, elementary.tanh), keeps_finite=True)
erf = _of_floats("erf", through_float32(from_c(math.erf, elementary.erf, elementary.erf64)))
erfc = _of_floats("erfc", through_float32(from_c(math.erfc, elementary.erfc, elementary.erfc64)))
sigmoid = _activation("sigmoid", lambda x: 1 / (1 + np.exp(-x)), elementary.sigmoid)
softplus = _activation("softplus", lambda x: np.logaddexp(x, 0), elementary.softplus)
elu = _activation("elu", lambda x: np.where(x < 0, np.expm1(x), x), elementary.elu)

equal = Elementwise("equal", np.equal, dtype=bool_, on_sizes=operator.eq)
not_equal = Elementwise("not_equal", np.not_equal, dtype=bool_, on_sizes=operator.ne)
less = Elementwise("less", np.less, dtype=bool_, on_sizes=operator.lt)
less_equal = Elementwise("less_equal", np.less_equal, dtype=bool_, on_sizes=operator.le)
is_nan = Elementwise("is_nan", np.isnan, dtype=bool_)
is_inf = Elementwise("is_inf", np.isinf, dtype=bool_)
logical_and = Elementwise("logical_and", np.logical_and)
logical_or = Elementwise("logical_or", np.logical_or)
logical_not = Elementwise("logical_not", np.logical_not)
where = Where("where", selected, keeps_finite=True)
cast = Cast("cast")


def greater(x: Any, y: Any) -> Tensor:
    return less(y, x)


def greater_equal(x: Any, y: Any) -> Tensor:
    return less_equal(y, x)

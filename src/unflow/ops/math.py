"""Elementwise arithmetic, comparison and casts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

import numpy as np

from unflow import dtypes
from unflow import prims as p
from unflow.dtypes import Array, DType, bool_, complex64, float32, float64, is_integer
from unflow.errors import Error
from unflow.ir.sizes import CannotStage, same
from unflow.ir.values import Tensor, Type, type_of
from unflow.kernels import elementary
from unflow.kernels.jit import Kernel
from unflow.ops.framework.registry import op
from unflow.prims.axes import broadcast_axes
from unflow.prims.fast_paths import with_kernel
from unflow.prims.host import host, like_first


def register_plain(count: int, table: Mapping[str, Callable[..., Tensor]], module: str = __name__) -> None:
    """Declare ops of `module` that have `count` inputs and no attrs. A key may hold several names."""
    for names, function in table.items():
        apply = _positional(count, function)
        apply.__module__ = module
        op(*names.split())(apply)


def _positional(count: int, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def apply(*inputs: Tensor) -> Tensor:
        if len(inputs) != count:  # NumPy would write its result into one more.
            raise Error(f"it has {len(inputs)} inputs, and takes {count}")
        return function(*inputs)

    return apply


_KERNELS: dict[Callable[..., Array], Kernel] = {
    np.arcsin: elementary.asin,
    np.arccos: elementary.acos,
    np.arctan: elementary.atan,
    np.arctan2: elementary.atan2,
    np.tan: elementary.tan,
}


@functools.cache
def on_numpy(function: Callable[..., Array]) -> p.Elementwise:
    rule = with_kernel(function, _KERNELS[function]) if function in _KERNELS else function
    return p.Elementwise(function.__name__, p.through_float32(rule))


def _shift(ufunc: np.ufunc) -> p.Elementwise:
    # TensorFlow clamps the count to the width of the type.
    return p.Elementwise(
        ufunc.__name__, lambda x, y: ufunc(x, np.clip(y, 0, 8 * x.itemsize - 1).astype(x.dtype))
    )


register_plain(
    1,
    {
        "Neg": p.negative,
        "Abs": p.absolute,
        "Sign": p.sign,
        "Floor": p.floor,
        "Ceil": p.ceil,
        "Sqrt": p.sqrt,
        "Exp": p.exp,
        "Log": p.log,
        "Sin": p.sin,
        "Cos": p.cos,
        "Tanh": p.tanh,
        "Erf": p.erf,
        "Erfc": p.erfc,
        "Sigmoid": p.sigmoid,
        "IsNan": p.is_nan,
        "IsInf": p.is_inf,
        "LogicalNot": p.logical_not,
        "Log1p": p.log1p,
        "Expm1": p.expm1,
        "Tan": on_numpy(np.tan),
        "Asin": on_numpy(np.arcsin),
        "Acos": on_numpy(np.arccos),
        "Atan": on_numpy(np.arctan),
        "Sinh": on_numpy(np.sinh),
        "Cosh": on_numpy(np.cosh),
        "Asinh": on_numpy(np.arcsinh),
        "Acosh": on_numpy(np.arccosh),
        "Atanh": on_numpy(np.arctanh),
        "Conj": on_numpy(np.conjugate),
        "Invert": on_numpy(np.invert),
    },
)
register_plain(
    2,
    {
        "Add AddV2": p.add,
        "Sub": p.subtract,
        "Mul": p.multiply,
        "FloorDiv": p.floor_divide,
        "FloorMod": p.floor_mod,
        "TruncateDiv": p.truncate_divide,
        "Mod TruncateMod": p.truncate_mod,
        "Pow": p.power,
        "Maximum": p.maximum,
        "Minimum": p.minimum,
        "Less": p.less,
        "LessEqual": p.less_equal,
        "Greater": p.greater,
        "GreaterEqual": p.greater_equal,
        "LogicalAnd": p.logical_and,
        "LogicalOr": p.logical_or,
        "Atan2": on_numpy(np.arctan2),
        "NextAfter": on_numpy(np.nextafter),
        "BitwiseAnd": on_numpy(np.bitwise_and),
        "BitwiseOr": on_numpy(np.bitwise_or),
        "BitwiseXor": on_numpy(np.bitwise_xor),
        "LeftShift": _shift(np.left_shift),
        "RightShift": _shift(np.right_shift),
    },
)
register_plain(3, {"SelectV2": p.where})


@op("Div", "RealDiv")
def Div(x: Tensor, y: Tensor) -> Tensor:
    return p.truncate_divide(x, y) if is_integer(x.dtype) else p.divide(x, y)


@op("Reciprocal", "Inv")
def Reciprocal(x: Tensor) -> Tensor:
    return Div(p.constant(1, x.dtype), x)


@op
def Rsqrt(x: Tensor) -> Tensor:
    return p.divide(1, p.sqrt(x))


@op
def Square(x: Tensor) -> Tensor:
    return p.multiply(x, x)


@op
def SquaredDifference(x: Tensor, y: Tensor) -> Tensor:
    difference = p.subtract(x, y)
    return difference * conjugate(difference)


def widened(x: Tensor) -> Tensor:
    """`x` as float32 if it is a float of under 32 bits, and otherwise as it is."""
    return p.cast(x, float32) if dtypes.is_narrow_float(x.dtype) else x


def conjugate(x: Tensor) -> Tensor:
    return on_numpy(np.conjugate)(x) if x.dtype.kind == "c" else x


@op("Round", "Rint")
def Round(x: Tensor) -> Tensor:
    return x if is_integer(x.dtype) else p.rint(x)


@op
def DivNoNan(x: Tensor, y: Tensor) -> Tensor:
    return p.where(p.equal(y, 0), 0, p.divide(x, y))


@op
def MulNoNan(x: Tensor, y: Tensor) -> Tensor:
    return p.where(p.equal(y, 0), 0, p.multiply(x, y))


@op
def Xdivy(x: Tensor, y: Tensor) -> Tensor:
    return p.where(p.equal(x, 0), 0, p.divide(x, y))


@op
def Xlogy(x: Tensor, y: Tensor) -> Tensor:
    return p.where(p.equal(x, 0), 0, x * p.log(y))


@op
def Xlog1py(x: Tensor, y: Tensor) -> Tensor:
    return p.where(p.equal(x, 0), 0, x * p.log1p(y))


@op
def IsFinite(x: Tensor) -> Tensor:
    return p.less(p.absolute(x), np.inf)


@op("AddN", "AccumulateNV2", ignore="shape")
def AddN(*inputs: Tensor) -> Tensor:
    for x in inputs[1:]:
        require_same_shape(inputs[0], x)
    return functools.reduce(p.add, inputs)


def require_same_shape(x: Tensor, y: Tensor) -> None:
    if x.ndim != y.ndim:
        raise Error(f"inputs must have one shape, not {list(x.shape)} and {list(y.shape)}")
    for a, b in zip(x.shape, y.shape):
        p.require_same(a, b, "inputs must have one shape, but an axis has the sizes {} and {}")


@op
def ClipByValue(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    for bound in (low, high):
        if bound.ndim:
            require_same_shape(x, bound)
    return p.maximum(p.minimum(x, high), low)


@op
def Equal(x: Tensor, y: Tensor, *, incompatible_shape_error: bool = True) -> Tensor:
    return p.equal(x, y) if incompatible_shape_error or _broadcastable(x, y) else np.array(False)


@op
def NotEqual(x: Tensor, y: Tensor, *, incompatible_shape_error: bool = True) -> Tensor:
    return p.not_equal(x, y) if incompatible_shape_error or _broadcastable(x, y) else np.array(True)


def _broadcastable(x: Tensor, y: Tensor) -> bool:
    if type_of(x).shape == () or type_of(y).shape == ():
        return True
    try:
        shape = p.broadcast_shapes(x.shape, y.shape)
    except Error:
        return False
    pairs = zip(x.shape[::-1], y.shape[::-1])
    if not all(same(a, b) or same(a, 1) or same(b, 1) for a, b in pairs):
        raise CannotStage(f"it is not known whether the shapes broadcast to {shape}")
    return True


@op
def ApproximateEqual(x: Tensor, y: Tensor, *, tolerance: float = 1e-5) -> Tensor:
    require_same_shape(x, y)
    return p.less(p.absolute(x - y), tolerance)


@op
def Select(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Choose between two tensors of one shape. A scalar condition picks all, and a vector whole rows."""
    require_same_shape(x, y)
    if condition.ndim == 1 and x.ndim > 1:
        p.require_same(condition.shape[0], x.shape[0], "the condition has {} rows, and the values {}")
        condition = p.expand_dims(condition, range(1, x.ndim))
    elif condition.ndim:
        require_same_shape(condition, x)
    return p.where(condition, x, y)


@op
def Cast(x: Tensor, *, DstT: DType, Truncate: bool = False) -> Tensor:
    if Truncate and dtypes.is_float(x.dtype) and dtypes.is_float(DstT) and DstT.itemsize < x.dtype.itemsize:
        x = _drop_low_bits(x, dtype=DstT)
    if x.dtype.hasobject and x.dtype != DstT:
        raise Error(f"strings cannot be cast to {DstT}")
    return p.cast(x, DstT)


@host(like_first, source_axes=broadcast_axes)
def _drop_low_bits(x: Array, *, dtype: DType) -> Array:
    import ml_dtypes

    bits = x.view(f"u{x.itemsize}")
    dropped = bits.dtype.type(ml_dtypes.finfo(x.dtype).nmant - ml_dtypes.finfo(dtype).nmant)  # type: ignore[no-untyped-call]
    return np.where(np.isnan(x), x, (bits >> dropped << dropped).view(x.dtype))


@op
@host(
    lambda real, imag, *, Tout: Type(Tout, p.broadcast_shapes(real.shape, imag.shape)),
    source_axes=broadcast_axes,
)
def Complex(real: Array, imag: Array, *, Tout: DType = complex64) -> Array:
    result = np.empty(np.broadcast_shapes(real.shape, imag.shape), Tout)
    result.real, result.imag = real, imag
    return result


def _real_valued(name: str, function: Callable[[Array], Array]) -> Callable[..., Tensor]:
    def compute(x: Array, *, Tout: DType = float32) -> Array:
        return np.asarray(function(x), Tout)

    compute.__name__ = name
    return op(host(lambda x, *, Tout: Type(Tout, type_of(x).shape), source_axes=broadcast_axes)(compute))


Real = _real_valued("Real", np.real)
Imag = _real_valued("Imag", np.imag)
Angle = _real_valued("Angle", lambda x: on_numpy(np.arctan2).numpy(x.imag, x.real))
ComplexAbs = _real_valued("ComplexAbs", np.absolute)


@op
@host(lambda x: Type(dtypes.uint8, type_of(x).shape), source_axes=broadcast_axes)
def PopulationCount(x: Array) -> Array:
    return np.bitwise_count(x.view(f"u{x.itemsize}"))


@op
@host(
    lambda x: Type(dtypes.int32, type_of(x).shape),
    source_axes=broadcast_axes,
    value_range=lambda range_of, x, *, boundaries: (0, len(boundaries)),
)
def Bucketize(x: Array, *, boundaries: tuple[float, ...]) -> Array:
    """The number of boundaries that are at most x; NaN is past them all."""
    edges = np.array(boundaries, float32)
    if (edges[1:] < edges[:-1]).any():
        raise Error("the boundaries must be sorted")
    return edges.searchsorted(x if x.dtype == float64 else x.astype(float32, copy=False), "right").astype(
        np.int32
    )


@op
def ToBool(x: Tensor) -> Tensor:
    """The truth value of a tensor.

    A scalar is true unless it is zero or empty text. Any other tensor is true unless it is empty.
    """
    if type_of(x).dtype is None or type_of(x).shape is None:
        return _truth(x)
    if x.ndim:
        return p.not_equal(p.scalar(p.size_of(x)), 0)
    return x if x.dtype == bool_ else p.not_equal(x, dtypes.zeros((), x.dtype))


@host(Type(bool_, ()))
def _truth(x: Array) -> Array:
    return ToBool(x)

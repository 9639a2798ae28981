"""TensorFlow's data types as NumPy dtypes.

Strings, resources and variants are object arrays. Quantised types are their storage integers.
"""

import functools
from typing import Any, TypeAlias

import numpy as np

from unflow.errors import UnsupportedError

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Tensors: TypeAlias = dict[str, Array]
DType: TypeAlias = np.dtype[Any]

bool_ = np.dtype(np.bool_)
int8, int16, int32, int64 = (np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
float16, float32, float64 = (np.dtype(f"float{bits}") for bits in (16, 32, 64))
complex64, complex128 = np.dtype(np.complex64), np.dtype(np.complex128)
string = opaque = np.dtype(object)

# By number in TensorFlow's DataType. The first number of a NumPy name is the one written back.
_NUMPY_NAMES = {
    1: "float32", 2: "float64", 3: "int32", 4: "uint8", 5: "int16", 6: "int8", 7: "object",
    8: "complex64", 9: "int64", 10: "bool", 14: "bfloat16", 17: "uint16", 18: "complex128",
    19: "float16", 22: "uint32", 23: "uint64", 24: "float8_e5m2", 25: "float8_e4m3fn",
    26: "float8_e4m3fnuz", 27: "float8_e4m3b11fnuz", 28: "float8_e5m2fnuz", 29: "int4", 30: "uint4",
    31: "int2", 32: "uint2", 33: "float4_e2m1fn",
    11: "int8", 12: "uint8", 13: "int32", 15: "int16", 16: "uint16", 20: "object", 21: "object",
}  # fmt: skip
_NUMBERS = {name: number for number, name in reversed(_NUMPY_NAMES.items())}
_REF_OFFSET = 100


def without_ref(datatype: int) -> int:
    """DT_FLOAT for DT_FLOAT_REF, and so on."""
    return datatype - _REF_OFFSET if datatype > _REF_OFFSET else datatype


@functools.cache
def from_datatype(datatype: int) -> DType:
    name = _NUMPY_NAMES.get(without_ref(datatype))
    if name is None:
        raise UnsupportedError(f"TensorFlow's data type number {datatype} is not supported")
    return from_numpy_name(name)


def from_numpy_name(name: str) -> DType:
    """The dtype that NumPy or ml_dtypes calls by this name."""
    if name in np.sctypeDict:
        return np.dtype(name)
    import ml_dtypes  # Slow to import, and few models need it.

    if not hasattr(ml_dtypes, name):
        raise UnsupportedError(
            f"the data type {name} needs ml-dtypes 0.5 or later, and {ml_dtypes.__version__} is installed"
        )
    return np.dtype(getattr(ml_dtypes, name))


@functools.cache
def to_datatype(dtype: DType) -> int:
    name = "object" if dtype.kind in "SUT" else dtype.name
    if name not in _NUMBERS:
        raise UnsupportedError(f"TensorFlow has no data type for NumPy's {dtype}")
    return _NUMBERS[name]


def from_name(name: str) -> DType:
    """The dtype that TensorFlow's Python API calls `float32`, `string` and so on."""
    if name != "string" and name not in _NUMBERS:
        raise UnsupportedError(f"the data type {name!r} is not supported")
    return string if name == "string" else from_datatype(_NUMBERS[name])


def is_float(dtype: DType) -> bool:
    """True for real floating-point types, bfloat16 and the 8-bit ones included."""
    return dtype.kind == "f" or (dtype.kind == "V" and "float" in dtype.name)


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def is_narrow_float(dtype: DType) -> bool:
    """True for the floats under 32 bits, whose sums and special functions go through float32."""
    return dtype.itemsize < 4 and is_float(dtype)


def tolerances(dtype: DType) -> tuple[float, float]:
    """How far two answers of a float type may be apart: relatively, and as a share of the largest value."""
    if dtype in (float64, complex128):
        return 1e-7, 1e-9
    if dtype in (float32, complex64):
        return 1e-4, 1e-5
    return (1e-2, 1e-2) if dtype == float16 else (4e-2, 4e-2)


def name_of(dtype: DType) -> str:
    return "string" if dtype == string else dtype.name


def zeros(shape: tuple[int, ...], dtype: DType) -> Array:
    """Zeros, or empty strings."""
    return np.full(shape, b"", dtype) if dtype == string else np.zeros(shape, dtype)


def boxed(item: object) -> Array:
    """A scalar tensor that holds a string, a resource or a variant."""
    box = np.empty((), opaque)
    box[()] = item
    return box

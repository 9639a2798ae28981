"""Between numbers and strings."""

from __future__ import annotations

import numpy as np

from unflow import prims as p
from unflow.dtypes import Array, DType, bool_, float32, is_float, is_integer, name_of, string, uint64
from unflow.errors import Error, UnsupportedError
from unflow.ir.values import Tensor, Type, type_of
from unflow.kernels.strings.numerals import LONGEST_INTEGER, MOST_DECIMALS, write_decimals
from unflow.ops.framework.registry import op
from unflow.ops.strings import string_tensor
from unflow.prims.axes import broadcast_axes, span_axes
from unflow.prims.host import host
from unflow.prims.numerals import format_integers, parse_numbers
from unflow.prims.strings import check_room

_WIDEST = 1_000_000


@op
def StringToNumber(x: Tensor, *, out_type: DType = float32) -> Tensor:
    return parse_numbers(*p.pack(x), dtype=out_type)


@op
def AsString(
    x: Tensor,
    *,
    precision: int = -1,
    scientific: bool = False,
    shortest: bool = False,
    width: int = -1,
    fill: bytes = b"",
) -> Tensor:
    dtype = x.dtype
    is_real_or_complex = is_float(dtype) or dtype.kind == "c"
    if not is_real_or_complex and dtype != string and (scientific or shortest or precision >= 0):
        raise Error(f"scientific, shortest and precision are not for {name_of(dtype)}")
    if width > _WIDEST:
        raise Error(f"the width must be at most {_WIDEST}, not {width}")
    if scientific and shortest:
        raise Error("scientific and shortest exclude each other")
    if len(fill) > 1 or fill not in b" +-0#":
        raise Error(f"the fill must be empty or one of ' +-0#', not {fill!r}")
    if is_integer(dtype) and dtype != uint64 and width <= 0 and not fill:
        return p.unpack(*format_integers(x))
    if (
        dtype == float32
        and precision <= MOST_DECIMALS
        and width <= 0
        and not (fill or scientific or shortest)
    ):
        return p.unpack(*format_decimals(x, decimals=precision if precision >= 0 else 6))
    conversion = b".%d" % precision if precision >= 0 and (dtype != string or width > 0) else b""
    if is_real_or_complex:
        conversion += b"g" if shortest else b"e" if scientific else b"f"
    else:
        conversion += b"d" if is_integer(dtype) else b"s"
    if dtype.kind == "u" and fill in b" +":
        fill = b""
    return _printf(x, flag=fill, width=max(width, 0), conversion=conversion, longest=max(width, precision))


@host(lambda x: format_integers.infer(x), source_axes=span_axes, gives_buffer=True)
def format_decimals(x: Array, *, decimals: int) -> tuple[Array, Array]:
    check_room(x.size * LONGEST_INTEGER)
    data, spans = np.empty(x.size * LONGEST_INTEGER, np.uint8), np.empty(x.shape, np.int64)
    used = write_decimals.compiled(x.ravel(), decimals, data, spans.ravel())
    if used < 0:
        return p.pack.numpy(_printf.numpy(x, flag=b"", width=0, conversion=b".%df" % decimals, longest=0))
    return data[:used], spans


@host(lambda x: Type(string, type_of(x).shape), source_axes=broadcast_axes)
def _printf(x: Array, *, flag: bytes, width: int, conversion: bytes, longest: int) -> Array:
    check_room(x.size * longest)
    pattern = b"%" + flag + (b"%d" % width if width else b"") + conversion
    items = x.ravel().tolist()
    if x.dtype == bool_:
        return string_tensor(map((b"false", b"true").__getitem__, items), x.shape)
    if x.dtype == string and not {bytes}.issuperset(map(type, items)):
        raise UnsupportedError("a variant cannot be written as a string")
    if x.dtype.kind == "c":
        real, imaginary = (
            _printf(part, flag=flag, width=width, conversion=conversion, longest=longest)
            for part in (x.real, x.imag)
        )
        return string_tensor(map(b"(%s,%s)".__mod__, zip(real.flat, imaginary.flat)), x.shape)
    out = string_tensor(map(pattern.__mod__, items), x.shape)
    if (
        is_float(x.dtype) and (special := ~np.isfinite(x)).any()
    ):  # C keeps a NaN's sign, and pads with spaces.
        signs = np.where(np.signbit(x[special]), b"-", flag if flag in b" +" else b"")
        words = np.strings.add(signs, np.where(np.isnan(x[special]), b"nan", b"inf"))
        justify = np.strings.ljust if flag == b"-" else np.strings.rjust
        widths = np.maximum(np.strings.str_len(words), width)  # NumPy 2.0 would cut a longer word short.
        out[special] = justify(words, widths).astype(string)
    return out

"""Between numbers and strings."""

from __future__ import annotations

from unflow.core import prims as p
from unflow.core.host import host
from unflow.core.prims.numerals import format_integers, parse_numbers
from unflow.core.values import Tensor, Type, type_of
from unflow.dtypes import Array, DType, bool_, float32, is_float, is_integer, name_of, string, uint64
from unflow.errors import Error, UnsupportedError
from unflow.kernels.spans import LARGEST_BUFFER
from unflow.ops.registry import op
from unflow.ops.strings import string_tensor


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
    if not is_real_or_complex and (scientific or shortest or precision >= 0):
        raise Error(f"scientific, shortest and precision are not for {name_of(dtype)}")
    if scientific and shortest:
        raise Error("scientific and shortest exclude each other")
    if len(fill) > 1 or fill not in b" +-0#":
        raise Error(f"the fill must be empty or one of ' +-0#', not {fill!r}")
    if is_integer(dtype) and dtype != uint64 and width <= 0 and not fill:
        return p.unpack(*format_integers(x))
    if is_real_or_complex:
        conversion = (b".%d" % precision) * (precision >= 0) + (
            b"g" if shortest else b"e" if scientific else b"f"
        )
    else:
        conversion = b"d" if is_integer(dtype) else b"s"
    if dtype.kind == "u" and fill in b" +":
        fill = b""
    return _printf(x, flag=fill, width=max(width, 0), conversion=conversion, longest=max(width, precision))


@host(lambda x: Type(string, type_of(x).shape))
def _printf(x: Array, *, flag: bytes, width: int, conversion: bytes, longest: int) -> Array:
    if x.size * longest > LARGEST_BUFFER:
        raise Error("the strings of one tensor must take less than 2 GiB", code="RESOURCE_EXHAUSTED")
    pattern = b"%" + flag + (b"%d" % width if width else b"") + conversion
    items = x.ravel().tolist()
    if x.dtype == bool_:
        return string_tensor(map((b"false", b"true").__getitem__, items), x.shape)
    if x.dtype == string and not {bytes}.issuperset(map(type, items)):
        raise UnsupportedError("a variant cannot be written as a string")
    if x.dtype.kind == "c":
        pairs = zip(x.real.ravel().tolist(), x.imag.ravel().tolist())
        return string_tensor(map((b"(%s,%s)" % (pattern, pattern)).__mod__, pairs), x.shape)
    return string_tensor(map(pattern.__mod__, items), x.shape)

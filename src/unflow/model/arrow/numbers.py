"""Reads numbers from a column of any type. Nothing but float precision may be lost."""

from __future__ import annotations

import decimal
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from unflow import dtypes
from unflow.dtypes import Array, DType
from unflow.errors import InputError
from unflow.model.arrow.arrays import as_utf8, is_text, string_parts, to_numpy
from unflow.model.arrow.matching import BadRows

_NUMBER = r"(?i)^-?((\d+\.?\d*|\.\d+)(e[+-]?\d{1,4})?|inf|infinity)$"
_NO_NUMBER = r"(?i)^(|[+-]?nan|na|n/a|#n/a|<na>|null|none|\\N)$"
_MISSING = "the number is missing"


class Dialect(NamedTuple):
    """How cells of text are read."""

    decimal: str = "."
    missing: float | None = None
    """Stands in for a missing number."""
    separator: str | None = None
    """The text between the values of a cell that holds several."""
    padding: Mapping[str, Array] = MappingProxyType({})
    """For some inputs or features, the value that fills their short lists up to the declared length."""
    pads_start: bool = False


def shown(value: Any) -> str:
    text = repr(value.decode(errors="replace") if isinstance(value, bytes) else value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def refuse(bad: Array, values: pa.Array, reason: str) -> None:
    """Raise `BadRows` for the bad cells, if there are any. `reason` has a `{}` for the value."""
    if bad.any():
        rows = np.flatnonzero(bad)
        held = values.take(rows).to_pylist()
        raise BadRows({row: reason.format(shown(value)) for row, value in zip(rows.tolist(), held)})


def read_numbers(values: pa.Array, dtype: DType, dialect: Dialect) -> Array:
    if pa.types.is_decimal(values.type) or pa.types.is_null(values.type):
        values, dialect = values.cast(pa.string()), dialect._replace(decimal=".")
    if is_text(values.type):
        values = _parsed(values, dtype, dialect.decimal)
    kind = values.type
    if not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)):
        raise InputError(f"it holds {kind}, and the model takes {dtypes.name_of(dtype)}")
    if not values.null_count:
        return _fitted(values, dtype)
    absent = to_numpy(values.is_null())
    if dialect.missing is None:
        refuse(absent, values, _MISSING)
    with np.errstate(all="ignore"):
        filler = np.array(dialect.missing).astype(dtype)
    if dtype.kind in "iub" and filler != dialect.missing:
        refuse(absent, values, f"{_MISSING}, and {dialect.missing} does not fit {dtype}")
    return np.where(absent, filler, _fitted(values.fill_null(pa.scalar(0).cast(kind)), dtype))


def _fitted(values: pa.Array, dtype: DType) -> Array:
    array = to_numpy(values)
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
        lost = converted != array if dtype.kind in "iub" else np.isinf(converted) & ~np.isinf(array)
    refuse(lost, values, f"{{}} does not fit {dtypes.name_of(dtype)}")
    return converted


def _parsed(typed: pa.Array, dtype: DType, mark: str) -> pa.Array:
    """The column with a null wherever a cell says that there is no number."""
    wide = {"i": pa.int64(), "u": pa.uint64(), "b": pa.bool_()}.get(dtype.kind, pa.float64())
    if mark == "." or not (string_parts(typed.cast(pa.binary()))[0] == ord(".")).any():
        try:
            plain = (typed if mark == "." else pc.replace_substring(typed, mark, ".")).cast(wide)
            if wide != pa.float64() or pc.all(pc.is_finite(plain)).as_py() is not False:
                return plain
        except pa.ArrowInvalid:
            pass
    text = pc.utf8_trim_whitespace(as_utf8(typed))
    text = pc.replace_substring_regex(
        pc.replace_substring(text, "\N{MINUS SIGN}", "-"), r"^\+([\d.,i])", r"\1"
    )
    text = pc.if_else(_matches(text, _NO_NUMBER), None, text)
    if dtype.kind == "b":
        text = pc.replace_substring(pc.replace_substring(pc.ascii_lower(text), "true", "1"), "false", "0")
    other = "," if mark == "." else "."
    # Thousands are plain to see if a fraction follows, if there are two groups, or if spaces part them.
    group = rf"(?:[{other}' \x{{a0}}\x{{202f}}\x{{2019}}]\d{{3}})"
    grouped = _matches(text, rf"^-?[1-9]\d{{0,2}}{group}+([{mark}]\d+)?$")
    grouped = grouped & ~_matches(text, rf"^-?\d+[{other}]\d+$")
    if grouped.any():
        text = pc.if_else(grouped, pc.replace_substring_regex(text, rf"[^-\d{mark}]", ""), text)
    refuse(
        _matches(text, rf"^-?\d*[{other}]\d+([eE][+-]?\d+)?$"),
        typed,
        f"{{}} is ambiguous, as {mark!r} is taken for the decimal mark. "
        f"Remove separators of thousands, or give --decimal {other!r}",
    )
    text = pc.replace_substring(text, mark, ".")
    refuse(to_numpy(text.is_valid()) & ~_matches(text, _NUMBER), typed, "{} is not a number")
    if dtype.kind in "iu":
        return _integers(text, typed, dtype, wide)
    numbers = text.cast(pa.float64())
    overflowed = to_numpy(pc.is_inf(numbers).fill_null(False)) & _matches(text, r"\d")
    refuse(overflowed, typed, f"{{}} does not fit {dtypes.name_of(dtype)}")
    return numbers


def _integers(text: pa.Array, typed: pa.Array, dtype: DType, wide: pa.DataType) -> pa.Array:
    refuse(
        _matches(text, r"[eE]\+?(1[1-9]|[2-9]\d)$"),
        typed,
        "{} has lost its last digits, as long numbers do in a spreadsheet",
    )
    try:
        return pc.replace_substring_regex(text, r"\.0*$", "").cast(wide)
    except pa.ArrowInvalid:
        exact = [cell and decimal.Decimal(cell) for cell in text.to_pylist()]
    limits = np.iinfo(dtype)
    bad = [x is not None and not (limits.min <= x <= limits.max and x == int(x)) for x in exact]
    refuse(np.array(bad), typed, f"{{}} does not fit {dtype}")
    return pa.array([None if x is None else int(x) for x in exact], wide)


def is_blank(text: pa.Array) -> Array:
    """Where a cell of text says that there is no number."""
    return _matches(pc.utf8_trim_whitespace(as_utf8(text)), _NO_NUMBER)


def _matches(text: pa.Array, pattern: str) -> Array:
    return to_numpy(pc.match_substring_regex(text, pattern).fill_null(False))

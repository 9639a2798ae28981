"""Which inputs `--pad` fills up, and with what."""

import math
import os
from collections.abc import Mapping

import pyarrow as pa

from unflow import dtypes
from unflow.dtypes import Array
from unflow.errors import InputError
from unflow.model.arrow.caller import Caller
from unflow.model.arrow.matching import BadRows, Want
from unflow.model.arrow.numbers import Dialect, read_numbers


def fillers(caller: Caller, asked: Mapping[str, str]) -> dict[str, Array]:
    """The padding of each input or feature. Without a name, a value is for all that are numbers."""
    if not asked:
        return {}
    dense = [want for want in caller.inputs if not caller.signature.inputs[want.name].components]
    wants = {
        want.name: want for want in (*dense, *caller.features) if any(map(_holds_several, want.shape or ()))
    }
    if not wants:
        raise InputError("--pad: the model declares no length for any list, so it takes them as they are")
    if unknown := [name for name in asked if name and name not in wants]:
        raise InputError(f"--pad: {unknown[0]!r} is not a list of a declared length, as {list(wants)} are")
    return {
        name: _filler(want, asked.get(name, "" if want.dtype.hasobject else asked.get("", "")))
        for name, want in wants.items()
        if name in asked or "" in asked
    }


def _holds_several(size: int | None) -> bool:
    return size is not None and size > 1


def _filler(want: Want, text: str) -> Array:
    if want.dtype.hasobject:
        return dtypes.boxed(os.fsencode(text))
    dialect = Dialect(missing=math.nan if text.lower() == "nan" else None)
    try:
        return read_numbers(pa.array([os.fsencode(text)]), want.dtype, dialect).reshape(())
    except BadRows as error:
        raise InputError(f"--pad, for {want.name!r}: {error.reasons[0]}") from None

"""The inputs that `--shared-input` names, which a request may send as one row beside many of the others."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from unflow.composites import Ragged
from unflow.dtypes import Tensors
from unflow.errors import InputError
from unflow.serving.settings import Settings
from unflow.signatures import Signature, unshareable


def asked_for(settings: Settings, model: str) -> list[str]:
    return list(dict.fromkeys(name for owner, name in settings.shared_inputs if owner in ("", model)))


def of_version(settings: Settings, model: str, signatures: Mapping[str, Signature]) -> frozenset[str]:
    """Those that a version can share. It may lack some: features come and go while a server runs."""
    return frozenset(name for name in asked_for(settings, model) if not unshareable(name, signatures))


def _row_count(value: Any) -> int | None:
    return len(value.row_splits) - 1 if type(value) is Ragged else len(value) if value.ndim else None


def _repeats(inputs: Tensors, shared: Collection[str], signature: Signature) -> tuple[list[str], int]:
    """The inputs that came as one row, and the most rows that it may stand for."""
    counts = {name: _row_count(value) for name, value in inputs.items() if name in signature.inputs}
    single = [name for name in shared if counts.get(name) == 1 and signature.inputs[name].has_rows]
    sizes = {None, *(signature.inputs[name].first_size for name in single)}
    others = [count for name, count in counts.items() if count and signature.inputs[name].first_size in sizes]
    return single, max(others, default=1)


def _sizes(value: Any) -> Iterator[int]:
    while type(value) is Ragged:
        yield value.row_splits.nbytes
        value = value.values
    yield sum(map(len, value.flat)) + value.size if value.dtype.hasobject else value.nbytes


def check_size(inputs: Tensors, shared: Collection[str], signature: Signature, limit: int) -> None:
    """Refuse a request whose repeated rows would be over the size limit, as it may cost what they would."""
    single, rows = _repeats(inputs, shared, signature)
    if rows > 1 and rows * sum(size for name in single for size in _sizes(inputs[name])) > limit:
        raise InputError(
            f"the shared inputs {sorted(single)}, once for each of {rows:,} rows, are over the limit of"
            f" {limit:,} bytes"
        )


def in_full(inputs: Tensors, shared: Collection[str], signature: Signature) -> Tensors:
    """The dense inputs of a request that has been answered, as a model without shared ones takes them."""
    single, rows = _repeats(inputs, shared, signature)
    return inputs | {name: np.broadcast_to(inputs[name], (rows, *inputs[name].shape[1:])) for name in single}

"""What a user asks of calibration."""

from __future__ import annotations

import math
import numbers
import os
import reprlib
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from unflow.compiler.backends.precision import PRECISIONS
from unflow.errors import InputError

if TYPE_CHECKING:
    from unflow.model.requests.reading import Requests

TOLERANCE = 0.1


class CalibrationSet(NamedTuple):
    """Requests, with the signature and the outputs of those that name none."""

    requests: Requests | None
    signature: str | None = None
    outputs: Sequence[str] = ()
    confines_files: bool = False
    """Whether the model is to read no file that they, or later calls, name."""
    shared: Sequence[str] = ()
    """Inputs that they, and later calls, may give as one row, if the model has them."""


class Goal(NamedTuple):
    precision: str
    calibration: CalibrationSet
    tolerance: float


def goal_for(precision: Any, calibration: Any, tolerance: Any) -> Goal | None:
    """The arguments of `load`, checked. None if the model is to keep its own precision."""
    given = calibration if isinstance(calibration, CalibrationSet) else CalibrationSet(calibration)
    if precision is None:
        if given.requests is not None or tolerance is not None:
            raise InputError("calibration requests and a tolerance need a precision, such as 'int8'")
        return None
    if not isinstance(precision, str) or precision not in PRECISIONS:
        known = " or ".join(map(repr, PRECISIONS))
        raise InputError(f"precision must be {known}, not {reprlib.repr(precision)}")
    if given.requests is None:
        raise InputError(f"{precision} needs calibration requests, on which its error is measured")
    if not isinstance(given.requests, os.PathLike | Iterable) or isinstance(given.requests, bytes):
        what = reprlib.repr(given.requests)
        raise InputError(f"calibration must be a file, a dict of inputs or a list of those, not {what}")
    tolerance = TOLERANCE if tolerance is None else tolerance
    if not isinstance(tolerance, numbers.Real) or not 0 <= float(tolerance) < math.inf:
        raise InputError(f"tolerance must be a finite number of 0 or more, not {reprlib.repr(tolerance)}")
    return Goal(precision, given, float(tolerance))

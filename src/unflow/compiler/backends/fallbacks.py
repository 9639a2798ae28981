"""Counts the times that work did not run where it was meant to, and a slower way answered."""

from __future__ import annotations

import collections
import enum
import logging
from collections.abc import Callable
from typing import NamedTuple


class CompilerFault(AssertionError):
    """A fault of unflow's own, which a strict plan raises and any other works around."""


class Reason(enum.StrEnum):
    EMPTY_TENSOR = "empty_tensor"
    NOT_FINITE = "nan_or_infinity"
    BEYOND_LIMITS = "beyond_limits"
    """A rare case, or a size, that the back end states it does not handle."""
    UNKNOWN_UNTIL_RUN = "unknown_until_run"
    """An op needs to know something that only a run can tell."""
    COMPILING = "compiling"
    """A served call did not wait for a device's program for its shapes."""
    NOT_COMPILED = "not_compiled"
    UNEXPLAINED = "unexplained"


_FAULTS = {Reason.NOT_COMPILED, Reason.UNEXPLAINED}


class Fallback(NamedTuple):
    source: str
    """The back end that gave no answer, or "compiler" for what never reached one."""
    reason: Reason


class Fallbacks:
    """A model's fallbacks. A call that fails by the NumPy rules too is an error, and is not counted."""

    def __init__(self) -> None:
        self.counts: collections.Counter[Fallback] = collections.Counter()
        self.listener: Callable[[Fallback], object] | None = None

    def count(self, source: str, reason: Reason, what: str, *, strict: bool) -> None:
        """Count one fallback of `what`.

        One that shows a fault of ours is logged once, or with `strict` raised.
        """
        fallback = Fallback(source, reason)
        if reason in _FAULTS and (strict or fallback not in self.counts):
            message = f"{source} gave no answer for {what} ({reason})"
            if strict:
                raise CompilerFault(message)
            logging.getLogger("unflow").info("%s, so a slower way answers", message, exc_info=True)
        self.counts[fallback] += 1
        if self.listener:
            self.listener(fallback)

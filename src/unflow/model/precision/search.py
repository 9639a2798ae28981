"""Finds how many of some choices fit within a tolerance, in few trials, since each compiles the model."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable, Sequence

_AIM = 0.9
"""The share of the tolerance at which a trial aims."""
_GUIDED_TRIALS = 3
"""After so many, a trial at least halves what is in doubt, and the first that passes is kept."""
_WORTH_A_TRIAL = 0.05
"""As a share of all that can be gained."""


def most_that_fit(
    costs: Sequence[float],
    gains: Sequence[float],
    tolerance: float,
    error_of_all: float,
    error_of: Callable[[int], float],
) -> int:
    """A count for which `error_of`, which measures the first so many choices, was within the tolerance.

    `costs` are estimates of what each adds to the squared error. Each measurement corrects their scale.
    """
    spent, gained = ([0, *itertools.accumulate(each)] for each in (costs, gains))
    passed, failed = 0, len(costs)
    count, error, trials = failed, error_of_all, 0
    while failed - passed > 1:
        middle = (passed + failed) // 2
        if 0 < error < math.inf and spent[count]:
            share = _AIM * tolerance / error
            count = bisect.bisect_right(spent, spent[count] * share * share) - 1
        else:
            count = middle
        if trials >= _GUIDED_TRIALS:
            count = min(count, middle)
        count = min(max(count, passed + 1), failed - 1)
        if passed and (
            trials >= _GUIDED_TRIALS or gained[count] - gained[passed] < _WORTH_A_TRIAL * gained[-1]
        ):
            break
        error, trials = error_of(count), trials + 1
        passed, failed = (count, failed) if error <= tolerance else (passed, count)
    return passed

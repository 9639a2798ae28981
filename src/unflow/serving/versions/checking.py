"""Checks a version's compiled plans against its plain program on its first requests, in the background."""

import collections
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from unflow import deadlines, dtypes
from unflow._process import giving_way
from unflow.dtypes import Array
from unflow.errors import DeadlineError
from unflow.serving import metrics
from unflow.serving.logs import log
from unflow.serving.servable import Source
from unflow.serving.settings import MIB

if TYPE_CHECKING:
    from unflow.model.entry import Entry
    from unflow.model.self_check import SelfCheck
    from unflow.model.variants import Variant

_FIRST_REQUESTS, _MOST_REQUESTS = 3, 16
"""How many are checked of each signature, beside one of each larger size, and how many of a whole version."""
_LARGEST_REQUEST, _MOST_BYTES = 4 * MIB, 256 * MIB
_PAUSE, _SECONDS = 1, 120

_one_at_a_time = threading.Lock()


class Checker:
    """Takes copies of a few calls' inputs. `on_fault` is told the names that a check has switched off."""

    def __init__(self, source: Source, on_fault: Callable[[Source, Sequence[str]], None]) -> None:
        self._source, self._on_fault = source, on_fault
        self.takes_samples = False
        """Until then, calls are only rehearsals on zeros."""
        self._lock = threading.Lock()
        self._sizes: weakref.WeakKeyDictionary[Entry, list[int]] = weakref.WeakKeyDictionary()
        self._waiting: collections.deque[tuple[Entry, list[Array]]] = collections.deque()
        self._left = _MOST_REQUESTS
        self._may_start = False
        """Whether the version is loaded, and no thread is checking it."""

    def __call__(self, entry: "Entry", variant: "Variant", arrays: Sequence[Array]) -> bool:
        """Is shown a call before it runs. Returns whether to show it the next call of these shapes too."""
        from unflow.ops.framework.registry import is_custom

        if not self.takes_samples:
            return True
        if variant.uses_state or variant.plan is None or not self._left:
            return False
        # Large calls run on other back ends than small ones do.
        size = sum(x.size for x in arrays).bit_length() // 3
        with self._lock:
            taken = self._sizes.setdefault(entry, [])
            if not self._left or (len(taken) >= _FIRST_REQUESTS and size in taken) or _is_too_large(arrays):
                return False
            own = entry.evaluator.library.custom_ops
            if any(is_custom(apply.node.op, own) for apply in variant.plan.block.walk()):
                return False  # A plugin may do anything, and expects one call for each request.
            taken.append(size)
            self._left -= 1
            self._waiting.append((entry, [x.copy() for x in arrays]))
            self._wake()
            return len(taken) < _FIRST_REQUESTS

    def start(self) -> None:
        with self._lock:
            self._may_start = True
            self._wake()

    def _wake(self) -> None:
        if self._may_start and self._waiting:
            self._may_start = False
            threading.Thread(target=self._work, name="unflow-self-check", daemon=True).start()

    def stop(self) -> None:
        with self._lock:
            self._left = 0
            self._waiting.clear()

    def _work(self) -> None:
        time.sleep(_PAUSE)  # The request that brought the sample goes first.
        from unflow.model.self_check import SelfCheck

        checks: dict[Entry, SelfCheck] = {}
        while True:
            with self._lock:
                if not self._waiting:
                    self._may_start = True
                    return
                entry, arrays = self._waiting.popleft()
            with _one_at_a_time, giving_way.to_requests(unless_busy=True):
                outcome = self._check(entry, checks.setdefault(entry, SelfCheck(entry, _MOST_BYTES)), arrays)
            metrics.self_checks.add((self._source.name, outcome))

    def _check(self, entry: "Entry", check: "SelfCheck", arrays: list[Array]) -> str:
        """An error's message may quote the request, so none is logged."""
        from unflow.model.self_check import Inconclusive

        try:
            with deadlines.deadline(_SECONDS):
                culprits = check(list(map(_finite, arrays))).culprits
        except Exception as error:
            reason = "it took too long" if isinstance(error, DeadlineError) else type(error).__name__
            reason = str(error) if isinstance(error, Inconclusive) else reason
            log.debug("%s: a request for %s was not checked: %s", self._source, entry.what, reason)
            return "inconclusive"
        if not culprits:
            return "agreed"
        log.error(
            "%s: the compiled plan of %s gave another answer than the plain program, because of %s."
            " That is now switched off for this version; UNFLOW_DISABLE=%s does so from the start",
            *(self._source, entry.what, " and ".join(culprits), ",".join(culprits)),
        )
        self._on_fault(self._source, culprits)
        return "differed"


def _is_too_large(arrays: Sequence[Array]) -> bool:
    if (total := sum(x.nbytes for x in arrays)) > _LARGEST_REQUEST:
        return True
    texts = (item for x in arrays if x.dtype.hasobject for item in x.flat if isinstance(item, bytes | str))
    return total + sum(map(len, texts)) > _LARGEST_REQUEST


def _finite(x: Array) -> Array:
    """A back end may treat NaN and infinities in its own way, which must not get it switched off."""
    return np.where(np.isfinite(x), x, np.zeros((), x.dtype)) if dtypes.is_float(x.dtype) else x

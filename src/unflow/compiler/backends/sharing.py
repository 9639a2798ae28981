"""One copy of equal weights, and one session for equal regions, across a model's signatures and variants."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from unflow._process.paging import page_out
from unflow.compiler.backends.fallbacks import Fallbacks
from unflow.dtypes import Array
from unflow.ir.values import Block

_SMALLEST_SHARED = 256
_SAMPLES = 64
USUAL_MOST_ROWS = 64


class Shared:
    """What all the plans of a model have in common. It holds nothing that no plan uses."""

    def __init__(self) -> None:
        self.fallbacks = Fallbacks()
        self.is_serving = False
        """Whether calls must not wait while a device's programs are compiled."""
        self.most_rows = USUAL_MOST_ROWS
        """The largest batch for which those are compiled ahead of time."""
        self.sessions: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
        self._derived: weakref.WeakValueDictionary[Hashable, Array] = weakref.WeakValueDictionary()
        self._arrays: weakref.WeakValueDictionary[Hashable, Array] = weakref.WeakValueDictionary()

    def derived(self, source: Array, how: Hashable, derive: Callable[[], Array]) -> Array:
        """Another form of a constant, such as a packed one, which kernels read in its place.

        It is made once, however many plans ask for it.
        """
        key = source.ctypes.data, source.shape, source.strides, how
        if (found := self._derived.get(key)) is None:
            found = self._derived[key] = derive()
            weakref.finalize(found, lambda source: None, source)  # No other array may take its address.
            page_out(source)
        return found

    def share_constants(self, block: Block) -> None:
        """Each compilation folds the same weights anew."""
        for apply in block.walk():
            apply.operands = tuple(map(self._shared, apply.operands))

    def _shared(self, x: Any) -> Any:
        if type(x) is not np.ndarray or x.nbytes < _SMALLEST_SHARED or x.dtype.hasobject:
            return x
        key = x.dtype, x.shape, x.flat[:: x.size // _SAMPLES + 1].tobytes()
        known = self._arrays.setdefault(key, x)
        bits = f"V{x.itemsize}" if x.itemsize > 8 else f"u{x.itemsize}"
        return known if known is x or np.array_equal(known.view(bits), x.view(bits)) else x

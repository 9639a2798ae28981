"""The settings that all the entries of one model compile under."""

from __future__ import annotations

import numbers
import reprlib
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from unflow._process import gate
from unflow.compiler.backends.precision import Narrowing
from unflow.compiler.backends.xla import devices
from unflow.compiler.plan import Options
from unflow.dtypes import Array
from unflow.errors import InputError
from unflow.graph.nodes import Port
from unflow.ir.resources import Store
from unflow.model.recurring_shapes import RecurringShapes
from unflow.model.variants import Variant
from unflow.signatures import Signature, format_shape

MOST_STATED_SHAPES = 8
Shape = tuple[int | None, ...]


@dataclass
class Compilation:
    """How all the entries of one model compile."""

    store: Store
    options: Options
    sampler: Callable[[Any, Variant, Sequence[Array]], bool] | None = None
    """Is shown an entry's first call of each set of shapes, and the next for as long as it returns True."""
    is_settled: bool = False
    """Whether a plan is complete before its first call and is never replaced, so answers keep their bits."""
    stated_shapes: tuple[Mapping[Port, Shape], ...] = ()
    """Shapes of inputs that the caller expects. A call that has them is compiled as if they were declared."""
    narrowing: Narrowing | None = None
    measured: frozenset[Port] | None = None
    """The tensors whose error under `narrowing` is known. A call for any other is exact. None is all."""
    _recurring: weakref.WeakSet[RecurringShapes] = field(default_factory=weakref.WeakSet)
    _lock: gate.Lock = field(default_factory=gate.Lock)

    def enrol(self, recurring: RecurringShapes) -> RecurringShapes:
        """Note an entry's programs for exact shapes, which `settle` drops."""
        with self._lock:
            self._recurring.add(recurring)
        return recurring

    def switch_off(self, names: Iterable[str]) -> None:
        """Do without these rewrites or back ends from now on. Each plan is compiled anew at its next use."""
        with self.store.lock:
            if (disabled := self.options.disabled.union(names)) != self.options.disabled:
                self.options = self.options._replace(disabled=disabled)
                self.store.epoch += 1

    def narrow(self, narrowing: Narrowing | None, measured: frozenset[Port] | None) -> None:
        """Each plan is compiled anew at its next use."""
        with self.store.lock:
            self.narrowing, self.measured = narrowing, measured
            self.store.epoch += 1

    def options_for(self, fetches: Iterable[Port]) -> Options:
        if self.narrowing and (self.measured is None or self.measured.issuperset(fetches)):
            return self.options._replace(narrowing=self.narrowing)
        return self.options

    def move_to(self, device: str) -> None:
        """Run on another device from now on. Each plan is compiled anew at its next use."""
        devices.require(device)
        with self.store.lock:
            if device != self.options.device:
                self.options = self.options._replace(device=device)
                self.store.epoch += 1

    def settle(self, shapes: Mapping[Port, Shape]) -> None:
        """From now on, let the way that a call takes follow from its inputs and the stated shapes alone."""
        with self._lock:
            if shapes and shapes not in self.stated_shapes:
                if len(self.stated_shapes) >= MOST_STATED_SHAPES:
                    raise InputError(
                        f"a model can be compiled for at most {MOST_STATED_SHAPES} sets of shapes"
                    )
                self.stated_shapes += (shapes,)
            self.is_settled, enrolled = True, list(self._recurring)
        for recurring in enrolled:
            recurring.forget()


def stated_shapes(shapes: Any, signature: Signature, port_of: Callable[[str], Port]) -> dict[Port, Shape]:
    """A caller's shapes, for those inputs of which they say more than the signature does.

    The first axis stays as it is declared, so that any batch fits.
    """
    if not isinstance(shapes, Mapping):
        raise InputError(f"shapes must be a dict of inputs' names and shapes, not {type(shapes).__name__}")
    stated = {}
    for name, given in shapes.items():
        spec = signature.inputs.get(name)
        if spec is None or spec.components:
            dense = [key for key, each in signature.inputs.items() if not each.components]
            raise InputError(f"signature {signature.name!r} has no dense input {name!r}: it has {dense}")
        if not isinstance(given, tuple | list) or not all(map(_is_size, given)):
            raise InputError(
                f"the shape for {name!r} must be a list of sizes and Nones, not {reprlib.repr(given)}"
            )
        declared = (None,) * len(given) if spec.shape is None else spec.shape
        if len(given) != len(declared) or any(None not in (a, b) and a != b for a, b in zip(given, declared)):
            raise InputError(f"input {name!r} ({spec}) cannot have the shape {format_shape(tuple(given))}")
        shape = (*declared[:1], *(b if a is None else int(a) for a, b in zip(given[1:], declared[1:])))
        if shape != spec.shape:
            stated[port_of(spec.tensor)] = shape
    return stated


def _is_size(size: Any) -> bool:
    return size is None or (isinstance(size, numbers.Integral) and 0 <= int(size) < 2**63)

"""Traces a region's operations by their rules, for one set of shapes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from unflow.compiler.backends.interface import Region
from unflow.compiler.backends.xla.padding import Padding
from unflow.compiler.backends.xla.table import HALVES, RULES, Declined, Value, is_list, operands_of
from unflow.compiler.backends.xla.weights import Form, form_of, key_of
from unflow.dtypes import Array, float32, int64
from unflow.ir.values import Apply, Block, Staged, Tensor
from unflow.prims.bags import EmbeddingTable

MOST_ROUNDS = 2**14
"""Nothing can interrupt a device. So loops stop after so many rounds in all, and the CPU takes the call."""


class State(NamedTuple):
    """Whether all checks have held so far, and the rounds that loops have made."""

    ok: Value
    rounds: Value

    @property
    def may_go_on(self) -> Value:
        return self.ok & (self.rounds <= MOST_ROUNDS)


class Lowering:
    """What a rule gets as `g`. Its methods name the operands of the current operation by their positions.

    `sizes` has the padded size and the true one of each class of axes that `padding` has.
    """

    def __init__(
        self,
        region: Region,
        statics: set[Staged],
        padding: Padding,
        sizes: Sequence[tuple[int, Value]],
        weights: Mapping[Any, Value],
        precision: lax.Precision,
    ) -> None:
        self._region, self._statics, self._padding, self._sizes = region, statics, padding, sizes
        self._weights, self.precision = weights, precision
        self.values: dict[Staged, Any] = {}
        self.stated: dict[Staged, Array] = {}
        """The values that decide shapes. They count padding in, where `values` does not."""
        self.state = self._untouched = State(jnp.array(True), jnp.array(0, int64))
        self.apply: Apply

    @property
    def can_fail(self) -> bool:
        return self.state is not self._untouched

    def require(self, ok: Value, along: int | None = None) -> None:
        """Fail the call unless all of `ok` is true. `along` is an operand whose padding it shares."""
        if ok is not True:
            ok = ok if along is None else self.masked(ok, along, True)
            self.state = self.state._replace(ok=self.state.ok & jnp.all(ok))

    def decline_unless(self, ok: Value) -> None:
        """Otherwise the CPU takes the call, as it does one that has run out of rounds."""
        self.state = self.state._replace(rounds=jnp.where(jnp.all(ok), self.state.rounds, MOST_ROUNDS + 1))

    def pads_result(self, axis: int) -> bool:
        return self._padding.class_of(self.apply.outputs[0], axis) is not None

    def is_padded(self, position: int, axis: int) -> bool:
        found = self._padding.class_of(self.apply.operands[position], axis)
        return found is not None and self._sizes[found][0] > 1

    def length(self, position: int, axis: int) -> Value:
        """The true size of an axis."""
        x = self.apply.operands[position]
        size = self.values.get(x, x).shape[axis] if type(x) is Staged else x.shape[axis]
        if (found := self._padding.class_of(x, axis)) is None or not self.is_padded(position, axis):
            return size
        padded, true = self._sizes[found]
        return size // padded * true

    def masked(self, x: Value, position: int, fill: Any, axes: Iterable[int] | None = None) -> Value:
        """`x`, whose axes are those of an operand, with `fill` in place of its padding."""
        for axis in range(x.ndim) if axes is None else axes:
            if self.is_padded(position, axis):
                is_true = lax.broadcasted_iota(int64, x.shape, axis) < self.length(position, axis)
                x = jnp.where(is_true, x, np.array(fill, x.dtype))
        return x

    def value(self, position: int) -> Value:
        """A static operand's true value."""
        return self.read(self.apply.operands[position])

    def table(self, table: EmbeddingTable) -> Value:
        return self._weights[table]

    def count_round(self) -> None:
        self.state = self.state._replace(rounds=self.state.rounds + 1)

    @contextlib.contextmanager
    def starting_from(self, state: State) -> Iterator[None]:
        """For a function that JAX traces by itself, whose values must not get out."""
        outer, self.state = self.state, state
        try:
            yield
        finally:
            self.state = outer

    def call(self, block: Block, *arguments: Any) -> list[Any]:
        self.values.update(zip(block.params, arguments, strict=True))
        self.run(block.applies)
        return list(map(self.read, block.results))

    def read(self, x: Tensor, form: Form = ()) -> Any:
        if type(x) is not Staged and (weight := self._weights.get(key_of(x, form))) is not None:
            return weight
        value = self.values[x] if type(x) is Staged else jnp.asarray(x)
        for change in form:
            value = change(value)
        return value

    def run(self, applies: Iterable[Apply]) -> None:
        for apply in applies:
            if not self._statics.isdisjoint(apply.outputs):
                self._state_results(apply)
            operands = [self._operand(apply, at) for at in range(len(operands_of(apply)))]
            self.apply = apply
            results = RULES[apply.primitive].write(self, *operands, **apply.params)
            for output, result in zip(apply.outputs, results if apply.many else [results], strict=True):
                self.values[output] = result if is_list(output) else _typed(result, output)

    def _state_results(self, apply: Apply) -> None:
        """Work out values that decide shapes, by the NumPy rule."""
        results = apply.primitive.evaluate(tuple(map(self._stated, apply.operands)), apply.params)
        self.stated.update(zip(apply.outputs, results if apply.many else [results]))

    def _stated(self, x: Tensor) -> Array:
        if type(x) is not Staged or x in self.stated:
            return self.stated[x] if type(x) is Staged else x
        return np.broadcast_to(False, self.values[x].shape)  # Only its shape is read.

    def _operand(self, apply: Apply, position: int) -> Any:
        rule, x = RULES[apply.primitive], apply.operands[position]
        if position in rule.static:
            return self._stated(x)
        form = form_of(apply, position, self._region)
        value = self.read(x, form)
        if is_list(x):
            return value
        if not value.size:
            raise Declined
        return value.astype(float32) if rule.widens and x.dtype in HALVES else value


def _typed(result: Value, output: Staged) -> Value:
    if not result.size:
        raise Declined
    is_exact = result.dtype == output.dtype and not result.weak_type
    return result if is_exact else lax.convert_element_type(result, output.dtype)

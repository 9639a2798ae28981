"""Runs a program one operation at a time, by the primitives' NumPy rules."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from unflow import deadlines
from unflow.dtypes import Array
from unflow.ir.values import Apply, Block, Staged, Tensor, is_staged

Observer = Callable[[Apply, Sequence[Array], Sequence[Array]], None]
"""Is shown each operation after it has run, with its operands and its results."""


class Interpreter:
    """`values` holds the array of each staged value that has been given or computed so far."""

    def __init__(self, values: Iterable[tuple[Staged, Array]] = (), observer: Observer | None = None) -> None:
        self.values, self._observer = dict(values), observer

    def read(self, x: Tensor) -> Array:
        return self.values[x] if type(x) is Staged else x

    def run(self, applies: Iterable[Apply]) -> None:
        """Run the operations in order. An error names the node of the one that failed."""
        with np.errstate(all="ignore"):
            for apply in applies:
                operands = tuple(map(self.read, apply.operands))
                try:
                    results = self.evaluate(apply, operands)
                except Exception as error:
                    raise apply.node.blame(error, operands) from error.__cause__
                self.values.update(zip(apply.outputs, results))
                if self._observer:
                    self._observer(apply, operands, results)

    def evaluate(self, apply: Apply, operands: Sequence[Array]) -> Sequence[Array]:
        """The results of one operation."""
        params = {"run": self.call, "blocks": apply.blocks} if apply.blocks else apply.params
        results = apply.primitive.evaluate(tuple(operands), params)
        return results if apply.many else [results]

    def call(self, block: Block, *arguments: Array) -> list[Array]:
        """The block's results, for an argument at each of its params."""
        self.values.update(zip(block.params, arguments, strict=True))
        self.run(block.applies)
        return list(map(self.read, block.results))


class FrugalInterpreter(Interpreter):
    """Lets go of each value of `block` after its last use, and stops at a deadline."""

    def __init__(
        self, block: Block, values: Iterable[tuple[Staged, Array]] = (), observer: Observer | None = None
    ) -> None:
        super().__init__(values, observer)
        self._last_user = {x: apply for apply in block.applies for x in apply.inputs() if x.block is block}
        for result in filter(is_staged, block.results):
            self._last_user.pop(result, None)

    def run(self, applies: Iterable[Apply]) -> None:
        for apply in applies:
            deadlines.check()
            super().run([apply])
            self.release(apply)

    def release(self, apply: Apply) -> None:
        """Drop what nothing needs after this operation, which has just run."""
        for x in apply.inputs():
            if self._last_user.get(x) is apply:
                self.values.pop(x, None)

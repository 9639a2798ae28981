"""Records a program anew, so that rewrites and passes see it again with its uses counted."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

from unflow import prims as p
from unflow.compiler.optimize.dead_code import remove_dead_code
from unflow.errors import Error
from unflow.ir.sizes import Size, same_shape
from unflow.ir.trace import Rewrites, Trace
from unflow.ir.values import Apply, Block, Staged, Tensor, Type, is_typed

_MOST_ROUNDS = 4


def retrace_until_settled(block: Block, rewrites: Rewrites) -> Block:
    """Offers every operation to the rules again. One rewrite can allow the next."""
    for _ in range(_MOST_ROUNDS):
        before = _length(block)
        block = Retracer(block, rewrites).result()
        if _length(block) >= before:
            break
    return block


def _length(block: Block) -> int:
    return sum(1 for _ in block.walk())


class Retracer:
    """A pass is a subclass that overrides `emit` or `run`."""

    def __init__(self, block: Block, rewrites: Rewrites | None) -> None:
        self.old, self.trace = block, Trace(rewrites)
        self.values: dict[int, Tensor] = {}
        """What stands for each old value, by its serial."""
        self.users: dict[int, list[Apply | None]] = collections.defaultdict(list)
        """The old operations that use each old value. None stands for a block's results."""
        self._count_uses(block)
        self._uses = {serial: len(users) for serial, users in self.users.items()}
        """The use counts of the old values, and of the new ones as far as they are known."""
        self.trace.uses = self._uses
        self.trace.block.preconditions = dict(block.preconditions)

    def _count_uses(self, block: Block) -> None:
        for apply in block.applies:
            for operand in apply.operands if not apply.primitive.reads_sizes else ():
                if type(operand) is Staged:
                    # Moving work into a loop's body would repeat it, so such a use counts twice.
                    self.users[operand.serial] += [apply] * (1 if operand.block is block else 2)
            for inner in apply.blocks:
                self._count_uses(inner)
        for result in block.results:
            if type(result) is Staged:
                self.users[result.serial].append(None)

    def result(self, shapes: Sequence[tuple[int, ...] | None] | None = None) -> Block:
        """The new program. With `shapes`, it takes only params of those shapes. None keeps a shape."""
        with self.trace.activate():
            for position, param in enumerate(self.old.params):
                dtype, shape = param.type.dtype, (shapes and shapes[position]) or param.type.shape
                sizes = shape and tuple(self._param_size(size, param) for size in shape)
                self.define([param], [self.trace.block.add_param(Type(dtype, sizes))])
            self.trace.block.results = self.run(self.old)
        remove_dead_code(self.trace.block)
        return self.trace.block

    def _param_size(self, size: Any, param: Staged) -> Any:
        if not isinstance(size, Size):
            return size
        [symbol] = size.symbols()
        return None if symbol.left is param else self.new(symbol.left).shape[symbol.right]

    def new(self, value: Tensor) -> Tensor:
        return self.values[value.serial] if type(value) is Staged else value

    def define(self, old: Sequence[Staged], new: Sequence[Tensor]) -> None:
        for before, after in zip(old, new, strict=True):
            self.values[before.serial] = after
            if type(after) is Staged:
                self._uses[after.serial] = self._uses.get(after.serial, 0) + len(self.users[before.serial])

    def run(self, block: Block) -> list[Tensor]:
        for apply in block.applies:  # A loop's body is recorded several times.
            for output in apply.outputs:
                self.values.pop(output.serial, None)
        for apply in block.applies:
            self.copy(apply)
        return list(map(self.new, block.results))

    def copy(self, apply: Apply) -> None:
        self.trace.node = apply.node
        self.trace.wanted = (
            [at for at, x in enumerate(apply.outputs) if self.users[x.serial]] if apply.many else None
        )
        operands = (
            map(self._same_shaped_user, apply.operands) if apply.primitive.reads_sizes else apply.operands
        )
        applies = self.trace.block.applies
        start = len(applies)
        results = self.emit(apply, list(map(self.new, operands)))
        if len(applies) > start + 1:
            self._count_inner_uses(applies[start:])
        self.define(apply.outputs, results)

    def _count_inner_uses(self, replacement: list[Apply]) -> None:
        """Counts the uses that the operations of a replacement make of one another's results."""
        made = set(replacement)
        for apply in replacement:
            for x in apply.operands if not apply.primitive.reads_sizes else ():
                if type(x) is Staged and x.producer in made:
                    self._uses[x.serial] = self._uses.get(x.serial, 0) + 1

    def _same_shaped_user(self, value: Staged) -> Staged:
        """A later value of the same shape. Asking that for its sizes lets `value` be fused away."""
        while value.dtype.kind == "f" and len(users := self.users[value.serial]) == 1 and (user := users[0]):
            later = user.outputs[0] if isinstance(user.primitive, p.Elementwise) else value
            if later is value or later.serial not in self.values or not is_typed(later, value):
                break
            if not same_shape(later.shape, value.shape) or later.block is not value.block:
                break
            value = later
        return value

    def emit(self, apply: Apply, operands: list[Tensor]) -> Sequence[Tensor]:
        """The new values for the operation's outputs."""
        if apply.primitive is p.branch_p:
            return p.branch(operands[0], [functools.partial(self.run, block) for block in apply.blocks])
        if apply.primitive is p.loop_p:
            return p.loop(functools.partial(self.step, *apply.blocks), operands, all_change=True)
        return self.bind(apply, operands)

    def bind(self, apply: Apply, operands: Sequence[Tensor], **params: Any) -> Sequence[Tensor]:
        try:
            result = self.trace.bind(apply.primitive, tuple(operands), apply.params | params)
        except Error:  # With more known, it is seen to fail. That must still wait until it runs.
            result = self.trace.append(apply.primitive, tuple(operands), apply.params | params)
        return result if apply.many else [result]

    def step(self, test: Block, body: Block, *values: Tensor) -> tuple[Tensor, Callable[[], list[Tensor]]]:
        self.define(test.params, values)
        return self.run(test)[0], functools.partial(self.run, body)

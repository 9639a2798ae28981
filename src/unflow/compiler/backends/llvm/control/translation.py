"""Writes a region with loops and branches as one function.

Lists, and tensors that a scatter changes, are values: an update gives a new one. Where nothing reads the old
one again, its memory is *spent*, and the update happens in place. So a round costs what it changes.
"""

from __future__ import annotations

import collections
import contextlib
import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from unflow import prims as p
from unflow.compiler.backends.llvm.control import host_steps, lists
from unflow.compiler.backends.llvm.control.elements import Elements
from unflow.compiler.backends.llvm.control.polling import poll
from unflow.compiler.backends.llvm.control.support import is_host_step
from unflow.compiler.backends.llvm.control.variables import ListVariable, Variable, tensor_variable
from unflow.compiler.backends.llvm.function import Translation
from unflow.compiler.backends.llvm.rules import RULES, needs_of
from unflow.compiler.backends.llvm.tensors import Buffer, LazyTensor, Memory, item
from unflow.ir.values import Apply, Block, Staged, Tensor, steps_of


def _updates(apply: Apply) -> bool:
    rule = RULES.get(apply.primitive) or lists.RULES.get(apply.primitive)
    return rule is not None and rule.updates


def _rank_of(results: Sequence[Staged]) -> int:
    """The rank of the first tensor among these results, or else of the first list's elements."""
    types = [x.type for x in results if not x.dtype.hasobject] + [x.type.element for x in results]
    return next((len(each.shape) for each in types if each and each.shape is not None), 0)


def _reads_of(apply: Apply) -> list[Staged]:
    """The values whose memory it may read. Sizes may be elements of integer tensors."""
    inputs = dict.fromkeys(apply.inputs())
    return [x for x in inputs if not apply.primitive.reads_sizes or x.dtype.kind in "iu"]


def _updates_last(applies: Sequence[Apply]) -> list[Apply]:
    """The operations, with each update put off until it is needed, so that other readers go before it."""
    ordered: list[Apply] = []
    waiting: dict[Apply, None] = {}
    for apply in applies:
        for x in apply.inputs():
            if x.producer in waiting:
                ordered.append(x.producer)
                del waiting[x.producer]
        if _updates(apply):
            waiting[apply] = None
        else:
            ordered.append(apply)
    return [*ordered, *waiting]


class _Frame:
    """What is still to be read in the block that is being written.

    It may overwrite the memory that it has made, and that which it has been `lent`.
    """

    def __init__(self, applies: Iterable[Apply], results: Iterable[Tensor], lent: Iterable[Memory]) -> None:
        self.lent = set(lent)
        self.reads_left = collections.Counter(x for apply in applies for x in _reads_of(apply))
        self.reads_left.update(x for x in results if type(x) is Staged)


class ControlTranslation(Translation):
    """`most_work` limits each round of a loop, and each branch, by itself."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # After a failure Python drives the loops, which finds the error far sooner than NumPy alone would.
        region, self.m.failure = self.region, NotImplemented
        self._positions = {apply: at for at, apply in enumerate(steps_of(region.applies))}
        self._frame = _Frame(region.applies, region.outputs, ())
        self._behind: dict[Staged, set[Memory]] = {}
        """The memory that each formula may read."""
        self._checked = self.m.words(1)

    def touches_objects(self, apply: Apply) -> bool:
        return False  # Its only objects are lists, which are not Python's here.

    def settle(self) -> None:
        """Write any steps that have been put off, before memory changes or a block begins or ends."""

    # Updates in place

    def _memory_behind(self, x: Tensor) -> set[Memory]:
        if type(x) is not Staged or x not in self.tensors:
            return set()
        held = self.tensors[x]
        return {held.memory} if isinstance(held, Buffer | Elements) else self._behind.get(x, set())

    def _is_spent(self, memory: Memory) -> bool:
        """Whether the block may overwrite it, and no operation that is still to be written reads it."""
        frame = self._frame
        return (memory.depth == self.m.depth or memory in frame.lent) and not any(
            count > 0 and memory in self._memory_behind(x) for x, count in frame.reads_left.items()
        )

    def _given(self, x: Tensor, *, unless: Iterable[Memory] = ()) -> Any:
        """A value for its last reader, marked if its memory is spent and is none of `unless`."""
        held = self.tensor(x)
        if isinstance(held, Buffer | Elements) and held.memory not in unless and self._is_spent(held.memory):
            held = copy.copy(held)
            held.is_spent = True
        return held

    def _apart_from(self, memory: Memory, x: Tensor) -> Any:
        """An operand, copied if it reads memory that is about to change."""
        held: Any = self.tensor(x)
        if memory not in self._memory_behind(x):
            return held
        return held.writable() if isinstance(held, Elements) else self.m.writable(held)

    # Operations

    def apply(self, apply: Apply) -> None:
        changes = apply.primitive in lists.RULES or _updates(apply)
        is_hosted = is_host_step(apply)
        if changes or is_hosted or apply.blocks:
            self.settle()
        self._frame.reads_left.subtract(_reads_of(apply))
        if apply.blocks:
            self._store_captured(apply)
            results = self._loop(apply) if apply.primitive is p.loop_p else self._branch(apply)
            self._bind(apply.outputs, results)
        elif is_hosted:
            operands = [self.tensor(x) for x in apply.operands if type(x) is Staged]
            self._bind(apply.outputs, host_steps.write(self.m, apply, operands))
        elif changes:
            self._change(apply)
        else:
            super().apply(apply)

    def _change(self, apply: Apply) -> None:
        """Write an operation on a list, or an update of a tensor."""
        first, *others = apply.operands
        given: Any = self._given(first) if _updates(apply) else self.tensor(first)
        is_spent = getattr(given, "is_spent", False)
        rest = [self._apart_from(given.memory, x) if is_spent else self.tensor(x) for x in others]
        rule, params = RULES.get(apply.primitive) or lists.RULES[apply.primitive], dict(apply.params)
        if apply.primitive in lists.RULES:
            params["rank"] = _rank_of(apply.outputs)
        results = rule.write(self.m, given, *rest, **params)
        self._bind(apply.outputs, results if apply.many else [results], apply.inputs())

    def define(self, apply: Apply, results: Sequence[LazyTensor]) -> None:
        super().define(apply, results)
        self._note_memory(apply.outputs, apply.inputs())

    def _bind(self, values: Sequence[Staged], results: Sequence[Any], inputs: Sequence[Staged] = ()) -> None:
        for value, result in zip(values, results, strict=True):
            typed: Any = result if isinstance(result, Elements) else self.as_typed(result, value)
            self.tensors[value] = typed
        self._note_memory(values, inputs)

    def _note_memory(self, values: Sequence[Staged], inputs: Sequence[Staged]) -> None:
        self._behind |= dict.fromkeys(values, set().union(*map(self._memory_behind, inputs)))

    def _store_captured(self, control: Apply) -> None:
        """Store the formulas that its blocks read, or each round would work them out again."""
        read = {
            x
            for apply in steps_of([control])[1:]
            if not apply.primitive.reads_sizes and not apply.blocks
            for x in needs_of(apply)[apply.primitive is p.gather_p :]
        }
        for x in control.inputs():
            if x in read and x in self.tensors and not isinstance(self.tensors[x], Elements):
                self.tensors[x] = self.m.stored(self.tensors[x])

    # Blocks

    @contextlib.contextmanager
    def _inside(self, frame: _Frame) -> Iterator[None]:
        m = self.m
        outer = self._frame, dict(self.sizes), m.work, self.position
        self._frame, m.work = frame, []
        m.charge(self.times, self.position)
        with m.block():
            yield
            m.pool.assign_slots()
        self._frame, self.sizes, m.work, self.position = outer

    def _run(self, block: Block) -> None:
        for apply in _updates_last(block.applies):
            self.m.next_part()
            self.position = self._positions[apply]
            self.apply(apply)
            self.m.charge(self.times, self.position)
        self.settle()
        if self.most_work is not None:
            self.limit_work(self.most_work)
        self.m.work = []
        self.m.next_part()

    def _variable(self, value: Staged, sizes: dict[str, Any]) -> Variable:
        if value.dtype.hasobject:
            return ListVariable(self.m)
        shape = [size if type(size) is int else sizes.get(repr(size)) for size in value.shape]
        return tensor_variable(self.m, value.dtype, shape)

    def _assign(self, variables: Sequence[Variable], values: Sequence[Tensor], kept: set[Memory]) -> None:
        """Set the variables at once. No memory is taken twice, or from another variable, or from `kept`."""
        own = {each.memory for each in variables if each.memory}
        prepared = []
        for variable, x in zip(variables, values, strict=True):
            prepared.append(variable.prepare(self._given(x, unless=kept | (own - {variable.memory}))))
            if isinstance(prepared[-1], Buffer | Elements):
                kept = kept | {prepared[-1].memory}
        for variable, each in zip(variables, prepared):
            variable.assign(each)

    def _give(self, block: Block, variables: Sequence[Variable]) -> None:
        self._frame.reads_left.subtract(x for x in block.results if type(x) is Staged)
        self._assign(variables, block.results, set())

    def _loop(self, apply: Apply) -> list[Any]:
        m, (test, body) = self.m, apply.blocks
        sizes = dict(self.sizes)
        for value, first in zip(test.params, apply.operands):
            if not value.dtype.hasobject:  # A size that the first value states too never changes.
                same = zip(value.shape, first.shape, self.tensor(first).shape)
                sizes = {repr(a): size for a, b, size in same if repr(a) == repr(b)} | sizes
        variables = [self._variable(value, sizes) for value in test.params]
        captured = [x for block in apply.blocks for x in block.uses()]
        self._assign(variables, apply.operands, set().union(*map(self._memory_behind, captured)))
        lent = [each.memory for each in variables if each.memory]
        frame = _Frame([*test.applies, *body.applies], [*test.params, *test.results, *body.results], lent)
        with m.repeating() as leave_if, self._inside(frame):
            self._bind(test.params, [each.read() for each in variables])
            self._run(test)
            leave_if(~self.tensor(test.results[0])[[0] * test.results[0].ndim])
            frame.reads_left.subtract(x for x in (*test.params, *test.results) if type(x) is Staged)
            m.next_part()
            with m.guarded():
                self._run(body)
                self._give(body, variables)
                poll(m, self._checked)
        return [each.read() for each in variables]

    def _branch(self, apply: Apply) -> list[Any]:
        m, last = self.m, len(apply.blocks) - 1
        index = item(self.tensor(apply.operands[0]), [0] * apply.operands[0].ndim)
        index = m.select(m.within(index, last), index, last)
        variables = [self._variable(value, self.sizes) for value in apply.outputs]
        lent = list(filter(self._is_spent, set().union(*map(self._memory_behind, apply.inputs()))))
        for position, block in enumerate(apply.blocks):
            with m.when(m.equal(index, position)), self._inside(_Frame(block.applies, block.results, lent)):
                self._run(block)
                self._give(block, variables)
        return [each.read() for each in variables]

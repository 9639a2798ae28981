"""The back ends for whole loops and branches. The rest of this package is imported when a program has one."""

from __future__ import annotations

import abc
import dataclasses
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence

from unflow import prims as p
from unflow.compiler.backends import costs
from unflow.compiler.backends.interface import (
    Backend,
    Context,
    Executable,
    KernelTime,
    Region,
    Step,
    Steps,
    Uses,
)
from unflow.compiler.backends.llvm.backend import is_available, profile_with
from unflow.compiler.backends.llvm.machine import Machine
from unflow.compiler.backends.llvm.rules import gains_alone, has_rule
from unflow.compiler.backends.llvm.tiled.backend import TiledCode
from unflow.compiler.backends.numpy.backend import interpret
from unflow.dtypes import Array
from unflow.ir.values import Apply, Block, steps_of


def _has_light_rounds(applies: Sequence[Apply]) -> bool:
    """Whether the products of each block are light enough for machine code, for a batch of one."""
    blocks = [applies, *(block.applies for apply in steps_of(applies) for block in apply.blocks)]
    work = (costs.usual_work(apply for apply in block if apply.primitive.heavy) for block in blocks)
    return max(work) <= costs.MOST_WORK_A_ROUND


def _has_large_tensors(applies: Sequence[Apply]) -> bool:
    """Whether a round computes so many elements that threads gain, even without products."""
    inner = steps_of(applies)[len(applies) :]
    results = (x for apply in inner if isinstance(apply.primitive, p.Elementwise) for x in apply.outputs)
    return any(costs.usual_size(x.shape) >= costs.ELEMENTS_WORTH_THREADS for x in results)


class _Loops(Backend):
    """It takes each outermost loop all of whose steps have rules, with the steps that share its lists.

    `otherwise` takes the calls that it does not answer. With `only_inner`, it leaves the outermost block as
    it is. A branch alone saves one test in Python, so only with `everywhere` does it take one.
    """

    def __init__(self, otherwise: Backend, only_inner: bool, *, everywhere: bool = False) -> None:
        super().__init__(everywhere=everywhere)
        self._otherwise, self._only_inner = otherwise, only_inner
        self._compiled: dict[Hashable, Callable[[int], Executable]] = {}

    @abc.abstractmethod
    def has_rule(self, apply: Apply) -> bool:
        """Whether it can write an operation on plain tensors."""

    @abc.abstractmethod
    def gains(self, applies: Sequence[Apply]) -> bool: ...

    @abc.abstractmethod
    def translate(self, region: Region, context: Context, times: Array | None) -> Callable[[int], Executable]:
        """A function from a number of threads to the executable."""

    def supports(self, apply: Apply) -> bool:
        from unflow.compiler.backends.llvm.control.support import can_write

        return can_write(apply, self.has_rule)

    def accepts(self, applies: Sequence[Apply]) -> bool:
        every = steps_of(applies)
        if len(every) > costs.LONGEST_MACHINE_LOOP or not all(map(self.supports, applies)):
            return False
        return self.everywhere or (any(x.primitive is p.loop_p for x in every) and self.gains(applies))

    def place(self, steps: Steps, uses: Mapping[Block, Uses]) -> Steps:
        controls = [apply for block in uses for apply in block.applies if apply.blocks]
        if not any(self.everywhere or x.primitive is p.loop_p for x in controls) or not is_available():
            return steps
        from unflow.compiler.backends.llvm.control.clusters import with_clusters

        outer = dict(itertools.islice(steps.items(), self._only_inner))
        inner = {block: list(map(self._joined, each)) for block, each in steps.items() if block not in outer}
        return outer | with_clusters(inner, uses, self.accepts, (self, self._otherwise))

    def _joined(self, step: Step) -> Step:
        """It goes before another back end that has taken a loop or, for large tensors, stands in for it."""
        if isinstance(step, Region) and self._otherwise in step.backends and self.accepts(step.applies):
            at = -1 if _has_large_tensors(step.applies) and not self.everywhere else 0
            return dataclasses.replace(step, backends=(*step.backends[:at], self, *step.backends[at:]))
        return step

    def compile(self, region: Region, context: Context) -> Executable:
        """Regions that differ only in names share their code."""
        if (key := region.structure) not in self._compiled:
            self._compiled[key] = self.translate(region, context, None)
        return self._compiled[key](context.threads)

    def profile(self, region: Region, context: Context, inputs: Sequence[Array]) -> list[KernelTime] | None:
        """A step is listed once for each round in which it runs, with the time of them all."""
        flat = dataclasses.replace(region, applies=steps_of(region.applies))
        times = profile_with(
            lambda times: self.translate(region, context, times)(context.threads), flat, inputs
        )
        if times is None:
            return None
        by_apply, listed = {time.apply: time for time in times}, []
        interpret(region, *inputs, observer=lambda apply, *_: listed.append(by_apply[apply]))
        return [time for time in listed if not time.apply.blocks] or listed


class MachineLoops(_Loops):
    """For loops of small steps. It passes on a call that has much work in a round."""

    name = "machine_loops"
    copies_borrowed = True

    def has_rule(self, apply: Apply) -> bool:
        return has_rule(apply, in_loop=True)

    def gains(self, applies: Sequence[Apply]) -> bool:
        return _has_light_rounds(applies)

    def translate(self, region: Region, context: Context, times: Array | None) -> Callable[[int], Executable]:
        from unflow.compiler.backends.llvm.control.translation import ControlTranslation

        return ControlTranslation(Machine(), region, costs.MOST_WORK_A_ROUND, times).compile()


class TiledLoops(_Loops):
    """For loops with large tensors, or with products or convolutions that are large or may be."""

    name = "tiled_loops"
    uses_threads = compiles_slowly = True

    def has_rule(self, apply: Apply) -> bool:
        return TiledCode().supports(apply) or has_rule(apply, in_loop=True)

    def narrows(self, apply: Apply, precision: str) -> bool:
        return TiledCode().narrows(apply, precision)

    def gains(self, applies: Sequence[Apply]) -> bool:
        heavy = [apply for apply in steps_of(applies) if apply.primitive.heavy]
        is_fixed = all(type(n) is int for apply in heavy for x in apply.operands for n in x.shape)
        is_light = is_fixed and all(map(has_rule, heavy)) and _has_light_rounds(applies)
        has_costly_steps = any(
            gains_alone(x) and x.primitive.flops(*x.operands, **x.params) for x in steps_of(applies)
        )
        return not is_light or has_costly_steps or _has_large_tensors(applies)

    def translate(self, region: Region, context: Context, times: Array | None) -> Callable[[int], Executable]:
        from unflow.compiler.backends.llvm.control.tiled import compile_tiled

        return compile_tiled(region, context, times)

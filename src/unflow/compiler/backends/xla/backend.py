"""Which operations go to the device."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, cast

from unflow import prims as p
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
from unflow.compiler.backends.precision import BFLOAT16
from unflow.compiler.backends.scheduling import alternate, leave_preparation
from unflow.compiler.backends.xla.devices import Device
from unflow.compiler.backends.xla.executable import DeviceExecutable
from unflow.compiler.backends.xla.rules import RULES
from unflow.compiler.backends.xla.table import (
    is_list,
    is_numbers,
    operands_of,
    read_for,
    static_operands,
)
from unflow.compiler.optimize.passes.horizontal_fusion import fuse_horizontally, gathers_as_bags
from unflow.compiler.optimize.rules.selection import rank_products
from unflow.dtypes import Array, float32
from unflow.ir.sizes import CannotStage, same
from unflow.ir.values import Apply, Block, Effect, Staged, Tensor, is_staged, producer, steps_of
from unflow.prims.bags import bags

_LARGE_TABLE_BYTES = 1 << 20


class Xla(Backend):
    """It takes dense work, with the light steps around it. `otherwise` takes the calls that it passes on."""

    name = "xla"
    is_device = copies_borrowed = True
    # These rewrites lead to the CPU's own kernels. XLA fuses the look-ups of columns by itself.
    replaces: ClassVar[Mapping[Any, Any]] = {
        rank_products: None,
        gathers_as_bags: None,
        fuse_horizontally: functools.wraps(fuse_horizontally)(
            functools.partial(fuse_horizontally, apart=[bags])
        ),
    }

    def __init__(self, device: Device, otherwise: Backend, *, everywhere: bool, strict: bool) -> None:
        super().__init__(everywhere=everywhere)
        self._device, self._otherwise, self._strict = device, otherwise, strict
        self._from_shapes: set[Staged] = set()

    def supports(self, apply: Apply) -> bool:
        return all(map(self._has_rule, steps_of([apply])))

    def _has_rule(self, apply: Apply) -> bool:
        if apply.effect > Effect.CHECK or (rule := RULES.get(apply.primitive)) is None:
            return False
        taken = [x for at, x in enumerate(operands_of(apply)) if at not in rule.static]
        if not all(_fits(x) or (rule.takes_lists and is_list(x)) for x in (*taken, *apply.outputs)):
            return False
        if not all(is_numbers(x) and self._follows_from_shapes(x) for x in static_operands(apply)):
            return False
        try:
            return RULES.find(apply.primitive, apply.operands, apply.params) is not None
        except (CannotStage, IndexError):
            return False

    def _follows_from_shapes(self, x: Tensor) -> bool:
        return not is_staged(x) or x in self._from_shapes

    def narrows(self, apply: Apply, precision: str) -> bool:
        rule = RULES.get(apply.primitive)
        return precision == BFLOAT16 and bool(rule and rule.narrows) and apply.operands[0].dtype == float32

    def compile(self, region: Region, context: Context) -> Executable:
        return DeviceExecutable(region, context, self._device, self._strict)

    def prepare(self, executable: Executable) -> None:
        if isinstance(executable, DeviceExecutable):
            executable.prepare()

    def profile(self, region: Region, context: Context, inputs: Sequence[Array]) -> list[KernelTime] | None:
        """XLA fuses a region as it likes, so its time is not divided among the nodes."""
        if (results := self.compile(region, context)(*inputs)) is None or results is NotImplemented:
            return None
        return [
            KernelTime(region.applies[-1], self.name, self.name, 1, [(x.dtype, x.shape) for x in results])
        ]

    def place(self, steps: Steps, uses: Mapping[Block, Uses]) -> Steps:
        for apply in (each for block in uses for each in block.applies):
            if not (apply.blocks or apply.effect) and all(map(self._follows_from_shapes, read_for(apply))):
                self._from_shapes.update(apply.outputs)
        placed: Steps = {}
        taken: set[Block] = set()
        for block, listed in steps.items():  # A block comes before those inside it.
            if block not in taken:
                placed[block] = self.claim(cast(list[Apply], listed), uses[block])
                regions = (step for step in placed[block] if isinstance(step, Region))
                taken.update(inner for each in regions for x in steps_of(each.applies) for inner in x.blocks)
        return placed

    def claim(self, applies: list[Apply], uses: Uses) -> list[Step]:
        chosen = set(filter(self.supports, applies))
        takes_all = self.everywhere or (uses.block.parent is None and len(chosen) == len(applies))
        if not takes_all:
            leave_preparation(applies, uses.block, chosen, _is_dense)
        for apply in applies:
            if _is_free_on_host(apply) and not any(x.producer in chosen for x in apply.inputs()):
                chosen.discard(apply)
        while True:
            steps: list[Step] = []
            for is_chosen, run in _delayed(alternate(applies, chosen), uses):
                gains = is_chosen and run and (takes_all or any(map(_is_dense, run)))
                steps += [uses.region(run, self, self._otherwise)] if gains else run
            ends = (x for step in steps if isinstance(step, Region) for x in (*step.inputs, *step.outputs))
            leaking = {apply for x in filter(is_list, ends) for apply in (x.producer, *uses.users[x])}
            if chosen.isdisjoint(leaking):
                return steps
            chosen -= leaking


def _fits(x: Tensor) -> bool:
    return is_numbers(x) and not any(same(size, 0) for size in x.shape)


def _is_free_on_host(apply: Apply) -> bool:
    """Whether it reads shapes, or lays joined columns out again, which gives the batch an axis to pad."""
    if apply.primitive is p.regroup_p:
        return producer(apply.operands[0]) is not None and apply.outputs[0].ndim > apply.operands[0].ndim
    return apply.primitive.reads_sizes


def _is_dense(apply: Apply) -> bool:
    """Whether an operation is worth the transfers to a device and back."""
    if apply.primitive in (p.gather_p, p.gather_nd_p):
        table, indices = apply.operands
        return not is_staged(table) and table.nbytes >= _LARGE_TABLE_BYTES and is_staged(indices)
    inner = (each for block in apply.blocks for each in block.applies)
    return apply.primitive.heavy or apply.primitive is bags or any(map(_is_dense, inner))


def _delayed(runs: list[tuple[bool, list[Apply]]], uses: Uses) -> list[tuple[bool, list[Apply]]]:
    """The runs, with work that only a later region needs moved there, so that it stays on the device."""
    if any(apply.effect is Effect.STATE for _, run in runs for apply in run):
        return runs
    for at, following in itertools.pairwise(at for at, (is_chosen, _) in enumerate(runs) if is_chosen):
        run = runs[at][1]
        staying = {apply for _, between in runs[at + 1 : following] for apply in between}
        for apply in reversed(run):
            if apply.effect or any(not staying.isdisjoint(uses.users[x]) for x in apply.outputs):
                staying.add(apply)
        own = staying.intersection(run)
        for apply in run:  # What lies downstream of a staying operation stays too, with all that it needs.
            if any(x.producer in own for x in apply.inputs()):
                own.add(apply)
        for apply in reversed(run):
            if apply in own:
                own.update(x.producer for x in apply.inputs() if x.producer)
        runs[at] = True, [apply for apply in run if apply in own]
        runs[following] = True, [apply for apply in run if apply not in own] + runs[following][1]
    return runs

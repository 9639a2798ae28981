"""Writes a region as tiled machine code, with elementwise steps inside the loops of the step before them.

A step that gives `Tiles` opens a *group*, and writes nothing yet. Each elementwise step on a member of the
group joins it. When any other step needs a member, the group's loops are written, and store only those
members that are still needed.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable
from typing import Any

from unflow import prims as p
from unflow._process import gate
from unflow.compiler.backends.interface import Region
from unflow.compiler.backends.llvm.function import Translation
from unflow.compiler.backends.llvm.ir import Value
from unflow.compiler.backends.llvm.rules import RULES as SMALL_RULES
from unflow.compiler.backends.llvm.rules import operands_of
from unflow.compiler.backends.llvm.rules.arithmetic import ON_VECTORS
from unflow.compiler.backends.llvm.tensors import Buffer, Index, LazyTensor, inner_axis
from unflow.compiler.backends.llvm.tiled import integers, live_rows
from unflow.compiler.backends.llvm.tiled.machine import Slabs, TiledMachine, Tiles, Visit, Weights
from unflow.compiler.backends.llvm.tiled.masking import Masking, Reader
from unflow.compiler.backends.llvm.tiled.rules import RULES, narrow, recurrent
from unflow.dtypes import Array
from unflow.ir.values import Apply, Staged, Tensor, is_staged, steps_of
from unflow.prims.recurrent import Recurrent

_TAKE_SLABS = p.regroup_p, p.affine, p.matmul, p.conv


class _Group:
    def __init__(self, tiles: Tiles, shape: Index, position: int, is_rough: bool = False) -> None:
        self.tiles, self.shape, self.position, self.is_rough = tiles, tuple(shape), position, is_rough
        self.formulas: dict[Staged, LazyTensor] = {}
        self.current: dict[Staged, Value] = {}
        """Each member's vector, in the round of the loops that is being written."""


def _can_join(apply: Apply) -> bool:
    is_elementwise = (
        isinstance(apply.primitive, p.Elementwise) and apply.outputs[0].dtype in p.FLOATS | p.BOOLS
    )
    return is_elementwise and not apply.primitive.can_fail(*apply.operands, **apply.params)


def _is_weights(apply: Apply, position: int) -> bool:
    x = apply.operands[position]
    return position == 1 and apply.primitive.heavy and not is_staged(x) and x.ndim > 1


class TiledTranslation(Translation):
    m: TiledMachine
    reorders = True
    """Whether a step may be written ahead of its turn."""

    def __init__(self, m: TiledMachine, region: Region, times: Array | None) -> None:
        super().__init__(m, region, None, times)
        self._groups: dict[Staged, _Group] = {}
        self._uses_left = self.uses.copy()
        self._masking = Masking(region.applies if self.reorders else [], region.outputs)
        self._live_rows: dict[Hashable, live_rows.LiveRows] = {}
        self._written: set[Apply] = set()
        self._users: dict[Staged, list[Apply]] = collections.defaultdict(list)
        self._rough: set[Staged] = set()
        """The results of narrow layers, and all that is computed from them."""
        for apply in steps_of(region.applies):
            for x in (sources := [] if apply.primitive.reads_sizes else list(apply.inputs())):
                self._users[x].append(apply)
            if apply in region.narrow_layers or not self._rough.isdisjoint(sources):
                self._rough.update(apply.outputs)

    def apply(self, apply: Apply) -> None:
        with gate.safe_point():  # A fork or an exit need not wait for a compilation in the background.
            pass
        if apply in self._written:
            return None
        self._written.add(apply)
        inputs = [] if apply.primitive.reads_sizes else list(dict.fromkeys(apply.inputs()))
        groups = sorted(
            {self._groups[x] for x in inputs if x in self._groups}, key=lambda each: each.position
        )
        joined = next((group for group in reversed(groups) if self._joins(apply, group)), None)
        for group in groups:
            if group is not joined:
                self._close(group)
        self._uses_left.subtract(inputs)
        if isinstance(apply.primitive, p.Elementwise):
            self._store_transposed(inputs)
        if isinstance(apply.primitive, Recurrent) and (twin := self._twin_of(apply)):
            return self._apply_twins(apply, twin)
        results = self._results(apply)
        if apply.many:
            return self.define(apply, results)
        [value] = apply.outputs
        formula = self.as_typed(results, value)
        if isinstance(results, Slabs):
            return self.define(apply, [formula if self._stays_in_slabs(value) else self.m.stored(formula)])
        if isinstance(results, Tiles):
            joined = _Group(results, formula.shape, self.position, value in self._rough)
        elif not joined and formula.cost and self._is_worth_a_group(value):
            joined = _Group(self._loop_over(formula.shape), formula.shape, self.position)
        if joined is None:
            return self.define(apply, [results])
        self.m.bound(formula.shape)
        joined.formulas[value], self._groups[value] = formula, joined
        self.tensors[value] = LazyTensor(value.dtype, formula.shape, lambda index: joined.current[value], 1)
        return None

    def _store_transposed(self, inputs: list[Staged]) -> None:
        """Beside other operands, a transposed one would be read lane by lane."""
        for x in inputs if len(inputs) > 1 else ():
            if (
                self.tensors[x].run_axis not in (None, inner_axis(self.tensors[x].shape))
                and x.dtype in p.FLOATS
            ):
                self.tensors[x] = self.m.stored(self.tensors[x])

    def _twin_of(self, layer: Apply) -> Apply | None:
        """A later layer that can run beside this one, as the other direction of a bidirectional one can."""
        if not self.reorders or not recurrent.runs_on_own_rows(layer):
            return None
        blocked = {layer}
        for apply in self.region.applies[self.region.applies.index(layer) + 1 :]:
            is_free = blocked.isdisjoint(x.producer for x in apply.inputs()) and apply not in self._written
            if is_free and apply.primitive is layer.primitive and recurrent.runs_on_own_rows(apply):
                return apply
            if not is_free or apply.primitive.heavy:
                blocked.add(apply)
        return None

    def _apply_twins(self, *twins: Apply) -> None:
        operands = [list(map(self._ahead_of_its_turn, layer.operands)) for layer in twins]
        self._written.add(twins[1])
        self._uses_left.subtract(dict.fromkeys(twins[1].inputs(), 1))
        for layer, results in zip(twins, recurrent.side_by_side(self.m, twins, operands)):
            self.define(layer, results)

    def _results(self, apply: Apply) -> Any:
        rule = RULES.find(apply.primitive, apply.operands, apply.params)
        operands: list[Any] = [
            Weights(self.m, x) if rule and _is_weights(apply, at) else self.tensor(x)
            for at, x in enumerate(operands_of(apply))
        ]
        precision = self.region.precision if apply in self.region.narrow_layers else ""
        if readers := self._masking.readers.get(apply):
            rows = self._rows_for(readers, operands[0].shape[:2])
            return live_rows.affine(self.m, rows, precision, *operands)
        if precision:
            return narrow.RULES[apply.primitive].write(self.m, precision, *operands, **apply.params)
        if integers.suits(apply):
            return integers.affine(self.m, *operands)
        return (rule or SMALL_RULES[apply.primitive]).write(self.m, *operands, **apply.params)

    def _rows_for(self, readers: frozenset[Reader], shape: Index) -> live_rows.LiveRows:
        if (key := (readers, *shape)) not in self._live_rows:
            self._live_rows[key] = live_rows.live_rows(self.m, shape, readers, self._ahead_of_its_turn)
        return self._live_rows[key]

    def _ahead_of_its_turn(self, value: Tensor) -> LazyTensor:
        if type(value) is Staged and value not in self.tensors and value.producer:
            for x in value.producer.inputs():
                self._ahead_of_its_turn(x)
            self.apply(value.producer)
        if type(value) is Staged and value in self._groups:
            self._close(self._groups[value])
        return self.tensor(value)

    def _joins(self, apply: Apply, group: _Group) -> bool:
        shapes = (self.tensor(x).shape for x in apply.operands)
        return _can_join(apply) and tuple(self.m.common_shape(*shapes)) == group.shape

    def _stays_in_slabs(self, value: Staged) -> bool:
        """Whether its only user takes it a slab at a time."""
        if self.uses[value] != 1 or not self._users[value]:
            return False
        [user] = self._users[value]
        places = [at for at, x in enumerate(user.operands) if x is value]
        takes = user.primitive is p.concat_p or (user.primitive in _TAKE_SLABS and places == [0])
        return takes and RULES.find(user.primitive, user.operands, user.params) is not None

    def _is_worth_a_group(self, value: Staged) -> bool:
        """Whether it is a formula with several users, which is then worked out once in their loop."""
        return value.dtype in p.FLOATS and self.uses[value] > 1 and any(map(_can_join, self._users[value]))

    def _loop_over(self, shape: Index) -> Tiles:
        def produce(visit: Visit) -> None:
            for index in self.m.each_apart(shape, self.m.lanes):
                visit(index, self.m.value(0))

        return Tiles(shape, produce)

    def _close(self, group: _Group) -> None:
        m = self.m
        m.charge(self.times, self.position)
        needed = {x: m.empty(group.shape, x.dtype) for x in group.formulas if self._uses_left[x] > 0}

        def write(index: Index) -> None:
            for x, formula in group.formulas.items():
                group.current[x] = formula[index]
            for x, out in needed.items():
                out[index] = group.current[x]

        m.is_rough = group.is_rough
        m.interleaves = any(x.producer and x.producer.primitive in ON_VECTORS for x in group.formulas)
        group.tiles.each(write)
        m.is_rough = m.interleaves = False
        for x in group.formulas:
            del self._groups[x]
        self.tensors |= needed
        m.charge(self.times, group.position)
        m.next_part()

    def close_groups(self) -> None:
        for group in sorted(set(self._groups.values()), key=lambda each: each.position):
            self._close(group)

    def output(self, value: Staged, others: list[Buffer]) -> Any:
        if value in self._groups:
            self._close(self._groups[value])
        return super().output(value, others)

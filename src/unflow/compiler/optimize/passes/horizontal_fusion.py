"""Horizontal fusion, which runs the same operation on many independent columns as one call."""

from __future__ import annotations

import collections
import heapq
import itertools
from collections.abc import Container, Hashable, Sequence
from typing import Any

from unflow import prims as p
from unflow.compiler.optimize.passes.bundles import Bundle, order_of
from unflow.compiler.optimize.passes.merging import BY_ELEMENT, MERGERS, Member, Merger
from unflow.compiler.optimize.registry import is_constant
from unflow.compiler.optimize.retrace import Retracer
from unflow.compiler.optimize.rules.embeddings import LookUp, is_table, rows_at
from unflow.ir.sizes import same
from unflow.ir.trace import Rewrites
from unflow.ir.values import Apply, Block, Effect, Primitive, Staged, Tensor, is_typed
from unflow.prims.bags import EmbeddingTable, bags
from unflow.prims.hashes import hash_bucket
from unflow.prims.tables.lookups import look_up

_FEWEST = 3
"""The fewest columns to fuse. For fewer, joining and separating them costs more than it saves."""


def gathers_as_bags(block: Block, rewrites: Rewrites) -> Block:
    """`table[ids] -> bags(table, ids)` for ids that come from strings, so that the look-ups can be fused."""
    from_strings = _downstream(block, lambda apply: apply.primitive in (hash_bucket, look_up))
    gathers = {apply for apply in from_strings if _reads_one_row_each(apply)}
    return _GathersAsBags(block, rewrites, gathers).result() if len(gathers) >= _FEWEST else block


def fuse_horizontally(block: Block, rewrites: Rewrites, apart: Container[Primitive] = ()) -> Block:
    """`f(a), f(b), f(c) -> split(f(join(a, b, c)))`, unless `f` is to stay `apart`."""
    dense = _downstream(block, lambda apply: apply.primitive.heavy or apply.primitive is bags)
    free = (apply for apply in block.applies if apply.primitive not in apart)
    mergers = {apply: merger for apply in free if (merger := _merger(apply, apply in dense))}
    counts = collections.Counter(apply.primitive for apply in mergers)
    stacks = any(apply.primitive is p.concat_p and len(apply.operands) >= _FEWEST for apply in block.applies)
    if bags in counts or stacks or max(counts.values(), default=0) >= _FEWEST:
        block = _HorizontalFusion(block, mergers, dense).result()
    return block


def _downstream(block: Block, is_source: Any) -> set[Apply]:
    """The operations for which `is_source` holds, and all that depend on their elements."""
    found: set[Apply] = set()
    for apply in block.applies:
        if is_source(apply) or (
            not apply.primitive.reads_sizes and any(x.producer in found for x in apply.inputs())
        ):
            found.add(apply)
    return found


def _is_column(x: Tensor) -> bool:
    return sum(not same(size, 1) for size in x.shape) <= 1


def _reads_one_row_each(apply: Apply) -> bool:
    if apply.primitive is not p.gather_p or not is_typed(*apply.operands):
        return False
    return is_table(apply.operands[0]) and apply.params["axis"] == 0 and _is_column(apply.operands[1])


class _GathersAsBags(Retracer):
    """Turns gathers into bags. Many small look-ups are quicker in one kernel than in ONNX Runtime."""

    def __init__(self, block: Block, rewrites: Rewrites, gathers: set[Apply]) -> None:
        super().__init__(block, rewrites)
        self.gathers = gathers

    def emit(self, apply: Apply, operands: list[Tensor]) -> Sequence[Tensor]:
        if apply not in self.gathers:
            return super().emit(apply, operands)
        table, ids = operands
        return [
            p.reshape(rows_at(LookUp(EmbeddingTable([table]), ids, apply.node)), [*ids.shape, table.shape[1]])
        ]


def _merger(apply: Apply, is_dense: bool) -> Merger | None:
    """How to fuse an operation, if at all. Dense work is left to ONNX Runtime, where a node is cheap."""
    primitive = apply.primitive
    if apply.effect is not Effect.NONE or not is_typed(*apply.operands, *apply.outputs):
        return None
    if not isinstance(primitive, p.Elementwise):
        return MERGERS.get(primitive)
    [result] = apply.outputs
    is_column = _is_column(result) and any(type(size) is not int for size in result.shape)
    on_strings = any(x.dtype.hasobject for x in apply.operands)
    # An error in a fused call could not name its column's node.
    can_fail = primitive.can_fail(*apply.operands, **apply.params)
    return BY_ELEMENT if is_column and not (is_dense or on_strings or can_fail) else None


class _HorizontalFusion(Retracer):
    """Reorders a program so that like operations wait for one another, and fuses them.

    It first does all that need not wait, and then the group that has the most fusion still ahead of it.
    """

    def __init__(self, block: Block, mergers: dict[Apply, Merger], dense: set[Apply]) -> None:
        super().__init__(block, None)
        self.mergers, self.dense = mergers, dense

    def run(self, block: Block) -> list[Tensor]:
        if block is not self.old:
            return super().run(block)
        followers, waiting = self._dependencies()
        heights: dict[Apply, int] = {}
        for apply in reversed(block.applies):
            heights[apply] = (apply in self.mergers) + max(
                map(heights.__getitem__, followers[apply]), default=0
            )
        positions = {apply: at for at, apply in enumerate(block.applies)}
        ready = [at for at, apply in enumerate(block.applies) if not waiting[apply]]
        agenda: dict[Hashable, list[Member]] = {}
        while ready or agenda:
            if ready:
                apply = block.applies[heapq.heappop(ready)]
                member = Member(apply, list(map(self.new, apply.operands)))
                if apply in self.mergers and (key := self.mergers[apply].key(member)) is not None:
                    agenda.setdefault((apply.primitive, key), []).append(member)
                    continue
                self.copy(apply)
                done = [apply]
            else:
                members = agenda.pop(
                    max(agenda, key=lambda key: max(heights[each.apply] for each in agenda[key]))
                )
                self._merge(members)
                done = [member.apply for member in members]
            for follower in itertools.chain.from_iterable(map(followers.__getitem__, done)):
                waiting[follower] -= 1
                if not waiting[follower]:
                    heapq.heappush(ready, positions[follower])
        return list(map(self.new, block.results))

    def _dependencies(self) -> tuple[dict[Apply, list[Apply]], dict[Apply, int]]:
        followers: dict[Apply, list[Apply]] = {apply: [] for apply in self.old.applies}
        waiting: dict[Apply, int] = {}
        effects: list[Apply] = []
        for apply in self.old.applies:
            before = {x.producer: None for x in apply.inputs() if x.producer}
            if apply.effect > Effect.CHECK or apply.blocks:
                before |= dict.fromkeys(effects)
                effects = []
            if apply.effect or apply.blocks:
                effects.append(apply)
            waiting[apply] = len(before)
            for earlier in before:
                followers[earlier].append(apply)
        return followers, waiting

    def _merge(self, members: list[Member]) -> None:
        first = members[0].apply
        shares_buffer = first.primitive is p.pack and len(members) > 1
        if len(members) < _FEWEST and first.primitive is not bags and not shares_buffer:
            for member in members:
                self.copy(member.apply)
            return
        members.sort(key=lambda member: max(map(order_of, member.operands)))
        self.trace.node = first.node
        for member, results in zip(members, self.mergers[first].merge(members), strict=True):
            self.define(member.apply.outputs, results)

    def emit(self, apply: Apply, operands: list[Tensor]) -> Sequence[Tensor]:
        if apply.primitive is not p.concat_p or apply.params["axis"] != 1 or not is_typed(*operands):
            return super().emit(apply, operands)

        def is_plain_column(pair: tuple[Tensor, Staged]) -> bool:
            new, old = pair
            plain = not is_constant(old) and old.producer not in self.dense and not new.dtype.hasobject
            return (
                plain and new.ndim == 2 and same(new.shape[1], 1) and same(new.shape[0], operands[0].shape[0])
            )

        # Each input of ONNX Runtime costs as much as several columns joined here.
        parts: list[Tensor] = []
        for plain, group in itertools.groupby(zip(operands, apply.operands), is_plain_column):
            run = [new for new, _ in group]
            stacked = plain and len(run) >= _FEWEST
            parts += [p.transpose(Bundle([x.shape for x in run]).pack(run), (1, 0))] if stacked else run
        return [p.concat(parts, 1)]

"""Cuts a block into as few ONNX Runtime regions as its dependencies allow, with host steps between."""

from __future__ import annotations

import collections
from typing import NamedTuple

from unflow.core import prims as p
from unflow.core.onnx_builder import ELEMENT_TYPES
from unflow.core.sizes import CannotStage, same
from unflow.core.values import Apply, Block, Effect, Staged, Tensor, type_of

SMALLEST_LIGHT_REGION = 8
"""A call into the runtime costs about as much as this many small NumPy calls."""


class Region(NamedTuple):
    applies: list[Apply]
    inputs: list[Staged]
    outputs: list[Staged]

    @property
    def is_heavy(self) -> bool:
        return any(apply.primitive.heavy for apply in self.applies)


def lowers(apply: Apply) -> bool:
    if apply.blocks or apply.effect > Effect.CHECK:
        return False
    operands = apply.operands[:1] if apply.primitive is p.check else apply.operands
    try:
        return all(map(_fits, (*operands, *apply.outputs))) and apply.primitive.lowers(
            *apply.operands, **apply.params
        )
    except (CannotStage, IndexError):
        return False


def _fits(value: Tensor) -> bool:
    dtype, shape, _ = type_of(value)
    return shape is not None and dtype in ELEMENT_TYPES and not any(same(size, 0) for size in shape)


def partition(block: Block, exported: set[Staged], *, lower_all: bool = False) -> list[Apply | Region]:
    """`exported` are used after the block. With `lower_all`, even the smallest region is the runtime's."""
    inputs = {apply: apply.inputs() for apply in block.applies}
    sources = {
        apply: [value.producer for value in values if value.block is block and value.producer]
        for apply, values in inputs.items()
    }
    lowered = set(filter(lowers, block.applies))
    if not lower_all:
        _keep_preparation_on_host(block, sources, lowered)

    # Host steps have even stages and regions odd ones. Each step runs as early as it can.
    stages: dict[Apply, int] = {}
    last_effect = last_check = 0
    for apply in block.applies:
        stage = max([0, *(stages[source] for source in sources[apply])])
        if apply.effect > Effect.CHECK or apply.primitive is p.loop_p:
            stage = max(stage, last_effect, last_check)
        stage = stages[apply] = stage + (stage % 2 != (apply in lowered))
        if apply.effect > Effect.CHECK:
            last_effect = stage
        elif apply.effect is Effect.CHECK:
            last_check = max(last_check, stage)

    groups = collections.defaultdict(list)
    exported = set(exported)
    for apply, stage in stages.items():
        groups[stage].append(apply)
        exported.update(apply.outputs if apply.effect else ())  # Or the runtime would not compute them.
        exported.update(value for value in inputs[apply] if stages.get(value.producer) != stage)  # type: ignore[arg-type]
    steps: list[Apply | Region] = []
    for stage, applies in sorted(groups.items()):
        worthwhile = (
            lower_all or len(applies) >= SMALLEST_LIGHT_REGION or any(a.primitive.heavy for a in applies)
        )
        if stage % 2 and worthwhile:
            needed = {value: None for apply in applies for value in inputs[apply]}
            outside = [value for value in needed if stages.get(value.producer) != stage]  # type: ignore[arg-type]
            steps.append(
                Region(applies, outside, [v for apply in applies for v in apply.outputs if v in exported])
            )
        else:
            steps += applies
    return steps


def _keep_preparation_on_host(block: Block, sources: dict[Apply, list[Apply]], lowered: set[Apply]) -> None:
    """Light work that a host step or a check waits for would cost a region of its own."""
    after_heavy: set[Apply] = set()
    for apply in block.applies:
        if apply in lowered and (apply.primitive.heavy or not after_heavy.isdisjoint(sources[apply])):
            after_heavy.add(apply)
    wanted_on_host: set[Apply] = set()
    in_loop = block.parent is not None
    for apply in reversed(block.applies):
        # A counter or a size is worked out quicker here than it is handed over.
        is_small = apply.primitive in (p.check, p.size_check) or (
            in_loop and all(output.type.shape == () for output in apply.outputs)
        )
        if apply not in after_heavy and (apply in wanted_on_host or is_small):
            lowered.discard(apply)
        if apply not in lowered:
            wanted_on_host.update(sources[apply])

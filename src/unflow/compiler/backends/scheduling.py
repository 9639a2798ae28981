"""Orders a block's operations so that a back end gets as few regions as possible."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence

from unflow import prims as p
from unflow.ir.values import Apply, Block, Effect, is_typed
from unflow.prims.columns import join


def _writes(apply: Apply) -> bool:
    """Whether it changes state: it uses some and gives no result, or holds an operation that does so."""
    if apply.effect is not Effect.STATE:
        return False
    return any(_writes(each) for block in apply.blocks for each in block.applies) or not (
        apply.outputs or apply.blocks
    )


def _can_fail(apply: Apply) -> bool:
    return not is_typed(*apply.operands) or apply.primitive.can_fail(*apply.operands, **apply.params)


def alternate(applies: Sequence[Apply], chosen: set[Apply]) -> list[tuple[bool, list[Apply]]]:
    """Runs that are in turn not chosen and chosen, as few as dependencies and effects allow."""
    # The chosen have odd stages. Each runs as early as it can.
    stages: dict[Apply | None, int] = {}
    last_effect = last_check = last_state = last_write = last_risk = 0
    has_writes = any(map(_writes, applies))
    for apply in applies:
        stage = max([0, *(stages.get(value.producer, 0) for value in apply.inputs())])
        # In a call that fails, the writes that came before the failure stand, and no others.
        is_risky = has_writes and _can_fail(apply)
        stage = max(stage, last_write if is_risky else 0, last_risk if _writes(apply) else 0)
        if apply.effect > Effect.CHECK or apply.primitive is p.loop_p:
            stage = max(stage, last_effect, last_check)
        elif apply.effect is Effect.CHECK:
            stage = max(stage, last_state)
        stage = stages[apply] = stage + (stage % 2 != (apply in chosen))
        last_risk = max(last_risk, stage if is_risky else 0)
        last_write = stage if _writes(apply) else last_write
        if apply.effect > Effect.CHECK:
            last_effect = stage
            last_state = stage if apply.effect is Effect.STATE else last_state
        elif apply.effect is Effect.CHECK:
            last_check = max(last_check, stage)
    _delay_views(applies, stages)
    groups = collections.defaultdict(list)
    for apply in applies:
        groups[stages[apply]].append(apply)
    return [(stage % 2 == 1, group) for stage, group in sorted(groups.items())]


def _delay_views(applies: Sequence[Apply], stages: dict[Apply | None, int]) -> None:
    """Move a view of an earlier value to its first user's run. A region would hand it on as a copy."""
    first_uses: dict[Apply | None, int] = {}
    for apply in reversed(applies):
        stage, inputs = stages[apply], apply.inputs()
        is_of_earlier = all(stages.get(x.producer, -1) < stage for x in inputs)
        if stage % 2 and apply.primitive.gives_view and is_of_earlier and not _can_fail(apply):
            stage = stages[apply] = stage + (first_uses.get(apply, stage) - stage) // 2 * 2
        for x in inputs:
            first_uses[x.producer] = min(first_uses.get(x.producer, stage), stage)


def leave_preparation(
    applies: list[Apply], block: Block, chosen: set[Apply], is_heavy: Callable[[Apply], bool]
) -> None:
    """Leave to NumPy the light work that a host step or a check waits for.

    It would cost a region of its own.
    """
    sources = {apply: [x.producer for x in apply.inputs() if x.producer] for apply in applies}
    after_heavy: set[Apply] = set()
    for apply in applies:
        if apply in chosen and (is_heavy(apply) or not after_heavy.isdisjoint(sources[apply])):
            after_heavy.add(apply)
    wanted_on_host: set[Apply] = set()
    in_loop = block.parent is not None
    for apply in reversed(applies):
        # A counter or a size is worked out quicker here than it is handed over.
        is_small = apply.primitive in (p.check, p.size_check) or (
            in_loop and all(output.type.shape == () for output in apply.outputs)
        )
        # Joined columns become a matrix here, so that the region's batch can be cut into blocks.
        is_small |= apply.primitive is p.regroup_p and any(each.primitive is join for each in sources[apply])
        if apply not in after_heavy and (apply in wanted_on_host or is_small):
            chosen.discard(apply)
        if apply not in chosen:
            wanted_on_host.update(sources[apply])

"""Gives each operation of a program to a back end."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

from unflow import prims as p
from unflow.compiler.backends.interface import Backend, Region, Step, Steps, Uses
from unflow.compiler.backends.precision import Narrowing
from unflow.ir.values import Block, Staged, steps_of


def place(block: Block, backends: Sequence[Backend], narrowing: Narrowing | None = None) -> Steps:
    """The steps of the block and of all inside it. Each back end in turn takes what it gains on."""
    uses = {each: Uses(each, exported) for each, exported in _exports(block).items()}
    steps: Steps = {each: list(each.applies) for each in uses}
    for backend in backends:
        steps = backend.place(steps, uses)
    if any(backend.is_device for backend in backends):
        steps = {each: list(map(_device_first, listed)) for each, listed in steps.items()}
    if narrowing:
        return {each: [_narrowed(step, narrowing) for step in listed] for each, listed in steps.items()}
    return steps


def _device_first(step: Step) -> Step:
    if not isinstance(step, Region):
        return step
    first = next((at for at, backend in enumerate(step.backends) if backend.is_device), 0)
    return dataclasses.replace(step, backends=step.backends[first:]) if first else step


def _narrowed(step: Step, narrowing: Narrowing) -> Step:
    """A region with narrow layers starts at their back end, so that any batch is rounded alike."""
    if not isinstance(step, Region):
        return step
    permitted, precision = list(filter(narrowing.permits, steps_of(step.applies))), narrowing.precision
    for position, backend in enumerate(step.backends):
        if layers := frozenset(apply for apply in permitted if backend.narrows(apply, precision)):
            backends = step.backends[position:]
            return dataclasses.replace(step, backends=backends, precision=precision, narrow_layers=layers)
    return step


def _exports(block: Block, used_later: Iterable[Staged] = ()) -> dict[Block, set[Staged]]:
    """For a block and all inside it, the values that are used after it."""
    found = {block: {value for value in (*used_later, *block.results) if type(value) is Staged}}
    for apply in block.applies:
        for inner in apply.blocks:
            is_test = apply.primitive is p.loop_p and inner is apply.blocks[0]
            found |= _exports(inner, apply.blocks[1].uses() if is_test else ())
    return found

"""Cheap steps that become machine code only for large inputs, over which NumPy makes a pass for each."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import cast

from unflow import prims as p
from unflow.compiler.backends.costs import ELEMENTS_WORTH_LLVM
from unflow.compiler.backends.interface import Backend, Region, Step, Uses
from unflow.compiler.backends.llvm.rules import RULES, has_rule
from unflow.compiler.backends.llvm.rules.arithmetic import ON_DOUBLES
from unflow.dtypes import float64
from unflow.ir.values import Apply, Staged
from unflow.ops.math import Bucketize


def with_fused_loops(steps: Sequence[Step], uses: Uses, backend: Backend) -> list[Step]:
    """The steps, with `backend` first for runs of cheap host steps, and for regions whose heavy steps are
    pools.
    """
    placed: list[Step] = []
    for in_run, group in itertools.groupby(steps, lambda step: isinstance(step, Apply) and _fuses(step)):
        run = list(group)
        if in_run:
            fused = _fused(uses.region(cast(list[Apply], run)), backend)
            placed += [fused] if fused else run
        else:
            placed += [(isinstance(x, Region) and x.is_heavy and _fused(x, backend)) or x for x in run]
    return placed


def _fuses(apply: Apply) -> bool:
    fits = has_rule(apply) and RULES[apply.primitive].saves_passes is not None
    return fits and not any(x.dtype.hasobject for x in apply.outputs)


def _fused(region: Region, backend: Backend) -> Region | None:
    if not (region.inputs and all(map(_fuses, region.applies)) and _gains(region)):
        return None
    made = max(_known_size(x) for apply in region.applies for x in apply.outputs)
    growth = max(
        made // max(1, sum(map(_known_size, region.inputs))), 1
    )  # A one-hot code outgrows its input.
    least_input = max(ELEMENTS_WORTH_LLVM // growth, 1)
    return dataclasses.replace(region, backends=(backend, *region.backends), least_input=least_input)


def _known_size(x: Staged) -> int:
    return math.prod(size for size in x.shape if type(size) is int)


def _saved_passes(apply: Apply) -> int:
    """On most processors, NumPy takes the elementary functions of float64 an element at a time."""
    is_scalar = apply.primitive in ON_DOUBLES and apply.outputs[0].dtype == float64
    return (RULES[apply.primitive].saves_passes or 0) + is_scalar


def _gains(region: Region) -> bool:
    """Machine code has vectors for floats alone, and copies what NumPy would hand on as a view."""
    values = [*region.inputs, *(x for apply in region.applies for x in apply.outputs)]
    makers = {x: apply.primitive for apply in region.applies for x in apply.outputs}
    return (
        sum(map(_saved_passes, region.applies)) > 1
        and any(
            _known_size(x) >= ELEMENTS_WORTH_LLVM or not all(type(n) is int for n in x.shape) for x in values
        )
        and all(x.dtype in p.FLOATS or makers[x] is Bucketize for x in region.outputs)
        and all(makers[x] is not p.broadcast_p for x in region.outputs)
    )

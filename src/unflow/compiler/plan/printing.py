"""Programs and plans as text."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from unflow import dtypes
from unflow.compiler.backends.interface import Region
from unflow.compiler.backends.numpy.backend import NumPy
from unflow.ir.values import Apply, Block, Staged


def format_block(block: Block, steps: Mapping[Block, Sequence[Apply | Region]] | None = None) -> str:
    """With `steps`, as a plan runs it; without, in the order of recording."""
    text = "\n".join(_lines(block, steps or {}, ""))
    numbers: dict[str, str] = {}
    text = re.sub(r"%\d+", lambda match: numbers.setdefault(match[0], f"%{len(numbers)}"), text)
    return re.sub(r"axis\((%\d+),(\d+)\)", r"\1.\2", text)


def _lines(
    block: Block, steps: Mapping[Block, Sequence[Apply | Region]], indent: str, within: Region | None = None
) -> Iterator[str]:
    for param in block.params:
        yield f"{indent}take {_typed(param)}"
    for step in steps.get(block, block.applies):
        if isinstance(step, Region):
            yield f"{indent}{_place(step)}:"
            for apply in step.applies:
                yield from _apply_lines(apply, steps, indent + "  ", step)
        else:
            yield from _apply_lines(step, steps, indent, within)
    yield f"{indent}give {', '.join(map(_brief, block.results))}"


def _place(region: Region) -> str:
    """The region's back ends, with what decides between them."""
    first, *others = region.backends
    if first.is_device:
        return first.name
    others = [] if region.narrow_layers else others  # It is compiled before its first call.
    backends = [*(others or [NumPy()]), first] if region.least_input else [first, *others]
    text = backends[0].name
    for before, backend in itertools.pairwise(backends):
        condition = "until that is compiled" if before.compiles_slowly else "for large inputs"
        text += f" or, {condition}, {backend.name}"
    return text.replace("_", " ")


def _apply_lines(
    apply: Apply, steps: Mapping[Block, Sequence[Apply | Region]], indent: str, within: Region | None
) -> Iterator[str]:
    params = {key: value for key, value in apply.params.items() if key not in ("blocks", "types")}
    shown = [
        *map(_brief, apply.operands),
        *(f"{k}={_brief(v)}" for k, v in params.items() if not callable(v)),
    ]
    targets = f"{', '.join(map(_typed, apply.outputs))} = " if apply.outputs else ""
    narrow = f" in {within.precision}" if within and apply in within.narrow_layers else ""
    yield f"{indent}{targets}{apply.primitive.name}({', '.join(shown)}){narrow}  # {apply.node.name!r}"
    for inner in apply.blocks:
        yield from _lines(inner, steps, indent + "  | ", within)


def _typed(value: Staged) -> str:
    dtype, shape, _ = value.type
    kind = "?" if dtype is None else dtypes.name_of(dtype)
    return f"{value}: {kind}{'[...]' if shape is None else list(shape)}"


def _brief(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return (
            repr(value.tolist())[:60]
            if value.size <= 8
            else f"{dtypes.name_of(value.dtype)}{list(value.shape)}"
        )
    return str(value) if isinstance(value, np.dtype) else repr(value)[:100]

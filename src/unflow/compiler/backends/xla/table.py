"""What a rule for XLA is, and which operations have one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from unflow import prims as p
from unflow.compiler.backends.rule_table import Rule, RuleTable
from unflow.dtypes import bool_, float16, int8, int16, uint8, uint16, uint32, uint64
from unflow.ir.sizes import Size
from unflow.ir.values import Apply, Staged, Tensor, is_typed, type_of
from unflow.prims.bags import EmbeddingTable
from unflow.prims.shapes import Formula

bfloat16 = np.dtype(ml_dtypes.bfloat16)
HALVES = frozenset({float16, bfloat16})
FLOATS = p.FLOATS | HALVES
INTEGERS = p.INTEGERS | {int8, int16, uint8, uint16, uint32, uint64}
NUMBERS = FLOATS | INTEGERS
DTYPES = NUMBERS | {bool_}

Value: TypeAlias = Any
"""A JAX array, which is being traced."""
Place: TypeAlias = tuple[int, int]
"""An operand's position and an axis of it. For a static operand it is an element, and not an axis."""
Groups: TypeAlias = Sequence[Sequence[Place]]
"""Sets of axes that run together. A rule stays right if the axes of a set are all padded at their ends."""
RESULT = -1
"""The position of the first result in a `Place`. Later ones count down."""


class Declined(Exception):
    """These shapes are beyond what the rules handle, and the CPU takes the call."""


def followed(apply: Apply) -> Groups:
    """The axes along which the primitive treats each position by itself."""
    primitive, count, groups = apply.primitive, len(apply.outputs), []
    for axis, size in enumerate(apply.outputs[-1].shape if count else ()):
        if isinstance(size, Size) and (
            sources := primitive.source_axes(axis, *apply.operands, **apply.params)
        ):
            results = ((RESULT - at, each) for at, each in enumerate(primitive.result_axes(axis, count)))
            groups.append([(at, each) for at, each in (*enumerate(sources), *results) if each is not None])
    return groups


def no_axes(apply: Apply) -> Groups:
    return []


def masking(mixed: Callable[..., Groups]) -> Callable[[Apply], Groups]:
    """For a rule that masks the padding of some axes that it mixes. `mixed` takes the operands and params."""
    return lambda apply: [*followed(apply), *mixed(*apply.operands, **apply.params)]


@dataclass(frozen=True)
class XlaRule(Rule):
    """`write(g, *operands, **params)` takes a `Lowering` and JAX arrays, and gives the NumPy rule's answer.

    Where the NumPy rule raises for some values, it calls `g.require`, since XLA clamps every index. Where
    that raises for some shapes, it raises too. No tensor is empty. Results are cast to their dtypes.
    """

    static: Sequence[int] = ()
    """The operands that decide shapes. They come as NumPy arrays, and may depend only on shapes."""
    pads: Callable[[Apply], Groups] = followed
    """The axes that may be padded. Padding holds any values, which must reach no true element or check."""
    widens: bool = True
    """Whether it gets float16 and bfloat16 operands as float32."""
    forms: Mapping[int, Callable[[Any], Any]] = field(default_factory=dict)
    """For some operands, the form in which it takes them. A weight is sent in that form."""
    narrows: Sequence[int] = ()
    """The operands that it takes as bfloat16, in a layer that is permitted to."""
    tables: Callable[..., Sequence[EmbeddingTable]] | None = None
    """Finds embedding tables in the params, which `g.table` then has."""
    takes_lists: bool = False


RULES = RuleTable(XlaRule)
rule = RULES.rule


def is_numbers(x: Tensor) -> bool:
    return is_typed(x) and x.dtype in DTYPES


def is_list(x: Tensor) -> bool:
    return type(x) is Staged and is_typed(x) and x.dtype.hasobject and not x.ndim and bool(type_of(x).element)


def operands_of(apply: Apply) -> tuple[Tensor, ...]:
    """The operands that a rule takes. What a check shows in its message is for the NumPy rule alone."""
    return apply.operands[:1] if apply.primitive is p.check else apply.operands


def static_operands(apply: Apply) -> list[Tensor]:
    return [apply.operands[at] for at in RULES[apply.primitive].static]


def read_for(apply: Apply) -> list[Tensor]:
    """The operands on whose elements, and not only on whose shapes, the results depend."""
    if not apply.primitive.reads_sizes:
        return list(apply.operands)
    return [apply.operands[at] for formula in apply.params["formulas"] for at in _items_in(formula)]


def _items_in(formula: Formula) -> list[int]:
    match formula:
        case int() | ("axis", _, _):
            return []
        case "item", position, _:
            return [position]
    return [*_items_in(formula[1]), *_items_in(formula[2])]

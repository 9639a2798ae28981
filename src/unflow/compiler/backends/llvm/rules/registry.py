"""Which primitives can be machine code, and how."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from unflow import prims as p
from unflow.compiler.backends.llvm.tensors import KINDS
from unflow.compiler.backends.rule_table import Rule, RuleTable
from unflow.ir.values import Apply, Staged, Tensor, is_staged, is_typed

HIGHEST_RANK = 6
_LARGEST_COPY = 2**20


@dataclass(frozen=True)
class MachineRule(Rule):
    """How a primitive is written as machine code.

    `write(machine, *tensors, **params)` gives the NumPy rule's answer, or fails a `require` where that
    raises. Integers that serve as indices stay as they are. Another thread may change a float operand at
    any time, so no address may rest on two reads of one float agreeing.
    """

    uses_kernel: bool = False
    """Whether the NumPy rule calls a Numba kernel, and so loads LLVM anyway."""
    saves_passes: int | None = None
    """How many of NumPy's passes over a large tensor it saves inside a fused loop.

    None keeps it out of those.
    """
    updates: bool = False
    """Whether it gives a changed copy of its first operand, for which it calls `m.writable`."""
    only_in_loops: bool | Callable[..., bool] = False
    """Whether it serves only so that a whole loop can be machine code. By itself, NumPy does as well.

    It may be a function of the operands and the params.
    """
    gains_alone: bool | Callable[..., bool] = False
    """Whether it is far quicker than NumPy on many rows, so that tiled code takes it with no product near.

    That holds outside loops too. It may be a function of the operands and the params.
    """


RULES = RuleTable(MachineRule)
rule = RULES.rule


def operands_of(apply: Apply) -> tuple[Tensor, ...]:
    """The operands that a rule takes. What a check shows in its message is for the NumPy rule alone."""
    return apply.operands[:1] if apply.primitive is p.check else apply.operands


def needs_of(apply: Apply) -> list[Staged]:
    """The values that the rules read for an operation, in its blocks too."""
    inner = [x for block in apply.blocks for each in block.applies for x in needs_of(each)]
    results = [x for block in apply.blocks for x in block.results]
    return [x for x in (*operands_of(apply), *inner, *results) if type(x) is Staged]


def _is_readable(constant: Tensor) -> bool:
    """Whether machine code can read a constant in place, or from a small copy."""
    return not constant.dtype.hasobject and (constant.flags.c_contiguous or constant.size <= _LARGEST_COPY)


def _keeps_strings_apart(apply: Apply) -> bool:
    """Whether no number can pass for a string, which is an address here, in a graph of wrong dtypes."""
    first, *others = (x.dtype.hasobject for x in operands_of(apply))
    if apply.primitive.reads_sizes or (first and all(others)):
        return True
    gives_strings = any(x.dtype.hasobject for x in apply.outputs)
    return not any(others) and (not gives_strings or (first and apply.primitive is not p.pad_p))


def fits(x: Tensor) -> bool:
    """Whether machine code can hold a tensor."""
    return is_typed(x) and x.dtype in KINDS and x.ndim <= HIGHEST_RANK and (is_staged(x) or _is_readable(x))


def fits_machine_code(apply: Apply, *, packs: bool = False) -> bool:
    """Whether machine code can hold the operation's operands and results.

    With `packs`, weights may lie in any order.
    """
    operands = operands_of(apply)
    return (
        is_typed(*operands, *apply.outputs)
        and all(x.dtype in KINDS and x.ndim <= HIGHEST_RANK for x in (*operands, *apply.outputs))
        and all(is_staged(x) or _is_readable(x) or (packs and at == 1) for at, x in enumerate(operands))
        and _keeps_strings_apart(apply)
    )


def has_rule(apply: Apply, *, in_loop: bool = False) -> bool:
    fits = apply.primitive in RULES and fits_machine_code(apply)
    if not fits or (found := RULES.find(apply.primitive, apply.operands, apply.params)) is None:
        return False
    return in_loop or not _holds(found.only_in_loops, apply)


def gains_alone(apply: Apply) -> bool:
    return has_rule(apply, in_loop=True) and _holds(RULES[apply.primitive].gains_alone, apply)


def _holds(property: bool | Callable[..., bool], apply: Apply) -> bool:
    return property(*apply.operands, **apply.params) if callable(property) else property

"""Which loops and branches can be machine code."""

from __future__ import annotations

from collections.abc import Callable

from unflow import prims as p
from unflow.compiler.backends.llvm import rules
from unflow.compiler.backends.llvm.control import arrays, gradients, sampling  # noqa: F401 (they register rules)
from unflow.compiler.backends.llvm.control.host_steps import can_host
from unflow.compiler.backends.llvm.control.lists import has_list_rule, is_list, is_numbers
from unflow.compiler.backends.llvm.rules import operands_of
from unflow.compiler.backends.llvm.tiled.backend import TiledCode
from unflow.dtypes import bool_
from unflow.ir.values import Apply, Tensor, is_typed

_DEEPEST_NEST = 8


def _is_single(x: Tensor) -> bool:
    return is_numbers(x) and all(type(size) is int and size == 1 for size in x.shape)


def is_host_step(apply: Apply) -> bool:
    """Whether a loop calls its NumPy rule, since neither machine code nor tiled code has one."""
    if apply.blocks or rules.has_rule(apply, in_loop=True):
        return False
    return can_host(apply) and not TiledCode().supports(apply)


def can_write(apply: Apply, has_rule: Callable[[Apply], bool], depth: int = 0) -> bool:
    """`has_rule` answers for the operations on plain tensors."""
    if not apply.blocks:
        values = *operands_of(apply), *apply.outputs
        has_objects = not is_typed(*values) or any(x.dtype.hasobject for x in values)
        return has_list_rule(apply) if has_objects else has_rule(apply) or is_host_step(apply)
    if apply.primitive is p.loop_p:
        test, body = apply.blocks
        choice, kinds = test.results[0], {bool_}
        carried = [apply.operands, test.params, body.results, apply.outputs]
    else:
        choice, kinds = apply.operands[0], {bool_, *p.INTEGERS}
        carried = [*(block.results for block in apply.blocks), apply.outputs]
    return (
        depth < _DEEPEST_NEST
        and _is_single(choice)
        and choice.dtype in kinds
        and all(all(map(is_numbers, each)) or all(map(is_list, each)) for each in zip(*carried))
        and all(can_write(each, has_rule, depth + 1) for block in apply.blocks for each in block.applies)
    )

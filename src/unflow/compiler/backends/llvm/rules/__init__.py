"""Each primitive as machine code. Importing a module registers its rules."""

from unflow.compiler.backends.llvm.rules import (  # noqa: F401
    arithmetic,
    boxes,
    columns,
    forests,
    movement,
    pools,
    procedures,
    products,
    ragged,
    ranking,
    recurrent,
    reductions,
    scatter,
    segments,
    sets,
    sparse,
    strings,
)
from unflow.compiler.backends.llvm.rules.registry import RULES, has_rule, needs_of, operands_of

__all__ = ["RULES", "has_rule", "needs_of", "operands_of"]

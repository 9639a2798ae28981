"""Each primitive as machine code. Importing a module registers its rules."""

from unflow.compiler.backends.llvm.rules import (  # noqa: F401
    arithmetic,
    boxes,
    columns,
    forests,
    fourier,
    matrices,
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
from unflow.compiler.backends.llvm.rules.registry import RULES, gains_alone, has_rule, needs_of, operands_of

__all__ = ["RULES", "gains_alone", "has_rule", "needs_of", "operands_of"]

"""XLA's rule for each primitive that it computes."""

from unflow.compiler.backends.xla.rules import (  # noqa: F401 (they register rules)
    control,
    elementwise,
    indexing,
    layout,
    lists,
    products,
    reductions,
    windows,
)
from unflow.compiler.backends.xla.table import RULES

__all__ = ["RULES"]

"""What calibration has chosen and measured."""

from __future__ import annotations

import collections
from dataclasses import dataclass, field

from unflow._process.terminal import counted, in_bytes, shown, table

EXACT = "exact"
TOO_COSTLY, NO_GAIN = "it would cost too much accuracy", "it would gain no time"
NO_KERNEL, NOT_REACHED = "it has no narrow kernel", "no request reached it"
UNFIT_ROWS = "its rows are too short for int8, or not all finite"
_MOST_SHOWN = 8


@dataclass(frozen=True)
class OutputError:
    signature: str
    name: str
    error: float


@dataclass(frozen=True)
class Layer:
    """A product, a convolution, an attention or a look-up in a table, by its node."""

    name: str
    op: str
    is_table: bool
    precision: str
    """`int8`, `bfloat16` or `exact`."""
    reason: str = ""
    """Why it is wider than was asked."""


@dataclass(frozen=True)
class Calibration:
    precision: str
    tolerance: float
    requests: int
    outputs: list[OutputError]
    layers: list[Layer]
    weight_bytes: int
    exact_weight_bytes: int
    """Both are of the weights that the layers read."""
    narrow_share: float
    """Of the multiplications that the layers did for the requests."""
    instruction: str = field(repr=False)
    """That by which the processor multiplied."""
    notes: list[str]

    @property
    def summary(self) -> str:
        def narrow(noun: str, layers: list[Layer]) -> str:
            return f"{sum(each.precision != EXACT for each in layers):,} of {counted(len(layers), noun)}"

        layers = narrow("layer", [each for each in self.layers if not each.is_table])
        tables = [each for each in self.layers if each.is_table]
        error = max((each.error for each in self.outputs), default=0)
        return (
            f"{self.precision}: {layers}{' and ' + narrow('table', tables) if tables else ''} are narrow,"
            f" with an error of {error:.2g} on {counted(self.requests, 'request')},"
            f" where {self.tolerance:g} is allowed"
        )

    def details(self) -> list[str]:
        """The lines on memory, and on what stayed wider than was asked."""
        saving = f"{in_bytes(self.weight_bytes)}, in place of {in_bytes(self.exact_weight_bytes)}"
        lines, groups = [f"Weights that calls read: {saving}"], collections.defaultdict(list)
        if not all(layer.is_table for layer in self.layers):
            lines.append(f"Multiplications in {self.precision}: {self.narrow_share:.1%}")
        for layer in self.layers:
            if layer.reason:
                groups[layer.precision, layer.reason].append((layer.op, layer.name))
        for (precision, reason), rows in groups.items():
            state = "Exact" if precision == EXACT else f"In {precision}"
            most = len(rows) if reason == TOO_COSTLY else _MOST_SHOWN
            lines += [f"{state}, since {reason}:", *table(rows[:most])]
            lines += [f"  and {len(rows) - most:,} more"] * (len(rows) > most)
        return [*lines, *map(shown, self.notes)]

    def __str__(self) -> str:
        rows = [(each.signature, each.name, f"{each.error:.2g}") for each in self.outputs]
        return "\n".join([self.summary, *table([("signature", "output", "error"), *rows]), *self.details()])

"""What a narrower precision gains and costs, beside the exact model."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from unflow import dtypes
from unflow._process.terminal import table
from unflow.dtypes import Array
from unflow.model.precision.deviation import Deviation
from unflow.model.precision.report import Calibration


@dataclass
class OutputCost:
    """The last three are means over the rows that have several floats. `Agreement` says what a row is."""

    signature: str
    name: str
    error: float
    cosine: float | None
    top_1: float | None
    """How often the largest value stays in its place. Of labels and ids: the share that stay."""
    top_k: float | None
    """The share of the k largest that are still among those."""


class Agreement:
    """Collects one output's answers. A row lies along its last axis, or the last with several values."""

    def __init__(self, k: int) -> None:
        self._k, self._deviation = k, Deviation()
        self._cosines, self._firsts, self._overlaps = list[Array](), list[Array](), list[Array]()

    def add(self, got: Array, want: Array) -> None:
        self._deviation.add(got, want)
        if got.shape != want.shape or not want.size or want.dtype.kind == "c":
            return
        if not dtypes.is_float(want.dtype):
            self._firsts.append(np.ravel(got == want))
        elif width := next((size for size in reversed(want.shape) if size > 1), 0):
            self._add_rows(got.reshape(-1, width).astype(float), want.reshape(-1, width).astype(float))

    def _add_rows(self, got: Array, want: Array) -> None:
        with np.errstate(all="ignore"):
            cosines = np.vecdot(got, want) / np.sqrt(np.vecdot(got, got) * np.vecdot(want, want))
        self._cosines.append(cosines[np.isfinite(cosines)])
        self._firsts.append(got.argmax(1) == want.argmax(1))
        if want.shape[1] > self._k:
            ours, theirs = (np.argsort(-x, kind="stable")[:, : self._k] for x in (got, want))
            both = np.sort(np.concatenate([ours, theirs], 1))
            self._overlaps.append((both[:, 1:] == both[:, :-1]).sum(1) / self._k)

    def cost(self, signature: str, name: str) -> OutputCost:
        means = map(_mean, (self._cosines, self._firsts, self._overlaps))
        return OutputCost(signature, name, self._deviation.error, *means)


def _mean(parts: Sequence[Array]) -> float | None:
    sizes = [len(part) for part in parts if len(part)]
    return statistics.fmean([part.mean() for part in parts if len(part)], sizes) if sizes else None


@dataclass
class Tradeoff:
    calibration: Calibration
    k: int
    outputs: list[OutputCost]

    def format_outputs(self) -> list[str]:
        def cell(value: float | None, form: str) -> str:
            return "" if value is None else format(value, form)

        rows = [
            (
                *(each.signature, each.name, f"{each.error:.2g}", cell(each.cosine, ".4f")),
                *(cell(each.top_1, ".1%"), cell(each.top_k, ".1%")),
                "ok" if each.error <= self.calibration.tolerance else "BEYOND",
            )
            for each in self.outputs
        ]
        heads = "signature", "output", "error", "cosine", "top-1", f"top-{self.k}", ""
        return [*table([heads, *rows], range(2, 6)), ""]

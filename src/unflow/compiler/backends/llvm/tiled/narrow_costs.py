"""What narrow arithmetic saves in a layer, counted in float32 multiplications. The figures are from Zen 3."""

from __future__ import annotations

from collections.abc import Sequence

from unflow import prims as p
from unflow.compiler.backends import costs
from unflow.compiler.backends.llvm.jit import vector_unit
from unflow.compiler.backends.llvm.tiled import winograd
from unflow.compiler.backends.llvm.tiled.narrow import TERMS
from unflow.compiler.backends.precision import BFLOAT16, INT8
from unflow.dtypes import Array
from unflow.ir.values import Apply, is_staged
from unflow.prims.fused import attention

_ENCODING = {INT8: (50, 9), BFLOAT16: (10, 3)}
"""For each row, times the lanes of a vector, and for each number."""
_FETCHING = 4
"""A product of few rows waits this long for each word of its weights."""
_STARTING = 20_000
_LEAST_GAIN = 1.05


def work_saved(apply: Apply, precision: str, operands: Sequence[Array], result: Array) -> float:
    """For a run of a layer on these operands. It is negative unless the layer gains noticeably."""
    unit, (x, w, *_) = vector_unit(), operands
    exact = work = float(costs.work_of(apply, operands, result))
    if apply.primitive is p.conv and x.shape[-1] == w.shape[-2]:
        geometry = w.shape[:-2], apply.params["strides"], apply.params["dilations"]
        if cheapest := winograd.cheapest(result.shape[1:-1], *geometry, *w.shape[-2:]):
            exact = len(x) * cheapest[0]
    factors = list(zip(operands, apply.operands))[: 3 if apply.primitive is attention else 2]
    encoded = [array for array, operand in factors if is_staged(operand) and array.size]
    per_row, per_number = _ENCODING[precision]
    encoding = sum(each.size * (per_number + per_row * unit.lanes / each.shape[-1]) for each in encoded)
    speed = 2 if precision == INT8 and not unit.dot_product else TERMS[precision]
    fetching = _FETCHING * w.size
    narrow = max(work / speed, fetching / TERMS[precision]) + encoding + _STARTING
    return max(exact, fetching) / _LEAST_GAIN - narrow

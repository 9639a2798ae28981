"""Products that a model itself states in int8, by the instructions that sum four pairs of bytes in each lane.

The program holds such products in float32, where they are exact. Here they run on the words of `narrow`.
"""

from __future__ import annotations

import numpy as np

from unflow import prims as p
from unflow.compiler.backends.llvm.ir import BYTE, FLOAT, INT32, Number, Value
from unflow.compiler.backends.llvm.jit import vector_unit
from unflow.compiler.backends.llvm.tensors import Buffer, Index, LazyTensor
from unflow.compiler.backends.llvm.tiled.machine import TiledMachine, Tiles, Visit, Weights
from unflow.compiler.backends.llvm.tiled.multiplying import Left, multiply
from unflow.compiler.backends.llvm.tiled.narrow import TERMS, as_words, lowest_byte
from unflow.compiler.backends.llvm.tiled.packing import Rows, holds_integers, pack_constant
from unflow.compiler.backends.precision import INT8
from unflow.compiler.optimize.registry import made_by, unreshaped
from unflow.dtypes import float32, int8, int32
from unflow.ir.values import Apply
from unflow.prims.fused import round_to

_SHORTEST_SIDE, _LONGEST_SUM = 16, 2**15
"""No longer a sum is certain to fit a word."""


def suits(apply: Apply) -> bool:
    """Whether it is a dense layer whose inputs and weights are int8, on a processor with the instruction."""
    if apply.primitive is not p.affine or not vector_unit().dot_product:
        return False
    x, w, _ = apply.operands
    rounding = made_by(unreshaped(x), round_to)
    if rounding is None or rounding.params["dtype"] != int8 or min(w.shape) < _SHORTEST_SIDE:
        return False
    return len(w) <= _LONGEST_SUM and holds_integers(w) and -128 <= w.min() <= w.max() <= 127


def affine(m: TiledMachine, x: LazyTensor, w: Weights, bias: LazyTensor) -> LazyTensor:
    (*rows, depth), columns, x = x.shape, w.shape[1], m.readable(x)
    m.require_equal(depth, len(w.array))
    offset, words = lowest_byte() + 128, -(-len(w.array) // TERMS[INT8])
    right = pack_constant(m, w.array, columns, "whole", lambda w: as_words(w.astype(int8)), precision=INT8)
    excess = m.unknown_constant((w.array.sum(0, np.float64) * offset).astype(int32))

    def block(room: Buffer, matrix: Number, top: Number, count: Number, chunk: Number) -> Rows:
        for row, index in m.rows(top, count, rows):
            for at in m.chunks(len(w.array), m.lanes):
                whole = m.change("fptosi", x[*index, at], INT32) + offset
                m.store(m.change("trunc", whole, BYTE), room.address, row * words * TERMS[INT8] + at)
        return Rows(room.address, words, count, words)

    def produce(visit: Visit) -> None:
        def finish(matrix: Number, row: Index, at: Number, total: Value) -> None:
            exact = m.change("bitcast", total, INT32) - excess[at]
            visit([*row, at], m.change("sitofp", exact, FLOAT) + bias[at])

        multiply(m, 1, Left(rows, 1, words, block), right, lambda matrix: 0, finish)

    return Tiles([*rows, columns], produce, float32)

"""Matrix products."""

from __future__ import annotations

import numpy as np

from unflow.core.onnx_builder import Builder
from unflow.core.prims.elementwise import FLOATS, through_float32
from unflow.core.prims.shapes import agreed, broadcast_shapes
from unflow.core.tracing import Primitive
from unflow.core.values import Tensor, Type
from unflow.dtypes import Array

_matmul = through_float32(np.matmul)


class Matmul(Primitive):
    """Of operands with two axes or more. The leading axes broadcast."""

    onnx_dtypes = FLOATS
    heavy = True

    def numpy(self, a: Array, b: Array) -> Array:
        return _matmul(a, b)

    def result(self, a: Tensor, b: Tensor) -> Type:
        agreed(a.shape[-1], b.shape[-2])
        return Type(a.dtype, (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]))  # type: ignore[misc]

    def onnx(self, g: Builder, /, a: Tensor, b: Tensor) -> str:
        return g.MatMul(a, b)


matmul = Matmul("matmul")

"""Conditions that a call must meet, also on the compiled path."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from unflow.core.onnx_builder import Builder
from unflow.core.prims.elementwise import BOOLS, equal, less_equal
from unflow.core.prims.shapes import scalar
from unflow.core.sizes import Dim, Size, at_most, same
from unflow.core.tracing import Primitive
from unflow.core.values import Effect, Tensor, Type, is_staged
from unflow.dtypes import Array
from unflow.errors import Error

Message = str | Callable[..., str]


class Check(Primitive):
    """Fail unless every element of `ok` is true. The other operands serve the message alone."""

    effect = Effect.CHECK
    onnx_dtypes = BOOLS
    minds_resources = True

    def numpy(self, ok: Array, *shown: Array, message: Message) -> tuple[()]:
        if not (ok.all() if ok.ndim else ok):
            raise Error(message(*shown) if callable(message) else message.format(*shown))
        return ()

    def result(self, ok: Tensor, *shown: Tensor, message: Message) -> list[Type]:
        return []

    def simplify(self, ok: Tensor, *shown: Tensor, message: Message) -> tuple[()] | None:
        return () if not is_staged(ok) and ok.all() else None

    def onnx(self, g: Builder, /, ok: Tensor, *shown: Tensor, message: Message) -> tuple[()]:
        g.fail_unless(ok)
        return ()


check = Check("check")


def require(ok: Tensor, message: Message, *shown: Any) -> None:
    """`message` is a format string of our own or a function; `shown` are its tensors and sizes."""
    check(
        ok, *(scalar(value) if isinstance(value, int | Size) else value for value in shown), message=message
    )


def require_same(a: Dim, b: Dim, message: str) -> None:
    """`message` has a `{}` for each of the two sizes."""
    if not same(a, b):
        require(equal(scalar(a), scalar(b)), message, a, b)


def require_at_most(a: Dim, b: Dim, message: str) -> None:
    if not at_most(a, b):
        require(less_equal(scalar(a), scalar(b)), message, a, b)

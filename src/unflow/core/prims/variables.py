"""Reading and writing variables. A handle is a scalar that holds a `Variable`."""

from __future__ import annotations

from unflow.core.resources import Variable
from unflow.core.tracing import Primitive, current_trace
from unflow.core.values import UNKNOWN, Effect, Tensor, Type, is_staged, type_of
from unflow.dtypes import Array, DType
from unflow.errors import Error


def variable_in(handle: Array) -> Variable:
    variable = handle.item(0)
    if not isinstance(variable, Variable):
        raise Error("the handle is not a variable's")
    return variable


class ReadVariable(Primitive):
    """`dtype` is what the model says that it holds, or None."""

    effect = Effect.STATE
    minds_resources = True

    def numpy(self, handle: Array, *, dtype: DType | None) -> Array:
        value = variable_in(handle).read()
        if dtype is not None and value.dtype != dtype:
            raise Error(f"variable {variable_in(handle).name!r} holds {value.dtype}, not {dtype}")
        return value

    def folds(self, handle: Array, *, dtype: DType | None) -> bool:
        variable = variable_in(handle)
        variable.rely()
        return variable.constant and variable.value is not None

    def result(self, handle: Tensor, *, dtype: DType | None) -> Type:
        current_trace().uses_state = True
        held = UNKNOWN if is_staged(handle) else variable_in(handle).type or UNKNOWN
        return Type(held.dtype if dtype is None else dtype, held.shape)


class WriteVariable(Primitive):
    effect = Effect.STATE
    minds_resources = True

    def numpy(self, handle: Array, value: Array) -> tuple[()]:
        variable_in(handle).write(value)
        return ()

    def result(self, handle: Tensor, value: Tensor) -> list[Type]:
        current_trace().uses_state = True
        if not is_staged(handle):
            variable_in(handle).expect_write(type_of(value))
        return []


read_variable = ReadVariable("read_variable")
write_variable = WriteVariable("write_variable")

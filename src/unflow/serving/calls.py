"""A decoded request as a call of a model, and the rules that a signature must meet for each method."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import repeat
from operator import add
from typing import Generic, TypeVar

import numpy as np

from unflow import dtypes, proto
from unflow.dtypes import Array, Tensors
from unflow.errors import InputError
from unflow.serving.servable import Servable
from unflow.signatures import Signature
from unflow.wire.examples import Classes, Examples

T = TypeVar("T")
U = TypeVar("U")

CLASSIFY, REGRESS, PREDICT = (f"tensorflow/serving/{verb}" for verb in ("classify", "regress", "predict"))


@dataclass(slots=True)
class Call(Generic[T]):
    """A decoded request, and the function that makes its reply from the model's outputs."""

    signature: str
    inputs: Tensors
    outputs: tuple[str, ...] | None
    reply: Callable[[Tensors], T]

    def run(self, servable: Servable, api: str) -> T:
        return self.reply(servable.run(api, self.inputs, self.signature, self.outputs))

    def then(self, write: Callable[[T], U]) -> "Call[U]":
        """The same call, with `write` applied to its reply."""
        reply = self.reply
        return Call(self.signature, self.inputs, self.outputs, lambda outputs: write(reply(outputs)))


def check_method(servable: Servable, signature: Signature, *methods: str) -> None:
    """Refuse a signature whose method name is none of these, if the server was told to check."""
    if servable.settings.check_method_names and signature.method_name not in methods:
        expected = " or ".join(methods)
        raise InputError(f"signature {signature.name!r} has method {signature.method_name!r}, not {expected}")


def classify(servable: Servable, name: str, examples: Examples) -> Call[Classes]:
    """The call that classifies examples with the named signature."""
    signature, inputs = _inputs(servable, name, examples, CLASSIFY)
    wanted = tuple(key for key in ("classes", "scores") if key in signature.outputs)
    if not wanted or len(signature.outputs) > 2:
        raise _misfit(signature, "classify", "one or two outputs, with 'classes' or 'scores' among them")
    count = len(examples.each)

    def reply(outputs: Tensors) -> Classes:
        first = outputs[wanted[0]]
        shape = (count, first.shape[1] if getattr(first, "ndim", 0) == 2 else -1)
        for key in wanted:
            _check_output(key, outputs[key], dtypes.string if key == "classes" else dtypes.float32, [shape])
        return Classes.of(outputs)

    return Call(signature.name, inputs, None if len(wanted) == len(signature.outputs) else wanted, reply)


def regress(servable: Servable, name: str, examples: Examples) -> Call[Array]:
    """The call that regresses examples with the named signature. Its reply has a value for each."""
    signature, inputs = _inputs(servable, name, examples, REGRESS)
    if list(signature.outputs) != ["outputs"]:
        raise _misfit(signature, "regress", "one output, 'outputs'")
    count = len(examples.each)

    def reply(outputs: Tensors) -> Array:
        _check_output("outputs", outputs["outputs"], dtypes.float32, [(count,), (count, 1)])
        return outputs["outputs"].ravel()

    return Call(signature.name, inputs, None, reply)


def _inputs(servable: Servable, name: str, examples: Examples, method: str) -> tuple[Signature, Tensors]:
    signature = servable.signature(name)
    check_method(servable, signature, method)
    spec = signature.inputs.get("inputs")
    if spec is None or len(signature.inputs) > 1 or spec.datatype not in (proto.DT_STRING, proto.DT_INVALID):
        raise _misfit(signature, method.rpartition("/")[2], "one input, 'inputs', of serialized examples")
    each, context = examples
    if not each:
        raise InputError("the request has no examples")
    if len(context) * len(each) > servable.settings.max_request_bytes:
        raise InputError(f"the context, once for each of {len(each)} examples, is too large for a request")
    serialized = map(add, repeat(context), each) if context else each
    return signature, {"inputs": np.fromiter(serialized, object, len(each))}


def _misfit(signature: Signature, verb: str, need: str) -> InputError:
    return InputError(f"to {verb}, a signature needs {need}, unlike {signature}")


def _check_output(name: str, array: Array, dtype: dtypes.DType, shapes: Sequence[tuple[int, ...]]) -> None:
    if not isinstance(array, np.ndarray):
        raise InputError(f"output {name!r} must be a dense tensor")
    if array.dtype != dtype or array.shape not in shapes:
        expected = " or ".join(str(list(shape)) for shape in shapes)
        found = f"{dtypes.name_of(array.dtype)} {list(array.shape)}"
        raise InputError(f"output {name!r} must be {dtypes.name_of(dtype)} {expected}, but is {found}")

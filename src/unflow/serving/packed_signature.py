"""A second plan for a signature, which takes a protobuf request's strings without an object for each.

Making and freeing those objects takes a third of the time of a large ranking request. The plan costs
memory and compile time, so only a signature with many strings in a row gets one.
"""

import math
from typing import TYPE_CHECKING

import numpy as np

from unflow import proto
from unflow.dtypes import Tensors
from unflow.signatures import Signature
from unflow.wire import proto_tensors
from unflow.wire.open_inference import strings
from unflow.wire.packed import PackedInputs

if TYPE_CHECKING:
    from unflow.model import Model

_MANY_IN_A_ROW = 8


def is_worthwhile(signature: Signature) -> bool:
    """Whether a signature is dense, and has enough strings in each row to gain from the second plan."""
    specs = [*signature.inputs.values(), *signature.outputs.values()]
    if any(spec.components or not spec.datatype for spec in specs):
        return False
    rows = [(spec.shape or ())[1:] for spec in signature.inputs.values() if spec.datatype == proto.DT_STRING]
    return sum(math.prod(size or _MANY_IN_A_ROW for size in row) for row in rows) >= _MANY_IN_A_ROW


class PackedSignature:
    """A stateless signature, compiled for `PackedInputs`."""

    def __init__(self, model: "Model", signature: Signature) -> None:
        from unflow.model.packed import PackedEntry

        self.signature = signature
        self.strings = [name for name, spec in signature.inputs.items() if spec.datatype == proto.DT_STRING]
        self._entry = PackedEntry(
            model.loaded.entry(f"signature {signature.name!r}", signature.inputs, signature.outputs)
        )
        self._entry.compile()
        proto_tensors.prepare_packing()
        strings.prepare()

    def blank(self, zeros: Tensors) -> PackedInputs:
        """The packed form of inputs that are zeros and empty strings."""
        inputs = PackedInputs(zeros | {name: np.zeros(zeros[name].shape, np.int64) for name in self.strings})
        inputs.buffer = np.zeros((1, 1), np.uint8)
        return inputs

    def predict(self, inputs: PackedInputs) -> Tensors:
        values = [*map(inputs.__getitem__, self.signature.inputs), inputs.buffer]
        return dict(zip(self.signature.outputs, self._entry(values)))

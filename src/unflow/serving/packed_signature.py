"""A second plan for a signature, which takes a protobuf request's strings without an object for each.

Making and freeing those objects takes a third of the time of a large ranking request. The plan costs
memory and compile time, so only a signature with many strings in a row gets one.
"""

import functools
import math
from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np

from unflow import proto
from unflow.dtypes import Tensors
from unflow.errors import InputError
from unflow.kernels.strings.spans import LARGEST_BUFFER, span
from unflow.signatures import Signature
from unflow.wire.open_inference import strings
from unflow.wire.packed import PackedInputs, padded_buffer
from unflow.wire.scanned_requests import Reader, ScannedRequest

if TYPE_CHECKING:
    from unflow.model import Model
    from unflow.model.joining import JoinedEntry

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
        self.reader = Reader(signature.inputs)
        strings.prepare()

    def blank(self, zeros: Tensors) -> PackedInputs:
        """The packed form of inputs that are zeros and empty strings."""
        inputs = PackedInputs(zeros | {name: np.zeros(zeros[name].shape, np.int64) for name in self.strings})
        inputs.buffer = np.zeros((1, 1), np.uint8)
        return inputs

    def predict(self, inputs: PackedInputs) -> Tensors:
        values = [*map(inputs.__getitem__, self.signature.inputs), inputs.buffer]
        return dict(zip(self.signature.outputs, self._entry(values)))

    def predict_scanned(self, request: ScannedRequest) -> Tensors | None:
        """The outputs, or None for a bad request, whose error the usual way explains better."""
        if (values := self.reader.fill([request])) is None:
            return None
        try:
            return dict(zip(self.signature.outputs, self._entry(values)))
        except InputError:
            return None

    def predict_joined(self, requests: Sequence[ScannedRequest]) -> Tensors:
        """The outputs for all the rows. Raises `RowsInterfere` where one request might affect another."""
        if (values := self.reader.fill(requests)) is None:
            raise InputError("one of the requests is damaged")
        return dict(zip(self.signature.outputs, self._joined_entry(values)))

    def predict_together(self, requests: Sequence[PackedInputs]) -> Tensors:
        """As `predict_joined`, for requests that have been read."""
        buffers = [each.buffer[0] for each in requests]
        *starts, size = accumulate(map(len, buffers), initial=0)
        if size > LARGEST_BUFFER // 2:
            raise InputError("the requests are too large to join")
        values = {name: np.concatenate([each[name] for each in requests]) for name in self.signature.inputs}
        shifts = np.repeat(span(np.array(starts), 0), [len(each[self.strings[0]]) for each in requests])
        for name in self.strings:
            rows_last = values[name].T
            rows_last += shifts
        buffer = padded_buffer([each.data for each in buffers], size)[None]
        return dict(zip(self.signature.outputs, self._joined_entry([*values.values(), buffer])))

    @functools.cached_property
    def _joined_entry(self) -> "JoinedEntry":
        from unflow.model.joining import JoinedEntry, parts_of

        inputs, outputs = [*self.signature.inputs.values(), None], self.signature.outputs.values()
        return JoinedEntry(self._entry, parts_of(inputs), parts_of(outputs), as_rows=False)

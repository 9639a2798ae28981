"""An inference request as a call of a model."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from unflow.dtypes import Tensors
from unflow.errors import InputError
from unflow.serving.calls import Call
from unflow.serving.servable import Servable
from unflow.signatures import Signature, TensorSpec
from unflow.wire.open_inference.outputs import Output, Request, Wanted, top_classes
from unflow.wire.open_inference.tensors import Heads, Reader
from unflow.wire.proto_tensors import not_dense

T = TypeVar("T")


def usual_signature(servable: Servable) -> Signature:
    """What a request gets if it names no signature. For a bare graph, it is a guess."""
    return servable.signature_if_any(servable.default_signature) or servable.guessed_signature


@functools.lru_cache(256)
def has_batch(signature: Signature) -> bool:
    """Whether every input and output has an open first axis, which Triton then takes for the batch's."""
    specs = [*signature.inputs.values(), *signature.outputs.values()]
    return all(spec.shape and spec.shape[0] is None for spec in specs)


@functools.lru_cache(256)
def _reader(heads: Heads, signature: Signature, limit: int) -> Reader:
    return Reader(heads, signature.inputs, limit)


def infer(
    servable: Servable, request: Request, write: Callable[[str, int, str, Sequence[Output]], T]
) -> Call[T]:
    limit, wanted, identifier = servable.settings.max_request_bytes, request.wanted, request.id
    signature = servable.signature_if_any(request.signature or servable.default_signature)
    chosen = _chosen(wanted, signature) if wanted else None
    if signature is None:
        chosen = chosen or tuple(servable.guessed_signature.outputs)
        specs = {head.name: servable.spec(head.name) for head in request.heads.each}
        signature = Signature("", specs, {name: TensorSpec(name, 0, None) for name in chosen})
        reader = Reader(request.heads, specs, limit)
    else:
        reader = _reader(request.heads, signature, limit)
    if request.convert:
        inputs = reader.read(request.values, request.convert)
    else:
        may_pack = reader.has_equal_rows or not servable.shared  # The packed plan shares no rows.
        inputs = reader.read_raw(
            request.values, may_pack and bool(servable.packed_strings(signature, chosen))
        )
    wanted = wanted or [Wanted(name, request.is_binary) for name in signature.outputs]

    def reply(arrays: Tensors) -> T:
        outputs = []
        for name, is_binary, classes in wanted:
            array = arrays[name]
            if type(array) is not np.ndarray:
                raise not_dense("output", name, signature.outputs[name])
            if classes:
                array = top_classes(name, array, classes, has_batch(signature) or array.ndim > 1)
            elif reader.has_added_axis and array.ndim == 1:
                array = array[:, None]
            outputs.append(Output(name, array, is_binary))
        return write(servable.name, servable.version, identifier, outputs)

    return Call(signature.name, inputs, chosen, reply)


def _chosen(wanted: Sequence[Wanted], signature: Signature | None) -> tuple[str, ...] | None:
    """The outputs to compute, or None for all of them, which have been compiled for already."""
    names = {each.name for each in wanted}
    if len(names) < len(wanted):
        raise InputError("the request names an output twice")
    return None if signature and signature.outputs.keys() == names else tuple(sorted(names))

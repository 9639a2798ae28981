"""Protobuf requests as calls of a model: PAI-EAS's Predict, and TensorFlow Serving's methods."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from unflow import dtypes, proto
from unflow.dtypes import Array
from unflow.errors import InputError, UnsupportedError
from unflow.proto import serving as pb
from unflow.proto.request_views import EasRequest, ServingRequest
from unflow.serving import proto_tensors
from unflow.serving.servable import Servable, Tensors
from unflow.signatures import Signature, TensorSpec

T = TypeVar("T")

CLASSIFY, REGRESS, PREDICT = (f"tensorflow/serving/{verb}" for verb in ("classify", "regress", "predict"))


@dataclass(slots=True)
class Call(Generic[T]):
    """A decoded request, and the way from its outputs to its reply."""

    signature: str
    inputs: Tensors
    outputs: tuple[str, ...] | None
    reply: Callable[[Tensors], T]

    def run(self, servable: Servable, api: str) -> T:
        return self.reply(servable.run(api, self.inputs, self.signature, self.outputs))


def eas_predict(servable: Servable, request: EasRequest) -> Call[bytes]:
    name = request.signature_name or servable.default_signature
    signature = servable.signature(name) if servable.signatures else None
    return _predict(servable, signature, request, proto.ArrayProto, True, b"")


def predict(servable: Servable, request: ServingRequest) -> Call[bytes]:
    signature = None
    if servable.signatures:
        signature = servable.signature(request.model_spec.signature_name, "FAILED_PRECONDITION")
        check_method(servable, signature, PREDICT, CLASSIFY, REGRESS)
    if (chosen := request.output_filter) and len(set(chosen)) < len(chosen):
        raise InputError(f"output_filter names an output twice: {list(chosen)}")
    spec = _response_with_spec(servable.name, servable.version, signature.name if signature else "")
    typed_fields = not servable.settings.reply_with_tensor_content
    return _predict(servable, signature, request, proto.TensorProto, typed_fields, spec)


@functools.lru_cache(maxsize=1024)
def _response_with_spec(name: str, version: int, signature: str) -> bytes:
    spec = pb.ModelSpec(name=name, version={"value": version}, signature_name=signature)
    return pb.PredictResponse(model_spec=spec).SerializeToString()


def _predict(
    servable: Servable, signature: Signature | None, request: Any, kind: type, typed_fields: bool, rest: bytes
) -> Call[bytes]:
    chosen = tuple(sorted(set(request.output_filter[:]))) if request.output_filter else None
    if signature is None:
        inputs = {entry.name: servable.spec(entry.name) for entry in request.inputs}
        signature = Signature("", inputs, {name: TensorSpec(name, 0, None) for name in chosen or ()})
    elif chosen and signature.outputs.keys() == set(chosen):
        chosen = None  # Each choice of outputs is compiled for, and this one has been already.
    arrays = proto_tensors.read(request.inputs, signature, kind, servable.settings.max_request_bytes)
    reply = functools.partial(proto_tensors.write, signature.outputs, kind, typed_fields, rest)
    return Call(signature.name, arrays, chosen, reply)


def describe(spec: pb.ModelSpec, servable: Servable, signature: str = "") -> None:
    spec.name, spec.version.value, spec.signature_name = servable.name, servable.version, signature


def check_method(servable: Servable, signature: Signature, *methods: str) -> None:
    if servable.settings.check_method_names and signature.method_name not in methods:
        expected = " or ".join(methods)
        raise InputError(f"signature {signature.name!r} has method {signature.method_name!r}, not {expected}")


def classify(servable: Servable, name: str, examples: pb.Input) -> Call[pb.ClassificationResult]:
    signature, inputs = _example_inputs(servable, name, examples, CLASSIFY)
    wanted = tuple(key for key in ("classes", "scores") if key in signature.outputs)
    if not wanted or len(signature.outputs) > 2:
        raise _misfit(signature, "classify", "one or two outputs, with 'classes' or 'scores' among them")
    count = len(inputs["inputs"])

    def reply(outputs: Tensors) -> pb.ClassificationResult:
        first = outputs[wanted[0]]
        shape = (count, first.shape[1] if getattr(first, "ndim", 0) == 2 else -1)
        for key in wanted:
            _check_output(key, outputs[key], dtypes.string if key == "classes" else dtypes.float32, [shape])
        labels, scores = (
            (outputs[key] if key in wanted else dtypes.zeros(shape, dtype)).tolist()
            for key, dtype in (("classes", dtypes.string), ("scores", dtypes.float32))
        )
        result = pb.ClassificationResult()
        for row in zip(labels, scores):
            add = result.classifications.add().classes.add
            for label, score in zip(*row):
                add(label=label.decode(errors="replace"), score=score)
        return result

    return Call(signature.name, inputs, None if len(wanted) == len(signature.outputs) else wanted, reply)


def regress(servable: Servable, name: str, examples: pb.Input) -> Call[pb.RegressionResult]:
    signature, inputs = _example_inputs(servable, name, examples, REGRESS)
    if list(signature.outputs) != ["outputs"]:
        raise _misfit(signature, "regress", "one output, 'outputs'")
    count = len(inputs["inputs"])

    def reply(outputs: Tensors) -> pb.RegressionResult:
        _check_output("outputs", outputs["outputs"], dtypes.float32, [(count,), (count, 1)])
        result = pb.RegressionResult()
        for value in outputs["outputs"].ravel().tolist():
            result.regressions.add(value=value)
        return result

    return Call(signature.name, inputs, None, reply)


def task(servable: Servable, task: pb.InferenceTask, examples: pb.Input) -> Call[Any]:
    """One of MultiInference's."""
    if task.method_name not in (CLASSIFY, REGRESS):
        raise UnsupportedError(f"a task's method must be {CLASSIFY} or {REGRESS}, not {task.method_name!r}")
    method = classify if task.method_name == CLASSIFY else regress
    return method(servable, task.model_spec.signature_name, examples)


def _example_inputs(servable: Servable, name: str, given: pb.Input, method: str) -> tuple[Signature, Tensors]:
    signature = servable.signature(name)
    check_method(servable, signature, method)
    spec = signature.inputs.get("inputs")
    if spec is None or len(signature.inputs) > 1 or spec.datatype not in (proto.DT_STRING, proto.DT_INVALID):
        raise _misfit(signature, method.rpartition("/")[2], "one input, 'inputs', of serialized examples")
    examples = given.example_list.examples or given.example_list_with_context.examples
    if not examples:
        raise InputError("the request has no examples")
    context = given.example_list_with_context.context.SerializeToString()
    if len(context) * len(examples) > servable.settings.max_request_bytes:
        raise InputError(
            f"the context, once for each of {len(examples)} examples, is too large for a request"
        )
    serialized = np.array([context + example.SerializeToString() for example in examples], object)
    return signature, {"inputs": serialized}


def _misfit(signature: Signature, verb: str, need: str) -> InputError:
    return InputError(f"to {verb}, a signature needs {need}, unlike {signature}")


def _check_output(name: str, array: Array, dtype: dtypes.DType, shapes: Sequence[tuple[int, ...]]) -> None:
    if not isinstance(array, np.ndarray):
        raise InputError(f"output {name!r} must be a dense tensor")
    if array.dtype != dtype or array.shape not in shapes:
        expected = " or ".join(str(list(shape)) for shape in shapes)
        found = f"{dtypes.name_of(array.dtype)} {list(array.shape)}"
        raise InputError(f"output {name!r} must be {dtypes.name_of(dtype)} {expected}, but is {found}")

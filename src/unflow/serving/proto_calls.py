"""The protobuf requests of PAI-EAS and gRPC as calls of a model. Their replies are serialized."""

import functools
from collections.abc import Callable
from typing import Any

from unflow import proto
from unflow.errors import InputError, UnsupportedError
from unflow.proto import serving as pb
from unflow.proto.request_views import EasRequest, ExamplesRequest, SerializedInput, ServingRequest
from unflow.proto.wire import field_header
from unflow.serving import calls
from unflow.serving.calls import CLASSIFY, PREDICT, REGRESS, Call, check_method
from unflow.serving.servable import Servable
from unflow.signatures import Signature, TensorSpec
from unflow.wire import proto_examples, proto_tensors

_MOST_NAMES = 100_000
_PREDICT_SPEC = pb.PredictResponse.MODEL_SPEC_FIELD_NUMBER
# The field numbers in both a ClassificationResponse and a RegressionResponse.
_RESULT, _SPEC = 1, 2


def eas_predict(servable: Servable, request: EasRequest) -> Call[bytes]:
    name = request.signature_name or servable.default_signature
    signature = servable.signature_if_any(name)
    return _predict(servable, signature, request, proto.ArrayProto, True, b"")


def predict(servable: Servable, request: ServingRequest) -> Call[bytes]:
    if signature := servable.signature_if_any(request.model_spec.signature_name, "FAILED_PRECONDITION"):
        check_method(servable, signature, PREDICT, CLASSIFY, REGRESS)
    spec = _serialized_spec(
        _PREDICT_SPEC, servable.name, servable.version, signature.name if signature else ""
    )
    typed_fields = not servable.settings.reply_with_tensor_content
    return _predict(servable, signature, request, proto.TensorProto, typed_fields, spec)


def _predict(
    servable: Servable, signature: Signature | None, request: Any, kind: type, typed_fields: bool, rest: bytes
) -> Call[bytes]:
    entries, listed = request.inputs, request.output_filter
    if len(entries) + len(listed) > _MOST_NAMES:
        raise InputError(f"the request names more than {_MOST_NAMES:,} inputs and outputs")
    chosen = tuple(sorted(set(listed[:]))) if listed else None
    if chosen and len(chosen) < len(listed) and kind is proto.TensorProto:
        raise InputError(f"output_filter names an output twice: {listed[:]}")
    if signature is None:
        inputs = {entry.name: servable.spec(entry.name) for entry in entries}
        signature = Signature("", inputs, {name: TensorSpec(name, 0, None) for name in chosen or ()})
    elif chosen and signature.outputs.keys() == set(chosen):
        chosen = None  # Each choice of outputs is compiled for, and this one has been already.
    packed, limit = servable.packed, servable.settings.max_request_bytes
    read = functools.partial(proto_tensors.read, entries, signature.inputs, kind, limit)
    arrays: Any = None
    if packed and servable.packed_strings(signature, chosen):
        arrays = packed.reader.scan(request.SerializeToString(), kind, read)
    if arrays is None or (servable.shared and not arrays.layout.rows):  # The packed plan shares no rows.
        arrays = read()
    reply = functools.partial(proto_tensors.write, signature.outputs, kind, typed_fields, rest)
    return Call(signature.name, arrays, chosen, reply)


def classify(servable: Servable, request: ExamplesRequest) -> Call[bytes]:
    call = calls.classify(servable, request.model_spec.signature_name, proto_examples.read(request.input))
    return _with_spec(servable, call, proto_examples.write_classes, _RESULT, _SPEC)


def regress(servable: Servable, request: ExamplesRequest) -> Call[bytes]:
    call = calls.regress(servable, request.model_spec.signature_name, proto_examples.read(request.input))
    return _with_spec(servable, call, proto_examples.write_values, _RESULT, _SPEC)


def task(servable: Servable, task: pb.InferenceTask, given: SerializedInput) -> Call[bytes]:
    """The call for one task of a MultiInference. Its reply is a MultiInferenceResponse with one result."""
    name, examples, result = task.model_spec.signature_name, proto_examples.read(given), pb.InferenceResult
    call: Call[Any]
    write: Callable[[Any], bytes]
    if task.method_name == CLASSIFY:
        call, write = calls.classify(servable, name, examples), proto_examples.write_classes
        number = result.CLASSIFICATION_RESULT_FIELD_NUMBER
    elif task.method_name == REGRESS:
        call, write = calls.regress(servable, name, examples), proto_examples.write_values
        number = result.REGRESSION_RESULT_FIELD_NUMBER
    else:
        raise UnsupportedError(f"a task's method must be {CLASSIFY} or {REGRESS}, not {task.method_name!r}")
    as_item = functools.partial(_field, pb.MultiInferenceResponse.RESULTS_FIELD_NUMBER)
    return _with_spec(servable, call, write, number, result.MODEL_SPEC_FIELD_NUMBER).then(as_item)


def _with_spec(
    servable: Servable, call: Call[Any], write: Callable[[Any], bytes], result_number: int, spec_number: int
) -> Call[bytes]:
    spec = _serialized_spec(spec_number, servable.name, servable.version, call.signature)
    return call.then(lambda result: _field(result_number, write(result)) + spec)


@functools.lru_cache(maxsize=1024)
def _serialized_spec(number: int, name: str, version: int, signature: str) -> bytes:
    """The field of a response that names the model, the version and the signature that answered."""
    spec = pb.ModelSpec(name=name, version={"value": version}, signature_name=signature)
    return _field(number, spec.SerializeToString())


def _field(number: int, message: bytes) -> bytes:
    return field_header(number, len(message)) + message

"""gRPC's Classify, Regress and MultiInference: their examples, and their results as serialized messages."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from unflow.dtypes import Array
from unflow.errors import UnsupportedError
from unflow.proto import serving as pb
from unflow.proto.request_views import ExamplesRequest, SerializedInput
from unflow.proto.wire import field_header
from unflow.serving import examples
from unflow.serving.calls import CLASSIFY, REGRESS, Call, serialized_spec
from unflow.serving.examples import Classes, Examples
from unflow.serving.servable import Servable

# The field numbers in both a ClassificationResponse and a RegressionResponse.
_RESULT, _SPEC = 1, 2
# The tag of Class.score; and all that is before the value in an item of RegressionResult.regressions.
_SCORE, _REGRESSION = b"\x15", b"\x0a\x05\x0d"


def classify(servable: Servable, request: ExamplesRequest) -> Call[bytes]:
    call = examples.classify(servable, request.model_spec.signature_name, _examples(request.input))
    return _with_spec(servable, call, _classifications, _RESULT, _SPEC)


def regress(servable: Servable, request: ExamplesRequest) -> Call[bytes]:
    call = examples.regress(servable, request.model_spec.signature_name, _examples(request.input))
    return _with_spec(servable, call, _regressions, _RESULT, _SPEC)


def task(servable: Servable, task: pb.InferenceTask, given: SerializedInput) -> Call[bytes]:
    """One of MultiInference's. Its reply is a MultiInferenceResponse with one result."""
    name, result = task.model_spec.signature_name, pb.InferenceResult
    call: Call[Any]
    write: Callable[[Any], bytes]
    if task.method_name == CLASSIFY:
        call, write = examples.classify(servable, name, _examples(given)), _classifications
        number = result.CLASSIFICATION_RESULT_FIELD_NUMBER
    elif task.method_name == REGRESS:
        call, write = examples.regress(servable, name, _examples(given)), _regressions
        number = result.REGRESSION_RESULT_FIELD_NUMBER
    else:
        raise UnsupportedError(f"a task's method must be {CLASSIFY} or {REGRESS}, not {task.method_name!r}")
    as_item = partial(_field, pb.MultiInferenceResponse.RESULTS_FIELD_NUMBER)
    return _with_spec(servable, call, write, number, result.MODEL_SPEC_FIELD_NUMBER).then(as_item)


def _with_spec(
    servable: Servable, call: Call[Any], write: Callable[[Any], bytes], result_number: int, spec_number: int
) -> Call[bytes]:
    spec = serialized_spec(spec_number, servable.name, servable.version, call.signature)
    return call.then(lambda result: _field(result_number, write(result)) + spec)


def _field(number: int, message: bytes) -> bytes:
    return field_header(number, len(message)) + message


def _examples(given: SerializedInput) -> Examples:
    listed = given.example_list_with_context
    return Examples(given.example_list.examples[:] or listed.examples[:], listed.context)


def _classifications(classes: Classes) -> bytes:
    rows = classes.rows(_before_score, classes.scores.ravel().view("V4").tolist(), b"")
    head = partial(field_header, pb.ClassificationResult.CLASSIFICATIONS_FIELD_NUMBER)
    return b"".join(examples.framed(head, rows))


def _before_score(label: str) -> bytes:
    start = pb.Class(label=label).SerializeToString() + _SCORE
    return field_header(pb.Classifications.CLASSES_FIELD_NUMBER, len(start) + 4) + start


def _regressions(values: Array) -> bytes:
    items = np.empty(len(values), [("head", "S3"), ("value", "<f4")])
    items["head"], items["value"] = _REGRESSION, values
    return items.tobytes()

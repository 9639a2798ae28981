from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fuzz.echo import INPUTS
from fuzz.packing import pack
from unflow import proto
from unflow.proto import serving

_SPEC = {"model_spec": {"name": "model", "signature_name": "scores"}}
_EXAMPLE = {"features": {"feature": {"x": {"float_list": {"value": [4]}}}}}
_LISTED = {"input": {"example_list": {"examples": [_EXAMPLE] * 2}}}
_WITH_CONTEXT = {"input": {"example_list_with_context": {"examples": [{}, {}], "context": _EXAMPLE}}}
_CLASSES = {"classifications": [{"classes": [{"label": "a", "score": 0.25}, {"label": "b"}]}] * 2}
_VALUES = {"regressions": [{"value": 1.5}] * 2}


def make(folder: Path) -> Iterator[bytes]:
    tensors = {name: proto.from_array(array) for name, array in INPUTS.items()}
    kinds: dict[str, Any] = {
        "predict_log": ({"inputs": tensors, "output_filter": ["ids"], **_SPEC}, {"outputs": tensors}),
        "classify_log": (_SPEC | _LISTED, {"result": _CLASSES}),
        "regress_log": (_SPEC | _WITH_CONTEXT, {"result": _VALUES}),
        "multi_inference_log": (
            {"tasks": [_SPEC] * 2, **_LISTED},
            {"results": [{"classification_result": _CLASSES}, {"regression_result": _VALUES}]},
        ),
    }
    for kind, (request, response) in kinds.items():
        fields: dict[str, Any] = {kind: {"request": request, "response": response}}
        record = serving.PredictionLog(**fields).SerializeToString()
        yield from (bytes([lost]) + pack(record, record) for lost in (0, 7))

"""The bodies of REST requests as calls of a model. Each call's reply is JSON."""

from typing import Any

from unflow.serving import calls
from unflow.serving.calls import Call
from unflow.serving.servable import Servable
from unflow.signatures import Signature
from unflow.wire import invocations, json_examples, json_predict, json_tensors


def predict(servable: Servable, body: bytes) -> Call[bytes]:
    return predict_parsed(servable, json_predict.parse(body))


def predict_parsed(servable: Servable, document: Any) -> Call[bytes]:
    request, name = json_tensors.checked_request(document)
    signature = _signature(servable, name)
    inputs, write = json_predict.read(request, signature, servable.shared)
    return Call(signature.name, inputs, None, write)


def predict_csv(servable: Servable, body: bytes) -> Call[bytes]:
    signature = _signature(servable, "")
    return Call(
        signature.name, invocations.read_csv(body, signature), None, json_predict.row_writer(signature)
    )


def _signature(servable: Servable, name: str) -> Signature:
    signature = servable.signature(name)
    calls.check_method(servable, signature, calls.PREDICT, calls.CLASSIFY, calls.REGRESS)
    return signature


def classify(servable: Servable, body: bytes) -> Call[bytes]:
    return calls.classify(servable, *json_examples.read(body)).then(json_examples.write_classes)


def regress(servable: Servable, body: bytes) -> Call[bytes]:
    return calls.regress(servable, *json_examples.read(body)).then(json_examples.write_values)


METHODS = {
    "predict": ("Predict", predict),
    "classify": ("Classify", classify),
    "regress": ("Regress", regress),
}
"""For each verb of the REST API, its name in the metrics and its decoder."""

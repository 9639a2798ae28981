import numpy as np
import pytest
from serving import models
from serving.harness import floats, grpc_request, lists

from unflow import proto
from unflow.proto import serving as pb

X = {"x": floats(2, 4)}


def example(x):
    return {"features": {"feature": {"x": proto.Feature(float_list={"value": [x]})}}}


EXAMPLES = {"example_list_with_context": {"context": example(4), "examples": [{}, example(2)]}}


def tensor(dtype, *shape, **values):
    return proto.TensorProto(dtype=dtype, tensor_shape={"dim": [{"size": size} for size in shape]}, **values)


def task(method, signature=None, model="toolbox"):
    spec = {"name": model, "signature_name": signature or method}
    return {"model_spec": spec, "method_name": f"tensorflow/serving/{method}"}


def test_predict_answers_in_typed_fields_and_says_who_answered(server):
    reply = server.grpc("Predict", grpc_request("plus", X))
    assert reply.outputs["y"] == tensor("DT_FLOAT", 2, float_val=[3, 4])
    assert reply.model_spec == pb.ModelSpec(
        name="plus", version={"value": 2}, signature_name="serving_default"
    )


def test_versions_and_labels(server):
    for spec in ({"version": {"value": 1}}, {"version_label": "stable"}):
        assert lists(server.grpc("Predict", grpc_request("plus", X, **spec))) == {"y": [2, 3]}


@pytest.mark.parametrize("dtype", models.ECHOED)
def test_tensorflows_own_tensors_come_back(server, dtype):
    import tensorflow as tf

    values = np.array([[b"a"], [b"bc"]], object) if dtype == "string" else np.array([[0], [7]])
    sent = tf.make_tensor_proto(values.astype(tf.as_dtype(dtype).as_numpy_dtype), dtype)
    request = grpc_request("echo", {"x": proto.TensorProto.FromString(sent.SerializeToString())}, dtype)
    received = type(sent).FromString(server.grpc("Predict", request).outputs["y"].SerializeToString())
    assert received.dtype == sent.dtype and not received.tensor_content
    np.testing.assert_array_equal(tf.make_ndarray(received), tf.make_ndarray(sent), strict=True)


@pytest.mark.parametrize(
    ("given", "meant"), [([], [0, 0, 0]), ([1, 2], [1, 2, 2]), ([1, 2, 3, 4], [1, 2, 3])]
)
def test_too_few_values_repeat_the_last_and_surplus_ones_are_dropped(server, given, meant):
    request = grpc_request("echo", {"x": tensor("DT_FLOAT", 3, float_val=given)}, "float32")
    assert lists(server.grpc("Predict", request)) == {"y": meant}


def test_one_value_fills_a_large_tensor(server):
    request = grpc_request("toolbox", {"matrix": tensor("DT_FLOAT", 5000, 2, float_val=[1])}, "product")
    assert lists(server.grpc("Predict", request)) == {"y": [[11]] * 5000}


def test_tensor_content_wins_over_typed_values(server):
    both = tensor("DT_FLOAT", 1, float_val=[1], tensor_content=floats(5).tobytes())
    assert lists(server.grpc("Predict", grpc_request("echo", {"x": both}, "float32"))) == {"y": [5]}


@pytest.mark.parametrize(
    ("request_", "code"),
    [
        (grpc_request("", X), "INVALID_ARGUMENT"),
        (grpc_request("nothing", X), "NOT_FOUND"),
        (grpc_request("plus", X, version={"value": 0}), "NOT_FOUND"),
        (grpc_request("plus", X, version_label="new"), "INVALID_ARGUMENT"),
        (grpc_request("plus", X, "nothing"), "FAILED_PRECONDITION"),
        (grpc_request("plus", {}), "INVALID_ARGUMENT"),
        (grpc_request("plus", X | {"z": floats(1)}), "INVALID_ARGUMENT"),
        (grpc_request("plus", {"x": np.float64([1])}), "INVALID_ARGUMENT"),
        (grpc_request("plus", X, outputs=["y", "y"]), "INVALID_ARGUMENT"),
        (grpc_request("plus", X, outputs=["z"]), "INVALID_ARGUMENT"),
        (grpc_request("plus", {"x": tensor("DT_FLOAT", -1, float_val=[1])}), "INVALID_ARGUMENT"),
        (grpc_request("plus", {"x": tensor("DT_FLOAT", 2**22, float_val=[1])}), "INVALID_ARGUMENT"),
        (
            grpc_request("echo", {"x": tensor("DT_STRING", 10**4, string_val=[b"a" * 1000])}, "string"),
            "INVALID_ARGUMENT",
        ),
        (b"\xff\xff", "INVALID_ARGUMENT"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_status_codes_of_predict(server, request_, code):
    assert server.grpc("Predict", request_)[0] == code


def test_long_errors_are_cut(server):
    _, message = server.grpc("Predict", grpc_request("é" * 5000, X))
    assert message.endswith("...TRUNCATED") and len(message.encode()) < 1040


def test_classify_and_regress(server):
    reply = server.grpc("Classify", {"model_spec": task("classify")["model_spec"], "input": EXAMPLES})
    rows = [[(each.label, each.score) for each in row.classes] for row in reply.result.classifications]
    assert rows == [[("low", -4), ("high", 4)], [("low", -2), ("high", 2)]]
    assert (reply.model_spec.signature_name, reply.model_spec.version.value) == ("classify", 1)
    spec = task("regress")["model_spec"]
    reply = server.grpc(
        "Regress", {"model_spec": spec, "input": {"example_list": {"examples": [example(6)]}}}
    )
    assert [each.value for each in reply.result.regressions] == [5]
    assert server.grpc("Regress", {"model_spec": spec})[0] == "INVALID_ARGUMENT"


def test_multi_inference(server):
    first, second = server.grpc(
        "MultiInference", {"tasks": [task("regress"), task("classify")], "input": EXAMPLES}
    ).results
    assert [each.value for each in first.regression_result.regressions] == [4, 3]
    assert second.classification_result.classifications[1].classes[1].score == 2
    assert second.model_spec.signature_name == "classify"


@pytest.mark.parametrize(
    ("tasks", "code"),
    [
        ([], "INVALID_ARGUMENT"),
        ([task("regress"), task("regress")], "INVALID_ARGUMENT"),
        ([task("regress"), task("classify", model="plus")], "INVALID_ARGUMENT"),
        ([task("predict", "regress")], "UNIMPLEMENTED"),
    ],
)
def test_multi_inference_refuses_tasks_that_do_not_go_together(server, tasks, code):
    assert server.grpc("MultiInference", {"tasks": tasks, "input": EXAMPLES})[0] == code


def test_metadata_and_status(server):
    spec = {"model_spec": {"name": "plus"}}
    signatures = pb.SignatureDefMap()
    assert (
        server.grpc("GetModelMetadata", spec | {"metadata_field": ["signature_def"]})
        .metadata["signature_def"]
        .Unpack(signatures)
    )
    assert signatures.signature_def["serving_default"].inputs["x"].dtype == proto.DT_FLOAT
    assert server.grpc("GetModelMetadata", spec)[0] == "INVALID_ARGUMENT"
    listed = server.grpc("GetModelStatus", spec).model_version_status
    assert [(each.version, each.state) for each in listed] == [(2, 30), (1, 30)]

"""Calls every method by Google's own stubs. tensorflow-serving-api must be on the path, and tests/."""

import grpc
import numpy as np
import tensorflow as tf
from serving import harness, models
from tensorflow_serving.apis import (
    classification_pb2,
    get_model_metadata_pb2,
    get_model_status_pb2,
    inference_pb2,
    model_management_pb2,
    model_service_pb2_grpc,
    predict_pb2,
    prediction_service_pb2_grpc,
    regression_pb2,
)


def spec(signature=""):
    return {"name": "m", "signature_name": signature}


def check_predictions(stub):
    request = predict_pb2.PredictRequest(model_spec=spec("pair"), output_filter=["y", "text"])
    request.inputs["x"].CopyFrom(tf.make_tensor_proto([1.0, 2.5]))
    request.inputs["text"].CopyFrom(tf.make_tensor_proto([b"a", b"\xff"]))
    reply = stub.Predict(request)
    assert reply.outputs["y"].float_val == [2, 5] and reply.model_spec.version.value == 1
    np.testing.assert_array_equal(tf.make_ndarray(reply.outputs["text"]), [b"a", b"\xff"])

    example = tf.train.Example(features={"feature": {"x": {"float_list": {"value": [6]}}}})
    examples = {"example_list": {"examples": [example]}}
    classified = stub.Classify(
        classification_pb2.ClassificationRequest(model_spec=spec("classify"), input=examples)
    )
    assert [(each.label, each.score) for each in classified.result.classifications[0].classes] == [
        ("low", -6),
        ("high", 6),
    ]
    regressed = stub.Regress(regression_pb2.RegressionRequest(model_spec=spec("regress"), input=examples))
    assert [each.value for each in regressed.result.regressions] == [5]

    tasks = [
        {"model_spec": spec(verb), "method_name": f"tensorflow/serving/{verb}"}
        for verb in ("classify", "regress")
    ]
    first, second = stub.MultiInference(
        inference_pb2.MultiInferenceRequest(tasks=tasks, input=examples)
    ).results
    assert (first.classification_result, second.regression_result) == (classified.result, regressed.result)

    request = get_model_metadata_pb2.GetModelMetadataRequest(
        model_spec=spec(), metadata_field=["signature_def"]
    )
    signatures = get_model_metadata_pb2.SignatureDefMap()
    assert stub.GetModelMetadata(request).metadata["signature_def"].Unpack(signatures)
    assert signatures.signature_def["pair"].inputs["text"].dtype == tf.string.as_datatype_enum


def check_management(stub):
    def status(name):
        return stub.GetModelStatus(get_model_status_pb2.GetModelStatusRequest(model_spec={"name": name}))

    available = get_model_status_pb2.ModelVersionStatus(version=1, state="AVAILABLE", status={})
    assert list(status("m").model_version_status) == [available]
    request = model_management_pb2.ReloadConfigRequest()
    request.config.model_config_list.config.add(
        name="new", base_path=str(models.plus(1)), model_platform="tensorflow"
    )
    assert stub.HandleReloadConfigRequest(request).status.error_code == 0
    assert list(status("new").model_version_status) == [available]
    try:
        status("m")
    except grpc.RpcError as error:
        assert error.code() == grpc.StatusCode.NOT_FOUND
    else:
        raise AssertionError("the old model is still there")


if __name__ == "__main__":
    with harness.tf_serving("--model_name=m", f"--model_base_path={models.toolbox()}") as server:
        check_predictions(prediction_service_pb2_grpc.PredictionServiceStub(server.channel))
        check_management(model_service_pb2_grpc.ModelServiceStub(server.channel))
    print("tensorflow-serving-api: all 7 methods answer rightly")

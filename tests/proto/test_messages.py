import importlib
import pickle
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import tensorflow as tf
from google.protobuf import descriptor_pool, json_format
from google.protobuf.descriptor import Descriptor, EnumDescriptor

import unflow
from unflow import proto
from unflow.proto import onnx, run_metadata, schemas, serving

for name in ("protobuf.tensor_bundle", "protobuf.named_tensor", "util.saved_tensor_slice"):
    importlib.import_module(f"tensorflow.core.{name}_pb2")


def definitions(module, package):
    found = [getattr(value, "DESCRIPTOR", None) for value in vars(module).values()]
    found = [each for each in found if isinstance(each, Descriptor | EnumDescriptor)]
    return [each for each in found if each.file.package.startswith(package)]


def describe(descriptor):
    """All that the binary, text and JSON forms depend on, by name."""
    if isinstance(descriptor, EnumDescriptor):
        return {f"{descriptor.name}.{value.name}": value.number for value in descriptor.values}
    facts = {
        field.full_name: (
            field.number,
            field.type,
            field.is_repeated,
            field.is_packed,
            field.has_presence,
            field.json_name,
            [
                each and each.full_name
                for each in (field.message_type, field.enum_type, field.containing_oneof)
            ],
        )
        for field in descriptor.fields
    }
    for nested in [*descriptor.nested_types, *descriptor.enum_types]:
        facts |= describe(nested)
    return facts


def original(descriptor):
    pool = descriptor_pool.Default()
    find = pool.FindEnumTypeByName if isinstance(descriptor, EnumDescriptor) else pool.FindMessageTypeByName
    return find(descriptor.full_name)


@pytest.mark.parametrize(
    "descriptor",
    [*definitions(proto, "tensorflow"), *definitions(run_metadata, "tensorflow")],
    ids=lambda each: each.name,
)
def test_every_field_is_as_in_tensorflow(descriptor):
    assert describe(descriptor) == describe(original(descriptor))


def test_every_field_is_as_in_tensorflow_serving():
    pytest.importorskip("tensorflow_serving")
    for name in ("model_service", "prediction_service", "prediction_log"):
        importlib.import_module(f"tensorflow_serving.apis.{name}_pb2")
    importlib.import_module("tensorflow_serving.config.platform_config_pb2")
    not_published = {"BatchingParameters", "MonitoringConfig", "PrometheusConfig", "SSLConfig"}
    for descriptor in definitions(serving, "tensorflow"):
        if descriptor.name not in {*not_published, "SessionRunLog"}:
            assert describe(descriptor) == describe(original(descriptor))

    def methods(service):
        return {
            each.name: (each.input_type.full_name, each.output_type.full_name) for each in service.methods
        }

    for service in (serving.PredictionService, serving.ModelService):
        assert methods(service) == methods(descriptor_pool.Default().FindServiceByName(service.full_name))


def test_every_onnx_field_is_as_in_onnx():
    importlib.import_module("onnx")
    found = definitions(onnx, "onnx")
    assert len(found) == 10
    for descriptor in found:
        assert describe(descriptor).items() <= describe(original(descriptor)).items()


def test_an_eas_request_has_the_protocols_bytes():
    request = proto.PredictRequest(signature_name="s", output_filter=["y"])
    request.inputs["x"].MergeFrom(
        proto.ArrayProto(
            dtype=proto.ArrayDataType.Value("DT_INT64"),
            array_shape={"dim": [1]},
            float_val=[1],
            double_val=[2],
            int_val=[3],
            string_val=[b"a"],
            int64_val=[4],
            bool_val=[True],
        )
    )
    array = "0809 12030a0101 1a040000803f 22080000000000000040 2a0103 320161 3a0104 420101"
    assert request.SerializeToString() == bytes.fromhex(f"0a0173 1228 0a0178 1223 {array} 1a0179")
    assert proto.PredictResponse(outputs={"y": {}}).SerializeToString() == bytes.fromhex("0a05 0a0179 1200")


def test_unknown_fields_survive_a_round_trip():
    data = tf.compat.v1.NodeDef(name="a").SerializeToString() + bytes.fromhex("c03e07")
    assert proto.NodeDef.FromString(data).SerializeToString() == data


@pytest.mark.parametrize("order", ["tensorflow, unflow.proto.serving", "unflow.proto.serving, tensorflow"])
def test_unflow_imports_beside_tensorflow(order):
    code = f"import {order}; tensorflow.Graph().as_graph_def(); unflow.proto.GraphDef(node=[{{}}])"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_importing_the_messages_loads_nothing_heavy():
    code = "import sys, unflow.formats; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"unflow.proto.serving", "unflow.proto.onnx", "onnx", "ml_dtypes", "cramjam"}


def test_messages_can_be_pickled():
    node = proto.NodeDef(name="a", attr={"n": {"i": 3}})
    assert pickle.loads(pickle.dumps(node)) == node


def test_any_values_pack_and_print_with_the_private_pool():
    response = serving.GetModelMetadataResponse()
    response.metadata["signature_def"].Pack(
        serving.SignatureDefMap(signature_def={"s": {"method_name": "m"}})
    )
    printed = json_format.MessageToDict(response, descriptor_pool=schemas.POOL)
    assert printed["metadata"]["signature_def"] == {
        "@type": "type.googleapis.com/tensorflow.serving.SignatureDefMap",
        "signatureDef": {"s": {"methodName": "m"}},
    }


def test_a_batching_file_parses():
    text = "max_batch_size { value: 128 } allowed_batch_sizes: [8, 128] # Sizes.\n"
    parameters = proto.parse_text(text, serving.BatchingParameters)
    assert (parameters.max_batch_size.value, parameters.allowed_batch_sizes) == (128, [8, 128])


def test_a_misspelt_text_field_is_named_with_its_line():
    with pytest.raises(unflow.Error, match=r'2:1 .*"nmae"'):
        proto.parse_text('op: "Add"\nnmae: "a"', proto.NodeDef)


def test_text_nested_without_end_is_an_error():
    with pytest.raises(unflow.Error, match="deep"):
        proto.parse_text("args { " * 5000, proto.FullTypeDef)


def test_the_generated_files_are_current():
    pytest.importorskip("grpc_tools")
    script = runpy.run_path(Path(__file__).parents[2] / "scripts" / "generate_protos.py")
    folder = script["SOURCE_ROOT"] / script["SCHEMAS"]
    on_disk = {path.name: path.read_bytes() for path in folder.iterdir() if path.suffix in (".pyi", ".binpb")}
    assert script["generate"]() == on_disk, "run scripts/generate_protos.py"

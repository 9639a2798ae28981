"""Health checks and reflection, called with the clients that gRPC publishes."""

import grpc
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from serving import harness

from unflow import example

Status = health_pb2.HealthCheckResponse


def health(server, method, service):
    call = getattr(health_pb2_grpc.HealthStub(server.channel), method)
    return call(health_pb2.HealthCheckRequest(service=service), timeout=harness.PATIENCE)


def reflect(server, version="v1alpha", **request):
    call = server.channel.stream_stream(f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo")
    request = reflection_pb2.ServerReflectionRequest(**request)
    [reply] = call(iter([request.SerializeToString()]), timeout=harness.PATIENCE)
    reply = reflection_pb2.ServerReflectionResponse.FromString(reply)
    assert reply.original_request == request
    return reply


@pytest.mark.parametrize(
    "service", ["", "ModelService", "PredictionService", "tensorflow.serving.ModelService"]
)
def test_the_server_and_its_services_are_healthy(server, service):
    assert health(server, "Check", service).status == Status.SERVING


def test_the_health_of_an_unknown_service_is_not_found(server):
    with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
        health(server, "Check", "absent")


def test_a_watcher_learns_that_the_server_stops():
    with harness.serve(example.PATH) as server:
        known, unknown = health(server, "Watch", ""), health(server, "Watch", "absent")
        assert (next(known).status, next(unknown).status) == (Status.SERVING, Status.SERVICE_UNKNOWN)
        server.process.terminate()
        assert [each.status for each in known] == [Status.NOT_SERVING]
        assert list(unknown) == []


def test_reflection_describes_every_service_that_it_lists(server):
    database = ProtoReflectionDescriptorDatabase(server.channel)
    pool = descriptor_pool.DescriptorPool(database)
    methods = {
        method.name for name in database.get_services() for method in pool.FindServiceByName(name).methods
    }
    assert methods >= {*harness.METHODS, "Check", "ServerReflectionInfo"}


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
@pytest.mark.parametrize("symbol", ["PredictionService", "PredictionService.Predict", "PredictRequest"])
def test_a_symbols_file_comes_with_all_that_it_imports(server, version, symbol):
    reply = reflect(server, version, file_containing_symbol=f"tensorflow.serving.{symbol}")
    serialized = reply.file_descriptor_response.file_descriptor_proto
    files = list(map(descriptor_pb2.FileDescriptorProto.FromString, serialized))
    assert "PredictionService" in [service.name for service in files[0].service]
    assert {name for file in files for name in file.dependency} == {file.name for file in files[1:]}


@pytest.mark.parametrize(
    ("question", "code"),
    [
        ({"file_by_filename": "absent.proto"}, 5),
        ({"file_containing_symbol": "tensorflow.serving.PredictionService.Absent"}, 5),
        ({"file_containing_symbol": "\0"}, 5),
        ({"file_containing_extension": {"containing_type": "tensorflow.Example", "extension_number": 9}}, 5),
        ({"all_extension_numbers_of_type": "absent"}, 5),
        ({"all_extension_numbers_of_type": "tensorflow.Example"}, 0),
        ({}, 3),
    ],
)
def test_reflection_answers_other_questions_with_a_status(server, question, code):
    assert reflect(server, **question).error_response.error_code == code

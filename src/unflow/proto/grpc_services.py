"""The messages and services of gRPC's own health checks and reflection."""

# ruff: noqa: F403

from typing import TYPE_CHECKING

from unflow.proto import schemas

if TYPE_CHECKING:
    from google.protobuf.descriptor import ServiceDescriptor

    from unflow.proto.schemas.grpc_health_pb2 import *
    from unflow.proto.schemas.grpc_reflection_pb2 import *

    Health: ServiceDescriptor
    ServerReflection: ServiceDescriptor

globals().update(schemas.load("grpc_services", __name__))

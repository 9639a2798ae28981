"""The messages and the gRPC service of the Open Inference Protocol."""

# ruff: noqa: F403

from typing import TYPE_CHECKING

from unflow.proto import schemas

if TYPE_CHECKING:
    from google.protobuf.descriptor import ServiceDescriptor

    from unflow.proto.schemas.open_inference_pb2 import *

    GRPCInferenceService: ServiceDescriptor

globals().update(schemas.load("open_inference", __name__))

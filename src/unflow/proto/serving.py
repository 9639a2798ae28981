"""TensorFlow Serving's messages, for its API and its configuration files, and its services."""

# ruff: noqa: F403

from typing import TYPE_CHECKING

from unflow.proto import schemas

if TYPE_CHECKING:
    from google.protobuf.descriptor import ServiceDescriptor

    from unflow.proto.schemas.codes_pb2 import *
    from unflow.proto.schemas.serving_api_pb2 import *
    from unflow.proto.schemas.serving_config_pb2 import *

    ModelService: ServiceDescriptor
    PredictionService: ServiceDescriptor

globals().update(schemas.load("serving", __name__))

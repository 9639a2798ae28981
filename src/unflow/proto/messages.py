"""TensorFlow's and PAI-EAS's messages, which `unflow.proto` exports."""

# ruff: noqa: F403

from typing import TYPE_CHECKING

from unflow.proto import schemas

if TYPE_CHECKING:
    from unflow.proto.schemas.checkpoints_pb2 import *
    from unflow.proto.schemas.debug_info_pb2 import *
    from unflow.proto.schemas.eas_pb2 import ArrayDataType as ArrayDataType
    from unflow.proto.schemas.eas_pb2 import ArrayProto as ArrayProto
    from unflow.proto.schemas.eas_pb2 import ArrayShape as ArrayShape
    from unflow.proto.schemas.eas_pb2 import PredictRequest as PredictRequest
    from unflow.proto.schemas.eas_pb2 import PredictResponse as PredictResponse
    from unflow.proto.schemas.examples_pb2 import *
    from unflow.proto.schemas.graphs_pb2 import *
    from unflow.proto.schemas.objects_pb2 import *
    from unflow.proto.schemas.saved_models_pb2 import *
    from unflow.proto.schemas.tensors_pb2 import *

globals().update(schemas.load("core", "unflow.proto"))

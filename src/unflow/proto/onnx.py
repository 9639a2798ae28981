"""The ONNX messages that are needed to write a model. The `onnx` package is too slow to import."""

# ruff: noqa: F403

from typing import TYPE_CHECKING

from unflow.proto import schemas

if TYPE_CHECKING:
    from unflow.proto.schemas.onnx_pb2 import *

globals().update(schemas.load("onnx", __name__))

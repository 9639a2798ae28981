"""TensorFlow's messages about one run of a graph, which only the profiler needs."""

# ruff: noqa: F403

from typing import TYPE_CHECKING

from unflow.proto import schemas

if TYPE_CHECKING:
    from unflow.proto.schemas.run_metadata_pb2 import *

globals().update(schemas.load("run_metadata", __name__))

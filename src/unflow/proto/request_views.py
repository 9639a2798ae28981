"""Requests as the server reads them: with each tensor or example still serialized."""

# ruff: noqa: F403

from typing import TYPE_CHECKING

from unflow.proto import schemas, serving  # noqa: F401  (its messages must be in the pool first)

if TYPE_CHECKING:
    from unflow.proto.schemas.request_views_pb2 import *

globals().update(schemas.load("request_views", __name__))

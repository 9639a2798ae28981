"""The protobuf messages of TensorFlow and PAI-EAS, and their conversion to and from NumPy arrays.

`PredictRequest` and `PredictResponse` are PAI-EAS's. TensorFlow Serving's are in `unflow.proto.serving`.
"""

# ruff: noqa: F403

from unflow.proto.arrays import from_array as from_array
from unflow.proto.arrays import to_array as to_array
from unflow.proto.messages import *
from unflow.proto.text import parse_text as parse_text

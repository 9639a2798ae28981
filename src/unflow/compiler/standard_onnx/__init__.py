"""A whole program as one graph in standard ONNX, with nothing left for the host."""

from unflow.compiler.standard_onnx import forms, sequences  # noqa: F401
from unflow.compiler.standard_onnx.writer import Writer

__all__ = ["Writer"]

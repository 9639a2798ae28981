"""Loading a model, and calling it."""

from unflow.model.api import Model, load

__all__ = ["Model", "load"]

"""Warnings that point at the user's own line."""

import itertools
import sys
import traceback
import warnings


def warn_caller(message: str, category: type[Warning]) -> None:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    ours = list(itertools.takewhile(lambda name: name.startswith(("unflow.", "contextlib")), modules))
    warnings.warn(message, category, stacklevel=len(ours) + 1)

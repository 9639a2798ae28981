"""The errors that unflow raises."""

import re
import traceback
from collections.abc import Iterable
from typing import Any, NamedTuple

_TOO_DEEP = "calls, conditionals and loops are nested beyond Python's recursion limit"
_OWN_CODE = ("unflow", "numpy", "scipy", "ml_dtypes", "numba", "")
"""The packages that the ops are written in. Generated code has no name."""
_WRONG_ARGUMENTS = re.compile(r"\(\) (missing|takes|got) ")
_MOST_OPERANDS, _MOST_ELEMENTS = 6, 8


class Error(Exception):
    """The base of all unflow's errors. Raised as it is when an op objects to its data.

    `code` is the name of the gRPC status that TensorFlow would report; `node` is the name of the
    model's node that failed, if one did.
    """

    code = "INVALID_ARGUMENT"
    node: str | None = None

    def __init__(self, message: str, *, code: str | None = None) -> None:
        super().__init__(message)
        if code is not None:
            self.code = code


class InputError(Error):
    """A call names, types or shapes its inputs or outputs in a way that the model does not take."""


class FileError(Error):
    """A file is missing, damaged or of another kind."""

    code = "DATA_LOSS"


class UnsupportedError(Error):
    """A valid model needs something that unflow cannot run."""

    code = "UNIMPLEMENTED"


class DeadlineError(Error):
    """A call ran past its deadline."""

    code = "DEADLINE_EXCEEDED"


class MissingWeightsWarning(UserWarning):
    """A model was loaded without values for some of its variables, and a call that reads those will fail."""


class PrecisionWarning(UserWarning):
    """A model was asked for a narrower precision, and does not get it as it was asked for or measured."""


class Origin(NamedTuple):
    """A node of a model, as an error or a printed plan names it."""

    name: str
    op: str

    def blame(self, cause: Exception, operands: Iterable[Any] = ()) -> Error:
        """The error to raise for what went wrong at this node. One that names its node stays as it is."""
        if not isinstance(cause, Error):
            code = "RESOURCE_EXHAUSTED" if isinstance(cause, MemoryError | RecursionError) else None
            message = _in_own_words(cause, operands)
            error = Error(message or str(cause) or type(cause).__name__, code=code)
            if message:
                error.add_note(f"({type(cause).__name__}: {cause})")
            error.__cause__ = cause
            return self.blame(error)
        if cause.node is None and self.name:
            cause.node = self.name
            cause.args = (f"node {self.name!r} ({self.op}): {cause}",)
        return cause


def _in_own_words(cause: Exception, operands: Iterable[Any]) -> str | None:
    """What went wrong in terms of an op's inputs, if NumPy objected. Its words are about our arrays.

    None for any other exception, such as one from a custom op, whose author knows what it means.
    """
    if isinstance(cause, RecursionError):
        return _TOO_DEEP
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(cause.__traceback__))
    if isinstance(cause, MemoryError):
        problem = "there is not enough memory"
    elif any(module.partition(".")[0] not in _OWN_CODE for module in modules):
        return None
    elif isinstance(cause, IndexError):
        problem = "an index or an axis is out of range"
    elif isinstance(cause, ArithmeticError):
        problem = "a number is out of range"
    elif isinstance(cause, TypeError) and not _WRONG_ARGUMENTS.search(str(cause)):
        problem = "a dtype or a rank does not fit"
    elif isinstance(cause, ValueError) and not isinstance(cause, UnicodeError):
        problem = "the shapes or the values do not fit"
    else:
        return None
    # Each once, so that the odd one shows among the many inputs of a concatenation.
    inputs = list(dict.fromkeys(_described(x) for x in _arrays_in(operands)))
    listed = ", ".join(inputs[:_MOST_OPERANDS]) + " and more" * (len(inputs) > _MOST_OPERANDS)
    return f"{problem}; it was given {listed}" if inputs else problem


def _arrays_in(operands: Iterable[Any]) -> Iterable[Any]:
    for each in operands:
        if isinstance(each, list | tuple):
            yield from _arrays_in(each)
        elif hasattr(each, "flat"):
            yield each


def _described(array: Any) -> str:
    """An array's dtype and shape. A few integers are shown too, as they tend to be sizes or axes."""
    text = f"{'string' if array.dtype.hasobject else array.dtype} {list(array.shape)}"
    is_shown = array.dtype.kind == "i" and array.ndim <= 1 and 0 < array.size <= _MOST_ELEMENTS
    return f"{text} = {array.tolist()}" if is_shown else text

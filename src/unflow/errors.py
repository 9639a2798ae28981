"""The errors that unflow raises."""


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

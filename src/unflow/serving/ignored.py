"""Says, once, that a setting has no effect.

Nobody has to remember to. Flags and config messages are read through `noting_unread`, which reports whatever
was given and never looked at.
"""

import argparse
import contextlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar, cast

from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from unflow.serving.logs import log

M = TypeVar("M", bound=Message)

VARIABLES = {
    "UNFLOW_DEVICE",
    "UNFLOW_DISABLE",
    "UNFLOW_HOST",
    "UNFLOW_INHERITED_DATA_LIMIT",
    "UNFLOW_KERNELS",
    "UNFLOW_MACHINE_CODE",
    "UNFLOW_MAX_UNPACKED_BYTES",
    "UNFLOW_PAGE_OUT",
    "UNFLOW_TOKEN",
    "UNFLOW_WORKERS",
    "UNFLOW_XLA_CACHE",
}
"""unflow's own variables. A test checks that the source names no others."""
# The variables of TensorFlow, its thread pools and its file systems.
_TENSORFLOWS = re.compile(r"(TF|TENSORFLOW|XLA|KMP|GCS|ONEDNN|DNNL)_.*|S3_(?!ENDPOINT$|USE_HTTPS$).*")
# Kubernetes sets these for each service, which may well be called unflow or tf-serving.
_SERVICE_LINK = re.compile(
    r".*_(SERVICE_HOST|SERVICE_PORT(_.*)?|PORT_\d+_(TCP|UDP|SCTP)(_.*)?)=.*|.*=tcp://.*"
)
_MOST_REMEMBERED, _LONGEST = 1000, 1000

_said: set[str] = set()
forward: Callable[[str], object] | None = None
"""In a worker, what passes a warning to the supervisor, so that the server as a whole gives it once."""


def warn_once(text: str) -> None:
    text = text[:_LONGEST]
    if text not in _said and len(_said) < _MOST_REMEMBERED:  # Reload requests could name models without end.
        _said.add(text)
        forward(text) if forward else log.warning("%s", text)


def say(setting: str, reason: str = "") -> None:
    """Log that a setting is ignored. Give its name alone, since its value may be a secret."""
    warn_once(f"ignoring {setting}{f': {reason}' if reason else ''}")


def listing(names: Iterable[str]) -> str:
    return ", ".join(sorted(names))


class _Watched:
    """Stands for a message or for flags, and remembers which of their fields have been read."""

    def __init__(self, target: Any) -> None:
        self._target = target
        self._read: dict[str, Any] = {}

    def __getattr__(self, name: str) -> Any:
        if name not in self._read:
            value = getattr(self._target, name)
            if isinstance(value, Message):
                value = _Watched(value)
            elif hasattr(value, "add") and all(isinstance(item, Message) for item in value):
                value = list(map(_Watched, value))
            self._read[name] = value
        return self._read[name]

    def WhichOneof(self, group: str) -> str | None:
        """Asking which choice was made reads that choice, but not the fields inside it."""
        if chosen := self._target.WhichOneof(group):
            getattr(self, chosen)
        return chosen


def _unread(message: _Watched, path: str) -> Iterator[str]:
    """The paths of the fields that are set and were not read."""
    for unknown in cast(Any, UnknownFieldSet(message._target)):
        yield f"{path}<field {unknown.field_number}>"
    for field, _ in message._target.ListFields():
        if field.name not in message._read:
            yield path + field.name
            continue
        value = message._read[field.name]
        for part in value if isinstance(value, list) else [value]:
            if isinstance(part, _Watched):
                name = getattr(part._target, "name", "")
                yield from _unread(part, f"{path}{field.name}{f'[{name!r}]' if name else ''}.")


@contextlib.contextmanager
def noting_unread(message: M, source: str, reasons: Mapping[str, str]) -> Iterator[M]:
    """Yield a message to be read. Unless the block raises, each field that it left unread is reported."""
    yield cast(M, watched := _Watched(message))
    for path in _unread(watched, ""):
        say(f"{path} in {source}", reasons.get(path.rpartition(".")[2], ""))


@contextlib.contextmanager
def noting_unread_flags(
    flags: argparse.Namespace, given: Mapping[str, str], reasons: Mapping[str, str]
) -> Iterator[argparse.Namespace]:
    """The same for a command's flags. `given` has the name and the spelling of each that the user set."""
    yield cast(argparse.Namespace, watched := _Watched(flags))
    for name, spelling in given.items():
        if name not in watched._read:
            say(spelling, reasons.get(name, ""))


def note_environment() -> None:
    """Report the variables that TensorFlow Serving would follow, and those that only look like unflow's."""
    names = [name for name, value in os.environ.items() if not _SERVICE_LINK.fullmatch(f"{name}={value}")]
    if unknown := [name for name in names if name.startswith("UNFLOW_") and name not in VARIABLES]:
        say(listing(unknown), "unflow has no such variable")
    if theirs := list(filter(_TENSORFLOWS.fullmatch, names)):
        say(listing(theirs), "unflow does not follow TensorFlow's variables")

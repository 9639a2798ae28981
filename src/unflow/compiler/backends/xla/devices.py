"""The names of devices, and JAX's device for each."""

from __future__ import annotations

import contextlib
import os
import re
import reprlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from unflow._process import extras, gate
from unflow.errors import Error, InputError, UnsupportedError

CPU = "cpu"
_NAME = re.compile(r"(?:cuda(?::(?P<index>[0-9]{1,4}))?|(?P<host>xla:cpu))(?P<tf32>\+tf32)?")
_FRACTIONS = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
"""JAX reads either, and refuses both."""
USUAL_FRACTION = 0.95
"""The rest of a GPU's memory is for CUDA's own libraries and for compiled code."""

_opening = gate.Lock()
_opened_in: int | None = None


class Device(NamedTuple):
    name: str
    platform: str
    """As JAX calls it."""
    number: int
    allows_tf32: bool

    def open(self) -> Any:
        """JAX's device. It is an error if there is none."""
        global _opened_in
        extras.require("cuda", f"The device {self.name!r}")
        self.require_own_process()
        with _opening, _memory_on_demand():
            import jax

            try:
                found = jax.local_devices(backend=self.platform)
            except RuntimeError as error:
                hint = "It needs an NVIDIA GPU with its driver, and the extra 'cuda'. " * (
                    self.platform != CPU
                )
                raise self._missing(f"{hint}JAX says: {error}") from None
            _opened_in = os.getpid()
        if self.number >= len(found):
            raise self._missing(f"This process sees {len(found)}, numbered from 0")
        return found[self.number]

    def require_own_process(self) -> None:
        """CUDA and XLA's threads do not survive a fork, and a call would hang."""
        if _opened_in not in (None, os.getpid()):
            raise self._missing("This process was forked from one that used XLA. Start it by 'spawn'")

    def _missing(self, reason: str) -> Error:
        return Error(f"the device {self.name!r} cannot be used. {reason}", code="FAILED_PRECONDITION")

    def failure(self, cause: Exception) -> Error:
        """The error for one of XLA's, whose message starts with its status."""
        summary = str(cause).partition("\n")[0]
        if is_out_of_memory(cause):
            return Error(f"the device {self.name!r} is out of memory: {summary}", code="RESOURCE_EXHAUSTED")
        return Error(f"the device {self.name!r} failed: {summary}", code="INTERNAL")


def is_out_of_memory(error: Exception) -> bool:
    """XLA passes a failed allocation on under other statuses too, as when it tunes a kernel."""
    return bool(re.search("RESOURCE_EXHAUSTED|Out of memory|OUT_OF_MEMORY", str(error)))


def parse(name: str) -> Device | None:
    """None stands for the CPU's own back ends."""
    if name == CPU:
        return None
    if not isinstance(name, str) or not (match := _NAME.fullmatch(name)):
        raise InputError(
            f"{reprlib.repr(name)} is not a device (in `device`, --device or UNFLOW_DEVICE): give 'cpu', "
            "'cuda', 'cuda:1' or 'xla:cpu'. Add '+tf32' to a GPU's name to allow TF32"
        )
    return Device(name, CPU if match["host"] else "cuda", int(match["index"] or 0), bool(match["tf32"]))


def chosen(name: str | None) -> str:
    """The name that was given, or else UNFLOW_DEVICE's, or else the CPU's."""
    name = os.environ.get("UNFLOW_DEVICE") or CPU if name is None else name
    parse(name)
    return name


def require(name: str) -> None:
    """Raise an error now if the device cannot be used."""
    if device := parse(name):
        device.open()


def require_precision(name: str, precision: str | None) -> None:
    if name != CPU and precision == "int8":
        raise UnsupportedError(
            f"the device {name!r} has no products in int8. Ask for 'bfloat16', or for the device 'cpu'"
        )


def limit_memory(fraction: float) -> None:
    """Let this process take only a share of a GPU's memory. It must not have opened one yet."""
    os.environ.pop(_FRACTIONS[1], None)
    os.environ[_FRACTIONS[0]] = str(fraction)


@contextlib.contextmanager
def _memory_on_demand() -> Iterator[None]:
    """JAX reads these as it starts. Without them it takes three quarters of each GPU, and never more."""
    wanted = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    if not any(name in os.environ for name in (*wanted, *_FRACTIONS)):
        wanted[_FRACTIONS[0]] = str(USUAL_FRACTION)
    added = {name: value for name, value in wanted.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]

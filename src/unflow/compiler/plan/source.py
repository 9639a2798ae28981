"""The Python source of a plan: its functions, its lines and its names.

It holds only names that are made here. All that comes from the model (constants, attrs, node names)
reaches it as the values of those names.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from unflow import deadlines
from unflow.errors import Error, Origin
from unflow.ir.values import Staged, Tensor, as_tensor


class _Site(NamedTuple):
    """The node that a line comes from, and the names of its operands there."""

    node: Origin
    operands: tuple[str, ...]


class Source:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._origins: list[_Site | None] = []
        self._namespace: dict[str, Any] = {"as_tensor": as_tensor, "check_deadline": deadlines.check}
        self._constants: dict[int, str] = {}
        self._serials = itertools.count()

    def constant(self, value: Any) -> str:
        if id(value) not in self._constants:
            if type(value) is np.ndarray:
                value.flags.writeable = False  # A view of it may be returned to the caller.
            self._constants[id(value)] = name = self.fresh("c")
            self._namespace[name] = value
        return self._constants[id(value)]

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._serials)}"

    def function(self, params: Sequence[Staged], write: Callable[[Body], None]) -> str:
        name, body = self.fresh("f"), Body(self)
        with body.under(f"def {name}({', '.join(map(body.define, params))}):"):
            write(body)
        self._lines += body.lines
        self._origins += body.origins
        return name

    def load(self, name: str) -> Callable[..., Any]:
        """The function of that name, once all are written."""
        logging.getLogger("unflow.plan").debug("%s", text := "\n".join(self._lines))
        exec(compile(text, "<plan>", "exec"), self._namespace)
        self._lines.clear()
        return self._namespace[name]

    def blame(self, error: Exception) -> Error:
        """The error, as that of the innermost line that has a node."""
        node, operands = Origin("", ""), []
        for frame, line in traceback.walk_tb(error.__traceback__):
            if frame.f_globals is self._namespace and (site := self._origins[line - 1]):
                values = frame.f_locals
                node, operands = site.node, [values.get(x, self._namespace.get(x)) for x in site.operands]
        return node.blame(error, operands)


class Body:
    """One function of the source."""

    def __init__(self, source: Source) -> None:
        self.source, self.constant = source, source.constant
        self.lines: list[str] = []
        self.origins: list[_Site | None] = []
        self._names: dict[Staged, str] = {}
        self._spare: list[str] = []
        self._depth = 0

    def line(self, text: str, origin: Origin | None = None, operands: Iterable[Tensor] = ()) -> None:
        self.lines.append("    " * self._depth + text)
        self.origins.append(origin and _Site(origin, tuple(map(self.name, operands))))

    @contextlib.contextmanager
    def under(self, header: str) -> Iterator[None]:
        self.line(header)
        self._depth += 1
        yield
        self._depth -= 1

    def define(self, value: Staged) -> str:
        """A value that is made in several ways has one name in all."""
        if value not in self._names:
            self._names[value] = self._spare.pop() if self._spare else self.source.fresh("v")
        return self._names[value]

    def release(self, value: Staged) -> None:
        """A later value takes over its name, which frees its memory."""
        self._spare.append(self._names.pop(value))

    def name(self, value: Tensor) -> str:
        return self._names[value] if type(value) is Staged else self.constant(value)

    def listed(self, values: Iterable[Tensor]) -> str:
        return "".join(f"{self.name(value)}, " for value in values)

    def targets(self, values: Iterable[Staged]) -> str:
        return "".join(f"{self.define(value)}, " for value in values)

    def call(self, function: Callable[..., Any], arguments: Iterable[Tensor]) -> str:
        return f"{self.constant(function)}({self.listed(arguments)})"

"""Whole functions, with their stack memory, subroutines, branches and loops."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator, Sequence

from unflow.compiler.backends.llvm.ir.expressions import (
    BYTE,
    INT64,
    VOID,
    Number,
    Ramp,
    Scope,
    Value,
    type_name,
)
from unflow.compiler.backends.llvm.ir.statements import Statements

FAILED, DECLINED = 1, 2
"""What an outlined function gives where it leaves by the exit of that name. Otherwise it gives 0."""
_LOCAL_NAME = re.compile(r"(?<![\w@.])%?[vb]\d+")


class Area:
    """Zeroed memory on the stack, which grows as the function is written."""

    def __init__(self, start: Value) -> None:
        self.start, self.size = start, 0

    def take(self, size: int) -> Value:
        address = self.start + self.size
        self.size += -size % 8 + size
        return address


class Outlined:
    """Lines that have been moved into a function of their own, `function(captures, *params)`."""

    address: Value
    captures: Value

    def __init__(self, params: list[Value]) -> None:
        self.params, self.source = params, ""
        self.declarations: set[str] = set()

    def text(self) -> str:
        return self.source


class Code(Statements):
    """A function from `count` values of a type to one. A failed `require` runs one of `exits`, or gives 0."""

    is_rough = False
    """Whether what is being written follows narrow arithmetic, so that a few digits are enough."""

    def __init__(self, name: str, count: int, kind: str = INT64, lanes: int = 1) -> None:
        super().__init__()
        self.name, self._type = name, type_name(kind, lanes)
        self.exits = {"failed": Scope(2**62)}
        self.params = [self._fresh(kind, lanes) for _ in range(count)]
        self.subroutines: dict[str, Code | Outlined] = {}
        self._blocks = [[self.entry]]
        """The parts of the function, and those of each open block inside it."""
        self._areas: list[Area] = []
        self._allocations: list[str] = []

    def text(self) -> str:
        head = [f"define {self._type} @{self.name}({', '.join(map(str, self.params))}) nounwind {{"]
        head += self._allocations
        for area in self._areas:
            name, kind = area.start.name, f"[{area.size:d} x i8]"
            head += [f"{name}.p = alloca {kind}, align 16", f"{name} = ptrtoint ptr {name}.p to i64"]
            head.append(f"call void @llvm.memset.p0.i64(ptr {name}.p, i8 0, i64 {area.size:d}, i1 false)")
            self.declarations.add("declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)")
        body = [line for part in self._blocks[0] for line in part.lines]
        for label, scope in self.exits.items():
            body += [f"{label}:", *(scope.lines or [f"ret {self._type} zeroinitializer"])]
        return "\n".join([*head, *body, "}"])

    def next_part(self) -> Scope:
        """Go on in a new outermost scope of the current block. Earlier ones can still be added to."""
        self.scope = Scope(next(self._serials))
        self._blocks[-1].append(self.scope)
        return self.scope

    @property
    def part(self) -> Scope:
        return self._blocks[-1][-1]

    @property
    def depth(self) -> int:
        """How many blocks are open."""
        return len(self._blocks) - 1

    def part_at(self, depth: int) -> Scope:
        """The current part of the block at this depth."""
        return self._blocks[depth][-1]

    @contextlib.contextmanager
    def block(self) -> Iterator[None]:
        """Write a model's branch, or its loop's body, inside a `when` or a `repeating`.

        It has parts of its own, and its tests stay inside it, since it may never run.
        """
        outer = self.scope
        self._blocks.append([])
        self._floors.append(self.next_part())
        yield
        self._floors.pop()
        outer.lines += [line for part in self._blocks.pop() for line in part.lines]
        self.scope = outer

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Keep the tests of what is written inside from moving ahead of this point."""
        self._floors.append(self.scope)
        yield
        self._floors.pop()

    def undecided(self) -> Value:
        """An address that `decide` gives later."""
        return self._fresh(INT64, scope=self.entry)

    def decide(self, address: Value, area: Area, offset: int) -> None:
        self.entry.lines.insert(0, f"{address.name} = add {area.start}, {offset:d}")

    def area(self) -> Area:
        self._areas.append(Area(self._fresh(INT64, scope=self.entry)))
        return self._areas[-1]

    def scratch(self, size: int) -> Value:
        """The address of so many bytes on the stack, which start on a cache line and are not zeroed."""
        pointer = self._fresh("ptr", scope=self.entry)
        self._allocations.append(f"{pointer.name} = alloca [{size:d} x i8], align 64")
        return self.change("ptrtoint", pointer, INT64)

    def through(self, name: str, formula: Callable[[Code, Value], Value], x: Value) -> Value:
        """Call `formula` as a subroutine, which is compiled only once for each number of lanes."""
        if (name := f"{name}.{x.lanes:d}") not in self.subroutines:
            code = self.subroutines[name] = Code(name, 1, x.kind, x.lanes)
            code.give(formula(code, *code.params))
        return self.pure(f"call {x.type} @{name}({x})", x.kind, x)

    # Control

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """Write code that runs only if a condition holds. Its values must not be used afterwards."""
        outer, inner = self.scope, Scope(next(self._serials))
        self.scope = inner
        yield
        self.scope, label = outer, f"b{inner.order}"
        outer.lines += [f"br {condition}, label %{label}, label %{label}.end", f"{label}:", *inner.lines]
        outer.lines += [f"br label %{label}.end", f"{label}.end:"]

    @contextlib.contextmanager
    def repeating(self) -> Iterator[Callable[[Value], None]]:
        """A loop without a count. It gives `leave_if(condition)`."""
        outer, inner = self.scope, Scope(next(self._serials))
        self.scope, label = inner, f"b{inner.order}"

        def leave_if(condition: Value) -> None:
            on = f"b{next(self._serials)}"
            self.scope.lines += [f"br {condition}, label %{label}.end, label %{on}", f"{on}:"]

        yield leave_if
        self.scope = outer
        outer.lines += [
            f"br label %{label}",
            f"{label}:",
            *inner.lines,
            f"br label %{label}",
            f"{label}.end:",
        ]

    @contextlib.contextmanager
    def outlined(self, count: int) -> Iterator[Outlined]:
        """What is written inside becomes a function of so many further params, which others can call.

        The outer values that it uses are stored at `captures`. Functions of equal text are compiled once.
        """
        outer, inner = self.scope, Scope(next(self._serials))
        self.scope = inner
        yield (function := Outlined([self._fresh(INT64) for _ in range(count)]))
        self.scope, body = outer, "\n".join(inner.lines)
        own = {line.partition(" = ")[0] for line in inner.lines} | {x.name for x in function.params}
        captured = [
            self._values[name] for name in dict.fromkeys(re.findall(r"%v\d+", body)) if name not in own
        ]
        places = [0, *itertools.accumulate(8 * x.lanes for x in captured)]
        function.captures, loads = self.scratch(places[-1] + 8), []
        for x, place in zip(captured, places):
            self._emit(f"store {x}, {self._pointer(function.captures, BYTE, place)}, align 1", VOID)
            loads.append(f"{x.name}.p = getelementptr i8, ptr %captures, i64 {place:d}")
            loads.append(f"{x.name} = load {x.type}, ptr {x.name}.p, align 1")
        # A vector is spilled around a call. If it lies across two pages, the loop is six times as slow.
        alignment = " alignstack(64)" * any(f" @{name}(" in body for name in self.subroutines)
        lines = [
            f"(ptr %captures, {', '.join(map(str, function.params))}) nounwind{alignment} {{",
            *loads,
            body,
        ]
        lines += ["ret i64 0", "failed:", f"ret i64 {FAILED}", "declined:", f"ret i64 {DECLINED}", "}"]
        numbers: dict[str, int] = {}

        def renamed(found: re.Match[str]) -> str:
            return f"{found[0].rstrip('0123456789')}{numbers.setdefault(found[0].lstrip('%'), len(numbers))}"

        text = _LOCAL_NAME.sub(renamed, "\n".join(lines))
        name = f"@task{[*self.subroutines, text].index(text)}"
        function.source = f"define internal i64 {name}{text}"
        function.address = Value(self, self.entry, INT64, 1, f"ptrtoint (ptr {name} to i64)")
        self.subroutines.setdefault(text, function)

    @contextlib.contextmanager
    def _loop(self, start: Number, stop: Number, step: int, carried: list[Value]) -> Iterator[Number]:
        """Write a loop. `carried` holds the initial values, then each round's, and at last the results."""
        if type(start) is int and type(stop) is int and len(range(start, stop, step)) == 1:
            yield start
            return
        outer, inner, first = self.scope, Scope(next(self._serials)), [self.value(start), *carried]
        self.scope, label = inner, f"b{inner.order}"
        index, *carried[:] = held = [self._fresh(x.kind, x.lanes) for x in first]
        yield index
        following = [index + step, *(self.value(x, y.kind, y.lanes) for x, y in zip(carried, held[1:]))]
        lines = [f"br label %{label}.in", f"{label}.in:", f"br label %{label}.test", f"{label}.test:"]
        for x, before, after in zip(held, first, following):
            lines.append(f"{x.name} = phi {x.type} [{before.name}, %{label}.in], [{after.name}, %{label}.on]")
        lines.append(f"%{label}.more = icmp slt {index}, {self.value(stop).name}")
        lines += [f"br i1 %{label}.more, label %{label}, label %{label}.end", f"{label}:", *inner.lines]
        outer.lines += [
            *lines,
            f"br label %{label}.on",
            f"{label}.on:",
            f"br label %{label}.test",
            f"{label}.end:",
        ]
        self.scope = outer
        carried[:] = [Value(self, outer, x.kind, x.lanes, x.name) for x in held[1:]]

    def count(self, stop: Number, start: Number = 0, step: int = 1) -> Iterator[Number]:
        """A loop, for a `for` statement whose body writes the loop's body."""
        if not (type(start) is int and type(stop) is int and stop <= start):
            with self._loop(start, stop, step, []) as index:
                yield index

    def fold(
        self,
        body: Callable[..., Sequence[Number]],
        first: Sequence[Number],
        stop: Number,
        start: Number = 0,
        step: int = 1,
    ) -> list[Value]:
        """A loop that carries values: `body(index, *values)` gives the next ones."""
        carried = list(map(self.value, first))
        if not (type(start) is int and type(stop) is int and stop <= start):
            with self._loop(start, stop, step, carried) as index:
                carried[:] = body(index, *carried)
        return carried

    def chunks(self, size: Number, lanes: int) -> Iterator[Number]:
        """As `count`, in ramps of up to `lanes`, a power of two. The body is written a few times."""
        start = 0
        for width in dict.fromkeys([lanes] if type(size) is int else [lanes, min(lanes, 8), 1]):
            stop = size & -width if width > 1 else size
            for index in self.count(stop, start, width):
                yield self.ramp(index, width)
            start = stop
        while type(size) is int and (rest := size - start):
            # Between blocks, LLVM takes an odd vector apart lane by lane, unless one register holds it.
            width = rest if rest <= 8 else 1 << rest.bit_length() - 1
            yield self.ramp(start, width)
            start += width

    def ramp(self, first: Number, lanes: int) -> Number:
        return first if lanes == 1 else Ramp(self, first, lanes)

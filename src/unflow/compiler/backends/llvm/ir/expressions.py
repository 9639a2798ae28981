"""Values, and the operations on them that have no effects."""

from __future__ import annotations

import functools
import itertools
import struct
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

BOOL, BYTE, INT32, INT64, FLOAT, DOUBLE, VOID = "i1", "i8", "i32", "i64", "float", "double", "void"
BFLOAT = "bfloat"
"""It is only converted to, stored and multiplied by the processor's own instruction."""
BITS = {BOOL: 1, BYTE: 8, INT32: 32, INT64: 64, FLOAT: 32, DOUBLE: 64}
REAL = (FLOAT, DOUBLE)

Number: TypeAlias = Any
"""A `Value`, or a Python number, which takes the kind of the values beside it. Addresses are INT64."""


class Scope:
    """The lines of one loop, branch or part of a function. A scope that starts later has a higher order."""

    def __init__(self, order: int) -> None:
        self.order = order
        self.lines: list[str] = []
        self.written: dict[str, Any] = {}


class Value:
    """A scalar, or a vector of `lanes`. Integers are signed. `==` asks whether two are one value."""

    def __init__(self, code: Expressions, scope: Scope, kind: str, lanes: int, name: str) -> None:
        self.code, self.scope, self.kind, self.lanes, self.name = code, scope, kind, lanes, name

    @property
    def type(self) -> str:
        return type_name(self.kind, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __add__(self, other: Number) -> Number:
        if self.kind not in REAL and type(other) is int and other == 0:
            return self
        if type(other) is Ramp and self.lanes == 1:
            return other + self
        return self.code.binary("add", "fadd", self, other)

    def __mul__(self, other: Number) -> Number:
        if self.kind not in REAL and type(other) is int and other in (0, 1):
            return self if other else 0
        return self.code.binary("mul", "fmul", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Number) -> Number:
        return self + -other if type(other) is int else self.code.binary("sub", "fsub", self, other)

    def __rsub__(self, other: Number) -> Value:
        return self.code.binary("sub", "fsub", other, self)

    def __neg__(self) -> Value:
        return self.code.pure(f"fneg {self}", self.kind, self) if self.kind in REAL else 0 - self

    def __truediv__(self, other: Number) -> Value:
        return self.code.binary("", "fdiv", self, other)

    def __rtruediv__(self, other: Number) -> Value:
        return self.code.binary("", "fdiv", other, self)

    def __and__(self, other: Number) -> Value:
        return self.code.binary("and", "", self, other)

    def __or__(self, other: Number) -> Value:
        return self.code.binary("or", "", self, other)

    __rand__, __ror__ = __and__, __or__

    def __invert__(self) -> Value:
        return self.code.binary("xor", "", self, -1)

    def __lshift__(self, count: int) -> Value:
        return self.code.binary("shl", "", self, count)

    def __rshift__(self, count: int) -> Value:
        return self.code.binary("ashr", "", self, count)

    def __lt__(self, other: Number) -> Value:
        return self.code.compare("slt", "olt", self, other)

    def __le__(self, other: Number) -> Value:
        return self.code.compare("sle", "ole", self, other)

    def __gt__(self, other: Number) -> Value:
        return self.code.compare("sgt", "ogt", self, other)

    def __ge__(self, other: Number) -> Value:
        return self.code.compare("sge", "oge", self, other)

    def __bool__(self) -> bool:
        raise TypeError("only a run knows this value")


class Ramp(Value):
    """The indices `first`, `first + 1`... Elements at such indices are loaded and stored as one."""

    def __init__(self, code: Expressions, first: Number, lanes: int) -> None:
        self.code, self.first, self.kind, self.lanes = code, first, INT64, lanes
        self.scope = code.value(first).scope

    @functools.cached_property
    def name(self) -> str:  # type: ignore[override]
        steps = f"<{', '.join(f'i64 {lane}' for lane in range(self.lanes))}>"
        return (Value(self.code, self.code.entry, INT64, self.lanes, steps) + self.first).name

    def __add__(self, other: Number) -> Number:
        if lanes_of(other) == 1:
            return Ramp(self.code, self.first + other, self.lanes)
        return super().__add__(other)

    __radd__ = __add__


def type_name(kind: str, lanes: int) -> str:
    return kind if lanes == 1 else f"<{lanes:d} x {kind}>"


def lanes_of(x: Number) -> int:
    return x.lanes if isinstance(x, Value) else 1


def _literal(number: Any, kind: str) -> str:
    if kind == FLOAT:
        [number] = struct.unpack("f", struct.pack("f", number))
    if kind in REAL:
        return "0x" + struct.pack(">d", number).hex()
    return ("true" if number else "false") if kind == BOOL else f"{int(number):d}"


class Expressions:
    """Writes operations without effects. Each is written once, in the innermost scope of its operands."""

    def __init__(self) -> None:
        self._serials = itertools.count()
        self.scope = self.entry = Scope(next(self._serials))
        self.declarations: set[str] = set()
        self._values: dict[str, Value] = {}

    def _fresh(self, kind: str, lanes: int = 1, scope: Scope | None = None) -> Value:
        value = Value(self, scope or self.scope, kind, lanes, f"%v{next(self._serials)}")
        self._values[value.name] = value
        return value

    def pure(self, text: str, kind: str, *operands: Value, lanes: int = 0) -> Value:
        scope = max((x.scope for x in operands), key=lambda each: each.order)
        if text not in scope.written:
            result = scope.written[text] = self._fresh(kind, lanes or operands[0].lanes, scope)
            scope.lines.append(f"{result.name} = {text}")
        return scope.written[text]

    def value(self, x: Number, kind: str = INT64, lanes: int = 1) -> Value:
        """`x` as a value of at least so many lanes. A Python number takes the kind `kind`."""
        if not isinstance(x, Value):
            literal = _literal(x, kind)
            return Value(
                self, self.entry, kind, lanes, literal if lanes == 1 else f"splat ({kind} {literal})"
            )
        if x.lanes >= lanes:
            return x
        vector = type_name(x.kind, lanes)
        if x.name[0] != "%":
            return Value(self, self.entry, x.kind, lanes, f"splat ({x})")
        first = self.pure(f"insertelement {vector} poison, {x}, i64 0", x.kind, x, lanes=lanes)
        return self.shuffle(first, [0] * lanes)

    def alike(self, *numbers: Number, lanes: int = 1) -> list[Value]:
        kind = next((x.kind for x in numbers if isinstance(x, Value)), INT64)
        lanes = max(lanes, *map(lanes_of, numbers))
        return [self.value(x, kind, lanes) for x in numbers]

    def binary(self, on_integers: str, on_reals: str, x: Number, y: Number) -> Value:
        x, y = self.alike(x, y)
        return self.pure(f"{on_reals if x.kind in REAL else on_integers} {x}, {y.name}", x.kind, x, y)

    def compare(self, on_integers: str, on_reals: str, x: Number, y: Number) -> Value:
        x, y = self.alike(x, y)
        test = f"fcmp {on_reals}" if x.kind in REAL else f"icmp {on_integers}"
        return self.pure(f"{test} {x}, {y.name}", BOOL, x, y)

    def equal(self, x: Number, y: Number) -> Value:
        return self.compare("eq", "oeq", x, y)

    def within(self, index: Number, size: Number) -> Value:
        """Whether 0 <= index < size."""
        return self.compare("ult", "", index, size)

    def select(self, condition: Value | bool, x: Number, y: Number) -> Number:
        if not isinstance(condition, Value):
            return x if condition else y
        x, y = self.alike(x, y, lanes=condition.lanes)
        return self.pure(f"select {condition}, {x}, {y}", x.kind, x, y, condition)

    def larger(self, x: Number, y: Number) -> Number:
        """The larger of two numbers, which is `y` where either is NaN."""
        return self.select(x > y, x, y)

    def smaller(self, x: Number, y: Number) -> Number:
        return self.select(x < y, x, y)

    def change(self, how: str, x: Value, kind: str) -> Value:
        return self.pure(f"{how} {x} to {type_name(kind, x.lanes)}", kind, x)

    def widen(self, x: Value) -> Value:
        return x if x.kind == INT64 else self.change("sext" if x.kind == INT32 else "zext", x, INT64)

    def intrinsic(self, name: str, *numbers: Number) -> Value:
        """Call one of LLVM's intrinsic functions of floats."""
        operands = self.alike(*numbers)
        x = operands[0]
        suffix = f"{f'v{x.lanes}' * (x.lanes > 1)}f{BITS[x.kind]}"
        return self.instruction(f"llvm.{name}.{suffix}", x.kind, x.lanes, *operands)

    def instruction(self, name: str, kind: str, lanes: int, *operands: Value) -> Value:
        """Call the intrinsic function that stands for one of the processor's instructions."""
        function = f"{type_name(kind, lanes)} @{name}"
        self.declarations.add(f"declare {function}({', '.join(each.type for each in operands)})")
        return self.pure(f"call {function}({', '.join(map(str, operands))})", kind, *operands, lanes=lanes)

    def split(self, words: Value, kind: str, count: int) -> Value:
        """The same bits, with each lane taken as `count` of a narrower kind."""
        lanes = words.lanes * count
        return self.pure(f"bitcast {words} to {type_name(kind, lanes)}", kind, words, lanes=lanes)

    def shuffle(self, x: Value, lanes: Sequence[int]) -> Value:
        if len(lanes) == 1:
            return self.pure(f"extractelement {x}, i64 {lanes[0]:d}", x.kind, x, lanes=1)
        order = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane:d}' for lane in lanes)}>"
        return self.pure(f"shufflevector {x}, {x.type} poison, {order}", x.kind, x, lanes=len(lanes))

    def transposed(self, rows: Sequence[Value]) -> list[Value]:
        """The columns of a square whose side is a power of two. Each round interleaves pairs of vectors."""
        side, half = len(rows), len(rows) // 2

        def interleaved(x: Value, y: Value, first: int) -> Value:
            order = ", ".join(f"i32 {first + lane // 2 + lane % 2 * side:d}" for lane in range(side))
            return self.pure(f"shufflevector {x}, {y}, <{side:d} x i32> <{order}>", x.kind, x, y)

        for _ in range(half.bit_length()):
            rows = [interleaved(x, y, first) for x, y in zip(rows, rows[half:]) for first in (0, half)]
        return list(rows)

    def vector(self, numbers: Sequence[Number], kind: str) -> Value:
        vector = Value(self, self.entry, kind, len(numbers), "poison")
        for lane, x in enumerate(self.value(each, kind) for each in numbers):
            vector = self.pure(f"insertelement {vector}, {x}, i64 {lane}", kind, vector, x)
        return vector

    def any_lane(self, condition: Value) -> Value:
        return ~self.equal(self.lane_bits(condition), 0)

    def lane_bits(self, condition: Value) -> Value:
        """An integer with a bit for each lane, the first lowest."""
        bits = f"i{condition.lanes}"
        return self.change(
            "zext", self.pure(f"bitcast {condition} to {bits}", bits, condition, lanes=1), INT64
        )

    def count_bits(self, x: Value) -> Value:
        return self.instruction("llvm.ctpop.i64", INT64, 1, x)

    def lowest_bit(self, x: Value) -> Value:
        """The position of the lowest bit that is set, which one must be."""
        return self.instruction("llvm.cttz.i64", INT64, 1, x, self.value(True, BOOL))

    def lane_by_lane(self, function: Callable[..., Value], *numbers: Number) -> Value:
        operands = self.alike(*numbers)
        if (lanes := operands[0].lanes) == 1:
            return function(*operands)
        results = [function(*(self.shuffle(x, [lane]) for x in operands)) for lane in range(lanes)]
        return self.vector(results, results[0].kind)

"""Proves which axes of a region may be padded, so that a few programs serve calls of every size.

Axes that must have one size form a class, such as the batch or a sequence's length. A class is padded at
its end, and the program is told its true size. Most rules treat each position by itself. One that mixes
positions, as a sum or attention does, masks the padding. Each rule lists both kinds of axis, and any other is
pinned: the proof then starts again without that class, which keeps its exact size.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias, cast

from unflow import prims as p
from unflow.compiler.backends.interface import Region
from unflow.compiler.backends.xla.table import (
    RESULT,
    RULES,
    Place,
    is_list,
    no_axes,
    operands_of,
    static_operands,
)
from unflow.ir.sizes import Size, same
from unflow.ir.values import Apply, Block, Staged, Tensor, is_typed
from unflow.prims.shapes import Formula

Tags: TypeAlias = tuple[int | None, ...]
"""The class of each axis of a tensor or of a list's elements, or of each size that a tensor holds."""
_FINE_FROM = 32


def bucket(size: int) -> int:
    """The padded size: 1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192 and so on."""
    power = 1 << (size - 1).bit_length()
    return power * 3 // 4 if _FINE_FROM < size <= power * 3 // 4 else power


class Source(NamedTuple):
    """An axis of an input, or a size that a static input holds, which is a multiple of its class's size."""

    position: int
    at: int
    is_element: bool
    factor: int


@dataclass(frozen=True)
class Padding:
    """The classes of a region, the batch's first. By default there are none."""

    sources: Sequence[Sequence[Source]] = ()
    axes: Mapping[Staged, Tags] = field(default_factory=dict)

    def class_of(self, x: Tensor, axis: int) -> int | None:
        tags = self.axes.get(x) if type(x) is Staged else None
        return tags[axis] if tags else None


class _Pinned(Exception):
    def __init__(self, tags: Iterable[int | None]) -> None:
        self.tags = {tag for tag in tags if tag is not None}


def prove(region: Region, inputs: Sequence[Staged], statics: set[Staged]) -> Padding:
    """`inputs` are those of the region that its rules read, and `statics` the values that decide shapes."""
    candidates: dict[Hashable, list[Source]] = {}
    for position, x in enumerate(inputs):
        for at, size in enumerate(x.known or () if x in statics else x.shape):
            if isinstance(size, Size):
                name, factor = _named(size)
                candidates.setdefault(name, []).append(Source(position, at, x in statics, factor))
    batches = _batch_names(inputs[0].block) if inputs else set()

    def rank(name: Hashable) -> tuple[bool, int, int]:
        _, axis = min((source.is_element, source.at) for source in candidates[name])
        return name not in batches, axis, -len(candidates[name])

    classes = [candidates[name] for name in sorted(candidates, key=rank)]
    while classes:
        proof = _Proof(inputs, classes, statics)
        try:
            proof.follow(region.applies)
            return proof.padding()
        except _Pinned as pinned:
            roots = set(map(proof.root, pinned.tags))
            classes = [each for tag, each in enumerate(classes) if proof.root(tag) not in roots]
    return Padding()


def _named(size: Size) -> tuple[Hashable, int]:
    """What the size has in common with its multiples, and its own factor."""
    (symbols, factor), *others = size.terms.items()
    return (repr(size), 1) if others or factor < 1 else (symbols, factor)


def _batch_names(block: Block) -> set[Hashable]:
    """Those of the first axes of the program's inputs. A region may get them on any axis."""
    while block.parent:
        block = block.parent
    firsts = (size for x in block.params if is_typed(x) for size in x.shape[:1])
    return {_named(size)[0] for size in firsts if isinstance(size, Size)}


class _Proof:
    def __init__(self, inputs: Sequence[Staged], classes: list[list[Source]], statics: set[Staged]) -> None:
        self._classes, self._statics, self._parents = classes, statics, list(range(len(classes)))
        self.axes: dict[Staged, Tags] = {}
        self.elements: dict[Staged, Tags] = {}
        for tag, sources in enumerate(classes):
            for position, at, is_element, _ in sources:
                x = inputs[position]
                known, count = (self.elements, len(x.known or ())) if is_element else (self.axes, x.ndim)
                tags = known.get(x, (None,) * count)
                known[x] = (*tags[:at], tag, *tags[at + 1 :])

    def root(self, tag: int) -> int:
        while self._parents[tag] != tag:
            tag = self._parents[tag]
        return tag

    def padding(self) -> Padding:
        roots = sorted(set(map(self.root, self._parents)))
        numbers = {tag: roots.index(self.root(tag)) for tag in range(len(self._parents))}
        sources = [
            [source for tag, each in enumerate(self._classes) if numbers[tag] == number for source in each]
            for number in range(len(roots))
        ]
        axes = {x: tuple(None if t is None else numbers[t] for t in tags) for x, tags in self.axes.items()}
        return Padding(sources, axes)

    def follow(self, applies: Iterable[Apply]) -> None:
        for apply in applies:
            if apply.blocks:
                self._control(apply)
            else:
                self._step(apply)
            if not self._statics.isdisjoint(apply.outputs):
                self._state(apply)

    def _tags(self, x: Tensor, known: Mapping[Staged, Tags]) -> Tags:
        return known.get(x, ()) if type(x) is Staged else ()

    def _step(self, apply: Apply) -> None:
        rule, operands = RULES[apply.primitive], operands_of(apply)
        self._pin(tag for x in static_operands(apply) for tag in self._tags(x, self.axes))
        padded = {
            (at, axis): tag
            for at, x in enumerate(operands)
            for axis, tag in enumerate(self._tags(x, self.elements if at in rule.static else self.axes))
            if tag is not None
        }
        groups, results = rule.pads(apply) if padded or rule.takes_lists else (), dict[Place, int]()
        for group in groups:
            if members := [padded[place] for place in group if place in padded]:
                others = [place for place in group if place[0] >= 0 and place not in padded]
                if not all(at not in rule.static and self._broadcasts(operands[at], i) for at, i in others):
                    raise _Pinned(members)
                results |= dict.fromkeys((place for place in group if place[0] < 0), self._joined(members))
        listed = {place for group in groups for place in group}
        self._pin(tag for place, tag in padded.items() if place not in listed)
        for number, output in enumerate(apply.outputs):
            if not is_list(output):
                self.axes[output] = tuple(results.get((RESULT - number, axis)) for axis in range(output.ndim))
            elif rule.pads is not no_axes:  # Otherwise the list is new, and has no element yet.
                self.axes[output] = tuple(results.get((RESULT, axis)) for axis in range(len(groups)))

    def _broadcasts(self, x: Tensor, axis: int) -> bool:
        """Whether an axis that is not padded may stand beside padded ones. So may that of an empty list."""
        return x not in self.axes if is_list(x) else same(x.shape[axis], 1)

    def _pin(self, tags: Iterable[int | None]) -> None:
        if (pinned := _Pinned(tags)).tags:
            raise pinned

    def _joined(self, tags: Sequence[int]) -> int:
        first, *others = sorted(map(self.root, tags))
        for other in others:
            self._parents[other] = first
        return first

    def _state(self, apply: Apply) -> None:
        """A value that decides a shape is worked out from padded sizes, so it must be a multiple of one."""
        if apply.primitive is p.sizes:
            tags = tuple(self._multiple(formula, apply.operands) for formula in apply.params["formulas"])
            self.elements[apply.outputs[0]] = tags
        else:
            self._pin(
                tag
                for x in apply.operands
                for known in (self.axes, self.elements)
                for tag in self._tags(x, known)
            )

    def _multiple(self, formula: Formula, sources: Sequence[Tensor]) -> int | None:
        match formula:
            case int():
                return None
            case "axis" | "item" as kind, position, at:
                tags = self._tags(sources[position], self.axes if kind == "axis" else self.elements)
                return tags[at] if tags else None
        found = [tag for side in formula[1:] if (tag := self._multiple(side, sources)) is not None]
        self._pin(sorted(found)[1:] if formula[0] == "mul" else found)
        return found[0] if found else None

    def _control(self, apply: Apply) -> None:
        if apply.primitive is p.branch_p:
            for block in apply.blocks:
                self.follow(block.applies)
            self._merge(apply.outputs, [block.results for block in apply.blocks])
            return
        test, body = apply.blocks
        self._merge(test.params, [apply.operands])
        for _ in range(1 + any(x.dtype.hasobject for x in test.params)):  # A round shows what a list holds.
            self.follow([*test.applies, *body.applies])
            self._merge(test.params, [test.params, body.results])
        self._merge(apply.outputs, [test.params])

    def _merge(self, targets: Sequence[Staged], sides: Sequence[Sequence[Tensor]]) -> None:
        """Each target is any one of some values, which must be padded alike."""
        for target, *values in zip(targets, *sides, strict=True):
            known = [self._tags(x, self.axes) for x in values if not is_list(x) or x in self.axes]
            columns = list(itertools.zip_longest(*known))
            self._pin(tag for column in columns if None in column for tag in column)
            if known:
                self.axes[target] = tuple(
                    None if None in each else self._joined(cast(Any, each)) for each in columns
                )

"""A region, and its program for one set of padded shapes."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from unflow.compiler.backends.interface import Region
from unflow.compiler.backends.sharing import Shared
from unflow.compiler.backends.xla import compiling
from unflow.compiler.backends.xla.devices import Device
from unflow.compiler.backends.xla.lowering import MOST_ROUNDS, Lowering
from unflow.compiler.backends.xla.padding import Padding, prove
from unflow.compiler.backends.xla.table import Value, operands_of, read_for, static_operands
from unflow.compiler.backends.xla.transfers import Parcels
from unflow.dtypes import Array, int32, int64
from unflow.ir.values import Staged, steps_of

_DONE, _FAILED, _TOO_LONG = range(3)


class Outline:
    """What all the programs of a region have in common."""

    def __init__(self, region: Region, device: Device) -> None:
        self.region, self.device = region, device
        applies = steps_of(region.applies)
        read = [x for apply in applies for x in operands_of(apply)]
        read += [x for apply in applies for block in apply.blocks for x in block.results]
        used = {x for x in read if type(x) is Staged}
        self.positions = [at for at, x in enumerate(region.inputs) if x in used]
        """Of the inputs that the device needs. The others are only shown in the messages of checks."""
        self.inputs = [region.inputs[at] for at in self.positions]
        self.statics: set[Staged] = set()
        """The values that decide shapes."""
        own, wanted = set(applies), [x for apply in applies for x in static_operands(apply)]
        while wanted:
            if type(x := wanted.pop()) is Staged and x not in self.statics:
                self.statics.add(x)
                wanted += read_for(x.producer) if x.producer in own else ()
        self.stated = [at for at, x in enumerate(self.inputs) if x in self.statics]
        self.padding = prove(region, self.inputs, self.statics)


class Shapes(NamedTuple):
    """What a program is compiled for."""

    inputs: tuple[tuple[int, ...], ...]
    stated: tuple[tuple[int, tuple[Any, ...]], ...]
    """The position and the elements of each input that decides shapes."""
    buckets: tuple[int, ...] = ()
    """The padded size of each class of axes. With none, nothing is padded."""

    def sizes_in(self, padding: Padding) -> tuple[int, ...]:
        """The size of each class, or none if the axes of one differ, as where some broadcast."""
        stated, sizes = dict(self.stated), []
        for sources in padding.sources:
            found = {(stated if s.is_element else self.inputs)[s.position][s.at] / s.factor for s in sources}
            if len(found) > 1 or (size := found.pop()) < 1 or size % 1:
                return ()
            sizes.append(int(size))
        return tuple(sizes)

    def padded_to(self, buckets: tuple[int, ...], padding: Padding) -> Shapes:
        inputs, stated = list(map(list, self.inputs)), {at: list(each) for at, each in self.stated}
        for size, sources in zip(buckets, padding.sources):
            for s in sources:
                (stated if s.is_element else inputs)[s.position][s.at] = size * s.factor
        return Shapes(
            tuple(map(tuple, inputs)), tuple((at, tuple(each)) for at, each in stated.items()), buckets
        )


class Program:
    """Making one traces the region, which raises if the shapes do not fit. `compile` then finishes it."""

    def __init__(
        self, outline: Outline, shapes: Shapes, weights: Mapping[Hashable, jax.Array], device: Any
    ) -> None:
        self._outline, self._shapes, self._device = outline, shapes, device
        self._keys, self._weights = list(weights), list(weights.values())
        self._padding = outline.padding if shapes.buckets else Padding()
        tensors = [jax.ShapeDtypeStruct(shape, x.dtype) for x, shape in zip(outline.inputs, shapes.inputs)]
        # Where they travel alone and no rule asks for them, JAX does not send the true sizes.
        self._sent = Parcels([*tensors, jax.ShapeDtypeStruct((max(len(shapes.buckets), 1),), int64)])
        self._lowered = compiling.traced(self._compute, [*self._weights, *self._sent.types], device)

    def _compute(self, *arguments: Value) -> list[Value]:
        outline, shapes, count = self._outline, self._shapes, len(self._keys)
        *inputs, true_sizes = self._sent.separated(arguments[count:])
        g = Lowering(
            outline.region,
            outline.statics,
            self._padding,
            list(zip(shapes.buckets, true_sizes)),
            dict(zip(self._keys, arguments)),
            lax.Precision.HIGH if outline.device.allows_tf32 else lax.Precision.HIGHEST,
        )
        g.values.update(zip(outline.inputs, inputs))
        for at, elements in shapes.stated:
            x = outline.inputs[at]
            g.stated[x] = np.array(elements, x.dtype).reshape(shapes.inputs[at])
        g.run(outline.region.applies)
        results = list(map(g.read, outline.region.outputs))
        self._has_status = g.can_fail
        if self._has_status:
            status = jnp.where(g.state.rounds > MOST_ROUNDS, _TOO_LONG, jnp.where(g.state.ok, _DONE, _FAILED))
            results.append(status.astype(int32))
        self._received = Parcels(results)
        return self._received.joined(results)

    def compile(self, shared: Shared) -> None:
        self._compiled = compiling.compiled(self._lowered, self._device, shared)
        del self._lowered

    def run(self, inputs: Sequence[Array], sizes: tuple[int, ...]) -> Any:
        """As an `Executable`, for the inputs that the outline lists and the true sizes of their classes."""
        parcels = self._sent.pack([*inputs, np.array(sizes or (0,), int64)])
        with jax.enable_x64(True), jax.transfer_guard("allow"):
            results = self._received.unpack(self._compiled(*self._weights, *parcels))
        if self._has_status and (status := results.pop()) != _DONE:
            return None if status == _FAILED else NotImplemented
        outputs = self._outline.region.outputs
        if sizes != self._shapes.buckets:
            results = [x[self._true_part(output, x.shape, sizes)] for output, x in zip(outputs, results)]
        return [np.array(x, output.dtype, order="C") for output, x in zip(outputs, results)]

    def _true_part(self, output: Staged, shape: tuple[int, ...], sizes: tuple[int, ...]) -> Any:
        tags, buckets = self._padding.axes[output], self._shapes.buckets
        return *(
            slice(n if tag is None else n // buckets[tag] * sizes[tag]) for n, tag in zip(shape, tags)
        ), ...

"""LSTM and GRU layers on several threads.

Where the recurrent weights fit one core's cache, each thread takes its own rows through all of time.
Otherwise each keeps its own units' weights in its cache, and the threads meet at every step.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from unflow.compiler.backends.llvm.ir import Number
from unflow.compiler.backends.llvm.rules.recurrent import TALLEST_GROUP, Layer, Recall, Values, add_rules
from unflow.compiler.backends.llvm.tensors import Buffer, LazyTensor
from unflow.compiler.backends.llvm.tiled.kernels import row_kernel
from unflow.compiler.backends.llvm.tiled.machine import TiledMachine, Weights
from unflow.compiler.backends.llvm.tiled.multiplying import multiply_block
from unflow.compiler.backends.llvm.tiled.packing import Rows, pack_constant
from unflow.compiler.backends.llvm.tiled.rules.products import product
from unflow.compiler.backends.llvm.tiled.rules.table import RULES
from unflow.dtypes import Array
from unflow.ir.values import Apply

_MOST_WEIGHTS_A_THREAD = 2**17


class TiledLayer(Layer):
    m: TiledMachine
    _thread: Number

    @property
    def _shares_units(self) -> bool:
        return self.r.size > _MOST_WEIGHTS_A_THREAD

    def project(self, x: LazyTensor, w: Array, bias: Array) -> LazyTensor:
        return product(self.m, x, Weights(self.m, w), self.m.constant(bias))

    def groups(self) -> Iterator[tuple[Number, Number]]:
        if self._shares_units:
            yield from super().groups()
            return
        count = self.group_count(self.m.threads)
        for thread, group in self.m.tasks(count):
            yield self.take_group(thread, group, count)

    def group_count(self, threads: Number) -> Number:
        return self.m.smaller(self.m.ceiling(self.batch, TALLEST_GROUP * threads) * threads, self.batch)

    def take_group(self, thread: Number, group: Number, count: Number) -> tuple[Number, Number]:
        """Go on as this thread. It gives the first row and the number of rows of one of so many groups."""
        self._thread, (top, end) = thread, self.m.part_of(self.batch, count, group)
        return top, end - top

    def _panels(self, count: int) -> Iterator[tuple[Number, Number, Number]]:
        """Each task's thread, and its range of panels."""
        if not self._shares_units:
            yield self._thread, 0, count
            return
        parts = self.m.smaller(self.m.threads, count)
        for thread, part in self.m.tasks(parts):
            yield thread, *self.m.part_of(count, parts, part)

    def recall(self, gates: range) -> Recall:
        m, units = self.m, self.units
        by_gate = self.r.reshape(-1, units, units)[gates.start : gates.stop].transpose(0, 2, 1)
        right = pack_constant(m, by_gate, units, "matrices", lambda array: array)
        shape = [TALLEST_GROUP + right.tile.rows, right.tile.width]
        rooms = m.for_each_thread(len(gates) * (size := shape[0] * shape[1]))
        lanes = right.tile.width & -right.tile.width  # The gates' long formulas gain by several registers.

        def multiply(states: Buffer, time: Number) -> Iterator[tuple[Number, Number, Values]]:
            left = Rows(states.address, units, states.shape[0], units)
            for thread, first, last in self._panels(right.count):
                sums = [rooms(thread).part(gate * size, shape) for gate in range(len(gates))]
                for at in m.count(last, first):
                    # Every second step goes backwards, and so starts on weights that are still in the cache.
                    panel = m.select(m.equal(time & 1, 0), at, first + last - 1 - at)
                    with m.when(is_row := m.equal(m.value(left.count), 1)):
                        weights = right.address(0, panel), right.count * right.panel_size, len(gates), units
                        m.call(row_kernel(right.tile), sums[0].address, size, left.address, *weights, 0)
                    with m.when(~is_row):
                        for gate, out in enumerate(sums):
                            multiply_block(m, out, left, right, gate, (panel, panel + 1), prefetches=False)
                    start = panel * right.tile.width
                    for row in m.count(left.count):
                        for unit in m.columns(start, start + right.tile.width, units, lanes):
                            yield row, unit, [out[row, unit + -start] for out in sums]

        return multiply


def runs_on_own_rows(layer: Apply) -> bool:
    return layer.operands[3].size <= _MOST_WEIGHTS_A_THREAD


def side_by_side(
    m: TiledMachine, twins: Sequence[Apply], operands: Sequence[Sequence[LazyTensor]]
) -> list[list[LazyTensor]]:
    """Two independent layers, each on half of the threads. So even one row keeps two of them busy."""
    layers = [TiledLayer(m, layer.primitive, own, layer.params) for layer, own in zip(twins, operands)]
    counts = [layer.group_count(m.ceiling(m.threads, 2)) for layer in layers]
    for thread, task in m.tasks(sum(counts)):
        for layer, count, first in zip(layers, counts, (0, counts[0])):
            with m.when(m.within(task - first, count)):
                layer.run_group(*layer.take_group(thread, task - first, count))
    return [layer.results for layer in layers]


add_rules(RULES, TiledLayer)

"""What a back end is, and the regions of a program that it is given."""

from __future__ import annotations

import abc
import collections
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeAlias, cast

from unflow.compiler.backends import costs
from unflow.compiler.backends.scheduling import alternate
from unflow.compiler.backends.sharing import Shared
from unflow.dtypes import Array, DType
from unflow.ir.structure import structure_of
from unflow.ir.trace import Pass, Rule
from unflow.ir.values import Apply, Block, Staged, steps_of

Executable: TypeAlias = Callable[..., Any]
"""A compiled region: a function from its inputs to a sequence of its outputs, which are new arrays.

It raises nothing, and where it gives no answer it has changed nothing. It returns None where a check is false
or a kernel fails, and NumPy then gives the error. It returns NotImplemented for a call that is beyond its
stated limits, and the region's next back end then takes the call. Only one with loops raises, as for a
deadline or an interrupt, and one whose device fails.
"""


@dataclass(frozen=True, eq=False)
class Region:
    """Operations that are compiled together. Its back ends are tried in order, and NumPy comes last."""

    applies: list[Apply]
    inputs: list[Staged]
    outputs: list[Staged]
    backends: tuple[Backend, ...]
    least_input: int = 0
    """The first back end is tried, and compiles, only for inputs of at least this many elements in all."""
    borrowed: frozenset[Staged] = frozenset()
    """Inputs that can steer accesses to memory, and that another thread may change during the call."""
    precision: str = ""
    narrow_layers: frozenset[Apply] = frozenset()
    """The operations, those in its loops too, that its first back end computes in that `precision`."""

    @property
    def structure(self) -> Hashable:
        """A key that is equal for regions that can share their code."""
        borrowed = tuple(x in self.borrowed for x in self.inputs)
        narrow = self.narrow_layers and tuple(x in self.narrow_layers for x in steps_of(self.applies))
        return structure_of(self.inputs, self.applies, self.outputs), borrowed, narrow

    @property
    def is_heavy(self) -> bool:
        return any(apply.primitive.heavy for apply in self.applies)

    @property
    def weights(self) -> list[Array]:
        """The constants of its products and convolutions."""
        heavy = [apply for apply in steps_of(self.applies) if apply.primitive.heavy]
        return list({id(x): x for apply in heavy for x in apply.operands if type(x) is not Staged}.values())

    @property
    def weight_count(self) -> int:
        return sum(x.size for x in self.weights)


Step: TypeAlias = Apply | Region
"""An operation outside any region runs by its NumPy rule."""
Steps: TypeAlias = dict[Block, list[Step]]


class Uses:
    """Who needs each value of a block: its operations, or, for the `exported` ones, what follows it."""

    def __init__(self, block: Block, exported: set[Staged]) -> None:
        self.block, self.exported = block, exported
        self.users: dict[Staged, list[Apply]] = collections.defaultdict(list)
        for apply in block.applies:
            for value in apply.inputs():
                self.users[value].append(apply)

    def leaves(self, value: Staged, applies: set[Apply]) -> bool:
        """Whether anything but these operations needs the value."""
        return value in self.exported or not applies.issuperset(self.users[value])

    def region(self, applies: list[Apply], *backends: Backend) -> Region:
        inside = set(applies)
        inputs = {x: None for apply in applies for x in apply.inputs() if x.producer not in inside}
        # What has an effect is an output too, or a back end would not compute it.
        outputs = [x for apply in applies for x in apply.outputs if apply.effect or self.leaves(x, inside)]
        return Region(applies, list(inputs), outputs, backends)


class Context(NamedTuple):
    """What a back end knows of the plan for which it compiles."""

    block: Block
    threads: int
    shared: Shared
    is_stand_in: bool = False
    """Whether the region will soon run on another back end, so that memory and start-up count for most."""


class KernelTime(NamedTuple):
    """One kernel of a profiled region."""

    apply: Apply
    name: str
    place: str
    seconds: float
    """Only its proportion to the others' counts."""
    outputs: list[tuple[DType, tuple[int, ...]]] | None = None
    """None where they are those of the operation's NumPy rule."""


class Backend(abc.ABC):
    """Something that runs regions. Only `supports` and `compile` have no default.

    With `everywhere`, it takes all that it supports, also where that gains nothing. Tests use that.
    """

    name: ClassVar[str]
    cost: ClassVar[costs.Cost] = costs.NUMPY
    """How long its regions take, by which it and the back ends after it decide what they gain on."""
    compiles_slowly: ClassVar[bool] = False
    """Whether it compiles off the calling thread, and only for a region in which much time is spent."""
    uses_threads: ClassVar[bool] = False
    """Whether what it compiles for several threads runs on them."""
    copies_borrowed: ClassVar[bool] = False
    """Whether it guards itself against changes to a region's borrowed inputs. Otherwise it gets copies."""
    copies_weights: ClassVar[bool] = False
    """Whether each region that it compiles holds its own copy of its weights."""
    is_device: ClassVar[bool] = False
    """Whether the user has chosen it. No back end goes before it, and threads do not cut its regions up."""
    replaces: ClassVar[Mapping[Any, Any]] = {}
    """General rules and passes that do not suit it, each with the one to use instead, or None."""
    rules: ClassVar[Sequence[Rule]] = ()
    passes: ClassVar[Sequence[Pass]] = ()
    """Rewrites that make a program suit it. They apply wherever it is in use.

    Its rules come after the general ones, and its passes before those that arrange the work.
    Other back ends run the same program. So a trick that only its own kernels gain by goes in its lowering.
    """

    def __init__(self, *, everywhere: bool = False) -> None:
        self.everywhere = everywhere

    @abc.abstractmethod
    def supports(self, apply: Apply) -> bool:
        """Whether it has a rule that serves for this operation."""

    @abc.abstractmethod
    def compile(self, region: Region, context: Context) -> Executable: ...

    def prepare(self, executable: Executable) -> None:  # noqa: B027
        """Do now what one of its executables would otherwise do in its first calls."""

    def narrows(self, apply: Apply, precision: str) -> bool:
        """Whether it has kernels for this operation in a narrower type. See `precision`."""
        return False

    def seconds_saved(self, apply: Apply, precision: str, operands: Sequence[Array], result: Array) -> float:
        """An estimate of what one run of a layer that it `narrows` gains. By default that is half."""
        return costs.work_of(apply, operands, result) / self.cost.rate / 2

    def place(self, steps: Steps, uses: Mapping[Block, Uses]) -> Steps:
        """The steps, with regions of its own wherever it gains. It is shown what earlier back ends took."""
        placed: Steps = {block: [] for block in steps}
        for block, listed in steps.items():
            for is_free, group in itertools.groupby(listed, lambda step: isinstance(step, Apply)):
                run = list(group)
                placed[block] += self.claim(cast(list[Apply], run), uses[block]) if is_free else run
        return placed

    def claim(self, applies: list[Apply], uses: Uses) -> list[Step]:
        """Steps for a run of operations that no back end has taken. By default it takes all that it can."""
        steps: list[Step] = []
        for is_supported, run in alternate(applies, set(filter(self.supports, applies))):
            steps += [uses.region(run, self)] if is_supported else run
        return steps

    def profile(self, region: Region, context: Context, inputs: Sequence[Array]) -> list[KernelTime] | None:
        """Its kernels' times for these inputs, or None if it does not answer them."""
        if (results := self.compile(region, context)(*inputs)) is None or results is NotImplemented:
            return None
        return [KernelTime(region.applies[-1], "region", self.name, 1)]

"""A model's graph with its state, and the entries that have been made for it."""

from __future__ import annotations

import difflib
import functools
import math
import operator
import os
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from unflow import dtypes
from unflow._process import blas, gate
from unflow._process.gc_tuning import infrequent_gc
from unflow.compiler.backends.xla import devices
from unflow.compiler.frontend.arity import most_outputs
from unflow.compiler.pipeline import NAMES, ModelEvaluator
from unflow.compiler.plan import COMPILER, RECURRING_SHAPES, REWRITES, Options, backends_for
from unflow.errors import Error, InputError
from unflow.formats import ModelFiles
from unflow.graph.custom_gradients import read_custom_gradients
from unflow.graph.nodes import Graph, Library, Port, parse_port
from unflow.graph.pruning import PLACEHOLDERS, reached
from unflow.graph.signature_defs import declared, read_signatures
from unflow.ir.resources import Store
from unflow.ir.values import type_of
from unflow.model.compilation import Compilation
from unflow.model.conversion import flatten
from unflow.model.entry import Entry, Feed
from unflow.model.object_graph import serialized_objects
from unflow.model.output_types import fill_in_output_types
from unflow.model.ranking import RankingEntry
from unflow.model.restoring import Allocate, restore
from unflow.model.shared_inputs import SharedInputs
from unflow.model.variants import Variant
from unflow.signatures import DEFAULT_SIGNATURE, Signature, TensorSpec, unshareable

if TYPE_CHECKING:
    from unflow.model.functions.catalog import SavedFunctions
    from unflow.model.functions.traces import Function

_MOST_NAMED = 30
MOST_ENTRIES = 64
"""How many combinations of feeds and fetches stay compiled. The oldest makes room."""


@dataclass(slots=True)
class Predictor:
    """A signature with some of its outputs, and the entry that computes them."""

    signature: Signature
    entry: RankingEntry
    pick: Callable[[Mapping[str, Any]], Sequence[Any]]
    """Takes the values out of the inputs in the entry's order."""
    shared: SharedInputs | None
    """Calls the entry, if some of the signature's inputs may come as one row."""
    outputs: dict[str, TensorSpec]
    all_dense: bool
    function: Function | None
    """The saved function of which the signature is one trace. A call's inputs may need another."""


class LoadedGraph:
    """What lies behind a `Model`. unflow's own modules use it, and it is no part of the public API."""

    def __init__(
        self,
        files: ModelFiles,
        options: Options,
        allocate: Allocate | None,
        shared: Sequence[str],
        ops: Sequence[Any],
        *,
        pages: bool = False,
    ) -> None:
        graph_def = files.meta_graph.graph_def
        self.path = files.origin
        self._unpacked = files.unpacked  # A call may read an asset.
        self._producer = graph_def.versions.producer
        self.graph = Graph(graph_def.node)
        self.evaluator = ModelEvaluator(
            Library(graph_def, files.meta_graph.meta_info_def.tensorflow_version), Store(files.folder)
        )
        self.evaluator.library.custom_gradients = read_custom_gradients(files.meta_graph)
        self.ops = tuple(ops)
        """Where the ops of this model alone come from."""
        if ops:
            from unflow.ops.framework.custom import ops_of

            self.evaluator.library.custom_ops = ops_of(ops)
        disabled = known_switches(os.environ.get("UNFLOW_DISABLE", "").replace(",", " ").split())
        options = options._replace(disabled=options.disabled | disabled)
        devices.require(options.device)
        self.compilation = compilation = Compilation(self.evaluator.store, options)
        self.evaluator.options = lambda: compilation.options
        self.signature_defs = dict(files.meta_graph.signature_def)
        """The SignatureDef messages, as stored."""
        self.signatures = read_signatures(files.meta_graph, self.graph)
        self.meta_graph, self.checkpoint_objects = files.meta_graph, serialized_objects(files)
        if not self.signatures and self.has_functions and (default := self.functions.default()):
            self.signatures[DEFAULT_SIGNATURE] = default
        for name in shared:
            if reason := unshareable(name, self.signatures):
                raise InputError(reason)
        self.shared = tuple(shared)
        """The names of the inputs that may come as one row. They hold for predictors that are made later."""
        with blas.Limit(options.threads):
            self.blockers = restore(files, self.graph, self.evaluator, allocate, pages=pages)
            if files.kind == "keras":
                self._find_output_types(files)
        self.predictors: dict[Any, Predictor] = {}
        self._remembering = gate.Lock()
        self.entries: dict[Any, Entry] = {}
        self.callers: dict[Any, Any] = {}
        """As `predictors`, for tables."""

    def _find_output_types(self, files: ModelFiles) -> None:
        for name, signature in self.signatures.items():
            entry = self.entry(f"signature {name!r}", signature.inputs, signature.outputs)
            fill_in_output_types(self.signature_defs[name], entry)
        self.signatures = read_signatures(files.meta_graph, self.graph)

    @property
    def has_functions(self) -> bool:
        return bool(self.meta_graph.object_graph_def.concrete_functions)

    @functools.cached_property
    def functions(self) -> SavedFunctions:
        from unflow.model.functions.catalog import SavedFunctions

        made = SavedFunctions(self.meta_graph, self.checkpoint_objects, self.graph, self.evaluator.library)
        return vars(self).setdefault("functions", made)  # Threads that come at once must share its lock.

    def offers(self, name: str | None) -> bool:
        """Whether a call that gives this name goes to a signature or a saved function, and not to tensors."""
        return bool(self.signatures or (name and self.has_functions and name in self.functions))

    def signature(self, name: str) -> Signature:
        """The signature of that name, or else the saved function."""
        if found := self.signatures.get(name) or self.functions.get(name):
            return found
        kinds = {"": list(self.signatures), "the saved functions ": self.functions.listed}
        present = " and ".join(f"{kind}{_shortened(names)}" for kind, names in kinds.items() if names)
        hint = (
            f"it has {present}"
            if present
            else "call model.run with tensor names, which `unflow inspect` suggests"
        )
        raise InputError(f"the model has no signature {name!r}: {hint}")

    def function_behind(self, name: str) -> Function | None:
        """The saved function that a name calls, or None for a signature."""
        if name in self.signature_defs:
            return None
        return self.functions.function("__call__" if name in self.signatures else name)

    def spec(self, tensor: str) -> TensorSpec:
        port = self.port(tensor)
        spec = declared(TensorSpec(str(port), 0, None), self.graph, self._producer)
        if spec.datatype:
            return spec
        sources = [node.name for node in reached(self.graph, [port], []) if node.op in PLACEHOLDERS]
        entry = self.entry_for_tensors(
            "the call", [(name, self.spec(name)) for name in sources if name != port.node], [tensor], []
        )
        dtype, shape, _ = type_of(entry.stage(entry.declared()).block.results[0])
        sizes = None if shape is None else tuple(size if type(size) is int else None for size in shape)
        return TensorSpec(spec.tensor, 0 if dtype is None else dtypes.to_datatype(dtype), sizes)

    def variants(self) -> list[Variant]:
        entries: list[Entry] = [
            entry for each in list(self.predictors.values()) for entry in each.entry.family
        ]
        entries += list(self.entries.values())
        entries += [entry for each in list(self.callers.values()) for entry in each.entries]
        return [variant for entry in entries for variant in list(entry.variants.values())]

    def predictor(self, key: str | tuple[str, ...]) -> Predictor:
        """For a signature's name, or a tuple of that and the names of outputs."""
        if known := self.predictors.get(key):
            return known
        name, *wanted = key if isinstance(key, tuple) else (key,)
        signature = self.signature(name)
        for output in wanted:
            if output not in signature.outputs:
                raise InputError(
                    f"signature {name!r} has no output {output!r}: it has {list(signature.outputs)}"
                )
        outputs = {output: signature.outputs[output] for output in wanted or signature.outputs}
        entry = RankingEntry(self.entry(f"signature {name!r}", signature.inputs, outputs, signature.targets))
        names = set(self.shared).intersection(signature.inputs)
        shared = SharedInputs(entry, signature.inputs, names) if names else None
        all_dense = not any(spec.components for spec in outputs.values())
        function = self.function_behind(name)
        predictor = Predictor(signature, entry, _picker(signature), shared, outputs, all_dense, function)
        return self.remember(self.predictors, key, predictor)

    def fitted(self, usual: Predictor, key: str | tuple[str, ...], inputs: Any) -> tuple[Predictor, Any]:
        """The predictor of the saved function's trace that fits the inputs, and the inputs by its names."""
        assert usual.function is not None
        trace, inputs = usual.function.choose(inputs)
        if trace is usual.function.typical:
            return usual, inputs
        name = f"{usual.function.name}#{trace.number}"
        return self.predictor(name if isinstance(key, str) else (name, *key[1:])), inputs

    def entry(
        self,
        what: str,
        inputs: Mapping[str, TensorSpec],
        outputs: Mapping[str, TensorSpec],
        targets: Sequence[str] = (),
    ) -> Entry:
        """A call with plans of its own, from a list of dense tensors to another."""
        feeds = [(alias, part) for alias, spec in inputs.items() for part in spec.components or [spec]]
        fetches = [part.tensor for spec in outputs.values() for part in spec.components or [spec]]
        return self.entry_for_tensors(what, feeds, fetches, targets)

    @gate.entered()
    @infrequent_gc()
    def entry_for_tensors(
        self,
        what: str,
        specs: Iterable[tuple[str, TensorSpec]],
        fetches: Iterable[str],
        targets: Sequence[str],
    ) -> Entry:
        feeds = [Feed(name, self.port(spec.tensor), spec.dtype, spec.shape) for name, spec in specs]
        schedule = self.evaluator.schedule(
            self.graph, list(map(self.port, fetches)), targets, [feed.port for feed in feeds]
        )
        return Entry(what, feeds, schedule, self.evaluator, self.compilation, self.blockers)

    def port(self, tensor: str) -> Port:
        require_name(tensor, "a tensor")
        try:
            port = parse_port(tensor)
        except Error as error:
            raise InputError(str(error)) from None
        if port.node not in self.graph:
            raise InputError(f"the graph has no node {port.node!r}")
        # A feed for it would be passed over, or given back as if the graph had made it.
        own = self.evaluator.library.custom_ops
        if port.position and port.position >= (most_outputs(self.graph[port.node], own) or math.inf):
            op = self.graph[port.node].op
            raise InputError(f"there is no tensor {tensor!r}: this {op} has no output {port.position}")
        return port

    def remember(self, cache: dict[Any, Any], key: Any, value: Any) -> Any:
        with self._remembering:
            combinations = [old for old in cache if isinstance(old, tuple)]  # Whole signatures always stay.
            if len(combinations) >= MOST_ENTRIES:
                del cache[combinations[0]]
            return cache.setdefault(key, value)


def _shortened(names: list[str]) -> str:
    return str(names) if len(names) <= _MOST_NAMED else f"{names[:_MOST_NAMED]} and more"


def known_switches(names: Sequence[str]) -> frozenset[str]:
    """The names, if each is that of something that can be switched off."""
    known = [*NAMES, *(each.name for each in backends_for(Options())), COMPILER, RECURRING_SHAPES, REWRITES]
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(str(name), known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"the names are {', '.join(sorted(known))}"
            raise InputError(f"{name!r} cannot be switched off (by `disable` or UNFLOW_DISABLE): {hint}")
    return frozenset(names)


def require_name(name: Any, of: str) -> None:
    if not isinstance(name, str):
        raise InputError(f"{of}'s name must be a str, not {type(name).__name__}")


def as_names(names: Iterable[str]) -> tuple[str, ...]:
    """One name or several, as the key of a cache."""
    try:
        key = (names,) if isinstance(names, str) else tuple(names)
        hash(key)
    except TypeError:
        raise InputError(f"expected a name or a flat list of names, not {reprlib.repr(names)}") from None
    return key


def _picker(signature: Signature) -> Callable[[Mapping[str, Any]], Sequence[Any]]:
    specs = signature.inputs
    if any(spec.components for spec in specs.values()):
        return lambda inputs: [
            part
            for name, spec in specs.items()
            for part in (flatten(name, inputs[name], spec) if spec.components else [inputs[name]])
        ]
    if len(specs) == 1:
        [only] = specs
        return lambda inputs: (inputs[only],)
    return operator.itemgetter(*specs) if specs else lambda inputs: ()

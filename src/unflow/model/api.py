"""`load` and `Model`."""

from __future__ import annotations

import difflib
import numbers
import os
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from unflow import dtypes
from unflow._process import gate, plugins
from unflow._process.cpus import available_cpus
from unflow._process.gc_tuning import infrequent_gc
from unflow.compiler.backends.fallbacks import Fallbacks
from unflow.compiler.backends.narrow_tables import narrow_table_bytes
from unflow.compiler.backends.xla import devices
from unflow.compiler.plan import Options
from unflow.compiler.plan.printing import format_block
from unflow.dtypes import Array
from unflow.errors import InputError
from unflow.formats import ModelFiles, open_model
from unflow.ir.values import is_staged
from unflow.model.compilation import stated_shapes
from unflow.model.conversion import assemble
from unflow.model.loaded import LoadedGraph, Predictor, as_names, known_switches, require_name
from unflow.model.precision.goal import CalibrationSet, Goal, goal_for
from unflow.model.restoring import Allocate
from unflow.signatures import DEFAULT_SIGNATURE, Signature, TensorSpec

if TYPE_CHECKING:
    from unflow.model.precision.report import Calibration
    from unflow.model.requests.reading import Requests

_NO_TARGETS = ()


@gate.entered()
@infrequent_gc()
def load(
    path: str | os.PathLike[str],
    tags: str | Iterable[str] | None = None,
    threads: int | None = None,
    *,
    allocate: Allocate | None = None,
    disable: str | Iterable[str] = (),
    shared: str | Iterable[str] = (),
    ops: Any = (),
    device: str | None = None,
    precision: str | None = None,
    calibration: Requests | CalibrationSet | None = None,
    tolerance: float | None = None,
) -> Model:
    """Open a SavedModel, the highest of a folder of versions, a `.pb`, a `.pbtxt` or a `.meta`.

    `tags` picks a SavedModel's meta graph. `threads` bounds the threads of one call; the default is
    the cores that the process may use. `allocate(name, array)` may move each weight to other memory.
    `disable` names rewrites and back ends to switch off, beside those that UNFLOW_DISABLE names.
    `shared` names inputs that `predict` also takes as one row, which stands for each row of the others.
    `ops` are custom ops for this model alone: functions, a dict of those by name, or plugins.
    `device` is "cpu", "cuda", "cuda:1" or "xla:cpu"; the default is UNFLOW_DEVICE, or else the CPU.
    `precision`, "int8" or "bfloat16", makes layers and tables narrow, as far as each output's error on the
    `calibration` requests stays within `tolerance`. `Model.calibration` then tells the outcome.
    """
    if not isinstance(path, str | os.PathLike) or not isinstance(os.fspath(path), str):
        raise InputError(f"a model's path must be a str or a Path, not {reprlib.repr(path)}")
    if not (tags is None or isinstance(tags, str)):
        tags = as_names(tags)
        for tag in tags:
            require_name(tag, "a tag")
    if not (allocate is None or callable(allocate)):
        raise InputError(f"allocate must be a function, not {reprlib.repr(allocate)}")
    options = Options(threads=_thread_count(threads), disabled=known_switches(as_names(disable)))
    options = options._replace(device=devices.chosen(device))
    shared = as_names(shared)
    for name in shared:
        require_name(name, "a shared input")
    goal = goal_for(precision, calibration, tolerance)
    return Model(open_model(path, tags), options, allocate, shared, plugins.listed(ops), goal)


def _thread_count(threads: Any) -> int:
    if threads is None:
        return available_cpus()
    if not isinstance(threads, numbers.Integral):
        raise InputError(f"threads must be a whole number, not {reprlib.repr(threads)}")
    if threads < 1:
        raise InputError(f"threads must be at least 1, not {threads}")
    return int(threads)


class Model:
    """A loaded model. It may be called from many threads, and no longer depends on its files."""

    @gate.entered()
    def __init__(
        self,
        files: ModelFiles,
        options: Options,
        allocate: Allocate | None = None,
        shared: Sequence[str] = (),
        ops: Sequence[Any] = (),
        goal: Goal | None = None,
    ) -> None:
        devices.require_precision(options.device, goal and goal.precision)
        self.loaded = loaded = LoadedGraph(files, options, allocate, shared, ops, pages=goal is not None)
        self.path, self.signatures, self.compilation = loaded.path, loaded.signatures, loaded.compilation
        self.signature_defs = loaded.signature_defs
        self._predictors, self._entries = loaded.predictors, loaded.entries
        self.calibration: Calibration | None = None
        """If a precision was asked for: which layers have it, and what that costs each output."""
        if goal:
            from unflow.model.precision.guard import calibrate

            self.calibration = calibrate(loaded, goal)

    def __repr__(self) -> str:
        return f"<unflow.Model {str(self.path)!r}, signatures {list(self.signatures)}>"

    @property
    def functions(self) -> Mapping[str, Signature]:
        """The `tf.function`s that were saved with the model, by path. `predict` takes these names too."""
        return self.loaded.functions

    def predict(
        self,
        inputs: Mapping[str, Any] | Any,
        signature: str = DEFAULT_SIGNATURE,
        outputs: Iterable[str] | None = None,
    ) -> dict[str, Any]:
        """Call a signature or a saved function on a dict, or on a pandas or Arrow table.

        `outputs` names those to compute.
        """
        if type(signature) is not str:
            require_name(signature, "a signature")
        if type(inputs) is not dict and hasattr(inputs, "__arrow_c_stream__"):
            with gate.entered():
                from unflow.model.arrow import caller, tables

                return tables.predict(caller.caller_for(self.loaded, signature, outputs), inputs)
        key = signature if outputs is None else (signature, *as_names(outputs))
        predictor = self._predictors.get(key) or self.loaded.predictor(key)
        if predictor.function:
            predictor, inputs = self.loaded.fitted(predictor, key, inputs)
        try:
            if len(inputs) != len(predictor.signature.inputs):
                raise KeyError
            values = predictor.pick(inputs)
        except (KeyError, TypeError, IndexError):
            values = predictor.pick(_completed(inputs, predictor.signature))
        results = (predictor.shared or predictor.entry).call(values)
        if predictor.all_dense:
            return dict(zip(predictor.outputs, results))
        arrays = iter(results)
        return {name: assemble(arrays, spec) for name, spec in predictor.outputs.items()}

    def run(
        self, fetches: Iterable[str], feeds: Mapping[str, Any] | None = None, targets: Iterable[str] = ()
    ) -> list[Array]:
        """Compute tensors by name, as `Session.run` does. `targets` are nodes to run for their effects."""
        feeds = feeds if type(feeds) is dict else _as_feeds(feeds)
        key = (as_names(fetches), tuple(feeds), () if targets is _NO_TARGETS else as_names(targets))
        entry = self._entries.get(key)
        if entry is None:
            specs = {name: self.spec(name) for name in feeds}
            nodes = [self.loaded.port(name).node for name in key[2]]
            entry = self.loaded.remember(
                self._entries, key, self.loaded.entry_for_tensors("the call", specs.items(), key[0], nodes)
            )
        return entry.call(list(feeds.values()))

    @gate.entered()
    def gradients(
        self,
        inputs: Mapping[str, Any],
        of: str,
        wrt: Iterable[str],
        signature: str = DEFAULT_SIGNATURE,
        *,
        weights: Any = None,
    ) -> dict[str, Array]:
        """The gradient of the sum of the output `of`, for each input or variable that `wrt` names.

        `weights`, which broadcast to the output, make that a weighted sum: one-hot ones pick a class.
        For a model without signatures, the inputs and the output go by their tensors' names.
        """
        from unflow.model.gradients import gradients

        require_name(of, "an output")
        require_name(signature, "a signature")
        if not self.loaded.offers(signature):
            inputs = _as_feeds(inputs)
            entry = self.loaded.entry_for_tensors(
                "the call", [(name, self.spec(name)) for name in inputs], [of], []
            )
            return gradients(entry, list(inputs.values()), of, as_names(wrt), weights)
        predictor = self.loaded.predictor((signature, of))
        if predictor.function:
            predictor, inputs = self.loaded.fitted(predictor, (signature, of), inputs)
        values = predictor.pick(_completed(inputs, predictor.signature))
        if predictor.shared:
            values = predictor.shared.in_full(values)
        return gradients(predictor.entry, values, of, as_names(wrt), weights)

    def served_function(self, name: str) -> Signature | None:
        """A saved function as a server offers it to its clients, or None if there is none of that name."""
        if name in self.signatures or not self.loaded.has_functions:
            return self.signatures.get(name)
        return self.loaded.functions.served(name)

    def confine_files(self) -> None:
        """From now on, read no file that a call's inputs name. Use it where the callers are not trusted."""
        self.loaded.evaluator.store.files.confined = True

    @gate.entered()
    def spec(self, tensor: str) -> TensorSpec:
        """What the graph says of a tensor, which is named `node` or `node:number`."""
        return self.loaded.spec(tensor)

    @gate.entered()
    def compile(
        self, signature: str = DEFAULT_SIGNATURE, shapes: Mapping[str, Sequence[int | None]] | None = None
    ) -> None:
        """Compile a signature fully now, so that from now on one request gives the same bits every time.

        `shapes` gives sizes that the signature leaves open, for a further program that serves the calls
        which have them. Nothing is run.
        """
        predictor = self._predictor(signature)
        stated = {} if shapes is None else stated_shapes(shapes, predictor.signature, self.loaded.port)
        self.compilation.settle(stated)
        for entry in (*([predictor.shared.usual_entry()] if predictor.shared else []), predictor.entry):
            entry.compile(entry.declared(stated))

    @gate.entered()
    def plan(self, signature: str = DEFAULT_SIGNATURE) -> str:
        """The compiled program of a signature, as text. It takes one row of each `shared` input."""
        predictor = self._predictor(signature)
        plan = predictor.shared.usual_entry().compile().plan if predictor.shared else None
        plan = plan or predictor.entry.compile().plan
        return format_block(plan.block, plan.steps) if plan else "not compiled"

    def _predictor(self, signature: str) -> Predictor:
        require_name(signature, "a signature")
        return self.loaded.predictor(signature)

    @property
    def stateful(self) -> bool:
        """Whether anything that has been compiled so far touches variables or tables that change."""
        return any(variant.uses_state for variant in self.loaded.variants())

    @property
    def fallbacks(self) -> Fallbacks:
        """Counts the times that a slower way has answered in place of the compiled one."""
        return self.loaded.evaluator.shared.fallbacks

    @property
    def dense_bytes(self) -> int:
        """The size of the compiled weights of which a plan keeps a packed or narrow copy."""
        blocks = [variant.plan.block for variant in self.loaded.variants() if variant.plan]
        heavy = [apply for block in blocks for apply in block.walk() if apply.primitive.heavy]
        packed = {id(x): x.nbytes for apply in heavy for x in apply.operands if not is_staged(x)}
        return sum(packed.values()) + max(map(narrow_table_bytes, blocks), default=0)


def _as_feeds(feeds: Mapping[str, Any] | None) -> Mapping[str, Any]:
    if feeds is not None and not isinstance(feeds, Mapping):
        raise InputError(f"feeds must be a dict of tensors' names and values, not {type(feeds).__name__}")
    return feeds or {}


def _completed(inputs: Mapping[str, Any], signature: Signature) -> Mapping[str, Any]:
    """The inputs with the signature's defaults, or an error that names all that is wrong."""
    expected = signature.inputs
    if not isinstance(inputs, Mapping):
        raise InputError(f"inputs must be a dict with the keys {list(expected)}, not {type(inputs).__name__}")
    missing = [name for name in expected if name not in inputs and name not in signature.defaults]
    problems = [f"input {name!r} ({expected[name]}) is missing" for name in missing]
    strange = []
    for name in inputs:
        if name not in expected:
            if close := difflib.get_close_matches(str(name), missing or list(expected), n=1):
                problems.insert(0, f"there is no input {name!r} (did you mean {close[0]!r}?)")
            else:
                strange.append(name)
    if strange:
        problems.insert(0, f"there is no input {', '.join(map(repr, strange))} (it takes {list(expected)})")
        if len(expected) == 1 and missing and expected[missing[0]].dtype == dtypes.string:
            problems.append("if it takes tf.Examples, a pandas or Arrow table of features is made into those")
    if problems:
        raise InputError(f"signature {signature.name!r}: {'; '.join(problems)}")
    return {**signature.defaults, **inputs}

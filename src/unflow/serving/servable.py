"""One loaded version of a model."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from unflow import deadlines, dtypes, formats
from unflow.dtypes import Array, Tensors
from unflow.errors import DeadlineError, Error, FileError, InputError
from unflow.serving import config_files, ignored, metrics, shared_inputs
from unflow.serving.logs import log
from unflow.serving.packed_signature import PackedSignature, is_worthwhile
from unflow.serving.settings import Sampling, Settings
from unflow.signatures import DEFAULT_SIGNATURE, Signature, unshareable
from unflow.wire.packed import PackedInputs
from unflow.wire.scanned_requests import ScannedRequest

if TYPE_CHECKING:
    from unflow.model import Model
    from unflow.serving.joined import JoinedCalls

Predict: TypeAlias = Callable[[Mapping[str, Array], str, Sequence[str] | None], dict[str, Any]]

_REHEARSAL_SECONDS = 0.2
_MAX_REHEARSAL_VALUES = 1 << 24
_MAX_SAMPLE_VALUES = 200
_MOST_PREPARED_ROWS = 1024


@dataclass(frozen=True)
class Source:
    """Where a version is loaded from."""

    name: str
    version: int
    path: str = field(compare=False)
    """A local file or folder: `origin` itself, or a private copy. Processes may differ in that."""
    origin: str
    serial: int
    """Tells apart two loads of the same name and version."""

    def __str__(self) -> str:
        return f"model {self.name!r} version {self.version}"


class Servable:
    """A loaded model, with its name, its version and the settings that it is served under."""

    def __init__(self, source: Source, model: "Model", settings: Settings) -> None:
        self.source, self.model, self.settings = source, model, settings
        self.name, self.version = source.name, source.version
        self.signatures = model.signatures
        self.default_signature = (
            DEFAULT_SIGNATURE if DEFAULT_SIGNATURE in self.signatures else min(self.signatures, default="")
        )
        """The signature that a PAI-EAS request gets if it names none."""
        self.guessed_signature = Signature("", {}, {})
        """For a graph without signatures, once it is compiled: what seem to be its inputs and outputs."""
        self.shared = shared_inputs.of_version(settings, self.name, self.signatures)
        """The inputs that a request may send as one row."""
        self.predict: Predict = model.predict if self.signatures else self._run_graph
        self.spec = functools.lru_cache(1024)(model.spec)
        self._function = functools.lru_cache(1024)(functools.partial(_saved_function, model))
        self.requests = 0
        """The number of requests that are using this version now."""
        self.sample: Tensors | None = None
        """Inputs that the default signature is known to take."""
        self.sampling: Sampling | None = None
        """Its model's `logging_config`, which follows the config that is in effect."""
        self.packed: PackedSignature | None = None
        self.joins = False
        """Whether requests that are waiting may run as one call, where no batching is configured."""
        self.batching = settings.batching
        if settings.batching and settings.per_model_batching:
            own = os.path.join(source.path, "batching_params.pbtxt")
            self.batching = config_files.read_batching(own) if os.path.exists(own) else None

    @functools.cached_property
    def joined(self) -> "JoinedCalls":
        """The model's calls on the rows of several requests."""
        from unflow.serving.joined import JoinedCalls

        return JoinedCalls(self.model)

    @property
    def may_have_state(self) -> bool:
        """Whether a call may change the model. Without signatures, only a frozen graph is trusted not to."""
        model = self.model
        return model.stateful if self.signatures else model.path.suffix not in (".pb", ".pbtxt")

    def signature(self, name: str, code: str = "INVALID_ARGUMENT") -> Signature:
        """The signature or the saved function that a request names."""
        wanted = name or DEFAULT_SIGNATURE
        found = self.signatures.get(wanted) if wanted in self.model.signature_defs else self._function(wanted)
        if found is None:
            known = ", ".join(map(repr, sorted(self.signatures))) or "none"
            message = f'Serving signature name: "{name or DEFAULT_SIGNATURE}" not found in signature def'
            raise InputError(f"{message}; {self.source} has {known}", code=code)
        return found

    def signature_if_any(self, name: str, code: str = "INVALID_ARGUMENT") -> Signature | None:
        """As `signature`, or None where a request must name the tensors of a graph."""
        return self.signature(name, code) if self.signatures else self._function(name)

    def packed_strings(self, signature: Signature, outputs: Sequence[str] | None) -> Sequence[str]:
        """The string inputs that a call may bring as `PackedInputs`."""
        packed = self.packed
        return packed.strings if packed and packed.signature is signature and not outputs else ()

    def run(
        self,
        api: str,
        inputs: Tensors,
        signature: str,
        outputs: Sequence[str] | None,
        *,
        joined: bool = False,
    ) -> Tensors:
        started = monotonic()
        if self.shared and type(inputs) is dict:
            limit = self.settings.max_request_bytes
            shared_inputs.check_size(inputs, self.shared, self.signature(signature), limit)
        results = (self.joined.predict if joined else self.predict)(inputs, signature, outputs)
        metrics.runtime_latency.add((self.name, api, "TF1"), (monotonic() - started) * 1e6)
        return results

    def _predict_packed(
        self, inputs: Mapping[str, Array], signature: str, outputs: Sequence[str] | None
    ) -> Tensors:
        if type(inputs) is ScannedRequest and self.packed:
            if (results := self.packed.predict_scanned(inputs)) is not None:
                return results
            inputs = inputs.decoded()
        elif type(inputs) is PackedInputs and self.packed:
            return self.packed.predict(inputs)
        return self.model.predict(inputs, signature, outputs)

    def _run_graph(self, feeds: Mapping[str, Array], function: str, fetches: Sequence[str] | None) -> Tensors:
        if function:
            return self.model.predict(feeds, function, fetches)
        if not fetches:
            need = "the model has no signatures, so output_filter must name the tensors to return"
            raise InputError(
                f"{need}, such as {list(self.guessed_signature.outputs)}"
                if self.guessed_signature.outputs
                else need
            )
        return dict(zip(fetches, self.model.run(fetches, dict(sorted(feeds.items())))))

    def compile(self) -> None:
        """Compile each signature. It is an error if the default one fails, or if all do."""
        _check_weights(self.source.path, self.settings)
        self.model.loaded.shared = tuple(self.shared)
        for name in shared_inputs.asked_for(self.settings, self.name):
            if reason := unshareable(name, self.signatures):
                ignored.say(f"--shared-input for model {self.name!r}", reason)
        if self.batching:
            self.model.loaded.evaluator.shared.most_rows = min(self.batching.max_rows, _MOST_PREPARED_ROWS)
        failures = {}
        for name in self.signatures:
            try:
                self.model.compile(name)
            except Error as error:
                failures[name] = error
        if failures and (DEFAULT_SIGNATURE in failures or len(failures) == len(self.signatures)):
            raise failures[self.default_signature]
        for failure in failures.values():
            log.warning("%s: %s", self.source, failure)
        if not self.signatures:
            from unflow.model.guess_signature import likely_signature

            with contextlib.suppress(Error):
                self.guessed_signature = likely_signature(self.model.loaded)
        if self.may_have_state:
            self.batching = None  # Two updates in one run need not add up to the two on their own.
        else:
            self.joins = self.settings.joins
        for name in self.signatures.keys() - failures if self.batching else ():
            with contextlib.suppress(Error):
                self.joined.prepare(self.signatures[name])

    def pack_strings(self) -> None:
        """Add the plan for packed strings if it pays. Batches cannot use it, as they join objects."""
        signature = self.signatures.get(self.default_signature)
        if (
            signature
            and signature.name in self.model.signature_defs
            and not self.batching
            and is_worthwhile(signature)
        ):
            with contextlib.suppress(Error):
                self.packed, self.predict = PackedSignature(self.model, signature), self._predict_packed

    def rehearse(self) -> None:
        """Run each signature on zeros, since kernels get ready on their first call."""
        for name, signature in self.signatures.items():
            inputs = _zeros_for(signature)
            if inputs is None:
                continue
            try:
                try:
                    self._run_briefly(inputs, name)
                except DeadlineError:  # Either a loop does not end on zeros, or kernels took the time.
                    self._run_briefly(inputs, name)
                if self.batching:
                    with contextlib.suppress(Error), deadlines.deadline(_REHEARSAL_SECONDS):
                        self.joined.predict(inputs, name, None)
                if self.packed and self.packed.signature is signature:
                    self._run_briefly(self.packed.blank(inputs), name)
                if not self.shared.isdisjoint(inputs):
                    with contextlib.suppress(Error):
                        self._run_briefly(_with_two_candidates(inputs, signature, self.shared), name)
            except Error as error:
                # A model may well object to zeros, but not for want of its own variables or files.
                if name == DEFAULT_SIGNATURE and error.code in ("FAILED_PRECONDITION", "DATA_LOSS"):
                    raise
            else:
                if name == self.default_signature:
                    self.sample = inputs

    def sample_request(self) -> dict[str, Any] | None:
        """A REST request that the default signature is known to take, if there is a short one."""
        inputs = self.sample
        if not inputs or sum(array.size for array in inputs.values()) > _MAX_SAMPLE_VALUES:
            return None
        if any(array.dtype.kind not in "biufO" for array in inputs.values()):
            return None
        values = {
            key: (np.full(array.shape, "") if array.dtype.hasobject else array).tolist()
            for key, array in sorted(inputs.items())
        }
        return {"signature_name": self.default_signature, "inputs": values}

    def _run_briefly(self, inputs: Tensors, signature: str) -> None:
        with deadlines.deadline(_REHEARSAL_SECONDS):
            self.predict(inputs, signature, None)


def _saved_function(model: "Model", name: str) -> Signature | None:
    """A saved function as requests call it, without the inputs that have defaults."""
    if (found := model.served_function(name)) is None:
        return None
    required = {key: spec for key, spec in found.inputs.items() if key not in found.defaults}
    return Signature(name, required, found.outputs, found.method_name)


def _check_weights(path: str, settings: Settings) -> None:
    """Refuse a SavedModel whose variables folder is missing, as it is while a copy is under way."""
    index = os.path.join(path, "variables", "variables.index")
    if not os.path.isdir(path) or os.path.exists(index):
        return
    files = formats.open_model(path, settings.tags)
    nodes = {node.name: node.op for node in files.meta_graph.graph_def.node}
    restores = files.meta_graph.saver_def.restore_op_name.partition(":")[0] in nodes
    has_variables = not {"Variable", "VariableV2", "VarHandleOp"}.isdisjoint(nodes.values())
    if files.kind == "saved_model" and files.checkpoint is None and restores and has_variables:
        raise FileError(f"the model has variables, but {index} does not exist", code="NOT_FOUND")


def _with_two_candidates(inputs: Tensors, signature: Signature, shared: frozenset[str]) -> Tensors:
    return {
        name: x.repeat(2, 0) if name not in shared and signature.inputs[name].first_size is None else x
        for name, x in inputs.items()
    }


def _zeros_for(signature: Signature) -> Tensors | None:
    inputs = {}
    for name, spec in signature.inputs.items():
        shape = (1,) if spec.shape is None else tuple(1 if size is None else size for size in spec.shape)
        if spec.layout != "dense" or spec.dtype is None or math.prod(shape) > _MAX_REHEARSAL_VALUES:
            return None
        inputs[name] = dtypes.zeros(shape, spec.dtype)
    return inputs

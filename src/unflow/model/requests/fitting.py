"""Finds the entry that a recorded request is for, and converts its inputs."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from unflow.dtypes import Array
from unflow.errors import InputError
from unflow.graph.nodes import parse_port
from unflow.model.conversion import convert, flatten
from unflow.model.entry import Entry
from unflow.model.guess_signature import likely_signature
from unflow.model.loaded import LoadedGraph
from unflow.model.requests.reading import Request
from unflow.signatures import DEFAULT_SIGNATURE, Signature


class Fitted(NamedTuple):
    """A request as a call of an entry. The signature has only the outputs that are wanted."""

    signature: Signature
    entry: Entry
    values: list[Array]

    @property
    def result_names(self) -> list[str]:
        return list(fetches_of(self.signature))


def fetches_of(signature: Signature) -> dict[str, str]:
    """The tensor behind each result's name. A sparse or ragged output has several."""
    return {
        f"{name}[{position}]" if spec.components else name: str(parse_port(part.tensor))
        for name, spec in signature.outputs.items()
        for position, part in enumerate(spec.components or [spec])
    }


class Fitter:
    """Fits requests to a model, by `signature` and for `outputs` where a request names none."""

    def __init__(self, loaded: LoadedGraph, signature: str | None, outputs: Sequence[str]) -> None:
        self.loaded = loaded
        self._name, self._outputs = signature, [outputs] if isinstance(outputs, str) else outputs
        self._entries: dict[Any, tuple[Signature, Entry]] = {}

    def fitted(self, request: Request) -> Fitted:
        request = self._for_its_trace(request)
        signature, entry = self._prepared(request)
        given = self._named(request)
        if given is None and len(signature.inputs) != 1:
            raise InputError(f"the request must name its inputs, which are {list(signature.inputs)}")
        given = {
            **signature.defaults,
            **(dict.fromkeys(signature.inputs, request.inputs) if given is None else given),
        }
        if given.keys() != signature.inputs.keys():
            unknown = [f"there is no input {name!r}" for name in given if name not in signature.inputs]
            missing = [
                f"input {name!r} ({spec}) is missing"
                for name, spec in signature.inputs.items()
                if name not in given
            ]
            raise InputError(f"{entry.what}: {'; '.join(unknown + missing)}")
        values = [
            part
            for name, spec in signature.inputs.items()
            for part in (flatten(name, given[name], spec) if spec.components else [given[name]])
        ]
        return Fitted(
            signature, entry, [convert(f.name, value, f.dtype) for f, value in zip(entry.feeds, values)]
        )

    def _for_its_trace(self, request: Request) -> Request:
        """If the request is for a saved function, one for the trace that fits its inputs."""
        loaded, name = self.loaded, request.signature or self._name
        if not loaded.offers(name) or not isinstance(request.inputs, Mapping):
            return request
        if (function := loaded.function_behind(self._stored(name, ()).name)) is None:
            return request
        trace, inputs = function.choose(request.inputs)
        name = name or "" if trace is function.typical else f"{function.name}#{trace.number}"
        return dataclasses.replace(request, inputs=inputs, signature=name)

    def _named(self, request: Request) -> Mapping[str, Any] | None:
        if not isinstance(request.inputs, Mapping):
            return None
        if self.loaded.offers(request.signature or self._name):
            return request.inputs
        return {str(parse_port(name)): value for name, value in request.inputs.items()}

    def _prepared(self, request: Request) -> tuple[Signature, Entry]:
        name, outputs = request.signature or self._name, tuple(self._outputs or request.outputs)
        is_stored = self.loaded.offers(name)
        fed = () if is_stored else tuple(self._named(request) or ())
        if (name, outputs, fed) not in self._entries:
            signature = self._stored(name, outputs) if is_stored else self._guessed(outputs, fed)
            self._entries[name, outputs, fed] = signature, self._entry_for(signature)
        return self._entries[name, outputs, fed]

    def _entry_for(self, signature: Signature) -> Entry:
        what = f"signature {signature.name!r}" if signature.name else "the graph"
        return self.loaded.entry(what, signature.inputs, signature.outputs, signature.targets)

    def _stored(self, name: str | None, outputs: Sequence[str]) -> Signature:
        signatures = self.loaded.signatures
        name = name or (next(iter(signatures)) if len(signatures) == 1 else DEFAULT_SIGNATURE)
        signature = self.loaded.signature(name)
        present = signature.outputs
        if unknown := [output for output in outputs if output not in present]:
            raise InputError(f"signature {name!r} has no output {unknown[0]!r}: it has {list(present)}")
        return dataclasses.replace(signature, outputs={key: present[key] for key in outputs or present})

    def _guessed(self, outputs: Sequence[str], fed: Sequence[str]) -> Signature:
        if functions := list(self.loaded.functions) if self._name or not outputs else []:
            raise InputError(f"the model has no signatures: name one of its saved functions, {functions}")
        if self._name:
            raise InputError("the model has no signatures: name the tensors to compute as outputs")
        return likely_signature(self.loaded, outputs, fed)

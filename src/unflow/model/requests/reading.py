"""Reads requests from dicts, from files of several formats, and from a server's prediction log."""

import json
import math
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from google.protobuf.message import DecodeError

from unflow import proto
from unflow.dtypes import Array
from unflow.errors import Error, FileError, InputError
from unflow.formats import prediction_logs, read_records
from unflow.formats.files import StrPath, opened, read_range, size_of, unreadable
from unflow.formats.json_strings import is_b64, to_bytes
from unflow.formats.npz import read_header
from unflow.formats.records import CutShort, is_header
from unflow.formats.weights import read_checkpoint

Requests: TypeAlias = StrPath | Mapping[str, Any] | Iterable["Mapping[str, Any] | Request"]
_TORN = "{}, which is left out. A log ends so after a crash, or while it is being written."
_MOST_IMPLIED_BYTES = 256 << 20
"""For values that a request states and does not hold, as the server's default limit is."""
_SPACE = re.compile(r"\s*")


@dataclass
class Request:
    inputs: Any
    """Values by name, or the value of a signature's only input."""
    signature: str = ""
    outputs: Sequence[str] = ()
    response: dict[str, Array] | None = None
    """What a log says that the answer was."""
    is_regression: bool = False


def read_requests(source: Requests, note: Callable[[str], object] = warnings.warn) -> Iterator[Request]:
    """The requests in a file, in a server's prediction log, or in dicts. `note` hears of what is left out."""
    if not isinstance(source, str | os.PathLike):
        yield from map(_from_object, [source] if isinstance(source, Mapping) else source)
    elif not os.path.isfile(source) and (files := prediction_logs.find(os.fspath(source))):
        yield from _read_log(files, note)
    else:
        yield from _read_file(Path(source), note)


def _from_object(given: Any) -> Request:
    """Inputs, or a dict with a signature's name and its inputs, as in the body of a REST request."""
    if isinstance(given, Mapping) and given.keys() == {"signature_name", "inputs"}:
        return Request(given["inputs"], str(given["signature_name"]))
    return given if isinstance(given, Request) else Request(given)


def _read_log(files: list[prediction_logs.LogFile], note: Callable[[str], object]) -> Iterator[Request]:
    """The requests in a log's files, which a server may still be writing and deleting."""
    logs = sorted({os.path.join(os.path.dirname(file.path), f"{file.stem}.{file.model}") for file in files})
    if len({file.model for file in files}) > 1:
        raise InputError(f"these are the logs of several models, so name one of {logs}")
    if len(versions := sorted({file.version for file in files}, key=int)) > 1:
        note(f"The log has the versions {', '.join(versions)}. For one alone, give {logs[0]}.{versions[-1]}")
    for file in files:
        try:
            yield from _read_file(Path(file.path), note)
        except FileError:
            if os.path.lexists(file.path):
                raise


def _read_file(path: Path, note: Callable[[str], object]) -> Iterator[Request]:
    size, suffix = size_of(path), path.suffix.lower()
    head = read_range(path, 0, 64)
    try:
        if suffix == ".npz":
            yield Request(dict(read_checkpoint(path)))
        elif suffix == ".npy":
            with opened(path) as stream:
                shape, _, dtype = read_header(stream)
                if dtype.hasobject:
                    raise ValueError("it holds pickled objects, which could run code")
                if min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize > size - stream.tell():
                    raise ValueError("its size does not fit its shape")
            yield Request(np.load(path, allow_pickle=False))
        elif is_header(head) or prediction_logs.is_log_name(path.name):
            for record in read_records(path):
                yield from _from_log(record)
        elif suffix in (".json", ".jsonl", ".ndjson") or re.match(rb"(\xef\xbb\xbf)?\s*\{\s*\"", head):
            yield from map(_from_json, _documents(read_range(path, 0, size).decode("utf-8-sig")))
        else:
            eas = proto.PredictRequest.FromString(read_range(path, 0, size))
            if not eas.inputs:
                raise DecodeError
            yield Request(_arrays(eas.inputs), eas.signature_name, eas.output_filter[:])
    except CutShort as error:
        note(_TORN.format(error))
    except FileError:
        raise
    except DecodeError:
        raise unreadable(
            path, "is not JSON, npz, npy, a log of PredictionLog records or an EAS PredictRequest"
        ) from None
    except (Error, ValueError, EOFError, RecursionError) as error:
        raise unreadable(path, f"does not hold requests: {error}") from None


def _documents(text: str) -> Iterator[Any]:
    """One JSON object, one after another, or an array of them."""

    def unique(pairs: list[tuple[str, Any]]) -> Any:
        if len(named := dict(pairs)) < len(pairs):
            raise InputError(f"an object has a key twice, among {[key for key, _ in pairs]}")
        return to_bytes(named) if is_b64(named) else named

    decoder, position = json.JSONDecoder(object_pairs_hook=unique), 0
    while (space := _SPACE.match(text, position)) and space.end() < len(text):
        document, position = decoder.raw_decode(text, space.end())
        yield from document if isinstance(document, list) else [document]


def _from_json(document: Any) -> Request:
    """The body of a REST request, or simply the inputs by name."""
    if not isinstance(document, dict):
        raise InputError('each must be an object: the inputs by name, or with "inputs" or "instances"')
    if document.keys() - {"signature_name"} not in ({"inputs"}, {"instances"}):
        return Request(document)
    rows, name = document.get("instances"), str(document.get("signature_name", ""))
    if not (isinstance(rows, list) and rows and isinstance(rows[0], dict)):
        return Request(document.get("inputs", rows), name)
    if any(not isinstance(row, dict) or row.keys() != rows[0].keys() for row in rows):
        raise InputError("every instance must have the same inputs")
    return Request({key: [row[key] for row in rows] for key in rows[0]}, name)


def _arrays(tensors: Mapping[str, Any]) -> dict[str, Array]:
    arrays, room = {}, _MOST_IMPLIED_BYTES
    for name, tensor in tensors.items():
        array = arrays[name] = np.require(
            proto.to_array(tensor, max_filled_bytes=room), requirements=["C", "W", "A"]
        )
        if array.size > tensor.ByteSize():
            room -= array.nbytes
    return arrays


def _from_log(record: bytes) -> Iterator[Request]:
    from unflow.proto import serving

    log = serving.PredictionLog.FromString(record)
    kind = log.WhichOneof("log_type")
    if kind not in ("predict_log", "classify_log", "regress_log", "multi_inference_log"):
        raise InputError(
            f"a record is {f'a {kind}, which cannot be replayed' if kind else 'no PredictionLog'}"
        )
    request, response = getattr(log, kind).request, getattr(log, kind).response
    if kind == "predict_log":
        name = request.model_spec.signature_name
        yield Request(
            _arrays(request.inputs), name, request.output_filter[:], _arrays(response.outputs) or None
        )
    elif kind == "multi_inference_log":
        for position, task in enumerate(request.tasks):
            result = response.results[position] if position < len(response.results) else None
            which = result and result.WhichOneof("result")
            yield _from_examples(request.input, task.model_spec, getattr(result, which) if which else None)
    else:
        yield _from_examples(request.input, request.model_spec, response.result)


def _from_examples(given: Any, model_spec: Any, result: Any) -> Request:
    context = given.example_list_with_context.context.SerializeToString()
    examples = given.example_list.examples or given.example_list_with_context.examples
    if len(context) * len(examples) > _MOST_IMPLIED_BYTES:
        raise InputError(f"the context, once for each of {len(examples)} examples, is too large")
    serialized = np.array([context + example.SerializeToString() for example in examples], object)
    request = Request({"inputs": serialized}, model_spec.signature_name)
    if regressions := getattr(result, "regressions", None):
        request.response = {"outputs": np.array([each.value for each in regressions], np.float32)}
        request.is_regression = True
    elif rows := getattr(result, "classifications", None):
        request.response = {
            "classes": np.array([[each.label.encode() for each in row.classes] for row in rows], object),
            "scores": np.array([[each.score for each in row.classes] for row in rows], np.float32),
        }
    return request

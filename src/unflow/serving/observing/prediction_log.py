"""Samples requests with their responses, as TensorFlow Serving's `PredictionLog` records.

A record is made from the call of the model and not from the bytes that arrived, so it is the same whichever
protocol brought the request.
"""

import copy
import dataclasses
import io
import os
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from google.protobuf.message import DecodeError

from unflow import proto
from unflow.dtypes import Array, Tensors
from unflow.errors import Error, FileError
from unflow.formats import write_records
from unflow.proto import serving as pb
from unflow.serving import shared_inputs
from unflow.serving.calls import Call
from unflow.serving.observing.log_files import LogFiles, Stream
from unflow.serving.observing.spool import Spool
from unflow.serving.servable import Servable
from unflow.serving.settings import MIB, Sampling, Settings
from unflow.signatures import TensorSpec
from unflow.wire import proto_examples, proto_tensors
from unflow.wire.examples import Classes
from unflow.wire.packed import PackedInputs
from unflow.wire.scanned_requests import ScannedRequest

T = TypeVar("T")

_QUEUE_BYTES = 64 * MIB
_LARGEST_RECORD = 16 * MIB
_SHARE_OF_A_CORE = 0.1
# About what Python's own objects take for each.
_BYTES_A_SAMPLE, _BYTES_A_TENSOR, _BYTES_A_STRING = 1024, 256, 40


@dataclass(slots=True)
class _Sample:
    """A call that waits to be written. It does not refer to its servable, which may be unloaded meanwhile."""

    stream: Stream
    rate: float
    api: str
    signature: str
    output_filter: tuple[str, ...] | None
    inputs: Tensors
    outputs: Tensors
    input_specs: Mapping[str, TensorSpec]
    output_specs: Mapping[str, TensorSpec]
    time: float

    def __post_init__(self) -> None:
        self.inputs, self.outputs = _without_views(self.inputs), _without_views(self.outputs)


class PredictionLog:
    """One process's writer of all models' prediction logs."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._random = settings, random.Random()
        self._largest = min(_LARGEST_RECORD, settings.prediction_log_bytes // (2 * settings.workers))
        self._files: dict[tuple[str, str | None], LogFiles] = {}
        self.spool = Spool("prediction", self._write, _QUEUE_BYTES, _SHARE_OF_A_CORE)

    def sampled(
        self, sampling: Sampling, servable: Servable, api: str, decode: Callable[[], Call[T]]
    ) -> Callable[[], Call[T]]:
        """As `decode`. At the sampling rate, the call is also logged if it succeeds."""
        if self._random.random() >= sampling.rate:
            return decode

        def decode_logged() -> Call[T]:
            call = decode()

            def reply(outputs: Tensors) -> T:
                answer = call.reply(outputs)
                try:
                    self._keep(sampling, servable, api, call, outputs)
                except Exception as error:  # The log must not fail a request that has its answer.
                    self.spool.lose("failed", 1, f"unexpected {type(error).__name__}")
                return answer

            return dataclasses.replace(call, reply=reply)

        return decode_logged

    def _keep(
        self, sampling: Sampling, servable: Servable, api: str, call: Call[Any], outputs: Tensors
    ) -> None:
        inputs: Any = call.inputs
        is_scanned = type(inputs) is ScannedRequest  # It holds its bytes twice. The log's thread decodes it.
        arrays = [
            *([np.frombuffer(inputs.data, np.uint8)] * 2 if is_scanned else inputs.values()),
            *outputs.values(),
        ]
        if not all(isinstance(array, np.ndarray) for array in arrays):
            self.spool.lose("unsupported", 1, "a PredictionLog cannot hold a sparse or ragged value")
            return
        if servable.shared and type(inputs) is dict:  # So that any server or tool can replay the request.
            inputs = shared_inputs.in_full(inputs, servable.shared, servable.signature(call.signature))
            arrays[: len(inputs)] = inputs.values()
        if isinstance(call.inputs, PackedInputs):
            arrays.append(call.inputs.buffer)
        if (size := _memory(arrays, self._largest)) > self._largest:
            self.spool.lose("too_large", 1, f"each may take up to {self._largest:,} bytes in memory")
            return
        if signature := servable.signature_if_any(call.signature):
            specs = signature.inputs, signature.outputs
        else:
            specs = (
                {name: servable.spec(name) for name in call.inputs},
                {name: TensorSpec(name, 0, None) for name in outputs},
            )
        stream = Stream(sampling.prefix, servable.name, servable.version)
        sample = _Sample(
            stream,
            sampling.rate,
            api,
            call.signature,
            call.outputs,
            inputs,
            outputs,
            *specs,
            time.time(),
        )
        self.spool.put(sample, size)

    def _write(self, samples: Iterator[_Sample]) -> None:
        streams: dict[Stream, list[bytes]] = defaultdict(list)
        for sample in samples:
            try:
                write_records(framed := io.BytesIO(), [_record(sample, self._settings.tags or ("serve",))])
            except (Error, DecodeError):  # A model may take, as an example, bytes that are none.
                self.spool.lose("unsupported", 1, "a value does not fit a PredictionLog")
            else:
                streams[sample.stream].append(framed.getvalue())
        for stream, records in streams.items():
            count = len(records)
            try:
                self._files_at(stream.prefix).append(stream, records)
            except (OSError, FileError) as error:
                self.spool.lose("failed", len(records), f"cannot write at {stream.prefix}: {error}")
            self.spool.count("written", count - len(records))

    def _files_at(self, prefix: str) -> LogFiles:
        """Reload requests can name any number of prefixes in their folder, so those share one limit."""
        settings, (folder, stem) = self._settings, os.path.split(prefix)
        key = folder, None if folder == settings.prediction_log_dir else stem
        if key not in self._files:
            self._files[key] = LogFiles(*key, settings.prediction_log_bytes, settings.workers)
        return self._files[key]


def _memory(arrays: list[Array], limit: int) -> int:
    """The bytes that a sample holds. Its strings are not measured if it is over the limit without them."""
    strings = [array for array in arrays if array.dtype.hasobject]
    size = _BYTES_A_SAMPLE + sum(_BYTES_A_TENSOR + array.nbytes for array in arrays)
    size += _BYTES_A_STRING * sum(array.size for array in strings)
    return size if size > limit else size + sum(sum(map(len, array.flat)) for array in strings)


def _without_views(tensors: Any) -> Any:
    """With copies for views, which would keep a whole body or batch in memory, uncounted."""
    if type(tensors) is ScannedRequest:
        return tensors
    own = copy.copy(tensors)
    own.update({name: array.copy() for name, array in tensors.items() if array.base is not None})
    return own


def _record(sample: _Sample, tags: tuple[str, ...]) -> bytes:
    _, model, version = sample.stream
    spec = pb.ModelSpec(name=model, version={"value": version}, signature_name=sample.signature)
    record = pb.PredictionLog(
        log_metadata={
            "model_spec": spec,
            "sampling_config": {"sampling_rate": sample.rate},
            "saved_model_tags": tags,
            "timestamp_secs": int(sample.time),
        }
    )
    log: Any
    if sample.api in ("Classify", "Regress"):
        log = record.classify_log if sample.api == "Classify" else record.regress_log
        for example in sample.inputs["inputs"].tolist():  # Each already begins with the request's context.
            log.request.input.example_list.examples.add().MergeFromString(example)
        log.response.result.MergeFromString(_result(sample))
    else:
        log = record.predict_log
        inputs = pb.PredictResponse.FromString(_tensors(sample.input_specs, _unpacked(sample)))
        log.request.inputs.MergeFrom(inputs.outputs)
        log.request.output_filter.extend(sample.output_filter or ())
        log.response.MergeFromString(_tensors(sample.output_specs, sample.outputs))
    log.request.model_spec.CopyFrom(spec)
    log.response.model_spec.CopyFrom(spec)
    return record.SerializeToString()


def _tensors(specs: Mapping[str, TensorSpec], arrays: Tensors) -> bytes:
    """A serialized PredictResponse whose outputs are these."""
    return proto_tensors.write(specs, proto.TensorProto, True, b"", arrays)


def _result(sample: _Sample) -> bytes:
    """A serialized ClassificationResult or RegressionResult."""
    if sample.api == "Regress":
        return proto_examples.write_values(sample.outputs["outputs"].ravel())
    return proto_examples.write_classes(Classes.of(sample.outputs))


def _unpacked(sample: _Sample) -> Tensors:
    """The inputs, with strings in the place of packed ones."""
    if not isinstance(sample.inputs, PackedInputs):
        return sample.inputs
    from unflow.prims import strings

    data, specs = sample.inputs.buffer[0], sample.input_specs
    return {
        name: strings.unpack(data, array) if specs[name].datatype == proto.DT_STRING else array
        for name, array in sample.inputs.items()
    }

"""Replays recorded requests on a version before it takes traffic."""

import contextlib
import os
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any

from google.protobuf.message import DecodeError

from unflow import deadlines, formats
from unflow.errors import Error, FileError
from unflow.formats.prediction_logs import WARM_UP_FILE
from unflow.proto import serving as pb
from unflow.proto.request_views import EasRequest, ExamplesRequest, ServingRequest, TasksRequest
from unflow.serving import calls, metrics, proto_calls, shared_inputs
from unflow.serving.servable import Servable, Source
from unflow.serving.settings import Settings

if TYPE_CHECKING:
    from unflow.model.precision.goal import CalibrationSet

_MAX_RECORDS = 1000
_EAS_REPEATS = 5
_SECONDS = 600
_MOST_SHAPES = 4


def calibration_for(source: Source, settings: Settings) -> "CalibrationSet | None":
    """The requests on which a version's precision is measured, if it is to have a narrower one."""
    if not settings.precision:
        return None
    from unflow.model.precision.goal import CalibrationSet
    from unflow.model.requests.reading import read_requests

    recorded = os.path.join(source.path, WARM_UP_FILE)
    own = [recorded if os.path.exists(recorded) else None, settings.eas_warm_up_file]
    if not (files := [settings.calibration] if settings.calibration else list(filter(None, own))):
        wanted = f"{settings.precision} needs calibration requests"
        raise Error(f"{wanted}: give the version {WARM_UP_FILE}, or the server --calibration")
    requests = chain.from_iterable(map(read_requests, files))
    return CalibrationSet(
        requests, confines_files=True, shared=shared_inputs.asked_for(settings, source.name)
    )


def warm_up(servable: Servable) -> None:
    settings, started = servable.settings, monotonic()
    recorded = os.path.join(servable.source.path, WARM_UP_FILE)
    status = "OK"
    try:
        if settings.warm_up and os.path.exists(recorded):
            _replay(servable, recorded, _logged_calls(servable, recorded), settings.warm_up_repeats)
        if path := settings.eas_warm_up_file:
            _replay(servable, path, _eas_calls(servable, path), _EAS_REPEATS)
    except Error as error:
        status = error.code
        raise
    finally:
        metrics.warmup_latency.add((servable.source.origin, status), (monotonic() - started) * 1e6)


def _replay(servable: Servable, path: str, recorded: Iterator[calls.Call[Any]], repeats: int) -> None:
    try:
        with deadlines.deadline(_SECONDS):
            for call in recorded:
                _compile_for(servable, call)
                for _ in range(repeats):
                    call.reply(servable.predict(call.inputs, call.signature, call.outputs))
    except Error as error:
        raise Error(f"warm-up from {path} failed: {error}", code=error.code) from None
    except OSError as error:
        raise FileError(f"cannot read the warm-up file {path}: {error.strerror}") from None
    except DecodeError:
        raise FileError(f"the warm-up file {path} holds something other than requests") from None


def _compile_for(servable: Servable, call: calls.Call[Any]) -> None:
    """Give a program of their own to the image sizes or lengths of the first few recorded requests."""
    model, signature = servable.model, servable.signatures.get(call.signature)
    if not signature or (count := len(model.compilation.stated_shapes)) >= _MOST_SHAPES:
        return
    if any(variant.plan and variant.plan.copies_many_weights for variant in model.loaded.variants()):
        return
    with contextlib.suppress(Error):  # The model may take shapes that it does not declare.
        model.compile(call.signature, {name: x.shape for name, x in call.inputs.items()})
        if servable.batching and len(model.compilation.stated_shapes) > count:
            servable.joined.predict(call.inputs, call.signature, call.outputs)


def _eas_calls(servable: Servable, path: str) -> Iterator[calls.Call[Any]]:
    yield proto_calls.eas_predict(servable, EasRequest.FromString(Path(path).read_bytes()))


def _logged_calls(servable: Servable, path: str) -> Iterator[calls.Call[Any]]:
    records = list(islice(formats.read_records(path), _MAX_RECORDS + 1))
    if len(records) > _MAX_RECORDS:
        raise Error(f"it has more than {_MAX_RECORDS} records")
    for record in records:
        entry = pb.PredictionLog.FromString(record)
        kind = entry.WhichOneof("log_type")
        if kind is None:
            continue
        if kind not in ("predict_log", "classify_log", "regress_log", "multi_inference_log"):
            raise Error(f"a {kind} cannot be replayed", code="UNIMPLEMENTED")
        request = getattr(entry, kind).request.SerializeToString()
        if kind == "predict_log":
            yield proto_calls.predict(servable, ServingRequest.FromString(request))
        elif kind == "multi_inference_log":
            several = TasksRequest.FromString(request)
            yield from (proto_calls.task(servable, task, several.input) for task in several.tasks)
        else:
            method = proto_calls.classify if kind == "classify_log" else proto_calls.regress
            yield method(servable, ExamplesRequest.FromString(request))

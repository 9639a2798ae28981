"""What the server says of itself and its models, as the fields of the JSON and of the gRPC message alike."""

import asyncio
import functools
import importlib.metadata
import re
from typing import Any, TypeAlias

from unflow.errors import Error, UnsupportedError
from unflow.serving import metrics
from unflow.serving.core import Core
from unflow.serving.protocols import reports
from unflow.serving.protocols.open_inference.calls import has_batch, usual_signature
from unflow.serving.servable import Servable
from unflow.serving.versions.catalog import Catalog
from unflow.signatures import TensorSpec
from unflow.wire.open_inference.tensors import datatype_of

Fields: TypeAlias = dict[str, Any]

_EXTENSIONS = ["binary_tensor_data", "classification", "model_configuration", "parameters", "statistics"]
_MAX_BATCH_SIZE = 65_536
"""A model's config must state some limit. The server takes larger batches too."""
_STATES = {"AVAILABLE": "READY", "START": "LOADING", "LOADING": "LOADING", "UNLOADING": "UNLOADING"}
_NUMBER = re.compile("[0-9]{1,19}")


def choice_of(version: str) -> int | str | None:
    """A request's version as the catalog takes it: a number, a label, or None for the highest."""
    return int(version) if _NUMBER.fullmatch(version) else version or None


def is_ready(core: Core) -> bool:
    return core.catalog.ready and not core.draining


def is_model_ready(core: Core, name: str, version: str) -> bool:
    try:
        core.catalog.find(name, choice_of(version))
    except Error:
        return False
    return not core.draining


@functools.cache
def server() -> Fields:
    return {"name": "unflow", "version": importlib.metadata.version("unflow"), "extensions": _EXTENSIONS}


def _served_versions(catalog: Catalog, name: str) -> list[int]:
    return sorted(
        number for number, each in catalog.statuses.get(name, {}).items() if each.state == "AVAILABLE"
    )


def _platform(servable: Servable) -> str:
    return "tensorflow_savedmodel" if servable.signatures else "tensorflow_graphdef"


def _sizes(spec: TensorSpec) -> list[int]:
    """The protocol cannot say that a rank is unknown, so that passes for one open axis."""
    return [-1] if spec.shape is None else [-1 if size is None else size for size in spec.shape]


def metadata(catalog: Catalog, name: str, version: str) -> Fields:
    servable = catalog.find(name, choice_of(version))
    signature = usual_signature(servable)
    inputs, outputs = (
        [
            {"name": key, "datatype": datatype_of(spec.dtype), "shape": _sizes(spec)}
            for key, spec in sorted(specs.items())
        ]
        for specs in (signature.inputs, signature.outputs)
    )
    versions = (not version and _served_versions(catalog, name)) or [servable.version]
    described = {"name": name, "versions": list(map(str, versions)), "platform": _platform(servable)}
    return described | {"inputs": inputs, "outputs": outputs}


def config(catalog: Catalog, name: str, version: str) -> Fields:
    """Triton's model configuration, in which `dims` leave out the batch's axis if there is one."""
    servable = catalog.find(name, choice_of(version))
    signature = usual_signature(servable)
    is_batched = has_batch(signature)

    def described(key: str, spec: TensorSpec, adds_axis: bool) -> Fields:
        datatype, dims = datatype_of(spec.dtype).replace("BYTES", "STRING"), _sizes(spec)[is_batched:]
        shape = {"dims": [1], "reshape": {"shape": []}} if adds_axis and not dims else {"dims": dims}
        return {"name": key, "data_type": f"TYPE_{datatype}", **shape}

    inputs = [
        described(key, spec, True) | {"format": "FORMAT_NONE", "optional": key in signature.defaults}
        for key, spec in sorted(signature.inputs.items())
    ]
    adds_axis = is_batched and any("reshape" in each for each in inputs)
    return {
        "name": name,
        "platform": _platform(servable),
        "backend": "unflow",
        "max_batch_size": _MAX_BATCH_SIZE if is_batched else 0,
        "input": inputs,
        "output": [described(key, spec, adds_axis) for key, spec in sorted(signature.outputs.items())],
    }


def index(catalog: Catalog, only_ready: bool) -> list[Fields]:
    """Every version that the server knows of, with its state in Triton's terms."""
    listed = [
        {"name": name, "version": str(version), "state": _STATES.get(status.state, "UNAVAILABLE")}
        | ({"reason": reports.printable(status.message)} if status.message else {})
        for name, statuses in sorted(catalog.statuses.items())
        for version, status in sorted(statuses.items())
    ]
    return [each for each in listed if each["state"] == "READY" or not only_ready]


def check_load(catalog: Catalog, name: str, has_parameters: bool) -> None:
    """Some clients ask for a load before their first call. That succeeds if the model is served already."""
    if has_parameters or name not in catalog:
        raise no_model_control()
    catalog.find(name)


def no_model_control() -> Error:
    return UnsupportedError("this server loads and unloads models as its config and their folders change")


def no_settings() -> Error:
    return UnsupportedError("this server's logs and traces are set when it starts, and not by requests")


async def statistics(core: Core, name: str, version: str) -> Fields:
    """Triton's statistics of some versions or of all, from the metrics of every protocol and worker."""
    catalog = core.catalog
    if name:
        chosen = catalog.find(name, choice_of(version)).version
        listed = [(name, each) for each in ([chosen] if version else _served_versions(catalog, name))]
    else:
        listed = [(key, each) for key in sorted(catalog.statuses) for each in _served_versions(catalog, key)]
    taken = await asyncio.to_thread(core.control.metrics)
    return {"model_stats": [_statistics(taken, *each) for each in listed]}


def _statistics(taken: metrics.Snapshot, name: str, version: int) -> Fields:
    def series(metric: metrics.Metric, *start: Any) -> list[list[float]]:
        wanted = (metric.name, start)
        return [cells for (key, labels), cells in taken.items() if (key, labels[: len(start)]) == wanted]

    def duration(histograms: list[list[float]]) -> Fields:
        count = sum(sum(cells[:-1]) for cells in histograms)
        return {"count": int(count), "ns": int(1000 * sum(cells[-1] for cells in histograms))}

    success, runs = (
        duration(series(metrics.version_latency, name, version)),
        duration(series(metrics.runtime_latency, name)),
    )
    failures = (
        int(sum(cells[-1] for cells in series(metrics.version_requests, name, version))) - success["count"]
    )
    unmeasured = dict.fromkeys(
        ("queue", "compute_input", "compute_output", "cache_hit", "cache_miss"), duration([])
    )
    return {
        "name": name,
        "version": str(version),
        "last_inference": 0,
        "inference_count": success["count"],
        "execution_count": runs["count"],
        "inference_stats": {
            "success": success,
            "fail": {"count": failures, "ns": 0},
            "compute_infer": runs,
            **unmeasured,
        },
        "batch_stats": [],
    }

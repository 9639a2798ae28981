"""The settings of `unflow serve --sagemaker`: SageMaker's model folder, and its container's variables."""

import argparse
import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unflow.cli import options
from unflow.errors import Error

if TYPE_CHECKING:
    from unflow.serving.settings import ModelConfig, Settings

FOLDER, PORT = "/opt/ml/model", 8080

_PREFIX = "SAGEMAKER_"
_OF_THE_CONTAINER = ("SAGEMAKER_TFS_", "SAGEMAKER_GUNICORN_", "SAGEMAKER_NGINX_")
_FLAGS = {
    "http_port": "http_port",
    "http_timeout": "timeout",
    "workers": "workers",
    "op_threads": "threads",
    "batching": "max_batch",
}
_SAVED_MODELS = ("saved_model.pb", "saved_model.pbtxt")


class _Variables:
    """The environment's SAGEMAKER_ variables. It remembers which of them have not been read."""

    def __init__(self) -> None:
        self.unread = {name for name in os.environ if name.startswith(_OF_THE_CONTAINER)}

    def get(self, name: str, parse: Callable[[str], Any] = str, default: Any = None) -> Any:
        self.unread.discard(name := _PREFIX + name)
        text = os.environ.get(name, "").strip()
        try:
            return parse(text) if text else default
        except argparse.ArgumentTypeError as error:
            raise Error(f"{name}: {error}") from None


def _switch(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"{text!r} is not true or false")
    return text.lower() == "true"


def adapted(settings: "Settings", arguments: argparse.Namespace) -> "Settings":
    """The settings with what SageMaker gives, except where a flag has been given."""
    from unflow.serving import ignored
    from unflow.serving.settings import Batching

    folder = arguments.sagemaker
    variables, root = _Variables(), Path(os.path.abspath(os.path.expanduser(folder)))
    if variables.get("MULTI_MODEL", _switch):
        raise Error("SAGEMAKER_MULTI_MODEL is true, but unflow does not serve multi-model endpoints")
    if (script := root / "code" / "inference.py").exists():
        raise Error(f"unflow does not run {script}, and the answers would differ without its handlers")
    models = _models(root)
    default = variables.get("TFS_DEFAULT_MODEL_NAME", default=models[0].name)
    if default not in (names := [model.name for model in models]):
        raise Error(f"SAGEMAKER_TFS_DEFAULT_MODEL_NAME is {default!r}, but {root} has the models {names}")
    found = {
        "models": models,
        "default_model": default,
        "http_port": variables.get("BIND_TO_PORT", options.port, PORT),
        "http_timeout": variables.get("NGINX_PROXY_READ_TIMEOUT_SECONDS", options.seconds, 60),
        "workers": variables.get("TFS_INSTANCE_COUNT", options.positive),
        "op_threads": variables.get("TFS_INTRA_OP_PARALLELISM", options.count) or None,
    }
    if variables.get("TFS_ENABLE_BATCHING", _switch):
        rows = variables.get("TFS_MAX_BATCH_SIZE", options.positive, 8)
        found["batching"] = Batching(
            max_rows=rows,
            wait=variables.get("TFS_BATCH_TIMEOUT_MICROS", options.count, 1000) / 1e6,
            max_waiting_batches=variables.get(
                "TFS_MAX_ENQUEUED_BATCHES", options.positive, max(10, 128 // rows)
            ),
            threads=variables.get("TFS_NUM_BATCH_THREADS", options.positive),
        )
    if variables.unread:
        ignored.say(ignored.listing(variables.unread))
    flagged = {
        field for field, flag in _FLAGS.items() if getattr(arguments, flag) != arguments.default_of(flag)
    }
    taken = {field: value for field, value in found.items() if value is not None and field not in flagged}
    return dataclasses.replace(settings, **taken)


def _models(root: Path) -> "tuple[ModelConfig, ...]":
    """Each folder of numbered SavedModels under `root`, with all its versions. Or else the only model."""
    from unflow.serving.settings import ModelConfig

    if not root.is_dir():
        raise Error(f"{root} is not a folder; SageMaker unpacks the model there")
    saved = sorted(
        {Path(place) for place, _, files in os.walk(root) if not set(files).isdisjoint(_SAVED_MODELS)}
    )
    bases: dict[str, Path] = {}
    for base in (
        each.parent for each in saved if each != root and each.name.isascii() and each.name.isdigit()
    ):
        if bases.setdefault(base.name, base) != base:
            raise Error(f"{bases[base.name]} and {base} would both be the model {base.name!r}; rename one")
    if bases:
        return tuple(ModelConfig(name, str(base), latest=None) for name, base in sorted(bases.items()))
    only = saved or sorted(
        each for each in root.iterdir() if each.suffix in (".keras", ".h5") and each.name[0] != "."
    )
    if len(only) != 1:
        raise Error(f"{root} must hold one model, or SavedModels in numbered folders such as {root}/NAME/1")
    return (ModelConfig("model", str(only[0])),)

"""Reads TensorFlow Serving's configuration files into settings."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from google.protobuf.message import Message

from unflow.errors import Error, FileError
from unflow.proto import parse_text
from unflow.proto import serving as pb
from unflow.serving import buckets, ignored
from unflow.serving.settings import DEFAULT_METRICS_PATH, Batching, ModelConfig, Sampling, Tls

M = TypeVar("M", bound=Message)

# The group is a line up to its comment, stepping over quoted strings.
_COMMENT = re.compile(rb"""^((?:[^#"'\n]|"(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+')*+)#.*""", re.MULTILINE)
# Why some fields are not read. Any other that is left unread is reported too, without a reason.
_REASONS = {
    "metric_names": "a reload's reply has no metrics",
    "custom_ca": "client_verify is off",
    "path": "`enable` is off",
    "max_execution_batch_size": "enable_large_batch_splitting is off",
    "pad_variable_length_inputs": "rows of different shapes go into different batches",
    "per_task_sampling_configs": "sampling_rate holds for every request",
}


@contextlib.contextmanager
def reading(path: str, *, comments: bool = True) -> Iterator[str]:
    """Yield the text of a file, which may be in a bucket. Any error in using it gets the file's name.

    With `comments`, a line's `#` comment may be in any encoding, as in TensorFlow Serving's files.
    """
    local = path.removeprefix("file://")
    stored = buckets.read(path) if buckets.is_url(local) else None
    try:
        data = Path(local).read_bytes() if stored is None else stored
        yield (_COMMENT.sub(rb"\1", data) if comments else data).decode("utf-8-sig")
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise FileError(f"{path} is not UTF-8 text") from None
    except Error as error:
        raise FileError(f"{path}: {error}") from None


def _fields(message: M, source: str) -> contextlib.AbstractContextManager[M]:
    """Every config message is read inside this block, so that no field is dropped without a word."""
    return ignored.noting_unread(message, source, _REASONS)


def read_models(path: str) -> tuple[ModelConfig, ...] | None:
    """The models of a config file, or None if the file is empty but for comments."""
    with reading(path) as text, _fields(parse_text(text, pb.ModelServerConfig), path) as config:
        return _models(config) if config.WhichOneof("config") else None


def models_of(request: pb.ReloadConfigRequest) -> tuple[ModelConfig, ...]:
    """The models of a reload request."""
    with _fields(request, "a reload request") as given:
        return _models(given.config)


def _models(config: pb.ModelServerConfig) -> tuple[ModelConfig, ...]:
    if not config.HasField("model_config_list"):
        raise Error("the config has no model_config_list")
    models: dict[str, ModelConfig] = {}
    for entry in config.model_config_list.config:
        if entry.name in models:
            raise Error(f"model {entry.name!r} is listed twice")
        models[entry.name] = _model(entry)
    return tuple(models.values())


def _model(entry: pb.ModelConfig) -> ModelConfig:
    if not entry.name or not entry.base_path:
        raise Error(f"model {entry.name!r} needs both a name and a base_path")
    if entry.model_platform not in ("", "tensorflow") or entry.model_type not in (0, pb.TENSORFLOW):
        raise Error(f'model {entry.name!r}: the only model_platform is "tensorflow"')
    policy = entry.model_version_policy
    kind = policy.WhichOneof("policy_choice")
    return ModelConfig(
        entry.name,
        absolute(entry.base_path),
        latest=None if kind in ("all", "specific") else policy.latest.num_versions or 1,
        specific=frozenset(policy.specific.versions) if kind == "specific" else None,
        labels=dict(entry.version_labels),
        sampling=_sampling(entry.name, entry.logging_config) if entry.HasField("logging_config") else None,
    )


def _sampling(name: str, config: pb.LoggingConfig) -> Sampling | None:
    """A model's prediction log, or None if its `logging_config` gives none that can be written."""
    collector, rate = config.log_collector_config, config.sampling_config.sampling_rate
    prefix, what = collector.filename_prefix.removeprefix("file://"), f"the logging_config of model {name!r}"
    if not 0 <= rate <= 1:
        raise Error(f"model {name!r}: sampling_rate must be from 0 to 1, not {rate:g}")
    if "\0" in prefix:
        raise Error(f"model {name!r}: filename_prefix cannot hold a zero byte")
    if collector.type.lower() not in ("", "tfrecord"):
        ignored.say(f"the type in {what}", "the log is always TFRecord files")
    if not prefix or "://" in prefix:
        ignored.say(what, "its filename_prefix must be a local path")
    elif not rate:
        ignored.say(what, "its sampling_rate is 0")
    else:
        folder, stem = os.path.split(prefix)
        # With its links resolved now, so that what was checked is what is written to.
        return Sampling(
            os.path.join(os.path.realpath(folder), stem if stem.strip(".") else "predictions"), rate
        )
    return None


def check_prefixes(models: Iterable[ModelConfig], in_file: Iterable[ModelConfig], folder: str | None) -> None:
    """Refuse a reload request that would write clients' data where the server's owner has not said it may."""
    allowed = {model.sampling.prefix for model in in_file if model.sampling}
    for model in models:
        prefix = model.sampling and model.sampling.prefix
        if prefix and prefix not in allowed and os.path.dirname(prefix) != folder:
            raise Error(
                f"model {model.name!r}: the filename_prefix of a reload request must be one that the "
                "config file has, or lie directly in the folder of --prediction-log-dir",
                code="PERMISSION_DENIED",
            )


def absolute(path: str) -> str:
    """A base path in its normal form: an absolute local path, or a URL without a trailing slash."""
    path = path.removeprefix("file://")
    return path.rstrip("/") if "://" in path else os.path.abspath(path)


def read_batching(path: str) -> Batching:
    # Each version has its own file of this name, and a private copy has a path that means nothing to users.
    with reading(path) as text, _fields(parse_text(text, pb.BatchingParameters), Path(path).name) as given:

        def number(name: str, default: int, least: int) -> int:
            value = getattr(given, name).value if given.HasField(name) else default
            if value < least:
                raise Error(f"{name} must be at least {least}, not {value}")
            return value

        split = given.enable_large_batch_splitting.value
        max_batch_size = number("max_batch_size", Batching.max_rows, 1)
        max_rows = number("max_execution_batch_size", max_batch_size, 1) if split else max_batch_size
        # TensorFlow Serving compares the last size with max_batch_size, and does not check their order.
        sizes = tuple(sorted(set(given.allowed_batch_sizes)))
        if sizes and sizes[-1] not in (max_rows, largest := max(max_rows, max_batch_size)):
            raise Error(f"allowed_batch_sizes must end at the largest batch size, {largest}")
        return Batching(
            max_rows=max_rows,
            wait=number("batch_timeout_micros", 0, 0) / 1e6,
            max_waiting_batches=number("max_enqueued_batches", Batching.max_waiting_batches, 1),
            threads=number("num_batch_threads", 1, 1) if given.HasField("num_batch_threads") else None,
            allowed_sizes=sizes,
            split=split,
            name=given.thread_pool_name.value or Batching.name,
        )


def read_metrics_path(path: str) -> str | None:
    """The route of the metrics that a monitoring config gives, or None if it leaves them off."""
    with reading(path) as text, _fields(parse_text(text, pb.MonitoringConfig), path) as monitoring:
        config = monitoring.prometheus_config
        if not config.enable:
            return None
        if config.path and not config.path.startswith("/"):
            raise Error(f"the path must start with a slash, unlike {config.path!r}")
        return config.path or DEFAULT_METRICS_PATH


def _parse_tls(text: str) -> pb.SSLConfig:
    try:
        return parse_text(text, pb.SSLConfig)
    except Error as error:  # The parser quotes the line, which may hold the key.
        place = re.match(r"\d+:\d+", str(error))
        raise Error(f"not an SSLConfig in text format{f', at {place[0]}' if place else ''}") from None


def read_tls(path: str) -> Tls:
    with reading(path) as text, _fields(_parse_tls(text), path) as config:
        if config.client_verify and not config.custom_ca:
            raise Error("client_verify needs a custom_ca")
        if "-----BEGIN" not in config.server_cert or "-----BEGIN" not in config.server_key:
            raise Error("server_cert and server_key must hold the PEM text itself, not file names")
        return Tls(config.server_cert, config.server_key, config.custom_ca if config.client_verify else None)

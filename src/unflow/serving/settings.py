"""The settings that a server starts with."""

import ipaddress
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from unflow._process.cpus import available_cpus
from unflow._process.terminal import is_utf8
from unflow.errors import Error

DEFAULT_METRICS_PATH = "/monitoring/prometheus/metrics"
MIB = 1 << 20


@dataclass(frozen=True)
class Sampling:
    """Where a model's prediction log is written, and the share of its requests that go there."""

    prefix: str
    rate: float


@dataclass(frozen=True)
class Collector:
    """Where traces are sent. The protocol is `http/protobuf`, `grpc` or `console`."""

    protocol: str
    endpoint: str = field(default="", repr=False)


@dataclass(frozen=True)
class ModelConfig:
    """One model of a config: where its versions are, which of them to serve, and their labels."""

    name: str
    base_path: str
    latest: int | None = 1
    """How many of the highest versions to serve; None for all."""
    specific: frozenset[int] | None = None
    """If given, no other version is served."""
    labels: Mapping[str, int] = field(default_factory=dict)
    sampling: Sampling | None = None

    def __post_init__(self) -> None:
        if not is_utf8(self.name):
            raise Error(f"a model's name must be UTF-8, unlike {self.name!r}. Give it another")


@dataclass(frozen=True)
class Batching:
    """How requests are joined into batches."""

    max_rows: int = 1000
    wait: float = 0.0
    """Seconds for which a batch that is not full waits for more requests."""
    max_waiting_batches: int = 10
    threads: int | None = None
    allowed_sizes: tuple[int, ...] = ()
    split: bool = False
    """Whether a request with more than `max_rows` is cut into pieces, or runs whole."""
    name: str = "batch_threads"


@dataclass(frozen=True)
class Tls:
    """A certificate and its key, as PEM text. With `client_ca`, clients need a certificate that it signed."""

    certificate: str
    key: str = field(repr=False)
    client_ca: str | None = None


@dataclass(frozen=True)
class Settings:
    """All of a server's settings. Times are in seconds. A port of None is closed, and 0 is any free one."""

    models: tuple[ModelConfig, ...] = ()
    default_model: str | None = None
    """The model that /invocations calls if there are several, and a request names none."""
    config_file: str | None = None
    config_poll: float = 0
    version_poll: float = 1
    wait_for_models: bool = False
    """Whether a start with nothing to serve waits for a version, or fails."""
    load_retries: int = 5
    load_retry_pause: float = 60
    allow_early_labels: bool = False

    tags: tuple[str, ...] | None = None
    plugins: tuple[str, ...] = ()
    model_plugins: tuple[tuple[str, str], ...] = ()
    """Models' names, each with a plugin whose ops that model alone gets."""
    shared_inputs: tuple[tuple[str, str], ...] = ()
    """Models' names, each with an input that may come as one row. An empty name stands for every model."""
    precision: str | None = None
    calibration: str | None = None
    """A file of requests, for every version. Without, each is calibrated on its warm-up requests."""
    tolerance: float | None = None
    warm_up: bool = True
    warm_up_repeats: int = 1
    eas_warm_up_file: str | None = None
    self_check: bool = True
    joins: bool = True
    """Whether waiting requests run as one call, for a model without `batching`."""
    batching: Batching | None = None
    per_model_batching: bool = False

    host: str = "127.0.0.1"
    http_port: int | None = 8501
    grpc_port: int | None = None
    grpc_socket: str | None = None
    grpc_options: tuple[tuple[str, int | str], ...] = ()
    token: str | None = field(default=None, repr=False)
    http_tls: Tls | None = None
    grpc_tls: Tls | None = None
    allow_remote_reload: bool = False
    cors: bool = False
    metrics_path: str | None = DEFAULT_METRICS_PATH
    reply_with_tensor_content: bool = False
    check_method_names: bool = False

    device: str = "cpu"
    device_memory_share: float = 0
    """The most of a GPU's memory that the server takes. 0 leaves that to the environment."""
    workers: int = 1
    """With 0 the supervisor chooses, and gives each process settings with the number."""
    op_threads: int | None = None
    request_threads: int | None = None
    max_queue: int | None = None
    max_request_bytes: int = 256 * MIB
    http_timeout: float = 30
    grpc_timeout: float = 30
    client_timeout: float = 20
    drain_timeout: float = 30

    access_log: str | None = None
    collector: Collector | None = None
    prediction_log_dir: str | None = None
    """The folder in which a reload request may start prediction logs."""
    prediction_log_bytes: int = 1024 * MIB

    sample: Mapping[str, Any] | None = None
    """Inputs for the request that is printed at the start."""

    @property
    def on_loopback(self) -> bool:
        """Whether the server listens on an address that only this machine can reach."""
        try:
            address = ipaddress.ip_address(self.host)
        except ValueError:
            return self.host.lower() == "localhost"
        return (getattr(address, "ipv4_mapped", None) or address).is_loopback

    @property
    def device_runs(self) -> int:
        """How many batches are on their way at once: one runs on the device while the next is sent."""
        return 0 if self.device == "cpu" else 2

    @property
    def cores(self) -> int:
        """One worker's share of the processors."""
        return max(1, available_cpus() // self.workers)

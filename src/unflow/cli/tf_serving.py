"""Serve with the flags and files of tensorflow_model_server.

Unlike it, this listens on loopback unless --host or UNFLOW_HOST says otherwise.
"""

import argparse
import re
from typing import TYPE_CHECKING, Any

from unflow.cli import options
from unflow.errors import Error

if TYPE_CHECKING:
    from unflow.serving.settings import Settings


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise argparse.ArgumentTypeError(f"{text!r} is not true or false")
    return text.lower() in ("true", "1")


# Name: type, default, meaning.
_FLAGS: dict[str, tuple[Any, Any, str]] = {
    "port": (options.port, 8500, "gRPC's port"),
    "grpc_socket_path": (str, "", "also serve gRPC on this Unix socket"),
    "rest_api_port": (options.port, 0, "the port of REST and EAS; 0 is off"),
    "model_name": (str, "default", "the one model's name"),
    "model_base_path": (str, "", "its folder of versions"),
    "model_config_file": (str, "", "a list of models, instead of those two"),
    "model_config_file_poll_wait_seconds": (options.int32, 0, "how often to read it again; 0 is never"),
    "file_system_poll_wait_seconds": (options.int32, 1, "how often to look for versions; 0 is once"),
    "allow_version_labels_for_unavailable_models": (_boolean, False, "let a new label precede its version"),
    "max_num_load_retries": (options.int32, 5, "attempts after a failed load; negative is without end"),
    "load_retry_interval_micros": (options.int64, 60_000_000, "the pause between them"),
    "saved_model_tags": (options.tags, "serve", "the meta graph's tags"),
    "enable_batching": (_boolean, False, "join requests into batches"),
    "batching_parameters_file": (str, "", "how"),
    "enable_per_model_batching_parameters": (_boolean, False, "use each version's batching_params.pbtxt"),
    "enable_model_warmup": (_boolean, True, "replay each version's warm-up file"),
    "num_request_iterations_for_warmup": (options.count, 0, "runs of each of its records; 0 is one"),
    "monitoring_config_file": (str, "", "switches Prometheus metrics on"),
    "ssl_config_file": (str, "", "TLS, for all protocols"),
    "rest_api_timeout_in_ms": (options.int32, 30_000, "the deadline of a REST or EAS request"),
    "rest_api_enable_cors_support": (_boolean, False, "let any web page call the REST API"),
    "rest_api_num_threads": (options.count, 0, "requests that one model runs at once; 0 is 4 a core"),
    "grpc_max_threads": (options.count, 0, "the same; the larger of the two counts"),
    "grpc_channel_arguments": (str, "", "key=value,... for gRPC"),
    "enable_serialization_as_tensor_content": (_boolean, False, "gRPC replies use tensor_content"),
    "enable_signature_method_name_check": (_boolean, False, "a signature's method must fit the call"),
    "tensorflow_intra_op_parallelism": (options.int32, 0, "threads in a run; 0 is the worker's cores"),
    "tensorflow_inter_op_parallelism": (options.int32, 0, "has no effect: ops follow each other"),
    "tensorflow_session_parallelism": (options.int32, 0, "stands for both"),
    "per_process_gpu_memory_fraction": (options.fraction, 0, "the most of the GPU's memory to take"),
    "xla_gpu_compilation_enabled": (_boolean, None, "XLA is always on with --device"),
    "version": (_boolean, False, "print the version and exit"),
    "use_alts_credentials": (_boolean, False, "is refused"),
    "rest_api_plaintext": (_boolean, False, "unflow's own: keep --ssl_config_file to gRPC"),
    "grpc_timeout_in_ms": (options.positive, 600_000, "unflow's own: the latest deadline of a gRPC request"),
}
_IGNORED: dict[str, Any] = {
    "num_load_threads": int,
    "num_unload_threads": int,
    "flush_filesystem_caches": _boolean,
    "remove_unused_fields_from_bundle_metagraph": _boolean,
    "tensorflow_session_config_file": str,
    "thread_pool_factory_config_file": str,
    "platform_config_file": str,
    "skip_initialize_tpu": _boolean,
    "mixed_precision": str,
    "xla_cpu_compilation_enabled": _boolean,
    "prefer_tflite_model": _boolean,
    "num_tflite_pools": int,
    "num_tflite_interpreters_per_pool": int,
    "enable_profiler": _boolean,
    "enable_grpc_healthcheck_service": _boolean,
}
_A_DAY = 86_400
# Flags that have no effect without another.
_NEEDS = {
    "model_config_file_poll_wait_seconds": "model_config_file",
    "enable_per_model_batching_parameters": "enable_batching",
    "num_request_iterations_for_warmup": "enable_model_warmup",
    "monitoring_config_file": "rest_api_port",
    "rest_api_timeout_in_ms": "rest_api_port",
    "rest_api_enable_cors_support": "rest_api_port",
    "rest_api_plaintext": "ssl_config_file",
}
# Why some flags may go unread. Any other that does is reported too, without a reason.
_REASONS = {
    **dict.fromkeys(("model_name", "model_base_path"), "--model_config_file lists the models"),
    "batching_parameters_file": "each version has its own batching parameters",
    "tensorflow_inter_op_parallelism": "a run's ops follow each other",
    "tensorflow_session_parallelism": "--tensorflow_intra_op_parallelism sets the threads",
    "per_process_gpu_memory_fraction": "it needs --device",
    "xla_gpu_compilation_enabled": "--device chooses a GPU, which always runs on XLA",
    "enable_grpc_healthcheck_service": "health checks are always on",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --model_base_path=FOLDER [--flag=value ...]"
    parser.epilog = f"Taken and ignored, with a warning: {', '.join(_IGNORED)}."
    ignored = {name: (kind, None, "") for name, kind in _IGNORED.items()}
    for name, (kind, default, meaning) in (_FLAGS | ignored).items():
        text = f"{meaning} ({default})" if default else meaning or argparse.SUPPRESS
        bare: dict[str, Any] = {"nargs": "?", "const": True} if kind is _boolean else {}
        metavar = "BOOL" if bare else "TEXT" if kind in (str, options.tags) else "N"
        parser.add_argument(f"--{name}", type=kind, default=default, metavar=metavar, help=text, **bare)
    options.add_server(parser)
    parser.set_defaults(unknown=[])


def run(flags: argparse.Namespace) -> None:
    if flags.version:
        from importlib.metadata import version

        print(f"TensorFlow ModelServer: {version('unflow')} (unflow)\nTensorFlow Library: none")
        return
    _check(flags)
    options.serve(flags, settings_of, _FLAGS | _IGNORED, _REASONS)


def settings_of(flags: argparse.Namespace) -> "Settings":
    """The settings that the flags give. A flag that this does not read is reported as ignored."""
    from unflow.serving import config_files, ignored
    from unflow.serving.settings import Batching, ModelConfig, Settings

    _note_ignored(flags)
    models: tuple[ModelConfig, ...] = ()
    if not flags.model_config_file:
        models = (ModelConfig(flags.model_name, config_files.absolute(flags.model_base_path)),)
    batching = Batching() if flags.enable_batching else None
    if not flags.enable_per_model_batching_parameters and flags.batching_parameters_file:
        batching = config_files.read_batching(flags.batching_parameters_file)
    tls = config_files.read_tls(flags.ssl_config_file) if flags.ssl_config_file else None
    monitoring = flags.monitoring_config_file
    threads = flags.tensorflow_intra_op_parallelism or flags.tensorflow_session_parallelism
    common = options.server_settings(flags)
    if common["device"] != "cpu":
        common["device_memory_share"] = flags.per_process_gpu_memory_fraction
        if flags.xla_gpu_compilation_enabled is False:
            ignored.say("--xla_gpu_compilation_enabled", _REASONS["xla_gpu_compilation_enabled"])
    return Settings(
        models=models,
        config_file=flags.model_config_file or None,
        config_poll=flags.model_config_file_poll_wait_seconds,
        version_poll=max(0, flags.file_system_poll_wait_seconds),
        wait_for_models=True,
        load_retries=flags.max_num_load_retries,
        load_retry_pause=flags.load_retry_interval_micros / 1e6,
        allow_early_labels=flags.allow_version_labels_for_unavailable_models,
        tags=flags.saved_model_tags,
        warm_up=flags.enable_model_warmup,
        warm_up_repeats=flags.num_request_iterations_for_warmup or 1,
        batching=batching,
        per_model_batching=flags.enable_per_model_batching_parameters,
        http_port=flags.rest_api_port if flags.rest_api_port not in (0, flags.port) else None,
        grpc_port=flags.port or None,
        grpc_socket=flags.grpc_socket_path or None,
        grpc_options=_grpc_options(flags.grpc_channel_arguments),
        http_tls=None if flags.rest_api_plaintext else tls,
        grpc_tls=tls,
        cors=flags.rest_api_enable_cors_support,
        metrics_path=config_files.read_metrics_path(monitoring) if monitoring else None,
        reply_with_tensor_content=flags.enable_serialization_as_tensor_content,
        check_method_names=flags.enable_signature_method_name_check,
        op_threads=max(1, threads) if threads else None,
        request_threads=max(flags.rest_api_num_threads, flags.grpc_max_threads) or None,
        http_timeout=flags.rest_api_timeout_in_ms / 1000 if flags.rest_api_timeout_in_ms > 0 else _A_DAY,
        grpc_timeout=flags.grpc_timeout_in_ms / 1000,
        **common,
    )


def _check(flags: argparse.Namespace) -> None:
    if flags.use_alts_credentials:
        raise Error("--use_alts_credentials is not supported; use --ssl_config_file")
    if not flags.model_base_path and not flags.model_config_file:
        raise Error("give --model_base_path or --model_config_file")
    if not flags.port and not flags.grpc_socket_path:
        raise Error("--port=0 needs --grpc_socket_path")
    if flags.batching_parameters_file and not flags.enable_batching:
        raise Error("--batching_parameters_file needs --enable_batching")
    intra, inter = flags.tensorflow_intra_op_parallelism, flags.tensorflow_inter_op_parallelism
    if flags.tensorflow_session_parallelism and intra and inter:
        raise Error("give --tensorflow_session_parallelism or the two op parallelisms, not all three")
    if guard := next((name for name in _unknown(flags) if re.search("(?i)token|ssl|tls", name)), None):
        raise Error(
            f"unknown argument {guard}, without which the server would be open. "
            "The flags are --token-file and --ssl_config_file"
        )


def _unknown(flags: argparse.Namespace) -> list[str]:
    """The unknown flags, without their values, which may be secrets."""
    return [each.partition("=")[0] for each in flags.unknown if each.startswith("-")]


def _note_ignored(flags: argparse.Namespace) -> None:
    from unflow.serving import ignored

    for name in _unknown(flags):
        ignored.say(f"the unknown argument {name}")
    if any(not each.startswith("-") for each in flags.unknown):
        ignored.say("an argument that is not a flag")
    for name, needed in _NEEDS.items():
        if getattr(flags, name) != flags.default_of(name) and not getattr(flags, needed):
            ignored.say(f"--{name}", f"it needs --{needed}")
    if flags.rest_api_port and flags.rest_api_port == flags.port:
        ignored.say("--rest_api_port", "it is the same as --port, so REST is off")


def _grpc_options(text: str) -> tuple[tuple[str, int | str], ...]:
    pairs = [each.partition("=") for each in text.split(",") if each]
    if not all(key and sign for key, sign, _ in pairs):
        raise Error(f"--grpc_channel_arguments must be key=value,..., unlike {text!r}")
    try:
        return tuple(
            (key, options.int32(value) if re.fullmatch("-?[0-9]+", value) else value)
            for key, _, value in pairs
        )
    except argparse.ArgumentTypeError as error:
        raise Error(f"--grpc_channel_arguments: {error}") from None

"""Options that several commands have."""

import argparse
import os
import sys
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

from unflow._process.terminal import is_utf8
from unflow.errors import Error

if TYPE_CHECKING:
    from unflow.serving.settings import Settings

_INT32 = 2**31


def _checked(convert: Callable[[str], Any], low: float, high: float, what: str) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if low <= (value := convert(text)) <= high:
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not {what}")

    return parse


port = _checked(int, 0, 65535, "a port from 0 to 65535")
int32 = _checked(int, -_INT32, _INT32 - 1, "a whole number of 32 bits")
int64 = _checked(int, -(2**63), 2**63 - 1, "a whole number of 64 bits")
count = _checked(int, 0, _INT32 - 1, f"a whole number from 0 to {_INT32 - 1}")
positive = _checked(int, 1, _INT32 - 1, f"a whole number from 1 to {_INT32 - 1}")
seconds = _checked(float, 1e-6, 1e6, "a positive number of seconds, up to a million")
pause = _checked(float, 0, 1e6, "a number of seconds from 0 to a million")
fraction = _checked(float, 0, 1, "a number from 0 to 1")
tolerance = _checked(float, 0, sys.float_info.max, "a finite number of 0 or more")


def filled(text: str) -> str:
    """An unset shell variable must not pass for an option that was left out, and so switch TLS off."""
    if not text:
        raise argparse.ArgumentTypeError("it cannot be empty")
    return text


def tags(text: str) -> tuple[str, ...]:
    if not is_utf8(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not UTF-8")
    return tuple(tag.strip() for tag in text.split(",") if tag.strip())


def add_plugin(parser: Any) -> None:
    """The command passes `arguments.plugin` to `plugins.load` before it loads a model."""
    what = "import this module or .py file first, for its ops; may be repeated"
    parser.add_argument("--plugin", metavar="MODULE", action="append", default=[], help=what)


def add_precision(parser: argparse.ArgumentParser, usual_requests: str = "") -> None:
    add = parser.add_argument_group("precision").add_argument
    what = "make layers and tables narrow, as far as the tolerance allows (the model's own)"
    add("--precision", choices=("int8", "bfloat16"), help=what)
    what = f"the requests on which that is measured{usual_requests and f' ({usual_requests})'}"
    add("--calibration", metavar="FILE", type=filled, help=what)
    what = "the error that an output may have, as a share of its standard deviation (0.1)"
    add("--tolerance", metavar="ERROR", type=tolerance, help=what)


def precision_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    if not arguments.precision and (arguments.calibration or arguments.tolerance is not None):
        raise Error("--calibration and --tolerance need --precision")
    return {
        "precision": arguments.precision,
        "calibration": arguments.calibration and os.path.expanduser(arguments.calibration),
        "tolerance": arguments.tolerance,
    }


def add_device(parser: Any) -> None:
    what = "where dense layers run: cpu, cuda, cuda:1 or xla:cpu (UNFLOW_DEVICE, or cpu)"
    parser.add_argument("--device", metavar="NAME", type=filled, help=what)


def add_server(parser: argparse.ArgumentParser) -> None:
    """What `serve` and `tf-serving` share."""
    group = parser.add_argument_group("server")
    add = group.add_argument
    host = os.environ.get("UNFLOW_HOST") or "127.0.0.1"
    add("--host", default=host, help="the address to listen on (UNFLOW_HOST, or 127.0.0.1)")
    add(
        "--token-file",
        metavar="FILE",
        type=filled,
        help="demand the token in this file (or set UNFLOW_TOKEN)",
    )
    what = "processes that serve (UNFLOW_WORKERS, or one for each core if a model gains by that)"
    add("--workers", metavar="N", type=positive, help=what)
    add_device(group)
    add("--no-join", action="store_true", help="never run waiting requests as one call")
    add("--max-queue", metavar="N", type=count, help="requests that may wait for a model (64, more if quick)")
    add("--max-request-mb", metavar="MIB", type=positive, default=256, help="the largest request (256)")
    add("--client-timeout", metavar="S", type=seconds, default=20, help="drop a client this slow (20)")
    add("--drain-timeout", metavar="S", type=seconds, default=30, help="time to finish after SIGTERM (30)")
    add("--allow-remote-reload", action="store_true", help="allow reloads beyond loopback without a token")
    add("--access-log", metavar="FILE", type=filled, help="a line of JSON for each request; - is stdout")
    what = "the folder in which reload requests may start prediction logs"
    add("--prediction-log-dir", metavar="FOLDER", type=filled, help=what)
    what = "the disk space of each prediction log (1024)"
    add("--prediction-log-mb", metavar="MIB", type=positive, default=1024, help=what)
    what = "inputs that a request may send as one row beside many of the others; may be repeated"
    add("--shared-input", metavar="[MODEL=]NAME,...", type=_shared, action="extend", default=[], help=what)
    parser.set_defaults(default_of=parser.get_default)
    add_plugin(group)
    what = "as --plugin, but only the model of that name gets its ops; may be repeated"
    add("--model-plugin", metavar="NAME=MODULE", type=_model_plugin, action="append", default=[], help=what)
    add_precision(parser, "each version's warm-up requests")


def _model_plugin(text: str) -> tuple[str, str]:
    name, _, plugin = text.partition("=")
    if not (name and plugin):
        raise argparse.ArgumentTypeError(f"{text!r} is not a model's name, '=' and a module or .py file")
    return name, plugin


def _shared(text: str) -> list[tuple[str, str]]:
    model, equals, names = text.partition("=") if "=" in text else ("", "", text)
    if not tags(names) or (equals and not model):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME or MODEL=NAME")
    return [(model, name) for name in tags(names)]


def _check_platform() -> None:
    if os.name != "posix":
        raise Error("the server needs Linux or macOS; on Windows, run it in WSL or a container")


def serve(
    arguments: argparse.Namespace,
    settings_of: Callable[[argparse.Namespace], "Settings"],
    underscored: Collection[str] = (),
    reasons: Mapping[str, str] | None = None,
) -> None:
    """Start a server, and report each flag that was given and that `settings_of` did not read.

    The `underscored` flags are spelt as their names are, and the others with hyphens.
    """
    _check_platform()
    from unflow.serving import ignored, logs, server

    logs.configure()
    given = {
        name: f"--{name if name in underscored else name.replace('_', '-')}"
        for name, value in vars(arguments).items()
        if name not in ("command", "unknown", "default_of") and value != arguments.default_of(name)
    }
    with ignored.noting_unread_flags(arguments, given, reasons or {}) as flags:
        settings = settings_of(flags)
    server.serve(settings)


def server_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    from unflow.compiler.backends.xla import devices
    from unflow.serving.observing import collector

    access_log, log_dir = arguments.access_log, arguments.prediction_log_dir
    return {
        "host": arguments.host.strip("[]") or "127.0.0.1",
        "token": _token(arguments.token_file),
        "workers": arguments.workers or _workers_by_default(),
        "device": devices.chosen(arguments.device),
        "joins": not arguments.no_join,
        "max_queue": arguments.max_queue,
        "max_request_bytes": arguments.max_request_mb << 20,
        "client_timeout": arguments.client_timeout,
        "drain_timeout": arguments.drain_timeout,
        "allow_remote_reload": arguments.allow_remote_reload,
        "access_log": access_log and os.path.expanduser(access_log),
        "collector": collector.from_environment(),
        "prediction_log_dir": log_dir and os.path.realpath(os.path.expanduser(log_dir)),
        "prediction_log_bytes": arguments.prediction_log_mb << 20,
        "plugins": tuple(arguments.plugin),
        "model_plugins": tuple(arguments.model_plugin),
        "shared_inputs": tuple(arguments.shared_input),
        **precision_settings(arguments),
    }


def _workers_by_default() -> int:
    try:
        return positive(text) if (text := os.environ.get("UNFLOW_WORKERS")) else 0
    except argparse.ArgumentTypeError as error:
        raise Error(f"UNFLOW_WORKERS: {error}") from None


def read_text(path: str) -> str:
    from unflow.serving.config_files import reading

    with reading(path, comments=False) as text:
        return text


def _token(path: str | None) -> str | None:
    from unflow.serving.protocols.access import choose_token

    return choose_token(None if path is None else read_text(path), path or "")

"""What the commands that report on a model share."""

import argparse
import math
import os
import sys
from collections.abc import Mapping
from typing import Any

from unflow.cli import options
from unflow.errors import Error


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def add_model(parser: argparse.ArgumentParser, usual_tags: str = "serve") -> None:
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument(
        "model", metavar="MODEL", nargs="?", help="a SavedModel, a Keras file, a frozen graph or a meta graph"
    )
    what.add_argument("--example", action="store_true", help="take the small ranking model that is built in")
    parser.add_argument(
        "--tags", type=options.tags, help=f"the meta graph's tags, with commas between them ({usual_tags})"
    )
    options.add_plugin(parser)
    add_json(parser)


def add_requests(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--input", metavar="FILE", help="requests: JSON, npz, npy, a prediction log or an EAS PredictRequest")
    add("--signature", metavar="NAME", help="the signature to call (serving_default)")
    add(
        "--output",
        metavar="NAME",
        action="append",
        default=[],
        help="compute only this output; may be repeated",
    )
    add("--batch", metavar="ROWS", type=options.positive, help="the rows of a made-up request")
    add("--threads", metavar="N", type=options.positive, help="threads inside one call (all cores)")
    options.add_device(parser)
    options.add_precision(parser, "--input, or the model's warm-up requests")


def model_path(arguments: argparse.Namespace) -> str:
    """The model to open, after loading its plugins."""
    from unflow import example
    from unflow._process import plugins

    plugins.load(arguments.plugin)
    return example.PATH if arguments.example else arguments.model


def request_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    return {
        "tags": arguments.tags,
        "signature": arguments.signature,
        "outputs": arguments.output,
        "batch": arguments.batch,
        "threads": arguments.threads,
        "device": arguments.device,
        **options.precision_settings(arguments),
    }


def report(arguments: argparse.Namespace, data: Any, text: object) -> None:
    import json

    output = json.dumps(_plain(data), indent=2) if arguments.json else str(text)
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(output.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        pass
    except OSError as error:
        raise Error(f"cannot write standard output: {error.strerror}") from None
    finally:
        settle_output()


def settle_output() -> None:
    """Flush standard output, or else drop what it holds. Python would fail on that again at its exit."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _plain(value: Any) -> Any:
    """Strict JSON: numbers that are not finite are strings, and so are bytes."""
    if fields := getattr(value, "__dataclass_fields__", None):
        value = {name: getattr(value, name) for name, field in fields.items() if field.repr}
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return str(value)

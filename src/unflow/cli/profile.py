"""Show where a model's time and memory go, by its own nodes and scopes.

It times the first request of --input, or one that is made up from the signature.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from unflow.cli import options, reporting
from unflow.errors import Error


def add_arguments(parser: argparse.ArgumentParser) -> None:
    reporting.add_model(parser)
    reporting.add_requests(parser)
    add = parser.add_argument
    add("--runs", metavar="N", type=options.positive, help="calls to time (as many as take a second)")
    add("--top", metavar="N", type=options.positive, default=20, help="nodes and ops to list (20)")
    add("--html", metavar="FILE", type=Path, help="write a page with charts")
    add("--trace", metavar="FILE", type=Path, help="write a trace for Perfetto")
    add("--run-metadata", metavar="FILE", type=Path, help="write a RunMetadata for TensorFlow's timeline")
    add("--overwrite", action="store_true", help="replace those files if they exist")


def run(arguments: argparse.Namespace) -> None:
    from unflow.formats.replacing import check_free, replacing
    from unflow.tools import profile_files
    from unflow.tools.profiling import profile

    writers: list[tuple[Path | None, Callable[[Any], bytes]]] = [
        (arguments.html, lambda found: profile_files.page(found).encode()),
        (arguments.trace, lambda found: profile_files.trace(found).encode()),
        (arguments.run_metadata, lambda found: profile_files.run_metadata(found).SerializeToString()),
    ]
    paths = [path.resolve() for path, _ in writers if path]
    if len(set(paths)) < len(paths):
        raise Error("--html, --trace and --run-metadata need a file each")
    for path in paths:
        check_free(path, arguments.overwrite)
    found = profile(
        reporting.model_path(arguments),
        arguments.input,
        runs=arguments.runs,
        **reporting.request_settings(arguments),
    )
    for destination, write in writers:
        if destination:
            with replacing(destination, arguments.overwrite) as stream:
                stream.write(write(found))
    reporting.report(arguments, found, found.format(arguments.top))

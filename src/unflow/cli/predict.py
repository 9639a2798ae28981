"""Score the rows of files.

INPUT is a CSV, TSV, JSON Lines, Parquet, npy, npz or TFRecord file, which may be gzipped; an image or a
sound; a folder; a Delta table; a glob; or - for standard input. Columns, and partition folders such as
day=2024-01-02, are matched with the model's inputs by name.
"""

import argparse
import atexit
import codecs
import gc
import sys

from unflow._process.terminal import counted, shown
from unflow.cli import options, reporting
from unflow.errors import Error

_INPUT_FORMATS = ("csv", "tsv", "jsonl", "parquet", "npy", "npz", "tfrecord", "files")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL")
    add("inputs", metavar="INPUT", nargs="+")
    what = "a .csv, .tsv, .jsonl or .parquet file (JSON Lines on standard output)"
    add("-o", "--output", type=options.filled, help=what)
    add("--output-format", choices=("csv", "tsv", "jsonl", "parquet"), help="(by the output's suffix)")
    names = {"metavar": "NAME,...", "type": options.tags, "action": "extend", "default": []}
    add("--keep", **names, help="columns to carry through, such as ids")  # type: ignore[arg-type]
    add("--outputs", **names, help="the outputs, or the tensors of a graph, to compute (all)")  # type: ignore[arg-type]
    add("--bytes", **names, help="outputs that are not text: binary in Parquet, else base64")  # type: ignore[arg-type]
    add(
        "--rejects",
        metavar="FILE",
        type=options.filled,
        help="write the rows that fail here, and score the rest",
    )
    what = "in CSV and TSV, put no ' before text that a spreadsheet would run, such as =A1"
    add("--verbatim", action="store_true", help=what)
    add("--overwrite", action="store_true", help="replace the output and the rejects if they exist")
    add("--signature", metavar="NAME", help="(serving_default, or the only one)")
    add("--tags", type=options.tags, help="the meta graph's tags, with commas between them (serve)")
    add("-q", "--quiet", action="store_true", help="show no progress bar and no summary")
    options.add_plugin(parser)
    options.add_precision(parser)

    add = parser.add_argument_group("reading").add_argument
    add("--format", choices=_INPUT_FORMATS, help="(by content and suffix); with files, each file is one row")
    what = "read an input from another column, or from several; may be repeated"
    add("--column", metavar="INPUT=COLUMN,...", type=_mapping, action="append", default=[], help=what)
    add("--encoding", type=_encoding, default="utf-8", help="of text files (utf-8)")
    add("--delimiter", metavar="CHAR", type=_delimiter, help="(the header's: comma, semicolon, tab or bar)")
    add("--no-quotes", action="store_true", help="quotes are ordinary characters")
    add("--decimal", metavar="MARK", choices=(".", ","), help="the decimal mark (as the numbers show)")
    add("--missing", metavar="NUMBER", type=float, help="stands in for missing numbers; may be nan")
    add("--list-separator", metavar="TEXT", help="between the values of a cell that holds several")
    what = (
        "fill short lists up to the model's length, with this value (0, or the empty string); may be repeated"
    )
    pad = {"nargs": "?", "const": ("", "0"), "type": _padding, "action": "append", "default": []}
    add("--pad", metavar="[INPUT=]VALUE", **pad, help=what)  # type: ignore[arg-type]
    add("--pad-start", action="store_true", help="put the padding before the values, and not after them")

    running = parser.add_argument_group("running")
    options.add_device(running)
    add = running.add_argument
    add("--batch-size", metavar="ROWS", type=options.positive, help="rows in a call (512, fewer if large)")
    add("--threads", metavar="N", type=options.positive, help="calls at once (the cores)")
    add(
        "--ray",
        metavar="ADDRESS",
        nargs="?",
        const="local",
        type=options.filled,
        help="run on this Ray cluster, or on a new local one",
    )
    add("--actors", metavar="N", type=options.positive, help="the most Ray actors (one a free core, or GPU)")


def _mapping(text: str) -> tuple[str, tuple[str, ...]]:
    name, _, columns = text.partition("=")
    if not options.tags(columns):
        raise argparse.ArgumentTypeError(f"{text!r} is not INPUT=COLUMN")
    return name.strip().removesuffix(":0"), options.tags(columns)


def _padding(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if equals and name.strip():
        return name.strip().removesuffix(":0"), value
    try:
        float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is neither a number nor INPUT=VALUE") from None
    return "", text


def _encoding(text: str) -> str:
    try:
        "".encode(text)
    except LookupError:
        raise argparse.ArgumentTypeError(f"{text!r} is not an encoding") from None
    return codecs.lookup(text).name


def _delimiter(text: str) -> str:
    text = "\t" if text in ("\\t", "tab") else text
    if len(text) != 1 or not text.isascii() or text in '"\r\n\0':
        raise argparse.ArgumentTypeError(f"{text!r} cannot be a delimiter, which is one ASCII character")
    return text


def run(arguments: argparse.Namespace) -> None:
    output = None if arguments.output == "-" else arguments.output
    if arguments.actors and not arguments.ray:
        raise Error("--actors needs --ray")
    if arguments.pad_start and not arguments.pad:
        raise Error("--pad-start needs --pad")
    if arguments.output_format == "parquet" and not output and sys.stdout.isatty():
        raise Error("Parquet is not for a terminal: give --output")
    # Collecting among the modules and the compiler's objects would take a fifth of the start and the exit.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    if arguments.ray:
        import unflow.ray  # noqa: F401 (names its extra before any work is done)
    from unflow.batch import job
    from unflow.batch.settings import Settings

    settings = Settings(
        model=arguments.model,
        tags=arguments.tags,
        plugins=tuple(arguments.plugin),
        signature=arguments.signature,
        outputs=tuple(dict.fromkeys(arguments.outputs)) or None,
        keep=tuple(dict.fromkeys(arguments.keep)),
        renamed=dict(arguments.column),
        batch_size=arguments.batch_size,
        reject_rows=bool(arguments.rejects),
        input_format=arguments.format,
        encoding=arguments.encoding,
        delimiter=arguments.delimiter,
        quotes=not arguments.no_quotes,
        decimal=arguments.decimal,
        missing=arguments.missing,
        list_separator=arguments.list_separator,
        padding=dict(arguments.pad),
        pads_start=arguments.pad_start,
        **options.precision_settings(arguments),
    )
    destination = job.Destination(
        output,
        arguments.output_format,
        arguments.rejects,
        tuple(arguments.bytes),
        arguments.overwrite,
        arguments.verbatim,
    )
    watched = sys.stderr.isatty() and not arguments.quiet and bool(output or not sys.stdout.isatty())
    try:
        summary = job.run(
            settings,
            arguments.inputs,
            destination,
            threads=arguments.threads,
            device=arguments.device,
            ray=arguments.ray,
            actors=arguments.actors,
            progress=watched,
        )
    except BrokenPipeError:  # As under `head`.
        raise SystemExit(141) from None
    finally:
        reporting.settle_output()
    escaped, left_out = summary.escaped, len(summary.left_out)
    notes = [
        summary.rejected and f"{summary.rejected:,} rejected, see {arguments.rejects}",
        summary.skipped and f"{summary.skipped:,} blank or title rows skipped",
        summary.resumed and f"{summary.resumed:,} parts taken from an earlier run",
        escaped
        and f"{counted(escaped, 'cell')} that a spreadsheet would run got a leading ' (see --verbatim)",
        left_out
        and f"{counted(left_out, 'hidden or uncommitted path')} left out, such as {summary.left_out[0]}",
    ]
    if not arguments.quiet and (watched or any(notes)):
        notes.insert(0, f"{summary.scored:,} rows scored")
        print(shown("; ".join(note for note in notes if isinstance(note, str))), file=sys.stderr)

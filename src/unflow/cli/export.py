"""Write a signature as a standard ONNX model.

Strings and look-up tables cannot be exported. The error names them, and the tensors to start --from.
"""

import argparse

from unflow.cli import reporting


def _shape(text: str) -> tuple[str, list[int | str | None]]:
    name, _, rest = text.rpartition("=")
    sizes = [size.strip() for size in rest.strip("[]() ").split(",") if size.strip()]
    if not name or not all(size.isidentifier() or size.isdecimal() or size in ("?", "-1") for size in sizes):
        raise argparse.ArgumentTypeError(f"{text!r} is not an input and its sizes, such as image=batch,?,?,3")
    return name, [
        None if size in ("?", "-1", "None") else int(size) if size.isdecimal() else size for size in sizes
    ]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    reporting.add_model(parser)
    add, many = parser.add_argument, "; may be repeated"
    add("destination", metavar="OUT.onnx")
    add(
        "--signature",
        metavar="NAME",
        default="serving_default",
        help="the signature to write (serving_default)",
    )
    add("--output", metavar="NAME", action="append", help=f"write only this output, or this tensor{many}")
    add(
        "--from",
        dest="start",
        metavar="TENSOR",
        action="append",
        default=[],
        help=f"make this an input{many}",
    )
    what = f"fix or name an input's sizes, as in image=batch,?,?,3{many}"
    add("--shape", metavar="INPUT=SIZES", type=_shape, action="append", default=[], help=what)
    add("--no-checks", action="store_true", help="leave out assertions and checks of sizes")
    add("--overwrite", action="store_true", help="replace OUT.onnx if it exists")


def run(arguments: argparse.Namespace) -> None:
    import unflow

    written = unflow.export_onnx(
        unflow.load(reporting.model_path(arguments), arguments.tags, device="cpu"),
        arguments.destination,
        signature=arguments.signature,
        outputs=arguments.output,
        start=arguments.start,
        shapes=dict(arguments.shape),
        checks=not arguments.no_checks,
        overwrite=arguments.overwrite,
    )
    reporting.report(arguments, written, written)

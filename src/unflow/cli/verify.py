"""Check that unflow gives a model the same answers as TensorFlow, a live service or a log.

With none of those, it compares the compiled plan with the model's plain program, and names any rewrite
or back end that makes them differ. With --precision, it reports what that gains and costs.

Requests come from --input, or else the model's warm-up file, or else are made up from the signature.
The exit status is 1 if the answers differ.
"""

import argparse

from unflow.cli import options, reporting
from unflow.errors import Error


def add_arguments(parser: argparse.ArgumentParser) -> None:
    reporting.add_model(parser)
    add = parser.add_mutually_exclusive_group().add_argument
    add(
        "--python",
        metavar="PATH",
        help="an interpreter or environment that has TensorFlow 1.15 or 2, and Keras for its files",
    )
    add("--url", help="the model on TensorFlow Serving or PAI-EAS, as unflow.Client takes it")
    add(
        "--log",
        metavar="FILE",
        help="PredictionLog records with responses: a TFRecord file, or a server's prefix",
    )
    reporting.add_requests(parser)
    add = parser.add_argument
    add("--reference-model", metavar="MODEL", help="what TensorFlow loads, if not the same model")
    add(
        "--op-library",
        metavar="MODULE|FILE",
        action="append",
        default=[],
        help="ops for TensorFlow to load first, such as tensorflow_text or my_ops.so; may be repeated",
    )
    add("--token-file", metavar="FILE", type=options.filled, help="send the service the token in this file")
    add("--ca-file", metavar="FILE", type=options.filled, help="trust these certificates for the service")
    add("--rtol", type=options.tolerance, help="the relative difference to allow (1e-4 for float32)")
    add("--atol", type=options.tolerance, help="the absolute one (for float32, 1e-5 of the largest value)")
    add("--limit", metavar="N", type=options.positive, help="stop after this many requests")
    add(
        "--top-k",
        metavar="K",
        type=options.positive,
        default=5,
        help="with --precision, ranks to compare (5)",
    )


def run(arguments: argparse.Namespace) -> None:
    from unflow import example
    from unflow.tools.verification import verify

    has_sample = arguments.example and not (arguments.input or arguments.log or arguments.batch)
    found = verify(
        reporting.model_path(arguments),
        example.REQUEST if has_sample else arguments.input,
        python=arguments.python,
        url=arguments.url,
        log=arguments.log,
        reference_model=arguments.reference_model,
        op_libraries=arguments.op_library,
        token=arguments.token_file and options.read_text(arguments.token_file),
        ca_file=arguments.ca_file,
        rtol=arguments.rtol,
        atol=arguments.atol,
        limit=arguments.limit,
        top_k=arguments.top_k,
        **reporting.request_settings(arguments),
    )
    reporting.report(arguments, found, found)
    if not found.passed:
        raise Error(found.verdict)

"""Serve a model by TensorFlow Serving's protocols, the Open Inference Protocol, PAI-EAS's and SageMaker's.

MODEL is a SavedModel, a Keras file, a frozen graph, or a folder of numbered versions, which is watched. It
may be an s3://, gs:// or oss:// URL.
"""

import argparse
import os
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any

from unflow.cli import options, sagemaker
from unflow.errors import Error

if TYPE_CHECKING:
    from unflow.serving.settings import Settings

_HTTP_PORT = 8501


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("model", metavar="MODEL", nargs="?", type=options.filled)
    what.add_argument("--example", action="store_true", help="serve a small ranking model that is built in")
    file: dict[str, Any] = {"metavar": "FILE", "type": options.filled}
    what.add_argument("--config", **file, help="serve the models of a TensorFlow Serving config")
    what.add_argument(
        "--sagemaker",
        metavar="FOLDER",
        type=options.filled,
        nargs="?",
        const=sagemaker.FOLDER,
        help=f"serve as SageMaker's container does, from {sagemaker.FOLDER} and on port {sagemaker.PORT}",
    )
    add = parser.add_argument
    add("--name", type=options.filled, help="the model's name in URLs (that of its folder)")
    add("--http-port", metavar="PORT", type=options.port, help="every HTTP route (8501; 0 is any)")
    add("--grpc-port", metavar="PORT", type=options.port, help="gRPC, which is off without this")
    add("--tags", type=options.tags, help="the meta graph's tags, with commas between them (serve)")
    add("--warm-up", "--warmup", **file, help="a serialized EAS PredictRequest to send first")
    add("--no-self-check", action="store_true", help="do not compare first answers with the plain program's")
    add("--threads", metavar="N", type=options.positive, help="threads inside one run (the worker's cores)")
    add("--timeout", metavar="S", type=options.seconds, default=30, help="a request's deadline (30)")
    add("--max-batch", metavar="ROWS", type=options.positive, help="join requests into batches of this size")
    add("--batch-wait", metavar="S", type=options.pause, help="time that a batch waits to fill (0)")
    add("--cors", action="store_true", help="let any web page call the REST API")
    add("--tls-cert", **file, help="serve by TLS with this PEM certificate")
    add("--tls-key", **file, help="its key, unless the certificate's file holds it")
    add("--tls-client-ca", **file, help="demand a client certificate that this authority signed")
    options.add_server(parser)


def run(arguments: argparse.Namespace) -> None:
    _check(arguments)
    options.serve(arguments, settings_of)


def settings_of(arguments: argparse.Namespace) -> "Settings":
    from unflow import example
    from unflow.serving import config_files
    from unflow.serving.settings import Batching, ModelConfig, Settings, Tls

    models: tuple[ModelConfig, ...] = ()
    if not (arguments.config or arguments.sagemaker):
        path = config_files.absolute(
            os.path.expanduser(example.PATH if arguments.example else arguments.model)
        )
        models = (ModelConfig(arguments.name or ("example" if arguments.example else _name_of(path)), path),)
    tls = None
    if arguments.tls_cert:
        files = (arguments.tls_cert, arguments.tls_key or arguments.tls_cert)
        client_ca = arguments.tls_client_ca and options.read_text(arguments.tls_client_ca)
        tls = Tls(options.read_text(files[0]), options.read_text(files[1]), client_ca)
    rows = arguments.max_batch
    settings = Settings(
        models=models,
        config_file=arguments.config,
        config_poll=1,
        tags=arguments.tags,
        eas_warm_up_file=arguments.warm_up,
        self_check=not arguments.no_self_check,
        batching=rows and Batching(rows, arguments.batch_wait or 0, max(10, 128 // rows)),
        http_port=_HTTP_PORT if arguments.http_port is None else arguments.http_port,
        grpc_port=arguments.grpc_port,
        http_tls=tls,
        grpc_tls=tls,
        cors=arguments.cors,
        op_threads=arguments.threads,
        http_timeout=arguments.timeout,
        grpc_timeout=arguments.timeout,
        sample=example.REQUEST if arguments.example else None,
        **options.server_settings(arguments),
    )
    return sagemaker.adapted(settings, arguments) if arguments.sagemaker else settings


def _check(arguments: argparse.Namespace) -> None:
    if arguments.config and (arguments.name or arguments.warm_up):
        raise Error("--name and --warm-up are for one model, not for --config")
    if arguments.sagemaker and arguments.name:
        raise Error("with --sagemaker, the models have the names of their folders, so --name cannot be given")
    if arguments.name and "/" in arguments.name:
        raise Error(f"--name cannot hold a slash, as {arguments.name!r} does")
    if (arguments.tls_key or arguments.tls_client_ca) and not arguments.tls_cert:
        raise Error("--tls-key and --tls-client-ca need --tls-cert")
    if arguments.batch_wait and not arguments.max_batch:
        raise Error("--batch-wait needs --max-batch")
    if arguments.grpc_port and arguments.grpc_port == (
        _HTTP_PORT if arguments.http_port is None else arguments.http_port
    ):
        raise Error("--http-port and --grpc-port must differ")


def _name_of(path: str) -> str:
    """`ranker` for ranker, ranker/7, ranker/7/saved_model.pb and ranker.pb."""
    place = PurePosixPath(path)
    if place.stem == "saved_model" and place.suffix:
        place = place.parent
    if place.name.isdigit():
        place = place.parent
    return (place.stem if place.suffix in (".pb", ".pbtxt", ".meta") else place.name) or "model"

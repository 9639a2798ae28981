"""Reads from OpenTelemetry's standard variables where traces are to go."""

import os
from importlib.metadata import PackageNotFoundError, version
from urllib.parse import urlsplit

from unflow.serving import ignored
from unflow.serving.settings import Collector

_OTLP = "OTEL_EXPORTER_OTLP_"
_PACKAGES = {
    "console": "opentelemetry-sdk",
    "grpc": "opentelemetry-exporter-otlp-proto-grpc",
    "http/protobuf": "opentelemetry-exporter-otlp-proto-http",
}
_GRPC_PORT = 4317


class _Unusable(Exception):
    """The variables ask for traces in a way that cannot be followed."""


def from_environment() -> Collector | None:
    """The collector that the environment names. Unlike the SDK, this never falls back on localhost.

    Platforms set these variables for every container, so a fault in them does not stop the server.
    """
    given = {
        name: text for name, value in os.environ.items() if name[:5] == "OTEL_" and (text := value.strip())
    }
    exporter = given.get("OTEL_TRACES_EXPORTER", "otlp").lower()
    if not given or exporter == "none" or given.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return None
    try:
        if exporter not in ("otlp", "console"):
            raise _Unusable("OTEL_TRACES_EXPORTER must be otlp, console or none")
        collector = _otlp(given) if exporter == "otlp" else Collector("console")
        version(_PACKAGES[collector.protocol])
    except (_Unusable, PackageNotFoundError) as error:
        reason = str(error) if isinstance(error, _Unusable) else "traces need unflow's extra `otel`"
        ignored.say(ignored.listing(given), reason)
        return None
    if others := [name for name in given if {"METRIC", "METRICS", "LOGS", "BLRP"} & set(name.split("_"))]:
        ignored.say(ignored.listing(others), "only traces are sent by OpenTelemetry")
    return collector


def _otlp(given: dict[str, str]) -> Collector:
    own = given.get(f"{_OTLP}TRACES_ENDPOINT")
    if not (endpoint := own or given.get(f"{_OTLP}ENDPOINT")):
        raise _Unusable(f"traces need {_OTLP}ENDPOINT, and no default is tried")
    try:
        url = urlsplit(endpoint if "://" in endpoint else f"//{endpoint}")
        usual = "grpc" if url.port == _GRPC_PORT else "http/protobuf"
    except ValueError:
        raise _Unusable("the endpoint is not a URL") from None
    protocol = (given.get(f"{_OTLP}TRACES_PROTOCOL") or given.get(f"{_OTLP}PROTOCOL") or usual).lower()
    if protocol not in ("grpc", "http/protobuf"):
        raise _Unusable("the protocol must be http/protobuf or grpc")
    if not url.hostname or (protocol != "grpc" and url.scheme not in ("http", "https")):
        raise _Unusable("the endpoint must be http:// or https:// and a host")
    return Collector(protocol, endpoint if own or protocol == "grpc" else f"{endpoint.rstrip('/')}/v1/traces")

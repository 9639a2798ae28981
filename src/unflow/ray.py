"""unflow on Ray: a cluster that keeps to itself, and the HTTP server as a Ray Serve deployment."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

from unflow._process.cpus import available_cpus
from unflow._process.extras import require
from unflow.compiler.backends.xla import devices
from unflow.errors import Error, InputError

require("ray", "Running on Ray")

__all__ = ["application", "connected", "init"]

_ONGOING_REQUESTS = 64


def init(address: str = "local", **options: Any) -> None:
    """`ray.init` without usage reports or probes of the network. "local" starts a cluster on loopback.

    `options` are those of `ray.init`.
    """
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Despite its name, this is what makes Ray take loopback for its address on any system. Otherwise it
    # finds the address by a socket to 8.8.8.8. A driver that joins a cluster takes its node's address.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    import ray
    from ray._private import ray_constants, services
    from ray._private.node import Node

    ray_constants.ENABLE_RAY_CLUSTER = False  # It is read once, and Ray may have been imported before.
    options = {"logging_level": logging.WARNING, **options}
    if address == "local":
        # Ray asks Google's metadata server about any TPU that it finds.
        resources = {"TPU": 0, **options.get("resources", {})}
        options = {
            "num_cpus": available_cpus(),
            **options,
            "resources": resources,
            "include_dashboard": False,
        }
    # Ray forks to start its processes. If a gRPC channel is open here, gRPC starts its threads again in the
    # child, and they abort it on finding their descriptors closed. `exec` closes those in any case.
    popen = services.ConsolePopen
    spawn = functools.partialmethod(popen.__init__, close_fds=False)
    # Even with the dashboard and usage reports off, Ray starts the dashboard's process, whose one task is
    # then to ask three clouds' metadata servers where it is. No option prevents that.
    with mock.patch.object(Node, "start_api_server"), mock.patch.object(popen, "__init__", spawn):
        try:
            ray.init(address, **options)
        except (ConnectionError, ValueError) as error:
            raise Error(f"cannot use the Ray cluster {address!r}: {error}", code="UNAVAILABLE") from None


@contextlib.contextmanager
def connected(address: str) -> Iterator[None]:
    """Uses this process's connection if it has one, and otherwise makes one and ends it."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield
        return
    with contextlib.redirect_stdout(sys.stderr):  # Standard output may be taking the scores.
        init(address, log_to_driver=False)
        try:
            yield
        finally:
            sys.modules["ray"].shutdown()


def gpus_for(device: str) -> int:
    """How many GPUs an actor reserves for a device. Ray then shows it only its own."""
    found = devices.parse(device)
    if found and found.number:
        raise InputError(f"Ray gives each actor its GPU, so the device is 'cuda' and not {device!r}")
    return int(bool(found and found.platform == "cuda"))


def _listen_on_the_nodes_address_only() -> None:
    """A replica opens a port for other replicas on every interface, even in a cluster on loopback."""
    import ray
    from ray._common.network_utils import build_address
    from ray._common.tls_utils import add_port_to_grpc_server
    from ray.serve._private import replica

    address = build_address(ray.util.get_node_ip_address(), 0)
    replica.add_port_to_grpc_server = lambda server, _: add_port_to_grpc_server(server, address)


class Replica:
    """The server's HTTP application, on the event loop of a Ray Serve replica."""

    def __init__(self, settings: Any) -> None:
        from unflow._process import plugins
        from unflow.serving import device, server
        from unflow.serving.core import Core
        from unflow.serving.protocols import front_ends
        from unflow.serving.versions.catalog import Catalog
        from unflow.serving.versions.copies import Scratch
        from unflow.serving.versions.lifecycle import Lifecycle

        self._scratch = Scratch()
        _listen_on_the_nodes_address_only()
        plugins.load(settings.plugins)
        settings = device.take(settings)
        catalog = Catalog(settings)
        lifecycle = Lifecycle(settings, catalog, self._scratch)
        lifecycle.start()
        self._application = front_ends.application(Core(catalog, server.LocalControl(lifecycle)))

    def __serve_build_asgi_app__(self) -> Any:
        async def below_prefix(scope: dict[str, Any], receive: Any, send: Any) -> None:
            if scope["type"] != "http":
                return
            prefix = scope.get("root_path", "").rstrip("/")
            path, raw_path = (
                scope["path"].removeprefix(prefix),
                scope["raw_path"].removeprefix(prefix.encode()),
            )
            await self._application({**scope, "path": path, "raw_path": raw_path}, receive, send)

        return below_prefix

    def __del__(self) -> None:
        self._scratch.remove()


def application(
    model: str | os.PathLike[str],
    name: str,
    *,
    token: str | None = None,
    tags: tuple[str, ...] | None = None,
    plugins: tuple[str, ...] = (),
    threads: int = 1,
    device: str | None = None,
    precision: str | None = None,
    calibration: str | None = None,
    tolerance: float | None = None,
    **options: Any,
) -> Any:
    """What `ray.serve.run` takes. It answers EAS and REST requests as `unflow serve` does.

    Every node must be able to read `model`. A replica reserves `threads` cores and, with the `device`
    "cuda", a GPU. `options` are those of `ray.serve.deployment`, such as `num_replicas` and
    `autoscaling_config`. `precision`, `calibration` and `tolerance` are as the server's options.
    """
    from ray import serve

    from unflow.serving import config_files
    from unflow.serving.protocols import access
    from unflow.serving.settings import ModelConfig, Settings

    device = devices.chosen(device)
    actor = {"num_cpus": threads, **({"num_gpus": 1} if gpus_for(device) else {})}
    actor |= options.pop("ray_actor_options", {})
    settings = Settings(
        models=(ModelConfig(name, config_files.absolute(os.path.expanduser(model))),),
        token=access.choose_token(token, "the argument `token`"),
        host="",  # Ray Serve chooses it.
        tags=tags,
        plugins=plugins,
        op_threads=threads,
        device=device,
        # Ray does not keep replicas that share a GPU to their shares of its memory.
        device_memory_share=devices.USUAL_FRACTION * min(actor.get("num_gpus", 0), 1),
        precision=precision,
        calibration=calibration and os.path.abspath(calibration),
        tolerance=tolerance,
        max_queue=options.get("max_ongoing_requests", _ONGOING_REQUESTS),
    )
    options = {"name": name, "max_ongoing_requests": _ONGOING_REQUESTS, "ray_actor_options": actor, **options}
    return serve.deployment(**options)(serve.ingress()(Replica)).bind(settings)

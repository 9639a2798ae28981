"""The addresses that the server listens on."""

import contextlib
import socket
from dataclasses import dataclass

from unflow.errors import Error
from unflow.serving.settings import Settings


@dataclass(frozen=True)
class Ports:
    """The places that the server has reserved to listen on."""

    http: socket.socket | None
    """A bound socket, which refuses connections until `listen` is called."""
    grpc: int | None
    grpc_socket: str | None
    grpc_holder: socket.socket | None = None
    """A socket that keeps gRPC's port while the models load, since gRPC must bind it itself."""

    def hand_over_grpc(self) -> None:
        """Free gRPC's port, just before it is opened. Raises an error if another server listens there by now.

        Workers share their port, and would share it with that server too.
        """
        if holder := self.grpc_holder:
            host, port, *_ = holder.getsockname()
            holder.close()
            _bind(host, port).close()


def reserve(settings: Settings) -> Ports:
    """Bind the ports, so that a taken one is an error at once. None opens until there is a model to serve."""
    http = None if settings.http_port is None else _bind(settings.host, settings.http_port)
    holder = None if settings.grpc_port is None else _bind(settings.host, settings.grpc_port)
    return Ports(http, holder.getsockname()[1] if holder else None, settings.grpc_socket, holder)


def _bind(host: str, port: int) -> socket.socket:
    """Bind a port. As for gRPC, `::` is every address of IPv4, and of IPv6 where the system has it."""
    if host == "::" and not socket.has_dualstack_ipv6():
        host = "0.0.0.0"
    with contextlib.ExitStack() as on_failure:
        try:
            bound = on_failure.enter_context(
                socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
            )
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if host == "::":
                bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            bound.bind((host, port))
        except (OSError, TypeError) as error:  # The second is for a name that DNS cannot spell.
            raise _unavailable(host, port, error) from None
        on_failure.pop_all()
    return bound


def listen(bound: socket.socket, backlog: int) -> None:
    """Open a port. This can fail too, because two servers that start together can both bind it."""
    try:
        bound.listen(backlog)
    except OSError as error:
        host, port, *_ = bound.getsockname()
        raise _unavailable(host, port, error) from None


def _unavailable(host: str, port: int, error: Exception) -> Error:
    reason = getattr(error, "strerror", None) or error
    return Error(f"cannot listen on {address(host, port)}: {reason}", code="UNAVAILABLE")


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

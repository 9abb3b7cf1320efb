"""Addresses, and the options of every gRPC channel and server."""

from __future__ import annotations

import ipaddress
import re
import socket
from typing import NamedTuple

import grpc

from ftcluster.errors import UserError
from ftcluster.security import Tls

Options = list[tuple[str, int]]

MAX_REQUEST_BYTES = 16 << 20  # from a client, on gRPC and HTTP alike
MAX_HOP_BYTES = (1 << 31) - 1  # between daemons, and to a client

# A caller closes an idle connection before the coordinator would, which gRPC reports on the
# caller's terminal. It may take twice this long.
_IDLE_MS = 20_000


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Address:
        host, _, port = text.strip().rpartition(":")
        if not (re.fullmatch(r"[^/\s]+", host) and re.fullmatch(r"\d{1,5}", port, re.ASCII)):
            raise UserError(f"{text!r} is not an address: write HOST:PORT, as in 127.0.0.1:8100")
        if int(port) > 65535:
            raise UserError(f"{text!r} is not an address: a port is at most 65535")
        return cls(host.strip("[]"), int(port))

    @classmethod
    def parse_list(cls, text: str) -> list[Address]:
        """Addresses with commas between them, each once, in their order."""
        return list(dict.fromkeys(map(cls.parse, text.split(","))))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_wildcard(self) -> bool:
        return self.host in ("0.0.0.0", "::")

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET6 if ":" in self.host else socket.AF_INET


def keepalive(timeout_s: float, patient: bool = False) -> Options:
    """Make a connection fail once its peer has been silent for about `timeout_s`.

    keepalive_timeout_ms sets TCP_USER_TIMEOUT, which finds a host that acknowledges no byte. Only
    ping_timeout_ms finds a frozen process, but a ping also waits behind the data on a slow link.
    So a `patient` connection, whose peer is watched in other ways, gives a ping ten minutes.
    """
    period_ms, patience_ms = round(timeout_s * 250), round(timeout_s * 1000)
    return [
        ("grpc.keepalive_time_ms", period_ms),
        ("grpc.keepalive_timeout_ms", patience_ms),
        ("grpc.http2.ping_timeout_ms", max(patience_ms, 600_000) if patient else patience_ms),
        ("grpc.http2.max_pings_without_data", 0),
    ]


def channel_options(timeout_s: float = 60, *, patient: bool = False) -> Options:
    return [
        ("grpc.max_receive_message_length", MAX_HOP_BYTES),
        ("grpc.enable_http_proxy", 0),  # or even loopback calls would go to $http_proxy
        ("grpc.use_local_subchannel_pool", 1),  # a new channel owes no backoff to an old one
        ("grpc.initial_reconnect_backoff_ms", 200),
        ("grpc.max_reconnect_backoff_ms", 400),
        ("grpc.dns_min_time_between_resolutions_ms", 1000),  # a restarted pod has a new address
        ("grpc.client_idle_timeout_ms", _IDLE_MS),
        *keepalive(timeout_s, patient),
    ]


def server_options(
    max_message_bytes: int, timeout_s: float = 60, *, patient: bool = False
) -> Options:
    return [
        ("grpc.max_receive_message_length", max_message_bytes),
        ("grpc.so_reuseport", 0),  # or a second daemon would silently share the port
        ("grpc.http2.max_ping_strikes", 0),  # accept callers' keepalive at any rate
        *keepalive(timeout_s, patient),
    ]


def open_channel(
    address: Address, tls: Tls | None, timeout_s: float = 60, *, patient: bool = False
) -> grpc.Channel:
    options = channel_options(timeout_s, patient=patient)
    if tls is None:
        return grpc.insecure_channel(str(address), options)
    return grpc.secure_channel(str(address), tls.channel_credentials(), options)


def listening_socket(address: Address, *, dual_stack: bool = False) -> socket.socket:
    """With `dual_stack`, either wildcard takes both IPv4 and IPv6, as it does for gRPC."""
    try:
        if dual_stack and address.is_wildcard and socket.has_dualstack_ipv6():
            return socket.create_server(
                ("::", address.port), family=socket.AF_INET6, backlog=2048, dualstack_ipv6=True
            )
        return socket.create_server(address, family=address.family, backlog=2048)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (")[0]
        raise UserError(f"cannot listen on {address}: {cause}; choose another address") from None


def bind(server: grpc.Server | grpc.aio.Server, address: Address, tls: Tls | None) -> Address:
    """Bind a server's port and return its address. Port 0 takes any free one."""
    listening_socket(address).close()  # gRPC's own error does not say what is wrong
    try:
        if tls is None:
            port = server.add_insecure_port(str(address))
        else:
            port = server.add_secure_port(str(address), tls.server_credentials())
    except RuntimeError:
        cause = "check that the TLS key belongs to the certificate" if tls else "it is in use"
        raise UserError(f"cannot listen on {address}: {cause}") from None
    return address._replace(port=port)

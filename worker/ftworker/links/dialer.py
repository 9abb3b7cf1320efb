"""How this worker calls others."""

import socket
import ssl
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property

from google.protobuf.message import DecodeError

from ftcluster.network import Address
from ftcluster.security import Tls
from ftcluster.v1 import cluster_pb2 as wire
from ftworker.links.connection import PREFACE, Connection, Refused
from ftworker.links.port import OPENING_BYTES, PROBE
from ftworker.links.stream import Stream


@dataclass(frozen=True)
class Dialer:
    name: str
    coordinator_host: str
    token: str | None
    tls: Tls | None
    timeout_s: float

    def resolve(self, advertised: str) -> Address:
        address = Address.parse(advertised)
        return address._replace(host=self.coordinator_host) if address.is_wildcard else address

    def connect(self, peer: wire.Peer, kind: str, *, background: bool = False) -> Connection:
        """Reach the peer's handler of this kind, or raise an OSError.

        The connection fails when the peer's host has taken no byte for `timeout_s`. A frozen
        process is left to the coordinator, so an answer is awaited until `abort`.
        """
        address = self.resolve(peer.address)
        stream = Stream(socket.create_connection(address, self.timeout_s))
        with ExitStack() as on_failure:
            connection = on_failure.enter_context(Connection(stream, background=background))
            stream.timeout_s = self.timeout_s
            stream.expect_progress(self.timeout_s)
            opening = wire.LinkOpening(token=self.token or "", kind=kind, background=background)
            if (found := self._greet(connection, address.host, opening)) != peer.name:
                raise ConnectionError(f"{found} is there")
            stream.timeout_s = None
            on_failure.pop_all()
        return connection

    def fault(self, peer: wire.Peer) -> str | None:
        """Try a link, and say what is wrong with it."""
        try:
            with self.connect(peer, PROBE):
                return None
        except OSError as error:
            return (
                f"the link from {self.name} to {peer.name} at {self.resolve(peer.address)} is down "
                f"({describe(error)}); check the firewall, and that worker's --advertise"
            )

    def _greet(self, connection: Connection, host: str, opening: wire.LinkOpening) -> str:
        """The name of the worker that answers."""
        context = self._tls_context
        try:
            if context:
                connection.stream.start_tls(context, host)
            connection.stream.write(memoryview(PREFACE))
            connection.send(opening.SerializeToString())
            return wire.Identity.FromString(connection.receive(OPENING_BYTES).head).name
        except (Refused, TimeoutError, ssl.SSLCertVerificationError):
            raise
        except (OSError, DecodeError):
            raise ConnectionError("no worker answers, or only one of the two uses TLS") from None

    @cached_property
    def _tls_context(self) -> ssl.SSLContext | None:
        return self.tls.client_context() if self.tls else None


def describe(error: OSError) -> str:
    """The cause, without an error's number or a line of Python's own source."""
    return (error.strerror or str(error)).partition(" (_ssl.c")[0]

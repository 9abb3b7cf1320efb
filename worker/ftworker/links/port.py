"""This worker's one port: who gets in, and which handler serves them."""

import socket
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from google.protobuf.message import DecodeError

from ftcluster.errors import UserError
from ftcluster.network import Address, listening_socket
from ftcluster.security import Gate, Tls, cluster_rule
from ftcluster.v1 import cluster_pb2 as wire
from ftworker.links.connection import PREFACE, Connection
from ftworker.links.health import HealthService
from ftworker.links.stream import Stream

PROBE = "probe"  # the kind of connection that only proves a link
OPENING_BYTES = 1 << 16  # of the first message each way

_PORTS = range(8101, 8101 + 512)
_TIMEOUT_S = 60.0
# Connections that have shown no token. The oldest makes room, so they cannot keep a worker out.
_MOST_STRANGERS = 128

Handler = Callable[[Connection], None]


class Port:
    """A port of None is the first free one from 8101."""

    def __init__(
        self, name: str, host: str, port: int | None, token: str | None, tls: Tls | None
    ) -> None:
        if not (token or Address(host, 0).is_loopback):
            raise UserError(f"other hosts can reach {host}, so set FT_CLUSTER_TOKEN")
        self.name, self._gate = name, Gate(cluster_rule(token))
        self._tls = tls.server_context() if tls else None
        self._listener = _listen(host, port)
        self.address = Address(host, self._listener.getsockname()[1])
        self.bytes_received = Counter[str]()  # by kind of connection
        self._handlers: dict[str, Handler] = {PROBE: lambda _: None}
        self._strangers: dict[Stream, None] = {}  # oldest first
        self._health = HealthService(self._gate)
        self._closed = False
        threading.Thread(target=self._accept, name="port", daemon=True).start()

    def serve(self, kind: str, handler: Handler) -> None:
        """Run `handler` for each connection of this kind, on a thread of its own.

        The connection is closed when it returns, or raises an OSError. A ValueError or a
        DecodeError means that the peer sent nonsense, and refuses it with the error's text.
        """
        self._handlers[kind] = handler

    def close(self) -> None:
        """Take no more connections."""
        self._closed = True
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self._health.close()

    def _accept(self) -> None:
        while not self._closed:
            try:
                stream = Stream(self._listener.accept()[0])
            except OSError:  # out of files, perhaps
                time.sleep(0.1)
                continue
            self._strangers[stream] = None
            for oldest in list(self._strangers)[:-_MOST_STRANGERS]:
                self._strangers.pop(oldest, None)
                oldest.abort()
            threading.Thread(target=self._attend, args=[stream], name="link", daemon=True).start()

    def _attend(self, stream: Stream) -> None:
        with Connection(stream) as connection, suppress(OSError):
            try:
                if handler := self._admit(connection):
                    handler(connection)
            except (ValueError, DecodeError) as error:
                connection.refuse(str(error))
            finally:
                self._strangers.pop(stream, None)

    def _admit(self, connection: Connection) -> Handler | None:
        """The handler of a worker's connection. Any other caller is dealt with here."""
        stream = connection.stream
        stream.timeout_s = _TIMEOUT_S
        stream.expect_progress(_TIMEOUT_S)
        if self._tls:
            stream.start_tls(self._tls, None)
        preface = bytearray(len(PREFACE))
        stream.read(memoryview(preface))
        if preface != PREFACE:
            self._health.serve(stream, bytes(preface))
            return None

        opening = wire.LinkOpening.FromString(connection.receive(OPENING_BYTES).head)
        if refusal := self._gate.refusal("link", f"Bearer {opening.token}"):
            raise ValueError(refusal)
        if opening.kind not in self._handlers:
            raise ValueError(f"{self.name} serves no {opening.kind[:100]!r}")
        self._strangers.pop(stream, None)
        connection.send(wire.Identity(name=self.name).SerializeToString())

        def count(size: int) -> None:
            self.bytes_received[opening.kind] += size

        stream.timeout_s, stream.on_read = None, count
        connection.background = opening.background
        return self._handlers[opening.kind]


def _listen(host: str, port: int | None) -> socket.socket:
    *earlier, final = _PORTS if port is None else [port]
    for candidate in earlier:
        with suppress(UserError):
            return listening_socket(Address(host, candidate), dual_stack=True)
    return listening_socket(Address(host, final), dual_stack=True)

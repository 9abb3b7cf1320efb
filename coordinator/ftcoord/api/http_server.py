"""The HTTP port: uvicorn speaks the protocol, on connections that are accepted and timed here.

asyncio's own listener takes every connection that it is offered, until no file is left.
"""

import asyncio
import logging
import math
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from ftcluster import network
from ftcluster.errors import UserError
from ftcluster.network import Address
from ftcoord.api.refusals import Refusals
from ftcoord.api.statuses import InvalidField, TooManyConnections
from ftcoord.service import Service

log = logging.getLogger(__name__)

_UNSENT_BYTES = 128 << 10  # that the kernel keeps for a client that does not read


class HttpServer(uvicorn.Server):
    """uvicorn as a guest on the daemon's loop, which keeps its own signals and logging."""

    def __init__(self, app: ASGIApp, service: Service, max_connections: int) -> None:
        config = service.config
        # Its warnings are about malformed requests, which are logged as refusals.
        logging.getLogger("uvicorn").setLevel(logging.ERROR)
        settings = uvicorn.Config(
            app,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=math.ceil(config.client_timeout_s),
            ssl_certfile=config.tls.cert if config.tls else None,
            ssl_keyfile=config.tls.key if config.tls else None,
        )
        try:
            settings.load()
        except ssl.SSLError as error:
            raise UserError(f"cannot use the TLS certificate and key for HTTP: {error}") from None
        super().__init__(settings)
        self.refusals = Refusals(service)
        self.timeout_s = config.client_timeout_s
        self.idle: dict[Connection, asyncio.TimerHandle] = {}  # longest first
        self._open: set[Connection] = set()
        self._max_connections = max_connections

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    def start(self, address: Address) -> Address:
        listener = network.listening_socket(address)
        listener.setblocking(False)
        # Accepted sockets inherit these. Nagle's algorithm would hold back tokens.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        self._serving = asyncio.create_task(self.serve(sockets=[]))
        self._accepting = asyncio.create_task(self._accept(listener))
        return address._replace(port=listener.getsockname()[1])

    async def stop(self, grace_s: float) -> None:
        self._accepting.cancel()
        self.should_exit = True
        await asyncio.wait([self._serving], timeout=grace_s)
        for connection in list(self._open):
            connection.close()  # the edge then cancels its work
        await self._serving

    def forget(self, connection: "Connection") -> None:
        self._open.discard(connection)
        if timer := self.idle.pop(connection, None):
            timer.cancel()

    async def _accept(self, listener: socket.socket) -> None:
        with listener:
            while True:
                try:
                    sock, peer = await asyncio.get_running_loop().sock_accept(listener)
                except OSError as error:
                    log.warning("cannot accept an HTTP connection: %s", error.strerror)
                    await asyncio.sleep(0.1)
                    continue
                self._open.add(Connection(self, sock, Address(*peer[:2])))
                await asyncio.sleep(0)  # a flood must leave turns for the streams
                if len(self._open) > self._max_connections:
                    self._make_room()

    def _make_room(self) -> None:
        oldest = next(iter(self.idle))  # the newcomer, at the least
        problem = f"{self._max_connections} are open, so the longest idle was closed"
        self.refusals.note(TooManyConnections(problem), oldest.peer, "an HTTP connection")
        oldest.close()


class Connection:
    """It is idle from its start, TLS handshake included, except while it carries a call."""

    def __init__(self, server: HttpServer, sock: socket.socket, peer: Address) -> None:
        self.peer = peer
        self._server = server
        self._calls = 0  # a pipelined one may begin before the last has returned
        self._closed = False
        self._lost = False
        self._task = asyncio.create_task(self._serve(sock))
        self._rest()

    @contextmanager
    def busy(self) -> Iterator[None]:
        self._calls += 1
        if timer := self._server.idle.pop(self, None):
            timer.cancel()
        try:
            yield
        finally:
            self._calls -= 1
            if not (self._calls or self._closed):
                self._rest()

    def close(self) -> None:
        """At once, whatever is still unsent."""
        self._closed = True
        self._server.forget(self)
        self._task.cancel()

    def on_lost(self) -> None:
        self._lost = True
        self.close()

    def _rest(self) -> None:
        loop = asyncio.get_running_loop()
        self._server.idle[self] = loop.call_later(self._server.timeout_s, self.close)

    async def _serve(self, sock: socket.socket) -> None:
        loop, server = asyncio.get_running_loop(), self._server
        protocol = partial(_Protocol, server, self)
        with suppress(OSError):  # a failed TLS handshake
            transport, _ = await loop.connect_accepted_socket(protocol, sock, ssl=server.config.ssl)
            try:
                await asyncio.Future()  # until `close`
            finally:
                if not self._lost:
                    transport.abort()
        self.close()


class _Protocol(H11Protocol):
    """Gives each request its Connection, as scope["state"]["connection"]."""

    def __init__(self, server: HttpServer, connection: Connection) -> None:
        super().__init__(server.config, server.server_state, {"connection": connection})
        self._connection = connection
        self._refusals = server.refusals

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._connection.on_lost()

    def send_400_response(self, msg: str) -> None:
        self._refusals.note(InvalidField("HTTP", "is malformed"), self._connection.peer)
        super().send_400_response(msg)

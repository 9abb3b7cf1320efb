"""The gRPC health check on a worker's port.

gRPC cannot take over a socket that another has accepted, so it listens on a socket of its own
with no path and no port, and the callers' bytes are relayed to it.
"""

import secrets
import select
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from ftcluster import network
from ftcluster.security import Gate, Guard
from ftworker.links.stream import Stream

_PIECE_BYTES = 1 << 16


class HealthService:
    def __init__(self, gate: Gate) -> None:
        self._name = f"ftworker-{secrets.token_hex(8)}"
        self._server = grpc.server(
            ThreadPoolExecutor(4),
            interceptors=[Guard(gate)],
            options=network.server_options(_PIECE_BYTES),
        )
        checks = health.HealthServicer()
        checks.set("liveness", health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(checks, self._server)
        self._server.add_insecure_port(f"unix-abstract:{self._name}")
        self._server.start()

    def serve(self, caller: Stream, first_bytes: bytes) -> None:
        """Relay a caller's connection until either side ends it."""
        piece = memoryview(bytearray(_PIECE_BYTES))
        with socket.socket(socket.AF_UNIX) as server:
            server.connect(f"\0{self._name}")
            server.sendall(first_bytes)
            either = select.poll()
            either.register(caller, select.POLLIN)
            either.register(server, select.POLLIN)
            while True:
                while count := caller.read_some(piece):  # TLS may hold bytes that poll cannot see
                    server.sendall(piece[:count])
                if server.fileno() in dict(either.poll()):
                    if not (count := server.recv_into(piece)):
                        return
                    caller.write(piece[:count])

    def close(self) -> None:
        self._server.stop(None)

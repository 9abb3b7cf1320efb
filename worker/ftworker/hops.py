"""The links between workers: this worker's port, and its streams to others."""

import queue
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import grpc
import numpy as np
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from ftcluster import codec, network
from ftcluster.errors import UserError
from ftcluster.network import Address
from ftcluster.security import Gate, Guard, Tls, bearer, cluster_rule
from ftcluster.steps import Step
from ftcluster.v1 import cluster_pb2 as wire
from ftcluster.v1.cluster_pb2_grpc import HopServicer, HopStub, add_HopServicer_to_server
from ftworker.stage import Counters

_PORTS = range(8101, 8101 + 512)
# Activations travel in pieces, and each one that arrives shows that a slow link is alive.
_PIECE_BYTES = 1 << 17


class Port(HopServicer):
    """Listens for steps. A port of None is the first free one from 8101."""

    def __init__(
        self,
        name: str,
        receive: Callable[[wire.Step], None],
        host: str,
        port: int | None,
        token: str | None,
        tls: Tls | None,
    ) -> None:
        self._name, self._receive = name, receive
        self.pieces = 0
        if not (token or Address(host, 0).is_loopback):
            raise UserError(f"other hosts can reach {host}, so set FT_CLUSTER_TOKEN")
        self._server = grpc.server(
            ThreadPoolExecutor(64),
            interceptors=[Guard(Gate(cluster_rule(token)))],
            options=network.server_options(network.MAX_HOP_BYTES, patient=True),
        )
        add_HopServicer_to_server(self, self._server)
        checks = health.HealthServicer()
        checks.set("liveness", health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(checks, self._server)
        *earlier, final = _PORTS if port is None else [port]
        for candidate in earlier:
            with suppress(UserError):
                self.address = network.bind(self._server, Address(host, candidate), tls)
                break
        else:
            self.address = network.bind(self._server, Address(host, final), tls)
        self._server.start()

    def Identify(self, request: wire.Empty, context: grpc.ServicerContext) -> wire.Identity:
        return wire.Identity(name=self._name)

    def Steps(
        self, request_iterator: Iterator[wire.Step], context: grpc.ServicerContext
    ) -> wire.Empty:
        try:
            for message in request_iterator:
                if message.bytes_to_follow:
                    message.activations = self._gather(message, request_iterator)
                self._receive(message)
        except codec.MalformedStep as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        return wire.Empty()

    def _gather(self, first: wire.Step, later: Iterator[wire.Step]) -> bytes:
        pieces, missing = [], first.bytes_to_follow
        while missing > 0 and (message := next(later, None)):
            pieces.append(message.activations)
            missing -= len(pieces[-1])
            self.pieces += 1
        return b"".join(pieces)


@dataclass(frozen=True)
class Dialer:
    """How this worker calls others."""

    name: str
    coordinator_host: str
    token: str | None
    tls: Tls | None
    timeout_s: float

    def resolve(self, advertised: str) -> Address:
        address = Address.parse(advertised)
        return address._replace(host=self.coordinator_host) if address.is_wildcard else address

    def channel(self, peer: wire.Peer) -> grpc.Channel:
        return network.open_channel(
            self.resolve(peer.address), self.tls, self.timeout_s, patient=True
        )

    def fault(self, peer: wire.Peer) -> str | None:
        """Try a link, and say what is wrong with it."""
        with self.channel(peer) as channel:
            try:
                found = HopStub(channel).Identify(
                    wire.Empty(), timeout=self.timeout_s, metadata=bearer(self.token)
                )
            except grpc.RpcError as error:
                cause = error.details()
            else:
                if found.name == peer.name:
                    return None
                cause = f"{found.name} is there"
        return (
            f"the link from {self.name} to {peer.name} at {self.resolve(peer.address)} is down "
            f"({cause}); check the firewall, and that worker's --advertise"
        )


class Link:
    """One ordered stream of steps. gRPC's own thread encodes and writes them."""

    def __init__(
        self,
        dialer: Dialer,
        peer: wire.Peer,
        counters: Counters,
        failed: Callable[[str, str], None],
    ) -> None:
        self._counters = counters
        self._queue: queue.SimpleQueue[tuple[Step, float] | None] = queue.SimpleQueue()
        self._channel = dialer.channel(peer)
        self._closed = False

        def ended(call: Any) -> None:
            if not self._closed:
                cause = call.details().partition(" (")[0]  # the rest is gRPC's own business
                failed(peer.name, f"the link from {dialer.name} to {peer.name} broke: {cause}")

        steps = HopStub(self._channel).Steps
        self._call = steps.future(self._messages(), metadata=bearer(dialer.token))
        self._call.add_done_callback(ended)

    def send(self, step: Step) -> None:
        self._queue.put((step, time.perf_counter()))

    def close(self) -> None:
        self._closed = True
        self._queue.put(None)
        self._channel.close()

    def _messages(self) -> Iterator[wire.Step]:
        for step, since in iter(self._queue.get, None):
            yield from _pieces(step)
            self._counters.hop_s += time.perf_counter() - since
            self._counters.hops += 1


def _pieces(step: Step) -> Iterator[wire.Step]:
    if step.activations is None or step.activations.nbytes <= _PIECE_BYTES:
        yield codec.encode_step(step)
        return
    data = np.ascontiguousarray(step.activations).reshape(-1).view(np.uint8)
    first = codec.encode_step(replace(step, activations=step.activations[:0]))
    first.bytes_to_follow = len(data)
    yield first
    for at in range(0, len(data), _PIECE_BYTES):
        yield wire.Step(activations=data[at : at + _PIECE_BYTES].tobytes())

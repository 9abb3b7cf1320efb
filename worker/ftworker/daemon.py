"""A worker's life: find the coordinator, join, and join again whenever the membership ends."""

from __future__ import annotations

import logging
import secrets
import signal
import socket
import time
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import grpc
from torch import distributed

from ftcluster import codec, network
from ftcluster.commands import exit_now
from ftcluster.errors import UserError
from ftcluster.network import Address
from ftcluster.security import Tls, bearer
from ftcluster.v1 import cluster_pb2 as wire
from ftcluster.v1.cluster_pb2_grpc import MembershipStub
from ftworker.device import Device
from ftworker.executor import Executor
from ftworker.hops import STEPS, receive_steps
from ftworker.links import Dialer, Port
from ftworker.ranks import host_rendezvous
from ftworker.session import Session
from ftworker.weights import WeightStore

log = logging.getLogger(__name__)

_COORDINATOR_TIMEOUT_S = 10.0
_RETRY_S, _LONGEST_PAUSE_S = 0.1, 30.0
# Trying again cannot cure these.
_REFUSALS = (
    grpc.StatusCode.UNAUTHENTICATED,
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.ALREADY_EXISTS,
)


@dataclass(frozen=True)
class Settings:
    name: str
    coordinator: Address
    listen: Address | None
    advertise: Address | None
    cache_dir: Path
    tls: Tls | None


class Daemon:
    def __init__(self, settings: Settings, device: Device, token: str | None) -> None:
        self._settings, self._device, self._token = settings, device, token
        channel = network.open_channel(
            settings.coordinator, settings.tls, _COORDINATOR_TIMEOUT_S, patient=True
        )
        self._membership = MembershipStub(channel)
        self._weights = WeightStore(channel, bearer(token), settings.cache_dir)
        self._executor = Executor(device.ops, self._weights)
        self._instance = secrets.token_hex(8)
        self._port = self._open_port(*settings.listen) if settings.listen else None
        self._session: Session | None = None
        self._leaving = False
        self._complaint: str | None = None

    def run(self) -> int:
        """Serve until drained, and return the exit status."""
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: self._leave())
        pause_s = 0.0
        while True:
            began, self._session = time.monotonic(), None
            try:
                self._serve()
            except grpc.RpcError as error:
                self._complain(error)
            session = self._session
            if self._leaving or (session and session.dismissed):
                log.info("drained")
                return 0
            if session and isinstance(session.failure, UserError):
                raise session.failure
            if session and session.failure:
                if not self._executor.is_sound(max(session.dialer.timeout_s, 5)):
                    log.error("the device has not recovered; exiting, to be restarted")
                    return 1
                lasted = time.monotonic() - began > _LONGEST_PAUSE_S
                pause_s = 0 if lasted else min(2 * pause_s + _RETRY_S, _LONGEST_PAUSE_S)
                time.sleep(pause_s)
            time.sleep(_RETRY_S)

    def _serve(self) -> None:
        settings = self._settings
        terms = self._membership.Meet(
            codec.VERSION, timeout=_COORDINATOR_TIMEOUT_S, metadata=bearer(self._token)
        )
        own_host = _host_facing(settings.coordinator)
        # A worker on the coordinator's host can be reached wherever the coordinator can.
        beside = Address(own_host, 0).is_loopback and Address(terms.listen_host, 0).is_wildcard
        port = self._port = self._port or self._open_port(
            terms.listen_host if beside else own_host, None
        )
        address = port.address
        if address.is_wildcard and not beside:
            address = address._replace(host=own_host)

        hello = wire.Hello(
            version=codec.VERSION,
            name=settings.name,
            instance=self._instance,
            address=str(settings.advertise or address),
            host=socket.gethostname(),
        )
        hello.MergeFrom(self._device.offer)
        if holds := self._executor.holds:
            hello.holds_model = holds[0]
            hello.holds.CopyFrom(codec.encode_role(holds[1]))
        log.info("joining %s as %s, at %s", settings.coordinator, settings.name, hello.address)
        self._complaint = None
        dialer = Dialer(
            settings.name,
            settings.coordinator.host,
            self._token,
            settings.tls,
            terms.failure_timeout_s,
        )
        self._session = Session(
            self._executor, self._weights, port, dialer, own_host, lambda: self._rendezvous.port
        )
        self._session.run(self._membership, hello)

    @cached_property
    def _rendezvous(self) -> distributed.TCPStore:
        assert self._port is not None
        return host_rendezvous(self._port.address.host)

    def _open_port(self, host: str, port: int | None) -> Port:
        name, tls = self._settings.name, self._settings.tls
        opened = Port(name, host, port, self._token, tls)
        opened.serve(STEPS, partial(receive_steps, self._executor.receive))
        if not (tls or opened.address.is_loopback):
            log.warning("%s is open to the network without TLS: see --tls-cert", opened.address)
        return opened

    def _complain(self, error: grpc.RpcError) -> None:
        where = self._settings.coordinator
        if error.code() in _REFUSALS:
            raise UserError(f"the coordinator at {where} refused: {error.details()}")
        if error.code() == grpc.StatusCode.UNIMPLEMENTED:
            raise UserError(f"{where} takes no workers: give the coordinator's cluster_listen")
        if self._complaint != error.details():
            self._complaint = error.details()
            log.warning(
                "waiting for the coordinator at %s (%s); if it is up, check FT_COORDINATOR and "
                "that both or neither use TLS",
                *(where, error.details()),
            )

    def _leave(self) -> None:
        """The first signal asks the coordinator to take this worker out. A second exits."""
        session = self._session
        if self._leaving or session is None or session.model is None:
            exit_now(0)
        self._leaving = True
        session.send(wire.WorkerMessage(leaving=wire.Empty()))


def _host_facing(peer: Address) -> str:
    """This host's address on the interface that leads to a peer. No packet is sent."""
    routes = sorted(socket.getaddrinfo(*peer, type=socket.SOCK_DGRAM), key=lambda info: info[0])
    family, kind, _, _, target = routes[0]  # IPv4 first
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0])

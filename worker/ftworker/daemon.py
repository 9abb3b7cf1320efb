"""A worker's life: find a coordinator, join, and join again whenever the membership ends."""

from __future__ import annotations

import itertools
import logging
import secrets
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import grpc
from torch import distributed

from ftcluster import codec
from ftcluster.commands import exit_now
from ftcluster.errors import UserError
from ftcluster.network import Address
from ftcluster.security import Tls, bearer
from ftcluster.v1 import cluster_pb2 as wire
from ftcluster.v1.cluster_pb2_grpc import MembershipStub
from ftops.cuda import CudaOps
from ftworker.coordinators import Contact, Coordinators
from ftworker.cores import local_rank
from ftworker.device import Device
from ftworker.executor import Executor
from ftworker.hops import STEPS, receive_steps
from ftworker.kv.keeper import Keeper
from ftworker.kv.transfer import BLOCKS
from ftworker.links import Dialer, Port
from ftworker.ranks import host_rendezvous
from ftworker.session import Session
from ftworker.weights import WeightStore

log = logging.getLogger(__name__)

_RETRY_S, _LONGEST_PAUSE_S = 0.1, 30.0


@dataclass(frozen=True)
class Settings:
    name: str | None
    coordinators: list[Address]
    listen: Address | None
    advertise: Address | None
    cache_dir: Path
    tls: Tls | None


class Daemon:
    def __init__(self, settings: Settings, device: Device, token: str | None) -> None:
        self._settings, self._device, self._token = settings, device, token
        self._names = iter([settings.name]) if settings.name else _default_names(device.label)
        self._name = next(self._names)
        self._coordinators = Coordinators(settings.coordinators, settings.tls, token)
        self._weights = WeightStore(None, bearer(token), settings.cache_dir)
        self._executor = Executor(device.ops, self._weights)
        self._keeper = Keeper(device.ops)
        self._instance = secrets.token_hex(8)
        self._port = self._open_port(*settings.listen) if settings.listen else None
        self._session: Session | None = None
        self._home: Contact | None = None  # of the latest membership
        self._leaving = False
        self._moving = False  # it is leaving this coordinator, for another

    def run(self) -> int:
        """Serve until drained, and return the exit status."""
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: self._leave())
        pause_s = 0.0
        while True:
            began, self._session = time.monotonic(), None
            if choice := self._coordinators.choose():
                self._serve(*choice)
            session = self._session
            if self._leaving or (session and session.dismissed and not self._moving):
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

    def _serve(self, home: Contact, terms: wire.Terms) -> None:
        settings = self._settings
        own_host = _host_facing(home.address)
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
            name=self._name,
            instance=self._instance,
            address=str(settings.advertise or address),
            host=socket.gethostname(),
            epoch=self._coordinators.epoch,
            moved=self._moving or self._home not in (None, home),
            knows_standby=len(settings.coordinators) > 1,
            catalog=self._keeper.catalog,
        )
        hello.MergeFrom(self._device.offer)
        if holds := self._executor.holds:
            hello.holds_model = holds[0]
            hello.holds.CopyFrom(codec.encode_role(holds[1]))
        log.info("joining %s as %s, at %s", home.address, self._name, hello.address)
        self._home, self._moving = home, False
        dialer = Dialer(
            self._name,
            home.address.host,
            self._token,
            settings.tls,
            terms.failure_timeout_s,
        )
        session = self._session = Session(
            self._executor,
            self._weights,
            self._keeper,
            port,
            dialer,
            own_host,
            lambda: self._rendezvous.port,
        )
        # Closing the channel also ends any fetch from a coordinator that has fallen silent.
        with home.open_channel() as channel:
            self._weights.channel = channel
            try:
                with self._watching(home, session, channel):
                    session.run(MembershipStub(channel), hello)
            except grpc.RpcError as error:
                is_taken = error.code() == grpc.StatusCode.ALREADY_EXISTS
                if is_taken and (name := next(self._names, None)):
                    self._name = port.name = name
                    self._moving = hello.moved
                elif not self._moving:
                    home.failed(error)
                    if is_taken:
                        raise UserError(home.refusal) from None
        self._coordinators.epoch = max(self._coordinators.epoch, session.epoch)

    @contextmanager
    def _watching(self, home: Contact, session: Session, channel: grpc.Channel) -> Iterator[None]:
        def leave() -> None:
            self._moving = True
            channel.close()

        def drain() -> None:
            self._moving = True
            session.send(wire.WorkerMessage(leaving=wire.Empty()))

        ended, timeout_s = threading.Event(), session.dialer.timeout_s
        watch = partial(self._coordinators.watch, home, timeout_s, ended, leave=leave, drain=drain)
        thread = threading.Thread(target=watch, name="coordinators", daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()

    @cached_property
    def _rendezvous(self) -> distributed.TCPStore:
        assert self._port is not None
        return host_rendezvous(self._port.address.host)

    def _open_port(self, host: str, port: int | None) -> Port:
        tls = self._settings.tls
        opened = Port(self._name, host, port, self._token, tls)
        ops = self._device.ops
        gpu = ops.gpu if isinstance(ops, CudaOps) else None
        opened.serve(STEPS, partial(receive_steps, self._executor.receive, gpu=gpu))
        opened.serve(BLOCKS, self._keeper.serve)
        if not (tls or opened.address.is_loopback):
            log.warning("%s is open to the network without TLS: see --tls-cert", opened.address)
        return opened

    def _leave(self) -> None:
        """The first signal asks the coordinator to take this worker out. A second exits."""
        session = self._session
        if self._leaving or session is None or session.model is None:
            exit_now(0)
        self._leaving = True
        session.send(wire.WorkerMessage(leaving=wire.Empty()))


def _default_names(device: str) -> Iterator[str]:
    """HOST-DEVICE, HOST-DEVICE-2, … The coordinator says which are taken, so no lock is needed."""
    stem = f"{socket.gethostname().partition('.')[0]}-{device}"
    rank = local_rank() if device == "cpu" else None
    for number in itertools.count(rank.number + 1 if rank else 1):
        yield f"{stem}-{number}" if number > 1 else stem


def _host_facing(peer: Address) -> str:
    """This host's address on the interface that leads to a peer. No packet is sent."""
    routes = sorted(socket.getaddrinfo(*peer, type=socket.SOCK_DGRAM), key=lambda info: info[0])
    family, kind, _, _, target = routes[0]  # IPv4 first
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0])

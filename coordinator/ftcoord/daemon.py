"""The coordinator's life: open the ports, open the checkpoint, serve, and finish cleanly."""

import asyncio
import gc
import logging
import signal
import socket
from collections.abc import Coroutine
from functools import partial

import grpc

from ftcluster import network
from ftcluster.network import Address
from ftcluster.security import AsyncGuard, Gate, cluster_rule
from ftcluster.sizes import format_bytes
from ftcluster.v1.cluster_pb2_grpc import add_MembershipServicer_to_server
from ftcoord.api.server import ApiServer
from ftcoord.checkpoints import open_checkpoint
from ftcoord.checkpoints.outages import wait_out
from ftcoord.cluster.cluster import Cluster
from ftcoord.cluster.local import run_local_worker
from ftcoord.cluster.membership import Membership
from ftcoord.cluster.ray import run_ray_workers
from ftcoord.cluster.weights import add_weights_service
from ftcoord.config import Config
from ftcoord.service import Service

log = logging.getLogger(__name__)

_LAST_READS_S = 10.0  # for clients to read the end of what has finished


class Daemon:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._service = Service(config)
        self._api = ApiServer(self._service)
        self._readiness = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []

    async def run(self) -> None:
        """Serve until a signal. An error in any part ends the daemon with that error."""
        loop = asyncio.get_running_loop()
        self._ended: asyncio.Future[None] = loop.create_future()
        self._cluster: asyncio.Future[Cluster] = loop.create_future()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._on_signal)

        workers_port, address = self._workers_port()
        await self._api.start()
        await workers_port.start()
        self._announce(address)
        self._spawn(self._report_readiness())
        self._spawn(self._service.calls.keep_time())
        self._spawn(self._serve())
        for index in range(self._config.local_workers):
            self._spawn(run_local_worker(self._config, address, index))
        if self._config.ray:
            self._spawn(run_ray_workers(self._config, address))
        try:
            await self._ended
        finally:
            finished = not (self._service.cluster and self._service.cluster.engine.requests)
            await self._api.stop(_LAST_READS_S if finished else 0)
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)
            await workers_port.stop(None)

    def _workers_port(self) -> tuple[grpc.aio.Server, Address]:
        config = self._config
        server = grpc.aio.server(
            interceptors=[AsyncGuard(Gate(cluster_rule(config.cluster_token)))],
            options=network.server_options(network.MAX_HOP_BYTES, patient=True),
        )
        add_MembershipServicer_to_server(Membership(config, self._cluster), server)
        add_weights_service(server, lambda: self._service.checkpoint.manifests)
        return server, network.bind(server, config.cluster_listen, config.tls)

    async def _serve(self) -> None:
        service = self._service

        def report(doing: str) -> None:
            service.opening = doing

        attempt = partial(open_checkpoint, self._config, report)
        checkpoint = await asyncio.to_thread(wait_out, attempt, report)
        service.cluster = Cluster(
            self._config, checkpoint, self._readiness.set, service.join_command
        )
        gc.freeze()  # or each full collection would stall the streams to walk all that is imported
        self._cluster.set_result(service.cluster)
        await service.cluster.keep_time()

    async def _report_readiness(self) -> None:
        while await self._readiness.wait():
            self._readiness.clear()
            if cluster := self._service.cluster:
                ready = self._service.ready and not cluster.is_being_left
                await self._api.set_health(ready=ready, has_workers=bool(cluster.members.by_name))

    def _on_signal(self) -> None:
        if self._service.closing:
            self._end()
        else:
            self._service.closing = True
            self._readiness.set()
            self._spawn(self._finish_requests())

    async def _finish_requests(self) -> None:
        cluster = self._service.cluster
        if cluster and cluster.engine.requests:
            count = len(cluster.engine.requests)
            log.info("finishing %d requests before exiting; signal again to exit now", count)
            ended = asyncio.Event()
            self._service.observers.append(lambda _: ended.set())
            while await ended.wait() and cluster.engine.requests:
                ended.clear()
        self._end()

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        def done(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                self._end(error)

        self._tasks.append(asyncio.create_task(work))
        self._tasks[-1].add_done_callback(done)

    def _end(self, error: BaseException | None = None) -> None:
        if self._ended.done():
            return
        if error:
            self._ended.set_exception(error)
        else:
            self._ended.set_result(None)

    def _announce(self, workers: Address) -> None:
        config, api = self._config, self._api
        http = f", and HTTP on {api.http_address}" if api.http_address else ""
        log.info("serving %s: gRPC on %s%s", config.name, api.grpc_address, http)
        log.info(
            "clients may have %d gRPC and %d HTTP connections, and hold %s",
            api.capacity.grpc_connections,
            api.capacity.http_connections,
            format_bytes(self._service.calls.max_bytes),
        )
        reachable = workers._replace(host=socket.gethostname()) if workers.is_wildcard else workers
        token = "FT_CLUSTER_TOKEN=TOKEN " if config.cluster_token else ""
        tls = " --tls-cert FILE --tls-key FILE --tls-ca FILE" if config.tls else ""
        self._service.join_command = f"{token}FT_COORDINATOR={reachable} ftworker{tls}"
        log.info("a worker joins with: %s", self._service.join_command)
        for address in filter(None, [workers, api.grpc_address, api.http_address]):
            if not (config.tls or address.is_loopback):
                log.warning("%s is open to the network without TLS: see the tls key", address)

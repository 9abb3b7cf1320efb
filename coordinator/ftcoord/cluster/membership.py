"""The gRPC service through which workers join."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from typing import Any

import grpc

from ftcluster.codec import VERSION
from ftcluster.v1 import cluster_pb2 as wire
from ftcluster.v1.cluster_pb2_grpc import MembershipServicer
from ftcoord.cluster.cluster import Cluster
from ftcoord.cluster.members import Member
from ftcoord.config import Config

log = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]

_OPENING_S = 30.0  # for which workers wait here, though a standby has its checkpoint open


class Membership(MembershipServicer):
    """Workers may call while the checkpoint is still being fetched. They wait for `cluster`."""

    def __init__(self, config: Config, cluster: asyncio.Future[Cluster]) -> None:
        self._config, self._cluster = config, cluster
        self._late_at = time.monotonic() + _OPENING_S

    async def Meet(self, request: wire.Version, context: Context) -> wire.Terms:
        await _check_version(request, context)
        terms = wire.Terms(
            listen_host=self._config.cluster_listen.host,
            failure_timeout_s=self._config.failure_timeout_s,
            standing=wire.STANDING_IDLE,
        )
        if not self._cluster.done():
            if time.monotonic() > self._late_at:
                terms.standing = wire.STANDING_LATE
        elif epochs := self._cluster.result().control.plans.by_epoch:
            terms.standing, terms.epoch = wire.STANDING_PIPELINE, max(epochs)
        elif self._cluster.result().engine.requests:
            terms.standing = wire.STANDING_REQUESTS
        return terms

    async def Join(
        self, request_iterator: AsyncIterator[wire.WorkerMessage], context: Context
    ) -> AsyncIterator[wire.Order]:
        hello = (await anext(aiter(request_iterator), wire.WorkerMessage())).hello
        await _check_version(hello.version, context)
        cluster = await asyncio.shield(self._cluster)
        await _claim_name(cluster, hello, context)

        member = cluster.join(hello)
        listening = asyncio.create_task(_listen(cluster, member, request_iterator))
        try:
            while order := await member.outbox.get():
                yield order
        finally:
            listening.cancel()
            cluster.lose(member, "its connection closed", crashed=True)


async def _listen(
    cluster: Cluster, member: Member, messages: AsyncIterator[wire.WorkerMessage]
) -> None:
    try:
        async for message in messages:
            cluster.receive(member, message)
        cluster.lose(member, "its connection closed", crashed=True)
    except Exception as error:
        # Losing the member ends the epoch, and so whatever the message left half done.
        log.exception("could not handle a message from %s", member.worker.name)
        cluster.lose(member, f"it sent a message that caused {type(error).__name__}", crashed=True)


async def _check_version(theirs: wire.Version, context: Context) -> None:
    if theirs.protocol != VERSION.protocol:
        message = (
            f"this worker is ftcluster {theirs.release} (protocol {theirs.protocol}), and the "
            f"coordinator is {VERSION.release} (protocol {VERSION.protocol}): install the same"
        )
        log.warning("refused a worker: %s", message)
        await context.abort(grpc.StatusCode.FAILED_PRECONDITION, message)


async def _claim_name(cluster: Cluster, hello: wire.Hello, context: Context) -> None:
    """A name's holder may be dead and not yet missed, so wait until it speaks or is lost."""
    while holder := cluster.members.by_name.get(hello.name):
        if holder.hello.instance == hello.instance:
            cluster.lose(holder, "it connected again", crashed=False)
            continue
        holder.heard.clear()
        await holder.heard.wait()
        if not holder.gone:
            message = f"a live worker is already named {hello.name}: choose another --name"
            await context.abort(grpc.StatusCode.ALREADY_EXISTS, message)

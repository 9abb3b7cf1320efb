"""The shell around the engine: it feeds in messages and time, and sends what comes out."""

from __future__ import annotations

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from ftcluster import codec
from ftcluster.spec import ModelSpec
from ftcluster.v1 import cluster_pb2 as wire
from ftcluster.v1.admin_pb2 import ClusterStatus, Event
from ftcoord.checkpoints import Checkpoint
from ftcoord.cluster.catalogs import Catalogs
from ftcoord.cluster.members import Member, Members
from ftcoord.cluster.status import describe
from ftcoord.config import Config
from ftcoord.engine.control import Control, Timeouts
from ftcoord.engine.deadlines import Pulse
from ftcoord.engine.engine import Engine, Policy
from ftcoord.engine.jobs import Call, Listener, RequestState
from ftcoord.engine.placement import Placer
from ftcoord.engine.replica_policy import ReplicaPolicy
from ftcoord.engine.request import Request
from ftcoord.engine.routes import Mirroring
from ftcoord.errors import NotFound

log = logging.getLogger(__name__)

_TICK_S = 0.1
_PRECOMPILE_S = 10.0


def placer_for(config: Config, spec: ModelSpec, draft: ModelSpec | None = None) -> Placer:
    return Placer(
        spec,
        ranks=config.tensor_parallel,
        max_context=config.max_context,
        kv_cache_tokens=config.kv_cache_tokens,
        max_running=config.max_running,
        draft=draft,
    )


def _policy_for(config: Config, spec: ModelSpec) -> Policy:
    policy = Policy(config.max_running, config.max_queued, config.prefix_cache, config.speculation)
    if not spec.is_recurrent:
        return policy
    log.info(
        "%s has recurrent layers, whose state can be neither shared nor rolled back, so it runs "
        "without the prefix cache and speculation",
        config.name,
    )
    return replace(policy, prefix_cache=False, speculation=False)


def _clock() -> int:
    """Epochs follow the microseconds, so coordinators that never share a worker share no epoch."""
    return time.time_ns() // 1000


class Cluster:
    def __init__(
        self,
        config: Config,
        checkpoint: Checkpoint,
        ready_changed: Callable[[], None],
        join_command: str,
    ) -> None:
        self._config, self.checkpoint, self._ready_changed = config, checkpoint, ready_changed
        self._events: deque[Event] = deque(maxlen=50)
        self._health = False, False, False
        self._calls: WeakKeyDictionary[asyncio.Task[object], Call] = WeakKeyDictionary()

        draft = checkpoint.draft.spec if checkpoint.draft else None
        self._placer = placer_for(config, checkpoint.spec, draft)
        self.members = Members(config, checkpoint, self._placer)
        self.engine = Engine(_policy_for(config, checkpoint.spec), self._placer.context)
        launched = config.ray.workers if config.ray else config.local_workers
        policy = ReplicaPolicy(
            self._placer,
            config.stages,
            config.replicas,
            launched=launched,
            join_command=join_command,
        )
        timeouts = Timeouts(config.failure_timeout_s, config.recovery_timeout_s)
        mirroring = Mirroring(config.kv_mirror, config.kv_mirror_share)
        self.control = Control(
            self.engine, policy, self.members, timeouts, _clock(), self._note, mirroring
        )
        self._catalogs = Catalogs(self.engine, self.control.plans, self.members)

    @property
    def is_being_left(self) -> bool:
        """Whether its last workers only finish what it has accepted, and know another."""
        roster, members = self.control.roster, self.members.by_name
        if not roster.leaving or roster.healthy:
            return False
        return any(members[worker.name].hello.knows_standby for worker in roster.leaving)

    def submit(self, request: Request, listener: Listener) -> RequestState:
        """The requests that one task submits are one call."""
        task = asyncio.current_task()
        call = self._calls.setdefault(task, Call()) if task else None
        state = self.engine.submit(request, listener, call)
        self._flush()
        return state

    def cancel(self, state: RequestState) -> None:
        self.engine.cancel(state)
        self._flush()

    async def drain(self, name: str) -> None:
        member = self.members.by_name.get(name)
        if member is None:
            known = ", ".join(self.members.by_name) or "none"
            raise NotFound(f"there is no worker {name[:100]!r}; the workers are: {known}")
        outcome: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        member.drains.append(outcome)
        self.control.drain(member.worker, insist=False)
        self._flush()
        await outcome

    async def precompile(self, grammar: str) -> None:
        """Let each replica's last stage build a grammar's matcher before a step needs it."""
        samplers = [plan.layout.groups[-1][0] for plan in self.control.plans if plan.serving]
        answers = [self.members.precompile(worker, grammar) for worker in samplers]
        with suppress(TimeoutError):
            async with asyncio.timeout(_PRECOMPILE_S):
                for answer in answers:
                    await answer.wait()

    def status(self) -> ClusterStatus:
        status = describe(self.engine, self.control, self.members, self._placer)
        status.events.extend(self._events)
        return status

    def join(self, hello: wire.Hello) -> Member:
        member = self.members.add(hello)
        self.control.plans.skip_past(max(hello.epoch, _clock()))
        self._catalogs.inherit(member)
        if hello.moved:
            self.control.moved_in(member.worker, had_pipeline=hello.epoch > 0)
        else:
            self.control.joined(member.worker)
        self._flush()
        return member

    def lose(self, member: Member, cause: str, *, crashed: bool) -> None:
        if not member.gone:
            self.members.remove(member)
            self.control.lost(member.worker, cause, crashed=crashed)
            self._flush()

    def receive(self, member: Member, message: wire.WorkerMessage) -> None:
        if member.gone:
            return
        member.silent_s = 0
        control, worker = self.control, member.worker
        match message.WhichOneof("kind"):
            case "result":
                control.on_result(codec.decode_result(message.result))
            case "heartbeat":
                pulse = message.heartbeat.pulse
                control.heard(worker, Pulse._make(getattr(pulse, name) for name in Pulse._fields))
                member.heartbeat = message.heartbeat
                member.heard.set()
            case "prepared":
                member.rendezvous_port = message.prepared.rendezvous_port
                control.prepared(worker, message.prepared.epoch)
            case "assigned":
                control.assigned(worker, message.assigned.epoch, message.assigned.blocks)
            case "fetched":
                control.fetched(message.fetched.id, failed=message.fetched.failed)
            case "restored":
                kept = np.frombuffer(message.restored.kept, np.bool_)
                control.restored(worker, message.restored.epoch, kept)
            case "link_failed":
                failure = message.link_failed
                peer = self.members.by_name.get(failure.peer)
                target = peer.worker if peer else None
                control.link_failed(failure.epoch, worker, target, failure.cause)
            case "failed":
                self.lose(member, message.failed, crashed=True)
            case "precompiled":
                member.precompiling.pop(message.precompiled).set()
            case "leaving":
                control.drain(worker, insist=True)
        self._flush()

    async def keep_time(self) -> None:
        """Time is counted in ticks, so a coordinator that was itself paused blames nobody."""
        timeout_s, now = self._config.failure_timeout_s, 0.0
        while True:
            before = time.monotonic()
            await asyncio.sleep(_TICK_S)
            elapsed = min(time.monotonic() - before, 2 * _TICK_S)
            now += elapsed
            for member in list(self.members.by_name.values()):
                member.silent_s += elapsed
                if member.silent_s > timeout_s:
                    self.lose(member, f"no word from it for {timeout_s:g} s", crashed=False)
            self.control.tick(now)
            self._catalogs.update()
            self._flush()

    def _flush(self) -> None:
        self.control.flush()
        health = self.control.ready, bool(self.members.by_name), self.is_being_left
        if health != self._health:
            self._health = health
            self._ready_changed()

    def _note(self, text: str) -> None:
        if not (self._events and self._events[-1].text == text):  # a link is retried for ever
            log.info("%s", text)
            self._events.append(Event(unix_time_s=time.time(), text=text))

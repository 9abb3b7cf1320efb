"""The workers' control streams: who is connected, and the engine's orders as messages."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ftcluster import codec
from ftcluster.kv import Fetch, Integers, encode_fetch
from ftcluster.network import Address
from ftcluster.steps import Step, Stop
from ftcluster.v1 import cluster_pb2 as wire
from ftcoord.checkpoints import Checkpoint
from ftcoord.config import Config
from ftcoord.engine.layout import Assignment, Worker
from ftcoord.engine.pipeline import largest_step
from ftcoord.engine.placement import Capacity, Placer
from ftcoord.engine.plan import Plan
from ftcoord.errors import FailedPrecondition

# A layer is stuck once it has taken failure_timeout_s plus this many times the estimate.
_STALL_MARGIN = 10


@dataclass(eq=False)
class Member:
    hello: wire.Hello
    worker: Worker
    model_id: str  # by which the worker knows the model
    heartbeat: wire.Heartbeat = field(default_factory=wire.Heartbeat)
    silent_s: float = 0.0
    rendezvous_port: int = 0
    knows_model: bool = False
    keeps_blocks: bool = False  # those that it brought
    outbox: asyncio.Queue[wire.Order | None] = field(default_factory=asyncio.Queue)  # None ends it
    heard: asyncio.Event = field(default_factory=asyncio.Event)  # set by a heartbeat or its end
    precompiling: dict[int, asyncio.Event] = field(default_factory=dict)
    gone: bool = False
    drains: list[asyncio.Future[None]] = field(default_factory=list)  # calls that wait for its end


class Members:
    """Carries out `engine.orders.Orders`."""

    def __init__(self, config: Config, checkpoint: Checkpoint, placer: Placer) -> None:
        self._config, self._placer = config, placer
        self._hints = itertools.count(1)
        self.by_name: dict[str, Member] = {}
        self._model, self._fingerprint = _describe(checkpoint), checkpoint.fingerprint
        self._model_ids = {self._model.id}  # with those of copies that workers have brought

    def add(self, hello: wire.Hello) -> Member:
        capacity = Capacity(hello.memory_bytes, hello.bytes_per_s, hello.flops_per_s)
        holds, model_id = None, self._model.id
        # Another coordinator may have had a copy of the files. At this one, they have changed.
        if hello.moved and hello.holds_model.startswith(self._fingerprint):
            self._model_ids.add(hello.holds_model)
        if hello.holds_model in self._model_ids:
            holds, model_id = codec.decode_role(hello.holds), hello.holds_model
        worker = Worker(
            hello.name, capacity, hello.host, hello.hardware, hello.shared_memory, holds
        )
        worker.card = hello.card
        worker.memory_pools = dict(hello.memory_pools)
        worker.reserves_kv = hello.device != "cpu"
        worker.host_bytes = hello.host_bytes
        member = self.by_name[hello.name] = Member(hello, worker, model_id)
        return member

    def remove(self, member: Member) -> None:
        del self.by_name[member.worker.name]
        member.outbox.put_nowait(None)
        member.heard.set()
        member.gone = True
        for done in member.precompiling.values():
            done.set()
        _answer_drains(member, None)

    def prepare(self, plan: Plan, assignment: Assignment) -> None:
        self._introduce(assignment.worker)
        self._send(assignment.worker, wire.Order(prepare=self._preparation(plan, assignment)))

    def assign(self, plan: Plan, assignment: Assignment) -> None:
        placer, config = self._placer, self._config
        uncut = placer.context if placer.spec.prefix_marks else 0
        tokens = largest_step(plan.layout.placement.step_tokens, config.max_running, uncut)
        layer_s = placer.longest_layer_s(tokens, assignment.worker.capacity.flops_per_s)
        # A CPU shows progress after each layer. A GPU queues them all, and then waits once.
        on_gpu = self.by_name[assignment.worker.name].hello.device != "cpu"
        silent_s = layer_s * (len(assignment.role.layers) if on_gpu else 1)
        leader = self.by_name[plan.layout.groups[assignment.stage][0].name]
        rendezvous = Address.parse(leader.hello.address)._replace(port=leader.rendezvous_port)
        assign = wire.Assign(
            prepared=self._preparation(plan, assignment),
            blocks=plan.blocks,
            slots=plan.layout.placement.slots,
            step_tokens=tokens,
            step_rows=config.max_running,
            max_context=placer.context,
            stall_timeout_s=config.failure_timeout_s + _STALL_MARGIN * silent_s,
            rendezvous=str(rendezvous),
            replica=plan.replica,
            prefix_cache=config.prefix_cache,
            generations=None if plan.generations is None else plan.generations.tobytes(),
        )
        self._send(assignment.worker, wire.Order(assign=assign))

    def release(self, worker: Worker) -> None:
        self._send(worker, wire.Order(release=wire.Empty()))

    def dismiss(self, worker: Worker) -> None:
        self._send(worker, wire.Order(dismiss=wire.Empty()))
        self.remove(self.by_name[worker.name])

    def expel(self, worker: Worker, cause: str) -> None:
        self._send(worker, wire.Order(expel=cause))
        self.remove(self.by_name[worker.name])

    def refuse_drain(self, worker: Worker, cause: str) -> None:
        _answer_drains(self.by_name[worker.name], cause)

    def precompile(self, worker: Worker, grammar: str) -> asyncio.Event:
        """The event is set when the worker has answered, or is gone."""
        number, done = next(self._hints), asyncio.Event()
        self.by_name[worker.name].precompiling[number] = done
        self._send(worker, wire.Order(precompile=wire.Precompile(id=number, grammar=grammar)))
        return done

    def step(self, worker: Worker, step: Step) -> None:
        self._send(worker, wire.Order(step=codec.encode_step(step)))

    def stop(self, workers: Sequence[Worker], stop: Stop) -> None:
        order = wire.Order(stop=wire.Stop(epoch=stop.epoch, last_steps=stop.last_steps))
        for worker in workers:
            self._send(worker, order)

    def warm(self, worker: Worker, *, load: bool) -> None:
        self._introduce(worker)
        self._send(worker, wire.Order(warm=wire.Warm(ranks=self._placer.ranks, load=load)))

    def fetch(self, worker: Worker, source: Worker, fetch: Fetch) -> None:
        self._introduce(worker)
        self._send(worker, wire.Order(fetch=encode_fetch(fetch, self._peer(source))))

    def forget(self, worker: Worker, replica: int, rank: int, layers: Sequence[int]) -> None:
        forget = wire.Forget(replica=replica, rank=rank, layers=layers)
        self._send(worker, wire.Order(forget=forget))

    def seal(self, workers: Iterable[Worker], epoch: int, generations: Integers) -> None:
        order = wire.Order(seal=wire.Generations(epoch=epoch, by_block=generations.tobytes()))
        for worker in workers:
            self._send(worker, order)

    def restore(self, workers: Iterable[Worker], epoch: int, generations: Integers) -> None:
        order = wire.Order(restore=wire.Generations(epoch=epoch, by_block=generations.tobytes()))
        for worker in workers:
            self._send(worker, order)

    def _introduce(self, worker: Worker) -> None:
        member = self.by_name[worker.name]
        if not member.knows_model:
            member.knows_model = True
            order = wire.Order(model=self._model)
            order.model.id, order.model.keep_blocks = member.model_id, member.keeps_blocks
            self._send(worker, order)

    def _peer(self, worker: Worker) -> wire.Peer:
        return wire.Peer(name=worker.name, address=self.by_name[worker.name].hello.address)

    def _send(self, worker: Worker, order: wire.Order) -> None:
        self.by_name[worker.name].outbox.put_nowait(order)

    def _preparation(self, plan: Plan, assignment: Assignment) -> wire.Prepare:
        message = wire.Prepare(epoch=plan.epoch, role=codec.encode_role(assignment.role))
        if assignment.role.rank == 0:
            group, *later = plan.layout.groups[assignment.stage :]
            message.followers.extend(map(self._peer, group[1:]))
            if later:
                message.next.CopyFrom(self._peer(later[0][0]))
        return message


def _describe(checkpoint: Checkpoint) -> wire.Model:
    model = wire.Model(
        id=checkpoint.fingerprint + checkpoint.manifest.id,
        spec_json=checkpoint.spec.model_dump_json(),
        manifest_json=checkpoint.manifest.model_dump_json(),
        vocabulary=checkpoint.vocabulary,
    )
    if draft := checkpoint.draft:
        model.draft.CopyFrom(_describe(draft))
        model.draft.id = draft.fingerprint  # any copy will do, since a draft changes no output
    return model


def _answer_drains(member: Member, refusal: str | None) -> None:
    for drain in member.drains:
        if drain.cancelled():
            continue
        if refusal:
            drain.set_exception(FailedPrecondition(refusal))
        else:
            drain.set_result(None)
    member.drains.clear()

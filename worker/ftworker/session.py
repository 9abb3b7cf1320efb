"""One membership: the control stream from its Hello to its end, and the heartbeat."""

from __future__ import annotations

import logging
import queue
import threading
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial

import grpc

from ftcluster import codec, kv
from ftcluster.errors import UserError
from ftcluster.security import bearer
from ftcluster.shards import Role, shards_for
from ftcluster.steps import StepResult, Stop
from ftcluster.v1 import cluster_pb2 as wire
from ftcluster.v1.cluster_pb2_grpc import MembershipStub
from ftworker.executor import Executor, Superseded
from ftworker.hops import STEPS
from ftworker.kv.keeper import Keeper
from ftworker.links import Dialer, Port
from ftworker.model.description import Model
from ftworker.weights import WeightStore

log = logging.getLogger(__name__)

_LONGEST_BEAT_S = 0.25


class Stuck(Exception):
    pass


class Session:
    def __init__(
        self,
        executor: Executor,
        weights: WeightStore,
        keeper: Keeper,
        port: Port,
        dialer: Dialer,
        own_host: str,
        rendezvous_port: Callable[[], int],
    ) -> None:
        self._executor, self._weights, self._rendezvous_port = executor, weights, rendezvous_port
        self._keeper, self._port, self.dialer, self.own_host = keeper, port, dialer, own_host
        self._fetched = self._busy_beats = 0
        self.failure: Exception | None = None
        self.dismissed = False
        self.epoch = 0  # of the latest plan that had a use for this worker
        self.model: Model | None = None  # None until the coordinator has had a use for this worker
        self._preparing: wire.Prepare | wire.Warm | None = None
        self._outbox: queue.SimpleQueue[wire.WorkerMessage | StepResult | None] = (
            queue.SimpleQueue()
        )
        self._ended = threading.Event()
        self._reporting = threading.Lock()  # so that no counter seems to fall

    def run(self, membership: MembershipStub, hello: wire.Hello) -> None:
        """Obey the coordinator until the stream ends."""
        self.send(wire.WorkerMessage(hello=hello))
        self._report()  # or a returning worker's counters would read as zero for a moment
        orders = membership.Join(self._outgoing(), metadata=bearer(self.dialer.token))
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()
        try:
            for order in orders:
                self._obey(order)
        finally:
            self._ended.set()
            self._preparing = None
            self._outbox.put(None)
            orders.cancel()
            loaded = self._executor.loaded
            self._executor.end_epoch()
            catalog = loaded.catalog.close() if loaded else self._keeper.catalog
            self._keeper.close(wire.Catalog() if self.failure else catalog)

    def send(self, message: wire.WorkerMessage | StepResult) -> None:
        self._outbox.put(message)

    def fail(self, error: Exception) -> None:
        """Give up the membership, and tell the coordinator why."""
        if self.failure is None:
            self.failure = error
            explained = isinstance(error, UserError | Stuck | grpc.RpcError)
            first_line = str(error).partition("\n")[0][:500]
            cause = first_line if explained else f"{type(error).__name__}: {first_line}"
            log.error("leaving the cluster: %s", cause, exc_info=None if explained else error)
            self.send(wire.WorkerMessage(failed=cause))
            # The frames hold the KV cache, and the next plan needs its memory.
            error.__traceback__ = error.__context__ = error.__cause__ = None

    def _outgoing(self) -> Iterator[wire.WorkerMessage]:
        """Results are encoded here, on gRPC's thread, while the next step is already running."""
        while (message := self._outbox.get()) is not None:
            if isinstance(message, StepResult):
                message = wire.WorkerMessage(result=codec.encode_result(message))
            yield message

    def _obey(self, order: wire.Order) -> None:
        match order.WhichOneof("kind"):
            case "step":
                try:
                    self._executor.receive(order.step)
                except codec.MalformedStep as error:
                    self.fail(error)
            case "stop":
                self._executor.stop(Stop(order.stop.epoch, dict(order.stop.last_steps)))
            case "model":
                model = self.model = Model.decode(order.model)
                self._weights.keep_only([each.manifest for each in (model, model.draft) if each])
                self._keeper.open(self.model.spec, keep_blocks=order.model.keep_blocks)
            case "prepare":
                prepare = self._preparing = order.prepare
                self.epoch = prepare.epoch
                threading.Thread(target=self._prepare, args=[prepare], daemon=True).start()
            case "assign":
                assert self.model is not None
                role = codec.decode_role(order.assign.prepared.role)
                kept = self._keeper.store.take_up(order.assign.replica, role)
                self._executor.assign(self, self.model, order.assign, kept)
            case "release":
                log.info("now a spare")
                self._keeper.release()
                self._executor.release()
            case "warm":
                warm = self._preparing = order.warm
                if not warm.load:
                    self._executor.release()
                threading.Thread(target=self._warm, args=[warm], daemon=True).start()
            case "fetch":
                self._keeper.fetch(order.fetch, self.dialer, self.send)
            case "forget":
                forget = order.forget
                self._keeper.store.forget(forget.replica, forget.rank, forget.layers)
            case "seal":
                if (loaded := self._executor.loaded) and loaded.epoch == order.seal.epoch:
                    loaded.close()  # first, or a copy behind a stuck collective could hold a lock
                self._keeper.store.seal(order.seal.epoch, kv.integers(order.seal.by_block))
            case "restore":
                self._executor.restore(order.restore.epoch, kv.integers(order.restore.by_block))
            case "catalog":
                if (loaded := self._executor.loaded) and loaded.epoch == order.catalog.epoch:
                    loaded.catalog.add(order.catalog)
            case "dismiss":
                self.dismissed = True
            case "precompile":
                done = wire.WorkerMessage(precompiled=order.precompile.id)
                self._executor.precompile(order.precompile.grammar, partial(self.send, done))
            case "expel":
                self.fail(Stuck(f"the coordinator dropped this worker: {order.expel}"))

    def _prepare(self, order: wire.Prepare) -> None:
        done = 0.0

        def report(share: float) -> None:
            nonlocal done
            if self._preparing is not order:
                raise Superseded
            if share != done:
                done = share
                self._fetched += 1
            self._executor.load_progress = share / 2

        assert self.model is not None
        model, role = self.model, codec.decode_role(order.role)
        try:
            for peer in [*order.followers, *([order.next] if order.HasField("next") else [])]:
                if cause := self.dialer.fault(peer):
                    failure = wire.LinkFailed(epoch=order.epoch, peer=peer.name, cause=cause)
                    self.send(wire.WorkerMessage(link_failed=failure))
                    return
            if self._executor.holds != (model.id, role):  # a standby's files may be cached nowhere
                if draft := model.draft_for(role):
                    self._weights.fetch(draft.manifest, shards_for(draft.spec, draft.whole), report)
                self._weights.fetch(model.manifest, shards_for(model.spec, role), report)
            port = self._rendezvous_port() if order.followers else 0
            prepared = wire.Prepared(epoch=order.epoch, rendezvous_port=port)
            self._report()  # so that a ready cluster's status has all the bytes that were fetched
            self.send(wire.WorkerMessage(prepared=prepared))
        except Superseded:
            pass
        except Exception as error:
            if not self._ended.is_set():
                self.fail(error)

    def _warm(self, order: wire.Warm) -> None:
        """Get ready to replace any stage. A spare that cannot is a spare all the same."""

        def report(before: float, share: float) -> None:
            if self._preparing is not order:
                raise Superseded
            self._executor.load_progress = before + share / 2

        assert self.model is not None
        model, weights = self.model, self._weights
        roles = [Role(model.whole.layers, rank, order.ranks) for rank in range(order.ranks)]
        wanted = [(model, [shard for role in roles for shard in shards_for(model.spec, role)])]
        if draft := model.draft:
            wanted.append((draft, shards_for(draft.spec, draft.whole)))
        try:
            for each, shards in wanted:
                if not weights.has_room(each.manifest, shards):
                    raise UserError("there is too little room in its --cache-dir")
                weights.fetch(each.manifest, shards, partial(report, 0))
            if order.load:
                self._executor.warm(model, partial(report, 0.5))
        except Superseded:
            pass
        except (UserError, OSError, grpc.RpcError) as error:
            if not self._ended.is_set():
                log.warning("this spare will fetch weights only when they are needed: %s", error)

    def _report(self) -> None:
        executor, loaded = self._executor, self._executor.loaded
        stage = loaded.stage if loaded else None
        with self._reporting:
            heartbeat = wire.Heartbeat(
                live_sequences=len(stage.live) if stage else 0,
                weight_bytes_received=self._weights.bytes_received,
                kv_bytes_received=self._keeper.bytes_received,
                mirror_bytes=self._keeper.mirror_bytes,
                load_progress=executor.load_progress,
                pulse=self._pulse(),
                **asdict(executor.counters),
            )
            self.send(wire.WorkerMessage(heartbeat=heartbeat))

    def _pulse(self) -> wire.Pulse:
        executor, loaded = self._executor, self._executor.loaded
        received = self._port.bytes_received[STEPS]
        worked = executor.progress + self._busy_beats + self._weights.reads + received
        pulse = wire.Pulse(fetched=self._fetched, worked=worked)
        if loaded:
            pulse.epoch, pulse.steps_received = loaded.epoch, loaded.expected_step
            pulse.waiting = bool(loaded.group and loaded.group.waiting)
        return pulse

    def _beat(self) -> None:
        """Report, and watch the compute thread. Beats are the clock, so a pause is no stall."""
        executor, period_s = self._executor, min(_LONGEST_BEAT_S, self.dialer.timeout_s / 4)
        progress, stalled_s = -1, 0.0
        while not self._ended.wait(period_s):
            self._report()
            loaded = executor.loaded
            waiting_for_others = loaded and loaded.group and loaded.group.waiting
            still = executor.computing and executor.progress == progress and not waiting_for_others
            progress, stalled_s = executor.progress, stalled_s + period_s if still else 0.0
            if still:
                self._busy_beats += 1  # a long layer is progress, until this thread calls it stuck
            if loaded and stalled_s > loaded.order.stall_timeout_s:
                self.fail(Stuck(f"a step has been stuck for {stalled_s:.1f} s"))

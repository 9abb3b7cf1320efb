"""The life of a plan, from its first order to its end. All of its transitions are here.

    phase       on entry                                 waits for        extended by
    PREPARING   Prepare: fetch weights, try links        each Prepared    bytes fetched
    LOADING     Assign to workers that serve nothing     their Assigned   tensors read
    COPYING     -                                        most KV blocks   -
    GATHERING   pause the plans that it replaces         all KV blocks    -
    ASSIGNING   end those, and Assign to the others      their Assigned   tensors read
    RESTORING   Restore: take up the blocks              each Restored    -
    PROBING     one step of one token                    its result       layers run, bytes sent
    SERVING     start the engine's scheduler             each result      layers run, bytes sent

    event                                    in any phase
    the last answer arrives                  enter the next phase
    the deadline passes                      the plan ends, and `deadlines` names who missed it.
                                             One that waits for blocks goes on without them
    a worker or a link of the plan is lost   the plan ends
    the plan is no longer wanted             before ASSIGNING it ends. From then on it is committed,
                                             and ends only when its successors take over

So a pipeline serves on until every worker that is new to its successor has loaded, and most of
its KV blocks have reached their next owners. copier.py moves those.
"""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ftcluster.shards import Role
from ftcluster.spec import BLOCK_TOKENS
from ftcluster.steps import Row, Step
from ftcoord.engine.caches import Caches
from ftcoord.engine.engine import Engine
from ftcoord.engine.jobs import Job
from ftcoord.engine.layout import Group, Layout, Worker
from ftcoord.engine.orders import Orders
from ftcoord.engine.pipeline import Pipeline
from ftcoord.engine.placement import Placer
from ftcoord.engine.plan import Phase, Plan


class Plans:
    """A worker is in at most one committed plan, and at most one that is wanted.

    `taking_over` is called when a plan's predecessors have ended, before it loads in their place.
    Meanwhile their jobs wait for it, for `handover_s` longer than they would after a failure.
    """

    def __init__(
        self,
        engine: Engine,
        placer: Placer,
        orders: Orders,
        first_epoch: int,
        handover_s: float,
        taking_over: Callable[[Plan], None],
    ) -> None:
        self._engine, self._placer, self._orders = engine, placer, orders
        self._handover_s, self._taking_over = handover_s, taking_over
        self._epochs = itertools.count(first_epoch)
        self.by_epoch: dict[int, Plan] = {}
        self.caches = Caches(placer)
        self.version = 0  # grows with every change

    def __iter__(self) -> Iterator[Plan]:
        return iter(list(self.by_epoch.values()))

    def __contains__(self, worker: object) -> bool:
        return any(worker in plan.layout.workers for plan in self.by_epoch.values())

    def skip_past(self, epoch: int) -> None:
        """Keep later plans above an epoch that another coordinator may have used."""
        self._epochs = itertools.count(max(next(self._epochs), epoch + 1))

    def steer(self, layouts: Sequence[Layout]) -> None:
        """Make these the plans that are wanted."""
        new = list(layouts)
        for plan in self:
            same = next((layout for layout in new if layout.same_as(plan.layout)), None)
            plan.wanted = same is not None
            if same:
                new.remove(same)
            elif not plan.committed:
                self.end(plan)
        for plan in self:
            if not plan.committed and plan.replica in self._standing_replicas():
                self.end(plan)  # the one that it was to replace is wanted again, with its blocks
                new.append(plan.layout)
        for layout in new:
            plan = Plan(next(self._epochs), self._replica_for(layout), layout)
            self.by_epoch[plan.epoch] = plan
            self._enter(plan, Phase.PREPARING)
        self._end_the_replaced()
        self._changed()

    def prepared(self, worker: Worker, epoch: int) -> None:
        plan = self.by_epoch.get(epoch)
        if plan and plan.phase is Phase.PREPARING:
            self._answered(plan, worker)

    def assigned(self, worker: Worker, epoch: int) -> None:
        plan = self.by_epoch.get(epoch)
        if plan and plan.phase in (Phase.LOADING, Phase.ASSIGNING):
            self._answered(plan, worker)

    def copied(self, plan: Plan, next_phase: Phase) -> None:
        if plan.epoch in self.by_epoch:
            self._enter(plan, next_phase)

    def restored(self, worker: Worker, epoch: int, kept: NDArray[np.bool_]) -> None:
        plan = self.by_epoch.get(epoch)
        if plan and plan.phase is Phase.RESTORING and worker in plan.awaited:
            plan.kept.append(kept)
            self._answered(plan, worker)

    def shrink(self, plan: Plan, worker: Worker, blocks: int) -> None:
        """A worker has room for fewer blocks than were planned. Later plans will know that."""
        placement = plan.layout.placement
        context = min(placement.context, blocks * BLOCK_TOKENS)
        placement = replace(placement, blocks=blocks, context=context)
        plan.layout = Layout(plan.layout.groups, placement)
        (role,) = [each.role for each in plan.layout.assignments() if each.worker is worker]
        weights = self._placer.weight_bytes(Role(role.layers))
        worker.proven_bytes = weights + self._placer.kv_bytes(role.layers, blocks, placement.slots)

    def probed(self, plan: Plan) -> None:
        if plan.phase is Phase.PROBING:
            self._enter(plan, Phase.SERVING)

    def end(self, plan: Plan) -> list[Job]:
        """Return the jobs that were in flight."""
        del self.by_epoch[plan.epoch]
        self._changed()
        if not plan.serving:
            return []
        cache = self.caches[plan.replica]
        cache.serving, cache.parked = False, list(self._engine.schedulers[plan.epoch].running)
        cache.parked_s = cache.replay_s = plan.replay_s(cache.pool.used)
        in_flight = self._engine.halt(plan.epoch)
        survivors = dict.fromkeys(cache.owners.values())
        self._orders.seal(survivors, plan.epoch, cache.pool.generations())
        return in_flight

    def predecessors(self, plan: Plan) -> list[Plan]:
        """The plans that must end before this one can take its workers, or its replica's blocks."""
        others = (other for other in self if other.committed and not other.wanted)
        return [o for o in others if o.replica == plan.replica or self._kept_waiting(plan, o)]

    def _changed(self) -> None:
        self.version += 1
        gathering = (plan for plan in self if plan.phase is Phase.GATHERING)
        self._engine.paused = {other.epoch for p in gathering for other in self.predecessors(p)}

    def _answered(self, plan: Plan, worker: Worker) -> None:
        if worker in plan.awaited:
            del plan.awaited[worker]
            plan.quiet_s = 0.0
            if not plan.awaited:
                self._enter(plan, Phase(plan.phase + 1))

    def _enter(self, plan: Plan, phase: Phase) -> None:
        plan.phase, plan.quiet_s = phase, 0.0
        self._changed()
        cache = self.caches[plan.replica]
        match phase:
            case Phase.PREPARING:
                for assignment in plan.layout.assignments():
                    plan.awaited[assignment.worker] = None
                    self._orders.prepare(plan, assignment)
            case Phase.LOADING:
                self._assign(plan, self._newcomers(plan))
            case Phase.COPYING:
                plan.newest = int(cache.pool.generations().max(initial=0))
                if not any(other.serving for other in self.predecessors(plan)):
                    self._enter(plan, Phase.GATHERING)
            case Phase.ASSIGNING:
                for other in self.predecessors(plan):
                    self.end(other)
                    self.caches[other.replica].parked_s += self._handover_s
                plan.generations = self.caches.take_over(plan.replica, plan.blocks)
                self._taking_over(plan)
                self._assign(plan, plan.layout.groups)
            case Phase.RESTORING:
                cache.pool.resize(plan.blocks)  # a worker may have had less room than was planned
                plan.awaited = {each.worker: None for each in plan.layout.assignments()}
                self._orders.restore(plan.awaited, plan.epoch, cache.pool.generations())
            case Phase.PROBING:
                cache.pool.keep_only(np.logical_and.reduce(plan.kept))
                block = cache.pool.allocate()  # one that holds nothing
                cache.pool.release(block)
                probe = Row(sequence=0, start=0, tokens=array("i", [0]), blocks=array("i", [block]))
                self._orders.step(plan.layout.groups[0][0], Step(plan.epoch, 0, [probe]))
            case Phase.SERVING:
                self.caches.hand_over(plan)
                self._engine.start(self._pipeline(plan), cache.pool)

    def _assign(self, plan: Plan, groups: Sequence[Group]) -> None:
        """A stage's ranks load together, since they must find each other."""
        for assignment in plan.layout.assignments():
            worker = assignment.worker
            if plan.layout.groups[assignment.stage] in groups and worker not in plan.assigned:
                worker.holds = assignment.role
                self.caches.assign(worker, plan.replica, assignment.role)
                plan.assigned.add(worker)
                plan.awaited[worker] = None
                self._orders.assign(plan, assignment)
        if not plan.awaited:
            self._enter(plan, Phase(plan.phase + 1))

    def _kept_waiting(self, plan: Plan, other: Plan) -> set[Worker]:
        """The plan's workers that `other` holds, or that share a device too small for both."""
        waiting = set(plan.layout.workers & other.layout.workers)
        both = [*plan.layout.workers, *other.layout.workers]
        for device in {worker.shared_memory for worker in other.layout.workers} - {""}:
            memory = max(w.capacity.memory_bytes for w in both if w.shared_memory == device)
            if sum(each.bytes_on(device, self._placer) for each in (plan, other)) > memory:
                waiting.update(w for w in plan.layout.workers if w.shared_memory == device)
        return waiting

    def _newcomers(self, plan: Plan) -> list[Group]:
        """The stages that can load while the plan's predecessors serve, if it has any."""
        if not (predecessors := self.predecessors(plan)):
            return []
        late = {worker for other in predecessors for worker in self._kept_waiting(plan, other)}
        return [group for group in plan.layout.groups if late.isdisjoint(group)]

    def _standing_replicas(self) -> set[int]:
        return {plan.replica for plan in self if plan.committed and plan.wanted}

    def _end_the_replaced(self) -> None:
        wanted = [plan for plan in self if plan.wanted]
        if wanted and all(plan.serving for plan in wanted):
            for plan in self:
                if not plan.wanted:
                    self.end(plan)

    def _replica_for(self, layout: Layout) -> int:
        """That of a pipeline which it replaces, else of blocks left behind, else a free one."""
        taken = {plan.replica for plan in self if plan.wanted}
        inherited = [plan.replica for plan in self if plan.layout.overlaps(layout)]
        inherited += self.caches.of_use_to(layout)
        return next(n for n in itertools.chain(inherited, itertools.count()) if n not in taken)

    def _pipeline(self, plan: Plan) -> Pipeline:
        placement = plan.layout.placement
        return Pipeline(
            epoch=plan.epoch,
            stages=len(placement.layers),
            max_context=plan.context,
            step_tokens=placement.step_tokens,
            overhead_tokens=placement.overhead_tokens,
            attention=placement.attention,
            slots=placement.slots,
            long_after=self._placer.spec.long_after,
        )

"""The life of a plan, from its first order to its end. All of its transitions are here.

    phase       on entry                                 waits for        extended by
    PREPARING   Prepare: fetch weights, try links        each Prepared    bytes fetched
    LOADING     Assign to workers that serve nothing     their Assigned   tensors read
    ASSIGNING   end the plans that hold the others,      their Assigned   tensors read
                and Assign to those
    PROBING     one step of one token                    its result       layers run, bytes sent
    SERVING     start the engine's scheduler             each result      layers run, bytes sent

    event                                    in any phase
    the last answer arrives                  enter the next phase
    the deadline passes                      the plan ends, and `deadlines` names who missed it
    a worker or a link of the plan is lost   the plan ends
    the plan is no longer wanted             before ASSIGNING it ends. From then on it is committed,
                                             and ends only when its successors take over

So a pipeline serves on until every worker that is new to its successor has loaded.
"""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Protocol

from ftcluster.shards import Role
from ftcluster.spec import BLOCK_TOKENS
from ftcluster.steps import Row, Step, Stop
from ftcoord.engine.engine import Engine
from ftcoord.engine.jobs import Job
from ftcoord.engine.layout import Assignment, Group, Layout, Worker
from ftcoord.engine.pipeline import Pipeline
from ftcoord.engine.placement import Placer


class Phase(IntEnum):
    PREPARING = 0
    LOADING = 1
    ASSIGNING = 2
    PROBING = 3
    SERVING = 4


@dataclass(eq=False)
class Plan:
    epoch: int
    replica: int
    layout: Layout
    phase: Phase = Phase.PREPARING
    wanted: bool = True
    awaited: dict[Worker, None] = field(default_factory=dict)  # who has yet to answer in this phase
    assigned: set[Worker] = field(default_factory=set)
    quiet_s: float = 0.0  # since it last made progress

    @property
    def blocks(self) -> int:
        return self.layout.placement.blocks

    @property
    def context(self) -> int:
        return self.layout.placement.context

    @property
    def committed(self) -> bool:
        return self.phase >= Phase.ASSIGNING

    @property
    def serving(self) -> bool:
        return self.phase is Phase.SERVING


class Orders(Protocol):
    """The way to the workers. Each worker gets its orders in the order they were given."""

    def prepare(self, plan: Plan, assignment: Assignment) -> None: ...
    def assign(self, plan: Plan, assignment: Assignment) -> None: ...
    def release(self, worker: Worker) -> None: ...
    def step(self, worker: Worker, step: Step) -> None: ...
    def stop(self, workers: Sequence[Worker], stop: Stop) -> None: ...
    def dismiss(self, worker: Worker) -> None: ...
    def expel(self, worker: Worker, cause: str) -> None: ...
    def refuse_drain(self, worker: Worker, cause: str) -> None: ...


class Plans:
    """A worker is in at most one committed plan, and at most one that is wanted.

    `taking_over` is called when a plan's predecessors have ended, before it loads in their place.
    """

    def __init__(
        self,
        engine: Engine,
        placer: Placer,
        orders: Orders,
        first_epoch: int,
        taking_over: Callable[[], None],
    ) -> None:
        self._engine, self._placer, self._orders = engine, placer, orders
        self._taking_over = taking_over
        self._epochs = itertools.count(first_epoch)
        self.by_epoch: dict[int, Plan] = {}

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
        for layout in new:
            plan = Plan(next(self._epochs), self._replica_for(layout), layout)
            self.by_epoch[plan.epoch] = plan
            self._enter(plan, Phase.PREPARING)
        self._end_the_replaced()

    def prepared(self, worker: Worker, epoch: int) -> None:
        plan = self.by_epoch.get(epoch)
        if plan and plan.phase is Phase.PREPARING:
            self._answered(plan, worker)

    def assigned(self, worker: Worker, epoch: int) -> None:
        plan = self.by_epoch.get(epoch)
        if plan and plan.phase in (Phase.LOADING, Phase.ASSIGNING):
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
        return self._engine.halt(plan.epoch) if plan.serving else []

    def _answered(self, plan: Plan, worker: Worker) -> None:
        if worker in plan.awaited:
            del plan.awaited[worker]
            plan.quiet_s = 0.0
            if not plan.awaited:
                self._enter(plan, Phase(plan.phase + 1))

    def _enter(self, plan: Plan, phase: Phase) -> None:
        plan.phase, plan.quiet_s = phase, 0.0
        match phase:
            case Phase.PREPARING:
                for assignment in plan.layout.assignments():
                    plan.awaited[assignment.worker] = None
                    self._orders.prepare(plan, assignment)
            case Phase.LOADING:
                self._assign(plan, self._newcomers(plan))
            case Phase.ASSIGNING:
                for other in self._predecessors(plan):
                    self.end(other)
                self._taking_over()
                self._assign(plan, plan.layout.groups)
            case Phase.PROBING:
                probe = Row(sequence=0, start=0, tokens=array("i", [0]), blocks=array("i", [0]))
                self._orders.step(plan.layout.groups[0][0], Step(plan.epoch, 0, [probe]))
            case Phase.SERVING:
                self._engine.start(self._pipeline(plan))

    def _assign(self, plan: Plan, groups: Sequence[Group]) -> None:
        """A stage's ranks load together, since they must find each other."""
        for assignment in plan.layout.assignments():
            worker = assignment.worker
            if plan.layout.groups[assignment.stage] in groups and worker not in plan.assigned:
                worker.holds = assignment.role
                plan.assigned.add(worker)
                plan.awaited[worker] = None
                self._orders.assign(plan, assignment)
        if not plan.awaited:
            self._enter(plan, Phase(plan.phase + 1))

    def _predecessors(self, plan: Plan) -> list[Plan]:
        others = (other for other in self if other.committed and not other.wanted)
        return [other for other in others if self._kept_waiting(plan, other)]

    def _kept_waiting(self, plan: Plan, other: Plan) -> set[Worker]:
        """The plan's workers that `other` holds, or that share a device too small for both."""
        waiting = set(plan.layout.workers & other.layout.workers)
        both = [*plan.layout.workers, *other.layout.workers]
        for device in {worker.shared_memory for worker in other.layout.workers} - {""}:
            memory = max(w.capacity.memory_bytes for w in both if w.shared_memory == device)
            if self._bytes_on(device, plan) + self._bytes_on(device, other) > memory:
                waiting.update(w for w in plan.layout.workers if w.shared_memory == device)
        return waiting

    def _bytes_on(self, device: str, plan: Plan) -> int:
        total, placer = 0, self._placer
        for worker, _, role in plan.layout.assignments():
            if worker.shared_memory == device:
                total += placer.weight_bytes(role)
                if worker.reserves_kv:
                    total += placer.kv_bytes(role.layers, plan.blocks, plan.layout.placement.slots)
        return total

    def _newcomers(self, plan: Plan) -> list[Group]:
        """The stages that can load while the plan's predecessors serve, if it has any."""
        late = {w for other in self._predecessors(plan) for w in self._kept_waiting(plan, other)}
        return [group for group in plan.layout.groups if late and late.isdisjoint(group)]

    def _end_the_replaced(self) -> None:
        wanted = [plan for plan in self if plan.wanted]
        if wanted and all(plan.serving for plan in wanted):
            for plan in self:
                if not plan.wanted:
                    self.end(plan)

    def _replica_for(self, layout: Layout) -> int:
        """That of a pipeline which it replaces, or else the first that is free."""
        taken = {plan.replica for plan in self if plan.wanted}
        inherited = [plan.replica for plan in self if plan.layout.overlaps(layout)]
        return next(n for n in itertools.chain(inherited, itertools.count()) if n not in taken)

    def _pipeline(self, plan: Plan) -> Pipeline:
        placement = plan.layout.placement
        return Pipeline(
            epoch=plan.epoch,
            stages=len(placement.layers),
            blocks=plan.blocks,
            max_context=plan.context,
            step_tokens=placement.step_tokens,
            overhead_tokens=placement.overhead_tokens,
            attention=placement.attention,
            slots=placement.slots,
            long_after=self._placer.spec.long_after,
        )

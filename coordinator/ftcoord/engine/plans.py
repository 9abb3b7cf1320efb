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
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Protocol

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
    blocks: int
    phase: Phase = Phase.PREPARING
    wanted: bool = True
    awaited: dict[Worker, None] = field(default_factory=dict)  # who has yet to answer in this phase
    assigned: set[Worker] = field(default_factory=set)
    quiet_s: float = 0.0  # since it last made progress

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
    """A worker is in at most one committed plan, and at most one that is wanted."""

    def __init__(
        self,
        engine: Engine,
        placer: Placer,
        orders: Orders,
        first_epoch: int,
        entered: Callable[[Plan], None],
    ) -> None:
        self._engine, self._placer, self._orders, self._entered = engine, placer, orders, entered
        self._epochs = itertools.count(first_epoch)
        self.by_epoch: dict[int, Plan] = {}

    def __iter__(self) -> Iterator[Plan]:
        return iter(list(self.by_epoch.values()))

    def __contains__(self, worker: object) -> bool:
        return any(worker in plan.layout.workers for plan in self.by_epoch.values())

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
            plan = Plan(
                next(self._epochs), self._replica_for(layout), layout, layout.placement.blocks
            )
            self.by_epoch[plan.epoch] = plan
            self._enter(plan, Phase.PREPARING)
        self._end_the_replaced()

    def prepared(self, worker: Worker, epoch: int) -> None:
        plan = self.by_epoch.get(epoch)
        if plan and plan.phase is Phase.PREPARING:
            self._answered(plan, worker)

    def assigned(self, worker: Worker, epoch: int, blocks: int) -> None:
        plan = self.by_epoch.get(epoch)
        if plan and plan.phase in (Phase.LOADING, Phase.ASSIGNING):
            plan.blocks = min(plan.blocks, blocks)
            self._answered(plan, worker)

    def probed(self, epoch: int) -> None:
        plan = self.by_epoch.get(epoch)
        if plan and plan.phase is Phase.PROBING:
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
        self._entered(plan)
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
                self._assign(plan, plan.layout.groups)
            case Phase.PROBING:
                probe = Row(sequence=0, start=0, tokens=array("i", [0]), blocks=array("i", [0]))
                self._orders.step(plan.layout.groups[0][0], Step(plan.epoch, 0, [probe]))
            case Phase.SERVING:
                self._engine.start(self._pipeline(plan))
                self._end_the_replaced()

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
        others = (other for other in self if other is not plan and other.committed)
        return [other for other in others if other.layout.overlaps(plan.layout)]

    def _newcomers(self, plan: Plan) -> list[Group]:
        """The stages that can load while the plan's predecessors serve, if it has any."""
        late = {worker for other in self._predecessors(plan) for worker in other.layout.workers}
        if not late:
            return []
        for worker, _, role in plan.layout.assignments():
            if self._placer.weight_bytes(role) > worker.capacity.memory_bytes:
                late.add(worker)  # it counts on memory that a neighbour has yet to give up
        return [group for group in plan.layout.groups if late.isdisjoint(group)]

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

    def context_of(self, plan: Plan) -> int:
        return min(self._placer.context, plan.blocks * BLOCK_TOKENS)

    def _pipeline(self, plan: Plan) -> Pipeline:
        placement = plan.layout.placement
        return Pipeline(
            epoch=plan.epoch,
            stages=len(placement.layers),
            blocks=plan.blocks,
            max_context=self.context_of(plan),
            step_tokens=placement.step_tokens,
            overhead_tokens=placement.overhead_tokens,
            attention=placement.attention,
            slots=placement.slots,
            long_after=self._placer.spec.long_after,
        )

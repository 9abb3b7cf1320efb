"""Keeps a pipeline standing while workers come and go. All of a plan's transitions are here.

    Prepare ─▶ Assign ─▶ probe ─▶ serving

While a plan is prepared (weights fetched, links tried), the plan before it goes on serving.
"""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from ftcluster.spec import BLOCK_TOKENS
from ftcluster.steps import Row, Step, StepResult, Stop
from ftcoord.engine.engine import Engine
from ftcoord.engine.layout import Assignment, Layout, Worker
from ftcoord.engine.placement import DoesNotFit
from ftcoord.engine.scheduler import Pipeline
from ftcoord.engine.stage_policy import StagePolicy
from ftcoord.errors import FailedPrecondition

# With `stages: auto`, workers that start together should get one plan, not one each.
_SETTLE_S = 1.0
_RETRY_LINK_S = 10.0


@dataclass
class Plan:
    epoch: int
    layout: Layout
    awaited: set[Worker] = field(default_factory=set)  # who has yet to answer in this phase
    blocks: int = 0


class Orders(Protocol):
    """The way to the workers. Each worker gets its orders in the order they were given."""

    def prepare(self, plan: Plan, assignment: Assignment) -> None: ...
    def assign(self, plan: Plan, assignment: Assignment) -> None: ...
    def release(self, worker: Worker) -> None: ...
    def dismiss(self, worker: Worker) -> None: ...
    def step(self, worker: Worker, step: Step) -> None: ...
    def stop(self, workers: Sequence[Worker], stop: Stop) -> None: ...


class Control:
    def __init__(
        self,
        engine: Engine,
        stage_policy: StagePolicy,
        orders: Orders,
        first_epoch: int,
        note: Callable[[str], None],
    ) -> None:
        self._engine, self._stage_policy = engine, stage_policy
        self._orders, self._note = orders, note
        self._epochs = itertools.count(first_epoch)
        self.workers: dict[Worker, None] = {}
        self.leaving: set[Worker] = set()
        self.active: Plan | None = None
        self.pending: Plan | None = None
        self.has_served = False
        self.failovers = 0
        self._now = self._settles_at = 0.0
        self._settling: set[Worker] = set()
        self._broken: dict[frozenset[Worker], tuple[float, str]] = {}  # until when, and why
        self._shortfall = self._last_failure = ""
        self._replan()

    @property
    def ready(self) -> bool:
        return self._engine.scheduler is not None

    @property
    def reason(self) -> str:
        """What is missing, while no pipeline stands."""
        if self.ready:
            return ""
        if plan := self.active or self.pending:
            names = ", ".join(sorted(worker.name for worker in plan.awaited))
            return f"loading the model on {names}" if names else "testing the new pipeline"
        causes = [cause for _, cause in self._broken.values()] or [self._last_failure]
        return "; ".join(filter(None, [self._shortfall, *causes]))

    def flush(self) -> None:
        """Send what the engine has to send. Call it after any event."""
        if self.active:
            leaders = [group[0] for group in self.active.layout.groups]
            for message in self._engine.poll():
                if isinstance(message, Stop):
                    self._orders.stop(leaders, message)
                else:
                    self._orders.step(leaders[0], message)
        for worker in list(self.leaving):
            in_use = self.active and worker in self.active.layout and self.ready
            if not in_use or not (self._engine.admitting or self._engine.running):
                self._orders.dismiss(worker)
                self._remove(worker, f"{worker.name} was drained", crashed=False)

    def tick(self, now: float) -> None:
        self._now = now
        mended = [link for link, (until, _) in self._broken.items() if until <= now]
        for link in mended:
            self._last_failure = self._broken.pop(link)[1]
        settled = self._settling and self._settles_at <= now
        if settled:
            self._settling.clear()
        if mended or settled:
            self._replan()

    def joined(self, worker: Worker) -> None:
        if self.has_served or self.active:
            worker.holds = None  # its layers have been given away, or are a gap that it will fill
        self.workers[worker] = None
        self._note(f"{worker.name} joined")
        if self._stage_policy.stages == "auto" and len(self.workers) != self._stage_policy.launched:
            self._settling.add(worker)
            self._settles_at = self._now + _SETTLE_S
        else:
            self._settling.clear()
        self._replan()

    def lost(self, worker: Worker, cause: str) -> None:
        if worker in self.workers:
            self._remove(worker, f"lost {worker.name}: {cause}", crashed=True)

    def link_failed(self, epoch: int, source: Worker, target: Worker | None, cause: str) -> None:
        """A hop has failed, or, with no target, a collective among a stage's ranks."""
        if epoch not in [plan.epoch for plan in (self.active, self.pending) if plan]:
            return
        self._note(cause)
        self._last_failure = cause
        if target:
            self._broken[frozenset((source, target))] = (self._now + _RETRY_LINK_S, cause)
        if self.active and self.active.epoch == epoch:
            self._abandon(crashed=True)
        self.pending = None
        self._replan()

    def drain(self, worker: Worker, *, insist: bool) -> None:
        """Take a worker out. One that insists and has no successor finishes what is running."""
        if not insist and self.active and worker in self.active.layout:
            staying = [w for w in self.workers if w is not worker and w not in self.leaving]
            try:
                layout = self._choose(staying)
            except DoesNotFit as error:
                raise FailedPrecondition(f"without {worker.name}: {error}") from None
            if not self._holds_requests(layout):
                raise FailedPrecondition(
                    f"without {worker.name}, the KV cache is too small for a running request"
                )
        self.leaving.add(worker)
        self._settling.clear()  # whoever has only just joined may be its successor
        self._replan()

    def prepared(self, worker: Worker, epoch: int) -> None:
        plan = self.pending
        if not (plan and _answer(plan, worker, epoch)):
            return
        self._abandon(crashed=False)
        self.active, self.pending = plan, None
        plan.blocks = plan.layout.placement.blocks
        for other in self.workers:
            if other.holds and other not in plan.layout:
                other.holds = None
                self._orders.release(other)
        for assignment in plan.layout.assignments():
            assignment.worker.holds = assignment.role
            plan.awaited.add(assignment.worker)
            self._orders.assign(plan, assignment)
        self._engine.admitting = True

    def assigned(self, worker: Worker, epoch: int, blocks: int) -> None:
        plan = self.active
        if plan and plan.epoch == epoch:
            plan.blocks = min(plan.blocks, blocks)
            if _answer(plan, worker, epoch):
                probe = Row(sequence=0, start=0, tokens=array("i", [0]), blocks=array("i", [0]))
                self._orders.step(plan.layout.groups[0][0], Step(epoch, 0, [probe]))

    def on_result(self, result: StepResult) -> None:
        plan = self.active
        if result.number:
            self._engine.on_result(result)
        elif plan and plan.epoch == result.epoch:
            context = min(self._stage_policy.placer.context, plan.blocks * BLOCK_TOKENS)
            placement = plan.layout.placement
            pipeline = Pipeline(
                epoch=plan.epoch,
                stages=len(placement.layers),
                blocks=plan.blocks,
                max_context=context,
                step_tokens=placement.step_tokens,
                overhead_tokens=placement.overhead_tokens,
                slots=placement.slots,
                long_after=self._stage_policy.placer.spec.long_after,
            )
            self._engine.start(pipeline)
            self.has_served, self._last_failure = True, ""
            self._note(f"ready: {plan.layout}, with a context of {context} tokens")

    def _remove(self, worker: Worker, event: str, *, crashed: bool) -> None:
        self._note(event)
        self._last_failure = event
        del self.workers[worker]
        self.leaving.discard(worker)
        self._settling.discard(worker)
        self._broken = {link: state for link, state in self._broken.items() if worker not in link}
        if self.active and worker in self.active.layout:
            self._abandon(crashed=crashed)
        self._replan()

    def _abandon(self, *, crashed: bool) -> None:
        if crashed and self.ready:
            self.failovers += 1
        self._engine.halt(crashed=crashed)
        self.active = None

    def _replan(self) -> None:
        """Steer towards the best layout of those who are here."""
        current = self.active.layout if self.active else None
        layout = None
        try:
            layout = self._choose(self._candidates())
        except DoesNotFit as error:
            self._shortfall = str(error)
        if current and layout and not self._holds_requests(layout):
            layout = None  # a change that can wait must not fail a request
        if layout is None or (current and layout.same_as(current)):
            self.pending = None
        elif not (self.pending and layout.same_as(self.pending.layout)):
            self.pending = Plan(next(self._epochs), layout)
            for assignment in layout.assignments():
                self.pending.awaited.add(assignment.worker)
                self._orders.prepare(self.pending, assignment)
        stranded = current and not self.pending and any(w in current for w in self.leaving)
        self._engine.admitting = not stranded

    def _candidates(self) -> list[Worker]:
        return [w for w in self.workers if w not in self.leaving and w not in self._settling]

    def _holds_requests(self, layout: Layout) -> bool:
        return layout.placement.blocks * BLOCK_TOKENS >= self._engine.longest_request

    def _linked(self, one: Worker, other: Worker) -> bool:
        return not self._broken or frozenset((one, other)) not in self._broken

    def _choose(self, workers: list[Worker]) -> Layout:
        return self._stage_policy.choose(workers, self._linked, strict=not self.has_served)


def _answer(plan: Plan, worker: Worker, epoch: int) -> bool:
    """Count a worker's answer, and return whether it was the last one awaited."""
    if plan.epoch != epoch or worker not in plan.awaited:
        return False
    plan.awaited.remove(worker)
    return not plan.awaited

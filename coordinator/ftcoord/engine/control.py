"""Keeps pipelines standing while workers come and go.

Each event updates the roster, and then `_replan` steers the plans towards the best layouts of
those who are here. plans.py has a plan's phases, and deadlines.py their deadlines.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from ftcluster.spec import BLOCK_TOKENS
from ftcluster.steps import StepResult, Stop
from ftcoord.engine.copier import Copier
from ftcoord.engine.deadlines import Deadlines, DeadLink, Hung, Pulse
from ftcoord.engine.engine import Engine
from ftcoord.engine.holding import Mask
from ftcoord.engine.jobs import Job
from ftcoord.engine.layout import Group, Layout, Worker
from ftcoord.engine.orders import Orders
from ftcoord.engine.placement import DoesNotFit
from ftcoord.engine.plan import Phase, Plan
from ftcoord.engine.plans import Plans
from ftcoord.engine.replica_policy import ReplicaPolicy
from ftcoord.engine.roster import Roster, copies_held
from ftcoord.engine.routes import Mirroring
from ftcoord.engine.spares import Spares
from ftcoord.errors import Unavailable

# How often a change that waits for a long request is considered again.
_RECONSIDER_S = 1.0


class Timeouts(NamedTuple):
    failure_s: float
    recovery_s: float


class _LinkFailure(NamedTuple):
    """Its cause is open for a while, since news of a crash often comes by a link first."""

    in_flight: list[Job]
    workers: frozenset[Worker]  # of the plan
    ranks: Group  # whose collective failed. They are at fault if no worker turns out to be lost.
    until: float


class Control:
    def __init__(
        self,
        engine: Engine,
        policy: ReplicaPolicy,
        orders: Orders,
        timeouts: Timeouts,
        first_epoch: int,
        note: Callable[[str], None],
        mirroring: Mirroring,
    ) -> None:
        self._engine, self._policy, self._orders = engine, policy, orders
        self._timeouts, self._note = timeouts, note
        self.roster = Roster(timeouts.failure_s)
        self.plans = Plans(
            engine, policy.placer, orders, first_epoch, timeouts.failure_s, self._make_room
        )
        self._spares = Spares(policy.placer, self.plans, self.roster, orders)
        self._warms_spares = bool(mirroring.mode)
        self.copier = Copier(
            engine, self.plans, self.roster, orders, mirroring, timeouts.failure_s, self._copied
        )
        self._deadlines = Deadlines(
            engine, policy.placer, self.plans, self.roster, timeouts.failure_s
        )
        self.has_served = self._advised = False
        self.failovers = 0
        self._now = 0.0
        self._progressed_at = self._failed_at = -math.inf
        self._reconsider_at = math.inf
        self._finishing = False  # only workers that are leaving can serve
        self._unexplained: list[_LinkFailure] = []
        self._shortfall = self._last_failure = ""
        self._replan()

    @property
    def ready(self) -> bool:
        return bool(self._engine.schedulers)

    @property
    def reason(self) -> str:
        """What is missing, while no pipeline stands."""
        if self.ready:
            return ""
        if self.plans.by_epoch:
            names = ", ".join(sorted({w.name for plan in self.plans for w in plan.awaited}))
            if any(plan.copying for plan in self.plans):
                return "moving the KV cache to its next workers"
            return f"loading the model on {names}" if names else "testing the new pipeline"
        if self.roster.settling:
            return "waiting a moment for more workers to join"
        causes = self.roster.broken_links or [self._last_failure]
        return "; ".join(filter(None, [*causes, self._shortfall]))

    def flush(self) -> None:
        """Send what there is to send. Call it after any event."""
        self.copier.poll()
        while worker := next(filter(self._may_go, self.roster.leaving), None):
            self._dismiss(worker)
            self.copier.poll()
        for message in self._engine.poll():
            groups = self.plans.by_epoch[message.epoch].layout.groups
            if isinstance(message, Stop):
                self._orders.stop([group[0] for group in groups], message)
            else:
                self._orders.step(groups[0][0], message)

    def tick(self, now: float) -> None:
        elapsed_s, self._now = now - self._now, now
        blamed = self._blame_ranks()
        eased = self.roster.tick(
            now, no_plan=not self.plans.by_epoch, on_trial=self._engine.has_suspects
        )
        for plan in self.plans:
            if plan.epoch in self.plans.by_epoch:
                self._miss(plan, self._deadlines.check(plan, elapsed_s))
        self.copier.tick(elapsed_s)
        if blamed or eased or self._reconsider_at <= now:
            self._replan()
        self._give_up_waiting(elapsed_s)

    def joined(self, worker: Worker) -> None:
        self.roster.add(worker, settle=self._policy.waits_for_more(len(self.roster.workers) + 1))
        event = f"{worker.name} joined"
        if term_s := self.roster.quarantine_s(worker):
            failures = self.roster.failures(worker)
            event += f", and is only a last resort for {term_s:.0f} s, after {failures} failures"
        self._note(event)
        self._replan()

    def moved_in(self, worker: Worker, *, had_pipeline: bool) -> None:
        """A worker comes from another coordinator, and the others are probably right behind it.

        No plan is made until they hold every layer between them, or the roster has settled. So each
        keeps its weights. A cluster that has served elsewhere need not meet `stages` again.
        """
        self.roster.pardon(worker.name)  # if this coordinator lost it once, that was to the other
        if self.plans.by_epoch:
            self.joined(worker)
            return
        self.has_served = self.has_served or had_pipeline
        policy = self._policy
        held = copies_held([*self.roster.workers, worker], policy.placer.layers)
        self.roster.add(worker, settle=policy.replicas == "auto" or held < policy.replicas)
        self._note(f"{worker.name} joined, from another coordinator")
        self._replan()

    def heard(self, worker: Worker, pulse: Pulse) -> None:
        if self._deadlines.hear(worker, pulse):
            self._progressed_at = self._now

    def prepared(self, worker: Worker, epoch: int) -> None:
        self.plans.prepared(worker, epoch)

    def assigned(self, worker: Worker, epoch: int, blocks: int) -> None:
        plan = self.plans.by_epoch.get(epoch)
        if plan and worker in plan.awaited and blocks < plan.blocks:
            self.plans.shrink(plan, worker, blocks)
            self._replan()
        self.plans.assigned(worker, epoch)

    def fetched(self, number: int, *, failed: bool) -> None:
        self.copier.fetched(number, failed=failed)
        if not (failed or self.ready):
            self._progressed_at = self._now

    def restored(self, worker: Worker, epoch: int, kept: Mask) -> None:
        self.plans.restored(worker, epoch, kept)

    def on_result(self, result: StepResult) -> None:
        if (plan := self.plans.by_epoch.get(result.epoch)) is None:
            return
        if result.number:
            plan.quiet_s = 0.0
            self._engine.on_result(result)
            return
        self.plans.probed(plan)
        self.has_served, self._last_failure = True, ""
        which = "" if self._policy.replicas == 1 else f"replica {plan.replica} is "
        event = f"{which}ready: {plan.layout}, with a context of {plan.context} tokens"
        if blocks := self.plans.caches[plan.replica].pool.published:
            event += f", and the KV of {blocks * BLOCK_TOKENS} tokens kept"
        self._note(event)
        self._replan()  # which ends the plans that it replaces

    def lost(self, worker: Worker, cause: str, *, crashed: bool) -> None:
        """Only a crash points at the requests in flight. Silence says nothing of them."""
        if worker not in self.roster.workers:
            return
        self.roster.failed(worker)
        in_flight = self._lose(worker, cause)
        for failure in [each for each in self._unexplained if worker in each.workers]:
            self._unexplained.remove(failure)
            in_flight = in_flight or failure.in_flight
        if crashed:
            for name in self._engine.blame(in_flight, worker.name):
                self.roster.pardon(name)
        self._replan()

    def link_failed(self, epoch: int, source: Worker, target: Worker | None, cause: str) -> None:
        """A hop has failed, or, with no target, a collective among a stage's ranks."""
        if (plan := self.plans.by_epoch.get(epoch)) is None:
            return
        if target:
            self.roster.break_link(source, target, cause, harmful=plan.committed)
        ranks = () if target else plan.layout.group_of(source)
        in_flight, until = self._fail([plan], cause), self._now + self._timeouts.failure_s
        self._unexplained.append(_LinkFailure(in_flight, plan.layout.workers, ranks, until))
        self._replan()

    def drain(self, worker: Worker, *, insist: bool) -> None:
        """Take a worker out. One that insists and has no successor finishes what was accepted."""
        self.roster.leaving[worker] = insist or self.roster.leaving.get(worker, False)
        self.roster.settling.clear()  # whoever has only just joined may be its successor
        if worker not in self.plans and (self.ready or not insist):
            self._dismiss(worker)
        else:
            self._replan()

    def _copied(self, plan: Plan, next_phase: Phase) -> None:
        """A request with no stated length may have outgrown a plan that is about to take over."""
        if not self._hold_requests([each.layout for each in self.plans if each.wanted]):
            self._replan()
        self.plans.copied(plan, next_phase)

    def _blame_ranks(self) -> bool:
        expired = [each for each in self._unexplained if each.until <= self._now]
        ranks = {rank for each in expired for rank in each.ranks if rank in self.roster.workers}
        self._unexplained = [
            each
            for each in self._unexplained
            if each not in expired and ranks.isdisjoint(each.ranks)
        ]
        for rank in ranks:
            self.roster.failed(rank)
        return bool(ranks)

    def _miss(self, plan: Plan, fault: Hung | DeadLink | None) -> None:
        match fault:
            case DeadLink(source, target, cause):
                self.link_failed(plan.epoch, source, target, cause)
            case Hung(workers, cause):
                for worker in workers:
                    self.roster.failed(worker, grave=True)
                    self._lose(worker, cause)
                    self._orders.expel(worker, cause)
                self._replan()

    def _lose(self, worker: Worker, cause: str) -> list[Job]:
        self.roster.remove(worker)
        self._deadlines.forget(worker)
        self.plans.caches.forget(worker)
        plans = [plan for plan in self.plans if worker in plan.layout]
        return self._fail(plans, f"lost {worker.name}: {cause}")

    def _fail(self, plans: Sequence[Plan], event: str) -> list[Job]:
        self._note(event)
        self._last_failure = event
        if plans:
            self._failed_at = self._now
        self.failovers += sum(plan.serving for plan in plans)
        return [job for plan in plans for job in self.plans.end(plan)]

    def _may_go(self, worker: Worker) -> bool:
        """A leaving worker is a candidate of last resort until the requests are safe."""
        idle = worker not in self.plans
        if idle and self.ready:
            return True
        insists = self.roster.leaving[worker]
        return insists and not self._engine.busy and (idle or self._finishing)

    def _dismiss(self, worker: Worker) -> None:
        self._last_failure = f"{worker.name} was drained"
        self._note(self._last_failure)
        self.roster.remove(worker)
        self.roster.pardon(worker.name)
        self._deadlines.forget(worker)
        self.plans.caches.forget(worker)
        self._orders.dismiss(worker)
        for plan in self.plans:
            if worker in plan.layout:
                self.plans.end(plan)
        self._replan()

    def _replan(self) -> None:
        healthy = self._choose_or_refuse_drains()
        self._finishing = bool(self.roster.leaving) and not healthy
        self._engine.hold(self._finishing)
        preferred, safe = self._fall_back(healthy)
        # A change that can wait must not fail a request.
        layouts = safe or [plan.layout for plan in self.plans if plan.serving] or preferred
        deferred = bool(preferred) and layouts != preferred
        self._reconsider_at = self._now + _RECONSIDER_S if deferred else math.inf
        self._engine.expect([layout.placement.context for layout in (*preferred, *layouts)])
        self.plans.steer(layouts)

        if self.ready:
            self._tend_spares(self.roster.workers)
            self._advise(layouts)
        elif not (layouts or self.roster.settling or self.roster.broken_links):
            self._note(self._shortfall)

    def _fall_back(self, healthy: list[Layout]) -> tuple[list[Layout], list[Layout]]:
        """As last resorts are added: the first layouts that fit, and that hold the requests too."""
        others = map(self._choose, self.roster.last_resorts(in_use=self.plans))
        preferred: list[Layout] = []
        for layouts in itertools.chain([healthy], others):
            preferred = preferred or layouts
            if self._hold_requests(layouts):
                return preferred, layouts
        return preferred, []

    def _advise(self, layouts: list[Layout]) -> None:
        if not self._advised and (advice := self._policy.advice(self.roster.healthy, layouts)):
            self._advised = True
            self._note(advice)

    def _choose_or_refuse_drains(self) -> list[Layout]:
        """The layouts of the healthy workers. A drain that they cannot make up for is refused."""
        while True:
            layouts = self._choose(self.roster.healthy)
            drained = [worker for worker, insists in self.roster.leaving.items() if not insists]
            if self._hold_requests(layouts) or not drained:
                return layouts
            worker = drained[-1]
            del self.roster.leaving[worker]
            lack = "the KV cache is too small for a running request" if layouts else self._shortfall
            causes = filter(None, [f"without {worker.name}: {lack}", self._last_failure])
            self._orders.refuse_drain(worker, "; ".join(causes))

    def _choose(self, workers: list[Worker]) -> list[Layout]:
        current = [plan.layout for plan in sorted(self.plans, key=lambda plan: not plan.wanted)]
        try:
            return self._policy.choose(
                workers, self.roster.linked, current, strict=not self.has_served
            )
        except DoesNotFit as error:
            self._shortfall = str(error)
            return []

    def _hold_requests(self, layouts: Sequence[Layout]) -> bool:
        placements = [layout.placement for layout in layouts]
        return any(self._engine.would_fit(each.context, each.slots) for each in placements)

    def _make_room(self, plan: Plan) -> None:
        """Workers on other devices keep their stages until it serves, in case it never does."""
        devices = {worker.shared_memory for worker in plan.layout.workers} - {""}
        self._tend_spares(w for w in self.roster.workers if w.shared_memory in devices)

    def _tend_spares(self, workers: Iterable[Worker]) -> None:
        self._spares.release(workers)
        if self._warms_spares:
            self._spares.warm()

    def _give_up_waiting(self, elapsed_s: float) -> None:
        """Past the timeout, a request waits only for an attempt that progresses, until it fails."""
        timeout_s = self._timeouts.recovery_s
        loading = any(not plan.serving for plan in self.plans)
        progressing = loading and self._now - self._progressed_at < timeout_s
        for state in self._engine.stranded():
            state.stalled_s += elapsed_s
            overdue_s = state.stalled_s - timeout_s
            failed_since = self._now - self._failed_at <= overdue_s
            if overdue_s >= 0 and (failed_since or not progressing):
                reason = self.reason or "none that stands holds this request's context"
                self._engine.fail(state, Unavailable(f"no pipeline for {timeout_s:g} s: {reason}"))

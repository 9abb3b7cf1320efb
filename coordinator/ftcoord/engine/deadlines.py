"""How long each phase of a plan may go without progress, and who is at fault when it does."""

from typing import NamedTuple

from ftcoord.engine.engine import Engine
from ftcoord.engine.layout import Group, Worker
from ftcoord.engine.placement import Placer
from ftcoord.engine.plan import Phase, Plan
from ftcoord.engine.plans import Plans
from ftcoord.engine.roster import Roster

# In units of failure_timeout_s. A worker that has fallen silent must be missed first.
_SERVING, _STARTING = 1.5, 6
# A tensor shows no progress until all of it is read and packed, which may go this slowly.
_SLOWEST_BYTES_PER_S = 50e6
# A worker that is merely slow gets twice as long after each failure, up to this many times.
_MOST_DOUBLINGS = 4

_TASKS = {
    Phase.PREPARING: "fetching its weights",
    Phase.LOADING: "loading its layers",
    Phase.ASSIGNING: "loading its layers",
    Phase.RESTORING: "taking up the KV cache",
}


class Pulse(NamedTuple):
    """What a heartbeat says of a worker's progress. See Pulse in cluster.proto."""

    fetched: int = 0
    worked: int = 0
    epoch: int = 0
    steps_received: int = 0
    waiting: bool = False


class Hung(NamedTuple):
    workers: list[Worker]
    cause: str


class DeadLink(NamedTuple):
    source: Worker
    target: Worker
    cause: str


class Deadlines:
    def __init__(
        self, engine: Engine, placer: Placer, plans: Plans, roster: Roster, timeout_s: float
    ) -> None:
        self._engine, self._plans, self._roster = engine, plans, roster
        self._serving_s = _SERVING * timeout_s
        self._starting_s = _STARTING * timeout_s + placer.largest_weight / _SLOWEST_BYTES_PER_S
        self._pulses: dict[Worker, Pulse] = {}

    def hear(self, worker: Worker, pulse: Pulse) -> bool:
        """Extend the deadlines that a worker's progress bears on. Return whether a start gained."""
        before, self._pulses[worker] = self._pulses.get(worker, Pulse()), pulse
        extended = False
        for plan in self._plans:
            if plan.phase is Phase.PREPARING:
                moved = pulse.fetched != before.fetched
            else:
                moved = pulse.worked != before.worked
            if moved and not plan.copying and worker in (plan.awaited or plan.layout.workers):
                plan.quiet_s = 0.0
                extended = extended or not plan.serving
        return extended

    def forget(self, worker: Worker) -> None:
        self._pulses.pop(worker, None)

    def check(self, plan: Plan, elapsed_s: float) -> Hung | DeadLink | None:
        """Let time pass for a plan. Nobody is at fault for copies that take too long."""
        if plan.copying:
            return None
        step = 0  # the probe
        if plan.serving:
            in_flight = self._engine.schedulers[plan.epoch].in_flight
            if not in_flight:
                plan.quiet_s = 0.0
                return None
            step = min(in_flight)
        plan.quiet_s += elapsed_s
        if plan.quiet_s <= self._patience_s(plan):
            return None
        if plan.phase >= Phase.PROBING:
            return self._holder(plan, step)
        # A rank that waits for the others of its stage is not the one that hangs.
        working = [worker for worker in plan.awaited if not self._pulse(plan, worker).waiting]
        cause = f"it made no progress in {_TASKS[plan.phase]} for {plan.quiet_s:.0f} s"
        return Hung(working or list(plan.awaited), cause)

    def _patience_s(self, plan: Plan) -> float:
        if plan.serving:
            return self._serving_s
        failures = min(map(self._roster.failures, plan.awaited), default=0)
        doublings = min(max(failures - 1, 0), _MOST_DOUBLINGS)
        return self._starting_s * (1 << doublings)

    def _holder(self, plan: Plan, step: int) -> Hung | DeadLink:
        """Where a step is stuck. A worker that computes reports progress, so it is not there."""

        def has_step(worker: Worker) -> bool:
            return self._pulse(plan, worker).steps_received > step

        def dead(source: Worker, target: Worker) -> DeadLink:
            cause = f"the link from {source.name} to {target.name} carried nothing"
            return DeadLink(source, target, f"{cause} for {plan.quiet_s:.0f} s")

        groups: tuple[Group, ...] = plan.layout.groups
        reached = [stage for stage, group in enumerate(groups) if has_step(group[0])]
        stage = max(reached, default=0)
        leader, *followers = groups[stage]
        if followers and any(self._pulse(plan, rank).waiting for rank in groups[stage]):
            return dead(leader, min(followers, key=has_step))
        if reached and stage + 1 < len(groups):
            return dead(leader, groups[stage + 1][0])
        return Hung([leader], f"it held a step for {plan.quiet_s:.0f} s, and did not compute")

    def _pulse(self, plan: Plan, worker: Worker) -> Pulse:
        pulse = self._pulses.get(worker, Pulse())
        return pulse if pulse.epoch == plan.epoch else Pulse()

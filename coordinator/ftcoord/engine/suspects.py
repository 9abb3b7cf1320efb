"""Finds the request that crashes stages, by replaying each suspect alone."""

from collections.abc import Collection, Iterable
from functools import partial

from ftcoord.engine.job_queue import JobQueue
from ftcoord.engine.jobs import Job
from ftcoord.engine.scheduler import Admission, Scheduler, Source

# One crash is the worker's fault. A job that meets two in a row is a suspect, and replays alone
# until it gets further. It is guilty after this many crashes with nobody else to blame.
_SUSPECT_AFTER, GUILTY_AFTER = 2, 3


class Suspects:
    """They wait here, outside the queue."""

    def __init__(self, queue: JobQueue) -> None:
        self._queue = queue
        self._waiting: dict[Job, None] = {}

    def __len__(self) -> int:
        return len(self._waiting)

    def on_trial(self, replicas: Collection[Scheduler]) -> bool:
        return bool(self._waiting) or any(map(_runs_suspect, replicas))

    def discard(self, job: Job) -> None:
        self._waiting.pop(job, None)

    def accuse(
        self, jobs: Collection[Job], replicas: Collection[Scheduler], *, alone: bool
    ) -> Job | None:
        """Count a crash against each job, and return the one that is now guilty."""
        for job in jobs:
            job.crashes += 1
            if alone:
                job.crashes_alone += 1
        self.set_aside(jobs, replicas)
        return next((job for job in jobs if job.crashes_alone >= GUILTY_AFTER), None)

    def set_aside(self, jobs: Iterable[Job], replicas: Collection[Scheduler]) -> None:
        for job in filter(_is_suspect, jobs):
            for replica in replicas:
                replica.retire(job)
            self._queue.discard(job)
            self._waiting[job] = None

    def isolate(self, replicas: Collection[Scheduler]) -> dict[Scheduler, Source | None]:
        """The replica that a suspect has to itself, or that is being cleared for the next."""
        for replica in replicas:
            if _runs_suspect(replica):
                return {replica: None}
        if not (self._waiting and replicas):
            return {}
        isolated = max(replicas, key=lambda each: (each.pipeline.max_context, each.pipeline.slots))
        for job in reversed(list(isolated.running)):
            isolated.preempt(job)
        return {isolated: None if isolated.in_flight else partial(self._next, isolated)}

    def _next(self, isolated: Scheduler, _: float) -> Admission | None:
        admission = None if isolated.running else isolated.offer(next(iter(self._waiting)))
        if admission:
            self.discard(admission.job)
        return admission


def _runs_suspect(replica: Scheduler) -> bool:
    return bool(replica.running) and _is_suspect(next(iter(replica.running)))


def _is_suspect(job: Job) -> bool:
    return job.crashes >= _SUSPECT_AFTER

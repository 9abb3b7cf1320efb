"""Which waiting job goes to which replica, and who makes room when all are full."""

from collections.abc import Sequence
from itertools import islice

from ftcoord.engine.job_queue import JobQueue
from ftcoord.engine.jobs import Job
from ftcoord.engine.scheduler import Admission, Scheduler

# A replica looks past this many jobs that are on their way to others.
_LOOK_AHEAD = 8
# A cached prefix keeps a job on a replica with up to twice the least load, plus this.
_TOLERATED_LOAD = 3


def next_job(
    queue: JobQueue, replicas: Sequence[Scheduler], asker: Scheduler, most_tokens: float
) -> Admission | None:
    """The first job that belongs on `asker`, and has at most so many tokens to compute."""
    context = max(replica.pipeline.max_context for replica in replicas)
    runnable = (job for job in queue.heads() if job.state.longest <= context)
    for job in islice(runnable, _LOOK_AHEAD):
        offers = {replica: offer for replica in replicas if (offer := replica.offer(job))}
        if not offers:
            return None  # or small jobs could keep a large one out for ever
        belongs = _route(offers) is asker or _is_within_share(asker, offers, len(queue))
        if belongs and offers[asker].tokens <= most_tokens:
            return offers[asker]
    return None


def _is_within_share(asker: Scheduler, offers: dict[Scheduler, Admission], waiting: int) -> bool:
    """Of many waiting jobs, a replica takes its share at once, and not in turns with the others."""
    if asker not in offers or any(offer.tokens < offers[asker].tokens for offer in offers.values()):
        return False
    owed_to_lighter = sum(max(0, asker.load - replica.load) for replica in offers)
    return owed_to_lighter + len(offers) <= waiting


def _route(offers: dict[Scheduler, Admission]) -> Scheduler:
    """Where the most of the job's prefix is cached, unless that replica is much busier."""
    if len(offers) == 1:
        return next(iter(offers))
    loads = {replica: replica.load for replica in offers}
    bearable = 2 * min(loads.values()) + _TOLERATED_LOAD

    def cost(replica: Scheduler) -> tuple[float, ...]:
        speed = replica.pipeline.step_tokens
        return offers[replica].tokens, loads[replica], -speed, replica.admitted

    return min((replica for replica in offers if loads[replica] <= bearable), key=cost)


def share_out(queue: JobQueue, replicas: Sequence[Scheduler]) -> None:
    """Preempt jobs of the call that runs the most, until one that runs far fewer has room.

    That call keeps a job on the way to its end, so every call still ends.
    """
    if not (queue and queue.multi_job_calls):
        return
    if (needy := _neediest(queue)) is None:
        return
    call = needy.state.call
    while queue.multi_job_calls:
        greedy = max(queue.multi_job_calls, key=lambda each: each.running)
        if greedy.running < call.running + 2 or any(each.offer(needy) for each in replicas):
            return
        youngest_first = (
            (replica, job)
            for replica in replicas
            if needy.state.longest <= replica.pipeline.max_context
            for job in reversed(replica.running)
            if job.state.call is greedy
        )
        if (victim := next(youngest_first, None)) is None:
            return
        replica, job = victim
        replica.preempt(job)
        queue.favour(call)


def _neediest(queue: JobQueue) -> Job | None:
    heads = []
    for job in queue.heads():
        if not job.state.call.running:
            return job
        heads.append(job)
    return min(heads, key=lambda job: job.state.call.running, default=None)

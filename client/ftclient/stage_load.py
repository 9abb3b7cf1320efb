"""What each stage did during a workload, from its counters. A figure is true, or else None."""

from dataclasses import dataclass

from ftclient.load import Workload
from ftcluster.v1.admin_pb2 import ClusterStatus, WorkerStatus

# A worker measures its bandwidth on this many bytes. Fewer may never leave the processor's caches.
_UNCACHED_BYTES = 64 << 20
# Of a last stage's steps, the share that must be known to have sampled, to give a rate of reading.
_KNOWN_SHARE = 0.8


@dataclass
class StageLoad:
    replica: int
    stage: int
    worker: str
    busy_share: float | None = None  # of the workload's time
    step_s: float | None = None  # the mean
    weight_bytes_per_s: float | None = None  # at least, while it is busy
    bandwidth_share: float | None = None  # that rate, against the one measured when it joined


@dataclass
class Drafts:
    draft_tokens: int  # that were checked, of all clients
    draft_tokens_accepted: int


def drafts_between(before: ClusterStatus, after: ClusterStatus) -> Drafts:
    pairs = list(zip(_placed(before), _placed(after), strict=True))
    return Drafts(
        sum(now.draft_tokens - then.draft_tokens for then, now in pairs),
        sum(now.draft_tokens_accepted - then.draft_tokens_accepted for then, now in pairs),
    )


def layout(status: ClusterStatus) -> object:
    """Counters compare only between two statuses of the same layout."""
    replicas = [(replica.epoch, replica.ready) for replica in status.replicas]
    return status.epoch, status.ready, replicas, [worker.name for worker in _placed(status)]


def stage_loads(
    before: ClusterStatus, after: ClusterStatus, workload: Workload, seconds: float, pieces: int
) -> list[StageLoad]:
    """Every answer came in at least `pieces` pieces."""
    loads = [StageLoad(worker.replica, worker.stage, worker.name) for worker in _placed(after)]
    ours = workload.clients * workload.requests * workload.new_tokens
    others = after.tokens_generated - before.tokens_generated - ours
    if others or any(status.running or status.queued for status in (before, after)):
        return loads

    # Each piece came from a step that sampled, and one client's requests share no step.
    sampled = pieces if len(after.replicas) > 1 else pieces * workload.requests
    for load, then, now in zip(loads, _placed(before), _placed(after), strict=True):
        busy_s, steps = now.busy_s - then.busy_s, now.steps - then.steps
        load.busy_share = min(busy_s / seconds, 1.0)  # a stage may still work on an unused draft
        if not steps:
            continue
        load.step_s = busy_s / steps
        # A step reads `step_bytes` however many tokens it has, or more where they choose experts.
        # But one that samples nothing skips the head, which is on the last stage.
        is_last = now.first_layer + now.layer_count == after.layers
        whole_steps = min(steps, sampled) if is_last else steps
        if whole_steps < _KNOWN_SHARE * steps:
            continue
        rate = load.weight_bytes_per_s = whole_steps * now.step_bytes / busy_s
        # A higher rate only shows that the worker measured at a bad moment.
        if now.step_bytes >= _UNCACHED_BYTES and rate <= now.bandwidth_bytes_per_s:
            load.bandwidth_share = rate / now.bandwidth_bytes_per_s
    return loads


def _placed(status: ClusterStatus) -> list[WorkerStatus]:
    return [worker for worker in status.workers if worker.HasField("stage")]

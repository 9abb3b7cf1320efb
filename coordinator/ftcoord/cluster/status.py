"""The cluster as an operator sees it."""

from ftcluster.v1 import admin_pb2 as admin
from ftcoord.cluster.members import Members
from ftcoord.engine.caches import Cache
from ftcoord.engine.control import Control
from ftcoord.engine.engine import Engine
from ftcoord.engine.layout import Assignment, Worker, capacities_of
from ftcoord.engine.placement import Placer
from ftcoord.engine.plan import Plan


def describe(
    engine: Engine, control: Control, members: Members, placer: Placer
) -> admin.ClusterStatus:
    plans = _shown(control)
    replicas = [_replica(engine, control.plans.caches[plan.replica], plan) for plan in plans]
    status = admin.ClusterStatus(
        max_context=engine.max_context,
        epoch=max((plan.epoch for plan in plans), default=0),
        running=engine.running,
        queued=engine.queued,
        kv_blocks_used=sum(replica.kv_blocks_used for replica in replicas),
        kv_blocks_total=sum(replica.kv_blocks_total for replica in replicas),
        kv_blocks_full=sum(replica.kv_blocks_full for replica in replicas),
        kv_blocks_mirrored=sum(replica.kv_blocks_mirrored for replica in replicas),
        tokens_recomputed=engine.tokens_recomputed,
        layers=placer.layers,
        failovers=control.failovers,
        replicas=replicas,
    )

    placed = {each.worker: (plan, each) for plan in plans for each in plan.layout.assignments()}
    spares = [worker for worker in control.roster.workers if worker not in placed]
    capacities = capacities_of(list(control.roster.workers))
    for worker in [*placed, *spares]:
        member = members.by_name[worker.name]
        counters = {field.name: value for field, value in member.heartbeat.ListFields()}
        counters.pop("pulse", None)
        entry = status.workers.add(
            name=worker.name,
            state=_state(control, worker),
            device=member.hello.device,
            kernels=member.hello.kernels,
            address=member.hello.address,
            memory_bytes=capacities[worker].memory_bytes,
            bandwidth_bytes_per_s=member.hello.bytes_per_s,
            quarantine_s=control.roster.quarantine_s(worker),
            **counters,
        )
        if worker in placed:
            _place(entry, *placed[worker], placer)
    return status


def _shown(control: Control) -> list[Plan]:
    """For each replica, the plan that has come furthest. No worker is in two of them."""
    shown: dict[int, Plan] = {}
    for plan in sorted(control.plans, key=lambda plan: -plan.phase):
        if not any(plan.layout.overlaps(other.layout) for other in shown.values()):
            shown.setdefault(plan.replica, plan)
    return [shown[replica] for replica in sorted(shown)]


def _replica(engine: Engine, cache: Cache, plan: Plan) -> admin.ReplicaStatus:
    replica = admin.ReplicaStatus(
        index=plan.replica,
        ready=plan.serving,
        epoch=plan.epoch,
        max_context=plan.context,
    )
    if scheduler := engine.schedulers.get(plan.epoch):
        replica.running = scheduler.running_sequences
        replica.kv_blocks_used = scheduler.kv.pool.used
        replica.kv_blocks_total = scheduler.kv.pool.total
        replica.kv_blocks_full = cache.pool.published
        replica.kv_blocks_mirrored = cache.mirrored()
    return replica


def _place(entry: admin.WorkerStatus, plan: Plan, assignment: Assignment, placer: Placer) -> None:
    role = assignment.role
    entry.replica, entry.stage, entry.rank = plan.replica, assignment.stage, role.rank
    entry.first_layer, entry.layer_count = role.layers.start, len(role.layers)
    entry.weight_bytes = placer.weight_bytes(role)
    entry.step_bytes = placer.step_bytes(role)
    entry.kv_bytes = placer.kv_bytes(role.layers, plan.blocks, plan.layout.placement.slots)


def _state(control: Control, worker: Worker) -> admin.WorkerState.ValueType:
    if worker in control.roster.leaving:
        return admin.WORKER_STATE_DRAINING
    if any(plan.serving and worker in plan.layout for plan in control.plans):
        return admin.WORKER_STATE_SERVING
    return admin.WORKER_STATE_LOADING if worker in control.plans else admin.WORKER_STATE_SPARE

"""The cluster as an operator sees it."""

from ftcluster.v1 import admin_pb2 as admin
from ftcoord.cluster.members import Members
from ftcoord.engine.control import Control
from ftcoord.engine.engine import Engine
from ftcoord.engine.layout import Assignment, Worker, capacities_of
from ftcoord.engine.placement import Placer


def describe(
    engine: Engine, control: Control, members: Members, placer: Placer
) -> admin.ClusterStatus:
    plan = control.active or control.pending
    status = admin.ClusterStatus(
        max_context=engine.max_context,
        epoch=plan.epoch if plan else 0,
        running=engine.running,
        queued=engine.queued,
        layers=placer.layers,
        failovers=control.failovers,
    )
    if engine.scheduler:
        pool = engine.scheduler.kv.pool
        status.kv_blocks_used, status.kv_blocks_total = pool.used, pool.total

    assignments: dict[Worker, Assignment] = {}
    if plan:
        assignments = {each.worker: each for each in plan.layout.assignments()}
    spares = [worker for worker in control.workers if worker not in assignments]
    capacities = capacities_of(list(control.workers))
    for worker in [*assignments, *spares]:
        member = members.by_name[worker.name]
        entry = status.workers.add(
            name=worker.name,
            state=_state(control, worker, assigned=worker in assignments),
            device=member.hello.device,
            kernels=member.hello.kernels,
            address=member.hello.address,
            memory_bytes=capacities[worker].memory_bytes,
            bandwidth_bytes_per_s=member.hello.bytes_per_s,
            **{field.name: value for field, value in member.heartbeat.ListFields()},
        )
        if plan and (assignment := assignments.get(worker)):
            layers, placement = assignment.role.layers, plan.layout.placement
            entry.stage, entry.rank = assignment.stage, assignment.role.rank
            entry.first_layer, entry.layer_count = layers.start, len(layers)
            entry.weight_bytes = placer.weight_bytes(assignment.role)
            entry.step_bytes = placer.step_bytes(assignment.role)
            entry.kv_bytes = placer.kv_bytes(
                layers, plan.blocks or placement.blocks, placement.slots
            )
    return status


def _state(control: Control, worker: Worker, *, assigned: bool) -> admin.WorkerState.ValueType:
    if worker in control.leaving:
        return admin.WORKER_STATE_DRAINING
    if assigned and control.ready:
        return admin.WORKER_STATE_SERVING
    if assigned or (control.pending and worker in control.pending.layout):
        return admin.WORKER_STATE_LOADING
    return admin.WORKER_STATE_SPARE

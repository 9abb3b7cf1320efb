"""The cluster as an operator sees it."""

from ftcluster.v1 import admin_pb2 as admin
from ftcoord.cluster.members import Members
from ftcoord.engine.control import Control
from ftcoord.engine.engine import Engine
from ftcoord.engine.lineup import Seat, Worker, capacities_of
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
        layers=placer.spec.layers,
        failovers=control.failovers,
    )
    if engine.scheduler:
        pool = engine.scheduler.books.pool
        status.kv_blocks_used, status.kv_blocks_total = pool.used, pool.total

    seats: dict[Worker, Seat] = {seat.worker: seat for seat in plan.lineup.seats()} if plan else {}
    capacities = capacities_of(list(control.workers))
    for worker in [*seats, *(worker for worker in control.workers if worker not in seats)]:
        member = members.by_name[worker.name]
        entry = status.workers.add(
            name=worker.name,
            state=_state(control, worker, seated=worker in seats),
            device=member.hello.device,
            kernels=member.hello.kernels,
            address=member.hello.address,
            memory_bytes=capacities[worker].memory_bytes,
            bandwidth_bytes_per_s=member.hello.bytes_per_s,
            **{field.name: value for field, value in member.heartbeat.ListFields()},
        )
        if plan and (seat := seats.get(worker)):
            layers, placement = seat.role.layers, plan.lineup.placement
            entry.stage, entry.rank = seat.stage, seat.role.rank
            entry.first_layer, entry.layer_count = layers.start, len(layers)
            entry.weight_bytes = placer.weight_bytes(seat.role)
            entry.step_bytes = placer.step_bytes(seat.role)
            entry.kv_bytes = placer.kv_bytes(len(layers), plan.blocks or placement.blocks)
    return status


def _state(control: Control, worker: Worker, *, seated: bool) -> admin.WorkerState.ValueType:
    if worker in control.leaving:
        return admin.WORKER_STATE_DRAINING
    if seated and control.ready:
        return admin.WORKER_STATE_SERVING
    if seated or (control.pending and worker in control.pending.lineup):
        return admin.WORKER_STATE_LOADING
    return admin.WORKER_STATE_SPARE

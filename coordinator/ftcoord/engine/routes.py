"""Who should have copies of which layers, and of how many blocks.

A mirror copies a stage to a worker that could replace it. A move is a mirror to the future owner.
"""

from collections import Counter
from collections.abc import Container, Sequence
from typing import Literal, NamedTuple

from ftcoord.engine.caches import Part
from ftcoord.engine.layout import Worker, capacities_of
from ftcoord.engine.plan import Plan
from ftcoord.engine.plans import Plans


class Mirroring(NamedTuple):
    """The keys kv_mirror and kv_mirror_share."""

    mode: Literal["auto"] | bool = "auto"
    share: float = 0.2


class Route(NamedTuple):
    replica: int
    part: Part
    holder: Worker


class Room(NamedTuple):
    blocks: int  # the most that the holder may keep
    is_move: bool


def choose_routes(
    plans: Plans, healthy: Sequence[Worker], mirroring: Mirroring
) -> dict[Route, Room]:
    mirrors = _mirrors(plans, _holders(plans, healthy, mirroring))
    moves = _moves(plans)
    # A worker that has loaded its stage takes blocks straight into its KV cache.
    direct = {r for r, plan in moves.items() if plan.copying and r.holder in plan.assigned}
    shares = _shares({*mirrors, *moves} - direct, plans, mirroring.share)
    return {
        route: Room(
            moves[route].blocks if route in direct else shares[route.holder], route in moves
        )
        for route in [*moves, *mirrors]
    }


def _moves(plans: Plans) -> dict[Route, Plan]:
    moves = {}
    for plan in plans:
        cache = plans.caches[plan.replica]
        if not plan.committed and cache.is_whole:
            for worker, _, role in plan.layout.assignments():
                for part in plans.caches.parts_of(role):
                    if cache.owners.get(part) is not worker:
                        moves[Route(plan.replica, part, worker)] = plan
    return moves


def _mirrors(plans: Plans, holders: dict[Worker, bool]) -> list[Route]:
    mirrors = []
    incoming = {worker for worker, is_spare in holders.items() if is_spare and worker in plans}
    for plan in plans:
        if not (plan.serving and holders):
            continue
        copies = plans.caches[plan.replica].copies
        for owner, _, role in plan.layout.assignments():
            parts = plans.caches.parts_of(role)
            current = {worker for worker in holders if all(worker in copies[p] for p in parts)}
            # A spare that is about to get a stage begins no mirror, which would slow its move.
            barred = {owner} | (incoming - current)
            allowed = {w: is_spare for w, is_spare in holders.items() if w not in barred}
            if holder := _mirror_of(owner, plan, allowed, current):
                mirrors += [Route(plan.replica, part, holder) for part in parts]
    return mirrors


def _holders(plans: Plans, healthy: Sequence[Worker], mirroring: Mirroring) -> dict[Worker, bool]:
    """Who may hold a mirror, and whether each is a spare. They come as a layout would take them."""
    if not mirroring.mode:
        return {}
    busy = {worker for plan in plans if plan.committed for worker in plan.layout.workers}
    capacities = capacities_of(healthy)
    by_memory = sorted(healthy, key=lambda worker: -capacities[worker].memory_bytes)
    return {w: w not in busy for w in by_memory if mirroring.mode is True or w not in busy}


def _mirror_of(
    owner: Worker, plan: Plan, holders: dict[Worker, bool], current: Container[Worker]
) -> Worker | None:
    """A spare first, then one on another host. Stages that mirror each other form a ring."""
    ring = {worker: place for place, (worker, _, _) in enumerate(plan.layout.assignments())}

    def unfitness(worker: Worker) -> tuple[bool, bool, bool, int]:
        distance = (ring.get(worker, ring[owner]) - ring[owner] - 1) % len(ring)
        return not holders[worker], worker.host == owner.host, worker not in current, distance

    return min(holders, key=unfitness, default=None)


def _shares(routes: set[Route], plans: Plans, share: float) -> dict[Worker, int]:
    """The holders on a host divide its share, and each keeps equally many blocks of every part."""
    for replica, cache in plans.caches:
        if not cache.serving:  # its copies may be the last ones, so they stay
            routes = routes | {Route(replica, part, holder) for part, holder in cache.holders()}
    one_of_each = Counter[Worker]()
    for route in routes:
        one_of_each[route.holder] += plans.caches.block_bytes[route.part.layer]
    on_host = Counter(holder.host for holder in one_of_each)
    return {
        holder: int(share * holder.host_bytes / on_host[holder.host] / size)
        for holder, size in one_of_each.items()
    }

"""Who should have copies of which layers, and of how many blocks.

A mirror copies a stage to a worker that could replace it. A move is a mirror to the future owner.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from typing import Literal, NamedTuple

from ftcoord.engine.caches import Part
from ftcoord.engine.layout import Worker, capacities_of
from ftcoord.engine.plan import Plan
from ftcoord.engine.plans import Plans
from ftcoord.engine.roster import Roster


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


def choose_routes(plans: Plans, roster: Roster, mirroring: Mirroring) -> dict[Route, Room]:
    holders = _holders(plans, [*roster.healthy, *roster.leaving], mirroring)
    mirrors = _mirrors(plans, holders, roster.leaving)
    moves = _moves(plans)
    # A worker that has loaded its stage takes blocks straight into its KV cache.
    direct = {r for r, plan in moves.items() if plan.copying and r.holder in plan.assigned}
    rooms = _rooms({*mirrors, *_last_copies(plans)} - direct, {*moves} - direct, plans, mirroring)
    rooms |= {route: moves[route].blocks for route in direct}
    return {route: Room(rooms[route], route in moves) for route in [*moves, *mirrors]}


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


def _mirrors(plans: Plans, holders: dict[Worker, bool], leaving: Iterable[Worker]) -> list[Route]:
    mirrors = []
    # A worker that is about to get a stage or to leave keeps its mirrors, but begins none.
    changing = {worker for worker, is_spare in holders.items() if is_spare and worker in plans}
    changing.update(leaving)
    for plan in plans:
        if not (plan.serving and holders):
            continue
        copies = plans.caches[plan.replica].copies
        for owner, _, role in plan.layout.assignments():
            parts = plans.caches.parts_of(role)
            current = {worker for worker in holders if all(worker in copies[p] for p in parts)}
            barred = {owner} | (changing - current)
            allowed = {w: is_spare for w, is_spare in holders.items() if w not in barred}
            if holder := _mirror_of(owner, plan, allowed, current):
                mirrors += [Route(plan.replica, part, holder) for part in parts]
    return mirrors


def _holders(plans: Plans, workers: Sequence[Worker], mirroring: Mirroring) -> dict[Worker, bool]:
    """Who may hold a mirror, and whether each is a spare. They come as a layout would take them."""
    if not mirroring.mode:
        return {}
    busy = {worker for plan in plans if plan.committed for worker in plan.layout.workers}
    capacities = capacities_of(workers)
    by_memory = sorted(workers, key=lambda worker: -capacities[worker].memory_bytes)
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


def _last_copies(plans: Plans) -> list[Route]:
    """Those in host memory of a cache that no plan serves from. They may be all that is left."""
    return [
        Route(replica, part, holder)
        for replica, cache in plans.caches
        if not cache.serving
        for part, holder in cache.holders()
        if not (holder.holds and part.layer in holder.holds.layers)
    ]


def _rooms(
    mirrors: set[Route], moves: set[Route], plans: Plans, mirroring: Mirroring
) -> dict[Route, int]:
    """Divide each host's share into equally many blocks for every route to it.

    A mirror cannot shrink, so one that has more keeps it, and the moves get what is left.
    """

    def one_of_each(routes: set[Route]) -> int:
        return sum(plans.caches.block_bytes[route.part.layer] for route in routes)

    by_host = defaultdict(set)
    for route in mirrors | moves:
        by_host[route.holder.host].add(route)
    rooms = {}
    for routes in by_host.values():
        left = budget = int(mirroring.share * min(route.holder.host_bytes for route in routes))
        staying, passing = routes & mirrors, routes - mirrors
        even, most = budget // one_of_each(routes), budget // max(one_of_each(staying), 1)
        for route in staying:
            holding = plans.caches[route.replica].copies[route.part].get(route.holder)
            rooms[route] = min(most, max(even, holding.size if holding else 0))
            left -= rooms[route] * one_of_each({route})
        rooms |= dict.fromkeys(passing, left // max(one_of_each(passing), 1))
    return rooms

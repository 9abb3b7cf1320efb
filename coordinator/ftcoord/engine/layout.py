"""Which workers form the stages, and in what order. A pure function of who is there."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, combinations, pairwise, starmap
from typing import NamedTuple

from ftcluster.shards import Role
from ftcoord.engine.placement import Capacity, DoesNotFit, Placement, Placer

# No passing load makes a measured speed this many times too low.
_MOST_NOISE = 5
_A_CARD_EACH = "a stage's ranks need a GPU each, or must all be on CPUs"


@dataclass(eq=False)
class Worker:
    """One joining of one daemon. A worker that returns is a new Worker."""

    name: str
    capacity: Capacity
    host: str = ""
    hardware: str = ""  # workers with the same are taken to be equally fast
    shared_memory: str = ""  # workers with the same divide capacity.memory_bytes
    holds: Role | None = None  # what it has loaded
    card: str = ""  # its GPU's UUID
    reserves_kv: bool = False  # it takes its KV cache's memory at once, and not page by page
    proven_bytes: float = math.inf  # what it turned out to have, when that fell short of a plan
    memory_pools: dict[str, int] = field(default_factory=dict)  # its host's, and its containers'
    host_bytes: int = 0  # the memory of its host, in a share of which it keeps copies of KV blocks
    former_replica: int = 0  # under another coordinator, whose KV blocks it brings


Group = tuple[Worker, ...]  # a stage's ranks
Linked = Callable[[Worker, Worker], bool]
Capacities = Mapping[Worker, Capacity]


class Assignment(NamedTuple):
    worker: Worker
    stage: int
    role: Role


@dataclass(frozen=True)
class Layout:
    groups: tuple[Group, ...]
    placement: Placement

    @cached_property
    def workers(self) -> frozenset[Worker]:
        return frozenset(chain(*self.groups))

    def group_of(self, worker: Worker) -> Group:
        return next(group for group in self.groups if worker in group)

    def overlaps(self, other: Layout) -> bool:
        return not self.workers.isdisjoint(other.workers)

    def assignments(self) -> Iterator[Assignment]:
        for stage, group in enumerate(self.groups):
            for rank, worker in enumerate(group):
                yield Assignment(
                    worker, stage, Role(self.placement.layers[stage], rank, len(group))
                )

    def same_as(self, other: Layout) -> bool:
        return (self.groups, self.placement) == (other.groups, other.placement)

    def __contains__(self, worker: Worker) -> bool:
        return worker in self.workers

    def __str__(self) -> str:
        return " > ".join(
            f"{'+'.join(worker.name for worker in group)} (layers {layers[0]}-{layers[-1]})"
            for group, layers in zip(self.groups, self.placement.layers, strict=True)
        )


def choose(
    placer: Placer,
    workers: Sequence[Worker],
    capacities: Capacities,
    linked: Linked,
    fewest: int,
    most: int,
) -> Layout:
    """Lay out between `fewest` and `most` stages, disturbing what is loaded as little as can be."""
    by_memory = sorted(workers, key=lambda worker: -capacities[worker].memory_bytes)
    kept, fresh = _groups(by_memory, placer.ranks, linked)
    if _lacks_cards(workers, placer.ranks, fewest):
        raise DoesNotFit(f"{_A_CARD_EACH}; start workers on more cards, or lower tensor_parallel")
    preferred, held = _fill_gaps(kept, fresh, most, placer.layers)
    roomiest = sorted(preferred, key=lambda group: -_weakest(group, capacities).memory_bytes)

    # If the preferred groups do not fit, try the roomiest, and then fewer: one may be too small.
    most = min(most, len(roomiest))
    attempts = [(preferred, most), *((roomiest, count) for count in range(most, fewest - 1, -1))]
    refusal: DoesNotFit | None = None
    for groups, count in attempts:
        order = _chain(groups, count, linked)
        if len(order) < fewest:
            continue
        stages = [_weakest(group, capacities) for group in order]
        if refusal and sum(stage.memory_bytes for stage in stages) < placer.least_bytes():
            break
        unchanged = len(order) == len(held) and order == preferred[: len(held)]
        try:
            return Layout(tuple(order), placer.place(stages, held if unchanged else ()))
        except DoesNotFit as error:
            refusal = refusal or error
    raise refusal or DoesNotFit("the workers cannot all reach each other")


def as_written(
    placer: Placer, capacities: Capacities, groups: Sequence[Group], counts: Sequence[int]
) -> Layout:
    for one, other in chain.from_iterable(combinations(group, 2) for group in groups):
        if not _can_be_ranks(one, other):
            raise DoesNotFit(f"{one.name} and {other.name} cannot form a stage: {_A_CARD_EACH}")
    stages = [_weakest(group, capacities) for group in groups]
    return Layout(tuple(groups), placer.place_as(stages, counts))


def connected(groups: Sequence[Group], linked: Linked) -> bool:
    links = [*pairwise(group[0] for group in groups)]
    links += [(group[0], other) for group in groups for other in group[1:]]
    return all(starmap(linked, links))


def capacities_of(workers: Sequence[Worker]) -> dict[Worker, Capacity]:
    """A measurement can only come out too low, so the best among like workers counts for all."""
    memories = _memories(workers)
    best: dict[str, Capacity] = {}
    for worker in workers:
        known = best.get(worker.hardware, worker.capacity)
        best[worker.hardware] = Capacity._make(map(max, known, worker.capacity))

    def corrected(worker: Worker) -> Capacity:
        speeds = best[worker.hardware] if worker.hardware else worker.capacity
        if speeds.flops_per_s > _MOST_NOISE * worker.capacity.flops_per_s:
            speeds = worker.capacity  # it is throttled, or shares its cores
        return speeds._replace(memory_bytes=int(min(memories[worker], worker.proven_bytes)))

    return {worker: corrected(worker) for worker in workers}


def _memories(workers: Sequence[Worker]) -> dict[Worker, int]:
    """Those on one device divide it. Containers may be promised more than their host has."""
    memories = {worker: worker.capacity.memory_bytes for worker in workers}
    devices: dict[str, list[Worker]] = defaultdict(list)
    pools: dict[str, list[Worker]] = defaultdict(list)
    for worker in workers:
        if worker.shared_memory:
            devices[worker.shared_memory].append(worker)
        for pool in worker.memory_pools:
            pools[pool].append(worker)

    for sharers in devices.values():
        most = max(memories[worker] for worker in sharers)
        memories |= dict.fromkeys(sharers, most // len(sharers))
    for pool, sharers in sorted(pools.items(), key=lambda item: len(item[1])):  # the inner first
        left = max(worker.memory_pools[pool] for worker in sharers)
        for served, worker in enumerate(sorted(sharers, key=lambda each: memories[each])):
            memories[worker] = min(memories[worker], left // (len(sharers) - served))
            left -= memories[worker]
    return memories


def _can_be_ranks(one: Worker, other: Worker) -> bool:
    """NCCL refuses two ranks on one card, and cannot talk to the Gloo of a CPU."""
    if one.card and other.card:
        return one.card != other.card
    return not (one.card or other.card)


def _lacks_cards(workers: Sequence[Worker], ranks: int, stages: int) -> bool:
    """Whether there are workers enough for the stages, but not on the right devices."""
    cards = Counter(worker.card for worker in workers)
    on_gpus = stages - cards.pop("", 0) // ranks
    usable = sum(min(count, on_gpus) for count in cards.values())
    return on_gpus > 0 and usable < on_gpus * ranks and len(workers) >= stages * ranks


def _weakest(group: Group, capacities: Capacities) -> Capacity:
    ranks = [capacities[worker] for worker in group]
    return Capacity(
        memory_bytes=min(rank.memory_bytes for rank in ranks),
        bytes_per_s=min(rank.bytes_per_s for rank in ranks),
        flops_per_s=min(rank.flops_per_s for rank in ranks),
    )


def _groups(
    workers: Sequence[Worker], ranks: int, linked: Linked
) -> tuple[dict[range, Group], list[Group]]:
    """The groups that hold layers, with any lost rank replaced, and new groups of the rest."""
    holders: dict[range, dict[int, Worker]] = {}
    free = []
    for worker in workers:
        role = worker.holds
        if role and role.ranks == ranks and role.rank not in holders.get(role.layers, ()):
            holders.setdefault(role.layers, {})[role.rank] = worker
        else:
            free.append(worker)

    def fit(one: Worker, other: Worker) -> bool:
        return linked(one, other) and _can_be_ranks(one, other)

    def crowded_first() -> list[Worker]:
        """Or the last workers left could all be on one card."""
        on_card = Counter(worker.card for worker in free if worker.card)
        return sorted(free, key=lambda worker: -on_card.get(worker.card, 1))

    def complete(group: dict[int, Worker]) -> Group | None:
        """Fill the empty ranks from the free workers, on the same host where possible."""
        present = list(group.values())
        if not all(linked(present[0], other) for other in present[1:]):
            return None
        if not all(starmap(_can_be_ranks, combinations(present, 2))):
            return None
        recruits: list[Worker] = []
        for worker in sorted(crowded_first(), key=lambda worker: worker.host != present[0].host):
            if len(present) + len(recruits) == ranks:
                break
            if all(fit(worker, other) for other in [*present, *recruits]):
                recruits.append(worker)
        if len(present) + len(recruits) < ranks:
            return None
        filled = tuple(group.get(rank) or recruits.pop(0) for rank in range(ranks))
        free[:] = [worker for worker in free if worker not in filled]
        return filled

    kept = {}
    for layers, group in sorted(holders.items(), key=lambda item: -len(item[1])):
        if filled := complete(group):
            kept[layers] = filled
        else:
            free += group.values()
    fresh = []
    while len(free) >= ranks:
        on_host = Counter(worker.host for worker in free)
        leader = min(crowded_first(), key=lambda worker: on_host[worker.host] < ranks)
        free.remove(leader)
        if filled := complete({0: leader}):
            fresh.append(filled)
    return kept, fresh


def _fill_gaps(
    kept: dict[range, Group], fresh: list[Group], most: int, layers: int
) -> tuple[list[Group], list[int]]:
    """Order the groups by what they hold, with new ones in the gaps and then behind.

    Also return the layer counts of that order, or none if it does not cover each layer once.
    """
    recruits = fresh[: max(0, most - len(kept))]
    order, counts, covered = [], [], 0
    for held in [*sorted(kept, key=lambda held: held.start), range(layers, layers)]:
        if held.start > covered and recruits:
            order.append(recruits.pop(0))
            counts.append(held.start - covered)
        if held:
            order.append(kept[held])
            counts.append(len(held))
        covered = held.stop
    order += [group for group in fresh if group not in order]
    return order, counts if kept and sum(counts) == layers else []


def _chain(groups: Sequence[Group], count: int, linked: Linked) -> list[Group]:
    """Up to `count` of the groups, as near their order as the broken links allow."""
    order: list[Group] = []
    rest = list(groups)
    while len(order) < count:
        places = (
            (group, at)
            for group in rest
            for at in range(len(order), -1, -1)
            if all(linked(group[0], other[0]) for other in order[max(0, at - 1) : at + 1])
        )
        if (place := next(places, None)) is None:
            break
        order.insert(place[1], place[0])
        rest.remove(place[0])
    return order

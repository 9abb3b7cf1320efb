"""Each replica's KV cache from plan to plan: its blocks, and who has which layers of them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ftcluster.kv import Integers
from ftcluster.shards import Role
from ftcoord.engine.blocks import BlockPool, Published
from ftcoord.engine.holding import Holding
from ftcoord.engine.jobs import Job
from ftcoord.engine.layout import Layout, Worker
from ftcoord.engine.placement import Placer
from ftcoord.engine.plan import Plan

# In case it is the blocks that keep the workers from taking up a plan.
_MOST_ATTEMPTS = 3
_MOST_INHERITED = 1 << 22  # blocks, which would hold 67 million tokens


class Part(NamedTuple):
    """One rank's share of one layer's cache."""

    layer: int
    rank: int


class Cache:
    def __init__(self, parts: frozenset[Part]) -> None:
        self.parts = parts
        self.pool = BlockPool(0)
        self.owners: dict[Part, Worker] = {}  # each has every block of its part
        self.epoch = 0  # the plan whose block ids the owners have them under, or 0
        self.copies: dict[Part, dict[Worker, Holding]] = {part: {} for part in parts}
        self.serving = False
        self.inherited_from = 0  # another coordinator's epoch, until a plan takes it over
        self.attempts = 0  # plans that have taken it over since one served
        # The jobs that ran when its last plan ended, and how much longer they wait for the next.
        self.parked: list[Job] = []
        self.parked_s = 0.0
        self.replay_s = 0.0  # what it would take to compute their tokens again

    @property
    def is_whole(self) -> bool:
        """Whether each part is still somewhere."""
        present = (part in self.owners or self.copies[part] for part in self.parts)
        return bool(self.parts) and all(present)

    def holders(self) -> list[tuple[Part, Worker]]:
        return [(part, holder) for part, holdings in self.copies.items() for holder in holdings]

    def source(self, part: Part, taker: Worker) -> tuple[Worker | None, Holding | None]:
        """Who can best give a part, and its holding, unless it has every block."""
        if owner := self.owners.get(part):
            return owner, None
        others = [each for each in self.copies[part].items() if each[0] is not taker]
        if not others:
            return None, None
        return max(others, key=lambda each: np.count_nonzero(each[1].generations))

    def mirrored(self) -> int:
        """How many blocks would outlive the loss of any one worker."""
        current = self.pool.generations()
        safe = current > 0
        for holdings in {tuple(holders.values()) for holders in self.copies.values()}:
            safe &= np.any([holding.has(current) for holding in holdings], axis=0)
        return int(safe.sum())

    def lose(self, worker: Worker, part: Part) -> None:
        self.copies[part].pop(worker, None)
        if self.owners.get(part) is worker:
            del self.owners[part]


class Caches:
    """By replica. A model with recurrent layers has no parts, since blocks alone are of no use."""

    def __init__(self, placer: Placer) -> None:
        spec, self.ranks = placer.spec, placer.ranks
        sizes = [layer.mixer.block_bytes(spec.dtype, placer.ranks) for layer in spec.layers]
        self.block_bytes = {
            i: size for i, size in enumerate(sizes) if size and not spec.is_recurrent
        }
        self._parts = frozenset(
            Part(i, rank) for i in self.block_bytes for rank in range(self.ranks)
        )
        self._by_replica: dict[int, Cache] = {}
        self._stages: dict[Worker, tuple[int, Role]] = {}  # the last that each was assigned

    def __getitem__(self, replica: int) -> Cache:
        if replica not in self._by_replica:
            self._by_replica[replica] = Cache(self._parts)
        return self._by_replica[replica]

    def __iter__(self) -> Iterator[tuple[int, Cache]]:
        return iter(self._by_replica.items())

    def parts_of(self, role: Role) -> list[Part]:
        return [Part(layer, role.rank) for layer in role.layers if layer in self.block_bytes]

    def of_use_to(self, layout: Layout) -> list[int]:
        """The replicas with blocks to pass on, first those that these workers have a part of."""

        def is_foreign(replica: int) -> bool:
            cache = self[replica]
            present = [*cache.owners.values(), *(holder for _, holder in cache.holders())]
            return layout.workers.isdisjoint(present)

        usable = [replica for replica, cache in self if cache.pool.published and cache.is_whole]
        return sorted(usable, key=is_foreign)

    def assign(self, worker: Worker, replica: int, role: Role) -> None:
        """A stage keeps the layers that it keeps, and its copies of new ones become its own."""
        kept = self.parts_of(role)
        if before := self._stages.get(worker):
            for part in self.parts_of(before[1]):
                if before[0] != replica or part not in kept:
                    self[before[0]].lose(worker, part)
        self._stages[worker] = replica, role

    def inherit(
        self, worker: Worker, role: Role, replica: int, epoch: int, blocks: Sequence[Published]
    ) -> bool:
        """Take note of a stage of another coordinator's plan. Return whether that is of use.

        The latest plan's first stage to come names the blocks. The others may lack some of them.
        """
        if role.ranks != self.ranks or not self._could_hold(worker, role, blocks):
            return False
        cache = self[replica]
        is_outdated = 0 < cache.inherited_from < epoch
        if is_outdated or not (cache.owners or cache.holders()):
            cache.owners.clear()
            cache.pool, cache.inherited_from = BlockPool.inherited(blocks), epoch
            cache.epoch = cache.attempts = 0
        if cache.inherited_from != epoch:
            return False
        self.assign(worker, replica, role)
        cache.owners |= dict.fromkeys(self.parts_of(role), worker)
        worker.former_replica = replica
        return True

    def release(self, worker: Worker) -> None:
        self.assign(worker, 0, Role(range(0)))
        del self._stages[worker]

    def forget(self, worker: Worker) -> None:
        self._stages.pop(worker, None)
        for _, cache in self:
            for part in cache.parts:
                cache.lose(worker, part)

    def take_over(self, replica: int, blocks: int) -> Integers:
        """Fit a cache that no plan serves from to the next one. Return its blocks' generations."""
        cache = self[replica]
        cache.attempts += 1
        if cache.attempts > _MOST_ATTEMPTS or not cache.is_whole:
            cache.pool = BlockPool(blocks)
        cache.pool.resize(blocks)
        cache.epoch = cache.inherited_from = 0
        return cache.pool.generations()

    def hand_over(self, plan: Plan) -> None:
        """The plan begins to serve, so its workers own the blocks."""
        cache = self[plan.replica]
        cache.serving, cache.epoch, cache.attempts = True, plan.epoch, 0
        for worker, _, role in plan.layout.assignments():
            for part in self.parts_of(role):
                cache.owners[part] = worker
                cache.copies[part].pop(worker, None)

    def _could_hold(self, worker: Worker, role: Role, blocks: Sequence[Published]) -> bool:
        """Whether a catalog names each block and generation once, within the worker's memory."""
        size = sum(self.block_bytes[part.layer] for part in self.parts_of(role))
        most = min(worker.capacity.memory_bytes // max(size, 1), _MOST_INHERITED)
        ids = {each.block for each in blocks if each.block < most}
        generations = {each.generation for each in blocks if 0 < each.generation < 1 << 61}
        return len(ids) == len(generations) == len(blocks)

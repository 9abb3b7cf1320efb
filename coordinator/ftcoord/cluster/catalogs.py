"""Lets the KV cache outlive this coordinator, and takes over that of the one before.

Stages that know a standby are told the prefix-cache key of each block that fills up. They bring
those to their next coordinator, where a resumed stream is then a cache hit.
"""

import numpy as np

from ftcluster.kv import Integers, padded
from ftcluster.v1 import cluster_pb2 as wire
from ftcoord.cluster.members import Member, Members
from ftcoord.engine.blocks import Published
from ftcoord.engine.engine import Engine
from ftcoord.engine.plans import Plans

_NOTHING: Integers = np.zeros(0, np.int64)


class Catalogs:
    def __init__(self, engine: Engine, plans: Plans, members: Members) -> None:
        self._engine, self._plans, self._members = engine, plans, members
        self._told: dict[int, Integers] = {}  # by epoch: the generations at the last update

    def update(self) -> None:
        """Name the blocks that have filled up since the last call."""
        told, self._told = self._told, {}
        for epoch, scheduler in self._engine.schedulers.items():
            workers = self._plans.by_epoch[epoch].layout.workers
            members = [self._members.by_name[worker.name] for worker in workers]
            if not all(member.hello.knows_standby for member in members):
                continue
            pool = scheduler.kv.pool
            current = self._told[epoch] = pool.generations()
            is_new = current != padded(told.get(epoch, _NOTHING), len(current))
            if blocks := np.flatnonzero(is_new & (current > 0)).tolist():
                names = wire.Catalog(
                    epoch=epoch,
                    step=scheduler.steps_done,
                    blocks=blocks,
                    generations=current[blocks].tolist(),
                    keys=map(pool.key_of, blocks),
                )
                for member in members:
                    member.outbox.put_nowait(wire.Order(catalog=names))

    def inherit(self, member: Member) -> None:
        """Take the blocks that a worker brings, unless a plan has taken over its replica's."""
        worker, names = member.worker, member.hello.catalog
        is_taken = any(plan.replica == names.replica and plan.assigned for plan in self._plans)
        is_whole = 0 < len(names.blocks) == len(names.generations) == len(names.keys)
        if worker.holds and is_whole and not is_taken:
            rows = zip(names.blocks, names.generations, names.keys, strict=True)
            blocks = [Published(*row) for row in rows]
            member.keeps_blocks = self._plans.caches.inherit(
                worker, worker.holds, names.replica, names.epoch, blocks
            )

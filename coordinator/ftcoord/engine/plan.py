"""One layout on its way to serving. plans.py has its transitions."""

from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from ftcluster.kv import Integers
from ftcluster.spec import BLOCK_TOKENS
from ftcoord.engine.layout import Layout, Worker
from ftcoord.engine.placement import FULL_STEP_S, Placer


class Phase(IntEnum):
    PREPARING = 0
    LOADING = 1
    COPYING = 2
    GATHERING = 3
    ASSIGNING = 4
    RESTORING = 5
    PROBING = 6
    SERVING = 7


@dataclass(eq=False)
class Plan:
    epoch: int
    replica: int
    layout: Layout
    phase: Phase = Phase.PREPARING
    wanted: bool = True
    awaited: dict[Worker, None] = field(default_factory=dict)  # who has yet to answer in this phase
    assigned: set[Worker] = field(default_factory=set)
    quiet_s: float = 0.0  # since it last made progress, or began to wait for copies
    newest: int = 0  # the latest generation of a KV block when it began to copy
    generations: Integers | None = None  # once it is committed: of the blocks that it takes over
    kept: list[NDArray[np.bool_]] = field(default_factory=list)  # which of those each worker has

    @property
    def blocks(self) -> int:
        return self.layout.placement.blocks

    @property
    def context(self) -> int:
        return self.layout.placement.context

    @property
    def copying(self) -> bool:
        return self.phase in (Phase.COPYING, Phase.GATHERING)

    @property
    def committed(self) -> bool:
        return self.phase >= Phase.ASSIGNING

    @property
    def serving(self) -> bool:
        return self.phase is Phase.SERVING

    def replay_s(self, blocks: int) -> float:
        """About how long it would take to compute so many blocks."""
        return blocks * BLOCK_TOKENS / self.layout.placement.step_tokens * FULL_STEP_S

    def bytes_on(self, device: str, placer: Placer, *, full: bool = False) -> int:
        """What its workers take of a shared device at once, or when their KV caches are full."""
        total = 0
        for worker, _, role in self.layout.assignments():
            if worker.shared_memory == device:
                total += placer.weight_bytes(role)
                if full or worker.reserves_kv:
                    total += placer.kv_bytes(role.layers, self.blocks, self.layout.placement.slots)
        return total

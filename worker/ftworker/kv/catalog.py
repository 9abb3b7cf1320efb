"""What a stage's blocks hold, so that the next coordinator can use them.

The coordinator names each block that is full, but never says that it has reused one. The stage
sees that in its steps: a name stands until a later step could have written to the block.
"""

import threading
from typing import NamedTuple

from ftcluster.spec import BLOCK_TOKENS
from ftcluster.steps import Step
from ftcluster.v1 import cluster_pb2 as wire


class _Entry(NamedTuple):
    step: int  # it was full after this one
    generation: int
    key: bytes


class Catalog:
    """For one epoch. Names and steps come on different threads, and in any order."""

    def __init__(self, epoch: int, replica: int) -> None:
        self._epoch, self._replica = epoch, replica
        self._entries: dict[int, _Entry] = {}
        self._written: dict[int, int] = {}  # by block: the last step that may have
        self._finished = -1
        self._lock, self._closed = threading.Lock(), False

    def add(self, names: wire.Catalog) -> None:
        for block, generation, key in zip(names.blocks, names.generations, names.keys, strict=True):
            self._entries[block] = _Entry(names.step, generation, key)

    def begin(self, step: Step) -> bool:
        """Return whether the step may run."""
        with self._lock:
            if self._closed:
                return False
            for _, target in step.copies:
                self._written[target] = step.number
            for row in step.rows:
                for block in row.blocks[row.start // BLOCK_TOKENS :]:
                    self._written[block] = step.number
            return True

    def finish(self, step: Step) -> None:
        self._finished = step.number

    def close(self) -> wire.Catalog:
        """The names that stand. No step begins after this, and one under way writes to none."""
        with self._lock:
            self._closed = True
        standing = wire.Catalog(epoch=self._epoch, replica=self._replica)
        for block, entry in self._entries.items():
            if self._written.get(block, 0) <= entry.step <= self._finished:
                standing.blocks.append(block)
                standing.generations.append(entry.generation)
                standing.keys.append(entry.key)
        return standing

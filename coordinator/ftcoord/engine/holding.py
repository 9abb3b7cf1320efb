"""Which of a pool's blocks one worker has copies of, and where the next ones go."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ftcluster.kv import Integers, padded

Mask = NDArray[np.bool_]  # by block


def _nothing() -> Integers:
    return np.zeros(0, np.int64)


@dataclass(frozen=True, eq=False)
class Holding:
    """It never changes, so the layers that were copied together share one.

    It only steers the copying. Before a plan serves, its workers say what they really have.
    """

    generations: Integers = field(default_factory=_nothing)  # by block
    rows: Integers = field(default_factory=_nothing)  # by block: its place in the worker's memory
    size: int = 0  # the rows that take up memory

    def has(self, current: Integers) -> Mask:
        same: Mask = padded(self.generations, len(current)) == current
        return same & (current > 0)

    def adding(self, blocks: Integers, current: Integers, wanted: Mask, capacity: int) -> Holding:
        """With these blocks too, in place of any that are stale or not wanted.

        A block's row is its id wherever that is free, so that a CPU serves a copy where it lies.
        """
        kept = self.has(current) & wanted
        rows = padded(self.rows, len(current))
        is_free = np.arange(max(len(current), self.size)) < capacity
        is_free[rows[kept]] = False
        at_home, displaced = blocks[is_free[blocks]], blocks[~is_free[blocks]]
        rows[at_home] = at_home
        is_free[at_home] = False
        rows[displaced] = np.flatnonzero(is_free)[: len(displaced)]
        kept[blocks] = True
        size = max(self.size, int(rows[blocks].max()) + 1)
        return Holding(np.where(kept, current, 0), rows, size)


def best(blocks: Mask, worth: Integers, most: int) -> Mask:
    """At most so many of the blocks: those that are worth the most."""
    ids = np.flatnonzero(blocks)
    if len(ids) <= most:
        return blocks
    chosen = np.zeros_like(blocks)
    chosen[ids[np.argpartition(-worth[ids], most)[:most]]] = True
    return chosen

"""The KV cache's block ids: reference counts, the prefix cache, and each block's generation."""

import itertools
import secrets
from array import array
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ftcluster.kv import Integers

# No two fillings of a block share a generation: not in another pool, nor under another coordinator.
_GENERATIONS = itertools.count(1 + secrets.randbits(60))
_IN_USE = 1 << 62


class Published(NamedTuple):
    block: int
    generation: int
    key: bytes


class BlockPool:
    """Every block is free, cached (kept only for its contents) or used. A pool outlives a plan.

    A block gets a generation when it is published, and loses it before it can be written again.
    So whatever was read under a generation that still stands is right, however late the read was.
    """

    def __init__(self, total: int) -> None:
        self.total = total
        self._references: dict[int, int] = {}
        # Blocks are reused before an untouched one is taken, so a CPU worker's pages stay unmapped.
        self._free: list[int] = []
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._blocks_of: dict[bytes, list[int]] = {}  # several, if they were computed side by side
        self._key_of: dict[int, bytes] = {}
        self._generations = array("q")  # of each block that was ever touched, or 0
        self._worth = array("q")
        self._releases = itertools.count(1)
        self._new_generations: Iterator[int] = _GENERATIONS

    @classmethod
    def inherited(cls, cached: Sequence[Published]) -> Self:
        """A pool with these blocks of another coordinator's."""
        pool = cls(1 + max(each.block for each in cached))
        unnamed = {pool.allocate() for _ in range(pool.total)}
        oldest_first = sorted(cached, key=lambda each: each.generation)
        pool._new_generations = iter([each.generation for each in oldest_first])
        for block, _, key in oldest_first:
            pool.publish(block, key)
            pool.release(block)
            unnamed.remove(block)
        for block in unnamed:
            pool.release(block)
        # Later ones are still greater, and far from any that the other gives out if it wakes.
        gap = (1 << 45) + secrets.randbits(45)
        pool._new_generations = itertools.count(oldest_first[-1].generation + gap)
        return pool

    @property
    def used(self) -> int:
        return len(self._references)

    @property
    def available(self) -> int:
        return self.total - len(self._references)

    @property
    def published(self) -> int:
        return len(self._key_of)

    def generations(self) -> Integers:
        return np.array(self._generations, np.int64)

    def worth(self) -> Integers:
        """Which published blocks to save first: the oldest in use, and then the latest cached."""
        return np.array(self._worth, np.int64)

    def key_of(self, block: int) -> bytes:
        return self._key_of[block]

    def is_used(self, block: int) -> bool:
        return block in self._references

    def is_shared(self, block: int) -> bool:
        return self._references[block] > 1

    def has_twin(self, block: int) -> bool:
        key = self._key_of.get(block)
        return key is not None and len(self._blocks_of[key]) > 1

    def allocate(self) -> int:
        if not self._free:
            if len(self._generations) < self.total:
                self._free.append(len(self._generations))
                self._generations.append(0)
                self._worth.append(0)
            else:
                self._evict(next(iter(self._cached)))
        block = self._free.pop()
        self._references[block] = 1
        return block

    def share(self, block: int) -> None:
        self._cached.pop(block, None)
        self._references[block] = self._references.get(block, 0) + 1
        self._worth[block] = _IN_USE - self._generations[block]

    def release(self, block: int, *, cache: bool = True) -> None:
        self._references[block] -= 1
        if self._references[block]:
            return
        del self._references[block]
        if cache and block in self._key_of:
            self._cached[block] = None
            self._worth[block] = next(self._releases)
        else:
            self._unpublish(block)
            self._free.append(block)

    def publish(self, block: int, key: bytes) -> None:
        """Offer a full block, which every stage has computed, to later admissions and to copies."""
        if block not in self._key_of:
            self._key_of[block] = key
            self._blocks_of.setdefault(key, []).append(block)
            generation = self._generations[block] = next(self._new_generations)
            self._worth[block] = _IN_USE - generation

    def find(self, key: bytes) -> int | None:
        blocks = self._blocks_of.get(key)
        return blocks[0] if blocks else None

    def keep_only(self, kept: NDArray[np.bool_]) -> None:
        """Between two plans: forget the blocks that some layer has lost."""
        for block in np.flatnonzero((self.generations() > 0) & ~kept).tolist():
            self._evict(block)

    def resize(self, total: int) -> None:
        """Between two plans. Blocks past the new end get lower ids, and keep their generations."""
        assert not self._references
        self.total = total
        if len(self._generations) <= total:
            return
        while len(self._cached) > total:
            self._evict(next(iter(self._cached)))
        self._free = [block for block in self._free if block < total]
        moves = {block: self._free.pop() for block in self._cached if block >= total}
        for old, new in moves.items():
            key = self._key_of[new] = self._key_of.pop(old)
            twins = self._blocks_of[key]
            twins[twins.index(old)] = new
            self._generations[new], self._worth[new] = self._generations[old], self._worth[old]
        self._cached = OrderedDict.fromkeys(moves.get(block, block) for block in self._cached)
        del self._generations[total:], self._worth[total:]

    def audit(self) -> None:
        blocks = sorted([*self._references, *self._free, *self._cached])
        assert blocks == list(range(len(self._generations))), "a KV block was lost or counted twice"
        assert sorted(self._key_of) == np.flatnonzero(self._generations).tolist()

    def _evict(self, block: int) -> None:
        del self._cached[block]
        self._unpublish(block)
        self._free.append(block)

    def _unpublish(self, block: int) -> None:
        if (key := self._key_of.pop(block, None)) is not None:
            self._generations[block] = 0
            self._blocks_of[key].remove(block)
            if not self._blocks_of[key]:
                del self._blocks_of[key]

"""Sequences, from admission to retirement, and the KV blocks and state slots that they hold."""

from __future__ import annotations

import itertools
import secrets
from array import array
from dataclasses import dataclass
from hashlib import blake2b

from ftcluster.spec import BLOCK_TOKENS, blocks_for
from ftcoord.engine.blocks import BlockPool

_OWNERS = itertools.count(secrets.randbits(60))  # keys outlive a coordinator


class Tokens:
    """Ids that only grow, and the prefix-cache key of each full block of them."""

    __slots__ = ("_keys", "ids", "owner", "reached")

    def __init__(self, ids: array[int]) -> None:
        self.ids = ids
        self._keys: list[bytes] = []
        self.owner = next(_OWNERS).to_bytes(8)  # marks the keys that no other job may find
        self.reached = 0  # how many of them were computed under the last admission

    def copy(self) -> Tokens:
        twin = Tokens(self.ids[:])
        twin._keys, twin.owner = self._keys[:], self.owner
        return twin

    def key(self, block: int) -> bytes:
        """A hash of this block and all before it. It is cryptographic, as clients share a cache."""
        keys = self._keys
        while len(keys) <= block:
            ids = self.ids[len(keys) * BLOCK_TOKENS : (len(keys) + 1) * BLOCK_TOKENS]
            keys.append(blake2b(ids, digest_size=20, key=keys[-1] if keys else b"").digest())
        return keys[block]


@dataclass(slots=True, eq=False)
class Sequence:
    id: int  # fresh for each admission, so a late result or Stop cannot reach a successor
    tokens: Tokens
    blocks: array[int]
    cacheable: bool  # or else only its own job finds its blocks, and only under the next plan
    scheduled: int  # positions that have been sent
    confirmed: int  # positions that every stage has computed
    long: bool = False  # its keys are those of a sequence past ModelSpec.long_after
    slot: int = 0  # of its recurrent state, if the model has one
    last_step: int = 0
    started: bool = False  # the last stage has been sent its SequenceStart


class KvManager:
    """Who holds which blocks, in one epoch. There must be a slot for every running sequence."""

    def __init__(self, pool: BlockPool, slots: int = 0) -> None:
        self.pool = pool
        self.ending = False  # the epoch, so all full blocks are worth keeping for the next
        self.recomputed = 0  # positions that an earlier admission had computed
        self.slots = BlockPool(slots) if slots else None
        self.stops: dict[int, int] = {}  # owed to the stages: see Stop.last_steps
        self._ids = itertools.count(1)

    def lookup(
        self, tokens: Tokens, reusable: range, cacheable: bool, long: bool
    ) -> array[int] | None:
        """The cached blocks to start from, or None if the rest lack room.

        `reusable` are the positions at which computing may begin, besides 0.
        """
        hits = array("i")
        for index in range((reusable.stop - 1) // BLOCK_TOKENS):
            if (block := self.pool.find(_key(tokens, index, cacheable, long))) is None:
                break
            hits.append(block)
        if len(hits) * BLOCK_TOKENS not in reusable:
            del hits[:]
        needed = blocks_for(len(tokens.ids)) - sum(map(self.pool.is_used, hits))
        return hits if needed <= self.pool.available else None

    def admit(self, tokens: Tokens, hits: array[int], cacheable: bool, long: bool) -> Sequence:
        """Give all the tokens blocks, starting with those that `lookup` has just found."""
        for block in hits:
            self.pool.share(block)
        known = len(hits) * BLOCK_TOKENS
        self.recomputed += max(0, tokens.reached - known)
        sequence = Sequence(
            next(self._ids), tokens, hits, cacheable, scheduled=known, confirmed=known, long=long
        )
        if self.slots:
            sequence.slot = self.slots.allocate()
        self.grow(sequence, len(tokens.ids))
        return sequence

    def fork(self, parent: Sequence) -> Sequence:
        """A twin of a sequence that has nothing in flight. They share blocks until one writes."""
        for block in parent.blocks:
            self.pool.share(block)
        if self.slots:
            self.slots.share(parent.slot)
        return Sequence(
            id=next(self._ids),
            tokens=parent.tokens.copy(),
            blocks=parent.blocks[:],
            cacheable=parent.cacheable,
            scheduled=parent.confirmed,
            confirmed=parent.confirmed,
            long=parent.long,
            slot=parent.slot,
        )

    def blocks_to_advance(self, group: list[Sequence]) -> int:
        """How many blocks it takes for each of a group to write its next position."""
        index = group[0].scheduled // BLOCK_TOKENS
        if len(group) == 1:
            return int(index == len(group[0].blocks))
        return len(group) - len({s.blocks[index] for s in group if index < len(s.blocks)})

    def advance(self, sequence: Sequence, copies: list[tuple[int, int]]) -> None:
        """Make the block of the next position exist, and be this sequence's alone."""
        index = sequence.scheduled // BLOCK_TOKENS
        if index == len(sequence.blocks):
            sequence.blocks.append(self.pool.allocate())
        elif self.pool.is_shared(shared := sequence.blocks[index]):
            sequence.blocks[index] = self.pool.allocate()
            copies.append((shared, sequence.blocks[index]))
            self.pool.release(shared)

    def unshare_state(self, sequence: Sequence, copies: list[tuple[int, int]]) -> None:
        if self.slots and self.slots.is_shared(shared := sequence.slot):
            sequence.slot = self.slots.allocate()
            copies.append((shared, sequence.slot))
            self.slots.release(shared)

    def grow(self, sequence: Sequence, positions: int) -> None:
        while len(sequence.blocks) < blocks_for(positions):
            sequence.blocks.append(self.pool.allocate())

    def confirm(self, sequence: Sequence, positions: int) -> None:
        if not self.slots:  # without its state, a sequence can do nothing with its blocks
            for index in range(sequence.confirmed // BLOCK_TOKENS, positions // BLOCK_TOKENS):
                key = _key(sequence.tokens, index, sequence.cacheable, sequence.long)
                self.pool.publish(sequence.blocks[index], key)
        sequence.confirmed = positions

    def retire(self, sequence: Sequence) -> None:
        """Free its blocks at once: stages run steps in order, so rows in flight finish first."""
        pool = self.pool
        for block in reversed(sequence.blocks):  # so that the cache forgets a prefix from its end
            is_useful = self.ending or (sequence.cacheable and not pool.has_twin(block))
            pool.release(block, cache=is_useful)
        sequence.tokens.reached = min(sequence.scheduled, len(sequence.tokens.ids))
        if self.slots:
            self.slots.release(sequence.slot)
        if sequence.last_step:
            self.stops[sequence.id] = sequence.last_step


def _key(tokens: Tokens, block: int, cacheable: bool, long: bool) -> bytes:
    key = tokens.key(block) if cacheable else tokens.key(block) + tokens.owner
    return key + b"long" if long else key

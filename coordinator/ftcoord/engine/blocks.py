"""The KV cache's block ids: reference counts, and the prefix cache."""

from collections import OrderedDict


class BlockPool:
    """Every block is free, cached (kept only for its contents) or used."""

    def __init__(self, total: int) -> None:
        self.total = total
        self._references: dict[int, int] = {}
        # Blocks are reused before an untouched one is taken, so a CPU worker's pages stay unmapped.
        self._untouched = 0
        self._free: list[int] = []
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        return len(self._references)

    @property
    def available(self) -> int:
        return self.total - len(self._references)

    def is_used(self, block: int) -> bool:
        return block in self._references

    def is_shared(self, block: int) -> bool:
        return self._references[block] > 1

    def allocate(self) -> int:
        if self._free:
            block = self._free.pop()
        elif self._untouched < self.total:
            block = self._untouched
            self._untouched += 1
        else:
            block, _ = self._cached.popitem(last=False)
            del self._block_of[self._key_of.pop(block)]
        self._references[block] = 1
        return block

    def share(self, block: int) -> None:
        self._cached.pop(block, None)
        self._references[block] = self._references.get(block, 0) + 1

    def release(self, block: int) -> None:
        self._references[block] -= 1
        if self._references[block] == 0:
            del self._references[block]
            if block in self._key_of:
                self._cached[block] = None
            else:
                self._free.append(block)

    def publish(self, block: int, key: bytes) -> None:
        """Offer a full block, which every stage has computed, to later prompts."""
        if key not in self._block_of:
            self._block_of[key], self._key_of[block] = block, key

    def find(self, key: bytes) -> int | None:
        return self._block_of.get(key)

    def audit(self) -> None:
        blocks = sorted([*self._references, *self._free, *self._cached])
        assert blocks == list(range(self._untouched)), "a KV block was lost or counted twice"

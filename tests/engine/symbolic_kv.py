"""The workers' real store of KV blocks, under the symbolic model.

A layer's block holds the states before and after each of its positions, mixed with the layer's
number. So a block that is stale, torn, or in the wrong row or layer fails the step that reads it.
"""

import numpy as np

from ftcluster.spec import BLOCK_TOKENS
from ftops.reference import ReferenceOps
from ftworker.kv.memory import Memory
from ftworker.kv.store import KvStore
from tests.engine.symbolic import SymbolicCompute

_OPS = ReferenceOps()
_UNWRITTEN = 2.0**30  # no state is this large


def make_store(spec, *, like_a_cpu):
    memory = Memory(_OPS, spec)
    memory.serves_from_host = like_a_cpu
    return KvStore(memory)


class StoredCompute(SymbolicCompute):
    """It writes each full block through to the layers' tensors, and starts from what those hold."""

    def __init__(self, spec, stage_blocks, layers, blocks):
        super().__init__(spec)
        self._stage_blocks, self._partial = stage_blocks, set()
        caching = [index for index in layers if spec.layers[index].mixer.cache_shape(1)]
        self._caches = {i: stage_blocks.cache(i, blocks + 1)[:, :, 0].numpy() for i in caching}
        for cache in self._caches.values():
            cache[-1] = _UNWRITTEN  # as a GPU's padding would

    def restore(self, epoch, generations):
        kept = self._stage_blocks.restore(epoch, generations)
        for block in np.flatnonzero(kept).tolist():
            layers = [_decode(cache[block], layer) for layer, cache in self._caches.items()]
            agree = all(each == layers[0] for each in layers)
            states, long = (
                layers[0] if agree else _decode(np.full((2, BLOCK_TOKENS), _UNWRITTEN), 0)
            )
            self.before[block], self.after[block] = map(list, map(zip, states, long))
        return kept

    def copy_blocks(self, copies):
        super().copy_blocks(copies)
        for _, target in copies:
            self._write(target, is_full=False)

    def forward(self, rows, activations):
        output = super().forward(rows, activations)
        for row in rows:
            for index in range(row.start // BLOCK_TOKENS, len(row.blocks)):
                self._write(row.blocks[index], is_full=row.end >= (index + 1) * BLOCK_TOKENS)
        return output

    def _write(self, block, *, is_full):
        if is_full:
            self._partial.discard(block)
            states = np.array([self.before[block], self.after[block]])
            for layer, cache in self._caches.items():
                cache[block] = np.copysign(states[..., 0] ^ layer, -states[..., 1])
        elif block not in self._partial:
            self._partial.add(block)
            for cache in self._caches.values():
                cache[block] = _UNWRITTEN


def _decode(values, layer):
    """The states, and whether a long row wrote each, which is the sign."""
    states = np.abs(values).astype(np.int64) ^ layer
    return states.tolist(), np.signbit(values).astype(int).tolist()

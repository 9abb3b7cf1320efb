"""All the blocks that a worker has, for as long as a coordinator knows what they hold."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ftcluster.kv import Fetch, Integers
from ftcluster.shards import Role
from ftworker.kv.layer import LayerBlocks
from ftworker.kv.memory import Memory


class Key(NamedTuple):
    replica: int
    layer: int
    rank: int


class Piece(NamedTuple):
    """Some of one layer's blocks, in answer to a Fetch."""

    layer: int
    places: Integers  # in the Fetch's lists
    interleave: int
    blocks: Tensor


class StageBlocks:
    """The layers of one assignment. Only the compute thread calls it."""

    def __init__(self, layers: Mapping[int, LayerBlocks]) -> None:
        self._layers = layers

    @property
    def device_bytes(self) -> int:
        return sum(layer.device_bytes for layer in self._layers.values())

    def reopen(self, blocks: int, generations: Integers | None) -> None:
        """Make way for a plan of that capacity, whose blocks may have been given other ids."""
        for layer in self._layers.values():
            layer.reopen()
            if generations is not None:
                layer.arrange(generations)
            layer.shrink(blocks + 1)

    def cache(self, layer: int, rows: int) -> Tensor:
        return self._layers[layer].as_cache(rows)

    def restore(self, epoch: int, generations: Integers) -> NDArray[np.bool_]:
        """From now on steps may run. Return which of the blocks every layer has."""
        kept = generations > 0
        for layer in self._layers.values():
            here = layer.arrange(generations, epoch)
            kept[: len(here)] &= here
            kept[len(here) :] = False
        return kept


class KvStore:
    """One thread calls it, in the order of the coordinator's orders. Any may `read`."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self._layers: dict[Key, LayerBlocks] = {}
        self._own: set[Key] = set()

    @property
    def copy_bytes(self) -> int:
        """What the copies of other workers' layers take up."""
        layers = self._layers.copy().items()
        return sum(layer.used_bytes for key, layer in layers if key not in self._own)

    def take_up(self, replica: int, role: Role) -> StageBlocks:
        """The stage keeps the layers that it keeps, and any copies of new ones become its own."""
        mixers = {index: self.memory.spec.layers[index].mixer for index in role.layers}
        caching = [index for index, mixer in mixers.items() if mixer.cache_shape(role.ranks)]
        own = {Key(replica, index, role.rank) for index in caching}
        for key in self._own - own:
            del self._layers[key]
        self._own = own
        return StageBlocks({key.layer: self._layer(key, role.ranks) for key in sorted(own)})

    def release(self) -> None:
        self.take_up(0, Role(range(0)))

    def seal(self, epoch: int, generations: Integers) -> None:
        for key in self._own:
            self._layers[key].seal(epoch, generations)

    def forget(self, replica: int, rank: int, layers: Iterable[int]) -> None:
        for key in {Key(replica, layer, rank) for layer in layers} - self._own:
            self._layers.pop(key, None)

    def forget_copies(self) -> None:
        self._layers = {key: self._layers[key] for key in self._own}

    def read(self, fetch: Fetch) -> Iterator[Piece]:
        """As much of what another worker asks for as is here."""
        for index in fetch.layers:
            if layer := self._layers.get(Key(fetch.replica, index, fetch.rank)):
                for start in range(0, len(fetch.blocks), layer.rows_in_piece):
                    run = slice(start, start + layer.rows_in_piece)
                    found, blocks = layer.read(
                        fetch.epoch, fetch.blocks[run], fetch.generations[run]
                    )
                    if len(blocks):
                        places = start + np.flatnonzero(found)
                        yield Piece(index, places, self.memory.interleave, blocks)

    def expect(self, fetch: Fetch) -> Arrival:
        keys = [Key(fetch.replica, index, fetch.rank) for index in fetch.layers]
        return Arrival(fetch, self.memory, {k.layer: self._layer(k, fetch.ranks) for k in keys})

    def _layer(self, key: Key, ranks: int) -> LayerBlocks:
        if key not in self._layers:
            shape = self.memory.spec.layers[key.layer].mixer.cache_shape(ranks)
            assert shape is not None
            self._layers[key] = LayerBlocks(self.memory, shape)
        return self._layers[key]


class Arrival(NamedTuple):
    """Where a Fetch's pieces go. A layer that is forgotten meanwhile takes them with it."""

    fetch: Fetch
    memory: Memory
    layers: Mapping[int, LayerBlocks]

    def write(self, piece: Piece) -> None:
        fetch, layer = self.fetch, self.layers.get(piece.layer)
        if layer is None or not self.memory.is_block(piece.blocks, layer.shape, piece.interleave):
            raise ConnectionError("it sent blocks that were not asked for")
        blocks = self.memory.reorder(piece.blocks, layer.shape, piece.interleave)
        places = piece.places
        layer.write(fetch.rows[places], fetch.generations[places], blocks, fetch.capacity)

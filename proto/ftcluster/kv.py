"""Copies of KV blocks between workers, as the coordinator orders them.

A generation names one filling of one block, and 0 stands for none. Workers find blocks by their
generations, so a copy that is late, stale or missing can only fail to be found.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ftcluster.v1 import cluster_pb2 as wire

Integers = NDArray[np.int64]

_ARRAYS = "blocks", "generations", "rows"


@dataclass(frozen=True, eq=False)
class Fetch:
    """Copy these blocks of these layers from another worker."""

    id: int
    replica: int
    layers: tuple[int, ...]
    rank: int
    ranks: int
    epoch: int  # a source whose stage served this plan has every one of the blocks, under its id
    blocks: Integers
    generations: Integers
    rows: Integers  # where the fetching worker is to keep each
    capacity: int  # of the replica's KV cache, in blocks
    urgent: bool  # no step runs until it is done, so it need not yield


def padded(values: Integers, length: int) -> Integers:
    """A copy that is cut to that length, or filled up with zeros."""
    result = np.zeros(length, np.int64)
    result[: len(values)] = values[:length]
    return result


def integers(data: bytes) -> Integers:
    return np.frombuffer(data, np.int64).copy()


def encode_fetch(fetch: Fetch, source: wire.Peer) -> wire.Fetch:
    arrays = {name: getattr(fetch, name).tobytes() for name in _ARRAYS}
    return wire.Fetch(source=source, **vars(fetch) | arrays)


def decode_fetch(message: wire.Fetch) -> Fetch:
    blocks, generations, rows = (integers(getattr(message, name)) for name in _ARRAYS)
    if not len(blocks) == len(generations) == len(rows) or np.any(blocks < 0):
        raise ValueError("the lists of a Fetch do not name blocks")
    return Fetch(
        id=message.id,
        replica=message.replica,
        layers=tuple(message.layers),
        rank=message.rank,
        ranks=message.ranks,
        epoch=message.epoch,
        blocks=blocks,
        generations=generations,
        rows=rows,
        capacity=message.capacity,
        urgent=message.urgent,
    )

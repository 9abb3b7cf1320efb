"""KV blocks between two workers. The one that wants them asks, and gets them in checked pieces."""

import zlib
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from google.protobuf.message import DecodeError

from ftcluster import kv
from ftcluster.kv import Fetch
from ftcluster.v1 import cluster_pb2 as wire
from ftworker.kv.store import Piece
from ftworker.links import Connection, Dialer
from ftworker.links.buffers import Bytes

BLOCKS = "blocks"  # the kind of connection


def send_pieces(connection: Connection, fetch: Fetch, pieces: Iterable[Piece]) -> None:
    for piece in pieces:
        head = wire.Piece(
            layer=piece.layer,
            places=piece.places.tobytes(),
            interleave=piece.interleave,
            crc32=_checksum(fetch, piece),
        )
        connection.send(head.SerializeToString(), piece.blocks.numpy())
    connection.send(b"")


def receive_pieces(dialer: Dialer, order: wire.Fetch, fetch: Fetch) -> Iterator[Piece]:
    """Raise an OSError if not all that the source has could be taken."""
    with dialer.connect(order.source, BLOCKS, background=not order.urgent) as connection:
        connection.stream.timeout_s = dialer.timeout_s
        connection.send(order.SerializeToString())
        while (message := connection.receive()).head:
            yield _checked(fetch, *message)


def _checked(fetch: Fetch, head: bytes, payload: Bytes) -> Piece:
    try:
        described = wire.Piece.FromString(head)
        places = kv.integers(described.places)
        blocks = torch.from_numpy(payload.view(np.int64).reshape(len(places), -1))
        piece = Piece(described.layer, places, described.interleave, blocks)
        if _checksum(fetch, piece) == described.crc32:
            return piece
    except (DecodeError, ValueError, IndexError):
        pass
    raise ConnectionError("a piece arrived damaged")


def _checksum(fetch: Fetch, piece: Piece) -> int:
    """It covers what the blocks are said to be, and so the request as the source understood it."""
    label = np.array([fetch.replica, fetch.rank, fetch.epoch, piece.layer, piece.interleave])
    ids, generations = fetch.blocks[piece.places], fetch.generations[piece.places]
    of_names = zlib.crc32(np.concatenate([label, ids, generations]).data)
    return zlib.crc32(piece.blocks.numpy().data, of_names)

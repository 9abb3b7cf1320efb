"""Streams tensors to the workers that cannot see the checkpoint's files."""

import asyncio
import zlib
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc

from ftcluster.errors import UserError
from ftcluster.linux import reuse_large_buffers
from ftcluster.manifest import Manifest, Stored
from ftcluster.shards import Shard
from ftcluster.v1 import weights_pb2, weights_pb2_grpc

# Small enough that a step which shares the connection never waits long behind a chunk.
_CHUNK_BYTES = 2 << 20


def add_weights_service(server: grpc.aio.Server, manifests: Callable[[], list[Manifest]]) -> None:
    reuse_large_buffers()
    weights_pb2_grpc.add_WeightsServicer_to_server(_Weights(manifests), server)


class _Weights(weights_pb2_grpc.WeightsServicer):
    def __init__(self, manifests: Callable[[], list[Manifest]]) -> None:
        self._manifests = manifests

    async def ReadShard(
        self, request: weights_pb2.ReadShardRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> AsyncIterator[weights_pb2.ShardChunk]:
        served = {manifest.id: manifest for manifest in self._manifests()}
        shard = Shard(request.name, request.axis, request.part, request.parts)
        if (manifest := served.get(request.manifest_id)) is None:
            await context.abort(grpc.StatusCode.ABORTED, "the coordinator now serves other weights")
        if not _exists(manifest, shard):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the model has no such shard")

        crc32 = 0
        try:
            for block in manifest.locate(shard).in_file_order().row_blocks(_CHUNK_BYTES):
                data, crc32 = await asyncio.to_thread(_read, manifest, block, crc32)
                yield weights_pb2.ShardChunk(data=data, crc32=crc32)
        except UserError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))


def _exists(manifest: Manifest, shard: Shard) -> bool:
    shape = manifest.tensors[shard.name].shape if shard.name in manifest.tensors else ()
    inside = shard.axis < len(shape) and shard.part < shard.parts
    return inside and shape[shard.axis] % shard.parts == 0


def _read(manifest: Manifest, block: Stored, crc32: int) -> tuple[bytes, int]:
    data = block.read(manifest.files).tobytes()
    return data, zlib.crc32(data, crc32)

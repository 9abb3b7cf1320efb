"""A worker's tensors: read from the checkpoint where it sees the very files, or else streamed.

A streamed shard is cached as CACHE/weights-v1/MANIFEST_ID/NAME: its values in the checkpoint's
order, then the coordinator's CRC-32 of them. That is verified on every read, so a file that the
link, a power cut or a bad disk has damaged is fetched again, and no write waits for the disk.
"""

import glob
import logging
import os
import secrets
import shutil
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import grpc
import numpy as np
import torch
from numpy.typing import NDArray

from ftcluster.errors import UserError
from ftcluster.lock import cache_lock
from ftcluster.manifest import Manifest, Stored
from ftcluster.shards import Shard
from ftcluster.sizes import format_bytes
from ftcluster.v1 import weights_pb2, weights_pb2_grpc
from ftworker import cache

log = logging.getLogger(__name__)

_CRC_BYTES = 4
_STREAMS = 3  # so that reading, sending and writing overlap


class WeightStore:
    """`fetch` and `read` may run on different threads."""

    def __init__(
        self, channel: grpc.Channel | None, metadata: Sequence[tuple[str, str]], cache_dir: Path
    ) -> None:
        self.channel, self._metadata = channel, tuple(metadata)  # to the coordinator of the moment
        self._root = cache_dir / cache.FORMAT
        self._leases: dict[str, cache.Lease] = {}  # by manifest id
        self._leasing = threading.Lock()
        self._always_stream = os.environ.get("FT_STREAM_WEIGHTS") == "1"
        self.bytes_received, self._counting = 0, threading.Lock()
        self.reads = 0  # grows for as long as a load is not stuck

    def fetch(
        self, manifest: Manifest, shards: Sequence[Shard], progress: Callable[[float], None]
    ) -> None:
        """Make shards local. `progress` hears the share done, and may raise to abandon the rest."""
        tensors = {shard: manifest.locate(shard) for shard in shards}
        done = {shard: 0 for shard, tensor in tensors.items() if not self._sees(manifest, tensor)}
        total, all_done = sum(tensors[shard].nbytes for shard in done), 0
        began, earlier = time.perf_counter(), self.bytes_received

        def note(shard: Shard, received: int) -> float:
            nonlocal all_done
            with self._counting:
                all_done += received - done[shard]
                done[shard] = received
                return all_done / total

        def fill(shard: Shard) -> None:
            self._fill(manifest, shard, lambda received: progress(note(shard, received)))
            note(shard, tensors[shard].nbytes)

        if done:  # or else this worker needs no cache, and may have none
            self._lease(manifest)
            with ThreadPoolExecutor(_STREAMS, "weights") as pool:
                list(pool.map(fill, done))  # an error cancels those that have not begun
            with self._explained():
                _remove_strays(self._root / manifest.id)
        if received := self.bytes_received - earlier:
            took, folder = time.perf_counter() - began, self._root / manifest.id
            log.info("received %s in %.1f s, into %s", format_bytes(received), took, folder)
        progress(1.0)

    def has_room(self, manifest: Manifest, shards: Sequence[Shard]) -> bool:
        """Whether to fetch them would leave at least half of the disk's free space."""
        missing = 0
        for shard in shards:
            tensor, path = manifest.locate(shard), self._path(manifest, shard)
            if not (self._sees(manifest, tensor) or os.access(path, os.R_OK)):
                missing += tensor.nbytes
        folder = next(filter(os.path.exists, (self._root, *self._root.parents)))
        room = shutil.disk_usage(folder).free if os.access(folder, os.W_OK) else 0
        return 2 * missing <= room

    def read(self, manifest: Manifest, shard: Shard) -> torch.Tensor:
        """A shard as a contiguous host tensor of the stored dtype."""
        self.reads += 1
        tensor = manifest.locate(shard)
        stored = tensor.in_file_order()
        if self._sees(manifest, tensor):
            data = stored.read(manifest.files).reshape(-1).view(np.uint8)
        else:
            data = self._read_streamed(manifest, shard)
        values = torch.from_numpy(data).view(getattr(torch, tensor.dtype)).view(stored.shape)
        return values.T.contiguous() if tensor.is_column_major else values

    def keep_only(self, manifests: Sequence[Manifest]) -> None:
        """Let every other checkpoint be pruned."""
        with self._leasing:
            for key in set(self._leases) - {manifest.id for manifest in manifests}:
                self._leases.pop(key).release()

    def _lease(self, manifest: Manifest) -> None:
        # A cache that cannot be written may still be whole. If it is not, the first write says so.
        with self._leasing, suppress(OSError):
            lease = self._leases.get(manifest.id)
            if not (lease and lease.path.exists()):
                self._leases[manifest.id] = cache.Lease(self._root / manifest.id, manifest.source)
                if lease:  # somebody has deleted the folder
                    lease.release()

    def _sees(self, manifest: Manifest, tensor: Stored) -> bool:
        files = {manifest.files[view.file] for view in tensor.views}
        return not self._always_stream and all(file.is_here() for file in files)

    def _path(self, manifest: Manifest, shard: Shard) -> Path:
        cut = f"-axis{shard.axis}-{shard.part}of{shard.parts}" if shard.parts > 1 else ""
        return self._root / manifest.id / (shard.name + cut)

    def _read_streamed(self, manifest: Manifest, shard: Shard) -> NDArray[np.uint8]:
        path = self._path(manifest, shard)
        for _ in range(3):
            if not _has_size(path, manifest.locate(shard).nbytes + _CRC_BYTES):
                self.fetch(manifest, [shard], self._refetching)
            with self._explained(), suppress(FileNotFoundError):  # pruned just now
                content = np.fromfile(path, np.uint8)
                data, trailer = content[:-_CRC_BYTES], content[-_CRC_BYTES:]
                if zlib.crc32(data.data) == int.from_bytes(trailer.tobytes()):
                    return data
                path.unlink()
        raise UserError(f"{path} keeps failing its checksum; check that disk, and the network")

    def _refetching(self, _: float) -> None:
        self.reads += 1

    def _fill(self, manifest: Manifest, shard: Shard, report: Callable[[int], None]) -> None:
        """Put a shard in the cache, unless it is there. `report` hears the bytes so far."""
        path, size = self._path(manifest, shard), manifest.locate(shard).nbytes + _CRC_BYTES
        report(0)
        with self._explained():
            while not _has_size(path, size):
                path.parent.mkdir(parents=True, exist_ok=True)
                lock = path.parent / "locks" / f"{path.name}.lock"
                with cache_lock(lock, lambda _: report(_partial_size(path))):
                    if not _has_size(path, size):
                        # The file vanishes if it is pruned, or another writer finishes first.
                        with suppress(FileNotFoundError), _appearing(path) as file:
                            self._receive(manifest, shard, file, report)

    def _receive(
        self, manifest: Manifest, shard: Shard, file: BinaryIO, report: Callable[[int], None]
    ) -> None:
        request = weights_pb2.ReadShardRequest(manifest_id=manifest.id, **shard._asdict())
        assert self.channel is not None
        stub = weights_pb2_grpc.WeightsStub(self.channel)
        call = stub.ReadShard(request, metadata=self._metadata)
        crc32 = 0
        try:
            for chunk in call:
                data, crc32 = chunk.data, chunk.crc32
                with self._counting:
                    self.bytes_received += len(data)
                file.write(data)
                report(file.tell())
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.FAILED_PRECONDITION:
                raise UserError(f"on the coordinator: {error.details()}") from None
            raise
        finally:
            call.cancel()
        if file.tell() != manifest.locate(shard).nbytes:
            raise UserError(f"{shard.name} arrived damaged; check the link to the coordinator")
        file.write(crc32.to_bytes(_CRC_BYTES))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(
                f"cannot cache weights in {self._root}: {error.strerror}; "
                "make room there, or choose another folder with --cache-dir"
            ) from None


def _partial_size(path: Path) -> int:
    """How far another worker has come with this file."""
    with suppress(FileNotFoundError):
        partials = path.parent.glob(f"{glob.escape(path.name)}.*.partial")
        return max((partial.stat().st_size for partial in partials), default=0)
    return 0


def _has_size(path: Path, size: int) -> bool:
    try:
        return path.stat().st_size == size
    except FileNotFoundError:
        return False


@contextmanager
def _appearing(path: Path) -> Iterator[BinaryIO]:
    """Write a file that appears whole or not at all."""
    temporary = path.with_name(f"{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with temporary.open("wb") as file:
            yield file
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _remove_strays(folder: Path) -> None:
    """Clear away what killed writers left of the files that are now whole.

    Not of the others: where locks do nothing, two writers would keep deleting each other's files.
    """
    for stray in folder.glob("*.*.partial"):
        if stray.with_suffix("").with_suffix("").exists():
            stray.unlink(missing_ok=True)

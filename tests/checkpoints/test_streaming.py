"""A worker's store of weights, fed by the coordinator's service over a real socket."""

import asyncio
import fcntl
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import torch
from safetensors.torch import load_file

from ftcluster.errors import UserError
from ftcluster.network import Address, open_channel
from ftcluster.shards import Role, Shard, shards_for
from ftcluster.v1.weights_pb2 import ReadShardRequest
from ftcluster.v1.weights_pb2_grpc import WeightsStub
from ftcoord.cluster.weights import add_weights_service
from ftworker.weights import WeightStore
from tests.checkpoints.support import DATA, edited_tensors, small_disk
from tests.support.checkpoints import open_model, tiny_checkpoint

HEAD = Shard("head.weight")


class Abandoned(Exception):
    pass


class Source:
    """The coordinator's side."""

    def __init__(self, model, cache):
        self.open(model)
        self.cache, self._loop = cache, asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self.channel = open_channel(Address("127.0.0.1", self._run(self._start())), None)

    def open(self, model):
        checkpoint = open_model(model)
        self.spec, self.manifest = checkpoint.spec, checkpoint.manifest

    def store(self):
        return WeightStore(self.channel, (), self.cache)

    def shards(self, layers, *rank):
        return shards_for(self.spec, Role(layers, *rank))

    def pull(self, shards, progress=lambda _: None):
        """The bytes that a newly started worker receives for these."""
        (store := self.store()).fetch(self.manifest, shards, progress)
        return store.bytes_received

    def close(self):
        self.channel.close()
        self._run(self._server.stop(None))
        self._loop.call_soon_threadsafe(self._loop.stop)

    async def _start(self):
        self._server = grpc.aio.server()
        add_weights_service(self._server, lambda: [self.manifest])
        port = self._server.add_insecure_port("127.0.0.1:0")
        await self._server.start()
        return port

    def _run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()


@pytest.fixture
def source(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("FT_STREAM_WEIGHTS", "1")
    source = Source(llama, tmp_path / "cache")
    yield source
    source.close()


def stored_bytes(folder, *fragments):
    tensors = load_file(folder / "model.safetensors").items()
    return sum(t.nbytes for name, t in tensors if any(part in name for part in fragments))


def head_of(folder):
    return load_file(folder / "model.safetensors")["lm_head.weight"].clone()


def cached_files(cache):
    return sorted(path for path in cache.glob("weights-v1/*/*") if path.is_file())


@pytest.mark.parametrize("name", ["gpt2-tiny-ft/2-gpu", "chatglm-6b-tiny", "large"])
def test_a_streamed_slice_equals_that_slice_of_the_file(source, monkeypatch, tmp_path, name):
    several_chunks = {"vocab_size": 40_000, "n_inner": 40_000, "n_layer": 1}
    large = name == "large" and tiny_checkpoint("gpt2", tmp_path / name, **several_chunks)
    source.open(large or DATA / name)
    far = source.store()
    monkeypatch.delenv("FT_STREAM_WEIGHTS")
    near = source.store()
    for rank in [(0, 1), (0, 4), (3, 4)]:
        for shard in source.shards(range(1), *rank):
            whole = near.read(source.manifest, Shard(shard.name))
            expected = whole.chunk(shard.parts, shard.axis)[shard.part]
            assert torch.equal(far.read(source.manifest, shard), expected)
            assert torch.equal(near.read(source.manifest, shard), expected)
    assert far.bytes_received
    assert not near.bytes_received


def test_a_restart_pulls_nothing_and_a_new_split_only_its_new_layers(source, llama):
    first = stored_bytes(llama, "embed_tokens", "layers.0.", "layers.1.")
    assert source.pull(source.shards(range(2))) == first
    assert source.pull(source.shards(range(2))) == 0
    assert source.pull(source.shards(range(1, 3))) == stored_bytes(llama, "layers.2.")


def test_a_fetch_that_is_abandoned_stops_and_leaves_no_partial_file(source, llama):
    def abandon(done):
        if done > 0.2:
            raise Abandoned

    with pytest.raises(Abandoned):
        source.pull(source.shards(range(4)), abandon)
    assert not list(source.cache.rglob("*.partial"))
    assert source.pull(source.shards(range(4))) > stored_bytes(llama, "") / 2


def test_workers_that_share_a_cache_share_the_transfer(source, llama):
    with ThreadPoolExecutor(4) as pool:
        pulled = pool.map(source.pull, [source.shards(range(4))] * 4)
    assert sum(pulled) == stored_bytes(llama, "")


def test_a_lock_that_does_nothing_still_leaves_whole_files(source, llama, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    writing = threading.Barrier(3, timeout=60)
    with ThreadPoolExecutor(3) as pool:
        pulls = [
            pool.submit(source.pull, [HEAD], lambda done: done and writing.wait()) for _ in range(3)
        ]
    assert [pull.result() for pull in pulls] == [stored_bytes(llama, "lm_head")] * 3
    assert [path.name for path in cached_files(source.cache)] == [HEAD.name]
    assert torch.equal((store := source.store()).read(source.manifest, HEAD), head_of(llama))
    assert not store.bytes_received


@pytest.mark.parametrize("damage", ["flipped", "truncated", "pruned", "killed"])
def test_a_damaged_cache_mends_itself(source, llama, damage):
    source.pull([HEAD])
    [path] = cached_files(source.cache)
    content = path.read_bytes()
    match damage:
        case "flipped":
            path.write_bytes(bytes([content[0] ^ 1]) + content[1:])
        case "truncated":
            path.write_bytes(content[:1000])
        case "pruned":
            shutil.rmtree(source.cache)
        case "killed":
            path.rename(f"{path}.0123abcd.partial")
    assert torch.equal(source.store().read(source.manifest, HEAD), head_of(llama))
    assert cached_files(source.cache) == [path]


def test_the_cache_may_be_pruned_during_a_transfer(source, llama):
    pruned = []

    def prune_once(done):
        if done and not pruned:
            pruned.append(shutil.rmtree(source.cache))

    assert source.pull([HEAD], prune_once) == 2 * stored_bytes(llama, "lm_head")
    assert source.pull([HEAD]) == 0


def test_an_overwritten_checkpoint_is_never_served_from_the_cache(source, llama):
    source.pull([HEAD])
    path, old = llama / "model.safetensors", head_of(llama)
    before, content = path.stat(), path.read_bytes()
    path.write_bytes(content.replace(old.numpy().tobytes(), (-old).numpy().tobytes()))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # as `cp -p` and rsync do
    source.open(llama)
    assert torch.equal(source.store().read(source.manifest, HEAD), -old)


def test_a_checkpoint_overwritten_while_it_is_served_is_an_error(source, llama):
    with edited_tensors(llama) as tensors:
        tensors["lm_head.weight"] *= 2
    with pytest.raises(UserError, match="has changed since ftcoord opened it; restart ftcoord"):
        source.pull([HEAD])
    assert not cached_files(source.cache)


def test_a_full_disk_is_one_error_and_leaves_the_cache_usable(source, llama):
    with small_disk(source.cache, "2m") as disk:
        source.cache, shards = disk.path, source.shards(range(4))
        (disk.path / "ballast").write_bytes(bytes(1_500_000))
        with pytest.raises(UserError, match="No space left on device; make room"):
            source.pull(shards)
        assert not list(disk.path.rglob("*.partial"))
        (disk.path / "ballast").unlink()
        assert source.pull(shards)
        assert torch.equal(source.store().read(source.manifest, HEAD), head_of(llama))


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"name": "../config.json"}, "INVALID_ARGUMENT"),
        ({"axis": 2}, "INVALID_ARGUMENT"),
        ({"parts": 0}, "INVALID_ARGUMENT"),
        ({"parts": 7}, "INVALID_ARGUMENT"),
        ({"part": 1}, "INVALID_ARGUMENT"),
        ({"manifest_id": "another"}, "ABORTED"),
    ],
)
def test_only_the_models_own_shards_are_served(source, fields, code):
    request = ReadShardRequest(**{"manifest_id": source.manifest.id, **HEAD._asdict(), **fields})
    with pytest.raises(grpc.RpcError) as raised:
        list(WeightsStub(source.channel).ReadShard(request))
    assert raised.value.code().name == code

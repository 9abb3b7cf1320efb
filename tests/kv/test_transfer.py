"""Blocks on their way between two workers' stores: in one process, on real sockets and kernels."""

import queue
from contextlib import closing
from dataclasses import replace

import pytest
import torch

from ftcluster.kv import encode_fetch
from ftcluster.security import Tls
from ftcluster.v1.cluster_pb2 import Peer
from ftops.cpu import CpuOps, supported_instruction_sets
from ftops.reference import ReferenceOps
from ftworker.kv.keeper import Keeper
from ftworker.kv.memory import Memory
from ftworker.kv.transfer import BLOCKS
from ftworker.links import Connection, Dialer, Port
from tests.support.certificates import self_signed
from tests.support.checkpoints import open_model, tiny_checkpoint
from tests.support.cluster import PATIENCE_S
from tests.support.kv_holder import Holder, by_block, fetch_of

TOKEN, IDS = "cluster-token-51c0", [5, 2]


class Pair:
    """A source that has computed the prompt under IDS, and a taker that has nothing yet."""

    def __init__(self, checkpoint, port, tls):
        ops = CpuOps(1)
        self.source_keeper, self.keeper = Keeper(ops), Keeper(ops)
        for keeper in (self.source_keeper, self.keeper):
            keeper.open(checkpoint.spec, keep_blocks=False)
        self.source = Holder(checkpoint, ops, self.source_keeper.store)
        self.taker = Holder(checkpoint, ops, self.keeper.store)
        self.source.serve(1, capacity=8)
        self.expected = self.source.sample(IDS)
        self.backgrounds = []
        port.serve(BLOCKS, self._serve)
        self._peer = Peer(name="source", address=str(port.address))
        self._dialer = Dialer("taker", "127.0.0.1", TOKEN, tls, PATIENCE_S)

    def fetch(self, token=TOKEN, **fields):
        """Whether it went well."""
        order = encode_fetch(fetch_of(self.source.spec, IDS, **fields), self._peer)
        answers = queue.SimpleQueue()
        self.keeper.fetch(order, replace(self._dialer, token=token), answers.put)
        return not answers.get(timeout=PATIENCE_S).fetched.failed

    def _serve(self, connection):
        self.backgrounds.append(connection.background)
        self.source_keeper.serve(connection)


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    return Tls(**self_signed(tmp_path_factory.mktemp("tls")))


@pytest.fixture
def pair(tiny_llama, tls):
    with closing(Port("source", "127.0.0.1", 0, TOKEN, tls)) as port:
        yield Pair(open_model(tiny_llama), port, tls)


@pytest.mark.parametrize(("rows", "ids"), [(IDS, IDS), ([0, 1], IDS), (IDS, IDS[::-1])])
def test_a_copy_gives_the_same_bits_whatever_its_rows_and_its_later_ids(pair, rows, ids):
    assert pair.fetch(rows=rows)
    assert pair.keeper.mirror_bytes >= pair.keeper.bytes_received > 0
    assert pair.taker.serve(2, capacity=6, blocks=ids) == [2, 5]
    assert pair.taker.sample(ids, start=32) == pair.expected
    assert pair.keeper.mirror_bytes == 0


@pytest.mark.parametrize(("capacity", "ids"), [(3, [1, 2]), (1000, IDS)])
def test_a_stage_keeps_its_blocks_when_its_cache_shrinks_or_grows(pair, capacity, ids):
    pair.source.store.seal(1, by_block(IDS))
    assert pair.source.serve(2, capacity, blocks=ids) == sorted(ids)
    assert pair.source.sample(ids, start=32) == pair.expected


def test_a_copy_yields_to_steps_unless_they_wait_for_it(pair):
    assert pair.fetch() and pair.fetch(urgent=True)
    assert pair.backgrounds == [True, False]


def test_without_the_token_no_block_leaves(pair, caplog):
    assert not pair.fetch(token="another-token")
    assert (pair.backgrounds, pair.taker.serve(2, 8, IDS)) == ([], [])
    assert "could not copy KV blocks from source" in caplog.text


def test_a_source_that_has_gone_on_to_another_plan_gives_only_what_it_still_has(pair):
    pair.source.serve(2, capacity=8)
    assert pair.fetch(epoch=1)
    assert pair.taker.serve(3, 8, IDS) == []


def test_a_copy_that_comes_after_the_plan_has_begun_is_discarded(pair):
    pair.taker.serve(2, capacity=8)
    assert pair.taker.sample(IDS[::-1]) == pair.expected
    assert pair.fetch()
    assert pair.taker.sample(IDS[::-1], start=32) == pair.expected


@pytest.mark.parametrize("part", ["head", "values"])
def test_one_wrong_bit_in_the_last_layer_loses_the_blocks(pair, monkeypatch, caplog, part):
    send, sent = Connection.send, []

    def damaging(connection, head, *payload):
        sent.extend(payload)
        if payload and len(sent) == len(pair.source.spec.layers):
            if part == "head":
                head = head[:1] + bytes([head[1] ^ 1]) + head[2:]  # the layer's number
            else:
                payload[0][-1, -1] ^= 1
        send(connection, head, *payload)

    monkeypatch.setattr(Connection, "send", damaging)
    assert not pair.fetch()
    assert "a piece arrived damaged" in caplog.text
    assert pair.taker.serve(2, 8, IDS) == []


@pytest.mark.parametrize("isa", supported_instruction_sets())
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("kinds", [1, 2])
def test_blocks_change_into_the_order_of_another_back_end(tiny_llama, isa, dtype, kinds):
    spec, shape = open_model(tiny_llama).spec.replace(dtype=dtype), (kinds, 2, 32)
    qkv = torch.randn(16, (2 + 2 * kinds) * 32, generator=torch.Generator().manual_seed(0))

    def block_of(ops):
        memory = Memory(ops, spec)
        block = memory.allocate(shape, 1, for_stage=True)[:1]
        cache, slots = memory.as_cache(block, shape), torch.arange(16, dtype=torch.int32)
        ops.rotate_and_store(qkv, cache, slots, None)
        return memory, block

    (cpu, ours), (reference, plain) = block_of(CpuOps(1, isa=isa)), block_of(ReferenceOps())
    assert torch.equal(reference.reorder(ours, shape, cpu.interleave), plain)
    assert torch.equal(cpu.reorder(plain, shape, reference.interleave), ours)


@pytest.mark.parametrize("family", ["deepseek_v3", "gemma4_text"])
def test_latents_and_shared_caches_move_too(tmp_path, family):
    checkpoint = open_model(tiny_checkpoint(family, tmp_path))
    source, taker = Holder(checkpoint, CpuOps(1)), Holder(checkpoint, CpuOps(1))
    source.serve(1, capacity=8)
    expected, layers = source.sample(IDS), checkpoint.spec.layers
    caching = tuple(index for index, layer in enumerate(layers) if layer.mixer.cache_shape(1))
    taker.copy_from(source, replace(fetch_of(checkpoint.spec, IDS), layers=caching))
    assert taker.serve(2, capacity=8, blocks=IDS) == [2, 5]
    assert taker.sample(IDS, start=32) == expected

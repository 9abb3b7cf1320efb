"""The KV cache outlives a coordinator: the real catalogs at both ends, in the simulation."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest

from ftcluster.shards import Role
from ftcluster.v1 import cluster_pb2 as wire
from ftcoord.cluster.catalogs import Catalogs
from ftcoord.engine.layout import Worker
from ftcoord.engine.placement import Capacity
from ftcoord.engine.request import Request
from ftworker.kv.catalog import Catalog
from ftworker.kv.keeper import Keeper
from tests.engine.fleet import Process
from tests.engine.script import ROOMY, Script
from tests.engine.simulation import Client, Simulation
from tests.engine.symbolic import POISON
from tests.engine.symbolic_kv import make_store


class Takeovers(Simulation):
    """It stands in for `Members` too, and names the blocks that have filled up at random times."""

    def __init__(self, seed):
        self.by_name, self.epoch = {}, 1
        super().__init__(seed, stages=1 + seed % 3, replicas=1 + seed % 2, on_wire=False)
        self.settle()
        for process in self.fleet.members():
            self._member(process, wire.Catalog())

    def start_coordinator(self, first_epoch):
        super().start_coordinator(first_epoch)
        self.catalogs = Catalogs(self.engine, self.control.plans, self)

    def run(self):
        """Return the tokens that resumed streams found in the cache."""
        rng, cached = self.random, 0
        for _ in range(6):
            prompt = rng.choice(self.stems)[: rng.randrange(50)] + rng.choices(range(POISON), k=9)
            self.submit(Request("", prompt, rng.randint(1, 30)))
        for _ in range(2):
            self.settle(until=self._is_time)
            resumed = self.take_over()
            self.settle(until=lambda: self.control.ready)
            cached += sum(client.state.cached_tokens or 0 for client in resumed)
        self.settle()
        for client in self.clients:
            self._check_client(client)
        return cached

    def submit(self, request):
        client = Client(request)
        client.state = self.engine.submit(request, client.hear)
        self.clients.append(client)
        return client

    def take_over(self):
        self.epoch += 1000
        processes = self.fleet.members()
        self.start_coordinator(self.epoch)
        for process in processes:
            process.alive = False
            self.fleet.post(("up", process.worker), partial(self._move, process))
        resumed = []
        for client in [each for each in self.clients if not (each.finished or each.cancelled)]:
            client.cancelled, request = True, client.request
            tokens = [token for token, _ in client.outputs[0]]
            left = request.max_new_tokens - len(tokens)
            rest = replace(request, prompt=request.prompt + tokens, max_new_tokens=left)
            resumed.append(self.submit(rest))
        return resumed

    def _is_time(self):
        if self.random.random() < 0.2:
            self.catalogs.update()
        return self.random.random() < 0.01

    def _move(self, old):
        names = old.catalogs[max(old.catalogs)].close() if old.catalogs else wire.Catalog()
        keeper = Keeper(None)
        keeper._store = old.store
        keeper.close(names if old.worker.holds else wire.Catalog())
        process = Process(replace(old.worker), old.store)
        self.fleet.processes[process.worker] = process
        member = self._member(process, keeper.catalog)
        self.catalogs.inherit(member)
        if not member.keeps_blocks:
            process.store = make_store(self.placer.spec, like_a_cpu=True)
        self.control.moved_in(process.worker, had_pipeline=True)

    def _member(self, process, catalog):
        def tell(order):
            add = partial(process.catalogs[order.catalog.epoch].add, order.catalog)
            self.fleet.post(("down", process.worker), lambda: process.alive and add())

        member = self.by_name[process.worker.name] = member_of(process.worker, catalog)
        member.outbox = SimpleNamespace(put_nowait=tell)
        return member


def member_of(worker, catalog):
    hello = wire.Hello(knows_standby=True, catalog=catalog)
    return SimpleNamespace(worker=worker, hello=hello, keeps_blocks=False)


def test_resumed_streams_hit_the_cache_and_never_a_stale_block():
    assert sum(Takeovers(seed).run() for seed in range(24)) > 24 * 16


def test_it_catches_a_stage_that_names_a_block_which_it_has_reused(monkeypatch):
    monkeypatch.setattr(Catalog, "begin", lambda *_: True)
    with pytest.raises(AssertionError, match=r"stale block|wrong|never written"):
        for seed in range(300):
            Takeovers(seed).run()


def brings(s, *, epoch=5, blocks=(0, 1), generations=(7, 8), keys=(b"a", b"b")):
    """Whether the coordinator takes the blocks of a worker that joins with this catalog."""
    worker = Worker("w", Capacity(ROOMY), holds=Role(range(4)))
    catalog = wire.Catalog(epoch=epoch, blocks=blocks, generations=generations, keys=keys)
    member = member_of(worker, catalog)
    Catalogs(s.engine, s.control.plans, None).inherit(member)
    return member.keeps_blocks


def test_the_latest_plans_blocks_replace_those_of_a_stale_worker():
    s = Script()
    assert brings(s, epoch=4) and brings(s, keys=[b"c", b"d"]) and not brings(s, epoch=4)
    pool = s.control.plans.caches[0].pool
    assert (pool.find(b"a"), pool.find(b"c")) == (None, 0)


def test_a_cache_that_serves_is_never_replaced():
    assert not brings(Script("a"), epoch=1 << 60)


@pytest.mark.parametrize(
    "catalog",
    [
        {"blocks": [1, 1]},
        {"blocks": [0, 2**32 - 1]},
        {"generations": [7, 7]},
        {"generations": [7, 0]},
        {"generations": [7, 2**63 - 1]},
        {"keys": [b"a"]},
    ],
)
def test_a_catalog_that_cannot_be_right_is_ignored(catalog):
    assert not brings(Script(), **catalog)

"""KV blocks outlive a plan. The simulation's cache of symbols shows any block that is wrong."""

import itertools

import numpy as np
import pytest

from ftcluster.sampling import Sampling
from ftcluster.spec import BLOCK_TOKENS
from ftcoord.engine import blocks
from ftcoord.engine.blocks import BlockPool
from ftcoord.engine.plan import Phase
from ftcoord.engine.request import Request
from ftworker.kv.store import Arrival
from tests.engine.script import ROOMY, Script
from tests.engine.simulation import Client, Settings, Simulation
from tests.engine.symbolic import LAYERS, POISON

STREAMS, PROMPT = 3, 100
seeds = pytest.mark.parametrize("seed", range(4))


class Scene(Simulation):
    """Streams that have begun, and will be running for a while."""

    def __init__(self, seed, stages=2, *, replicas=1, model="plain", **settings):
        super().__init__(
            seed, stages, replicas=replicas, model=model, settings=Settings(**settings)
        )
        self.settle()
        self.first_pipelines = self._pipelines()
        self.streams = [self.submit(new_tokens=120) for _ in range(STREAMS)]
        self.settle(until=lambda: all(client.outputs for client in self.streams))

    def submit(self, prompt=None, new_tokens=1):
        prompt = prompt or self.random.choices(range(POISON), k=PROMPT)
        client = Client(Request("", prompt, new_tokens, sampling=Sampling(seed=1)))
        client.state = self.engine.submit(client.request, client.hear)
        self.clients.append(client)
        return client

    def serving(self, stage):
        plan = next(plan for plan in self.control.plans if plan.serving)
        return self.fleet.processes[plan.layout.groups[stage][0]]

    def change(self, how):
        self.faults[how] += 1
        if how == "join":
            self.add_worker()
        else:
            self.control.drain(self.serving(0).worker, insist=how == "terminate")

    def kill(self, process):
        self.faults["kill"] += 1
        self.fleet.kill(process, restart=False)

    def await_mirror(self):
        """The steps wait, since a link here may be slower than they are."""
        caches = [cache for _, cache in self.control.plans.caches]
        self.engine.paused = set(self.engine.schedulers)
        self.settle(until=lambda: not self.fleet.queues)
        assert all(cache.mirrored() == cache.pool.published for cache in caches)
        self.engine.paused = ()
        assert self.engine.running == STREAMS

    def finish(self):
        """Check every output, and return how many tokens were computed again."""
        self.settle()
        self.check()
        assert not any(client.error for client in self.clients)
        return self.engine.tokens_recomputed


@seeds
@pytest.mark.parametrize(
    ("how", "spares"), [("drain", 0), ("drain", 1), ("terminate", 0), ("terminate", 1)]
)
def test_a_worker_that_leaves_costs_each_stream_less_than_a_block(seed, how, spares):
    scene = Scene(seed, spares=spares, kv_mirror=seed < 2, prefix_cache=seed % 2 == 0)
    scene.change(how)
    assert 0 < scene.finish() < STREAMS * BLOCK_TOKENS
    assert scene._pipelines() == scene.first_pipelines + 1


@seeds
def test_a_prefix_still_hits_after_a_drain_and_a_join(seed):
    scene = Scene(seed)
    for how in ("drain", "join"):
        scene.change(how)
        scene.finish()
        again = scene.submit(scene.streams[0].request.prompt)
        scene.finish()
        assert again.state.cached_tokens == PROMPT // BLOCK_TOKENS * BLOCK_TOKENS
    assert scene._pipelines() == scene.first_pipelines + 2


@seeds
@pytest.mark.parametrize(
    ("stages", "settings"),
    [(1, {"spares": 1}), (2, {"spares": 1}), (2, {"spares": 2}), (3, {"kv_mirror": True})],
)
def test_a_failure_costs_only_what_was_not_yet_mirrored(seed, stages, settings):
    scene = Scene(seed, stages, **settings)
    scene.await_mirror()
    scene.kill(scene.serving(seed % stages))
    assert 0 < scene.finish() < STREAMS * 2 * BLOCK_TOKENS


@pytest.mark.parametrize(
    "settings",
    [
        {"kv_mirror": False, "spares": 1},
        {"kv_mirror": "auto", "spares": 0},
        {"spares": 1, "damage": 1},
        {"spares": 1, "host_bytes": 0},
        {"spares": 1, "model": "recurrent"},
    ],
)
def test_with_no_copy_a_failure_computes_everything_again(settings):
    scene = Scene(0, **settings)
    scene.kill(scene.serving(0))
    assert scene.finish() >= STREAMS * PROMPT


def test_a_mirror_with_little_room_holds_the_start_of_the_oldest_streams():
    block_bytes = LAYERS * 2 * BLOCK_TOKENS * 4
    scene = Scene(0, spares=1, host_bytes=5 * 8 * block_bytes)
    cache = scene.control.plans.caches[0]
    scene.settle(until=lambda: cache.mirrored() == 8)
    assert max(process.store.copy_bytes for process in scene.fleet.members()) == 8 * block_bytes
    scene.kill(scene.serving(0))
    scene.finish()
    assert "the KV of 128 tokens kept" in "".join(scene.events)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("phase", list(Phase)[Phase.LOADING : Phase.SERVING])
@pytest.mark.parametrize("victim", ["the one that leaves", "the one that stays", "the new one"])
def test_a_failure_in_any_phase_of_a_move_changes_no_output(seed, phase, victim):
    scene = Scene(seed, spares=1, kv_mirror=seed % 2 == 0)
    leaves, stays = scene.serving(0), scene.serving(1)
    (new,) = [each for each in scene.fleet.members() if each not in (leaves, stays)]
    scene.change("drain")
    scene.settle(until=lambda: any(phase <= p.phase and p.wanted for p in scene.control.plans))
    scene.kill(leaves if "leaves" in victim else stays if "stays" in victim else new)
    scene.finish()


@pytest.mark.parametrize("phase", [Phase.GATHERING, Phase.RESTORING, Phase.PROBING])
def test_a_worker_whose_successor_dies_still_has_the_blocks(phase):
    scene = Scene(0, stages=1, spares=1, kv_mirror=False)
    old = scene.serving(0)
    (new,) = [each for each in scene.fleet.members() if each is not old]
    scene.change("drain")
    scene.settle(until=lambda: any(plan.phase is phase for plan in scene.control.plans))
    scene.kill(new)
    assert scene.finish() < STREAMS * 2 * BLOCK_TOKENS
    assert scene.serving(0) is old


def test_a_move_tries_again_after_a_batch_fails():
    scene = Scene(0, stages=1, spares=1, kv_mirror=False)
    scene.fleet.damage = 1
    scene.change("drain")
    scene.settle(until=lambda: scene.control.copier._failures)
    scene.fleet.damage = 0
    assert scene.finish() < STREAMS * BLOCK_TOKENS


def test_a_move_takes_no_room_from_a_mirror():
    layer_bytes = 2 * BLOCK_TOKENS * 4
    scene = Scene(0, stages=3, kv_mirror=True, host_bytes=5 * 8 * 3 * layer_bytes)
    cache = scene.control.plans.caches[0]
    scene.settle()
    before = cache.mirrored()
    scene.change("drain")
    scene.control.flush()
    assert 0 < before == cache.mirrored() < cache.pool.published
    scene.finish()


def test_after_a_failure_streams_wait_for_their_own_blocks_and_hardly_for_the_prefix_cache():
    s = Script("abc", stages=3, kv_mirror=True)
    s.submit(prompt=[3] * 2000)
    s.compute()
    s.submit(prompt=[4] * 40, new_tokens=1000)
    s.compute(most=5)
    s.wait(0.5)
    s.answer()
    s.lose("c")
    asked, s.fetch = [], lambda worker, source, fetch: asked.append(fetch)
    s.answer(kinds=["prepare"])
    (plan,) = s.control.plans
    s.wait(0.5)
    assert plan.phase is Phase.GATHERING and {len(fetch.blocks) for fetch in asked} == {2}
    for fetch in list(asked):
        s.control.fetched(fetch.id, failed=False)
    s.control.flush()
    assert plan.phase is Phase.ASSIGNING


def test_a_lost_replicas_streams_wait_for_a_spare_that_has_their_blocks():
    scene = Scene(0, stages=1, replicas=2, spares=1)
    scene.await_mirror()
    scene.kill(scene.serving(0))
    assert 0 < scene.finish() < STREAMS * 2 * BLOCK_TOKENS


def test_blocks_past_the_end_of_a_smaller_pool_keep_their_keys_and_generations():
    pool = BlockPool(6)
    for block in [pool.allocate() for _ in range(6)]:
        if block != 1:
            pool.publish(block, bytes([block]))
        pool.release(block)
    before = pool.generations()
    pool.resize(3)
    pool.audit()
    found = {key: block for key in range(6) if (block := pool.find(bytes([key]))) is not None}
    assert {key: pool.generations()[block] for key, block in found.items()} == {
        key: before[key] for key in (3, 4, 5)
    }


def test_a_spare_loads_the_model_if_it_has_room_and_otherwise_only_fetches_it():
    s = Script("a", kv_mirror="auto")
    s.join("big")
    s.join("small", s.memory_for(blocks=0, layers=range(4)))
    assert s.said() == ["warm big and load", "warm small"]


def test_a_spare_leaves_a_shared_device_to_the_plan_that_counts_on_it():
    s = Script(kv_mirror="auto", max_context=64)
    for name in "ab":
        s.join(name, 3 * s.memory_for(blocks=0), shared_memory="x")
        s.answer()
    assert s.said()[-1] == "warm b"


def test_a_plan_goes_on_without_blocks_that_take_longer_than_to_compute_them():
    s = Script("a")
    s.submit(prompt=100)
    s.compute()
    s.join("b", ROOMY)
    s.leave("a", insist=False)
    s.answer(kinds=["prepare"])
    s.control.assigned(s.workers["b"], 2, s.control.plans.by_epoch[2].blocks)
    s.wait(1)
    assert (s.serving(), s.control.plans.by_epoch[2].phase) == (["a"], Phase.COPYING)
    s.wait(1)
    assert s.control.plans.by_epoch[2].phase is Phase.RESTORING


def faulty_runs(count=400):
    """A tight cache, whose blocks are reused all the time, with copies on their way."""
    for seed in range(count):
        settings = Settings(blocks=8, spares=1, kv_mirror=True, auto_stages=seed % 2 == 0)
        Simulation(seed, 2, faults=4, settings=settings, on_wire=False).run()


def test_its_schedules_reuse_blocks_while_their_copy_is_under_way(monkeypatch):
    pools, retired = [], []
    start, write = BlockPool.__init__, Arrival.write

    def watched(self, piece):
        standing = np.concatenate([pool.generations() for pool in pools])
        retired.append(not np.isin(self.fetch.generations[piece.places], standing).all())
        write(self, piece)

    monkeypatch.setattr(BlockPool, "__init__", lambda self, n: pools.append(self) or start(self, n))
    monkeypatch.setattr(Arrival, "write", watched)
    faulty_runs(5)
    assert any(retired)


def test_it_catches_copies_that_name_no_generation(monkeypatch):
    def by_id(self, block, key):
        monkeypatch.setattr(blocks, "_GENERATIONS", itertools.repeat(1 + block))
        publish(self, block, key)

    publish = BlockPool.publish
    monkeypatch.setattr(BlockPool, "publish", by_id)
    with pytest.raises(AssertionError, match=r"stale block|wrong"):
        faulty_runs()


def test_it_catches_a_coordinator_that_takes_a_copy_for_granted(monkeypatch):
    monkeypatch.setattr(BlockPool, "keep_only", lambda *_: None)
    with pytest.raises(AssertionError, match=r"stale block|never written"):
        faulty_runs()

"""KV blocks outlive a plan, between real daemons under a token and TLS."""

import random

import pytest

from ftcluster.spec import BLOCK_TOKENS
from tests.support.certificates import self_signed
from tests.support.checkpoints import tiny_checkpoint
from tests.support.cluster import Cluster, request
from tests.support.faulty_worker import Faults
from tests.support.streams import LiveStreams, together

STREAMS, PROMPT, NEW = 4, 150, 40


def requests(seed):
    rng, sampling = random.Random(seed), {"temperature": 1, "seed": seed}
    prompts = [rng.choices(range(500), k=PROMPT) for _ in range(STREAMS)]
    return [{"prompt": each, "max_new_tokens": NEW, "sampling": sampling} for each in prompts]


def is_mirrored(status):
    return status.kv_blocks_mirrored == status.kv_blocks_full


class Scene:
    def __init__(self, cluster, names):
        self.cluster, self._seeds = cluster, iter(range(100))
        self.faults = {name: Faults(cluster, name) for name in names}
        self._counters = cluster.wait_until(lambda s: s.ready and len(s.workers) == len(names))

    def survive(self, disturb, witness):
        """Return the tokens that were computed again, as a worker that stays has counted them."""
        cluster, sent, before = self.cluster, requests(next(self._seeds)), self._counters
        for faults in self.faults.values():
            faults.arm("slow")
        streams = LiveStreams(cluster, sent)
        disturb()
        assert cluster.wait_until(lambda s: s.ready and s.epoch > before.epoch).running
        for faults in self.faults.values():
            faults.clear()
        outputs = streams.finish()

        again = request(sent[0]["prompt"], max_new_tokens=1)
        usage = cluster.inference.Generate(again, metadata=cluster.metadata).usage
        assert usage.cached_tokens == PROMPT // BLOCK_TOKENS * BLOCK_TOKENS
        # A prompt that is scored takes nothing from the cache.
        assert outputs == together(cluster, [each | {"prompt_logprobs": True} for each in sent])

        after = self._counters = cluster.counters()
        old, new = ({w.name: w.tokens_computed for w in s.workers} for s in (before, after))
        needed = 2 * STREAMS * (PROMPT + NEW - 1) + PROMPT % BLOCK_TOKENS
        extra = new[witness] - old[witness] - needed
        reported = after.tokens_recomputed - before.tokens_recomputed
        assert extra == pytest.approx(reported, abs=2 * STREAMS)  # the rows that were in flight
        return extra

    def kill_when_mirrored(self, name):
        self.cluster.wait_until(is_mirrored)
        self.cluster.workers[name].kill()


def test_a_kill_a_drain_and_a_join_keep_the_blocks_and_the_prefix_cache(tmp_path, tiny_llama):
    locks = {"cluster_token": "cluster-token-0e1d", "tls": self_signed(tmp_path)}
    settings = {
        "stages": 2,
        "speculation": False,
        "failure_timeout_s": 120,
        "env": {"FT_STREAM_WEIGHTS": "1"},
    }
    with Cluster(tmp_path, tiny_llama, wait=False, **locks, **settings) as cluster:
        scene = Scene(cluster, "abc")
        status = cluster.wait_until(lambda s: all(w.load_progress == 1 for w in s.workers))
        first, last, spare = status.workers
        whole = (tiny_llama / "model.safetensors").stat().st_size
        assert spare.weight_bytes_received > 0.98 * whole

        def join():
            scene.faults[last.name].arm("hold")  # or the streams could end before it has started
            scene.faults["d"] = Faults(cluster, "d")
            cluster.wait_until(lambda status: len(status.workers) == 2)
            (scene.faults[last.name].folder / "hold").unlink()

        changes = [
            (lambda: scene.kill_when_mirrored(first.name), 2 * BLOCK_TOKENS),
            (lambda: cluster.drain(spare.name), BLOCK_TOKENS),
            (join, BLOCK_TOKENS),
        ]
        for change, most in changes:
            assert scene.survive(change, witness=last.name) < STREAMS * most
        assert not any(worker.mirror_bytes for worker in cluster.status().workers)


@pytest.mark.slow
def test_ranks_with_latent_attention_mirror_each_other(tmp_path):
    model = tiny_checkpoint("deepseek_v3", tmp_path / "model")
    settings = {"stages": 2, "tensor_parallel": 2, "kv_mirror": True, "speculation": False}
    with Cluster(tmp_path, model, wait=False, **settings) as cluster:
        scene = Scene(cluster, "abcd")
        witness, _, _, victim = (worker.name for worker in cluster.stages())
        extra = scene.survive(lambda: scene.kill_when_mirrored(victim), witness)
        assert extra < STREAMS * 2 * BLOCK_TOKENS

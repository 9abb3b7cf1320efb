"""Tensor parallelism: two stages of two ranks, on Gloo."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import Thread

import pytest
import torch

from ftcluster.network import Address
from ftcluster.shards import Role
from ftworker.ranks import GlooGroup, RanksLost, host_rendezvous
from tests.support.checkpoints import reference_greedy, tiny_checkpoint
from tests.support.cluster import Cluster, wait_for
from tests.support.faulty_worker import Faults
from tests.support.streams import LiveStreams, together, transcript, varied_requests

REQUESTS = varied_requests(new_tokens=40)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, tiny_llama):
    settings = {"stages": 2, "tensor_parallel": 2, "failure_timeout_s": 3}
    folder, streamed = tmp_path_factory.mktemp("ranks"), {"FT_STREAM_WEIGHTS": "1"}
    with Cluster(folder, tiny_llama, wait=False, env=streamed, **settings) as cluster:
        cluster.faults = {name: Faults(cluster, name) for name in "abcd"}
        cluster.wait_ready()
        yield cluster


def slow_down(cluster):
    for faults in cluster.faults.values():
        faults.arm("slow")


def speed_up(cluster):
    for faults in cluster.faults.values():
        faults.clear()


def test_each_rank_fetches_only_its_share(cluster, tiny_llama):
    workers = cluster.wait_until(lambda s: all(w.load_progress == 1 for w in s.workers)).workers
    assert [(w.stage, w.rank) for w in workers] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    whole = (tiny_llama / "model.safetensors").stat().st_size
    assert 0.98 * whole < sum(w.weight_bytes_received for w in workers) < 1.01 * whole


@pytest.mark.parametrize("family", ["gpt2", "bloom", "llama"])
def test_it_matches_transformers(cluster, tmp_path, family):
    model, prompt = tiny_checkpoint(family, tmp_path), [(13 * n) % 500 for n in range(90)]
    cluster.restart_coordinator(model=model)
    ids, logprobs = reference_greedy(model, prompt, 20)
    output = cluster.generate(prompt, max_new_tokens=20)
    assert list(output.token_ids) == ids
    assert [token.logprob for token in output.logprobs] == pytest.approx(logprobs, abs=1e-3)


def test_the_sum_of_three_ranks_has_the_same_bits_in_any_batch():
    store, shares = host_rendezvous("127.0.0.1"), torch.randn(3, 7, 512)

    def sums(rank):
        group = GlooGroup(Role(range(1), rank, 3), torch.device("cpu"))
        group.connect(Address("127.0.0.1", store.port), "127.0.0.1", epoch=1)
        return group, group.reduce(shares[rank].clone()), group.reduce(shares[rank, -1:].clone())

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(sums, range(3)))
    for group, batched, alone in results:
        group.close()
        assert torch.equal(batched, shares[0] + shares[1] + shares[2])
        assert torch.equal(alone, batched[-1:])


def test_closing_never_waits_for_a_rank_that_is_frozen_in_a_sum():
    store = host_rendezvous("127.0.0.1")
    groups = [GlooGroup(Role(range(1), rank, 2), torch.device("cpu")) for rank in range(2)]
    address = Address("127.0.0.1", store.port)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda group: group.connect(address, "127.0.0.1", epoch=1), groups))

    def wait_in_a_sum():
        with suppress(RanksLost):
            groups[0].reduce(torch.zeros(4))

    def close_last():
        held = groups[0]._backend  # as any thread may, for a moment
        groups[0].close()
        summing.join()
        time.sleep(0.2)  # for every other holder to let go, if it ever does
        del held

    summing, closing = (Thread(target=each, daemon=True) for each in (wait_in_a_sum, close_last))
    summing.start()
    wait_for(lambda: groups[0].waiting)
    closing.start()
    closing.join(20)
    is_stuck = closing.is_alive()
    groups[1].close()
    assert not is_stuck


def test_stops_and_cancels_under_load_hang_no_rank_and_the_ranks_agree(cluster):
    expected = together(cluster, REQUESTS)
    before = cluster.counters().workers
    slow_down(cluster)
    streams = [cluster.stream(**request) for request in REQUESTS]
    ending = {"end_ids": range(0, 500, 4)}
    for length in range(3, 900, 90):
        doomed = cluster.stream(list(range(500))[:length], max_new_tokens=900)
        assert cluster.generate([length % 500], max_new_tokens=900, stopping=ending).finish_reason
        doomed.cancel()
        if length > 200:
            speed_up(cluster)
    assert [transcript(stream) for stream in streams] == expected
    cluster.wait_clean()

    def agree(status):
        done = [
            now.tokens_computed - then.tokens_computed
            for now, then in zip(status.workers, before, strict=True)
        ]
        return done[0] == done[1] and done[2] == done[3]

    assert cluster.wait_until(agree).failovers == 0


@pytest.mark.parametrize(
    ("place", "number"),
    [
        (1, signal.SIGKILL),
        pytest.param(2, signal.SIGKILL, marks=pytest.mark.slow),
        pytest.param(3, signal.SIGSTOP, marks=pytest.mark.slow),
        pytest.param(0, signal.SIGSTOP, marks=pytest.mark.slow),
    ],
)
def test_the_streams_of_a_lost_rank_finish(cluster, place, number):
    before = cluster.wait_ready(stages=2)
    expected, name = together(cluster, REQUESTS), before.workers[place].name
    slow_down(cluster)
    streams = LiveStreams(cluster, REQUESTS)
    cluster.workers[name].send_signal(number)
    speed_up(cluster)
    assert streams.finish() == expected
    assert cluster.wait_clean().failovers > before.failovers
    cluster.faults[name] = Faults(cluster, name)

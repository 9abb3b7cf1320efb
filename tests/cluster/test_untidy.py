"""Workers that hang, crawl or all leave at once, on real processes."""

import signal
import time
from contextlib import closing

import pytest

from ftcluster.v1.admin_pb2 import WORKER_STATE_SERVING as SERVING
from tests.cluster.soak import soak
from tests.support.checkpoints import tiny_checkpoint
from tests.support.cluster import Cluster, wait_for
from tests.support.faulty_worker import Faults
from tests.support.slow_link import SlowLink
from tests.support.streams import LiveStreams, together, transcript, varied_requests

pytestmark = pytest.mark.slow

REQUESTS = varied_requests(count=4)


def events(status):
    return "\n".join(event.text for event in status.events)


@pytest.mark.parametrize(("phase", "task"), [("fetch", "fetching"), ("load", "loading")])
def test_a_spare_replaces_a_worker_that_hangs_with_a_heartbeat(tmp_path, tiny_llama, phase, task):
    with Cluster(tmp_path, tiny_llama, stages=1, wait=False, failure_timeout_s=1) as cluster:
        Faults(cluster, "hangs", armed=[f"hang-{phase}"])
        cluster.wait_until(lambda status: status.reason == "loading the model on hangs")
        cluster.start_worker("spare")
        status = cluster.wait_ready()
        assert status.workers[0].name == "spare"
        assert f"lost hangs: it made no progress in {task}" in events(status)
        if phase == "load":  # its compute thread is lost for good, so its supervisor must act
            assert cluster.workers["hangs"].wait() == 1
        else:
            cluster.wait_until(lambda status: status.workers[-1].quarantine_s > 0)


def test_a_link_of_4_mbit_is_slow_and_whole(tmp_path):
    sizes = {"hidden_size": 1024, "head_dim": 8, "intermediate_size": 16, "num_hidden_layers": 2}
    model, prompt = tiny_checkpoint("llama", tmp_path / "model", **sizes), list(range(500)) * 2
    stages = [{"workers": [name], "layers": 1} for name in "ab"]
    settings = {"stages": stages, "failure_timeout_s": 1, "prefix_cache": False}
    with Cluster(tmp_path, model, wait=False, **settings) as cluster, closing(SlowLink()) as link:
        cluster.start_worker("a")
        cluster.start_worker("b", *link.flags)
        before = cluster.wait_ready()
        expected = cluster.generate(prompt, max_new_tokens=3)
        link.bits_per_s = 4e6  # 8 s for this prompt
        assert cluster.generate(prompt, max_new_tokens=3) == expected
        assert cluster.status().epoch == before.epoch


def test_a_coordinator_that_was_paused_for_20_s_has_no_failover(tmp_path, tiny_llama):
    with Cluster(tmp_path, tiny_llama, stages=2, wait=False) as cluster:
        faults = [Faults(cluster, name) for name in "ab"]
        before = cluster.wait_ready()
        expected = together(cluster, REQUESTS)
        faults[0].arm("slow")
        streams = LiveStreams(cluster, REQUESTS)
        cluster.coordinator.send_signal(signal.SIGSTOP)
        time.sleep(20)
        cluster.coordinator.send_signal(signal.SIGCONT)
        faults[0].clear()
        assert streams.finish() == expected
        after = cluster.status()
        assert (after.epoch, after.failovers) == (before.epoch, 0)


def test_all_that_was_accepted_ends_when_every_worker_gets_sigterm(tmp_path, tiny_llama):
    requests = [request | {"n": 3} for request in REQUESTS]
    with Cluster(tmp_path, tiny_llama, stages=2, wait=False, kv_cache_tokens=512) as cluster:
        faults = [Faults(cluster, name) for name in "ab"]
        cluster.wait_ready()
        expected = together(cluster, requests)
        faults[1].arm("slow")
        streams = [cluster.stream(**request) for request in requests]
        cluster.wait_until(lambda status: status.running and status.queued >= len(requests))
        cluster.workers["a"].terminate()
        cluster.wait_until(
            lambda status: "a" not in [w.name for w in status.workers if w.state == SERVING]
        )
        cluster.workers["b"].terminate()
        wait_for(lambda: not any(w.state == SERVING for w in cluster.status().workers))
        faults[1].clear()
        assert [transcript(stream) for stream in streams] == expected
        assert [process.wait() for process in cluster.workers.values()] == [0, 0]


def test_a_short_soak(tmp_path, tiny_llama):
    outcome = soak(tmp_path, tiny_llama, faults=17)
    assert outcome.streams > 16 and not outcome.wrong

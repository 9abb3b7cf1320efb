"""Two pipelines under one queue."""

import pytest

from tests.support.cluster import Cluster
from tests.support.faulty_worker import Faults
from tests.support.streams import LiveStreams, alone, together, varied_requests

REQUESTS = varied_requests()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, tiny_llama):
    folder = tmp_path_factory.mktemp("replicas")
    with Cluster(folder, tiny_llama, replicas=2, wait=False) as cluster:
        cluster.faults = [Faults(cluster, name) for name in "ab"]
        cluster.wait_until(lambda status: [r.ready for r in status.replicas] == [True, True])
        yield cluster


def test_a_conversation_stays_with_its_cached_prefix(cluster):
    histories = [[first] * 64 for first in range(4)]
    for turn in range(4):
        for history in histories:
            (last,) = list(cluster.stream(history, max_new_tokens=1))
            assert last.usage.cached_tokens == (len(history) - 32 if turn else 0)
            history += range(32)
    assert all(worker.tokens_computed for worker in cluster.counters().workers)


def test_both_serve_and_killing_one_changes_no_stream(cluster):
    expected = alone(cluster, REQUESTS[:4]) + together(cluster, REQUESTS[4:])
    for faults in cluster.faults:
        faults.arm("slow")
    streams = LiveStreams(cluster, REQUESTS)
    before = cluster.status()
    assert [(worker.replica, worker.stage) for worker in before.workers] == [(0, 0), (1, 0)]
    assert min(replica.running for replica in before.replicas) >= 3
    cluster.workers[before.workers[0].name].kill()
    after = cluster.wait_until(lambda status: status.failovers)
    assert after.ready and [r.epoch for r in after.replicas] == [before.replicas[1].epoch]
    for faults in cluster.faults:
        faults.clear()
    assert streams.finish() == expected

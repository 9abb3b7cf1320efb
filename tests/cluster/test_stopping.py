"""An early stop never hangs and never wastes. The stages' own counters are the evidence."""

import grpc
import pytest

from ftcluster.v1.inference_pb2 import FINISH_REASON_END_ID
from tests.support.checkpoints import reference_greedy
from tests.support.cluster import Cluster
from tests.support.faulty_worker import Faults

LAYERS = {"first": 1, "middle": 2, "last": 1}
LONG = [(11 * n) % 500 for n in range(1500)]


class Watched:
    """A cluster, and its stages' counters since the last `settle`."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.faults = {name: Faults(cluster, name, armed=["feeble"]) for name in LAYERS}
        self._start = cluster.wait_ready().workers

    def since(self, counter, status):
        pairs = zip(status.workers, self._start, strict=True)
        return [getattr(now, counter) - getattr(then, counter) for now, then in pairs]

    def settle(self, stops):
        """Wait until every stage has had this many Stops, and all is clean. Return the counters."""
        for faults in self.faults.values():
            faults.clear()
        # Counters lag. Once a later request's Stop is reported, so is all that came before.
        self.cluster.generate([1], max_new_tokens=1)
        self.cluster.wait_until(lambda s: min(self.since("stops_received", s)) > stops)
        status = self.cluster.wait_clean()
        assert self.since("stops_received", status) == [stops + 1] * len(LAYERS)
        computed = [count - 1 for count in self.since("tokens_computed", status)]
        skipped, self._start = self.since("rows_skipped", status), status.workers
        return computed, skipped


@pytest.fixture(scope="module")
def watched(tmp_path_factory, tiny_llama):
    settings = {
        "stages": [{"workers": [name], "layers": count} for name, count in LAYERS.items()],
        "prefix_cache": False,
        "speculation": False,
        "max_running": 1,
        "failure_timeout_s": 300,
    }
    with Cluster(tmp_path_factory.mktemp("stop"), tiny_llama, wait=False, **settings) as cluster:
        yield Watched(cluster)


@pytest.mark.parametrize("possible", [900, 2000])
def test_an_end_id_at_token_5_costs_each_stage_the_prompt_and_4_positions(
    watched, tiny_llama, possible
):
    prompt = [5, 80, 213, 44, 9, 301, 17]
    expected, _ = reference_greedy(tiny_llama, prompt, 5)
    assert expected[4] not in expected[:4]
    stopping = {"end_ids": expected[4:], "ignore_eos": True}
    output = watched.cluster.generate(prompt, max_new_tokens=possible, stopping=stopping)
    assert (list(output.token_ids), output.finish_reason) == (expected, FINISH_REASON_END_ID)
    assert watched.settle(stops=1)[0] == [len(prompt) + 4] * 3


def test_cancelling_a_long_prompt_skips_its_queued_chunks_on_the_later_stages(watched):
    cluster = watched.cluster
    watched.faults["middle"].arm("hold")
    stream = cluster.stream(LONG, max_new_tokens=100)
    cluster.wait_until(lambda s: watched.since("steps", s)[0] >= 3 and s.workers[1].live_sequences)
    stream.cancel()
    cluster.wait_until(lambda status: min(watched.since("stops_received", status)) == 1)
    (first, middle, last), skipped = watched.settle(stops=1)
    assert 0 == last < middle < first < len(LONG)  # the middle stage was inside one chunk
    assert skipped[1] >= 2
    assert skipped[2] == 1


def test_cancelling_a_queued_request_reaches_no_stage(watched):
    cluster = watched.cluster
    watched.faults["first"].arm("hold")
    running = cluster.stream([1, 2, 3], max_new_tokens=2)
    cluster.wait_until(lambda status: status.running == 1)
    queued = cluster.stream(LONG, max_new_tokens=100)
    cluster.wait_until(lambda status: status.queued == 1)
    queued.cancel()
    cluster.wait_until(lambda status: status.queued == 0)
    watched.faults["first"].clear()
    assert sum(len(response.outputs[0].token_ids) for response in running) == 2
    assert watched.settle(stops=1)[0] == [4] * 3


def test_the_result_of_a_sequence_cancelled_twice_while_decoding_is_ignored(watched):
    cluster = watched.cluster
    watched.faults["last"].arm("slow")
    stream = cluster.stream([1, 2, 3], max_new_tokens=2000)
    next(stream)
    watched.faults["last"].arm("hold")
    stream.cancel()
    stream.cancel()
    generated = cluster.wait_until(lambda status: status.running == 0).tokens_generated
    computed, _ = watched.settle(stops=1)
    assert max(computed) < 2000
    assert cluster.status().tokens_generated == generated + 1  # the one of `settle`


def test_cancelling_after_the_end_sends_no_second_stop(watched):
    stream = watched.cluster.stream([1, 2, 3], max_new_tokens=1)
    assert next(stream).outputs[0].finish_reason
    stream.cancel()
    assert watched.settle(stops=1)[0] == [3] * 3


def test_a_deadline_stops_the_work(watched):
    watched.faults["middle"].arm("slow")
    with pytest.raises(grpc.RpcError) as raised:
        list(watched.cluster.stream([1, 2, 3], max_new_tokens=2000, timeout=2))
    assert raised.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    watched.cluster.wait_until(lambda status: status.running == 0)
    assert max(watched.settle(stops=1)[0]) < 2000

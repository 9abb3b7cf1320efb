"""Quantised weights keep the cluster's promises, and travel as they are stored."""

import numpy as np
import pytest

from ftcluster.v1.inference_pb2 import GenerateRequest
from tests.support.cluster import Cluster, request
from tests.support.faulty_worker import Faults
from tests.support.gguf_files import EVERY_TYPE, wide_checkpoint, write_gguf
from tests.support.quantised import write_quantised
from tests.support.streams import LiveStreams, alone, together, varied_requests

REQUESTS = [
    *varied_requests(count=7, new_tokens=40),
    {"prompt": [1, 2, 3] * 30, "max_new_tokens": 40},
]
PLAIN = {"prefix_cache": False, "speculation": False}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    plain = wide_checkpoint("llama", folder / "plain", layers=4)
    return {
        "int4": {"model": plain, "quantization": "int4"},
        "gguf": {"model": write_gguf(plain, folder / "mixed.gguf", EVERY_TYPE)},
        "short blocks": {"model": write_gguf(plain, folder / "short.gguf", ["Q5_0", "Q8_0"])},
        "gptq": {"model": write_quantised(plain, folder / "gptq", "gptq-activation-order")},
    }


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, models):
    folder, streaming = tmp_path_factory.mktemp("cluster"), {"FT_STREAM_WEIGHTS": "1"}
    with Cluster(folder, **models["gguf"], stages=2, env=streaming, wait=False) as cluster:
        cluster.faults = {name: Faults(cluster, name) for name in "abc"}
        cluster.wait_ready()
        yield cluster


def serve(cluster, model, **settings):
    usual = {"quantization": "none", "tensor_parallel": 1, "stages": 1}
    cluster.restart_coordinator(**usual | PLAIN | model | settings)
    cluster.wait_until(lambda status: len(status.workers) == 3)


def test_two_workers_are_sent_a_gguf_files_own_bytes_and_answer_a_chat(cluster, models):
    size = models["gguf"]["model"].stat().st_size
    stages = [worker for worker in cluster.counters().workers if worker.HasField("stage")]
    assert 0.97 * size < sum(worker.weight_bytes_received for worker in stages) < size
    assert 0.97 * size < sum(worker.weight_bytes for worker in stages) < 1.05 * size
    chat = {"messages": [{"role": "user", "content": "hi"}]}
    answer = cluster.inference.Generate(GenerateRequest(chat=chat, max_new_tokens=5))
    assert answer.outputs[0].text


@pytest.mark.parametrize(
    "name",
    [
        "gguf",
        pytest.param("gptq", marks=pytest.mark.slow),
        pytest.param("int4", marks=pytest.mark.slow),
    ],
)
def test_split_batch_cache_and_failover_change_no_bit(cluster, models, name):
    serve(cluster, models[name])
    expected = alone(cluster, REQUESTS)
    assert together(cluster, REQUESTS) == expected

    serve(cluster, models[name], stages=2, prefix_cache=True, speculation=True)
    assert together(cluster, REQUESTS) == expected
    assert cluster.inference.Generate(request(**REQUESTS[-1])).usage.cached_tokens == 80
    assert alone(cluster, REQUESTS) == expected

    victim = cluster.stages()[1].name
    cluster.faults[victim].arm("slow")
    streams = LiveStreams(cluster, REQUESTS)
    cluster.workers[victim].end()
    assert streams.finish() == expected
    assert cluster.status().failovers == 1
    cluster.faults[victim] = Faults(cluster, victim)


@pytest.mark.parametrize("name", ["short blocks", "gptq"])
def test_tensor_parallelism_gives_the_same_scores_but_for_rounding(cluster, models, name):
    def scores(ranks):
        serve(cluster, models[name], tensor_parallel=ranks)
        assert len(cluster.stages()) == ranks
        asked = request(REQUESTS[0]["prompt"], max_new_tokens=0, prompt_logprobs=True)
        return np.array(
            [each.logprob for each in cluster.inference.Generate(asked).prompt_logprobs]
        )

    whole = scores(1)
    assert np.std(scores(2) - whole) < 0.12 * np.std(whole)

"""Real models say what transformers says, and the cluster is invisible in what they say."""

import pytest

from ftcluster.v1.inference_pb2 import TokenizeRequest
from tests.support.checkpoints import reference_greedy
from tests.support.cluster import Cluster, request
from tests.support.streams import alone, together, varied_requests

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORY = "The lighthouse keeper climbed the stairs every evening, and one night in March she found"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, tiny_llama):
    with Cluster(tmp_path_factory.mktemp("outputs"), tiny_llama, workers=3) as cluster:
        yield cluster


@pytest.mark.parametrize("model", ["openai-community/gpt2", "distilbert/distilgpt2", SMOL])
def test_float32_gives_the_greedy_tokens_of_transformers(cluster, model):
    cluster.restart_coordinator(model=model, dtype="float32", stages=2)
    for text in ("Once", STORY * 5):
        ids = list(cluster.inference.Tokenize(TokenizeRequest(text=text)).ids)
        expected_ids, expected_logprobs = reference_greedy(model, ids, 24)
        output = cluster.generate(text, max_new_tokens=24)
        assert list(output.token_ids) == expected_ids
        assert [t.logprob for t in output.logprobs] == pytest.approx(expected_logprobs, abs=1e-3)


@pytest.mark.parametrize("dtype", [pytest.param("float32", marks=pytest.mark.slow), "bfloat16"])
def test_split_batch_cache_and_speculation_change_no_bit(cluster, dtype):
    requests = varied_requests(count=4, new_tokens=12, vocabulary=40_000)
    requests.append({"prompt": STORY * 9, "max_new_tokens": 24})  # chunked, and easy to draft
    plain = {"prefix_cache": False, "speculation": False}
    cluster.restart_coordinator(model=SMOL, dtype=dtype, stages=1, **plain)
    expected = alone(cluster, requests)
    assert together(cluster, requests) == expected
    for stages in (2, 3):
        cluster.restart_coordinator(stages=stages, prefix_cache=True, speculation=True)
        assert len(cluster.stages()) == stages
        assert together(cluster, requests) == expected
        assert alone(cluster, requests) == expected


@pytest.mark.slow
def test_a_full_cache_makes_requests_queue_and_yield_but_changes_no_output(cluster, tiny_llama):
    requests = varied_requests(new_tokens=100)
    cluster.restart_coordinator(model=tiny_llama, stages=3, prefix_cache=False, speculation=False)
    expected = together(cluster, requests)
    before = cluster.counters().workers[0]
    cluster.restart_coordinator(kv_cache_tokens=320)
    assert together(cluster, requests) == expected
    after = cluster.counters().workers[0]
    assert after.stops_received - before.stops_received > len(requests), "nothing was preempted"


def test_a_repeated_prefix_is_not_computed_again(cluster, tiny_llama):
    cluster.restart_coordinator(model=tiny_llama, kv_cache_tokens=4096, prefix_cache=True)
    prefix = [(7 * n) % 500 for n in range(160)]
    first = cluster.inference.Generate(request([*prefix, 1], max_new_tokens=1))
    second = cluster.inference.Generate(request([*prefix, 2, 3], max_new_tokens=1))
    whole = cluster.inference.Generate(request(prefix, max_new_tokens=1))
    assert [r.usage.cached_tokens for r in (first, second, whole)] == [0, 160, 144]
    assert cluster.wait_clean().kv_blocks_used == 0

"""Experts, latents, shared caches and recurrent states keep the cluster's promises."""

import pytest
import torch
import transformers

from ftcluster.v1.inference_pb2 import GenerateRequest
from tests.checkpoints.support import tiny_variant
from tests.support.checkpoints import reference_greedy, reference_scores
from tests.support.cluster import Cluster, request
from tests.support.faulty_worker import Faults
from tests.support.gguf_files import EVERY_TYPE, wide_checkpoint, write_gguf
from tests.support.streams import LiveStreams, alone, together, varied_requests

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
REQUESTS = [
    *varied_requests(count=7, new_tokens=45),  # some outgrow longrope's 128 tokens
    {"prompt": [1, 2, 3] * 40, "max_new_tokens": 40},
]
PLAIN = {"prefix_cache": False, "speculation": False, "stages": 1, "tensor_parallel": 1}
QUICK = ["qwen3_5_moe_text"]
SLOW = [
    "deepseek_v3",
    "deepseek_v3.gguf",
    "gemma3_text",
    "gemma4_text-experts",
    "gemma4_text-shared-cache",
    "glm4_moe",
    "gpt_oss",
    "granitemoe",
    "ministral3",
    "mixtral",
    "phi3-longrope",
    "qwen3_5_text.gguf",
    "qwen3_moe",
]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, tiny_llama):
    folder, streaming = tmp_path_factory.mktemp("cluster"), {"FT_STREAM_WEIGHTS": "1"}
    with Cluster(folder, tiny_llama, stages=2, env=streaming, wait=False) as cluster:
        cluster.faults = {name: Faults(cluster, name) for name in "abc"}
        cluster.wait_ready()
        yield cluster


def serve(cluster, model, **settings):
    cluster.restart_coordinator(**PLAIN | {"model": model} | settings)
    cluster.wait_until(lambda status: len(status.workers) == 3)


def assert_greedy_is_transformers(cluster, model, prompt, count):
    ids, logprobs = reference_greedy(model, prompt, count)
    output = cluster.generate(prompt, max_new_tokens=count)
    assert list(output.token_ids) == ids
    assert [token.logprob for token in output.logprobs] == pytest.approx(logprobs, abs=1e-3)


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(n, marks=pytest.mark.slow) for n in SLOW)])
def test_split_batch_cache_and_failover_change_no_bit(cluster, tmp_path, name):
    if name.endswith(".gguf"):
        folder = wide_checkpoint(name.removesuffix(".gguf"), tmp_path / "plain")
        model = write_gguf(folder, tmp_path / name, EVERY_TYPE)
    else:
        model = tiny_variant(name, tmp_path)
    serve(cluster, model)
    expected = alone(cluster, REQUESTS)

    serve(cluster, model, stages=2, prefix_cache=True, speculation=True)
    assert together(cluster, REQUESTS) == expected
    victim = cluster.stages()[1].name
    cluster.faults[victim].arm("slow")
    streams = LiveStreams(cluster, REQUESTS)
    cluster.workers[victim].end()
    assert streams.finish() == expected
    assert cluster.status().failovers == 1
    cluster.faults[victim] = Faults(cluster, victim)


def test_beams_copy_their_recurrent_states_also_across_ranks(cluster, tmp_path):
    model, prompt = tiny_variant("qwen3_5_moe_text", tmp_path), REQUESTS[0]["prompt"]
    serve(cluster, model, tensor_parallel=2, prefix_cache=True)
    assert "without the prefix cache and speculation" in cluster.coordinator.log
    assert_greedy_is_transformers(cluster, model, prompt, 12)

    network = transformers.AutoModelForCausalLM.from_pretrained(
        model, experts_implementation="eager"
    )
    beams = network.generate(
        torch.tensor([prompt]),
        num_beams=4,
        num_return_sequences=4,
        max_new_tokens=10,
        eos_token_id=None,
    )
    answer = cluster.inference.Generate(request(prompt, max_new_tokens=10, beam_width=4, n=4))
    assert [list(each.token_ids) for each in answer.outputs] == beams[:, len(prompt) :].tolist()


def test_each_token_past_longropes_original_length_follows_a_whole_pass(cluster, tmp_path):
    model, prompt = tiny_variant("phi3-longrope", tmp_path), [(13 * n) % 500 for n in range(125)]
    serve(cluster, model, stages=2, prefix_cache=True, speculation=True)
    for token in cluster.generate(prompt, max_new_tokens=7).logprobs:
        ids, logprobs = reference_greedy(model, prompt, 1)
        assert (token.id, token.logprob) == (ids[0], pytest.approx(logprobs[0], abs=1e-3))
        prompt.append(token.id)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_published_mixture_matches_transformers_and_chats_on_two_workers(tmp_path):
    chat = {"messages": [{"role": "user", "content": "What is the capital of France?"}]}
    requests = varied_requests(count=6, new_tokens=12)
    with Cluster(tmp_path, GRANITE, workers=2, stages=2, dtype="float32") as cluster:
        answer = cluster.inference.Generate(GenerateRequest(chat=chat, max_new_tokens=20))
        assert "Paris" in answer.outputs[0].text
        prompt = transformers.AutoTokenizer.from_pretrained(GRANITE).encode(answer.outputs[0].text)
        scored = cluster.inference.Generate(request(prompt, max_new_tokens=0, prompt_logprobs=True))
        scores = [token.logprob for token in scored.prompt_logprobs]
        assert scores == pytest.approx(reference_scores(GRANITE, prompt), abs=1e-3)

        cluster.restart_coordinator(dtype="auto")
        expected = together(cluster, requests)
        cluster.restart_coordinator(**PLAIN)
        assert alone(cluster, requests) == expected

"""A draft model saves steps, and changes no bit of any output."""

import json
import subprocess
from urllib.request import urlopen

import pytest

from ftcluster.errors import UserError
from ftcoord.config import Config
from ftcoord.plan import describe_plan
from tests.support.checkpoints import VOCAB_SIZE, open_model, tiny_checkpoint
from tests.support.cluster import BIN, Cluster
from tests.support.streams import LiveStreams, alone, together, varied_requests

SMOL = "HuggingFaceTB/SmolLM2-{}-Instruct"
PENALISED = {"temperature": 1, "seed": 3, "frequency_penalty": 0.5, "repetition_penalty": 1.2}
REQUESTS = [
    *varied_requests(count=3, new_tokens=60),
    {"prompt": [1, 2], "max_new_tokens": 60, "sampling": PENALISED, "n": 2, "top_logprobs": 2},
    {"prompt": [3], "max_new_tokens": 40, "regex": "([a-z]+ ){90}", "stopping": {}},
]


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """A model, and as its draft its first two layers, which make up most of its output."""
    folder = tmp_path_factory.mktemp("twins")
    model = tiny_checkpoint("llama", folder / "model", num_hidden_layers=24)
    return model, shorten(model, folder / "draft")


def shorten(model, draft):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    whole = AutoModelForCausalLM.from_pretrained(model)
    for layer in whole.model.layers[2:]:
        layer.self_attn.o_proj.weight.data *= 0.02
        layer.mlp.down_proj.weight.data *= 0.02
    whole.save_pretrained(model)
    short = AutoModelForCausalLM.from_pretrained(model, num_hidden_layers=2)
    short.resize_token_embeddings(VOCAB_SIZE + 64, mean_resizing=False)  # as families pad it
    short.save_pretrained(draft)
    AutoTokenizer.from_pretrained(model).save_pretrained(draft)
    return draft


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, twins):
    folder, streamed = tmp_path_factory.mktemp("drafts"), {"FT_STREAM_WEIGHTS": "1"}
    with Cluster(folder, twins[0], workers=2, env=streamed, stages=1, speculation=False) as cluster:
        cluster.expected = alone(cluster, REQUESTS)
        yield cluster


def drafted(cluster):
    workers = cluster.counters().workers
    return sum(w.draft_tokens for w in workers), sum(w.draft_tokens_accepted for w in workers)


@pytest.mark.parametrize("stages", [1, 2])
def test_a_draft_model_changes_no_bit_on_any_split(cluster, twins, stages):
    cluster.restart_coordinator(draft_model=twins[1], speculation=True, stages=stages)
    before = drafted(cluster)
    assert alone(cluster, REQUESTS) == cluster.expected
    assert together(cluster, REQUESTS) == cluster.expected
    checked, accepted = (now - then for now, then in zip(drafted(cluster), before, strict=True))
    assert checked > accepted > 0
    metrics = urlopen(f"{cluster.url}/metrics").read().decode()
    assert "ftcluster_worker_accepted_draft_tokens_total" in metrics


@pytest.mark.slow
def test_drafting_goes_on_under_tensor_parallelism_and_after_a_failover(cluster, twins):
    requests = varied_requests(count=2, new_tokens=200)
    plain = {"draft_model": None, "speculation": False}
    drafting = {"draft_model": twins[1], "speculation": True}
    for split in ({"stages": 1, "tensor_parallel": 2}, {"stages": 2, "tensor_parallel": 1}):
        cluster.restart_coordinator(**split, **plain)
        expected = alone(cluster, requests)
        cluster.restart_coordinator(**drafting)
        assert together(cluster, requests) == expected

    first, last = cluster.stages()
    streams = LiveStreams(cluster, requests)
    cluster.workers[last.name].kill()
    assert streams.finish() == expected
    [survivor] = cluster.counters().workers
    assert survivor.draft_tokens_accepted > first.draft_tokens_accepted


@pytest.mark.slow
def test_a_real_draft_is_mostly_right_about_a_chat(tmp_path):
    asking = {"prompt": "Why is the sky blue? Because", "max_new_tokens": 48}
    requests = [asking, asking | {"sampling": {"temperature": 0.7, "seed": 1}}]
    with Cluster(tmp_path, SMOL.format("360M"), workers=1, speculation=False) as cluster:
        expected = alone(cluster, requests)
        cluster.restart_coordinator(draft_model=SMOL.format("135M"), speculation=True)
        assert alone(cluster, requests) == expected
        bench = [BIN / "ftctl", "--address", cluster.address, "bench", "chat", "--json"]
        figures = json.loads(subprocess.check_output([*bench, "--new-tokens=32", "--requests=2"]))
    assert figures["draft_tokens"] > figures["draft_tokens_accepted"] > figures["draft_tokens"] / 3


def test_a_draft_is_quantised_unless_it_already_is(twins):
    model, draft = twins
    assert open_model(model, draft_model=str(draft)).draft.spec.quantization == "int5"


def test_a_draft_with_another_vocabulary_is_refused(tiny_llama):
    complaint, draft = "draft_model: its vocabulary differs from the", "distilbert/distilgpt2"
    with pytest.raises(UserError, match=complaint):
        open_model(tiny_llama, draft_model=draft)
    with pytest.raises(UserError, match=complaint):
        describe_plan(Config(model=str(tiny_llama), draft_model=draft), [1 << 30], 10**10)


def test_a_recurrent_model_neither_drafts_nor_takes_a_draft(tiny_llama, tmp_path, caplog):
    recurrent = tiny_checkpoint("qwen3_5_text", tmp_path)
    with pytest.raises(UserError, match=r"draft_model: .* no recurrent layers"):
        open_model(tiny_llama, draft_model=str(recurrent))
    assert open_model(recurrent, draft_model=str(tiny_llama)).draft is None
    assert "draft_model is left out" in caplog.text


def test_placement_counts_the_draft_on_the_last_stage():
    def layers_of_the_last(**draft):
        config = Config(model=SMOL.format("360M"), stages=2, max_context=256, **draft)
        plan = describe_plan(config, [600 << 20] * 2, 10**10)
        first, last = plan.splitlines()[3].split()[2].split("-")
        return int(last) - int(first) + 1

    assert layers_of_the_last(draft_model=SMOL.format("135M")) < layers_of_the_last()

"""Checkpoints from the hub or a folder, all the way through real coordinators and workers."""

import shutil
from contextlib import ExitStack

import pytest
import transformers
from safetensors.torch import load_file

from tests.checkpoints.mock_hub import NAME
from tests.checkpoints.support import DATA, PROMPT, assert_close, expected_cases, tiny_variant
from tests.support.checkpoints import TINY_CONFIGS, reference_greedy, tiny_checkpoint
from tests.support.cluster import Cluster, wait_for

pytestmark = pytest.mark.slow

STREAMING = {"FT_STREAM_WEIGHTS": "1"}


def greedy(cluster, prompt, count):
    output = cluster.generate(prompt, max_new_tokens=count)
    return list(output.token_ids), [token.logprob for token in output.logprobs]


class TestThreeWorkers:
    @pytest.fixture(scope="class")
    @staticmethod
    def cluster(tmp_path_factory, tiny_llama):
        folder = tmp_path_factory.mktemp("three")
        with Cluster(folder, tiny_llama, workers=3, env=STREAMING, dtype="float32") as cluster:
            yield cluster

    @pytest.mark.parametrize("family", TINY_CONFIGS)
    def test_a_family_matches_transformers(self, cluster, tmp_path, family):
        cluster.restart_coordinator(model=tiny_variant(family, tmp_path))
        assert len(cluster.stages()) == 3
        assert_close(greedy(cluster, PROMPT, 12), reference_greedy(tmp_path, PROMPT, 12))

    @pytest.mark.parametrize("name", ["chatglm-6b-tiny", "chatglm3-tiny", "gpt2-tiny-ft/2-gpu"])
    def test_a_folder_matches_its_original_code(self, cluster, name):
        cluster.restart_coordinator(model=DATA / name)
        for prompt, expected in expected_cases(name) * 2:  # the second time, with cached prefixes
            assert_close(greedy(cluster, prompt, 16), expected)

    def test_an_overwritten_folder_is_served_anew(self, cluster, llama, tmp_path):
        cluster.restart_coordinator(model=llama)
        other = tiny_checkpoint("llama", tmp_path / "other", seed=1)
        shutil.copyfile(other / "model.safetensors", llama / "model.safetensors")
        cluster.restart_coordinator()
        assert_close(greedy(cluster, PROMPT, 12), reference_greedy(other, PROMPT, 12))


def test_four_coordinators_and_eight_workers_fetch_a_gated_model_once(hub, llama, tmp_path):
    sizes = {name: t.nbytes for name, t in load_file(llama / "model.safetensors").items()}
    model = transformers.AutoModelForCausalLM.from_pretrained(llama)
    model.save_pretrained(folder := tmp_path / "sharded", max_shard_size="400KB")
    shards = [path.name for path in folder.glob("*.safetensors")]
    assert len(shards) == 3
    hub.publish(folder)
    hub.token = "hf_secret"
    hub.stalling = True

    with ExitStack() as stack:
        options = {"stages": 2, "wait": False, "env": hub.env | {"HF_TOKEN": hub.token}}
        clusters = [
            stack.enter_context(Cluster(tmp_path / f"cluster-{n}", NAME, **options))
            for n in range(4)
        ]
        for cluster in clusters:
            for name in ("w0", "w1"):
                cluster.start_worker(name, env=STREAMING | {"HF_TOKEN": ""})

        def contending():
            reasons = [cluster.wait_until(lambda _: True).reason for cluster in clusters]
            return hub.stalled and sum("holds the lock" in r for r in reasons) == 3

        wait_for(contending)
        hub.resume()

        for cluster in clusters:
            cluster.wait_ready(stages=2)
            ends = [["embed_tokens"], ["model.norm", "lm_head"]]
            for worker, parts in zip(cluster.stages(), ends, strict=True):
                parts += [f"layers.{worker.first_layer + n}." for n in range(worker.layer_count)]
                own = sum(size for name, size in sizes.items() if any(p in name for p in parts))
                assert worker.weight_bytes_received == own
            assert_close(greedy(cluster, PROMPT, 6), reference_greedy(llama, PROMPT, 6))
    assert hub.weight_downloads() == dict.fromkeys(shards, 1)

"""A request whose logits are NaN fails and says why. No other request is the worse for it."""

import math
import random

import grpc
import pytest

from ftops.cpu import CpuOps
from tests.checkpoints.support import edited_tensors
from tests.support.checkpoints import reference_greedy, tiny_checkpoint
from tests.support.cluster import Cluster
from tests.support.faulty_worker import Faults
from tests.support.local_model import LocalModel
from tests.support.streams import together, transcript, varied_requests

POISON = 515
TEXT = random.Random(0).choices(range(500), k=300)


def damaged(family, folder, tensor="embed_tokens"):
    model = tiny_checkpoint(family, folder, tie_word_embeddings=False)
    with edited_tensors(model) as tensors:
        [name] = [name for name in tensors if tensor in name]
        tensors[name][POISON % len(tensors[name])] = math.nan
    return model


def assert_fails(stream):
    with pytest.raises(grpc.RpcError) as error:
        list(stream)
    assert error.value.code() == grpc.StatusCode.INTERNAL
    assert "logits are not finite" in error.value.details()


@pytest.mark.slow
def test_it_fails_alone_and_leaves_nothing_in_the_cache(tmp_path):
    model = damaged("llama", tmp_path / "model")
    with Cluster(tmp_path, model, stages=2, kv_cache_tokens=1024, wait=False) as cluster:
        for name in "ab":
            Faults(cluster, name, armed=["feeble"])  # so that a prompt takes many steps
        cluster.wait_ready()
        requests = varied_requests(4, 60)
        for request in requests:
            request["sampling"] = (request["sampling"] or {}) | {"logit_bias": {POISON: -100}}
            request["sampling"].setdefault("temperature", 0)
        expected = together(cluster, requests)

        neighbours = [cluster.stream(**request) for request in requests]
        draws_it = {"temperature": 0, "logit_bias": {POISON: 100}}
        assert_fails(cluster.stream(TEXT[:5], sampling=draws_it, max_new_tokens=5))
        assert_fails(cluster.stream([POISON, 1], max_new_tokens=0, prompt_logprobs=True))
        assert_fails(cluster.stream([1, POISON], max_new_tokens=3, beam_width=2))
        assert [transcript(stream) for stream in neighbours] == expected

        # A NaN also spoils a few tokens before it, which can lie in a block that others share.
        for shared in (16, 32, 48, 64, 80):
            prefix = TEXT[shared : 2 * shared]
            assert_fails(cluster.stream([*prefix, POISON, *TEXT], max_new_tokens=1))
            tokens = cluster.generate([*prefix, 7], max_new_tokens=1).token_ids
            assert tokens == reference_greedy(model, [*prefix, 7], 1)[0]
        assert together(cluster, requests) == expected
        assert cluster.wait_clean().failovers == 0


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3", "qwen3_5_moe_text"])
def test_a_nan_reaches_the_logits_and_not_the_next_user_of_its_blocks(tmp_path, family):
    model = LocalModel(damaged(family, tmp_path), CpuOps(1))
    expected = model.scores(TEXT[:21])
    assert math.isnan(model.scores([*TEXT[:3], POISON, *TEXT[:4]])[-1])
    model.scores([POISON, *TEXT[:60]])
    assert model.scores(TEXT[:21]) == expected


@pytest.mark.parametrize(
    ("tensor", "quantization"),
    [("lm_head", "none"), ("layers.1.mlp.up_proj", "int8"), ("layers.1.input_layernorm", "int4")],
)
def test_one_row_of_nan_among_the_weights_is_noticed(tmp_path, tensor, quantization):
    model = LocalModel(damaged("llama", tmp_path, tensor), CpuOps(1), quantization=quantization)
    assert all(map(math.isnan, model.scores(TEXT[:4])))

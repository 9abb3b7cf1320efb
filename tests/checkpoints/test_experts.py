"""Experts, in each of the ways that checkpoints store and quantise them."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from ftcoord.checkpoints import describe_checkpoint
from ftcoord.config import Config
from ftops.cpu import CpuOps
from ftops.reference import ReferenceOps
from tests.checkpoints.support import (
    PROMPT,
    assert_serves_as,
    edit_json,
    edited_tensors,
    refusal,
    routing_of,
    tiny_variant,
)
from tests.support.checkpoints import reference_scores, tiny_checkpoint
from tests.support.gguf_files import wide_checkpoint
from tests.support.local_model import LocalModel, TwoRanks
from tests.support.quantised import write_quantised

# What quantisers leave as it is.
PLAIN = ("mlp.gate.", "block_sparse_moe.gate.", "shared_expert_gate", "in_proj_a", "in_proj_b")


@pytest.mark.parametrize("family", ["deepseek_v3", "granitemoe", "mixtral", "qwen3_5_moe_text"])
def test_experts_may_be_saved_in_stacks_as_transformers_holds_them(ops, tmp_path, family, caplog):
    published, stacked = tiny_variant(family, tmp_path / "published"), tmp_path / "stacked"
    model = transformers.AutoModelForCausalLM.from_pretrained(published)
    model.save_pretrained(stacked, save_original_format=False)
    assert any(name.endswith("gate_up_proj") for name in load_file(stacked / "model.safetensors"))
    assert LocalModel(stacked, ops).scores(PROMPT) == LocalModel(published, ops).scores(PROMPT)
    assert "has no use for" not in caplog.text


@pytest.mark.parametrize(
    ("family", "method"),
    [
        ("deepseek_v3", "fp8-block"),
        ("deepseek_v3", "awq"),
        ("glm4_moe", "compressed-fp8-channel"),
        ("mixtral", "gptq-activation-order"),
        ("qwen3_moe", "packed-4"),
        ("qwen3_5_text", "gptq"),
    ],
)
def test_a_quantised_model_matches_transformers(ops, tmp_path, family, method):
    sizes = {"qk_nope_head_dim": 64, "qk_rope_head_dim": 64} if family == "deepseek_v3" else {}
    reference = wide_checkpoint(family, tmp_path / "reference", layers=2, **sizes)
    folder = write_quantised(reference, tmp_path / "quantised", method, skip=PLAIN)
    assert_serves_as(folder, reference, ops)
    scores = TwoRanks(folder, ReferenceOps, dtype="float32").scores(PROMPT)
    assert scores == pytest.approx(reference_scores(reference, PROMPT), abs=1e-3)


def test_two_ranks_hold_experts_of_different_widths_under_activation_order(tmp_path):
    every = {"num_local_experts": 3, "num_experts_per_tok": 3}  # so that no router can tip
    reference = wide_checkpoint("mixtral", tmp_path / "reference", layers=2, **every)
    folder = write_quantised(reference, tmp_path / "gptq", "gptq-activation-order", skip=PLAIN)
    expected = np.array(reference_scores(reference, PROMPT))
    scores = TwoRanks(folder, lambda: CpuOps(1)).scores(PROMPT)
    assert np.std(scores - expected) < 0.12 * np.std(expected)


def test_gpt_oss_in_mxfp4_matches_transformers_own_unpacking(ops, tmp_path, caplog):
    reference = tiny_checkpoint(
        "gpt_oss", tmp_path / "reference", hidden_size=96, intermediate_size=64
    )
    folder, generator = (
        shutil.copytree(reference, tmp_path / "mxfp4"),
        torch.Generator().manual_seed(0),
    )
    with edited_tensors(reference) as plain, edited_tensors(folder) as packed:
        for name in [name for name in plain if ".experts." in name and name.endswith("_proj")]:
            experts, inputs, outputs = packed.pop(name).shape
            shape = experts, outputs, inputs // 32
            blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8, generator=generator)
            scales = torch.randint(121, 124, shape, dtype=torch.uint8, generator=generator)
            packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            plain[name] = convert_moe_packed_tensors(
                blocks, scales, dtype=torch.float32
            ).contiguous()
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    assert_serves_as(folder, reference, ops)
    ranks = TwoRanks(folder, ReferenceOps)
    assert ranks.scores(PROMPT) == pytest.approx(reference_scores(reference, PROMPT), abs=1e-3)
    assert describe_checkpoint(Config(model=str(folder))) == ranks.spec
    assert "has no use for" not in caplog.text


@pytest.mark.parametrize(("quantization", "error"), [("int8", 0.12), ("int4", 0.6)])
def test_plain_experts_are_rounded_while_they_load_and_the_router_is_not(
    ops, tmp_path, quantization, error
):
    folder = wide_checkpoint("qwen3_moe", tmp_path, layers=2)
    with routing_of(ops) as alike:
        model = LocalModel(folder, ops, quantization=quantization)
        scores = model.scores(PROMPT)
    expected = np.array(LocalModel(folder, alike).scores(PROMPT))
    assert 0 < np.std(scores - expected) < error * np.std(expected)
    weights = model.spec.weights()
    assert weights["layers.0.experts.5.down.weight"].format.name == quantization
    assert weights["layers.0.router.weight"].format.name == "float32"


def test_a_layers_experts_must_have_one_format(tmp_path):
    reference = wide_checkpoint("qwen3_moe", tmp_path / "reference", layers=1)
    folder = write_quantised(reference, tmp_path / "awq", "awq", skip=(*PLAIN, "experts.2.up"))
    assert "layers.0.experts.2.up.weight in another format" in refusal(folder)


def test_a_stack_that_lacks_an_expert_is_named(tmp_path):
    name = "model.layers.1.block_sparse_moe.output_linear.weight"
    with edited_tensors(tiny_variant("granitemoe", tmp_path)) as tensors:
        tensors[name] = tensors[name][:5].clone()
    assert f"{name} with the shape [5, 72, 86], but its config calls for a stack" in refusal(
        tmp_path
    )


def test_the_layer_that_predicts_a_further_token_is_not_fetched(ops, tmp_path):
    expected = LocalModel(tiny_variant("deepseek_v3", tmp_path), ops).scores(PROMPT)
    tensors = load_file(tmp_path / "model.safetensors")
    save_file(tensors, tmp_path / "model-1.safetensors")
    (tmp_path / "model.safetensors").unlink()
    shards = dict.fromkeys(tensors, "model-1.safetensors")
    shards["model.layers.4.eh_proj.weight"] = "model-2.safetensors"
    edit_json(tmp_path / "model.safetensors.index.json", weight_map=shards)
    assert LocalModel(tmp_path, ops).scores(PROMPT) == expected

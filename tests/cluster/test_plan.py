"""`ftcoord plan` needs a model's config, and none of its weights."""

import json
import re
import shutil
import subprocess

import pytest

from ftcluster.errors import UserError
from ftcluster.sizes import parse_bytes
from ftcoord.config import Config
from ftcoord.plan import describe_plan
from tests.checkpoints.support import tiny_variant
from tests.support.checkpoints import TINY_CONFIGS
from tests.support.cluster import BIN

# The settings of published models, and the bytes of their files.
PUBLISHED = {
    "Qwen3-235B-A22B": (
        {
            "model_type": "qwen3_moe",
            "torch_dtype": "bfloat16",
            "vocab_size": 151936,
            "hidden_size": 4096,
            "num_hidden_layers": 94,
            "num_attention_heads": 64,
            "num_key_value_heads": 4,
            "head_dim": 128,
            "max_position_embeddings": 40960,
            "moe_intermediate_size": 1536,
            "num_experts": 128,
            "num_experts_per_tok": 8,
        },
        470.2e9,
    ),
    "gpt-oss-120b": (
        {
            "model_type": "gpt_oss",
            "quantization_config": {"quant_method": "mxfp4"},
            "vocab_size": 201088,
            "hidden_size": 2880,
            "num_hidden_layers": 36,
            "num_attention_heads": 64,
            "max_position_embeddings": 131072,
            "intermediate_size": 2880,
            "num_local_experts": 128,
        },
        65.2e9,
    ),
    "DeepSeek-V3": (
        {
            "model_type": "deepseek_v3",
            "torch_dtype": "bfloat16",
            "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
            "vocab_size": 129280,
            "hidden_size": 7168,
            "num_hidden_layers": 61,
            "num_attention_heads": 128,
            "kv_lora_rank": 512,
            "qk_nope_head_dim": 128,
            "qk_rope_head_dim": 64,
            "v_head_dim": 128,
            "max_position_embeddings": 163840,
            "intermediate_size": 18432,
            "moe_intermediate_size": 2048,
            "n_routed_experts": 256,
            "num_experts_per_tok": 8,
        },
        688.6e9,
    ),
}


def plan(folder, memories, **settings):
    return describe_plan(Config(model=str(folder), **settings), memories, bytes_per_s=10**12)


def plan_published(name, folder):
    (folder / "config.json").write_text(json.dumps(PUBLISHED[name][0]))
    return plan(folder, [parse_bytes("1TiB")])


def test_plan_shows_the_split_and_what_each_stage_needs(tmp_path, tiny_llama):
    shutil.copy(tiny_llama / "config.json", tmp_path)
    command = [BIN / "ftcoord", "plan", "--model", tmp_path, "--set", "stages=2"]
    lines = subprocess.check_output([*command, "--memory=1GiB,900KiB,1KiB"], text=True).splitlines()
    # In float32: a table is 520 * 64, a layer 64 * (192 + 3 * 160 + 2), a context 2048 * 2 * 32.
    table, layer, context = 4 * 520 * 64, 4 * 64 * 674, 4 * 2048 * 64
    first, second = (line.split() for line in lines[2:4])
    assert (first[:3], second[:3]) == (["0", "worker-1", "0-2"], ["1", "worker-2", "3-3"])
    assert first[3:7] == [
        *(f"{(table + 3 * layer) / 1024:.1f}", "KiB"),
        *(f"{(table + 3 * (layer + context)) / 1024**2:.1f}", "MiB"),
    ]
    assert lines[-1] == "worker-3 is a spare."


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_models_weights_take_the_size_of_its_files(tmp_path, name):
    size = plan_published(name, tmp_path).splitlines()[0].rpartition(", ")[2]
    assert parse_bytes(size) == pytest.approx(PUBLISHED[name][1], rel=0.03)


def test_the_expected_speed_counts_only_the_active_experts(tmp_path):
    speed = re.search(r"about (\d+) tokens/s", plan_published("Qwen3-235B-A22B", tmp_path))
    assert int(speed[1]) == pytest.approx(1e12 / (2 * 22e9), rel=0.05)


def test_every_family_is_planned_from_its_config_alone(tmp_path):
    for family in TINY_CONFIGS:
        (tiny_variant(family, tmp_path / family) / "model.safetensors").unlink()
        assert "tokens/s for one stream" in plan(tmp_path / family, [1 << 30] * 2)


def test_layers_that_share_a_cache_stay_on_one_stage(tmp_path):
    folder, memories = tiny_variant("gemma4_text-shared-cache", tmp_path), [1 << 30] * 6
    stages = [line.split()[2] for line in plan(folder, memories, stages=4).splitlines()[2:6]]
    assert stages == ["0-0", "1-1", "2-2", "3-6"]
    with pytest.raises(UserError, match="stay together, which leaves 4"):
        plan(folder, memories, stages=5)
    written = [{"workers": ["a"], "layers": 5}, {"workers": ["b"], "layers": 2}]
    with pytest.raises(UserError, match=r"before layer 5 parts .* from 3 on together"):
        plan(folder, memories, stages=written)


def test_plan_shows_replicas_or_what_they_would_gain(tiny_llama):
    lines = plan(tiny_llama, [1 << 30] * 5, replicas=2, stages=2).splitlines()
    assert [line.split()[:2] for line in lines[1:6]] == [
        ["replica", "stage"],
        *map(list, ["00", "01", "10", "11"]),
    ]
    assert lines[-1].endswith("is a spare.")
    assert "would make 3 pipelines" in plan(tiny_llama, [1 << 30] * 3, stages=3)
    with pytest.raises(UserError, match="the workers hold 1 of 2 replicas"):
        plan(tiny_llama, [1 << 30, 1000], replicas=2)


def test_recurrent_states_and_the_cache_share_what_the_weights_leave(tmp_path):
    folder = tiny_variant("qwen3_5_text", tmp_path)
    assert "the recurrent states of 9 sequences" in plan(folder, [1 << 30], max_running=9)
    lines = plan(folder, [2 << 20]).splitlines()
    assert 1 < int(re.search(r"states of (\d+)", lines[4])[1]) < 64
    assert lines[2].split()[-4:] == ["2.0", "MiB"] * 2

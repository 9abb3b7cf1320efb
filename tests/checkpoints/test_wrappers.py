"""Of a checkpoint that also has a vision tower, the text part is fetched and served."""

import json

import pytest
import torch
import transformers

from tests.checkpoints.support import PROMPT, edit_json, tiny_variant
from tests.support.checkpoints import END_ID, reference_scores, save_tiny_tokenizer
from tests.support.local_model import LocalModel

_TOWER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_QWEN_TOWER = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 2}
TOWERS = {
    ("gemma3", "gemma3_text"): _TOWER,
    ("gemma4", "gemma4_text"): _TOWER | {"num_key_value_heads": 2, "head_dim": 16},
    ("gemma4_unified", "gemma4_unified_text"): {"mm_embed_dim": 32, "output_proj_dims": 32},
    ("mistral3", "mistral"): _TOWER,
    ("mistral3", "ministral3"): _TOWER,
    ("qwen3_5", "qwen3_5_text"): _QWEN_TOWER,
    ("qwen3_5_moe", "qwen3_5_moe_text"): _QWEN_TOWER,
}


def save_wrapped(wrapper, family, folder, **options):
    """Returns what transformers makes of the whole model."""
    text = transformers.AutoModelForCausalLM.from_pretrained(tiny_variant(family, folder / "text"))
    config = transformers.AutoConfig.for_model(
        wrapper,
        text_config=text.config.to_dict() | {"pad_token_id": 0},
        vision_config=dict(TOWERS[wrapper, family]),
    )
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = transformers.AutoModelForImageTextToText.from_config(config, **eager).eval()
    model.model.language_model.load_state_dict(text.model.state_dict())
    if not config.tie_word_embeddings:
        model.lm_head.load_state_dict(text.lm_head.state_dict())
    model.save_pretrained(folder / "whole", **options)
    save_tiny_tokenizer(folder / "whole")
    with torch.no_grad():
        logits = model(torch.tensor([PROMPT])).logits[0, :-1]
    return logits.log_softmax(-1)[range(len(logits)), PROMPT[1:]].tolist()


@pytest.mark.parametrize("as_published", [True, False])
@pytest.mark.parametrize(("wrapper", "family"), TOWERS)
def test_the_text_part_matches_transformers(ops, tmp_path, caplog, wrapper, family, as_published):
    expected = save_wrapped(wrapper, family, tmp_path, save_original_format=as_published)
    model = LocalModel(tmp_path / "whole", ops)
    assert model.scores(PROMPT) == pytest.approx(expected, abs=1e-3)
    assert END_ID in model.checkpoint.end_ids
    assert "has no use for" not in caplog.text


def test_a_shard_of_nothing_but_the_tower_is_not_needed(ops, tmp_path):
    expected = save_wrapped("gemma3", "gemma3_text", tmp_path, max_shard_size="20KB")
    folder = tmp_path / "whole"
    shards = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    needed = {shard for name, shard in shards.items() if "language_model" in name}
    assert needed < set(shards.values())
    for shard in set(shards.values()) - needed:
        (folder / shard).unlink()
    assert LocalModel(folder, ops).scores(PROMPT) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("family", "removed", "older"),
    [
        (
            "gemma3_text",
            ["rope_parameters", "layer_types", "hidden_activation"],
            {
                "sliding_window_pattern": 3,
                "rope_theta": 900,
                "rope_local_base_freq": 70,
                "rope_scaling": {"rope_type": "linear", "factor": 8},
            },
        ),
        ("gemma4_text", ["per_layer_config", "rope_parameters"], {"global_head_dim": 40}),
        ("gpt_oss", ["rope_parameters", "layer_types", "attention_bias"], {}),
    ],
)
def test_settings_may_be_left_out_or_spelled_as_they_were_published(
    ops, tmp_path, family, removed, older
):
    edit_json(tiny_variant(family, tmp_path) / "config.json", *removed, **older)
    expected = reference_scores(tmp_path, PROMPT)
    assert LocalModel(tmp_path, ops).scores(PROMPT) == pytest.approx(expected, abs=1e-3)

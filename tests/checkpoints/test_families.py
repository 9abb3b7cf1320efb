"""Every family says what its original says, or names the setting that it cannot follow."""

import json
import shutil

import pytest
import transformers

from ftcoord.checkpoints import describe_checkpoint
from ftcoord.checkpoints.families import FAMILIES
from ftcoord.config import Config
from ftops.cpu import CpuOps
from tests.checkpoints.support import (
    DATA,
    PROMPT,
    VARIANTS,
    assert_close,
    edit_json,
    expected_cases,
    refusal,
    tiny_variant,
)
from tests.support.checkpoints import (
    END_ID,
    TINY_CONFIGS,
    open_model,
    reference_greedy,
    reference_scores,
)
from tests.support.local_model import LocalModel, TwoRanks

_MIXTRAL = {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
_GEMMA4 = {"model_type": "gemma4_text"}


def test_no_family_goes_untested():
    assert set(FAMILIES) - set(VARIANTS) == {"chatglm"}  # which transformers lacks


@pytest.mark.parametrize("variant", VARIANTS)
def test_one_and_three_stages_match_transformers(ops, tmp_path, variant):
    folder = tiny_variant(variant, tmp_path)
    whole, split = (LocalModel(folder, ops, stages=stages) for stages in (1, 3))
    output = whole.greedy(PROMPT, 12)
    assert_close(output, reference_greedy(folder, PROMPT, 12))
    assert split.greedy(PROMPT, 12) == output

    spec = describe_checkpoint(Config(model=str(folder)))
    shapes = {name: weight.shape for name, weight in spec.weights().items()}
    assert spec == whole.spec
    assert shapes == {name: t.shape for name, t in whole.checkpoint.manifest.tensors.items()}


@pytest.mark.parametrize("variant", [*TINY_CONFIGS, *(v for v in VARIANTS if "gemma4_text-" in v)])
def test_two_ranks_match_transformers(tmp_path, variant):
    folder = tiny_variant(variant, tmp_path)
    output = TwoRanks(folder, lambda: CpuOps(1)).greedy(PROMPT, 4)
    assert_close(output, reference_greedy(folder, PROMPT, 4))


@pytest.mark.parametrize("length", [128, 129, 200])
def test_longrope_scores_any_length_as_transformers_does(ops, tmp_path, length):
    model, ids = LocalModel(tiny_variant("phi3-longrope", tmp_path), ops), (4 * PROMPT)[:length]
    assert model.spec.max_positions == 2048
    assert model.scores(ids) == pytest.approx(reference_scores(tmp_path, ids), abs=2e-4)


@pytest.mark.parametrize("stages", [1, 3])
def test_pythia_matches_transformers(ops, stages):
    model = LocalModel(name := "EleutherAI/pythia-70m", ops, stages=stages, dtype="float32")
    prompt = model.checkpoint.tokenizer.encode("The lighthouse keeper climbed the stairs, and")
    assert_close(model.greedy(prompt, 16), reference_greedy(name, prompt, 16), tolerance=2e-3)


@pytest.mark.parametrize("stages", [1, 3])
@pytest.mark.parametrize("name", ["chatglm-6b-tiny", "chatglm3-tiny"])
def test_chatglm_matches_its_original_code(ops, name, stages):
    model = LocalModel(DATA / name, ops, stages=stages, dtype="float32")
    for prompt, expected in expected_cases(name):
        assert_close(model.greedy(prompt, 16), expected)


@pytest.mark.parametrize(
    ("variant", "older"),
    [
        ("llama", {"rope_theta": 300.0, "rope_scaling": None}),
        ("llama", {"rope_theta": 300.0, "rope_scaling": {"type": "linear", "factor": 2.0}}),
        ("gpt_neox", {"rotary_pct": 0.5, "rotary_emb_base": 300}),
        (
            "phi3",
            {
                "original_max_position_embeddings": 128,
                "rope_scaling": {"type": "su", "short_factor": [2] * 8, "long_factor": [9] * 8},
            },
        ),
    ],
)
def test_rotary_settings_are_read_as_older_files_spell_them(ops, tmp_path, variant, older):
    edit_json(tiny_variant(variant, tmp_path) / "config.json", "rope_parameters", **older)
    assert_close(LocalModel(tmp_path, ops).greedy(PROMPT, 8), reference_greedy(tmp_path, PROMPT, 8))


def test_yarns_attn_factor_is_ignored_with_a_warning(tmp_path, caplog):
    expected = open_model(tiny_variant("llama-yarn", tmp_path)).spec
    rope = VARIANTS["llama-yarn"]["rope_parameters"] | {"attn_factor": 0.8}
    edit_json(tmp_path / "config.json", rope_parameters=rope)
    assert open_model(tmp_path).spec == expected
    assert "sets attn_factor, which is ignored" in caplog.text


def test_a_dtype_that_the_config_lacks_is_called_a_guess_until_the_weights_tell(llama, caplog):
    edit_json(llama / "config.json", "dtype")
    assert describe_checkpoint(Config(model=str(llama))).dtype == "bfloat16"
    assert "names no dtype, so bfloat16 is a guess" in caplog.text
    assert open_model(llama).spec.dtype == "float32"


def test_chatglm2_and_3_read_rope_ratio_differently(tmp_path):
    def frequencies(name):
        shutil.copy(DATA / "chatglm3-tiny" / "config.json", tmp_path)
        edit_json(tmp_path / "config.json", _name_or_path=name, rope_ratio=16)
        return describe_checkpoint(Config(model=str(tmp_path))).layers[0].mixer.rotary.frequencies

    exponents = [-pair / 8 for pair in range(8)]
    assert frequencies("chatglm2-6b-32k") == pytest.approx([10_000**e / 16 for e in exponents])
    assert frequencies("chatglm3-6b-32k") == pytest.approx([160_000**e for e in exponents])


@pytest.mark.parametrize(
    ("base", "settings", "named"),
    [
        ("llama", {"model_type": "mamba"}, 'model_type to "mamba": the supported values are bloom'),
        ("llama", {"model_type": None}, "lacks the setting model_type"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ("llama", {"quantization_config": {"quant_method": "hqq"}}, 'quant_method to "hqq'),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"hidden_act": "quick_gelu"}, "hidden_act"),
        ("llama", {"rope_parameters": {"rope_type": "spiral"}}, "rope_type"),
        ("llama", {"rope_parameters": {"full_attention": {}}}, "differ by layer"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("llama", {"num_hidden_layers": "many"}, "num_hidden_layers"),
        ("llama", {"num_attention_heads": 0}, "num_attention_heads"),
        ("llama", {"num_key_value_heads": 3}, "4 heads cannot share 3 KV heads"),
        ("llama", {"rms_norm_eps": -1}, "rms_norm_eps"),
        ("llama", {"model_type": "mistral", "layer_types": ["linear"] * 4}, "layer_types"),
        ("llama", {"model_type": "gpt2", "add_cross_attention": True}, "add_cross_attention"),
        ("llama", {"model_type": "opt", "layer_norm_elementwise_affine": False}, "affine"),
        ("llama", {"model_type": "bloom", "pretraining_tp": 2, "slow_but_exact": True}, "slow_but"),
        ("llama", _MIXTRAL | {"num_experts_per_tok": 5}, "cannot take 5 of 4 experts"),
        ("llama", _MIXTRAL | {"num_local_experts": 10**9}, "may have 1024 experts in a layer"),
        ("llama", _MIXTRAL | {"model_type": "gpt_oss", "swiglu_limit": 9}, "swiglu_limit"),
        ("llama", _MIXTRAL | {"model_type": "glm4_moe", "scoring_func": "softmax"}, "scoring_func"),
        ("llama", {"rope_scaling": {"type": "yarn", "rope_theta": 1}}, "give no frequencies"),
        ("llama", {"rope_scaling": {"type": "yarn", "beta_fast": -1}}, "give no frequencies"),
        ("llama", {"model_type": "gemma3"}, "lacks the setting text_config"),
        ("llama", _GEMMA4 | {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("llama", _GEMMA4 | {"num_kv_shared_layers": 1}, "a cache that no layer fills"),
        ("llama", {"model_type": "qwen3_5_text", "linear_num_key_heads": 5}, "share its key heads"),
        ("chatglm-6b-tiny", {"position_encoding_2d": False}, "position_encoding_2d"),
        ("chatglm-6b-tiny", {"quantization_bit": 4}, "quantization_bit"),
        ("chatglm3-tiny", {"pre_seq_len": 128}, "pre_seq_len"),
        (
            "chatglm3-tiny",
            {"_name_or_path": "tuned", "padded_vocab_size": 65024, "rope_ratio": 16},
            "rope_ratio",
        ),
    ],
)
def test_a_setting_that_cannot_be_followed_is_named(tiny_llama, tmp_path, base, settings, named):
    config = (tiny_llama if base == "llama" else DATA / base) / "config.json"
    (tmp_path / "config.json").write_text(json.dumps(json.loads(config.read_text()) | settings))
    assert named in refusal(tmp_path)


def test_end_ids_and_sampling_come_from_the_checkpoint(llama, caplog):
    generation = llama / "generation_config.json"
    edit_json(llama / "config.json", eos_token_id=7)
    edit_json(generation, eos_token_id=[8, 9, 9999], temperature=0.5, top_k=-1, top_p=0.9)
    checkpoint = open_model(llama)
    assert checkpoint.end_ids == {7, 8, 9, END_ID}  # the last is the tokenizer's
    assert checkpoint.defaults == {}

    edit_json(generation, do_sample=True, no_repeat_ngram_size=3)
    assert open_model(llama).defaults == {"temperature": 0.5, "top_k": 0, "top_p": 0.9}
    assert "sets no_repeat_ngram_size, which is not applied" in caplog.text

    edit_json(generation, top_p=90)
    assert "sets top_p to 90" in refusal(llama)


def test_without_a_generation_config_the_config_has_the_sampling(llama):
    edit_json(llama / "config.json", repetition_penalty=1.25)
    assert open_model(llama).defaults == {}

    (llama / "generation_config.json").unlink()
    theirs = transformers.AutoModelForCausalLM.from_pretrained(llama).generation_config
    assert open_model(llama).defaults == {"repetition_penalty": theirs.repetition_penalty}

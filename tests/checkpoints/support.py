"""Ways to change a checkpoint, to check one, and to give a process an unusual disk."""

import json
import subprocess
from collections import deque
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import pytest
from safetensors.torch import load, save_file

from ftcluster.errors import UserError
from ftops.reference import ReferenceOps
from tests.support.checkpoints import open_model, reference_scores, tiny_checkpoint
from tests.support.local_model import LocalModel

DATA = Path(__file__).parent / "data"
PROMPT = [(37 * n * n + 11 * n) % 500 for n in range(50)]  # longer than a window or a KV block

_LONGROPE = {
    "short_factor": [1 + n / 4 for n in range(6)],
    "long_factor": [9.0] * 6,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
# A family, and the settings that send it down another path.
VARIANTS = {
    "bloom": {},
    "bloom-six-heads-post-norm": {
        "hidden_size": 96,
        "n_head": 6,
        "apply_residual_connection_post_layernorm": True,
    },
    "deepseek_v3": {},
    "deepseek_v3-yarn-direct-queries": {
        "rope_parameters": _YARN | {"mscale": 0.7, "mscale_all_dim": 1.1},
        "rope_interleave": False,
        "q_lora_rank": None,
        "attention_bias": True,
        "norm_topk_prob": False,
        "n_shared_experts": 2,
        "rms_norm_eps": 0.01,
    },
    "gemma3_text": {},
    "gemma3_text-scaled-capped": {
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 70.0},
        },
        "final_logit_softcapping": 9.0,
        "attention_bias": True,
    },
    "gemma4_text": {},
    "gemma4_text-shared-cache": {
        "num_hidden_layers": 7,
        "layer_types": ["sliding_attention"] + ["sliding_attention", "full_attention"] * 3,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "final_logit_softcapping": 9.0,
    },
    "gemma4_text-experts": {
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 2,
        "moe_intermediate_size": 22,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 4,
    },
    "gemma4_unified_text": {},
    "glm": {},
    "glm4": {},
    "glm4_moe": {},
    "glm4_moe-normed-ungrouped": {
        "use_qk_norm": True,
        "attention_bias": True,
        "n_group": 1,
        "topk_group": 1,
    },
    "gpt2": {},
    "gpt2-scaled-by-depth-untied": {
        "scale_attn_by_inverse_layer_idx": True,
        "tie_word_embeddings": False,
        "n_inner": 96,
    },
    "gpt2-unscaled": {"scale_attn_weights": False, "activation_function": "relu"},
    "gpt_neox": {},
    "gpt_neox-serial": {"use_parallel_residual": False, "attention_bias": False},
    "gpt_oss": {},
    "gptj": {},
    "granite": {"attention_bias": True, "mlp_bias": True},
    "granitemoe": {"tie_word_embeddings": True},
    "llama": {},
    "llama-biased-tied": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "llama-linear": {"rope_parameters": {"rope_type": "linear", "factor": 4.0}},
    "llama-dynamic": {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}},
    "llama-llama3": {
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        }
    },
    "llama-yarn": {"rope_parameters": _YARN},
    "llama-yarn-tuned": {
        "rope_parameters": _YARN
        | {"beta_fast": 16.0, "mscale": 1.0, "mscale_all_dim": 0.5, "truncate": False}
    },
    "ministral3": {},
    "mistral": {},
    "mistral-no-window": {"sliding_window": None},
    "mixtral": {"sliding_window": 20},
    "opt": {},
    "opt-350m": {"do_layer_norm_before": False, "word_embed_proj_dim": 32},
    "opt-unbiased": {"enable_bias": False, "_remove_final_layer_norm": True},
    "phi3": {"sliding_window": 20},
    "phi3-longrope": {
        "original_max_position_embeddings": 128,
        "rope_parameters": {"rope_type": "longrope", "partial_rotary_factor": 0.75, **_LONGROPE},
    },
    "qwen2": {},
    "qwen2-windowed": {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 2},
    "qwen3": {},
    "qwen3_5_moe_text": {},
    "qwen3_5_text": {},
    "qwen3_5_text-short-convolution": {
        "linear_conv_kernel_dim": 2,
        "linear_num_value_heads": 2,
        "attention_bias": True,
    },
    "qwen3_moe": {},
    "qwen3_moe-partly-dense": {
        "norm_topk_prob": False,
        "decoder_sparse_step": 2,
        "mlp_only_layers": [1],
        "use_sliding_window": True,
        "sliding_window": 20,
    },
}


def tiny_variant(name, folder):
    return tiny_checkpoint(name.partition("-")[0], folder, **VARIANTS[name])


def expected_cases(name):
    """What the original code made of a folder in data/: a prompt, its tokens and their logprobs."""
    cases = json.loads((DATA / name.partition("/")[0] / "expected.json").read_text())["cases"]
    return [(case["prompt_ids"], (case["output_ids"], case["logprobs"])) for case in cases]


def assert_close(found, expected, tolerance=2e-4):
    """Compare two outputs, each of tokens and their log-probabilities."""
    assert found[0] == expected[0]
    assert found[1] == pytest.approx(expected[1], abs=tolerance)


class RoutedAlike(ReferenceOps):
    def __init__(self):
        self.logits = deque()

    def experts(self, x, logits, *rest):
        return super().experts(x, self.logits.popleft(), *rest)


@contextmanager
def routing_of(ops):
    """Gives reference ops that will choose the experts that `ops` chose meanwhile."""
    alike, experts = RoutedAlike(), ops.experts

    def noting(x, logits, *rest):
        alike.logits.append(logits.clone())
        return experts(x, logits, *rest)

    with patch.object(ops, "experts", noting):
        yield alike


def assert_serves_as(model, reference, ops):
    """A quantised model says what transformers says with the quantiser's dequantised values.

    That is exact on the reference ops. The kernels round their inputs to int8, by 0.7% in each
    product, which these random models amplify to about 5%. One misread matrix gives over 50%.
    Any rounding may tip a router between two experts, so there the reference follows the kernels.
    """
    expected = np.array(reference_scores(reference, PROMPT))
    exact = LocalModel(model, ReferenceOps(), dtype="float32").scores(PROMPT)
    assert exact == pytest.approx(expected, abs=1e-3)
    with routing_of(ops) as alike:
        scores = LocalModel(model, ops, dtype="float32").scores(PROMPT)
    if alike.logits:
        expected = np.array(LocalModel(model, alike, dtype="float32").scores(PROMPT))
    assert np.std(scores - expected) < 0.12 * np.std(expected), np.std(scores - expected) / np.std(
        expected
    )
    assert LocalModel(model, ops, stages=3, dtype="float32").scores(PROMPT) == scores


def refusal(model, **settings):
    with pytest.raises(UserError) as raised:
        open_model(model, **settings)
    return str(raised.value)


def edit_json(path, *removed, **changed):
    values = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps({k: v for k, v in values.items() if k not in removed} | changed))


@contextmanager
def edited_tensors(folder):
    path = folder / "model.safetensors"
    tensors = load(path.read_bytes())
    yield tensors
    save_file(tensors, path)


class Mount(NamedTuple):
    prefix: list[str]  # for a command that is to see it
    path: Path  # where this process sees it


@contextmanager
def private_mount(folder, *arguments):
    """Mount over a folder, in a namespace that vanishes with the test."""
    folder.mkdir(parents=True, exist_ok=True)
    script = ["sh", "-c", 'mount "$@" && echo && cat', "sh", *arguments, folder]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["unshare", "--map-root-user", "--mount", *script], **pipes) as holder:
        if not holder.stdout.readline():
            pytest.skip("needs user and mount namespaces")
        enter = ["nsenter", f"--target={holder.pid}", "--user", "--mount", "--preserve-credentials"]
        yield Mount(enter, Path(f"/proc/{holder.pid}/root{folder}"))


def small_disk(folder, size):
    return private_mount(folder, "-t", "tmpfs", "-o", f"size={size}", "none")

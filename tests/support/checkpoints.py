"""Tiny random checkpoints, and transformers as the reference."""

from copy import deepcopy
from functools import lru_cache
from pathlib import Path

import tokenizers
import torch
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from ftcoord.checkpoints import open_checkpoint
from ftcoord.config import Config

# The tiny tokenizer: ids 0 to 255 are the bytes, 256 to 508 are merges, and then come these.
# The models' tables have eight more rows than the tokenizer has ids, as real ones often do.
START_ID, TURN_ID, END_ID = 509, 510, 511
VOCAB_SIZE = 520
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|turn|>{{ message.role }}\n{{ message.content }}<|end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)

_GPT = {"n_embd": 64, "n_layer": 4, "n_head": 4, "n_positions": 2048}
_SIZES = {
    "hidden_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "max_position_embeddings": 2048,
}
_LLAMA = _SIZES | {"intermediate_size": 160, "num_key_value_heads": 2}
# These sizes fit no kernel's tile, and two ranks can divide them.
_ODD = _LLAMA | {"hidden_size": 72, "intermediate_size": 86, "head_dim": 20}
_EXPERTS = _ODD | {"num_local_experts": 6, "num_experts_per_tok": 2}
_GROUPED_EXPERTS = {
    "moe_intermediate_size": 22,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.7,
}
_LATENT = {
    "hidden_size": 72,
    "intermediate_size": 86,
    "num_key_value_heads": 4,
    "q_lora_rank": 26,
    "kv_lora_rank": 22,
    "qk_nope_head_dim": 14,
    "qk_rope_head_dim": 6,
    "v_head_dim": 18,
}
_MULTIPLIERS = {
    "embedding_multiplier": 1.5,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.15,
    "logits_scaling": 1.3,
    "rms_norm_eps": 0.05,
}
_GEMMA = _ODD | {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"] * 2}
_RECURRENT = {
    "head_dim": 24,
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 10,
}
_SHARED_EXPERT = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 22,
    "shared_expert_intermediate_size": 34,
}
TINY_CONFIGS = {
    "bloom": {"hidden_size": 64, "n_layer": 4, "n_head": 4},
    "deepseek_v3": _SIZES | _LATENT | _GROUPED_EXPERTS,
    "gemma3_text": _GEMMA | {"query_pre_attn_scalar": 30},
    "gemma4_text": _GEMMA
    | {
        "global_head_dim": 40,
        "hidden_size_per_layer_input": 10,
        "vocab_size_per_layer_input": VOCAB_SIZE,
    },
    "gemma4_unified_text": _GEMMA | {"global_head_dim": 40, "attention_k_eq_v": True},
    "glm4_moe": _ODD | _GROUPED_EXPERTS,
    "glm": _LLAMA | {"head_dim": 16},
    "glm4": _LLAMA | {"head_dim": 16},
    "gpt2": _GPT,
    "gpt_neox": _SIZES | {"intermediate_size": 160},
    "gpt_oss": _EXPERTS | {"sliding_window": 9},
    "gptj": _GPT | {"rotary_dim": 8},
    "granite": _LLAMA | _MULTIPLIERS,
    "granitemoe": _EXPERTS | _MULTIPLIERS | {"head_dim": 18},
    "llama": _LLAMA,
    "ministral3": _ODD
    | {
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 500.0,
            "factor": 256.0,
            "original_max_position_embeddings": 8,
            "mscale": 1.0,
            "mscale_all_dim": 0.8,
            "llama_4_scaling_beta": 0.3,
        }
    },
    "mistral": _LLAMA | {"sliding_window": 20},
    "mixtral": _EXPERTS,
    "opt": _SIZES | {"ffn_dim": 160},
    "phi3": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA | {"head_dim": 32},
    "qwen3_5_moe_text": _ODD | _RECURRENT | _SHARED_EXPERT,
    "qwen3_5_text": _ODD | _RECURRENT,
    "qwen3_moe": _EXPERTS | {"moe_intermediate_size": 22, "norm_topk_prob": True},
}


def tiny_checkpoint(family, folder, *, seed=0, **config_overrides) -> Path:
    """Save a seeded random model of a transformers family, with the tiny tokenizer."""
    ids = {"bos_token_id": START_ID, "eos_token_id": END_ID, "pad_token_id": None}
    settings = TINY_CONFIGS[family] | ids | {"vocab_size": VOCAB_SIZE} | config_overrides
    config = transformers.AutoConfig.for_model(family, **deepcopy(settings))  # which changes them
    model = transformers.AutoModelForCausalLM.from_config(config)
    _randomize(model, torch.Generator().manual_seed(seed))
    transformers.logging.disable_progress_bar()
    model.to(config_overrides.get("dtype", torch.float32)).save_pretrained(folder)
    save_tiny_tokenizer(folder)
    return Path(folder)


@torch.no_grad()
def _randomize(model, generator):
    """The layers outweigh the embedding, or a tied head would only repeat the last token."""
    stored = model.state_dict().keys()
    buffers = [(name, each) for name, each in model.named_buffers() if name in stored]
    for name, weight in [*model.named_parameters(), *buffers]:
        noise = torch.randn(weight.shape, generator=generator)
        if name.endswith("bias"):
            weight.copy_(0.1 * noise)
        elif name.endswith("A_log"):  # so that a state lasts for some tokens
            weight.copy_(noise - 2)
        elif "conv1d" in name:
            weight.copy_(0.6 * noise)
        elif weight.ndim == 1:
            weight.copy_(1 + 0.2 * noise)
        elif any(table in name for table in ("embed", "wte", "wpe", "lm_head")):
            weight.copy_(0.4 * noise)
        else:
            # Or an activation that is mostly positive favours one token.
            for axis in (-2, -1) if noise.shape[-2] > 1 else ():
                noise -= noise.mean(axis, keepdim=True)
            weight.copy_(1.4 * noise / model.config.hidden_size**0.5)


def save_tiny_tokenizer(folder):
    spelling = bytes_to_unicode()
    pairs = [(a, b) for a in " etaoinshrd" for b in "etaoinshrdlucmfwypvbgkj"]
    merges = [(spelling[ord(a)], b) for a, b in pairs]
    pieces = [spelling[byte] for byte in range(256)] + [a + b for a, b in merges]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({piece: n for n, piece in enumerate(pieces)}, merges)
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<|start|>", "<|turn|>", "<|end|>"])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<|start|>",
        eos_token="<|end|>",
        chat_template=CHAT_TEMPLATE,
    ).save_pretrained(folder)


@lru_cache(maxsize=2)
def _reference_model(model):
    return transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )


@torch.no_grad()
def reference_greedy(model, prompt_ids, n):
    """transformers' next n tokens and their log-probabilities, in float32, past any end id.

    `model` is a name or a folder. The last two models stay loaded, so do not overwrite a folder.
    """
    network = _reference_model(str(model))
    ids, logprobs, fed, past = [], [], list(prompt_ids), None
    for _ in range(n):
        output = network(torch.tensor([fed]), cache=past, use_cache=True)
        logprob, token = output.logits[0, -1].log_softmax(-1).max(-1)
        ids.append(int(token))
        logprobs.append(float(logprob))
        fed, past = ids[-1:], output.cache
    return ids, logprobs


@torch.no_grad()
def reference_scores(model, ids):
    """transformers' log-probability for each of the ids but the first, in float32."""
    logits = _reference_model(str(model))(torch.tensor([ids])).logits[0, :-1]
    return logits.log_softmax(-1).gather(1, torch.tensor(ids[1:])[:, None]).flatten().tolist()


def open_model(model, **settings):
    """The Checkpoint of a name or a folder, under any further keys of cluster.yaml."""
    return open_checkpoint(Config(model=str(model), **settings), lambda _: None)

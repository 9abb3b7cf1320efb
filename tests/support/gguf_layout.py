"""The keys and tensors that llama.cpp's converter makes of a model."""

import re
from typing import NamedTuple

import gguf
import numpy as np

_STAY_FLOAT32 = re.compile(r"position_embd|ffn_gate_inp|ssm_conv1d|\.bias$")
_NAMED_SPECIALLY = {
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "block_sparse_moe.router.weight": "ffn_gate_inp.weight",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
}
_KEYS = {
    "num_experts": "expert_count",
    "num_local_experts": "expert_count",
    "n_routed_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "top_k_experts": "expert_used_count",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "routed_scaling_factor": "expert_weights_scale",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "final_logit_softcapping": "final_logit_softcapping",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "kv_lora_rank": "attention.kv_lora_rank",
    "qk_head_dim": "attention.key_length_mla",
    "v_head_dim": "attention.value_length_mla",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}


class Tensor(NamedTuple):
    name: str
    values: np.ndarray  # a parameter's own memory, flat
    places: np.ndarray  # where in it each of the tensor's values lies
    stored: np.ndarray | None  # what the file holds, unless it is a matrix to quantise


def tensors_of(model, architecture):
    [number] = [key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    names = gguf.get_tensor_name_map(number, model.config.num_hidden_layers)
    persistent = [(n, each) for n, each in model.named_buffers() if n in model.state_dict()]
    for name, parameter in [*model.named_parameters(), *persistent]:
        values = parameter.detach().numpy().reshape(-1)
        whole = np.arange(len(values)).reshape(parameter.shape)
        for spelling, places in _rearranged(model.config, architecture, name, whole).items():
            own = _name(names, spelling)
            is_matrix = places.ndim > 1 and not _STAY_FLOAT32.search(own)
            stored = None if is_matrix else _converted(architecture, name, values[places])
            yield Tensor(own, values, places, stored)


def _name(names, name):
    layer = re.search(r"layers\.(\d+)\.(.*)", name)
    if layer and (layer[2] in _NAMED_SPECIALLY or layer[2].startswith("ffn_")):
        return f"blk.{layer[1]}.{_NAMED_SPECIALLY.get(layer[2], layer[2])}"
    name += "" if name.endswith((".weight", ".bias")) else ".weight"
    spellings = (name, name.removeprefix("transformer."))
    found = (names.get_name(each, try_suffixes=(".weight", ".bias")) for each in spellings)
    return next(filter(None, found))


def _converted(architecture, name, values):
    if name.endswith("A_log"):
        return -np.exp(values)
    has_offset = architecture in ("gemma3", "qwen35", "qwen35moe") and "linear_attn" not in name
    return values + 1 if has_offset and name.endswith("norm.weight") else values


def _rearranged(config, architecture, name, places):
    heads = config.num_attention_heads
    if ".experts." in name:
        return _experts(architecture, name, places)
    if "linear_attn" in name:
        return {name: _tiled(config, name, places)}
    if "kv_b_proj" in name:
        keys, values = np.split(
            places.reshape(heads, -1, places.shape[1]), [config.qk_nope_head_dim], 1
        )
        return {
            name.replace("kv_b", "k_b"): keys.swapaxes(1, 2),
            name.replace("kv_b", "v_b"): values,
        }
    if architecture == "gpt2" and ".c_" in name:
        places = places.T
    if "query_key_value" in name:  # all the queries, then all the keys, then all the values
        places = places.reshape(heads, 3, -1).swapaxes(0, 1).reshape(places.shape)
    is_permuted = architecture in ("llama", "granite", "granitemoe", "mistral3")
    if is_permuted and ("q_proj" in name or "k_proj" in name):
        half = (getattr(config, "head_dim", None) or config.hidden_size // heads) // 2
        rows = np.arange(len(places)).reshape(-1, 2, half).swapaxes(1, 2).ravel()
        places = places[rows]
    return {name: places[0] if "shared_expert_gate" in name else places}


def _experts(architecture, name, places):
    scope = re.match(r".*layers\.\d+\.", name)[0]
    ending = "bias" if name.endswith("bias") else "weight"
    if architecture == "gpt-oss" and ending == "weight":
        places = places.swapaxes(1, 2)
    if "down_proj" in name:
        parts = {"down": places}
    elif architecture == "gemma4":
        parts = {"gate_up": places}
    elif architecture == "gpt-oss":
        parts = {"gate": places[:, ::2], "up": places[:, 1::2]}
    else:
        parts = dict(zip(("gate", "up"), np.split(places, 2, axis=1), strict=True))
    return {f"{scope}ffn_{part}_exps.{ending}": own for part, own in parts.items()}


def _tiled(config, name, places):
    """The value heads, reordered so that head h has key head h % their count."""
    if "linear_attn.norm" in name:
        return places
    heads, key_heads = config.linear_num_value_heads, config.linear_num_key_heads
    places = places.squeeze(1) if "conv1d" in name else places
    along = places.T if "out_proj" in name else places
    count = heads if len(along) == heads else heads * config.linear_value_head_dim
    order = np.arange(count).reshape(key_heads, heads // key_heads, -1).swapaxes(0, 1).ravel()
    along = np.concatenate([along[:-count], along[-count:][order]])
    return along.T if "out_proj" in name else along


def add_settings(writer, model):
    config, values = model.config, model.config.to_dict()

    def add(key, value):
        writer.add_key_value(f"{writer.arch}.{key}", value, gguf.GGUFValueType.get_type(value))

    heads = config.num_attention_heads
    head_size = values.get("head_dim") or config.hidden_size // heads
    add("block_count", config.num_hidden_layers)
    add("context_length", getattr(config, "max_position_embeddings", 2048))
    add("embedding_length", config.hidden_size)
    add("attention.head_count", heads)
    for setting, key in _KEYS.items():
        if values.get(setting):
            add(key, values[setting])
    if "rms_norm_eps" in values:
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    else:
        writer.add_layer_norm_eps(values.get("layer_norm_eps") or config.layer_norm_epsilon)
    if "use_parallel_residual" in values:
        writer.add_parallel_residual(config.use_parallel_residual)
    if writer.arch in ("phi3", "gemma3", "gemma4", "gpt-oss"):
        writer.add_sliding_window(config.sliding_window or 0)
    if values.get("norm_topk_prob") and "n_group" in values:
        writer.add_expert_weights_norm(True)
    if "linear_value_head_dim" in values:
        add("ssm.inner_size", config.linear_value_head_dim * config.linear_num_value_heads)

    rope = values.get("rope_parameters") or {}
    if "sliding_attention" in rope:
        writer.add_rope_freq_base_swa(rope["sliding_attention"]["rope_theta"])
        rope = rope["full_attention"]
    kv_heads = values.get("num_key_value_heads", heads)
    if writer.arch == "gemma4":
        layers = [config.per_layer_config[n] for n in range(config.num_hidden_layers)]
        add(
            "attention.sliding_window_pattern",
            [kind != "full_attention" for kind in config.layer_types],
        )
        add("attention.key_length_swa", head_size)
        add("rope.dimension_count_swa", head_size)
        kv_heads, head_size = [layer.num_key_value_heads for layer in layers], layers[-1].head_dim
    add("attention.head_count_kv", kv_heads)
    if "head_dim" in values:
        add("attention.key_length", head_size)
    if rope:
        _add_rope(writer, model, rope, head_size)


def _add_rope(writer, model, rope, head_size):
    kind, share = rope["rope_type"], rope.get("partial_rotary_factor", 1)
    channels = head_size if kind == "proportional" else int(head_size * share)
    writer.add_rope_dimension_count(channels)
    writer.add_rope_freq_base(rope["rope_theta"])
    if kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(rope["factor"])
    if kind in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if weight := rope.get("mscale_all_dim"):
        writer.add_rope_scaling_yarn_log_mul(weight * (0.1 if writer.arch == "deepseek2" else 1))
    if "llama_4_scaling_beta" in rope:
        writer.add_attn_temperature_scale(rope["llama_4_scaling_beta"])
    if kind == "proportional":
        turns = np.arange(channels // 2) < share * channels // 2
        writer.add_tensor("rope_freqs.weight", np.float32(np.where(turns, 1, 1e30)))
    if kind == "llama3":
        plain = rope["rope_theta"] ** -(np.arange(0, channels, 2) / channels)
        divisors = plain / model.model.rotary_emb.inv_freq.numpy()
        writer.add_tensor("rope_freqs.weight", divisors.astype(np.float32))
    if kind == "longrope":
        writer.add_rope_scaling_attn_factors(model.model.rotary_emb.attention_scaling)
        for length in ("long", "short"):
            writer.add_tensor(f"rope_factors_{length}.weight", np.float32(rope[f"{length}_factor"]))

"""Where a GGUF file keeps each canonical part."""

from ftcluster.spec import ModelSpec
from ftcoord.checkpoints.architecture import layer_parts
from ftcoord.checkpoints.gguf.description import Description

_ENDS = {
    "embedding": "token_embd",
    "positions": "position_embd",
    "embedding_norm": "token_embd_norm",
    "input_table": "per_layer_token_embd",
    "input_source": "per_layer_model_proj",
    "input_norm": "per_layer_proj_norm",
    "final_norm": "output_norm",
    "head": "output",
}
_LAYER = {
    "attention_norm": "attn_norm",
    "query": "attn_q",
    "key": "attn_k",
    "value": "attn_v",
    "query_norm": "attn_q_norm",
    "key_norm": "attn_k_norm",
    "sinks": "attn_sinks",
    "output": "attn_output",
    # Latent attention
    "query_down": "attn_q_a",
    "latent": "attn_kv_a_mqa",
    "latent_norm": "attn_kv_a_norm",
    "latent_up": "attn_kv_b",
    "key_up": "attn_k_b",
    "value_up": "attn_v_b",
    # Recurrent layers
    "query_taps key_taps value_taps": "ssm_conv1d",
    "output_gate": "attn_gate",
    "beta": "ssm_beta",
    "alpha": "ssm_alpha",
    "alpha_bias": "ssm_dt.bias",
    "rates": "ssm_a",
    "value_norm": "ssm_norm",
    # MLPs
    "attention_post_norm": "post_attention_norm",
    "mlp_norm": "ffn_norm",
    "gate": "ffn_gate",
    "up": "ffn_up",
    "down": "ffn_down",
    "mlp_post_norm": "post_ffw_norm",
    "router": "ffn_gate_inp",
    "selection_bias": "exp_probs_b.bias",
    **{f"experts.*.{part}": f"ffn_{part}_exps[*]" for part in ("gate", "up", "down")},
    **{f"shared.{part}": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
    "shared_gate": "ffn_gate_inp_shexp",
    # Gemma 4
    "dense_norm": "ffn_norm",
    "dense_post_norm": "post_ffw_norm_1",
    "experts_norm": "pre_ffw_norm_2",
    "experts_post_norm": "post_ffw_norm_2",
    "router_norm": "ffn_gate_inp.scale",
    "expert_scales": "ffn_down_exps.scale",
    "input_gate": "inp_gate",
    "input_output": "proj",
    "input_post_norm": "post_norm",
    "output_scale": "layer_output_scale",
}
# Where parts are instead, if the usual module of the first of them is missing.
_OTHERWISE = [
    ("query key value output_gate", "attn_qkv_gate"),
    ("query key value", "attn_qkv"),
    ("query", "attn_q_b"),
    ("query_norm", "attn_q_a_norm"),
    ("output", "ssm_out"),
    ("beta alpha", "ssm_beta_alpha"),
    ("mlp_norm", "post_attention_norm"),
    ("experts.*.gate up", "ffn_gate_up_exps[*]"),
]


def parts_of(file: Description, spec: ModelSpec) -> dict[str, str]:
    ends = {weight.name for weight in spec.embedding_weights() + spec.head_weights()}
    parts = {part: module for part, module in _ENDS.items() if f"{part}.weight" in ends}
    if not (file.has("output") or spec.head.bias):
        del parts["head"]
    for index in range(len(spec.layers)):
        parts |= layer_parts(spec, index, "blk", _names(file, f"blk.{index}"))
    return parts


def _names(file: Description, scope: str) -> dict[str, str]:
    def has(module: str) -> bool:
        return file.has(f"{scope}.{module.removesuffix('[*]')}")

    names = dict(_LAYER)
    for key, module in _OTHERWISE + ([("gate up", "ffn_up")] if file.row.gated else []):
        within, dot, fused = key.rpartition(".")
        usual = [within + dot + part for part in fused.split()]
        if has(module) and names.keys() >= set(usual) and not has(names[usual[0]]):
            names = {part: names[part] for part in names if part not in usual} | {key: module}
    if file.row.gemma == 4 and "value" in names and not has("attn_v"):
        names["value"] = "attn_k"
    return names

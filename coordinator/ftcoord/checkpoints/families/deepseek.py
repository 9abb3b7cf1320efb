"""DeepSeek-V3, and GLM-4.5, which has its experts and the usual attention."""

from collections.abc import Mapping

from ftcluster.spec import Attention, LatentAttention, LayerSpec, Norm
from ftcoord.checkpoints.architecture import Architecture
from ftcoord.checkpoints.families import llama_parts as parts
from ftcoord.checkpoints.families.experts import USUAL, USUAL_STACKED, read_experts, shared_names
from ftcoord.checkpoints.families.rotary import read_rotary, rope_settings, yarn_gain
from ftcoord.checkpoints.settings import Settings

LATENT_NORM = Norm(kind="rms", eps=1e-6)  # whatever the config says

_LATENT = {
    "query_down": "self_attn.q_a_proj",
    "query_norm": "self_attn.q_a_layernorm",
    "latent": "self_attn.kv_a_proj_with_mqa",
    "latent_norm": "self_attn.kv_a_layernorm",
    "latent_up": "self_attn.kv_b_proj",
}
_DEEPSEEK = {
    "q_lora_rank": 1536,
    "n_group": 8,
    "topk_group": 4,
    "first_k_dense_replace": 3,
    "routed_scaling_factor": 2.5,
}
_GLM = {"first_k_dense_replace": 1, "num_key_value_heads": 8, "rms_norm_eps": 1e-5}


def deepseek_v3(config: Settings) -> Architecture:
    config = config.over(_DEEPSEEK)
    plain, turned = config.size("qk_nope_head_dim"), config.size("qk_rope_head_dim")
    rotary, positions = read_rotary(config, turned, adjacent=config.flag("rope_interleave", True))
    rope, gain = rope_settings(config), 1.0
    if rope.get("rope_type", str, "default") != "default":
        gain = yarn_gain(rope.number("factor", 1.0), rope.get("mscale_all_dim", float, 0))
    if config.size("kv_lora_rank") % 2:
        raise config.refusal("kv_lora_rank", "it must be even")
    mixer = LatentAttention(
        heads=config.size("num_attention_heads"),
        latent_size=config.size("kv_lora_rank"),
        plain_size=plain,
        rotary_size=turned,
        value_size=config.size("v_head_dim"),
        query_rank=config.size("q_lora_rank") if "q_lora_rank" in config else 0,
        scale=gain**2 / (plain + turned) ** 0.5,
        rotary=rotary,
        norm=LATENT_NORM,
        bias=config.flag("attention_bias", False),
    )
    query = {"query": "self_attn.q_b_proj"} if mixer.query_rank else {}
    return _with_experts(config, mixer, positions, _LATENT | query)


def glm4_moe(config: Settings) -> Architecture:
    config = config.over(_GLM)
    mixer, positions = parts.rotary_attention(
        config,
        {"share": 0.5},
        qkv_bias=config.flag("attention_bias", False),
        head_norm=parts.rms_norm(config) if config.flag("use_qk_norm", False) else None,
    )
    return _with_experts(config, mixer, positions, {})


def _with_experts(
    config: Settings, mixer: Attention | LatentAttention, positions: int, names: Mapping[str, str]
) -> Architecture:
    config.require("moe_layer_freq", 1)
    config.require("scoring_func", "sigmoid")
    config.require("topk_method", "noaux_tc")
    router = {
        "scores": "sigmoid",
        "selection_bias": True,
        "renormalise": config.flag("norm_topk_prob", True),
        "groups": config.size("n_group", default=1),
        "kept_groups": config.size("topk_group", default=1),
        "scale": config.number("routed_scaling_factor", 1.0),
    }
    size, shared = config.size("moe_intermediate_size"), config.get("n_shared_experts", int, 1)
    experts = read_experts(
        config, size, router, shared=parts.gated_mlp(config, shared * size) if shared > 0 else None
    )
    count, norm = config.size("num_hidden_layers"), parts.rms_norm(config)
    dense = config.get("first_k_dense_replace", int, 0)
    mlps = [parts.gated_mlp(config) if n < dense else experts for n in range(count)]
    layers = [LayerSpec(mixer=mixer, mlp=mlp, attention_norm=norm, mlp_norm=norm) for mlp in mlps]
    own = shared_names("mlp.shared_experts") | dict(names)
    spec = parts.model_of(config, layers, positions)
    next_token = (f"layers.{count}.",)  # a further layer, which predicts the token after the next
    return parts.stored_as(config, spec, USUAL | own, USUAL_STACKED | own, unneeded=next_token)

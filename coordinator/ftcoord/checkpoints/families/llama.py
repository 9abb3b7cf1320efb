"""Llama, and the dense families that differ from it in a few parts."""

from collections.abc import Mapping
from typing import Any

from ftcluster.spec import Growth, LayerSpec
from ftcoord.checkpoints.architecture import Architecture
from ftcoord.checkpoints.families import llama_parts as parts
from ftcoord.checkpoints.families.llama_parts import EVERY_LAYER, NAMES, QKV
from ftcoord.checkpoints.families.rotary import rope_settings
from ftcoord.checkpoints.settings import Settings

_FUSED_MLP = {"gate up": "mlp.gate_up_proj"}
_MINISTRAL3 = {
    "head_dim": 128,
    "num_key_value_heads": 8,
    "max_position_embeddings": 262_144,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16,
        "original_max_position_embeddings": 16_384,
        "mscale": 1,
        "mscale_all_dim": 1,
        "llama_4_scaling_beta": 0.1,
    },
}


def llama(config: Settings) -> Architecture:
    mlp_bias = config.flag("mlp_bias", False)
    return _llama_like(config, mixer=parts.attention_biases(config), mlp_bias=mlp_bias)


def mistral(config: Settings) -> Architecture:
    return _llama_like(config, windows=parts.windows(config, default=4096))


def ministral3(config: Settings) -> Architecture:
    config = config.over(_MINISTRAL3)
    rope = rope_settings(config)
    growth = Growth(
        rate=rope.between("llama_4_scaling_beta", 0, 1000) or 0,
        period=rope.size("original_max_position_embeddings"),
    )
    windows = parts.windows(config, default=0)
    return _llama_like(config, mixer={"growth": growth}, windows=windows, norm_eps=1e-5)


def qwen2(config: Settings) -> Architecture:
    return _llama_like(config, mixer={"qkv_bias": True}, windows=_qwen_windows(config))


def qwen3(config: Settings) -> Architecture:
    mixer = parts.attention_biases(config) | {"head_norm": parts.rms_norm(config)}
    return _llama_like(_with_heads_of_128(config), mixer=mixer, windows=_qwen_windows(config))


def phi3(config: Settings) -> Architecture:
    return _llama_like(
        config,
        EVERY_LAYER | {"query key value": "self_attn.qkv_proj"} | _FUSED_MLP,
        windows=parts.windows(config, default=0),
        norm_eps=1e-5,
        rope={"share": 1.0, "renamed": {"su": "longrope", "yarn": "longrope"}},
    )


def glm(config: Settings, post_norms: Mapping[str, str] = {}) -> Architecture:
    return _llama_like(
        _with_heads_of_128(config),
        {**EVERY_LAYER, **QKV, **_FUSED_MLP, **post_norms},
        mixer={"qkv_bias": config.flag("attention_bias", True)},
        norm_eps=1.5625e-7,
        rope={"share": 0.5, "adjacent": True},
    )


def glm4(config: Settings) -> Architecture:
    return glm(
        config,
        {"attention_post_norm": "post_self_attn_layernorm", "mlp_post_norm": "post_mlp_layernorm"},
    )


def _llama_like(
    config: Settings,
    names: Mapping[str, str] = NAMES,
    *,
    mixer: Mapping[str, Any] = {},
    mlp_bias: bool = False,
    windows: list[int] | None = None,
    norm_eps: float = 1e-6,
    rope: Mapping[str, Any] = {},
) -> Architecture:
    """`norm_eps` is the family's default. A layer has the post norms that `names` has names for."""
    attention, positions = parts.rotary_attention(config, rope, **mixer)
    norm = parts.rms_norm(config, norm_eps)
    post_norm = norm if "mlp_post_norm" in names else None
    layer = LayerSpec(
        mixer=attention,
        mlp=parts.gated_mlp(config, bias=mlp_bias),
        attention_norm=norm,
        mlp_norm=norm,
        attention_post_norm=post_norm,
        mlp_post_norm=post_norm,
    )
    windows = windows or [0] * config.size("num_hidden_layers")
    layers = [layer.with_mixer(window=window) for window in windows]
    return parts.stored_as(config, parts.model_of(config, layers, positions), names)


def _with_heads_of_128(config: Settings) -> Settings:
    return config.updated({"head_dim": config.size("head_dim", default=128)})


def _qwen_windows(config: Settings) -> list[int] | None:
    if not config.flag("use_sliding_window", False):
        return None
    return parts.windows(config, 4096, first_layer=config.get("max_window_layers", int, 28))

"""Llama, and the families that differ from it in a few parts."""

from collections.abc import Mapping
from typing import Any

from ftcluster.spec import DenseMlp, Head, LayerSpec, Norm
from ftcoord.checkpoints.architecture import Architecture, each_layer
from ftcoord.checkpoints.families.common import ACTIVATIONS, attention, head_size_of, make_spec
from ftcoord.checkpoints.families.rotary import read_rotary
from ftcoord.checkpoints.settings import Settings

_ENDS = {"embedding": "embed_tokens", "final_norm": "norm", "head": "lm_head"}
_EVERY_LAYER = {
    "attention_norm": "input_layernorm",
    "output": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "down": "mlp.down_proj",
}
_QKV = {"query": "self_attn.q_proj", "key": "self_attn.k_proj", "value": "self_attn.v_proj"}
_MLP = {"gate": "mlp.gate_proj", "up": "mlp.up_proj"}
_FUSED_MLP = {"gate up": "mlp.gate_up_proj"}


def llama(config: Settings) -> Architecture:
    mlp_bias = config.flag("mlp_bias", False)
    return _llama_like(config, _QKV | _MLP, mixer=_attention_biases(config), mlp_bias=mlp_bias)


def mistral(config: Settings) -> Architecture:
    return _llama_like(config, _QKV | _MLP, windows=_windows(config, default=4096))


def qwen2(config: Settings) -> Architecture:
    return _llama_like(config, _QKV | _MLP, mixer={"qkv_bias": True}, windows=_qwen_windows(config))


def qwen3(config: Settings) -> Architecture:
    return _llama_like(
        config,
        _QKV | _MLP | {"query_norm": "self_attn.q_norm", "key_norm": "self_attn.k_norm"},
        mixer=_attention_biases(config),
        windows=_qwen_windows(config),
        head_size=128,
    )


def phi3(config: Settings) -> Architecture:
    return _llama_like(
        config,
        {"query key value": "self_attn.qkv_proj"} | _FUSED_MLP,
        windows=_windows(config, default=0),
        norm_eps=1e-5,
        rope={"share": 1.0, "renamed": {"su": "longrope", "yarn": "longrope"}},
    )


def glm(config: Settings, more_parts: Mapping[str, str] = {}) -> Architecture:
    return _llama_like(
        config,
        {**_QKV, **_FUSED_MLP, **more_parts},
        mixer={"qkv_bias": config.flag("attention_bias", True)},
        head_size=128,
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
    names: dict[str, str],
    *,
    mixer: Mapping[str, Any] = {},
    mlp_bias: bool = False,
    windows: tuple[int, ...] | None = None,
    head_size: int | None = None,
    norm_eps: float = 1e-6,
    rope: Mapping[str, Any] = {},
) -> Architecture:
    """`head_size` and `norm_eps` are the family's defaults, and `rope` goes to read_rotary.

    A layer has the norms that `names` has names for.
    """
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    windows = windows or (0,) * config.size("num_hidden_layers")
    if "head_dim" in config:
        head_size = config.size("head_dim")
    head_size = head_size or head_size_of(config, hidden, heads)
    table, positions = read_rotary(config, head_size, **rope)
    names = _EVERY_LAYER | names
    norm = Norm(kind="rms", eps=config.number("rms_norm_eps", norm_eps))
    norms = dict.fromkeys(names, norm)
    layer = LayerSpec(
        mixer=attention(
            config,
            heads,
            head_size,
            kv_heads=config.size("num_key_value_heads", default=heads),
            rotary=table,
            head_norm=norms.get("query_norm"),
            **mixer,
        ),
        mlp=DenseMlp(
            size=config.size("intermediate_size"),
            activation=config.choice("hidden_act", ACTIVATIONS, "silu"),
            gated=True,
            bias=mlp_bias,
        ),
        attention_norm=norm,
        mlp_norm=norm,
        attention_post_norm=norms.get("attention_post_norm"),
        mlp_post_norm=norms.get("mlp_post_norm"),
    )
    spec = make_spec(
        config,
        [layer.with_mixer(window=window) for window in windows],
        hidden_size=hidden,
        max_positions=positions,
        head=Head(norm=norm),
    )
    return Architecture(
        spec,
        _ENDS | each_layer(spec, "layers", names),
        prefix="model.",
        tied=config.flag("tie_word_embeddings", False),
    )


def _attention_biases(config: Settings) -> dict[str, bool]:
    return dict.fromkeys(("qkv_bias", "output_bias"), config.flag("attention_bias", False))


def _qwen_windows(config: Settings) -> tuple[int, ...] | None:
    if not config.flag("use_sliding_window", False):
        return None
    return _windows(config, default=4096, first_layer=config.get("max_window_layers", int, 28))


def _windows(config: Settings, default: int, first_layer: int = 0) -> tuple[int, ...]:
    """Here null and absent differ: null is no window, and absent is the family's default."""
    window = 0 if "sliding_window" in config.values else default
    if "sliding_window" in config:
        window = config.size("sliding_window")
    by_type = {"full_attention": 0, "sliding_attention": window}
    layers = config.size("num_hidden_layers")
    usual = ["full_attention" if n < first_layer else "sliding_attention" for n in range(layers)]
    types = config.get("layer_types", list[str], usual)
    if len(types) != layers or not set(types) <= set(by_type):
        raise config.refusal("layer_types", f"each layer must be {' or '.join(by_type)}")
    return tuple(by_type[name] for name in types)

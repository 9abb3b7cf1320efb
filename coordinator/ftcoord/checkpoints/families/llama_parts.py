"""The parts of Llama, as its config and its checkpoints spell them. Most families share them."""

from collections.abc import Mapping, Sequence
from typing import Any

from ftcluster.spec import Attention, DenseMlp, Embedding, Head, LayerSpec, ModelSpec, Norm
from ftcoord.checkpoints.architecture import Architecture, each_layer
from ftcoord.checkpoints.families.common import ACTIVATIONS, attention, head_size_of, make_spec
from ftcoord.checkpoints.families.rotary import read_rotary
from ftcoord.checkpoints.settings import Settings

ENDS = {"embedding": "embed_tokens", "final_norm": "norm", "head": "lm_head"}
EVERY_LAYER = {
    "attention_norm": "input_layernorm",
    "output": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "down": "mlp.down_proj",
}
QKV = {
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
}
MLP = {"gate": "mlp.gate_proj", "up": "mlp.up_proj"}
HEAD_NORMS = {"query_norm": "self_attn.q_norm", "key_norm": "self_attn.k_norm"}
NAMES = EVERY_LAYER | QKV | MLP | HEAD_NORMS


def rms_norm(config: Settings, default: float = 1e-6) -> Norm:
    return Norm(kind="rms", eps=config.number("rms_norm_eps", default))


def rotary_attention(
    config: Settings, rope: Mapping[str, Any] = {}, **fields: Any
) -> tuple[Attention, int]:
    """With the positions that it serves. `rope` goes to read_rotary."""
    heads = config.size("num_attention_heads")
    if "head_dim" in config:
        head_size = config.size("head_dim")
    else:
        head_size = head_size_of(config, config.size("hidden_size"), heads)
    table, positions = read_rotary(config, head_size, **rope)
    kv_heads = config.size("num_key_value_heads", default=heads)
    return attention(config, heads, head_size, kv_heads=kv_heads, rotary=table, **fields), positions


def attention_biases(config: Settings, default: bool = False) -> dict[str, Any]:
    return dict.fromkeys(("qkv_bias", "output_bias"), config.flag("attention_bias", default))


def gated_mlp(config: Settings, size: int = 0, bias: bool = False) -> DenseMlp:
    return DenseMlp(
        size=size or config.size("intermediate_size"),
        activation=config.choice("hidden_act", ACTIVATIONS, "silu"),
        gated=True,
        bias=bias,
    )


def layer_types(config: Settings, other: str, period: int) -> list[bool]:
    """Whether each layer is of the other type. By default all are, but every `period`-th."""
    count = config.size("num_hidden_layers")
    usual = [other if (n + 1) % period else "full_attention" for n in range(count)]
    types = config.get("layer_types", list[str], usual)
    if len(types) != count or not set(types) <= {"full_attention", other}:
        raise config.refusal("layer_types", f"each layer must be full_attention or {other}")
    return [name == other for name in types]


def windows(config: Settings, default: int, first_layer: int = 0) -> list[int]:
    """Here null and absent differ: null is no window, and absent is the family's default."""
    window = 0 if "sliding_window" in config.values else default
    if "sliding_window" in config:
        window = config.size("sliding_window")
    count = config.size("num_hidden_layers")
    slides = [n >= first_layer for n in range(count)]
    if "layer_types" in config:
        slides = layer_types(config, "sliding_attention", period=1)
    return [window if each else 0 for each in slides]


def model_of(
    config: Settings, layers: Sequence[LayerSpec], positions: int, **ends: Embedding | Head
) -> ModelSpec:
    """The final norm is like the first layer's first."""
    fields: dict[str, Any] = {"head": Head(norm=layers[0].attention_norm), **ends}
    hidden = config.size("hidden_size")
    return make_spec(config, layers, hidden_size=hidden, max_positions=positions, **fields)


def stored_as(
    config: Settings,
    spec: ModelSpec,
    names: Mapping[str, str] = NAMES,
    other_names: Mapping[str, str] = {},
    **fields: Any,
) -> Architecture:
    """`names` are for a layer's parts, and `other_names` for another layout of them."""
    return Architecture(
        spec,
        ENDS | each_layer(spec, "layers", names),
        other_parts=ENDS | each_layer(spec, "layers", other_names) if other_names else {},
        prefix="model.",
        tied=config.flag("tie_word_embeddings", False),
        **fields,
    )

"""Gemma 3 and 4."""

from dataclasses import replace
from typing import Any

from ftcluster.errors import UserError
from ftcluster.spec import (
    Attention,
    DenseAndExperts,
    DenseMlp,
    Embedding,
    Experts,
    Head,
    InputBranch,
    LayerInputs,
    LayerSpec,
    Norm,
)
from ftcoord.checkpoints.architecture import Architecture
from ftcoord.checkpoints.families import llama_parts as parts
from ftcoord.checkpoints.families.experts import read_experts
from ftcoord.checkpoints.settings import Settings

# A checkpoint with a vision tower leaves out each setting that has its default.
_SIZES = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
}
_GEMMA3 = _SIZES | {"vocab_size": 262_208, "num_hidden_layers": 26, "sliding_window": 4096}
_GEMMA4 = _SIZES | {
    "vocab_size": 262_144,
    "num_hidden_layers": 30,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262_144,
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}
    },
}

_NAMES = parts.NAMES | {
    "attention_post_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_post_norm": "post_feedforward_layernorm",
    "output_scale": "layer_scalar",
    "input_gate": "per_layer_input_gate",
    "input_output": "per_layer_projection",
    "input_post_norm": "post_per_layer_input_norm",
    "dense_norm": "pre_feedforward_layernorm",
    "dense_post_norm": "post_feedforward_layernorm_1",
    "experts_norm": "pre_feedforward_layernorm_2",
    "experts_post_norm": "post_feedforward_layernorm_2",
    "router_norm": "router.scale",
    "router": "router.proj",
    "expert_scales": "router.per_expert_scale",
}
_STACKED = {
    "experts.*.gate up": "experts.gate_up_proj[*]",
    "experts.*.down": "experts.down_proj[*]",
}
_SEPARATE = {f"experts.*.{part}": f"experts.*.{part}_proj" for part in ("gate", "up", "down")}
_LAYER_INPUTS = {
    "input_table": "embed_tokens_per_layer",
    "input_source": "per_layer_model_projection",
    "input_norm": "per_layer_projection_norm",
}


def gemma3(config: Settings) -> Architecture:
    config = _with_activation(config.over(_GEMMA3))
    config.require("use_bidirectional_attention", False)
    if "attn_logit_softcapping" in config:
        raise config.refusal("attn_logit_softcapping", "only null is supported")
    norm = parts.rms_norm(config).replace(offset=1.0)
    scale = config.number("query_pre_attn_scalar", 256) ** -0.5
    period, layers = config.size("sliding_window_pattern", default=6), []
    for slides in parts.layer_types(config, "sliding_attention", period):
        mixer, positions = _attention(config, slides, scale=scale, head_norm=norm)
        layers.append(_layer(mixer, parts.gated_mlp(config), norm))
    return parts.stored_as(
        config, parts.model_of(config, layers, positions, **_ends(config, norm)), _NAMES
    )


def gemma4(config: Settings) -> Architecture:
    config = _with_activation(config.over(_GEMMA4))
    config.choice("use_bidirectional_attention", {"vision": None}, "vision")
    norm, hidden = parts.rms_norm(config), config.size("hidden_size")
    slides = [*parts.layer_types(config, "sliding_attention", period=6)[:-1], False]
    owners = cache_owners(config, slides, config.get("num_kv_shared_layers", int, 0))
    inputs = max(config.get("hidden_size_per_layer_input", int, 0), 0)
    if inputs:
        config.require("vocab_size_per_layer_input", config.size("vocab_size"))

    layers = []
    for index, owner in enumerate(owners):
        own = _of_layer(config, index, slides[index])
        mixer, positions = _attention(
            own, slides[index], scale=1.0, head_norm=norm, value_norm=norm, cache_of=owner
        )
        is_wide = owner is not None and config.flag("use_double_wide_mlp", False)
        dense = parts.gated_mlp(config, config.size("intermediate_size") * (2 if is_wide else 1))
        layer = _layer(mixer, dense, norm).replace(output_scale=True)
        if config.flag("enable_moe_block", False):
            size = config.size("moe_intermediate_size")
            layer = beside(layer, dense, read_experts(config, size, {}), norm, hidden)
        if inputs:
            branch = InputBranch(size=inputs, activation=dense.activation, norm=norm)
            layer = layer.replace(input_branch=branch)
        layers.append(layer)
    check_shared_caches(config, layers)

    spec = parts.model_of(config, layers, positions, **_ends(config, norm, len(layers), inputs))
    shared = [index for index, owner in enumerate(owners) if owner is not None]
    unneeded = tuple(f"layers.{index}.self_attn.{kind}_" for index in shared for kind in "kv")
    stored = parts.stored_as(config, spec, _NAMES | _STACKED, _NAMES | _SEPARATE, unneeded=unneeded)
    more = dict(_LAYER_INPUTS) if inputs else {}
    for index, owner in enumerate(owners):
        if config.flag("attention_k_eq_v", False) and owner is None and not slides[index]:
            more[f"layers.{index}.value"] = f"layers.{index}.self_attn.k_proj"
    return replace(
        stored, parts={**stored.parts, **more}, other_parts={**stored.other_parts, **more}
    )


def gemma4_unified(config: Settings) -> Architecture:
    config = config.over({"max_position_embeddings": 262_144, "sliding_window": 1024})
    return gemma4(config.updated({"hidden_size_per_layer_input": 0, "enable_moe_block": False}))


def embedding_of(hidden: int, norm: Norm, layers: int = 0, input_size: int = 0) -> Embedding:
    """A layer's input is (norm(source(x) / √hidden) + √size * table[token]) / √2."""
    inputs = LayerInputs(
        count=layers,
        size=input_size,
        norm=norm.replace(eps=norm.eps * hidden, gain=0.5**0.5),
        scale=(input_size / 2) ** 0.5,
    )
    return Embedding(
        scale=hidden**0.5, rounds_scale=True, layer_inputs=inputs if input_size else None
    )


def beside(
    layer: LayerSpec, dense: DenseMlp, experts: Experts, norm: Norm, hidden: int
) -> LayerSpec:
    """The layer with experts beside its dense MLP."""
    both = DenseAndExperts(
        dense=dense,
        experts=experts.replace(router=experts.router.replace(expert_scales=True)),
        norm=norm,
        router_norm=norm.replace(gain=hidden**-0.5),
    )
    return layer.replace(mlp=both, mlp_norm=None)


def cache_owners(config: Settings, slides: list[bool], shared: int) -> list[int | None]:
    """The last `shared` layers read the cache of the last other layer of their type."""
    first = len(slides) - max(shared, 0)
    last_of = {kind: index for index, kind in enumerate(slides) if index < first}
    if set(slides) - last_of.keys():
        raise UserError(f"{config.origin}: {shared} layers share a cache that no layer fills")
    return [None if index < first else last_of[kind] for index, kind in enumerate(slides)]


def check_shared_caches(config: Settings, layers: list[LayerSpec]) -> None:
    def shape(layer: LayerSpec) -> tuple[int, int] | None:
        mixer = layer.mixer
        return (mixer.kv_heads, mixer.head_size) if isinstance(mixer, Attention) else None

    for index, layer in enumerate(layers):
        if (owner := layer.mixer.cache_of) is not None and shape(layer) != shape(layers[owner]):
            raise UserError(
                f"{config.origin}: layer {index} cannot read the cache of layer {owner}"
            )


def _with_activation(config: Settings) -> Settings:
    return config.updated({"hidden_act": config.get("hidden_activation", str)})


def _of_layer(config: Settings, index: int, slides: bool) -> Settings:
    """Global layers have heads of their own size."""
    if "per_layer_config" in config.values:
        own = config.get("per_layer_config", dict[int, dict[str, Any]], {}).get(index, {})
        if own.keys() - {"head_dim", "num_key_value_heads"}:
            raise config.refusal("per_layer_config", "only the heads may differ by layer")
        return config.updated(own)
    if slides:
        return config
    own = {"head_dim": config.size("global_head_dim", default=512)}
    if config.flag("attention_k_eq_v", False) and "num_global_key_value_heads" in config:
        own["num_key_value_heads"] = config.size("num_global_key_value_heads")
    return config.updated(own)


def _attention(config: Settings, slides: bool, **fields: Any) -> tuple[Attention, int]:
    by_type = config.get("rope_parameters", dict[str, dict[str, Any] | None], {})
    if slides:
        fields["window"] = config.size("sliding_window")
        rope = by_type.get("sliding_attention") or {}
        base = config.number("rope_local_base_freq", 1e4)
    else:
        scaling = config.get("rope_scaling", dict[str, Any], {})
        rope = (by_type.get("full_attention") or {}) | scaling
        base = config.number("rope_theta", 1e6)
    own = config.updated({"rope_scaling": None, "rope_parameters": rope, "rope_theta": base})
    return parts.rotary_attention(own, **parts.attention_biases(config), **fields)


def _layer(mixer: Attention, mlp: DenseMlp, norm: Norm) -> LayerSpec:
    return LayerSpec(
        mixer=mixer,
        mlp=mlp,
        attention_norm=norm,
        mlp_norm=norm,
        attention_post_norm=norm,
        mlp_post_norm=norm,
    )


def _ends(config: Settings, norm: Norm, layers: int = 0, input_size: int = 0) -> dict[str, Any]:
    cap = config.number("final_logit_softcapping") if "final_logit_softcapping" in config else 0.0
    embedding = embedding_of(config.size("hidden_size"), norm, layers, input_size)
    return {"embedding": embedding, "head": Head(norm=norm, soft_cap=cap)}

"""Granite, dense and with experts: Llama with four multipliers."""

from collections.abc import Mapping

from ftcluster.spec import DenseMlp, Experts, LayerSpec, ModelSpec, Norm
from ftcoord.checkpoints.architecture import Architecture
from ftcoord.checkpoints.families import llama_parts as parts
from ftcoord.checkpoints.families.experts import read_experts
from ftcoord.checkpoints.settings import Settings

_PUBLISHED = parts.NAMES | {
    "router": "block_sparse_moe.router.layer",
    "experts.*.gate up": "block_sparse_moe.input_linear[*]",
    "experts.*.down": "block_sparse_moe.output_linear[*]",
}
_IN_MEMORY = parts.NAMES | {
    "router": "block_sparse_moe.router",
    "experts.*.gate up": "block_sparse_moe.experts.gate_up_proj[*]",
    "experts.*.down": "block_sparse_moe.experts.down_proj[*]",
}


def granite(config: Settings) -> Architecture:
    return _granite(config, parts.gated_mlp(config, bias=config.flag("mlp_bias", False)), {})


def granitemoe(config: Settings) -> Architecture:
    return _granite(config, read_experts(config, config.size("intermediate_size"), {}), _IN_MEMORY)


def with_multipliers(
    spec: ModelSpec, embedding: float, branches: float, logits: float
) -> ModelSpec:
    """The first two multiply, and the last divides.

    The stream is kept divided by `branches`, so that they join it as they are. Only norms read it,
    and those give the same with their eps divided twice.
    """

    def adjusted(norm: Norm | None, gain: float = 1.0) -> Norm | None:
        return norm and norm.replace(eps=norm.eps / branches / branches, gain=norm.gain * gain)

    layers = [
        layer.replace(
            attention_norm=adjusted(layer.attention_norm), mlp_norm=adjusted(layer.mlp_norm)
        )
        for layer in spec.layers
    ]
    return spec.replace(
        embedding=spec.embedding.replace(scale=embedding / branches),
        layers=tuple(layers),
        head=spec.head.replace(norm=adjusted(spec.head.norm, 1 / logits)),
    )


def _granite(
    config: Settings, mlp: DenseMlp | Experts, other_names: Mapping[str, str]
) -> Architecture:
    attention, positions = parts.rotary_attention(
        config, scale=config.number("attention_multiplier", 1.0), **parts.attention_biases(config)
    )
    norm = parts.rms_norm(config)
    layer = LayerSpec(mixer=attention, mlp=mlp, attention_norm=norm, mlp_norm=norm)
    spec = with_multipliers(
        parts.model_of(config, [layer] * config.size("num_hidden_layers"), positions),
        embedding=config.number("embedding_multiplier", 1.0),
        branches=config.number("residual_multiplier", 1.0),
        logits=config.number("logits_scaling", 1.0),
    )
    return parts.stored_as(config, spec, _PUBLISHED, other_names)

"""Llama's attention, with experts in place of its MLP: Mixtral, Qwen3's mixtures and gpt-oss."""

from ftcluster.spec import LayerSpec
from ftcoord.checkpoints.architecture import Architecture
from ftcoord.checkpoints.families import llama_parts as parts
from ftcoord.checkpoints.families.experts import USUAL, USUAL_STACKED, read_experts
from ftcoord.checkpoints.settings import Settings

_MIXTRAL = parts.NAMES | {
    "router": "block_sparse_moe.gate",
    "experts.*.gate": "block_sparse_moe.experts.*.w1",
    "experts.*.up": "block_sparse_moe.experts.*.w3",
    "experts.*.down": "block_sparse_moe.experts.*.w2",
}
_GPT_OSS = parts.NAMES | {
    "sinks": "self_attn.sinks",
    "router": "mlp.router",
    "experts.*.gate_up": "mlp.experts.gate_up_proj[*]",
    "experts.*.down": "mlp.experts.down_proj[*]",
}
_GPT_OSS_DEFAULTS = {
    "head_dim": 64,
    "num_key_value_heads": 8,
    "sliding_window": 128,
    "num_experts_per_tok": 4,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
}


def mixtral(config: Settings) -> Architecture:
    attention, positions = parts.rotary_attention(config, {"base": 1e6})
    experts = read_experts(config, config.size("intermediate_size"), router={})
    norm = parts.rms_norm(config, 1e-5)
    layer = LayerSpec(mixer=attention, mlp=experts, attention_norm=norm, mlp_norm=norm)
    layers = [layer.with_mixer(window=window) for window in parts.windows(config, default=0)]
    return parts.stored_as(
        config, parts.model_of(config, layers, positions), _MIXTRAL, USUAL_STACKED
    )


def qwen3_moe(config: Settings) -> Architecture:
    norm, window = parts.rms_norm(config), 0
    if config.flag("use_sliding_window", False):
        window = parts.windows(config, default=4096)[0]
    attention, positions = parts.rotary_attention(
        config, head_norm=norm, window=window, **parts.attention_biases(config)
    )
    router = {"renormalise": config.flag("norm_topk_prob", False)}
    experts = read_experts(config, config.size("moe_intermediate_size"), router)
    dense, step = (
        config.get("mlp_only_layers", list[int], []),
        config.size("decoder_sparse_step", default=1),
    )
    layers = [
        LayerSpec(
            mixer=attention,
            mlp=parts.gated_mlp(config) if n in dense or (n + 1) % step else experts,
            attention_norm=norm,
            mlp_norm=norm,
        )
        for n in range(config.size("num_hidden_layers"))
    ]
    return parts.stored_as(config, parts.model_of(config, layers, positions), USUAL, USUAL_STACKED)


def gpt_oss(config: Settings) -> Architecture:
    config = config.over(_GPT_OSS_DEFAULTS)
    config.require("swiglu_limit", 7.0)
    config.require("swiglu_alpha", 1.702)
    attention, positions = parts.rotary_attention(
        config, {"base": 150_000}, sinks=True, **parts.attention_biases(config, default=True)
    )
    experts = read_experts(
        config,
        config.size("intermediate_size"),
        router={"bias": True},
        activation="clamped_silu",
        bias=True,
        interleaved=True,
    )
    norm = parts.rms_norm(config, 1e-5)
    layer = LayerSpec(mixer=attention, mlp=experts, attention_norm=norm, mlp_norm=norm)
    layers = [
        layer.with_mixer(window=config.size("sliding_window")) if slides else layer
        for slides in parts.layer_types(config, "sliding_attention", period=2)
    ]
    spec = parts.model_of(config, layers, positions)
    return parts.stored_as(config, spec, _GPT_OSS, transposed=".experts.")

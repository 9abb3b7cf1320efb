"""Qwen3.5, dense and with experts. Most of its layers are recurrent."""

from collections.abc import Mapping
from dataclasses import replace

from ftcluster.errors import UserError
from ftcluster.spec import DenseMlp, Experts, GatedDeltaNet, LayerSpec
from ftcluster.spec.delta_net import MOST_KEY_SIZE
from ftcoord.checkpoints.architecture import Architecture, layer_parts
from ftcoord.checkpoints.families import llama_parts as parts
from ftcoord.checkpoints.families.experts import USUAL, USUAL_STACKED, read_experts, shared_names
from ftcoord.checkpoints.settings import Settings

_DEFAULTS = {"head_dim": 256, "max_position_embeddings": 32_768}
_SHARED = shared_names("mlp.shared_expert") | {"shared_gate": "mlp.shared_expert_gate"}
_RECURRENT = {
    "query key value": "linear_attn.in_proj_qkv",
    "query_taps key_taps value_taps": "linear_attn.conv1d",
    "output_gate": "linear_attn.in_proj_z",
    "beta": "linear_attn.in_proj_b",
    "alpha": "linear_attn.in_proj_a",
    "alpha_bias": "linear_attn.dt_bias",
    "rates": "linear_attn.A_log",
    "value_norm": "linear_attn.norm",
    "output": "linear_attn.out_proj",
}


def qwen3_5(config: Settings) -> Architecture:
    return _hybrid(config, parts.gated_mlp(config))


def qwen3_5_moe(config: Settings) -> Architecture:
    shared = parts.gated_mlp(config, config.size("shared_expert_intermediate_size"))
    size = config.size("moe_intermediate_size")
    return _hybrid(config, read_experts(config, size, {}, shared=shared, shared_gate=True))


def checked(config: Settings, mixer: GatedDeltaNet) -> GatedDeltaNet:
    if mixer.value_heads % mixer.key_heads or mixer.key_size > MOST_KEY_SIZE:
        raise UserError(
            f"{config.origin}: a recurrent layer's value heads must share its key heads evenly, "
            f"and a key may have up to {MOST_KEY_SIZE} channels"
        )
    return mixer


def _hybrid(config: Settings, mlp: DenseMlp | Experts) -> Architecture:
    config = config.over(_DEFAULTS)
    config.choice("hidden_act", {"silu": None, "swish": None}, "silu")  # of the convolution too
    norm = parts.rms_norm(config).replace(offset=1.0)
    attention, positions = parts.rotary_attention(
        config, {"share": 0.25}, head_norm=norm, gated=True, **parts.attention_biases(config)
    )
    recurrent = GatedDeltaNet(
        key_heads=config.size("linear_num_key_heads", default=16),
        value_heads=config.size("linear_num_value_heads", default=32),
        key_size=config.size("linear_key_head_dim", default=128),
        value_size=config.size("linear_value_head_dim", default=128),
        convolution=config.size("linear_conv_kernel_dim", default=4),
        norm=parts.rms_norm(config),
    )
    period = config.size("full_attention_interval", default=4)
    mixers = [
        checked(config, recurrent) if recurs else attention
        for recurs in parts.layer_types(config, "linear_attention", period)
    ]
    layers = [LayerSpec(mixer=each, mlp=mlp, attention_norm=norm, mlp_norm=norm) for each in mixers]
    spec = parts.model_of(config, layers, positions)

    def named(names: Mapping[str, str]) -> dict[str, str]:
        others = {part: module for part, module in names.items() if part not in parts.QKV}
        every = dict(parts.ENDS)
        for index, mixer in enumerate(mixers):
            own = names if mixer is attention else others | _RECURRENT
            every |= layer_parts(spec, index, "layers", {**own, **_SHARED})
        return every

    stored = parts.stored_as(config, spec, {})
    return replace(stored, parts=named(USUAL), other_parts=named(USUAL_STACKED))

"""The models whose config says `chatglm`: the first ChatGLM-6B, and its quite different heirs."""

import math

import numpy as np

from ftcluster.spec import DenseMlp, Head, LayerSpec, Norm, PrefixMarks, Rotary
from ftcoord.checkpoints.architecture import Architecture, each_layer
from ftcoord.checkpoints.families.common import attention, head_size_of, make_spec
from ftcoord.checkpoints.families.gpt import BIASED, megatron_layer
from ftcoord.checkpoints.families.rotary import Frequencies, frequencies, rotary
from ftcoord.checkpoints.settings import Settings

_CHATGLM2_AND_3_VOCABULARY = 65024


def chatglm(config: Settings) -> Architecture:
    config.require("quantization_bit", 0)
    if "pre_seq_len" in config:
        raise config.refusal("pre_seq_len", "P-tuning prefixes are not supported")
    return _first(config) if "inner_hidden_size" in config else _later(config)


def named_generation(*settings: Settings) -> int | None:
    """Nothing but its name tells ChatGLM2 from ChatGLM3."""
    names = [str(s.values.get(key)) for s in settings for key in ("_name_or_path", "name_or_path")]
    return next((n for name in names for n in (2, 3) if f"chatglm{n}" in name.lower()), None)


def _first(config: Settings) -> Architecture:
    config.require("position_encoding_2d", True)
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    head_size = head_size_of(config, hidden, heads)
    # Each half of a head turns by its own position. The model keeps its table in float16.
    table = frequencies(10_000, head_size // 2).astype(np.float16)
    masks = config.get("gmask_token_id", int), config.get("mask_token_id", int)
    norm = Norm(kind="layer", eps=config.number("layernorm_epsilon", 1e-5))
    layer = LayerSpec(
        mixer=attention(
            config,
            heads,
            head_size,
            rotary=Rotary(frequencies=tuple(table.tolist()) * 2, stride=len(table)),
            prefix_marks=PrefixMarks(begin=config.get("bos_token_id", int), masks=masks),
            **BIASED,
        ),
        mlp=DenseMlp(size=config.size("inner_hidden_size"), activation="gelu_tanh", bias=True),
        attention_norm=norm,
        mlp_norm=norm,
        residual="normalised",
        residual_scale=math.sqrt(2 * 28),  # the original assumes 28 layers, whatever the config
    )
    spec = make_spec(
        config,
        [layer] * config.size("num_layers"),
        hidden_size=hidden,
        max_positions=config.size("max_sequence_length"),
        head=Head(norm=norm),
    )
    ends = {"embedding": "word_embeddings", "final_norm": "final_layernorm"}
    return Architecture(
        spec,
        ends | each_layer(spec, "layers", megatron_layer("attention")),
        prefix="transformer.",
        qkv_groups=heads,
    )


def _later(config: Settings) -> Architecture:
    """ChatGLM2, ChatGLM3, and GLM-4 in its original layout."""
    heads, head_size = config.size("num_attention_heads"), config.size("kv_channels")
    grouped = config.flag("multi_query_attention", False)
    after_norm = config.flag("apply_residual_connection_post_layernorm", False)
    bias = config.flag("add_bias_linear", False)
    norm = Norm(
        kind="rms" if config.flag("rmsnorm", True) else "layer",
        eps=config.number("layernorm_epsilon", 1e-5),
    )
    layer = LayerSpec(
        mixer=attention(
            config,
            heads,
            head_size,
            kv_heads=config.size("multi_query_group_num", default=1) if grouped else heads,
            rotary=rotary(_later_frequencies(config, head_size // 2), adjacent=True),
            qkv_bias=bias or config.flag("add_qkv_bias", False),
            output_bias=bias,
        ),
        mlp=DenseMlp(size=config.size("ffn_hidden_size"), activation="silu", gated=True, bias=bias),
        attention_norm=norm,
        mlp_norm=norm,
        residual="normalised" if after_norm else "serial",
    )
    spec = make_spec(
        config,
        [layer] * config.size("num_layers"),
        vocab_size=config.size("padded_vocab_size"),
        hidden_size=config.size("hidden_size"),
        max_positions=config.size("seq_length"),
        head=Head(norm=norm if config.flag("post_layer_norm", True) else None),
    )
    names = megatron_layer("self_attention")
    names["gate up"] = names.pop("up")
    parts = {"embedding": "embedding.word_embeddings", "head": "output_layer"}
    if spec.head.norm:
        parts["final_norm"] = "encoder.final_layernorm"
    return Architecture(
        spec,
        parts | each_layer(spec, "encoder.layers", names),
        prefix="transformer.",
        qkv_groups=1 if grouped else heads,
    )


def _later_frequencies(config: Settings, channels: int) -> Frequencies:
    """rope_ratio divides the position in ChatGLM2, and multiplies the base in the later models."""
    ratio, generation = config.number("rope_ratio", 1.0), named_generation(config)
    if generation == 2:
        return frequencies(10_000, channels) / ratio
    either = generation is None and config.size("padded_vocab_size") == _CHATGLM2_AND_3_VOCABULARY
    if either and ratio != 1:
        raise config.refusal(
            "rope_ratio",
            'ChatGLM2 and 3 read it differently; set _name_or_path to "chatglm2" or "chatglm3"',
        )
    return frequencies(10_000 * ratio, channels)

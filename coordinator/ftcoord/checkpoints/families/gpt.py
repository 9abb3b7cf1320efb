"""The LayerNorm families: GPT-2, BLOOM, OPT, GPT-J and GPT-NeoX."""

from ftcluster.spec import DenseMlp, Embedding, Head, LayerSpec, Norm
from ftcoord.checkpoints.architecture import Architecture, each_layer, post_norm
from ftcoord.checkpoints.families.common import (
    ACTIVATIONS,
    alibi_slopes,
    attention,
    head_size_of,
    make_spec,
)
from ftcoord.checkpoints.families.rotary import frequencies, read_rotary, rotary
from ftcoord.checkpoints.settings import Settings

BIASED = {"qkv_bias": True, "output_bias": True}


def gpt2(config: Settings) -> Architecture:
    config.require("add_cross_attention", False)
    hidden, heads = config.size("n_embd", "hidden_size"), config.size("n_head")
    norm = Norm(kind="layer", eps=config.number("layer_norm_epsilon", 1e-5))
    mixer = attention(config, heads, head_size_of(config, hidden, heads), **BIASED)
    layer = LayerSpec(
        mixer=mixer,
        mlp=DenseMlp(
            size=config.size("n_inner", default=4 * hidden),
            activation=config.choice("activation_function", ACTIVATIONS, "gelu_new"),
            bias=True,
        ),
        attention_norm=norm,
        mlp_norm=norm,
    )
    scale = mixer.scale if config.flag("scale_attn_weights", True) else 1.0
    by_depth = config.flag("scale_attn_by_inverse_layer_idx", False)
    scales = [scale / (n + 1 if by_depth else 1) for n in range(config.size("n_layer"))]
    positions = config.size("n_positions")
    spec = make_spec(
        config,
        [layer.with_mixer(scale=each) for each in scales],
        hidden_size=hidden,
        max_positions=positions,
        embedding=Embedding(positions=positions),
        head=Head(norm=norm),
    )
    ends = {"embedding": "wte", "positions": "wpe", "final_norm": "ln_f", "head": "lm_head"}
    names = {
        "attention_norm": "ln_1",
        "query key value": "attn.c_attn",
        "output": "attn.c_proj",
        "mlp_norm": "ln_2",
        "up": "mlp.c_fc",
        "down": "mlp.c_proj",
    }
    return Architecture(
        spec,
        ends | each_layer(spec, "h", names),
        prefix="transformer.",
        tied=config.flag("tie_word_embeddings", True),
        transposed="layers.",
    )


def megatron_layer(module: str) -> dict[str, str]:
    """The names that many models took from Megatron-LM, given that of the attention module."""
    return {
        "attention_norm": "input_layernorm",
        "query key value": f"{module}.query_key_value",
        "output": f"{module}.dense",
        "mlp_norm": "post_attention_layernorm",
        "up": "mlp.dense_h_to_4h",
        "down": "mlp.dense_4h_to_h",
    }


def bloom(config: Settings) -> Architecture:
    if config.size("pretraining_tp", default=1) > 1:
        config.require("slow_but_exact", False)  # transformers then leaves out two biases
    hidden = config.size("n_embed", "hidden_size")
    heads = config.size("num_attention_heads", "n_head")
    after_norm = config.flag("apply_residual_connection_post_layernorm", False)
    head_size = head_size_of(config, hidden, heads)
    norm = Norm(kind="layer", eps=config.number("layer_norm_epsilon", 1e-5))
    layer = LayerSpec(
        mixer=attention(config, heads, head_size, alibi_slopes=alibi_slopes(heads), **BIASED),
        mlp=DenseMlp(size=4 * hidden, activation="gelu_tanh", bias=True),
        attention_norm=norm,
        mlp_norm=norm,
        residual="normalised" if after_norm else "serial",
    )
    spec = make_spec(
        config,
        [layer] * config.size("num_hidden_layers", "n_layer"),
        hidden_size=hidden,
        max_positions=config.size("seq_length", default=2048),
        embedding=Embedding(norm=norm),
        head=Head(norm=norm),
    )
    ends = {
        "embedding": "word_embeddings",
        "embedding_norm": "word_embeddings_layernorm",
        "final_norm": "ln_f",
        "head": "lm_head",
    }
    return Architecture(
        spec,
        ends | each_layer(spec, "h", megatron_layer("self_attention")),
        prefix="transformer.",
        tied=config.flag("tie_word_embeddings", True),
        qkv_groups=heads,
    )


def opt(config: Settings) -> Architecture:
    config.require("layer_norm_elementwise_affine", True)
    hidden, norm_first = config.size("hidden_size"), config.flag("do_layer_norm_before", True)
    width = config.size("word_embed_proj_dim", default=hidden)
    heads, bias = config.size("num_attention_heads"), config.flag("enable_bias", True)
    head_size = head_size_of(config, hidden, heads)
    norm = Norm(kind="layer", eps=1e-5)
    layer = LayerSpec(
        mixer=attention(config, heads, head_size, qkv_bias=bias, output_bias=bias),
        mlp=DenseMlp(
            size=config.size("ffn_dim"),
            activation=config.choice("activation_function", ACTIVATIONS, "relu"),
            bias=bias,
        ),
        attention_norm=norm,
        mlp_norm=norm,
        residual="serial" if norm_first else "normalised",
    )
    positions = config.size("max_position_embeddings")
    spec = make_spec(
        config,
        [layer] * config.size("num_hidden_layers"),
        hidden_size=hidden,
        max_positions=positions,
        embedding=Embedding(width=None if width == hidden else width, positions=positions),
        head=Head(norm=None if config.flag("_remove_final_layer_norm", False) else norm),
    )
    names = {
        "attention_norm": "self_attn_layer_norm",
        "query": "self_attn.q_proj",
        "key": "self_attn.k_proj",
        "value": "self_attn.v_proj",
        "output": "self_attn.out_proj",
        "mlp_norm": "final_layer_norm",
        "up": "fc1",
        "down": "fc2",
    }
    parts = {
        "embedding": "decoder.embed_tokens",
        "positions": "decoder.embed_positions",
        "head": "lm_head",
        **each_layer(spec, "decoder.layers", names),
    }
    if width != hidden:
        parts |= {"project_in": "decoder.project_in", "project_out": "decoder.project_out"}
    if not norm_first:
        spec, parts = post_norm(spec, parts)
    elif spec.head.norm:
        parts["final_norm"] = "decoder.final_layer_norm"
    return Architecture(
        spec,
        parts,
        prefix="model.",
        tied=config.flag("tie_word_embeddings", True),
        skipped_positions=2,
    )


def gptj(config: Settings) -> Architecture:
    hidden, heads = config.size("n_embd", "hidden_size"), config.size("n_head")
    if (turned := config.size("rotary_dim", default=64)) % 2 or turned > hidden // heads:
        raise config.refusal("rotary_dim", "it must be even, and no larger than a head")
    table = rotary(frequencies(10_000, turned), adjacent=True)
    norm = Norm(kind="layer", eps=config.number("layer_norm_epsilon", 1e-5))
    layer = LayerSpec(
        mixer=attention(config, heads, head_size_of(config, hidden, heads), rotary=table),
        mlp=DenseMlp(
            size=config.size("n_inner", default=4 * hidden),
            activation=config.choice("activation_function", ACTIVATIONS, "gelu_new"),
            bias=True,
        ),
        attention_norm=norm,
        mlp_norm=None,
        residual="parallel",
    )
    spec = make_spec(
        config,
        [layer] * config.size("n_layer"),
        hidden_size=hidden,
        max_positions=config.size("n_positions"),
        head=Head(norm=norm, bias=True),
    )
    ends = {"embedding": "wte", "final_norm": "ln_f", "head": "lm_head"}
    names = {
        "attention_norm": "ln_1",
        "query": "attn.q_proj",
        "key": "attn.k_proj",
        "value": "attn.v_proj",
        "output": "attn.out_proj",
        "up": "mlp.fc_in",
        "down": "mlp.fc_out",
    }
    return Architecture(
        spec,
        ends | each_layer(spec, "h", names),
        prefix="transformer.",
        tied=config.flag("tie_word_embeddings", False),
    )


def gpt_neox(config: Settings) -> Architecture:
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    head_size, bias = head_size_of(config, hidden, heads), config.flag("attention_bias", True)
    table, positions = read_rotary(
        config,
        head_size,
        share=config.number("rotary_pct", 0.25),
        base=config.number("rotary_emb_base", 10_000),
    )
    norm = Norm(kind="layer", eps=config.number("layer_norm_eps", 1e-5))
    layer = LayerSpec(
        mixer=attention(config, heads, head_size, rotary=table, qkv_bias=bias, output_bias=bias),
        mlp=DenseMlp(
            size=config.size("intermediate_size"),
            activation=config.choice("hidden_act", ACTIVATIONS, "gelu"),
            bias=True,
        ),
        attention_norm=norm,
        mlp_norm=norm,
        residual="parallel" if config.flag("use_parallel_residual", True) else "serial",
    )
    spec = make_spec(
        config,
        [layer] * config.size("num_hidden_layers"),
        hidden_size=hidden,
        max_positions=positions,
        head=Head(norm=norm),
    )
    ends = {"embedding": "embed_in", "final_norm": "final_layer_norm", "head": "embed_out"}
    return Architecture(
        spec,
        ends | each_layer(spec, "layers", megatron_layer("attention")),
        prefix="gpt_neox.",
        tied=config.flag("tie_word_embeddings", False),
        qkv_groups=heads,
    )
